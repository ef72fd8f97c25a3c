"""Tells a fault from the drift that follows when two runtimes round a quantised model's ties differently."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clinfer.ir.tensor import Array
from clinfer.tools.shared.agreement import Comparison, Tolerance, compare, compare_values
from clinfer.tools.shared.recording import RecordedPlan
from clinfer.tools.verify.departure import inner_tensors, is_rare, quantised_names

PinnedRun = Callable[[Sequence[str], Mapping[str, Array]], dict[str, Any]]


@dataclass(frozen=True)
class Ties:
    tensors: int  # that were compared
    values: int
    rounded_otherwise: int
    fault: Comparison | None  # the first tensor that differs by more than ties


def check_ties(
    segments: list[RecordedPlan],
    outputs: Mapping[str, Any],
    known: set[str],
    run: PinnedRun,
    tolerance: Tolerance,
) -> Ties:
    """The reference computes each tensor from clinfer's earlier ones, so that nothing accumulates."""
    ours = {name: array for name, array in inner_tensors(segments).items() if name in known}
    theirs, quantised = run(list({**ours, **outputs}), ours), quantised_names(segments)
    values, otherwise, faults = 0, 0, []
    for name, array in ours.items():
        is_float = array.dtype.kind == "f"
        found = compare(name, array, theirs[name], tolerance if is_float else Tolerance())
        is_a_step = (
            found.max_error is not None and (is_float or found.max_error == 1) and "NaN" not in found.problem
        )
        if not found.agrees and not (name in quantised and is_a_step and is_rare(found)):
            faults.append(found)
        values, otherwise = values + array.size * (name in quantised), otherwise + found.differing
    for name in outputs.keys() - ours.keys():
        faults += [x for x in compare_values(name, outputs[name], theirs[name], tolerance) if not x.agrees]
    return Ties(len(ours), values, otherwise, next(iter(faults), None))
