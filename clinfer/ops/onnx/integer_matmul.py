"""Exact int32 sums of products of 8-bit tensors, each less its zero point."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from math import prod

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.integer import EXACT_FLOAT_TERMS, IntegerConv, Quantized
from clinfer.ir.layers import Conv, MatMul, Window
from clinfer.ir.tensor import TEXEL, Tensor, allocate, broadcast_shape, constant
from clinfer.ops import sliding
from clinfer.ops.operands import require
from clinfer.ops.sliding import Slide

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
_LONGEST_SAFE_SUM = 2**31 // 255**2
_SMALLEST_KEPT = 1024  # smaller weights are not worth a launch
_WHOLE_SUM = ex.cast(ex.accumulator(ex.FLOAT32), ex.INT32)  # in the layer itself, so no half rounds it


@contextmanager
def expanding_on_device(g: Builder, weights: Tensor) -> Iterator[None]:
    """Keep large quantised constants as they are stored, instead of folding them to floats."""
    g.folds = not weights.is_constant or weights.size < _SMALLEST_KEPT or weights.dtype.itemsize > 2
    try:
        yield
    finally:
        g.folds = True


def centred(value: Expr, zero: Expr) -> Expr:
    return ex.cast(value, ex.INT32) - ex.cast(zero, ex.INT32)


def _centred_floats(g: Builder, x: Tensor, zero: Tensor) -> Tensor:
    """Even a half holds these exactly."""
    return g.map(lambda v, z: ex.cast(v, ex.FLOAT32) - ex.cast(z, ex.FLOAT32), x, zero.expand(x.shape))


def _emit_bytes(
    g: Builder,
    left: tuple[Tensor, Tensor],
    right: tuple[Tensor, Tensor],
    window: Window,
    groups: int,
    y: Tensor,
) -> Tensor:
    """Fill `y` from channels-last operands, each with its zero point."""
    layer = IntegerConv(
        output=y.value,
        expr=ex.accumulator(ex.INT32),
        x=g.texels(left[0]),
        x_zero=left[1],
        weight=right[0],
        weight_zero=right[1].expand(right[0].shape[:1]),
        window=window,
        groups=groups,
    )
    return g.emit(layer, y)


def integer_conv(
    g: Builder, x: Tensor, x_zero: Tensor, w: Tensor, w_zero: Tensor, axes: Sequence[Slide], group: int
) -> Tensor:
    """`x_zero` is a scalar, and `w_zero` a scalar or a vector over the filters."""
    filters, depth = w.shape[:2]
    w_zero, shape = w_zero.expand([filters]), (x.shape[0], filters, *sliding.outputs(axes))
    if len(axes) <= 2 and x.size and w.size:
        pixels, weights = (sliding.as_picture(tensor).move_axis(1, 3) for tensor in (x, w))
        window = sliding.window(axes)
        y = allocate((x.shape[0], *window.output, filters), ex.INT32, padded=True)
        if 1 < group == filters and depth == 1 and window.taps <= EXACT_FLOAT_TERMS:
            layer = Conv(
                output=y.value,
                expr=_WHOLE_SUM,
                x=g.texels(_centred_floats(g, pixels, x_zero)),
                weight=_centred_floats(g, weights, sliding.per_channel(w_zero, 5)),
                window=window,
                groups=group,
            )
            return g.emit(layer, y).move_axis(3, 1).viewed(shape)
        in_texels = group == 1 or depth % TEXEL == filters // group % TEXEL == 0
        if w.is_constant and w_zero.is_constant and in_texels:
            y = _emit_bytes(g, (pixels, x_zero), (weights, w_zero), window, group, y)
            return y.move_axis(3, 1).viewed(shape)

    def multiply(i: Indices, pixel: Expr, weight: Expr) -> Expr:
        return centred(pixel, ex.at(x_zero)) * centred(weight, ex.at(w_zero, i[1]))

    return sliding.sum_under_filters(g, x, w, axes, group, multiply)


def integer_matmul(g: Builder, a: Tensor, a_zero: Tensor, b: Tensor, b_zero: Tensor) -> Tensor:
    """Matrices of rank two or more, with zero points that broadcast to their rows and columns."""
    depth, cols = b.shape[-2:]
    require(a.shape[-1] == depth, f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], cols)
    if a.size == 0 or b.size == 0:
        return constant(0, ex.INT32).expand(shape)
    if b.is_constant and b_zero.is_constant and b.rank == 2 and a_zero.size == 1:
        rows = g.reshape(a, (1, 1, a.size // depth, depth))
        weights = b.permute((1, 0)).viewed((cols, 1, 1, depth)), b_zero.viewed([b_zero.size])
        window = Window((1, 1), (1, 1), (1, 1), (0, 0), (1, rows.shape[2]))
        return _emit_bytes(g, (rows, a_zero.viewed(())), weights, window, 1, allocate(shape, ex.INT32))

    left = _centred_floats(g, a, a_zero).expand(batch + a.shape[-2:])
    with expanding_on_device(g, b):
        right = _centred_floats(g, b, b_zero).expand(batch + b.shape[-2:])
    parts = []
    for start in range(0, depth, EXACT_FLOAT_TERMS):
        count, y = min(EXACT_FLOAT_TERMS, depth - start), allocate(shape, ex.INT32)
        a, b = left.slice(y.rank - 1, start, count), right.slice(y.rank - 2, start, count)
        parts.append(g.emit(MatMul(output=y.value, expr=_WHOLE_SUM, a=a, b=b), y))
    return reduce(lambda total, part: g.map(Expr.__add__, total, part), parts)


def scaled(g: Builder, sums: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The real values of integer sums, given both operands' scales."""
    factor = g.map(lambda u, v: ex.cast(u, ex.FLOAT32) * ex.cast(v, ex.FLOAT32), first, second)
    return g.map(lambda v, s: ex.cast(v, ex.FLOAT32) * s, sums, factor)


