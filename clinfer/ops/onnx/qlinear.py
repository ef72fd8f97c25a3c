"""Operators whose inputs are quantised."""

from collections.abc import Sequence
from typing import Any

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops import sliding
from clinfer.ops.onnx.conv import FILTERING, add_bias, filter_slides
from clinfer.ops.onnx.integer_matmul import BYTES, integer_conv, integer_matmul
from clinfer.ops.onnx.matmul import with_vectors
from clinfer.ops.onnx.quantize import quantized
from clinfer.ops.operands import (
    INTEGERS,
    as_scalar,
    common_type,
    float_type,
    require,
    require_kind,
    require_shape,
    widened,
)
from clinfer.ops.registry import operator

Zero = Tensor | None


def zero_point(x: Tensor, zero: Zero) -> Tensor:
    """The zero point of the bytes `x`."""
    require_kind(INTEGERS, x)
    require(common_type(x, zero) in BYTES, f"it needs int8 or uint8, not {x.dtype}")
    return constant(0, x.dtype) if zero is None else zero


def one_scale(scale: Tensor) -> Tensor:
    float_type(scale)
    return as_scalar(scale)


def _per_filter(setting: Tensor, w: Tensor) -> Tensor:
    require_shape(setting, "a scale or zero point of the weights", (), (1,), w.shape[:1])
    return setting


def per_row(setting: Tensor, a: Tensor) -> Tensor:
    if setting.size == 1:
        return setting.viewed(())
    return (setting.viewed((setting.size, 1)) if setting.rank == 1 else setting).expand((*a.shape[:-1], 1))


def per_column(setting: Tensor, b: Tensor) -> Tensor:
    if setting.size == 1:
        return setting.viewed(())
    setting.expand((*b.shape[:-2], 1, b.shape[-1]))
    return setting


def requantize(g: Builder, sums: Tensor, scales: Sequence[Tensor], y_scale: Tensor, y_zero: Tensor) -> Tensor:
    for scale in scales:
        float_type(scale)
    factor = g.map(lambda u, v, s: widened(u) * widened(v) / widened(s), *scales, one_scale(y_scale))
    zero = as_scalar(zero_point(y_zero, y_zero))
    return g.map(lambda v, s, z: quantized(ex.cast(v, s.dtype) * s, z), sums, factor, zero)


def matrix_sums(g: Builder, a: Tensor, a_zero: Zero, b: Tensor, b_zero: Zero) -> Tensor:
    return integer_matmul(g, a, per_row(zero_point(a, a_zero), a), b, per_column(zero_point(b, b_zero), b))


@operator("MatMulInteger", since=10)
def matmul_integer(g: Builder, a: Tensor, b: Tensor, a_zero: Zero = None, b_zero: Zero = None) -> Tensor:
    return with_vectors(a, b, lambda left, right: matrix_sums(g, left, a_zero, right, b_zero))


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    g: Builder,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    def multiply(left: Tensor, right: Tensor) -> Tensor:
        scales = per_row(a_scale, left), per_column(b_scale, right)
        return requantize(g, matrix_sums(g, left, a_zero, right, b_zero), scales, y_scale, y_zero)

    return with_vectors(a, b, multiply)


@operator("ConvInteger", since=10, further=FILTERING)
def conv_integer(
    g: Builder, x: Tensor, w: Tensor, x_zero: Zero = None, w_zero: Zero = None, **filtering: Any
) -> Tensor:
    axes, group = filter_slides(x, w, **filtering)
    x_zero, w_zero = as_scalar(zero_point(x, x_zero)), _per_filter(zero_point(w, w_zero), w)
    return integer_conv(g, x, x_zero, w, w_zero, axes, group)


@operator("QLinearConv", since=10, further=FILTERING)
def qlinear_conv(
    g: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **filtering: Any,
) -> Tensor:
    sums = conv_integer(g, x, w, x_zero, w_zero, **filtering)
    scales = one_scale(x_scale), sliding.per_channel(_per_filter(w_scale, w), x.rank)
    return requantize(g, add_bias(g, sums, bias), scales, y_scale, y_zero)
