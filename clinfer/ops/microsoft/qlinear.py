"""The quantised operators that ONNX Runtime's quantiser writes."""

from typing import Any

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Term
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.onnx.activations import sigmoid
from clinfer.ops.onnx.integer_matmul import scaled
from clinfer.ops.onnx.matmul import transposed, with_vectors
from clinfer.ops.onnx.movement import concat
from clinfer.ops.onnx.pool import average_pool, global_average_pool
from clinfer.ops.onnx.qlinear import Zero, matrix_sums, one_scale, per_column, per_row, requantize, zero_point
from clinfer.ops.onnx.quantize import MICROSOFT, quantize_dynamically, quantized, real
from clinfer.ops.operands import (
    as_scalar,
    float_type,
    require,
    require_rank,
    widened,
)
from clinfer.ops.registry import normal_axis, operator

_POOLING = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")


@operator("QGemm", domain=MICROSOFT)
def quantized_gemm(
    g: Builder,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Zero = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require_rank(a, "A", 2, 2)
    require_rank(b, "B", 2, 2)
    a, b = transposed(a) if transA else a, transposed(b) if transB else b
    sums = matrix_sums(g, a, a_zero, b, b_zero)
    if c is not None:
        sums = g.map(lambda v, bias: v + bias, sums, c.expand(sums.shape))
    scales = g.map(lambda s: s * alpha, one_scale(a_scale)), per_column(b_scale, b)
    if y_scale is None:
        return scaled(g, sums, *scales)
    return requantize(g, sums, scales, y_scale, y_zero or constant(0, np.uint8))


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    g: Builder,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Zero = None,
    b_zero: Zero = None,
    bias: Tensor | None = None,
) -> Tensor:
    dtype = float_type(a_scale, b_scale, bias)

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        sums = matrix_sums(g, left, a_zero, right, b_zero)
        y = scaled(g, sums, per_row(a_scale, left), per_column(b_scale, right))
        if bias is not None:
            y = g.map(lambda v, shift: v + widened(shift), y, bias.expand(y.shape))
        return y if y.dtype == dtype else g.map(lambda v: ex.cast(v, dtype), y)

    return with_vectors(a, b, multiply)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    g: Builder, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Zero = None, bias: Tensor | None = None
) -> Tensor:
    float_type(a, b_scale)
    rows = quantize_dynamically(g, a)
    return matmul_integer_to_float(g, rows.data, b, rows.scale, b_scale, rows.zero, b_zero, bias)


def _operand(x: Tensor, scale: Tensor, zero: Zero) -> tuple[Tensor, Tensor, Tensor]:
    return x, one_scale(scale), as_scalar(zero_point(x, zero))


def _dequantize(g: Builder, x: Tensor, scale: Tensor, zero: Zero) -> Tensor:
    return g.map(real, *_operand(x, scale, zero))


def _quantize(g: Builder, y: Tensor, like: Tensor, scale: Tensor, zero: Zero) -> Tensor:
    return g.map(lambda v, s, z: quantized(v / s, z), y, *_operand(like, scale, zero)[1:])


def _binary(op: str, function: Term) -> None:
    @operator(op, domain=MICROSOFT)
    def lower(
        g: Builder,
        a: Tensor,
        a_scale: Tensor,
        a_zero: Zero,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Zero,
        y_scale: Tensor,
        y_zero: Zero = None,
    ) -> Tensor:
        def element(*v: Expr) -> Expr:
            return function(real(*v[:3]), real(*v[3:]))

        y = g.map(element, *_operand(a, a_scale, a_zero), *_operand(b, b_scale, b_zero))
        return _quantize(g, y, a, y_scale, y_zero)


_binary("QLinearAdd", lambda u, v: u + v)
_binary("QLinearMul", lambda u, v: u * v)


@operator("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(
    g: Builder, x: Tensor, scale: Tensor, zero: Zero, y_scale: Tensor, y_zero: Zero = None
) -> Tensor:
    return _quantize(g, g.map(sigmoid, _dequantize(g, x, scale, zero)), x, y_scale, y_zero)


@operator("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Zero,
    y_scale: Tensor,
    y_zero: Zero = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    y = g.map(lambda v: ex.where(v < 0, v * alpha, v), _dequantize(g, x, scale, zero))
    return _quantize(g, y, x, y_scale, y_zero)


@operator("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Zero,
    y_scale: Tensor,
    y_zero: Zero,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    axis = normal_axis(axis, x.rank)
    y = g.softmax(_dequantize(g, x, scale, zero), [axis] if opset >= 13 else range(axis, x.rank))
    return _quantize(g, y, x, y_scale, y_zero)


@operator("QLinearWhere", domain=MICROSOFT)
def qlinear_where(
    g: Builder,
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Zero,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Zero,
    y_scale: Tensor,
    y_zero: Zero,
) -> Tensor:
    y = g.map(ex.where, condition, _dequantize(g, a, a_scale, a_zero), _dequantize(g, b, b_scale, b_zero))
    return _quantize(g, y, a, y_scale, y_zero)


@operator("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(g: Builder, y_scale: Tensor, y_zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    require(len(inputs) > 0 and len(inputs) % 3 == 0, "each input needs a scale and a zero point")
    parts = (_dequantize(g, *inputs[start : start + 3]) for start in range(0, len(inputs), 3))
    return concat(g, *(_quantize(g, part, inputs[0], y_scale, y_zero) for part in parts), axis=axis)


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(
    g: Builder, x: Tensor, scale: Tensor, zero: Zero, y_scale: Tensor, y_zero: Zero, *, channels_last: int = 0
) -> Tensor:
    require_rank(x, "the input", 3)
    channels = x.rank - 1 if channels_last else 1
    y = global_average_pool(g, _dequantize(g, x, scale, zero).move_axis(channels, 1))
    return _quantize(g, y, x, y_scale, y_zero).move_axis(1, channels)


@operator("QLinearAveragePool", domain=MICROSOFT, further=_POOLING)
def qlinear_average_pool(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Zero,
    y_scale: Tensor,
    y_zero: Zero = None,
    *,
    channels_last: int = 0,
    **pooling: Any,
) -> Tensor:
    require_rank(x, "the input", 3)
    channels = x.rank - 1 if channels_last else 1
    y = average_pool(g, _dequantize(g, x, scale, zero).move_axis(channels, 1), **pooling)
    return _quantize(g, y, x, y_scale, y_zero).move_axis(1, channels)