def _quantized_pair(g: Builder, x: Tensor, w: Tensor, axis: int) -> tuple[Quantized, Quantized] | None:
    """The bytes behind an activation with one scale, and behind weights with one for each index of `axis`."""
    left, right = g.dequantized.get(x), g.dequantized.get(w)
    if left is None or right is None or x.dtype != ex.FLOAT32 or x.size == 0 or w.size == 0:
        return None
    fits = (
        left.data.dtype in BYTES
        and right.data.dtype in BYTES
        and right.data.is_constant
        and left.scale.size == 1
        and (right.scale.size == 1 or right.scale.shape[axis] == right.scale.size)
        and prod(w.shape) // w.shape[axis] <= _LONGEST_SAFE_SUM
    )
    if not fits:
        return None
    scale, zero = (tensor.viewed((tensor.size,)) for tensor in (right.scale, right.zero))
    return left, Quantized(right.data, scale, zero)


def dequantized_conv(g: Builder, x: Tensor, w: Tensor, axes: Sequence[Slide], group: int) -> Tensor | None:
    """The convolution, from the integers, when both operands come straight from DequantizeLinear."""
    if len(axes) > 2 or (pair := _quantized_pair(g, x, w, 0)) is None:
        return None
    pixels, weights = pair
    sums = integer_conv(g, pixels.data, pixels.zero, weights.data, weights.zero, axes, group)
    return scaled(g, sums, pixels.scale, sliding.per_channel(weights.scale, x.rank))


def dequantized_matmul(g: Builder, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor | None:
    """The same for a product with a matrix of weights."""
    if a.rank < 2 or b.rank != 2 or (pair := _quantized_pair(g, a, b, int(not transpose_b))) is None:
        return None
    rows, weights = pair
    matrix = weights.data.permute((1, 0)) if transpose_b else weights.data
    return scaled(g, integer_matmul(g, rows.data, rows.zero, matrix, weights.zero), rows.scale, weights.scale)
