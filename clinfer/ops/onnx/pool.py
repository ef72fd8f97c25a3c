"""Pooling under a sliding window, and over whole pictures."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from typing import Any, Literal

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices, check_size
from clinfer.ir.expr import Expr
from clinfer.ir.extent import is_free, same
from clinfer.ir.integer import Quantized
from clinfer.ir.reference import identity
from clinfer.ir.tensor import DType, Tensor, constant, dense_strides
from clinfer.ops import sliding
from clinfer.ops.operands import float_type, require, require_choice, require_rank, widened
from clinfer.ops.registry import operator
from clinfer.ops.sliding import Slide

_POOLING = (*sliding.WINDOW, "ceil_mode")


def _keeps_order(g: Builder, x: Tensor) -> Quantized | None:
    """The bytes that `x` was dequantised from, if the largest of them gives its largest."""
    if (
        (found := g.dequantized.get(x)) is None
        or found.data.dtype.itemsize > 1
        or not found.scale.is_constant
    ):
        return None
    scale = found.scale.array()
    is_plain = x.dtype == scale.dtype == ex.FLOAT32 and scale.size == 1 and 0 < scale.item() < np.inf
    return found if is_plain else None


def _pool(
    g: Builder, op: Literal["sum", "max"], x: Tensor, axes: Sequence[Slide], counts: Tensor | None = None
) -> Tensor:
    """`counts` divides each window's sum."""
    shape = (*x.shape[:2], *sliding.outputs(axes))
    nothing = identity(op, x.dtype)
    if x.size == 0 or 0 in shape:
        return constant(nothing, x.dtype).expand(shape)
    if len(axes) <= 2 and op == "max" and (quantized := _keeps_order(g, x)):
        top = g.pool2d(op, sliding.as_picture(quantized.data), sliding.window(axes)).viewed(shape)
        settings = quantized.zero, quantized.scale
        return g.map(lambda v, zero, scale: (v - ex.cast(zero, ex.FLOAT32)) * scale, top, *settings)
    if len(axes) <= 2 and x.dtype.itemsize == 1:
        # The float kernel is far faster, and even a half holds every byte.
        top = g.pool2d(op, sliding.as_picture(x), sliding.window(axes)).viewed(shape)
        return g.map(lambda v: ex.cast(ex.maximum(v, nothing), x.dtype), top)
    if len(axes) <= 2 and ex.compute_type(x.dtype) == ex.FLOAT32:
        return g.pool2d(op, sliding.as_picture(x), sliding.window(axes), counts).viewed(shape)

    def term(i: Indices, taps: Indices) -> Expr:
        pixel, inside = sliding.under_tap(axes, i[2:], taps)
        value = ex.where(inside, ex.at(x, *i[:2], *pixel), nothing)
        return value if counts is None else widened(value)

    y = g.fold(op, shape, sliding.sizes(axes), term, like=x)
    return y if counts is None else g.map(lambda v, count: ex.cast(v / count, x.dtype), y, counts)


def _first_maximum(g: Builder, x: Tensor, top: Tensor, axes: Sequence[Slide], column_major: bool) -> Tensor:
    """Where in the flattened input each window first meets its maximum."""
    plane = x.shape[2:]

    def term(i: Indices, taps: Indices) -> Expr:
        pixel, inside = sliding.under_tap(axes, i[2:], taps)
        value = ex.at(x, *i[:2], *pixel)
        found = inside & (ex.equal(value, ex.at(top, *i)) | ex.is_nan(value))
        place = sum(
            (p * ex.argument(s) for p, s in zip(pixel, dense_strides(plane))), ex.literal(0, ex.INT32)
        )
        return ex.where(found, place, np.iinfo(np.int32).max)

    first = g.fold("min", top.shape, sliding.sizes(axes), term)

    def flat_index(i: Indices) -> Expr:
        found = place = ex.at(first, *i)
        if column_major:
            place = ex.literal(0, ex.INT32)
            for size, stride, new in zip(plane, dense_strides(plane), dense_strides(plane[::-1])[::-1]):
                place += found / ex.argument(stride) % ex.argument(size) * ex.argument(new)
        start = (i[0] * ex.argument(x.shape[1]) + i[1]) * ex.argument(prod(plane))
        return ex.cast(ex.where(found < ex.argument(prod(plane)), start + place, -1), ex.INT64)

    return g.generate(top.shape, flat_index)


