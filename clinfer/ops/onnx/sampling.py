"""Operators that read a picture at coordinates computed on the device."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices, check_size
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import DType, Tensor, constant, dense_strides
from clinfer.ops import sliding
from clinfer.ops.onnx.conv import add_bias, filter_slides, pointwise
from clinfer.ops.operands import float_type, require, require_choice, require_rank, require_shape
from clinfer.ops.registry import operator

Taps = Sequence[tuple[Expr, Expr]]  # (index, weight) along one axis
_CUBIC_SHARPNESS = -0.75
_FAR = 2.0**30


def blending_type(dtype: DType) -> DType:
    """The floating type in which values of `dtype` are interpolated."""
    return np.promote_types(dtype, ex.FLOAT32)


def blend(read: Callable[[Indices], Expr], axes: Sequence[Taps], chosen: Sequence[Expr] = ()) -> Expr:
    """The weighted sum of `read` over every combination of one tap from each axis."""
    if len(chosen) == len(axes):
        return read(list(chosen))
    terms = (blend(read, axes, [*chosen, index]) * weight for index, weight in axes[len(chosen)])
    return reduce(Expr.__add__, terms)


def clamp(v: Expr, low: ex.Operand, high: ex.Operand) -> Expr:
    return ex.minimum(ex.maximum(v, low), high)


def to_index(whole: Expr) -> Expr:
    """A whole float as int32. NaN and far-off values, which C leaves undefined, land outside any axis."""
    return ex.cast(ex.where(whole > -_FAR, ex.minimum(whole, _FAR), -_FAR), ex.INT32)


def _linear_taps(coordinate: Expr) -> Taps:
    low = ex.call("floor", coordinate)
    return [(to_index(low), 1 - (coordinate - low)), (to_index(low) + 1, coordinate - low)]


def _cubic_taps(coordinate: Expr) -> Taps:
    a, low = _CUBIC_SHARPNESS, ex.call("floor", coordinate)
    t = coordinate - low
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in (t + 1, 2 - t)]
    return [(to_index(low) + shift, weight) for shift, weight in enumerate([far[0], *near, far[1]], start=-1)]


def _zero_outside(value: Expr, pixel: Indices, plane: Sequence[int]) -> Expr:
    inside = ((index >= 0) & (index < ex.argument(size)) for index, size in zip(pixel, plane))
    return ex.where(reduce(Expr.__and__, inside), value, 0)


def _reflect(index: Expr, size: int, align_corners: int) -> Expr:
    """Mirror about the outer pixels' centres, or else about their outer edges."""
    period = ex.argument(max(2 * size - 2, 1) if align_corners else 2 * size)
    phase = (index % period + period) % period
    return ex.where(phase < ex.argument(size), phase, period - phase - int(not align_corners))


@operator("GridSample", since=16)
def grid_sample(
    g: Builder,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str | None = None,
    padding_mode: str = "zeros",
) -> Tensor:
    linear, cubic = ("bilinear", "bicubic") if g.opset < 20 else ("linear", "cubic")
    mode = linear if mode is None else mode
    require_choice("mode", mode, linear, "nearest", cubic)
    require_choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    require_rank(x, "the input", 3)
    require_rank(grid, "the grid", x.rank, x.rank)
    plane = x.shape[2:]
    require_shape(grid, "the grid", (x.shape[0], *grid.shape[1:-1], len(plane)))
    precise, wide = ex.compute_type(float_type(grid)), blending_type(x.dtype)

    def coordinate(i: Indices, axis: int) -> Expr:
        unit = ex.cast(ex.at(grid, i[0], *i[2:], len(plane) - 1 - axis), precise) + 1
        size = ex.argument(plane[axis], precise)
        place = unit * 0.5 * (size - 1) if align_corners else (unit * size - 1) * 0.5
        # A cubic's taps are padded one by one; for the other modes this is the same, and tames infinities.
        return clamp(place, 0, size - 1) if padding_mode == "border" and mode != cubic else place

    def read(i: Indices, pixel: Indices) -> Expr:
        if padding_mode == "zeros":
            return _zero_outside(ex.at(x, *i[:2], *pixel), pixel, plane)
        if padding_mode == "border":
            return ex.at(x, *i[:2], *(clamp(p, 0, ex.argument(size - 1)) for p, size in zip(pixel, plane)))
        return ex.at(x, *i[:2], *(_reflect(p, size, align_corners) for p, size in zip(pixel, plane)))

    def element(i: Indices) -> Expr:
        places = [coordinate(i, axis) for axis in range(len(plane))]
        if mode == "nearest":
            return read(i, [to_index(ex.call("rint", place)) for place in places])
        taps = map(_linear_taps if mode == linear else _cubic_taps, places)
        axes = [[(index, ex.cast(weight, wide)) for index, weight in axis] for axis in taps]
        return saturate(blend(lambda pixel: ex.cast(read(i, pixel), wide), axes), x.dtype)

    return g.generate((*x.shape[:2], *grid.shape[1:-1]), element, like=x)


