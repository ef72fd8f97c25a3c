"""Finds the first layer whose output departs from a reference."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from clinfer.errors import ClinferError
from clinfer.ir.layers import Layer
from clinfer.ir.reference import evaluate
from clinfer.ir.tensor import Array, Tensor, Value
from clinfer.plan.plan import LayerInfo
from clinfer.tools.shared.agreement import Comparison, Tolerance, compare
from clinfer.tools.shared.recording import RecordedPlan, computed_sources, step_through

BY_NUMPY = "NumPy, given this layer's inputs"
_LEAP = 10  # rounding errors grow by less from one layer to the next
_MOST_TIES = 1e-3  # as a share of a tensor


@dataclass(frozen=True)
class Departure:
    layer: int  # counted from zero over all plans, as `inspect` lists them
    node: str
    nodes: tuple[str, ...]
    ops: tuple[str, ...]
    kernel: str
    storage: str
    against: str
    gradual: bool  # the layers before it had nearly as large an error
    tie: bool  # it quantises, and rounds a few values the other way
    comparison: Comparison


@dataclass(frozen=True)
class _Step:
    number: int
    layer: Layer
    info: LayerInfo
    memory: Mapping[Value, Array]  # has its sources and its output
    named: Mapping[str, Tensor]  # the ONNX tensors that view its output


def _steps(segments: list[RecordedPlan]) -> Iterator[_Step]:
    first = 0
    for segment in segments:
        layers = segment.network.layers
        views: dict[Value, dict[str, Tensor]] = {}
        for name, tensor in segment.network.named.items():
            views.setdefault(tensor.value, {})[name] = tensor
        last_use = {value: index for index, layer in enumerate(layers) for value in computed_sources(layer)}
        memory = segment.input_memory()
        for index, flat in step_through(segment):
            layer, info = layers[index], segment.executable.plan.layers[index]
            memory[layer.output] = flat.astype(layer.output.dtype)
            yield _Step(first + index, layer, info, memory, views.get(layer.output, {}))
            memory = {value: kept for value, kept in memory.items() if last_use.get(value, -1) > index}
        first += len(layers)


def surviving_names(segments: list[RecordedPlan]) -> list[str]:
    """The ONNX tensors that some layer writes; the others were fused away."""
    written = {layer.output for segment in segments for layer in segment.network.layers}
    return [n for s in segments for n, tensor in s.network.named.items() if tensor.value in written]


def inner_tensors(segments: list[RecordedPlan]) -> dict[str, Array]:
    return {
        name: tensor.array(step.memory[tensor.value])
        for step in _steps(segments)
        for name, tensor in step.named.items()
    }


def _pairs(step: _Step, expected: Mapping[str, Array], against: str) -> list[tuple[str, str, Array, Array]]:
    """Name, source of the expected values, actual and expected, for all that can be said of a layer."""
    flat = step.memory[step.layer.output]
    if known := [name for name in step.named if isinstance(expected.get(name), np.ndarray)]:
        return [(name, against, step.named[name].array(flat), expected[name]) for name in known]
    whole = step.layer.output.whole()
    try:
        wanted = evaluate(step.layer, step.memory)
    except ClinferError:  # a failed check, which the run itself has reported
        return []
    name, view = next(iter(step.named.items()), (step.info.name, whole))
    return [(name, BY_NUMPY, view.array(flat), view.array(wanted))]


def _quantises(info: LayerInfo) -> bool:
    return any("Quantize" in op or op.startswith("QLinear") for op in info.ops)


def quantised_names(segments: list[RecordedPlan]) -> set[str]:
    """The ONNX tensors of the layers that round to a step."""
    layers = (pair for s in segments for pair in zip(s.network.layers, s.executable.plan.layers))
    rounded = {layer.output for layer, info in layers if _quantises(info)}
    return {name for s in segments for name, tensor in s.network.named.items() if tensor.value in rounded}


def is_rare(comparison: Comparison) -> bool:
    return comparison.differing <= max(_MOST_TIES * prod(comparison.shape), 1)


def _is_tie(step: _Step, actual: Array, comparison: Comparison) -> bool:
    return (
        _quantises(step.info)
        and actual.dtype.kind in "iu"
        and comparison.max_error == 1
        and is_rare(comparison)
    )


def first_departure(
    segments: list[RecordedPlan], expected: Mapping[str, Array], against: str, tolerance: Tolerance
) -> Departure | None:
    """The first layer where the error leaps past the tolerance, or else the first where it creeps past.

    A layer with no tensor in `expected` is compared with NumPy's result for the device's own inputs.
    So is every layer after a rounding tie, from which the two sides drift apart.
    """
    # An absolute bound was chosen for the outputs, and means nothing at another layer's scale.
    tolerance = replace(tolerance, atol=None)
    creeping, drift = None, 0.0
    for step in _steps(segments):
        for name, source, actual, wanted in _pairs(step, expected, against):
            comparison = compare(name, actual, wanted, tolerance if wanted.dtype.kind == "f" else Tolerance())
            error, info = comparison.relative_error, step.info
            if not comparison.agrees:
                is_gradual = (
                    error is not None
                    and error < _LEAP * drift
                    and source != BY_NUMPY
                    and np.array_equal(np.isfinite(actual), np.isfinite(wanted))
                )
                departure = Departure(
                    layer=step.number,
                    node=info.name,
                    nodes=info.nodes,
                    ops=info.ops,
                    kernel=info.kernel,
                    storage=info.storage,
                    against=source,
                    gradual=is_gradual,
                    tie=_is_tie(step, actual, comparison),
                    comparison=comparison,
                )
                if departure.tie:
                    expected = {}
                elif not is_gradual:
                    return departure
                creeping = creeping or departure
            drift = max(drift, error or 0.0)
    return creeping
