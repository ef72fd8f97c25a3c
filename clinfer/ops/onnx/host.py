"""Operators that belong on the host: their result's size depends on data, or they draw random numbers."""

from collections.abc import Callable
from math import prod

import numpy as np

from clinfer.errors import InputError, ModelError
from clinfer.ir.builder import Builder, check_size
from clinfer.ir.tensor import DType, Shape, Tensor, constant
from clinfer.ops.onnx.control import Host
from clinfer.ops.operands import (
    BOOLS,
    FLOATS,
    STANDARD,
    element_type,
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


def _drawn_type(shape: Shape, stated: int | DType) -> DType:
    dtype = stated if isinstance(stated, np.dtype) else element_type(stated)
    if dtype.kind != "f":
        raise ModelError(f"it draws floating numbers, not {dtype}")
    check_size(valid_shape(shape), np.dtype(np.float64))
    return dtype


@operator("RandomUniform", role="random")
def uniform(
    g: Host, *, shape: Shape, dtype: int = 1, low: float = 0, high: float = 1, seed: float | None = None
) -> Tensor:
    drawn = _drawn_type(shape, dtype)
    return constant(low + (high - low) * g.generator(seed).random(shape), drawn)


@operator("RandomNormal", role="random")
def normal(
    g: Host, *, shape: Shape, dtype: int = 1, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Tensor:
    drawn = _drawn_type(shape, dtype)
    return constant(mean + scale * g.generator(seed).standard_normal(shape), drawn)


def _like(op: str, draw: Callable[..., Tensor], *parameters: str) -> None:
    @operator(op, role="random", further=(*parameters, "seed"))
    def lower(g: Host, x: Tensor, *, dtype: int | None = None, **given: float) -> Tensor:
        return draw(g, shape=x.shape, dtype=x.dtype if dtype is None else dtype, **given)


_like("RandomUniformLike", uniform, "low", "high")
_like("RandomNormalLike", normal, "mean", "scale")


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
