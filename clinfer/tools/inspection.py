"""What a model takes, gives and needs, and what would run for it on a device."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from clinfer.ir.graph import Graph, Port
from clinfer.ir.layers import Network
from clinfer.ir.tensor import Array
from clinfer.ops.lowering import unsupported
from clinfer.plan.plan import Plan
from clinfer.runtime.devices import Device
from clinfer.tools.recording import plan_model
from clinfer.tools.setup import Setup

_GPU_LANES = {"nvidia": 128, "amd": 64, "intel": 8, "apple": 128, "adreno": 128}  # in a compute unit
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
    lanes = 2 * info.vector_width if info.is_cpu else _GPU_LANES.get(info.family, 32)
    shared_bandwidth = min(10.0 * info.compute_units, 50.0)
    bandwidth = shared_bandwidth if info.is_cpu or info.unified_memory else 15.0 * info.compute_units
    return Rates(round(2 * lanes * info.compute_units * gigahertz * _EFFICIENCY, 1), bandwidth)


def _summarise_layers(number: int, network: Network, plan: Plan, rates: Rates) -> list[LayerSummary]:
    # The first ONNX tensor that is all of a value has the shape that its node gave it.
    views = [*network.outputs.values(), *reversed(network.named.values())]
    shapes = {tensor.value: tensor.shape for tensor in views if tensor.size == tensor.value.size}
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
            output_bytes=layer.output.extent * np.dtype(info.place.dtype).itemsize,
            traffic_bytes=info.traffic,
            estimated_ms=launches[index] * rates.launch_ms
            + max(info.flops / rates.gflops_per_s, info.traffic / rates.gb_per_s) / 1e6,
        )
        for index, (layer, info) in enumerate(zip(network.layers, plan.layers))
    ]


def describe_schedule(setup: Setup, feeds: Mapping[str, Array]) -> Schedule:
    """Nothing is compiled or run, unless what comes next depends on a value that only a run gives."""
    session = setup.session()
    device, (planned, host_nodes) = session.engine.device, plan_model(session, feeds)
    plans, rates = [plan for _, plan in planned], _guess_rates(device)
    return Schedule(
        device=device.info.name,
        mem=plans[0].mem if plans else "none",
        precision=setup.precision,
        input_shapes={name: np.shape(array) for name, array in feeds.items()},
        weight_bytes=sum(
            {a.key: a.nbytes for p in plans for a in p.allocations if a.role == "weights"}.values()
        ),
        activation_bytes=sum(plan.bytes_of("activations", "image", "flags") for plan in plans),
        assumed=rates,
        host_nodes=host_nodes,
        layers=[
            row for n, (net, plan) in enumerate(planned) for row in _summarise_layers(n, net, plan, rates)
        ],
    )