def saturate(v: Expr, dtype: DType) -> Expr:
    """A float as `dtype`; an integer type takes the nearest value in its range, truncated."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        top = ex.compute_type(v.dtype).type(limits.max)
        v = clamp(v, limits.min, top if int(top) == limits.max else np.nextafter(top, 0, dtype=top.dtype))
    return ex.cast(v, dtype)


@operator("AffineGrid", since=20)
def affine_grid(g: Builder, theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    wide = ex.compute_type(float_type(theta))
    require_shape(size, "size", (4,), (5,))
    batch, _, *plane = sliding.per_axis(g.value(size).tolist(), "size", size.size, 0)
    rank = len(plane)
    require_shape(theta, "theta", (batch, rank, rank + 1))
    check_size([max(size, 1) for size in (batch, *plane, rank)], theta.dtype)
    centres = [
        constant(np.linspace(-1, 1, count) if align_corners else (2 * np.arange(count) + 1) / count - 1, wide)
        for count in plane
    ]

    def element(i: Indices) -> Expr:
        row = [ex.cast(ex.at(theta, i[0], i[-1], column), wide) for column in range(rank + 1)]
        point = [ex.at(table, index) for table, index in zip(centres, i[1:])][::-1]
        return ex.cast(reduce(Expr.__add__, map(Expr.__mul__, row, point)) + row[-1], theta.dtype)

    return g.generate((batch, *plane, rank), element)


@operator("DeformConv", since=19, further=("dilations", "group", "kernel_shape", "pads", "strides"))
def deform_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    offset_group: int = 1,
    **filtering: Any,
) -> Tensor:
    wide = ex.compute_type(float_type(x, w, offset, bias, mask))
    axes, group = filter_slides(x, w, **filtering)
    batch, channels, *plane = x.shape
    require(
        offset_group > 0 and channels % offset_group == 0, f"offset_group must divide {channels} channels"
    )
    places, taps, rank = sliding.outputs(axes), prod(w.shape[2:]), len(plane)
    require_shape(offset, "offset", (batch, offset_group * taps * rank, *places))
    if mask is not None:
        require_shape(mask, "mask", (batch, offset_group * taps, *places))

    def sample(i: Indices) -> Expr:
        item, *place, channel, tap = i
        slot = channel / ex.argument(channels // offset_group) * taps + tap
        around = []
        for number, (axis, step) in enumerate(zip(axes, dense_strides(w.shape[2:]))):
            shift = ex.cast(ex.at(offset, item, slot * rank + number, *place), wide)
            around.append(
                _linear_taps(ex.cast(axis.pixel(place[number], tap / step % axis.size), wide) + shift)
            )
        value = blend(lambda p: ex.cast(_zero_outside(ex.at(x, item, channel, *p), p, plane), wide), around)
        return ex.cast(
            value if mask is None else value * ex.cast(ex.at(mask, item, slot, *place), wide), x.dtype
        )

    columns = g.generate((batch, *places, channels, taps), sample).viewed((batch, *places, channels * taps))
    filters = g.reshape(w, (w.shape[0], w.shape[1] * taps))
    return add_bias(g, pointwise(g, columns.move_axis(rank + 1, 1), filters, group), bias)
