"""The Python interface: joins loading, lowering, scheduling and running.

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
from clinfer.compat import PROVIDER, ModelMetadata, NodeArg, is_session_options
from clinfer.errors import ClinferError
from clinfer.feeds import check_feeds
from clinfer.ir.graph import Graph, Port, all_nodes
from clinfer.ir.tensor import Array
from clinfer.model_source import ModelSource
from clinfer.plan.options import Options
from clinfer.runtime.process import is_forked, require_unforked
from clinfer.timings import Timings

if TYPE_CHECKING:
    from clinfer.compat import SessionOptions
    from clinfer.dynamic import DynamicRun, Runner
    from clinfer.engine import Engine
    from clinfer.runtime.executable import Executable

_MOST_PLANS = 8  # each holds its activations on the device
_POWER_MODES = ("normal", "low", "high")


def _describe(port: Port) -> NodeArg:
    name = "undefined" if port.dtype is None else port.dtype.name
    element = {"float32": "float", "float64": "double"}.get(name, name)
    text = f"tensor({element})"
    for container in reversed(port.containers):
        text = f"{container.replace('sequence', 'seq')}({text})"
    return NodeArg(port.name, [] if "sequence" in port.containers else list(port.shape or ()), text)


class InferenceSession:
    """A model on a device. It plans and compiles for each new set of input shapes, on first use.

    Any number of threads may call it; their runs take turns. ONNX Runtime's session options and providers
    are accepted, by keyword or in its positions, and have no effect: `device` chooses the device.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        device: "int | str | SessionOptions | None" = None,
        mem: str | Sequence[object] | None = "auto",
        precision: str | Sequence[object] | None = "fp32",
        cache_dir: str | os.PathLike[str] | None = None,
        *,
        keep_fp32: Sequence[str] = (),
        conv: str = "auto",
        tensor_cores: bool = True,
        power: str = "normal",
        use_cache: bool = True,
        require_cache: bool = False,
        no_host: bool = False,
        sess_options: object = None,
        providers: Sequence[object] | None = None,
        provider_options: Sequence[object] | None = None,
    ) -> None:
        require_unforked()
        options = Options(
            "auto" if isinstance(mem, list | tuple | None) else str(mem),
            "fp32" if isinstance(precision, list | tuple | None) else str(precision),
            (keep_fp32,) if isinstance(keep_fp32, str) else tuple(sorted(set(keep_fp32))),
            conv,
            tensor_cores,
        )
        if power not in _POWER_MODES:
            raise ClinferError(f"power must be one of {', '.join(_POWER_MODES)}, not {power!r}")
        if require_cache and not use_cache:
            raise ClinferError("--require-cache contradicts --no-cache")
        self._no_host = no_host
        self._timings = Timings()
        self._store = Store(cache_dir) if use_cache else None
        self._source = ModelSource(path_or_bytes, self._store, self._timings)
        wanted_device = None if device is None or is_session_options(device) else str(device)
        self._engine = self._start(wanted_device, options, cache_dir, power, require_cache)
        with self._timings.phase("load"):
            self._take_outline(self._source.open(self._engine.start_probe))
        self._plans: OrderedDict[object, Executable | DynamicRun] = OrderedDict()
        self._runner: Runner | None = None  # for what one plan cannot hold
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
        with self._timings.phase("import"):  # while the model is being hashed
            from clinfer.engine import Engine
            from clinfer.runtime.devices import choose_device
            from clinfer.selftest.record import with_avoided
            from clinfer.tunings import load_tunings

        with self._timings.phase("device_start"):
            drivers.settle(self._store)
            device = choose_device(wanted)
            if options.mem == "image" and not device.info.has_images:
                raise ClinferError(f"{device.info.name} has no images: use --mem buffer")
            engine = Engine(device, options, store=self._store, power=power, may_compile=not require_cache)
        engine.timings = self._timings
        # Even with no cache: a kernel known to be wrong here must stay unused.
        engine.info = with_avoided(cache_root(cache_dir), device.info)
        if self._store:
            engine.tuning.update(load_tunings(self._store.root, device.info))
        return engine

    def _take_outline(self, graph: Graph) -> None:
        self._inputs, self._outputs, self._metadata = graph.inputs, graph.outputs, graph.metadata
        self._optional = {port.name for port in graph.inputs if port.name in graph.initializers}
        if unknown := set(self._engine.options.keep_fp32):
            for node in (*graph.nodes, *all_nodes(graph)):
                unknown -= {node.name, node.op}
        if unknown:
            raise ClinferError(f"keep_fp32: the model has no node or operator {min(unknown)!r}")

    @property
    def _graph(self) -> Graph:
        return self._source.graph

    @property
    def _outline(self) -> Graph:
        """Quicker than `_graph`, for a caller that reads the value of no array."""
        return self._source.outline

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self._inputs if port.name not in self._optional]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default in the model."""
        return [_describe(port) for port in self._inputs if port.name in self._optional]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self._outputs]

    def get_modelmeta(self) -> ModelMetadata:
        custom = dict(self._metadata.get("custom_metadata_map", {}))
        return ModelMetadata(**{**self._metadata, "custom_metadata_map": custom})

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Array]:
        """The named outputs, or all of them, as arrays that the caller owns."""
        require_unforked()  # before the lock, which a thread of the parent may have held
        known = [port.name for port in self._outputs]
        wanted = list(output_names or known)
        if unknown := [name for name in wanted if name not in known]:
            raise ClinferError(f"the model has no output {unknown[0]!r}; its outputs are {known}")
        feeds = check_feeds(self._inputs, self._optional, input_feed)
        with self._lock:
            runner = self._prepare(feeds, wanted)
            if self._has_run:
                start = time.perf_counter()
                results = runner.run(feeds)
                self._timings.seconds["run"] += time.perf_counter() - start
            else:
                with self._timings.phase("run"):
                    results = runner.run_in_stages(feeds, self._timings.phase)
                self._has_run = True
        return [results[name] for name in wanted]

    def close(self) -> None:
        """Free the device's memory and the model's, once a run in progress has ended."""
        if is_forked():
            return
        with self._lock:
            self._closed = True
            self._plans.clear()
            if self._runner:
                self._runner.release()
            self._engine.release()
            self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _report(self) -> dict[str, Any]:
        """What `run --json` says of this session, besides the outputs."""
        info, options = self._engine.info, self._engine.options
        return {
            "device": info.name,
            "mem": self._mem or (info.default_mem if options.mem == "auto" else options.mem),
            "precision": options.precision,
            "programs_compiled": self._engine.programs.compiled,
            "host_nodes": list(self._runner.host_nodes) if self._runner else [],
            "timings_ms": self._timings.milliseconds(),
        }

    def _prepare(
        self, feeds: Mapping[str, Array], wanted: list[str] | None = None
    ) -> "Executable | DynamicRun":
        if self._closed:
            raise ClinferError("the session is closed")
        wanted = wanted or [port.name for port in self._outputs]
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
        from clinfer.dynamic import DynamicRun, Runner, lacking_types

        if self._runner is None:
            engine = self._engine
            lacking, room = lacking_types(engine.info), engine.info.global_memory // 4
            self._runner = Runner(self._graph, engine.compile, lacking, self._no_host, room)
        return DynamicRun(self._runner, tuple(wanted))

    def _plan(self, specs: Mapping[str, Any], wanted: list[str]) -> "Executable | DynamicRun":
        from clinfer.plan_cache import PlanEntry

        entry = executable = None
        if self._store and self._source.key:
            with self._timings.phase("load"):
                entry = PlanEntry(
                    self._store, self._engine, self._source.key, self._source.name, specs, wanted
                )
                executable = entry.load()
        if executable is None:
            with self._timings.phase("import"):
                from clinfer.dynamic import lacking_types
                from clinfer.ir.builder import NotStaticError
                from clinfer.ops.lowering import lower

            with self._timings.phase("compile"):
                try:
                    network = lower(self._graph, specs, wanted, lacking_types(self._engine.info))
                except NotStaticError:
                    if entry:
                        entry.remember()
                    return self._dynamic(wanted)
                executable = self._engine.compile(network, entry)
        if entry:
            entry.remember()
        self._mem = executable.plan.mem
        return executable