@operator("MaxPool", further=_POOLING)
def max_pool(
    g: Builder, x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, **window: Any
) -> list[Tensor]:
    require_rank(x, "the input", 3)
    require(x.dtype.kind in "fiu", f"it needs numbers, not {x.dtype}")
    require_choice("storage_order", storage_order, 0, 1)
    axes = sliding.slides(x.shape[2:], kernel_shape, **window)
    top = _pool(g, "max", x, axes)
    return [top, _first_maximum(g, x, top, axes, bool(storage_order))] if any(g.wanted[1:]) else [top]


def _free_counts(g: Builder, axes: Sequence[Slide], with_padding: bool, dtype: DType) -> Tensor:
    """The number of pixels in each window, counted on the device unless all windows are whole."""
    if with_padding:
        axes = [replace(a, length=a.before + a.length + a.after, before=0, after=0) for a in axes]
    ends = ((a.output - 1) * a.stride + (a.size - 1) * a.dilation < a.length for a in axes)
    if all(same(axis.before, 0) for axis in axes) and all(ends):
        return constant(prod(sliding.sizes(axes)), dtype)

    def term(i: Indices, taps: Indices) -> Expr:
        return ex.cast(sliding.under_tap(axes, i, taps)[1], dtype)

    counts = g.fold("sum", sliding.outputs(axes), sliding.sizes(axes), term)
    return g.map(lambda count: ex.maximum(count, 1), counts)


@operator("AveragePool", further=_POOLING)
def average_pool(
    g: Builder, x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **window: Any
) -> Tensor:
    require_rank(x, "the input", 3)
    wide = ex.compute_type(float_type(x))
    axes = sliding.slides(x.shape[2:], kernel_shape, **window)
    if is_free(*x.shape[2:]):
        return _pool(g, "sum", x, axes, _free_counts(g, axes, bool(count_include_pad), wide))
    check_size(sliding.outputs(axes), ex.INT64)
    counts = np.asarray(reduce(np.multiply.outer, (axis.counts(bool(count_include_pad)) for axis in axes)))
    if counts.size and np.all(counts == counts.flat[0]):
        counts = np.asarray(counts.flat[0])
    return _pool(g, "sum", x, axes, constant(np.maximum(counts, 1), wide))


def _raised(v: Expr, p: float) -> Expr:
    return ex.power(abs(widened(v)), p)


def _root(total: Expr, p: float) -> Expr:
    return ex.call("sqrt", total) if p == 2 else ex.power(total, 1 / p)


@operator("LpPool", further=_POOLING)
def lp_pool(g: Builder, x: Tensor, *, kernel_shape: Sequence[int], p: float = 2, **window: Any) -> Tensor:
    require_rank(x, "the input", 3)
    float_type(x)
    require(p > 0, f"p is {p}, but it must be positive")
    axes = sliding.slides(x.shape[2:], kernel_shape, **window)

    # One layer, so that the powers are never stored at half precision.
    def term(i: Indices, taps: Indices) -> Expr:
        pixel, inside = sliding.under_tap(axes, i[2:], taps)
        return ex.where(inside, _raised(ex.at(x, *i[:2], *pixel), p), 0)

    total = g.fold("sum", (*x.shape[:2], *sliding.outputs(axes)), sliding.sizes(axes), term, like=x)
    return g.map(lambda v: ex.cast(_root(v, p), x.dtype), total)


def _spatial_axes(x: Tensor) -> list[int]:
    require_rank(x, "the input", 2)
    float_type(x)
    return list(range(2, x.rank))


@operator("GlobalAveragePool")
def global_average_pool(g: Builder, x: Tensor) -> Tensor:
    wide = ex.compute_type(x.dtype)
    total = g.reduce("sum", x, _spatial_axes(x), term=lambda v: ex.cast(v, wide))
    return g.map(lambda v: ex.cast(v / ex.argument(prod(x.shape[2:]), wide), x.dtype), total)


@operator("GlobalMaxPool")
def global_max_pool(g: Builder, x: Tensor) -> Tensor:
    return g.reduce("max", x, _spatial_axes(x))


@operator("GlobalLpPool")
def global_lp_pool(g: Builder, x: Tensor, *, p: float = 2) -> Tensor:
    require(p > 0, f"p is {p}, but it must be positive")
    total = g.reduce("sum", x, _spatial_axes(x), term=lambda v: _raised(v, p))
    return g.map(lambda v: ex.cast(_root(v, p), x.dtype), total)
