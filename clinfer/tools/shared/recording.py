"""Opens up a run: the plans that it takes, with their layers and inputs, and each layer's output."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from clinfer.engine.model import Model
from clinfer.engine.running.loaded_segment import LoadedSegment
from clinfer.engine.running.runner import Trace
from clinfer.ir.layers import Layer, Network
from clinfer.ir.tensor import POSITIONS, Array, Value
from clinfer.plan.options import Options
from clinfer.plan.plan import IN_PLACE, LayerInfo
from clinfer.runtime.devices import driver_errors
from clinfer.runtime.executable import ResidentPlan, enqueue_launch
from clinfer.runtime.replay import Replay
from clinfer.tools.shared.places import read_place

Feeds = Mapping[str, Array]


@dataclass(frozen=True)
class RecordedPlan:
    """One plan of a run. A model without control flow, host nodes or shapes that depend on data has one."""

    lowered: Network
    network: Network  # after the passes: its layers are the plan's
    resident: ResidentPlan
    executable: Replay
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


def record_run(session: Model, feeds: Feeds) -> Recording:
    """Plan afresh for exactly these shapes, with the tuning that the engine has now, and run once."""
    engine, trace, start = session.engine, Trace(), time.perf_counter()
    runner = session.new_runner(is_exact=True, keeps_networks=True)
    outputs = dict(zip(session.wanted(None), session.run(None, feeds, trace=trace, runner=runner)))
    recorded: dict[LoadedSegment, RecordedPlan] = {}
    for visit in trace.visits.values():
        network, work, earlier = visit.loaded.network, visit.loaded.work, recorded.get(visit.loaded)
        assert network is not None and isinstance(work, ResidentPlan)
        if earlier:
            recorded[visit.loaded] = replace(earlier, runs=earlier.runs + visit.count)
        else:
            replay, options = engine.replay(work), engine.probed_options()
            recorded[visit.loaded] = RecordedPlan(
                network, engine.optimised(network), work, replay, options, visit.feeds, visit.count
            )
    return Recording(outputs, list(recorded.values()), trace.host_nodes, time.perf_counter() - start)


def _read_output(executable: Replay, info: LayerInfo, output: Value) -> Array:
    """Its rows may lie within those of a wider block."""
    flat = read_place(executable, info.place, (output.rows - 1) * info.pitch + output.pitch)
    return (
        sliding_window_view(flat, output.pitch)[:: info.pitch].flatten()
        if info.pitch > output.pitch
        else flat
    )


def step_through(
    segment: RecordedPlan, wanted: Collection[Value] | None = None
) -> Iterator[tuple[int, Array]]:
    """Each layer's number and flat output as stored, read before a later layer can reuse the memory."""
    executable, plan = segment.executable, segment.executable.plan
    executable.upload(segment.feeds)
    steps = defaultdict(list)
    for launch, step in zip(plan.launches, executable.steps):
        steps[launch.layer].append(step)
    for index, (info, layer) in enumerate(zip(plan.layers, segment.network.layers)):
        with driver_errors(f"running layer {info.name!r}"):
            for step in steps[index]:
                enqueue_launch(executable.queue, *step)
        if (steps[index] or info.kernel == IN_PLACE) and (wanted is None or layer.output in wanted):
            yield index, _read_output(executable, info, layer.output)
    with driver_errors("waiting for the device"):
        executable.queue.finish()
    executable.stream.finish()
