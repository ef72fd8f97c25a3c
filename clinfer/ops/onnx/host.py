"""Operators that belong on the host: their result's size depends on data, or they draw random numbers."""

from collections.abc import Sequence
from math import prod

import numpy as np

from clinfer.errors import InputError, ModelError
from clinfer.ir.builder import Builder, check_size
from clinfer.ir.tensor import Array, DType, Tensor, constant
from clinfer.ops.onnx.control import Host
from clinfer.ops.operands import (
    BOOLS,
    FLOATS,
    STANDARD,
    element_type,
    integer,
    real,
    require_choice,
    require_kind,
    valid_shape,
)
from clinfer.ops.registry import normal_axis, operator


@operator("NonZero", 9, role="host")
def non_zero(g: Builder, x: Tensor) -> Tensor:
    require_kind(STANDARD, x)
    array = g.value(x)
    check_size((x.rank, int(np.count_nonzero(array))), np.dtype(np.int64))
    return constant(np.argwhere(array).T, np.int64)


@operator("Compress", 9, role="host")
def compress(g: Builder, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    require_kind(BOOLS, condition)
    if condition.rank != 1:
        raise ModelError(f"the condition must have one axis, not shape {list(condition.shape)}")
    axis = None if axis is None else normal_axis(axis, x.rank)
    size, chosen = x.size if axis is None else x.shape[axis], g.value(condition)
    if chosen[size:].any():
        raise InputError(f"the condition selects an element beyond the {size} that there are")
    return constant(np.compress(chosen[:size], g.value(x), axis))


@operator("Unique", 11, role="host")
def unique(g: Builder, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    require_kind(STANDARD, x)
    array = g.value(x).reshape(-1) if axis is None else g.value(x)
    along = 0 if axis is None else normal_axis(axis, x.rank)
    _, first, inverse, counts = np.unique(array, True, True, True, None if array.ndim == 1 else along)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    found = constant(np.take(array, first, along))
    return [found, *(constant(indices.reshape(-1), np.int64) for indices in (first, inverse, counts))]


def _suppress(low: Array, high: Array, order: Array, most: int, threshold: float) -> list[int]:
    """Of the boxes in `order`, those that overlap no earlier kept one by more than `threshold`."""
    areas = (high - low).prod(axis=1)
    kept: list[int] = []
    while len(order) and len(kept) < most:
        best, order = order[0], order[1:]
        kept.append(best)
        sides = np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])
        shared = np.maximum(sides, 0).prod(axis=1)
        order = order[~(shared / (areas[best] + areas[order] - shared) > np.float32(threshold))]
    return kept


@operator("NonMaxSuppression", 10, role="host")
def non_max_suppression(
    g: Builder,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    require_kind(FLOATS, boxes, scores)
    require_choice("center_point_box", center_point_box, 0, 1)
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ModelError(f"boxes {list(boxes.shape)} do not go with scores {list(scores.shape)}")
    count = integer(g, most) if most and most.size else 0
    threshold = real(g, overlap) if overlap and overlap.size else 0.0
    if not 0 <= threshold <= 1:
        raise InputError(f"iou_threshold is {threshold}, and must lie between 0 and 1")
    first, second = np.split(g.value(boxes), 2, axis=2)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high, ranked = np.minimum(first, second), np.maximum(first, second), g.value(scores)
    selected = []
    for sample, kind in np.ndindex(scores.shape[:2] if scores.size else (0, 0)):
        order = np.argsort(-ranked[sample, kind], kind="stable")
        if least_score and least_score.size:
            order = order[ranked[sample, kind, order] > real(g, least_score)]
        selected += [
            (sample, kind, box) for box in _suppress(low[sample], high[sample], order, count, threshold)
        ]
    return constant(np.array(selected, np.int64).reshape(-1, 3))


def _drawn_type(shape: Sequence[int], code: int | None, like: Tensor | None = None) -> DType:
    dtype = like.dtype if like is not None and code is None else element_type(code or 0)
    if dtype.kind != "f":
        raise ModelError(f"it draws floating numbers, not {dtype}")
    check_size(valid_shape(shape), np.dtype(np.float64))
    return dtype


def _uniform(
    g: Host, shape: Sequence[int], dtype: DType, low: float, high: float, seed: float | None
) -> Tensor:
    return constant(low + (high - low) * g.generator(seed).random(shape), dtype)


def _normal(
    g: Host, shape: Sequence[int], dtype: DType, mean: float, scale: float, seed: float | None
) -> Tensor:
    return constant(mean + scale * g.generator(seed).standard_normal(shape), dtype)


@operator("RandomUniform", role="random")
def uniform(
    g: Host,
    *,
    shape: Sequence[int],
    dtype: int = 1,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Tensor:
    return _uniform(g, shape, _drawn_type(shape, dtype), low, high, seed)


@operator("RandomUniformLike", role="random")
def uniform_like(
    g: Host,
    x: Tensor,
    *,
    dtype: int | None = None,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Tensor:
    return _uniform(g, x.shape, _drawn_type(x.shape, dtype, x), low, high, seed)


@operator("RandomNormal", role="random")
def normal(
    g: Host,
    *,
    shape: Sequence[int],
    dtype: int = 1,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Tensor:
    return _normal(g, shape, _drawn_type(shape, dtype), mean, scale, seed)


@operator("RandomNormalLike", role="random")
def normal_like(
    g: Host,
    x: Tensor,
    *,
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Tensor:
    return _normal(g, x.shape, _drawn_type(x.shape, dtype, x), mean, scale, seed)


@operator("Bernoulli", 15, role="random")
def bernoulli(g: Host, chance: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    require_kind(FLOATS, chance)
    drawn = g.generator(seed).random(chance.shape) < g.value(chance)
    return constant(drawn, chance.dtype if dtype is None else element_type(dtype))


@operator("Multinomial", 7, role="random")
def multinomial(
    g: Host, logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    require_kind(FLOATS, logits)
    require_choice("dtype", dtype, 6, 7)
    if logits.rank != 2 or not logits.shape[1]:
        raise ModelError(f"it needs a matrix of classes, not shape {list(logits.shape)}")
    shape = valid_shape((logits.shape[0], sample_size))
    check_size([prod(shape)], np.dtype(np.float64))
    scores = g.value(logits).astype(np.float64)
    totals = np.exp(scores - scores.max(axis=1, keepdims=True)).cumsum(axis=1)
    if not np.isfinite(totals).all():
        raise InputError("a row of log-probabilities has no finite greatest value")
    points = g.generator(seed).random(shape) * totals[:, -1:]
    drawn = [np.searchsorted(total, row, "right") for total, row in zip(totals, points)]
    return constant(np.reshape(drawn, shape), element_type(dtype))
