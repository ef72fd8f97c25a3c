"""A model's segments and packed weights in the cache, and the requests that `cache warm` repeats.

Each position in the graph has an index of the signatures that were planned there. Processes that add to one
at the same moment may lose an entry, which is then planned again.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

import clinfer.plan.formulas
import clinfer.plan.plan
import clinfer.plan.segment
from clinfer.cache.digests import code_is_unchanged, key_of
from clinfer.cache.store import Store
from clinfer.engine import serial
from clinfer.engine.device.executor import Engine
from clinfer.engine.device.weights import MissingWeightsError, PackedBlock
from clinfer.engine.running.loaded_segment import LoadedSegment
from clinfer.engine.running.runner import Run
from clinfer.engine.running.values import Scope, match
from clinfer.plan.formulas import resolved
from clinfer.plan.plan import STATE
from clinfer.plan.segment import Position, Segment, Signature
from clinfer.runtime.executable import ResidentPlan
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.programs import NotCachedError, driver_key

_CLASSES = (clinfer.plan.formulas, clinfer.plan.plan, clinfer.plan.segment)
_MOST_INDEXED = 256
_CHECK_LIFE = 0.25  # seconds
_LARGEST_SETTING = 8  # elements
_SMALLEST_INDEXED_BLOCK = 1 << 20  # smaller ones are packed again sooner than they are found


class PlanCache:
    """For one model, device and set of options."""

    def __init__(self, store: Store, engine: Engine, model_key: str, model: str | None) -> None:
        self._store, self._engine = store, engine
        self._owner = {"model": model, "device": engine.info.name, "options": asdict(engine.options)}
        self._model_key, self._winners, self._key = model_key, engine.info.winners, ""
        _ = self._family  # before a probe changes the device's record
        self._tuning = key_of({problem: dict(choice) for problem, choice in engine.tuning.items()})
        self._may_write, self._checked_until = False, -math.inf

    @property
    def _family(self) -> str:
        """It changes once, if the device is calibrated in the background."""
        if (info := self._engine.info).winners != self._winners or not self._key:
            # Some drivers report the memory that is free just now, so only plans depend on the second.
            device = asdict(replace(info, global_memory=0, max_allocation=0))
            self._key = key_of(
                self._model_key, device, driver_key(self._engine.device), self._owner["options"]
            )
            self._winners = info.winners
        return self._key

    def _write(self, kind: str, key: str, header: Any, pieces: Sequence[Any] = ()) -> None:
        if time.monotonic() > self._checked_until:  # a run of many segments writes many entries at once
            self._may_write, self._checked_until = code_is_unchanged(), time.monotonic() + _CHECK_LIFE
        if self._may_write:
            self._store.write(kind, key, header, pieces)

    def _request(self, run: Run) -> dict[str, Any]:
        tensors = {name: x for name, x in run.feeds.items() if isinstance(x, RunTensor)}
        inputs = [[name, list(x.shape), x.dtype.name] for name, x in tensors.items()]
        return {**self._owner, "inputs": inputs, "outputs": list(run.route.wanted)}

    def remember(self, run: Run) -> None:
        """Small inputs, such as a sample rate, are kept if they may have chosen the branches."""
        request = self._request(run)
        if run.depends_on_values:
            tensors = ((name, x) for name, x in run.feeds.items() if isinstance(x, RunTensor))
            small = {
                n: x for n, x in tensors if x.dtype.kind in "biuf" and math.prod(x.shape) <= _LARGEST_SETTING
            }
            request["values"] = {name: run.read(x).tolist() for name, x in small.items()}
        key = key_of(request)
        is_repeatable = request["model"] and len(request["inputs"]) == len(run.feeds)
        if is_repeatable and not self._store.read("requests", key):
            self._store.write("requests", key, request)

    def _index_key(self, run: Run, position: Position) -> str:
        has_wide_state = STATE in self._engine.widened.names  # the plans that share a slot must agree on it
        largest, route = self._engine.info.max_allocation, run.route  # larger tensors lie in parts
        return key_of(self._family, self._tuning, has_wide_state, largest, route.wanted, route.fed, position)

    def _index(self, key: str) -> list[list[Any]]:
        found = self._store.read("notes", key)
        return list(found.header) if found else []

    def _add_to_index(self, key: str, entry: list[Any]) -> None:
        others = [other for other in self._index(key) if other[0] != entry[0]]
        self._write("notes", key, [*others[1 - _MOST_INDEXED :], entry])

    def _indexed(self, run: Run, position: Position) -> Iterator[tuple[str, Signature]]:
        for key, stored in self._index(self._index_key(run, position)):
            yield key, serial.decode(stored, memoryview(b""), *_CLASSES)

    def signatures(self, run: Run, position: Position) -> list[Signature]:
        return [signature for _, signature in self._indexed(run, position)]

    def load(
        self, run: Run, position: Position, scope: Scope, may_compile: bool = True
    ) -> LoadedSegment | None:
        """Raises MissingWeightsError if only those are lacking."""
        lacks_weights = False
        for key, signature in self._indexed(run, position):
            variables = match(signature, scope, run.read)
            try:
                if (
                    variables is not None
                    and signature.guards.hold(variables)
                    and (loaded := self._loaded(key, variables, may_compile))
                ):
                    return loaded
            except MissingWeightsError:
                lacks_weights = True
            except NotCachedError:
                if may_compile:
                    raise
        if lacks_weights:
            raise MissingWeightsError
        return None

    def _loaded(self, key: str, variables: tuple[int, ...], may_compile: bool) -> LoadedSegment | None:
        if (found := self._store.read("plans", key)) is None:
            return None
        segment: Segment = serial.decode(found.header["segment"], found.payload, *_CLASSES)
        if (plan := segment.plan) is None:
            return LoadedSegment(segment, None)
        if self._engine.widened.outdate(plan):
            return None
        sizes = resolved(
            [allocation.nbytes for allocation in plan.allocations], plan.formulas.evaluate(variables)
        )
        if sum(sizes) > self._engine.info.global_memory:
            return None
        return LoadedSegment(segment, self._engine.load(plan, None, found.header["blocks"], may_compile))

    def save(self, run: Run, position: Position, loaded: LoadedSegment) -> None:
        if loaded.work is not None and not isinstance(loaded.work, ResidentPlan):
            return
        index, (signature, _) = self._index_key(run, position), serial.encode(loaded.segment.signature)
        key, (stored, arrays) = key_of(index, signature), serial.encode(loaded.segment)
        blocks = sorted({block.key for block in loaded.work.blocks.values()}) if loaded.work else []
        self._write("plans", key, {**self._request(run), "segment": stored, "blocks": blocks}, arrays)
        self._add_to_index(index, [key, signature])

    def blocks_with(self, weights: set[str]) -> list[str]:
        """Those that plans for other shapes have packed."""
        return [
            key for key, held in self._index(key_of(self._family, "weights")) if not weights.isdisjoint(held)
        ]

    def read_block(self, key: str, is_known_intact: bool = False) -> PackedBlock | None:
        read = self._store.peek if is_known_intact else self._store.read
        if (found := read("weights", key_of(self._family, key))) is None:
            return None
        return PackedBlock(key, found.header["offsets"], np.frombuffer(found.payload, np.uint8))

    def write_block(self, block: PackedBlock) -> bool:
        header: Mapping[str, Any] = {**self._owner, "offsets": block.offsets}
        self._write("weights", key_of(self._family, block.key), header, [block.content.data])
        if block.content.nbytes >= _SMALLEST_INDEXED_BLOCK:
            self._add_to_index(key_of(self._family, "weights"), [block.key, list(block.offsets)])
        return self._may_write and self._store.fault is None
