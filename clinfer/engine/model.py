"""A model on a device, as the Python interface and the tools both use it.

What only a cold start needs is imported on first use.
"""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from clinfer.cache import drivers
from clinfer.cache.settings import cache_root
from clinfer.cache.store import Store
from clinfer.engine.feeds import check_feeds
from clinfer.engine.source import ModelSource, Origin
from clinfer.engine.timings import Timings
from clinfer.errors import ClinferError
from clinfer.ir.graph import Graph, all_nodes
from clinfer.ir.tensor import Array
from clinfer.plan.options import Options
from clinfer.runtime.process import is_forked, require_unforked

if TYPE_CHECKING:
    from clinfer.engine.executor import Engine
    from clinfer.engine.runner import DynamicRun, Runner
    from clinfer.runtime.executable import Executable

_MOST_PLANS = 8  # each holds its activations on the device
_POWER_MODES = ("normal", "low", "high")


class Model:
    """Any number of threads may call it; their runs take turns."""

    def __init__(
        self,
        origin: Origin,
        device: int | str | None = None,
        mem: str = "auto",
        precision: str = "fp32",
        cache_dir: str | os.PathLike[str] | None = None,
        *,
        keep_fp32: Sequence[str] = (),
        conv: str = "auto",
        tensor_cores: bool = True,
        power: str = "normal",
        use_cache: bool = True,
        require_cache: bool = False,
        no_host: bool = False,
    ) -> None:
        require_unforked()
        kept = (keep_fp32,) if isinstance(keep_fp32, str) else tuple(sorted(set(keep_fp32)))
        options = Options(mem, precision, kept, conv, tensor_cores)
        if power not in _POWER_MODES:
            raise ClinferError(f"power must be one of {', '.join(_POWER_MODES)}, not {power!r}")
        if require_cache and not use_cache:
            raise ClinferError("--require-cache contradicts --no-cache")
        self.no_host = no_host
        self.timings = Timings()
        self.store = Store(cache_dir) if use_cache else None
        self.source = ModelSource(origin, self.store, self.timings)
        wanted_device = None if device is None else str(device)
        self.engine = self._start(wanted_device, options, cache_dir, power, require_cache)
        with self.timings.phase("load"):
            self._take_outline(self.source.open(self.engine.start_probe))
        self._plans: OrderedDict[object, Executable | DynamicRun] = OrderedDict()
        self.runner: Runner | None = None  # for what one plan cannot hold
        self._lock = threading.Lock()
        self._mem: str | None = None  # of the latest plan
        self._has_run = self._closed = False

    def _start(
        self,
        wanted: str | None,
        options: Options,
        cache_dir: str | os.PathLike[str] | None,
        power: str,
        require_cache: bool,
    ) -> "Engine":
        with self.timings.phase("import"):  # while the model is being hashed
            from clinfer.engine.avoided import with_avoided
            from clinfer.engine.executor import Engine
            from clinfer.engine.tunings import load_tunings
            from clinfer.runtime.devices import choose_device

        with self.timings.phase("device_start"):
            drivers.settle(self.store)
            device = choose_device(wanted)
            if options.mem == "image" and not device.info.has_images:
                raise ClinferError(f"{device.info.name} has no images: use --mem buffer")
            engine = Engine(device, options, store=self.store, power=power, may_compile=not require_cache)
        engine.timings = self.timings
        # Even with no cache: a kernel known to be wrong here must stay unused.
        engine.info = with_avoided(cache_root(cache_dir), device.info)
        if self.store:
            engine.tuning.update(load_tunings(self.store.root, device.info))
        return engine

    def _take_outline(self, graph: Graph) -> None:
        self.inputs, self.outputs, self.metadata = graph.inputs, graph.outputs, graph.metadata
        self.optional = {port.name for port in graph.inputs if port.name in graph.initializers}
        if unknown := set(self.engine.options.keep_fp32):
            for node in (*graph.nodes, *all_nodes(graph)):
                unknown -= {node.name, node.op}
        if unknown:
            raise ClinferError(f"keep_fp32: the model has no node or operator {min(unknown)!r}")

    @property
    def graph(self) -> Graph:
        return self.source.graph

    @property
    def outline(self) -> Graph:
        """Quicker than `graph`, for a caller that reads the value of no array."""
        return self.source.outline

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Array]:
        """The named outputs, or all of them, as arrays that the caller owns."""
        require_unforked()  # before the lock, which a thread of the parent may have held
        known = [port.name for port in self.outputs]
        wanted = list(output_names or known)
        if unknown := [name for name in wanted if name not in known]:
            raise ClinferError(f"the model has no output {unknown[0]!r}; its outputs are {known}")
        feeds = check_feeds(self.inputs, self.optional, input_feed)
        with self._lock:
            runner = self.prepare(feeds, wanted)
            if self._has_run:
                start = time.perf_counter()
                results = runner.run(feeds)
                self.timings.seconds["run"] += time.perf_counter() - start
            else:
                with self.timings.phase("run"):
                    results = runner.run_in_stages(feeds, self.timings.phase)
                self._has_run = True
        return [results[name] for name in wanted]

    def close(self) -> None:
        """Free the device's memory and the model's, once a run in progress has ended."""
        if is_forked():
            return
        with self._lock:
            self._closed = True
            self._plans.clear()
            if self.runner:
                self.runner.release()
            self.engine.release()
            self.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def report(self) -> dict[str, Any]:
        """What `run --json` says of this session, besides the outputs."""
        info, options = self.engine.info, self.engine.options
        return {
            "device": info.name,
            "mem": self._mem or (info.default_mem if options.mem == "auto" else options.mem),
            "precision": options.precision,
            "programs_compiled": self.engine.programs.compiled,
            "host_nodes": list(self.runner.host_nodes) if self.runner else [],
            "timings_ms": self.timings.milliseconds(),
        }

    def prepare(
        self, feeds: Mapping[str, Array], wanted: list[str] | None = None
    ) -> "Executable | DynamicRun":
        if self._closed:
            raise ClinferError("the session is closed")
        wanted = wanted or [port.name for port in self.outputs]
        if not all(isinstance(feed, np.ndarray) for feed in feeds.values()):  # a sequence or an optional
            return self._dynamic(wanted)
        specs = {name: (array.shape, array.dtype) for name, array in feeds.items()}
        key = (*specs.items(), *wanted)
        if key not in self._plans:
            self._plans[key] = self._plan(specs, wanted)
            if len(self._plans) > _MOST_PLANS:
                self._plans.popitem(last=False)
        self._plans.move_to_end(key)
        return self._plans[key]

    def _dynamic(self, wanted: list[str]) -> "DynamicRun":
        from clinfer.engine.partitioner import lacking_types
        from clinfer.engine.runner import DynamicRun, Runner

        if self.runner is None:
            engine = self.engine
            lacking, room = lacking_types(engine.info), engine.info.global_memory // 4
            self.runner = Runner(self.graph, engine.compile, lacking, self.no_host, room)
        return DynamicRun(self.runner, tuple(wanted))

    def _plan(self, specs: Mapping[str, Any], wanted: list[str]) -> "Executable | DynamicRun":
        from clinfer.engine.plan_cache import PlanEntry

        entry = executable = None
        if self.store and self.source.key:
            with self.timings.phase("load"):
                entry = PlanEntry(self.store, self.engine, self.source.key, self.source.name, specs, wanted)
                executable = entry.load()
        if executable is None:
            with self.timings.phase("import"):
                from clinfer.engine.partitioner import lacking_types
                from clinfer.ir.builder import NotStaticError
                from clinfer.ops.lowering import lower

            with self.timings.phase("compile"):
                try:
                    network = lower(self.graph, specs, wanted, lacking_types(self.engine.info))
                except NotStaticError:
                    if entry:
                        entry.remember()
                    return self._dynamic(wanted)
                executable = self.engine.compile(network, entry)
        if entry:
            entry.remember()
        self._mem = executable.plan.mem
        return executable
