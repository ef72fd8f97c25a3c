"""Cures an overflow under fp16: the layer is stored in fp32 from then on, and the run is made again."""

import threading
import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import TYPE_CHECKING, TypeVar

from clinfer.cache.digests import key_of
from clinfer.cache.store import Store
from clinfer.errors import HalfOverflowError
from clinfer.plan.plan import Plan

if TYPE_CHECKING:
    from clinfer.engine.running.runner import Runner

Result = TypeVar("Result")
# In one run. Each may cost a compile, so after these the rest of the plan is widened at once.
_MOST_SINGLE_CURES = 3


class Widened:
    """The layers of one model that have overflowed, in the order in which they did."""

    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()
        self._note: tuple[Store, str] | None = None
        self._lock, self._has_warned = threading.Lock(), False

    def recall(self, store: Store, model_key: str) -> None:
        """Take those that earlier processes found, and leave new ones for later processes."""
        self._note = store, key_of("widened", model_key)
        if found := store.read("notes", self._note[1]):
            self.names = tuple(found.header)

    def outdate(self, plan: Plan | None) -> bool:
        return plan is not None and not set(self.names).isdisjoint(plan.narrowed)

    def _add(self, overflow: HalfOverflowError, cures: int) -> None:
        with self._lock:
            layers = overflow.layers[:1] if cures < _MOST_SINGLE_CURES else overflow.layers
            self.names = tuple(dict.fromkeys(self.names + layers))
            if self._note:
                self._note[0].write("notes", self._note[1], self.names)
            is_news, self._has_warned = not self._has_warned, True
        if is_news:
            warnings.warn(f"{overflow}; it and any others that do are now kept in fp32", stacklevel=1)

    def curing(self, runner: "Runner", attempt: Callable[[], Result]) -> Result:
        """`attempt` must start afresh each time. Every failure widens a layer, so the attempts end."""
        cures, retired = 0, []  # outdated plans keep their weights on the device for their successors
        while True:
            generators = deepcopy(runner.generators) if runner.generators else {}
            try:
                return attempt()
            except HalfOverflowError as overflow:
                self._add(overflow, cures)
            runner.generators = generators  # so that a seeded model draws the same numbers again
            retired += runner.retire(self.outdate)
            cures += 1
