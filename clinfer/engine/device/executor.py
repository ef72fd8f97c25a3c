"""Turns a model's networks into plans on one device, and owns their kernels, weights and streams."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np

from clinfer.cache.store import Store
from clinfer.engine.device.streams import Streams
from clinfer.engine.device.weights import Weights
from clinfer.engine.running.overflow import Widened
from clinfer.engine.timings import Timings
from clinfer.ir.tensor import Array, DType
from clinfer.plan.options import Options
from clinfer.plan.plan import Plan
from clinfer.runtime.devices import Device, driver_errors
from clinfer.runtime.drivers.after_fork import KeptInChild
from clinfer.runtime.executable import ResidentPlan, WorkGroupError
from clinfer.runtime.in_use import release_finished
from clinfer.runtime.process import require_unforked
from clinfer.runtime.programs import NotCachedError, Programs
from clinfer.runtime.replay import Replay
from clinfer.runtime.stream import Stream
from clinfer.runtime.waiting import open_queue
from clinfer.runtime.weights import Contents, WeightBlock

if TYPE_CHECKING:
    from clinfer.ir.layers import Network
    from clinfer.ir.tracer import Tracer
    from clinfer.schedule.scheduler import Scheduled

_MANY_LAYERS = 60


class Engine(KeptInChild):
    """Serves one model, since the keys of weight blocks mean something only within a model."""

    def __init__(
        self,
        device: Device,
        options: Options,
        profiling: bool = False,
        *,
        store: Store | None = None,
        power: str = "normal",
        may_compile: bool = True,
        pinned_outputs: bool = False,
    ) -> None:
        require_unforked()
        self.device, self.options, self.power = device, options, power
        self.info = device.info  # what plans are made for; a test may describe a smaller device
        self.tuning: dict[str, Mapping[str, Any]] = {}
        self.timings, self.widened = Timings(), Widened()
        self.programs = Programs(device, store, may_compile)
        with driver_errors(f"opening {device.info.name}"):
            self.queue = open_queue(device, power, profiling)
        self.store = store
        self.lacks_calibration = False  # which is then made in the background
        self._loading = threading.RLock()
        self.weights = Weights()
        self._residents: WeakSet[ResidentPlan] = WeakSet()
        self.is_new = self._has_compiled = False  # whether the cache had never seen the model
        self._probe: Future[tuple[str, ...] | None] | None = None
        # One run uploads, one computes and one downloads; on shared memory the first and last are short.
        self.most_streams = 2 if device.info.unified_memory else 3
        self._zero_copy = zero_copy = device.info.without(options.disabled).capabilities.zero_copy
        self._new_stream = partial(
            Stream, device, power=power, pinned_outputs=pinned_outputs, zero_copy=zero_copy
        )
        self.streams = Streams(self._new_stream(self.queue), self.most_streams, self._new_stream)

    @property
    def lacking(self) -> tuple[DType, ...]:
        has = {"float64": self.info.has_fp64, "int64": self.info.has_int64, "uint64": self.info.has_int64}
        return tuple(np.dtype(name) for name, is_there in has.items() if not is_there)

    @property
    def reads_in_place(self) -> bool:
        """Whether its kernels read weights where they lie on the host."""
        return self._zero_copy and self.device.info.is_cpu

    def needs_exact_sizes(self) -> bool:
        return self.options.mem == "auto" and any(key.startswith("storage/") for key in self.tuning)

    def is_tuned(self, network: "Network") -> bool:
        from clinfer.schedule.tuning_keys import storage_key

        return storage_key(self.optimised(network), self.probed_options()) in self.tuning

    def optimised(self, network: "Network") -> "Network":
        """With the layers that its plan will have."""
        with self.timings.phase("import"):
            from clinfer.passes import optimise
            from clinfer.passes.separable import join_separable

        network, options = optimise(network), self.options
        joins = self.info.is_cpu and options.conv == "auto" and options.precision == "fp32"
        return join_separable(network, self.info.cores) if joins else network

    def schedule(
        self, network: "Network", tracer: "Tracer | None" = None, work_group_limit: int | None = None
    ) -> "Scheduled":
        """`network` is as lowering left it."""
        return self.schedule_optimised(self.optimised(network), tracer, work_group_limit)

    def schedule_optimised(
        self, network: "Network", tracer: "Tracer | None", work_group_limit: int | None = None
    ) -> "Scheduled":
        with self.timings.phase("import"):
            from clinfer.schedule.scheduler import schedule

        options, info = self.probed_options(), self.info
        if work_group_limit:
            info = replace(info, max_work_group=work_group_limit)
        return schedule(network, info, options, self.tuning, tracer, self.widened.names)

    def probed_options(self) -> Options:
        """With no inline assembly, if the device has tensor cores that fail their probe."""
        self.start_probe()
        if self._probe and (failed := self._probe.result()) is None:
            return replace(self.options, disable=(*self.options.disable, "matrix", "subgroups", "megakernel"))
        if self._probe and failed:
            self.info = replace(
                self.info, failed_kernels=tuple(dict.fromkeys((*self.info.failed_kernels, *failed)))
            )
        return self.options

    def start_probe(self) -> None:
        """Try the tensor cores in the background, if a plan could use them."""
        is_wanted = "matrix" not in self.options.disabled and self.options.mem != "image"
        if self._probe is None and is_wanted and self.info.capabilities.tensor_cores:
            from clinfer.engine.device.probe import probe_tensor_cores

            pool = ThreadPoolExecutor(1, "clinfer-probe")
            self._probe = pool.submit(probe_tensor_cores, self.info, self.programs, self.queue, self.store)
            pool.shutdown(wait=False)

    def load(
        self, plan: Plan, contents: Contents | None, stored: Sequence[str] = (), may_compile: bool = True
    ) -> ResidentPlan:
        """Weights that are not on the device come from the `stored` blocks, or else from `contents`."""
        needed = {allocation.key: allocation for allocation in plan.allocations if allocation.key}
        with self._loading:
            blocks = {key: block for key in needed if (block := self.weights.get(key))}
            absent = {key: weight for key, weight in needed.items() if key not in blocks}
            with self.timings.phase("load"), ThreadPoolExecutor(1, "clinfer-pack") as pool:
                packing = (
                    pool.submit(self.weights.gather, absent, contents, stored, self.info) if absent else None
                )
                if not (may_compile or self.programs.are_cached(plan.first_kernels)):
                    raise NotCachedError("its kernels are not compiled yet")
                self.programs.prepare(plan.first_kernels, self.timings.phase("compile"))
            with self.timings.phase("upload"):
                uploaded = (
                    self.weights.upload(self.device, packing.result(), self._zero_copy) if packing else {}
                )
                blocks |= {key: uploaded[key] for key in absent}
        return self.make_resident(plan, blocks)

    def upload_block(self, key: str, offsets: Mapping[str, int], content: Array) -> WeightBlock:
        return WeightBlock(self.device, key, offsets, content, self.reads_in_place)

    def make_resident(self, plan: Plan, blocks: Mapping[str, WeightBlock]) -> ResidentPlan:
        with self.timings.phase("load"):
            resident = ResidentPlan(plan, self.programs, blocks)
        self._residents.add(resident)
        return resident

    def final_blocks(self) -> set[WeightBlock]:
        return {block for reference in self.weights.valuerefs() if (block := reference())}

    def expect_new_model(self) -> None:
        """The cache has never seen it, so what its first plan will need can start early."""
        self.is_new = True
        self.start_probe()

    def compile(self, network: "Network", tracer: "Tracer | None" = None) -> ResidentPlan:
        is_first, self._has_compiled = self.is_new and not self._has_compiled, True
        is_early = is_first and self.info.is_cpu and len(network.layers) >= _MANY_LAYERS
        with self.programs.sharing_work() if is_early else nullcontext(), self.timings.phase("compile"):
            return self.compile_optimised(self.optimised(network), tracer)

    def compile_optimised(
        self, network: "Network", tracer: "Tracer | None", scheduled: "Scheduled | None" = None
    ) -> ResidentPlan:
        limit = self.info.max_work_group
        while True:
            scheduled = scheduled or self.schedule_optimised(network, tracer, limit)
            try:
                return self.load(scheduled.plan, scheduled.contents)
            except WorkGroupError as error:
                if not 0 < error.limit < limit:
                    raise
                limit, scheduled = error.limit, None

    def replay(self, resident: ResidentPlan, variables: tuple[int, ...] = (), joined: bool = False) -> Replay:
        """As its first run goes, or `joined`, as later ones do."""
        if joined:
            resident.join_launches()
        return Replay(resident.linked if joined else resident.first, self._new_stream(self.queue), variables)

    def release(self) -> None:
        """Free all device memory, even that of plans which something refers to, unless a queue needs it."""
        wait([self._probe] if self._probe else [])
        for resident in list(self._residents):
            resident.release()
        self.programs.release()
        for stream in self.streams:
            stream.release()
        if not release_finished():
            with driver_errors("freeing memory"):
                for stream in self.streams:
                    stream.queue.finish()  # pinned memory is unmapped by a command
