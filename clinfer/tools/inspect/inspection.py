"""What a model takes, gives and needs, and what would run for it on a device."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from clinfer.engine.device.executor import Engine
from clinfer.engine.feeds import check_feeds
from clinfer.engine.model import Model
from clinfer.engine.running.loaded_segment import LoadedSegment, OnHost
from clinfer.engine.running.runner import START, Trace
from clinfer.ir.extent import today
from clinfer.ir.graph import Graph, Port
from clinfer.ir.layers import Network
from clinfer.ir.tensor import TEXEL, Array, round_up
from clinfer.ir.tracer import Tracer
from clinfer.ops.lowering import unsupported
from clinfer.plan.plan import Plan, weight_bytes
from clinfer.runtime.devices import Device
from clinfer.tools.inspect.ranges import PlanRange, range_of
from clinfer.tools.shared.setup import Setup

_EFFICIENCY = 0.5
_LAUNCH_MS = 0.01


@dataclass(frozen=True)
class PortSummary:
    name: str
    type: str
    shape: tuple[int | str | None, ...] | None
    optional: bool  # it has a default in the model


@dataclass(frozen=True)
class Outline:
    """All that can be said without shapes or a device."""

    opset: int
    inputs: list[PortSummary]
    outputs: list[PortSummary]
    parameters: int
    parameter_bytes: int
    operators: dict[str, int]
    unsupported: list[str]


@dataclass(frozen=True)
class Rates:
    """Guessed from the device's description; nothing is measured."""

    gflops_per_s: float
    gb_per_s: float
    launch_ms: float = _LAUNCH_MS


@dataclass(frozen=True)
class LayerSummary:
    plan: int  # control flow, host nodes and shapes that depend on data each end a plan
    name: str
    kind: str
    nodes: tuple[str, ...]
    ops: tuple[str, ...]
    kernel: str
    launches: int
    storage: str
    stored_type: str
    note: str
    shape: tuple[int, ...]
    flops: int
    output_bytes: int
    traffic_bytes: int
    estimated_ms: float


@dataclass(frozen=True)
class Schedule:
    device: str
    mem: str
    precision: str
    input_shapes: dict[str, tuple[int, ...]]
    weight_bytes: int
    activation_bytes: int
    assumed: Rates
    host_nodes: list[str]
    ranges: list[PlanRange]  # of each plan
    layers: list[LayerSummary] = field(default_factory=list)


def _summarise_port(port: Port, graph: Graph, is_input: bool) -> PortSummary:
    text = "unknown" if port.dtype is None else "string" if port.dtype.kind == "O" else port.dtype.name
    for container in reversed(port.containers):
        text = f"{container} of {text}"
    return PortSummary(port.name, text, port.shape, is_input and port.name in graph.initializers)


def _count_operators(graph: Graph) -> Counter[str]:
    counts = Counter(f"{node.domain}.{node.op}" if node.domain else node.op for node in graph.nodes)
    return sum((_count_operators(inner) for node in graph.nodes for inner in node.subgraphs), counts)


def outline(graph: Graph) -> Outline:
    return Outline(
        opset=graph.opset,
        inputs=[_summarise_port(port, graph, True) for port in graph.inputs],
        outputs=[_summarise_port(port, graph, False) for port in graph.outputs],
        parameters=sum(array.size for array in graph.initializers.values()),
        parameter_bytes=sum(array.nbytes for array in graph.initializers.values()),
        operators=dict(_count_operators(graph).most_common()),
        unsupported=unsupported(graph),
    )


def _guess_rates(device: Device) -> Rates:
    info, gigahertz = device.info, (device.handle.max_clock_frequency or 1000) / 1000
    lanes = 2 * info.vector_width if info.is_cpu else info.traits.lanes
    shared_bandwidth = min(10.0 * info.compute_units, 50.0)
    bandwidth = shared_bandwidth if info.is_cpu or info.unified_memory else 15.0 * info.cores
    return Rates(round(2 * lanes * info.compute_units * gigahertz * _EFFICIENCY, 1), bandwidth)


