"""A plan on generic kernels. Its weights are the model's own arrays, held only while it is needed."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from weakref import WeakValueDictionary

import numpy as np

from clinfer import paging
from clinfer.cache.store import Store
from clinfer.engine.device.executor import Engine
from clinfer.plan.plan import GENERIC
from clinfer.runtime.executable import ResidentPlan
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.programs import Programs
from clinfer.runtime.stream import Stream
from clinfer.runtime.weights import WeightBlock, group_into_blocks, pack_block
from clinfer.schedule.generic.kernels import usual_kernels
from clinfer.schedule.scheduler import Scheduled

_SMALLEST_ALONE = 1 << 16  # bytes of a weight that gets a buffer of its own, and so needs no packing

_built: dict[object, Future[Programs]] = {}
_lock = threading.Lock()


def generic_programs(engine: Engine, store: Store | None) -> Future[Programs]:
    """The usual kernels, which every session of this process shares. They are built on another thread."""

    kernels = usual_kernels(engine.info)

    def build() -> Programs:
        programs = Programs(engine.device, store)
        with (
            programs.sharing_work()
            if engine.info.is_cpu and not programs.are_cached(kernels)
            else nullcontext()
        ):
            programs.prepare(kernels)
        return programs

    with _lock:
        if (key := (engine.device, store.root if store else None, *kernels)) not in _built:
            pool = ThreadPoolExecutor(1, "clinfer-generic")
            _built[key] = pool.submit(build)
            pool.shutdown(wait=False)
        return _built[key]


class GenericPlan:
    def __init__(
        self, scheduled: Scheduled, engine: Engine, blocks: WeakValueDictionary[str, WeightBlock]
    ) -> None:
        self.plan, self._contents, self._engine, self._blocks = (
            scheduled.plan,
            scheduled.contents,
            engine,
            blocks,
        )
        self._lock = threading.Lock()
        self._holders = 0
        self._weight_bytes = sum(x.nbytes for x in self.plan.allocations if x.key and x.shared)
        self._resident: ResidentPlan | None = self._load()

    def _load(self) -> ResidentPlan:
        engine, plan = self._engine, self.plan
        weights = {x.key: x for x in plan.allocations if x.key}
        blocks = {key: block for key in weights if (block := self._blocks.get(key))}
        # A final kernel may read past the end of a weight.
        padded = {
            plan.allocations[m].key
            for x in plan.launches
            if not x.kernel.startswith(GENERIC)
            for m in x.memories
        }
        absent = [weight for key, weight in weights.items() if key not in blocks or key in padded]
        small = [weight for weight in absent if weight.nbytes < _SMALLEST_ALONE or weight.key in padded]
        with engine.timings.phase("upload"):
            for group in group_into_blocks(small, engine.info.max_allocation):
                block = engine.upload_block("", *pack_block(group, self._contents))
                blocks |= dict.fromkeys(block.offsets, block)
            for key in weights.keys() - blocks.keys():
                blocks[key] = engine.upload_block(key, {key: 0}, self._contents[key]().view(np.uint8))
        self._blocks.update(blocks)
        return engine.make_resident(plan, blocks)

    def hold(self) -> None:
        """Keep it loaded, until `let_go`."""
        with self._lock:
            self._holders += 1

    def let_go(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._resident = None
                paging.before_reading(self._weight_bytes)  # the final ones, which take their place

    def submit(
        self, stream: Stream, variables: tuple[int, ...], inputs: Sequence[RunTensor], /
    ) -> list[RunTensor]:
        with self._lock:
            resident = self._resident or self._load()
            self._resident = resident if self._holders else None
        return resident.submit(stream, variables, inputs)
