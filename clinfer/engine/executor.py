"""One device with what a model keeps on it: a queue, compiled kernels and weights."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, WeakValueDictionary

from clinfer.cache.digests import key_of
from clinfer.cache.store import Store
from clinfer.engine.timings import Timings
from clinfer.plan.options import Options
from clinfer.plan.plan import Plan
from clinfer.runtime.devices import Device, driver_errors
from clinfer.runtime.executable import Executable, WeightBlock, WorkGroupError
from clinfer.runtime.process import require_unforked
from clinfer.runtime.programs import Programs, driver_key
from clinfer.runtime.transfer import Array
from clinfer.runtime.waiting import open_queue, release_finished

if TYPE_CHECKING:
    from clinfer.engine.plan_cache import PlanEntry
    from clinfer.ir.layers import Network
    from clinfer.schedule.scheduler import Scheduled

Blocks = Mapping[str, Callable[[], Array]]


class Engine:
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
    ) -> None:
        require_unforked()
        self.device, self.options, self.power = device, options, power
        self.info = device.info  # what plans are made for; a test may describe a smaller device
        self.tuning: dict[str, Mapping[str, Any]] = {}
        self.timings = Timings()
        self.programs = Programs(device, store, may_compile)
        with driver_errors(f"opening {device.info.name}"):
            self.queue = open_queue(device, power, profiling)
        self._store = store
        self._weights: WeakValueDictionary[str, WeightBlock] = WeakValueDictionary()
        self._executables: WeakSet[Executable] = WeakSet()
        self._probe: Future[bool] | None = None

    def schedule(self, network: "Network", work_group_limit: int | None = None) -> "Scheduled":
        """`network` is as lowering left it."""
        with self.timings.phase("import"):
            from clinfer.passes import optimise
            from clinfer.schedule.scheduler import schedule

        options, info = self.probed_options(), self.info
        if work_group_limit:
            info = replace(info, max_work_group=work_group_limit)
        return schedule(optimise(network), info, options, self.tuning)

    def probed_options(self) -> Options:
        """Without tensor cores, if the device has some that fail their probe."""
        self.start_probe()
        return replace(self.options, tensor_cores=self._probe.result()) if self._probe else self.options

    def start_probe(self) -> None:
        """Try the tensor cores in the background, if a plan could use them."""
        is_wanted = self.options.tensor_cores and self.options.mem != "image"
        if self._probe is None and is_wanted and self.info.may_have_tensor_cores:
            pool = ThreadPoolExecutor(1, "clinfer-probe")
            self._probe = pool.submit(self._probe_tensor_cores)
            pool.shutdown(wait=False)

    def _probe_tensor_cores(self) -> bool:
        from clinfer.runtime.probe import tensor_cores_work
        from clinfer.schedule.probe import tensor_probe_source

        probe = tensor_probe_source()
        # Only a success is kept, since a failure may have been the moment's.
        key = key_of("passed", driver_key(self.device), probe)
        if self._store and self._store.read("notes", key):
            return True
        works = tensor_cores_work(self.programs, self.queue, *probe)
        if self._store and works:
            self._store.write("notes", key, None)
        return works

    def resident_weights(self) -> dict[str, WeightBlock]:
        """They stay on the device while an executable, or this dictionary, holds them."""
        return dict(self._weights)

    def bind(self, plan: Plan, blocks: Blocks) -> Executable:
        weights = self.resident_weights()
        absent = [a.key for a in plan.allocations if a.role == "weights" and a.key not in weights]
        with self.timings.phase("load"), ThreadPoolExecutor(1, "clinfer-pack") as pool:
            packing = {key: pool.submit(blocks[key]) for key in absent}
            self.programs.prepare(plan.kernels, self.timings.phase("compile"))
        with self.timings.phase("upload"):
            for key in absent:
                weights[key] = self._weights[key] = WeightBlock(self.device, packing[key].result())
        with self.timings.phase("load"):
            executable = Executable(plan, self.programs, self.queue, weights.__getitem__, self.power)
        self._executables.add(executable)
        return executable

    def compile(self, network: "Network", entry: "PlanEntry | None" = None) -> Executable:
        """With an `entry`, the plan and its packed weights go to the cache, as binaries do in any case."""
        limit = self.info.max_work_group
        while True:
            with self.timings.phase("compile"):
                scheduled = self.schedule(network, limit)
            try:
                blocks = entry.stored_blocks(scheduled.blocks) if entry else scheduled.blocks
                executable = self.bind(scheduled.plan, blocks)
            except WorkGroupError as error:
                if not 0 < error.limit < limit:
                    raise
                limit = error.limit
                continue
            if entry:
                entry.save(scheduled.plan)
            return executable

    def release(self) -> None:
        """Free all device memory, even that of executables which something still refers to."""
        wait([self._probe] if self._probe else [])
        for executable in list(self._executables):
            executable.release()
        self.programs.release()
        if not release_finished():
            with driver_errors("freeing memory"):
                self.queue.finish()  # pinned memory is unmapped by a command
