"""A model on a device, as the Python interface and the tools both use it.

What only a cold start needs is imported on first use.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from clinfer.cache import drivers
from clinfer.cache.settings import cache_root
from clinfer.cache.store import Store
from clinfer.engine.feeds import check_feeds, request_of
from clinfer.engine.running.overflow import Widened
from clinfer.engine.source import ModelSource, Origin
from clinfer.engine.timings import Timings
from clinfer.errors import ClinferError, HalfOverflowError
from clinfer.ir.graph import Graph, Port, all_nodes
from clinfer.plan.options import SessionConfig
from clinfer.runtime.process import (
    can_start_python,
    is_forked,
    may_still_fork,
    require_unforked,
    seldom_collecting,
)

if TYPE_CHECKING:
    from clinfer.engine.device.executor import Engine
    from clinfer.engine.planning.supplier import SegmentSupplier
    from clinfer.engine.running.runner import Runner, Trace
    from clinfer.engine.running.shortcut import Shortcut
    from clinfer.runtime.state import StateSlots
    from clinfer.runtime.stream import Stream
    from clinfer.runtime.waiting import Check

_NEEDED_TO_START = (
    "clinfer.engine.device.executor",
    "clinfer.engine.profile.failed_kernels",
    "clinfer.engine.profile.calibration.record",
)
_NEEDED_TO_RUN = ("clinfer.engine.planning.supplier",)


def _title(origin: object) -> str:
    return repr(os.fspath(origin)) if isinstance(origin, str | os.PathLike) else "a model in memory"


class Model:
    """Any number of threads may call it; each run in flight has a stream of its own."""

    @seldom_collecting()
    def __init__(
        self,
        origin: Origin,
        device: int | str | None = None,
        mem: str = "auto",
        precision: str = "fp32",
        cache_dir: str | os.PathLike[str] | None = None,
        *,
        threads: int = 0,
        seed: int | None = None,
        may_lack_kept: bool = False,
        may_fork: bool = False,
        **options: Any,
    ) -> None:
        """The `options` are `SessionConfig`'s.

        `threads` limits a CPU device. `may_lack_kept` is for `keep_fp32` that serves several models.
        With `may_fork` the driver starts at the first use of `engine`, in whichever process that is.
        """
        require_unforked()
        self.config = config = SessionConfig.of(
            device=device, mem=mem, precision=precision, cache_dir=cache_dir, **options
        )
        self._threads, self._seed, self._may_lack_kept = threads, seed, may_lack_kept
        can_delegate = not config.require_cache and can_start_python()
        self._awaits_megakernels = config.awaits_megakernels or not can_delegate
        # Whoever chooses images or a kind of convolution wants to see those kernels.
        self.has_tiers = (
            config.background and can_delegate and config.mem != "image" and config.conv == "auto"
        )
        self._cache_root = cache_root(cache_dir)
        self._wanted_device = "" if config.device is None else str(config.device)
        self.timings, self.widened = Timings(_title(origin)), Widened()
        self.store = Store(cache_dir) if config.use_cache else None
        self.source = ModelSource(origin, self.store, self.timings, saves_later=self.has_tiers)
        self._engine: Engine | None = None
        self._runner: Runner | None = None
        self._runners: list[Runner] = []  # all that use the cache
        self._supplier: SegmentSupplier | None = None
        self._last: tuple[object, Shortcut | None] = None, None  # the latest run's request
        self._starting = threading.RLock()
        self._has_run = self.is_closed = self._is_new = False
        with self.timings.phase("import"):  # while the model is being hashed
            for module in _NEEDED_TO_START:
                import_module(module)
            from clinfer.engine.device.presence import checking_device

        if not (is_deferred := may_fork and may_still_fork()):
            self._engine = self._start()
        with (
            self.timings.phase("load"),
            checking_device(self._wanted_device, config.mem, self.store) if is_deferred else nullcontext(),
        ):
            self._take_outline(self.source.open(self._expect_new_model))
            if precision == "fp16" and self.store and self.source.key:
                self.widened.recall(self.store, self.source.key)

    def _expect_new_model(self) -> None:
        self._is_new = True
        if self._engine:
            self._engine.expect_new_model()

    @property
    def engine(self) -> "Engine":
        if self._engine is None:
            require_unforked()
            with self._starting:
                if self.is_closed:
                    raise ClinferError("the session is closed")
                self._engine = self._engine or self._start()
        return self._engine

    def _start(self) -> "Engine":
        from clinfer.engine.device.executor import Engine
        from clinfer.engine.device.presence import fitting_device, remember_device
        from clinfer.engine.profile.calibration.record import calibrated, is_due
        from clinfer.engine.profile.failed_kernels import with_failed_kernels
        from clinfer.engine.profile.tunings import load_tunings
        from clinfer.runtime.devices import with_threads

        config, may_compile = self.config, not self.config.require_cache
        with self.timings.phase("device_start"), ThreadPoolExecutor(1, "clinfer-import") as importer:
            drivers.settle(self.store)
            for module in _NEEDED_TO_RUN:  # while the driver starts; a failure shows at the real import
                importer.submit(import_module, module)
            device = with_threads(fitting_device(self._wanted_device, config.mem), self._threads)
            engine = Engine(
                device,
                config.plan_options,
                store=self.store,
                power=config.power,
                may_compile=may_compile,
                pinned_outputs=config.pinned_outputs,
            )
        engine.timings, engine.widened = self.timings, self.widened
        # Even with no cache: a kernel known to be wrong here must stay unused.
        engine.info = with_failed_kernels(self._cache_root, device.info)
        if self.store:
            remember_device(self._wanted_device, config.mem, self.store)
            tunings = load_tunings(self.store.root, device.info)
            engine.lacks_calibration = self.has_tiers and is_due(engine.info, tunings, self.store)
            with self.timings.phase("device_start"):
                measures = may_compile and not self.has_tiers
                engine.info, tunings = calibrated(device, engine.info, tunings, self.store, measures)
            engine.tuning.update(tunings)
        if self._is_new:
            engine.expect_new_model()
        return engine

    def _take_outline(self, graph: Graph) -> None:
        self.inputs, self.outputs, self.metadata = graph.inputs, graph.outputs, graph.metadata
        self._output_names = dict.fromkeys(port.name for port in graph.outputs)
        self.optional = {port.name for port in graph.inputs if port.name in graph.initializers}
        if unknown := set(self.config.keep_fp32):
            for node in (*graph.nodes, *all_nodes(graph)):
                unknown -= {node.name, node.op}
        if unknown and not self._may_lack_kept:
            raise ClinferError(f"keep_fp32: the model has no node or operator {min(unknown)!r}")

    @property
    def graph(self) -> Graph:
        return self.source.graph

    @property
    def outline(self) -> Graph:
        """Quicker than `graph`, for a caller that reads the value of no array."""
        return self.source.outline

    def new_runner(self, **settings: Any) -> "Runner":
        """One that shares no plan with `run`, with the settings of a `SegmentSupplier`."""
        from clinfer.engine.planning.supplier import SegmentSupplier
        from clinfer.engine.running.runner import Runner

        source, supplier = self.source, SegmentSupplier(**{"target": self.engine, **settings})
        return Runner(
            lambda: source.graph, self.inputs, supplier, no_host=self.config.no_host, timings=self.timings
        )

    @property
    def runner(self) -> "Runner":
        if self._runner is None:
            with self._starting:
                source = self.source
                self._runner = self._runner or self.runner_of(lambda: source.graph, self.inputs)
                self._runner.is_derived = False
        return self._runner

    @property
    def supplier(self) -> "SegmentSupplier":
        """Of all runners that use the cache."""
        from clinfer.engine.planning.plan_cache import PlanCache
        from clinfer.engine.planning.supplier import SegmentSupplier

        with self._starting:
            if self._supplier is None:
                engine, source, cache = self.engine, self.source, None
                if self.store and source.key:
                    cache = PlanCache(self.store, engine, source.key, source.name)
                    engine.weights.cache = weakref.proxy(cache)
                self._supplier = SegmentSupplier(
                    engine,
                    cache,
                    has_tiers=self.has_tiers,
                    awaits_megakernels=self._awaits_megakernels,
                    may_outlive=self.config.background,
                )
                weakref.finalize(self, self._supplier.stop, waits=False)
            return self._supplier

    def runner_of(self, graph: Callable[[], Graph], inputs: Sequence[Port]) -> "Runner":
        """For a graph that is made from the model's. Its inputs' and outputs' names tell its plans apart."""
        with self._starting, self.timings.phase("import"):
            from clinfer.engine.running.runner import Runner

            runner = Runner(graph, inputs, self.supplier, no_host=self.config.no_host, timings=self.timings)
            runner.seed = self._seed
            self._runners.append(runner)
        return runner

    @contextmanager
    def stream(self, state: "StateSlots | None" = None, check: "Check | None" = None) -> Iterator["Stream"]:
        """For one run or several. Whoever takes it must wait for their end."""
        require_unforked()
        streams, ticket = self.engine.streams, object()
        try:
            stream = streams.take(ticket, check)
            stream.state = state
            yield stream
            streams.give_back(stream)
        except BaseException as interruption:
            streams.abandon(ticket, interruption)
            raise

    def wanted(self, names: Sequence[str] | None) -> list[str]:
        if unknown := [name for name in names or () if name not in self._output_names]:
            raise ClinferError(
                f"the model has no output {unknown[0]!r}; its outputs are {list(self._output_names)}"
            )
        return list(names or (port.name for port in self.outputs))

    def run(
        self,
        names: Sequence[str] | None,
        given: Mapping[str, Any],
        *,
        on_device: Collection[str] = (),
        trace: "Trace | None" = None,
        runner: "Runner | None" = None,
        check: "Check | None" = None,
    ) -> list[Any]:
        """The named outputs, or all of them: the caller's own arrays, or for `on_device`, a run's tensors.

        `check` is called now and then, and ends the run if it raises.
        """
        require_unforked()  # before any lock, which a thread of the parent may have held
        request = None if on_device or trace or runner else request_of(names, given)
        last_request, shortcut = self._last
        if shortcut and request == last_request and shortcut.serves(given):
            try:
                return self._repeat(shortcut, given, check)
            except HalfOverflowError:
                self._last = None, None
        wanted, feeds = self.wanted(names), check_feeds(self.inputs, self.optional, given)
        chosen = runner or self.runner

        def attempt() -> list[Any]:
            if trace:
                trace.visits.clear()
            with self.stream(None, check) as stream:
                run = chosen.start(feeds, wanted, stream, trace)
                if not self._has_run:
                    with self.timings.phase("run"), seldom_collecting():
                        self._has_run = run.in_stages = True
                        return run.outputs(on_device)
                seconds = self.timings.seconds
                start = time.perf_counter() - sum(seconds.values())
                run.is_repeated = request is not None and request == last_request
                outputs = run.outputs(on_device)
                seconds["run"] += max(time.perf_counter() - sum(seconds.values()) - start, 0)
                self._last = request, run.shortcut() if run.is_repeated else None
                return outputs

        return self.widened.curing(chosen, attempt)

    def _repeat(self, shortcut: "Shortcut", given: Mapping[str, Any], check: "Check | None") -> list[Any]:
        """Does what `stream` does, without the cost of a generator."""
        start, streams, ticket = time.perf_counter(), self.engine.streams, object()
        try:
            stream = streams.take(ticket, check)
            outputs = shortcut.run(stream, given)
            streams.give_back(stream)
        except BaseException as interruption:
            streams.abandon(ticket, interruption)
            raise
        self.timings.seconds["run"] += time.perf_counter() - start
        return outputs

    def stop(self) -> None:
        """Refuse further runs, and wait for those in progress."""
        with self._starting:
            self.is_closed = True
        if self._engine:
            self._engine.streams.close()

    def close(self) -> None:
        """Free the device's memory and the model's, once the runs in progress have ended."""
        if is_forked():
            return
        self.stop()
        self._last = None, None
        if self._supplier:
            self._supplier.stop()
        for runner in self._runners:
            runner.release()
        if self._engine:
            self._engine.release()
        self.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def kernels(self) -> str:
        """Which computed the latest run: generic, mixed or final."""
        tiers = {tier for runner in self._runners for tier in runner.tiers.copy()}
        return "mixed" if len(tiers) > 1 else next(iter(tiers), "final")

    def report(self) -> dict[str, Any]:
        """What `run --json` says of this session, besides the outputs."""
        info, options = self.engine.info, self.engine.options
        return {
            "device": info.name,
            "mem": next((runner.mem for runner in self._runners if runner.mem), None)
            or (info.default_mem(options.precision) if options.mem == "auto" else options.mem),
            "precision": options.precision,
            "kernels": self.kernels,
            "programs_compiled": self.engine.programs.compiled,
            "host_nodes": [name for runner in self._runners for name in runner.host_nodes],
            "timings_ms": self.timings.milliseconds(),
        }