def _summarise_layers(number: int, network: Network, plan: Plan, rates: Rates) -> list[LayerSummary]:
    # The first ONNX tensor that is all of a value has the shape that its node gave it.
    views = [*network.outputs.values(), *reversed(network.named.values())]
    shapes = {x.value: tuple(map(today, x.shape)) for x in views if today(x.size) == today(x.value.size)}
    launches = Counter(launch.layer for launch in plan.launches)
    return [
        LayerSummary(
            plan=number,
            name=info.name,
            kind=info.kind,
            nodes=info.nodes,
            ops=info.ops,
            kernel=info.kernel,
            launches=launches[index],
            storage=info.storage,
            stored_type=info.place.dtype,
            note=info.note,
            shape=shapes.get(layer.output, (info.rows, info.cols)),
            flops=info.flops,
            output_bytes=info.rows
            * min(info.pitch, round_up(info.cols, TEXEL))
            * np.dtype(info.place.dtype).itemsize,
            traffic_bytes=info.traffic,
            estimated_ms=launches[index] * rates.launch_ms
            + max(info.flops / rates.gflops_per_s, info.traffic / rates.gb_per_s) / 1e6,
        )
        for index, (layer, info) in enumerate(zip(network.layers, plan.layers))
    ]


@dataclass(frozen=True)
class _Unbuilt:
    plan: Plan

    def submit(self, *_: object) -> NoReturn:
        raise AssertionError("it was never compiled")


class _SchedulesOnly:
    """A target that compiles nothing."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.lacking = engine, engine.lacking
        self.needs_exact_sizes, self.is_tuned = engine.needs_exact_sizes, engine.is_tuned

    def compile(self, network: Network, tracer: Tracer, /) -> _Unbuilt:
        return _Unbuilt(self._engine.schedule(network, tracer).plan)


def _plan_model(
    session: Model, feeds: Mapping[str, Array]
) -> tuple[dict[LoadedSegment, tuple[int, ...]], list[str]]:
    """Each segment's variables, and the host nodes. Only a model of several plans is compiled and run."""
    runner = session.new_runner(target=_SchedulesOnly(session.engine), keeps_networks=True)
    checked = check_feeds(session.inputs, session.optional, feeds)
    run = runner.start(checked, session.wanted(None), session.engine.streams[0])
    loaded, variables, _ = run.add(START, run.feeds)
    if (
        loaded.segment.control_flow is None
        and loaded.segment.continuation is None
        and not isinstance(loaded.work, OnHost)
    ):
        return {loaded: variables} if loaded.work else {}, []
    session.run(None, feeds, trace=(trace := Trace()), runner=session.new_runner(keeps_networks=True))
    segments: dict[LoadedSegment, tuple[int, ...]] = {}
    for loaded, variables in trace.visits:
        segments.setdefault(loaded, variables)
    return segments, trace.host_nodes


def describe_schedule(setup: Setup, feeds: Mapping[str, Array]) -> Schedule:
    session = setup.session()
    device, (segments, host_nodes) = session.engine.device, _plan_model(session, feeds)
    ranges, rates = [range_of(loaded) for loaded in segments], _guess_rates(device)
    planned = [(s.network, s.segment.plan.at(v)) for s, v in segments.items() if s.network and s.segment.plan]
    plans = [plan for _, plan in planned]
    return Schedule(
        device=device.info.name,
        mem=plans[0].mem if plans else "none",
        precision=setup.precision,
        input_shapes={name: np.shape(array) for name, array in feeds.items()},
        weight_bytes=weight_bytes(plans),
        activation_bytes=max((plan.working_bytes for plan in plans), default=0),
        assumed=rates,
        host_nodes=host_nodes,
        ranges=ranges,
        layers=[
            row
            for n, (net, plan) in enumerate(planned)
            for row in _summarise_layers(n, session.engine.optimised(net), plan, rates)
        ],
    )
