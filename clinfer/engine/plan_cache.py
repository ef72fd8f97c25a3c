"""A model's plans and packed weights in the cache, and the requests that `cache warm` repeats."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

import clinfer.plan.plan
from clinfer.cache.digests import code_is_unchanged, key_of
from clinfer.cache.store import Store
from clinfer.engine import serial
from clinfer.engine.executor import Blocks, Engine
from clinfer.ir.tensor import Array, DType, Shape
from clinfer.plan.plan import Plan
from clinfer.runtime.executable import Executable
from clinfer.runtime.programs import driver_key

Specs = Mapping[str, tuple[Shape, DType]]


class _EvictedError(Exception):
    """A cached plan's weights are gone or damaged, and only scheduling knows how to pack them."""


def _evicted() -> Array:
    raise _EvictedError


def _request(model: str | None, engine: Engine, specs: Specs, wanted: list[str]) -> dict[str, Any]:
    return {
        "model": model,
        "device": engine.info.name,
        "inputs": [[name, list(shape), dtype.name] for name, (shape, dtype) in specs.items()],
        "outputs": wanted,
        "options": asdict(engine.options),
    }


class PlanEntry:
    """The place of one plan: for one model, device, set of options and set of input shapes."""

    def __init__(
        self, store: Store, engine: Engine, model_key: str, model: str | None, specs: Specs, wanted: list[str]
    ) -> None:
        self._store, self._engine = store, engine
        self._request = _request(model, engine, specs, wanted)
        # Some drivers report the memory that is free just now, so `load` checks these two instead.
        device = asdict(replace(engine.info, global_memory=0, max_allocation=0))
        self._family = key_of(model_key, device, driver_key(engine.device), self._request["options"])
        tuning = {problem: dict(choice) for problem, choice in engine.tuning.items()}
        self._key = key_of(self._family, self._request["inputs"], wanted, tuning)

    def remember(self) -> None:
        key = key_of(self._request)
        if self._request["model"] and not self._store.read("requests", key):
            self._store.write("requests", key, self._request)

    def _block_key(self, key: str) -> str:
        """Plans for other shapes and tunings name the same block by the same key, and so share it."""
        return key_of(self._family, key)

    def _block(self, key: str, pack: Callable[[], Array], keep: bool) -> Array:
        if found := self._store.read("weights", self._block_key(key)):
            return np.frombuffer(found.payload, np.uint8)
        block = pack()
        if keep:
            self._store.write("weights", self._block_key(key), self._request, [block.data])
        return block

    def load(self) -> Executable | None:
        if (found := self._store.read("plans", self._key)) is None:
            return None
        plan: Plan = serial.decode(found.header["plan"], found.payload, clinfer.plan.plan)
        sizes, info = [allocation.nbytes for allocation in plan.allocations], self._engine.info
        if max(sizes, default=0) > info.max_allocation or sum(sizes) > info.global_memory:
            return None
        keys = [allocation.key for allocation in plan.allocations if allocation.role == "weights"]
        try:
            return self._engine.bind(plan, {key: partial(self._block, key, _evicted, False) for key in keys})
        except _EvictedError:
            return None

    def stored_blocks(self, blocks: Blocks) -> Blocks:
        """Blocks that are read from the cache, or else packed and written to it."""
        keep = code_is_unchanged()
        return {key: partial(self._block, key, pack, keep) for key, pack in blocks.items()}

    def save(self, plan: Plan) -> None:
        if code_is_unchanged():
            stored, arrays = serial.encode(plan)
            self._store.write("plans", self._key, {**self._request, "plan": stored}, arrays)
