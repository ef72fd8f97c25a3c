"""Says for which sizes a plan is right."""

from dataclasses import dataclass

from clinfer.engine.running.loaded_segment import LoadedSegment
from clinfer.ir import polynomial as poly
from clinfer.ir.tracer import Range

_FAR = 1 << 20  # bounds beyond it only keep tensors within the limits


@dataclass(frozen=True)
class SizeRange:
    name: str
    low: int | None
    high: int | None
    pinned_by: str | None  # the node that needs this one value


@dataclass(frozen=True)
class PlanRange:
    sizes: list[SizeRange]
    conditions: list[str]  # that the sizes must also meet


def _condition(formula: str, guard: Range) -> list[str]:
    if guard.low is not None and guard.low == guard.high:
        return [f"{formula} = {guard.low}"]
    bounds = [(">=", guard.low), ("<=", guard.high), *(("!=", value) for value in sorted(guard.excluded))]
    return [f"{formula} {sign} {bound}" for sign, bound in bounds if bound is not None and abs(bound) < _FAR]


def range_of(loaded: LoadedSegment) -> PlanRange:
    """It must have kept its tracer."""
    tracer = loaded.tracer
    assert tracer is not None
    sizes = [
        SizeRange(name, size, size, loaded.pins.get(name) or None)
        for name, size in loaded.fixed_sizes.items()
    ]
    for index in tracer.variables:
        name, (low, high) = tracer.atoms[index].name, tracer.variable_bounds(index)
        first, last = (None if abs(end) >= 2**63 - 1 else end for end in (low, high))
        sizes.append(SizeRange(name, first, last, loaded.pins.get(name) or None))
    conditions = []
    for core, guard in tracer.guards.items():
        is_listed = poly.as_atom(core) in tracer.variables
        conditions += _condition(tracer.text(core), Range(excluded=guard.excluded) if is_listed else guard)
    return PlanRange(sizes, conditions)


def range_text(size: SizeRange) -> str:
    if size.low is not None and size.low == size.high:
        text = f"{size.name} = {size.low}"
    elif size.low is None:
        text = f"any {size.name}" if size.high is None else f"{size.name} up to {size.high:,}"
    else:
        text = f"{size.name} from {size.low}" + f" to {size.high or 0:,}" * (size.high is not None)
    return text + f" (pinned by node {size.pinned_by!r})" * bool(size.pinned_by)
