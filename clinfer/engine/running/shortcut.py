"""Repeats a run that was a single plan, without matching its signature or binding its memory again.

At batch 1 on a GPU, those would take a quarter of a small model's time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from clinfer.ir.tensor import Array
from clinfer.runtime.executable import LinkedPlan
from clinfer.runtime.replay import BoundPlan
from clinfer.runtime.stream import Stream


@dataclass(frozen=True)
class Shortcut:
    linked: LinkedPlan
    variables: tuple[int, ...]
    names: Sequence[str]  # of the plan's inputs
    results: Mapping[int, tuple[int, ...]]  # the wanted outputs' places and shapes
    controls: Mapping[str, bytes]
    _bound: dict[Stream, BoundPlan] = field(default_factory=dict)

    def serves(self, given: Mapping[str, Array]) -> bool:
        """Whether the control inputs, which chose the plan, have the same values."""
        return not self.controls or all(given[name].tobytes() == x for name, x in self.controls.items())

    def run(self, stream: Stream, given: Mapping[str, Array]) -> list[Array]:
        bound = self._bound.get(stream)
        if bound is None or stream.bound is None or stream.bound[0] is not bound.token:
            executable = self.linked.executable_on(stream)
            bound = BoundPlan(executable, executable.bind(self.variables), self.names, self.results)
            bound.map_memory(given)
            self._bound[stream] = bound
        return bound.repeat(given)
