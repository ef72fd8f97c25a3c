"""Opens up a run: the plans that it takes, with their layers and inputs, and each layer's output."""

import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from clinfer.engine.model import Model
from clinfer.engine.partitioner import lacking_types
from clinfer.engine.runner import Runner, Trace, Visit
from clinfer.ir.builder import NotStaticError
from clinfer.ir.layers import Layer, Network
from clinfer.ir.tensor import POSITIONS, Array, Value
from clinfer.ops.lowering import lower
from clinfer.passes import optimise
from clinfer.plan.options import Options
from clinfer.plan.plan import Plan
from clinfer.runtime.devices import driver_errors
from clinfer.runtime.executable import Executable
from clinfer.tools.places import read_place

Feeds = Mapping[str, Array]


@dataclass(frozen=True)
class RecordedPlan:
    """One plan of a run. A model without control flow, host nodes or shapes that depend on data has one."""

    lowered: Network
    network: Network  # after the passes: its layers are the plan's
    executable: Executable
    options: Options  # as they were scheduled with
    feeds: Feeds  # of its first use
    runs: int

    def input_memory(self) -> dict[Value, Array]:
        return {tensor.value: np.ravel(self.feeds[name]) for name, tensor in self.network.inputs.items()}


@dataclass(frozen=True)
class Recording:
    outputs: dict[str, Any]
    segments: list[RecordedPlan]
    host_nodes: list[str]
    seconds: float  # that planning and running took

    @property
    def mem(self) -> str:
        return self.segments[0].executable.plan.mem

    def replay(self) -> None:
        """The device's share of the run again, transfers included."""
        for segment in self.segments:
            for _ in range(segment.runs):
                segment.executable.run(segment.feeds)


def computed_sources(layer: Layer) -> list[Value]:
    return [value for value in layer.sources() if value.data is None and value is not POSITIONS]


def _lower_whole(session: Model, feeds: Feeds) -> Network | None:
    """None unless one plan holds the model."""
    if not all(isinstance(feed, np.ndarray) for feed in feeds.values()):
        return None
    specs = {name: (array.shape, array.dtype) for name, array in feeds.items()}
    try:
        return lower(session.graph, specs, _output_names(session), lacking_types(session.engine.info))
    except NotStaticError:
        return None


def _output_names(session: Model) -> list[str]:
    return [output.name for output in session.outputs]


def record_run(session: Model, feeds: Feeds) -> Recording:
    """Plan afresh, with the tuning that the session's engine has now, and run once."""
    engine, trace, start = session.engine, Trace(), time.perf_counter()
    if network := _lower_whole(session, feeds):
        visits = [Visit(network, engine.compile(network), dict(feeds), 1)]
        outputs = visits[0].runnable.run(feeds)
    else:
        runner = Runner(session.graph, engine.compile, lacking_types(session.engine.info), session.no_host)
        outputs = runner.run(feeds, _output_names(session), trace)
        visits = list(trace.visits.values())
    segments = [
        RecordedPlan(v.network, optimise(v.network), v.runnable, engine.probed_options(), v.feeds, v.count)
        for v in visits
        if isinstance(v.runnable, Executable)
    ]
    return Recording(outputs, segments, trace.host_nodes, time.perf_counter() - start)


def plan_model(session: Model, feeds: Feeds) -> tuple[list[tuple[Network, Plan]], list[str]]:
    """The plans with their layers, and the host nodes. Only a model of several plans is compiled and run."""
    if network := _lower_whole(session, feeds):
        return [(optimise(network), session.engine.schedule(network).plan)], []
    recording = record_run(session, feeds)
    return [
        (segment.network, segment.executable.plan) for segment in recording.segments
    ], recording.host_nodes


def step_through(
    segment: RecordedPlan, wanted: Collection[Value] | None = None
) -> Iterator[tuple[int, Array]]:
    """Each layer's number and flat output as stored, read before a later layer can reuse the memory."""
    executable, plan = segment.executable, segment.executable.plan
    _uploading = executable.upload(segment.feeds)
    for index, (launch, step) in enumerate(zip(plan.launches, executable.steps)):
        info, output = plan.layers[launch.layer], segment.network.layers[launch.layer].output
        with driver_errors(f"running layer {info.name!r}"):
            cl.enqueue_nd_range_kernel(executable.queue, *step)
        is_last = index + 1 == len(plan.launches) or plan.launches[index + 1].layer != launch.layer
        if is_last and (wanted is None or output in wanted):
            yield launch.layer, read_place(executable, info.place, output.extent)
    with driver_errors("waiting for the device"):
        executable.queue.finish()
