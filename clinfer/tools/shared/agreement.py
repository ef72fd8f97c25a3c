"""Decides whether two arrays agree, and says by how much they do not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.dtypes import is_float
from clinfer.engine.feeds import shape_text
from clinfer.ir.tensor import Array

_SINGLE_RTOL = 1e-3
_HALF_RTOL = 3e-2
_MASK_SIZE = 1e8  # larger values stand for infinity, and must not excuse errors in the others
_SHOWN = 4


@dataclass(frozen=True)
class Tolerance:
    """An element agrees within `atol + rtol * |expected|`.

    For floats `atol` defaults to `rtol` times the expected tensor's root mean square, since the rounding
    error of a sum follows its terms and not its result. Integers are exact unless a bound is given.
    """

    half: bool = False  # whether either side computed in fp16
    rtol: float | None = None
    atol: float | None = None


@dataclass(frozen=True)
class Comparison:
    name: str
    shape: tuple[int, ...]
    problem: str  # empty when they agree
    max_error: float | None  # over the elements that are finite on both sides
    relative_error: float | None  # the largest error over |expected| + root mean square
    rtol: float
    differing: int
    nans_on_both_sides: int
    actual: list[Any]  # the first and last few values
    expected: list[Any]

    @property
    def agrees(self) -> bool:
        return not self.problem


def _ends(array: Array) -> list[Any]:
    flat = array.flat
    picked = flat[:] if array.size <= 2 * _SHOWN else np.concatenate([flat[:_SHOWN], flat[-_SHOWN:]])
    return list((picked.astype(np.float64) if is_float(array.dtype) else picked).tolist())


def _typical_size(magnitudes: Array) -> float:
    ordinary = magnitudes[magnitudes < _MASK_SIZE]
    return float(np.sqrt(np.mean(np.square(ordinary)))) if ordinary.size else 0.0


def compare(name: str, actual: Array, expected: Array, tolerance: Tolerance) -> Comparison:
    """NaN agrees only with NaN, and an infinity only with itself."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    inexact = is_float(actual.dtype) or is_float(expected.dtype)
    narrow = tolerance.half or any(is_float(a.dtype) and a.itemsize < 4 for a in (actual, expected))
    rtol = (
        tolerance.rtol if tolerance.rtol is not None else inexact * (_HALF_RTOL if narrow else _SINGLE_RTOL)
    )

    def result(problem: str, errors: tuple[float, float] | None, differing: int, nans: int = 0) -> Comparison:
        (largest, relative), ends = errors or (None, None), (_ends(actual), _ends(expected))
        return Comparison(name, actual.shape, problem, largest, relative, rtol, differing, nans, *ends)

    if actual.shape != expected.shape:
        problem = f"its shape is {shape_text(actual.shape)}, not {shape_text(expected.shape)}"
        return result(problem, None, actual.size)
    if actual.dtype.kind in "OSU" or expected.dtype.kind in "OSU":
        differing = int(np.count_nonzero(actual.astype(str) != expected.astype(str)))
        return result(f"{differing} of {actual.size} values differ" if differing else "", None, differing)

    got, wanted = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    finite = np.isfinite(got) & np.isfinite(wanted)
    both_nan = np.isnan(got) & np.isnan(wanted)
    undefined = int(np.count_nonzero(~finite & ~both_nan & (got != wanted)))
    with np.errstate(over="ignore"):
        errors, magnitudes = np.abs(got[finite] - wanted[finite]), np.abs(wanted[finite])
    if not inexact:  # float64 cannot tell large integers apart
        errors = np.maximum(errors, (actual != expected).ravel())
    typical = _typical_size(magnitudes)
    atol = rtol * typical * inexact if tolerance.atol is None else tolerance.atol
    differing = undefined + int(np.count_nonzero(errors > atol + rtol * magnitudes))
    problem = f"{differing} of {actual.size} values differ" if differing else ""
    if undefined:
        problem += f", {undefined} by being NaN or infinite on one side"
    scales = magnitudes + (typical or 1.0)
    largest = (float(errors.max(initial=0)), float((errors / scales).max(initial=0)))
    return result(problem, largest, differing, int(np.count_nonzero(both_nan)))


def compare_values(name: str, actual: Any, expected: Any, tolerance: Tolerance) -> list[Comparison]:
    """`compare` for an output, which may also be a sequence of tensors or an absent optional."""
    if not any(side is None or isinstance(side, list) for side in (actual, expected)):
        return [compare(name, actual, expected, tolerance)]
    got, wanted = ([] if s is None else s if isinstance(s, list) else [s] for s in (actual, expected))
    found = [compare(f"length of {name}", np.array(len(got)), np.array(len(wanted)), Tolerance())]
    for index, pair in enumerate(zip(got, wanted)):
        found += compare_values(f"{name}[{index}]", pair[0], pair[1], tolerance)
    return found


def compare_outputs(
    actual: Mapping[str, Any], expected: Mapping[str, Any], bounds: Tolerance
) -> list[Comparison]:
    return [
        c for name, wanted in expected.items() for c in compare_values(name, actual[name], wanted, bounds)
    ]


def outputs_agree(actual: Mapping[str, Any], expected: Mapping[str, Any], bounds: Tolerance) -> bool:
    return all(comparison.agrees for comparison in compare_outputs(actual, expected, bounds))
