"""Conversion between real values and their quantised forms."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices, Term
from clinfer.ir.expr import Expr
from clinfer.ir.integer import ROUNDER, Blocks, Quantized
from clinfer.ir.tensor import Array, Tensor, ceil_div, constant
from clinfer.ops import float8
from clinfer.ops.onnx.integer_matmul import centred, expanding_on_device
from clinfer.ops.operands import (
    ELEMENT_TYPES,
    FLOATS,
    INTEGERS,
    NUMBERS,
    common_type,
    element_type,
    replaced,
    require,
    require_kind,
    require_shape,
    resized,
    widened,
)
from clinfer.ops.packed import Reader, is_narrow
from clinfer.ops.registry import normal_axis, operator

MICROSOFT = "com.microsoft"
_LONGEST_SINGLE_PASS = 1024


def quantized(steps: Expr, zero: Expr) -> Expr:
    """Round half to even, add the zero point and saturate to its type. NaN gives the lowest value."""
    limits, steps, offset = np.iinfo(zero.dtype), ex.cast(steps, ex.FLOAT32), ex.cast(zero, ex.FLOAT32)
    low, high = (
        limit - offset if zero.number is None else ex.argument(limit - zero.number, ex.FLOAT32)
        for limit in (limits.min, limits.max)
    )
    raised = ex.where(steps > low, steps, low)
    # This spares two conversions, which GPUs are slow at.
    rounded = ex.bitcast(ex.where(raised < high, raised, high) + ROUNDER, ex.INT32)
    return ex.cast(rounded + ex.cast(zero, ex.INT32), zero.dtype)


def real(value: Expr, scale: Expr, zero: Expr) -> Expr:
    return ex.cast(centred(value, zero), ex.FLOAT32) * ex.cast(scale, ex.FLOAT32)


def _spread(x: Tensor, scale: Tensor, zero: Tensor, axis: int, block_size: int) -> list[Tensor]:
    """The scale and zero point, checked, and shaped to broadcast unless they come in blocks."""
    require(block_size >= 0, "block_size cannot be negative")
    if scale.size == 1 and zero.size == 1 and (scale.rank <= 1 or not block_size):
        return [scale.viewed(()), zero.viewed(())]
    axis = normal_axis(axis, x.rank)
    require_shape(zero, "the zero point", scale.shape)
    if block_size:
        require_shape(scale, "the scale", resized(x.shape, axis, ceil_div(x.shape[axis], block_size)))
        return [scale, zero]
    require_shape(scale, "the scale", (), (x.shape[axis],))
    return [tensor.viewed(resized((1,) * x.rank, axis, x.shape[axis])) for tensor in (scale, zero)]


def _convert(
    g: Builder, function: Term, x: Tensor, settings: list[Tensor], axis: int, block_size: int
) -> Tensor:
    if not block_size or settings[0].rank == 0:
        return g.map(function, x, *settings)
    axis = normal_axis(axis, x.rank)

    def element(i: Indices) -> Expr:
        block = replaced(i, axis, i[axis] / block_size)
        return function(ex.at(x, *i), *(ex.at(tensor, *block) for tensor in settings))

    return g.generate(x.shape, element, like=x)


def _recoded(x: Tensor, recode: Callable[[Array], Array]) -> Tensor:
    """The same view of a constant in another type. Its label still lets input shapes share it."""
    assert x.value.data is not None
    data, label = recode(x.value.data), x.value.label
    value = replace(x.value, dtype=data.dtype, data=data, label=label and f"{label} as {data.dtype}")
    return replace(x, value=value)


def _standard(x: Tensor) -> Tensor:
    """A constant of a type that devices lack, in the smallest standard type that holds it."""
    if x.dtype in ELEMENT_TYPES.values():
        return x
    if not x.is_constant or not np.can_cast(x.dtype, np.float32):
        raise UnsupportedError(f"element type {x.dtype} is supported only in initializers")
    if not is_narrow(x):
        return _recoded(x, lambda data: data.astype(np.int8 if "int" in x.dtype.name else np.float32))
    spare, kind = 8 - int(x.dtype.name[-1]), np.uint8 if x.dtype.name[0] == "u" else np.int8
    # Shifts are many times faster than these types' own casts.
    return _recoded(x, lambda data: (data.view(kind) << spare >> spare).view(np.int8))


def _float_zero(g: Builder, zero: Tensor) -> Tensor:
    return _standard(zero) if zero.is_constant else g.map(float8.to_float, zero)


@operator("QuantizeLinear", since=10)
@operator("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    scale = _standard(scale)
    require_kind(NUMBERS, x, scale)
    stated = float8.result_type(output_dtype) if output_dtype else None
    if zero is None:
        zero = constant(np.zeros((), np.uint8 if stated is None else stated)).expand(scale.shape)
    dtype = zero.dtype
    require(stated is None or stated == dtype, f"output_dtype is {stated}, but the zero point is {dtype}")
    if float8.is_float8(dtype):
        zero = _float_zero(g, zero)
    else:
        require_kind(INTEGERS, zero)
    require(dtype.itemsize <= 2, f"it cannot quantise to {dtype}")
    divide_in = (
        element_type(precision) if precision else scale.dtype if scale.dtype.kind == "f" else ex.FLOAT32
    )
    require(divide_in.kind == "f", f"precision must be a floating type, not {divide_in}")

    def element(v: Expr, s: Expr, z: Expr) -> Expr:
        steps = widened(ex.cast(v, divide_in)) / widened(ex.cast(s, divide_in))
        if float8.is_float8(dtype):
            steps = ex.cast(ex.cast(steps, divide_in), ex.FLOAT32)
            return float8.from_float(steps if z.number == 0 else steps + z, dtype, bool(saturate))
        return quantized(ex.cast(steps, divide_in), z)

    return _convert(g, element, x, _spread(x, scale, zero, axis, block_size), axis, block_size)


def _byte_floats(x: Tensor) -> tuple[Tensor, Tensor]:
    """A constant of floats of eight bits or fewer as bytes, and what each byte means."""
    table = constant(np.arange(256, dtype=np.uint8).view(x.dtype), np.float32)
    return _recoded(x, lambda data: data.view(np.uint8)), table


def byte_float_reader(x: Tensor) -> Reader:
    codes, table = _byte_floats(x)
    return lambda i: ex.at(table, ex.at(codes, *i))


def _float_decoder(meaning: Term) -> Term:
    return lambda v, s, z: (meaning(v) - z) * ex.cast(s, ex.FLOAT32)


def _blocks(x: Tensor, zero: Tensor, scale: Tensor, axis: int, block_size: int) -> Blocks:
    """`scale` is as `_spread` left it."""
    shape = scale.shape or (1,) * x.rank
    zero = zero.viewed((1,) * x.rank).expand(shape) if zero.size == 1 else zero.viewed(shape)
    return Blocks(
        x, scale.viewed(shape), zero, normal_axis(axis, x.rank) if scale.rank else 0, block_size or 1
    )


@operator("DequantizeLinear", since=10)
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    common_type(x, zero)
    if not output_dtype:
        require_kind(FLOATS, scale)
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    require(dtype.kind == "f", f"output_dtype must be a floating type, not {dtype}")
    stored = x, zero or constant(np.zeros((), x.dtype))
    zero = _float_zero(g, stored[1]) if float8.is_float8(x.dtype) else _standard(stored[1])
    if zero.rank == 0:
        zero = zero.expand(scale.shape)
    decode: Term = real
    if x.is_constant and x.dtype.itemsize == 1 and "float" in x.dtype.name:
        x, table = _byte_floats(x)
        decode = _float_decoder(lambda v: ex.at(table, v))
    elif float8.is_float8(x.dtype):
        decode = _float_decoder(float8.to_float)
    else:
        x = _standard(x)
        require_kind(INTEGERS, x)
        require(np.can_cast(x.dtype, ex.INT32), f"it cannot dequantise {x.dtype}")
    settings = _spread(x, _standard(scale), zero, axis, block_size)
    with expanding_on_device(g, x):
        y = _convert(g, lambda v, s, z: ex.cast(decode(v, s, z), dtype), x, settings, axis, block_size)
    if decode is real and not block_size:
        g.dequantized[y] = Quantized(x, *settings)
    are_weights = all(part.is_constant for part in (x, *settings)) and not y.is_constant
    if are_weights and is_narrow(stored[0]) and ex.compute_type(settings[0].dtype) == ex.FLOAT32:
        g.packed[y.value] = y, _blocks(*stored, settings[0], axis, block_size)
    return y


def quantize_dynamically(g: Builder, x: Tensor) -> Quantized:
    """As uint8, over the range of `x` widened to hold zero."""
    # Reducing rows first keeps the whole device busy.
    stages = (
        [[x.rank - 1], range(x.rank - 1)] if x.rank > 1 and x.size > _LONGEST_SINGLE_PASS else [range(x.rank)]
    )
    low = high = x
    for axes in stages:
        low, high = g.reduce("min", low, axes, keepdims=False), g.reduce("max", high, axes, keepdims=False)

    def step(least: Expr, most: Expr) -> Expr:
        span = ex.maximum(most, 0) - ex.minimum(least, 0)
        return ex.where(ex.equal(span, 0), 1, span / 255)

    scale = g.map(step, low, high)
    zero = g.map(lambda least, s: quantized(-ex.minimum(least, 0) / s, ex.literal(0, np.uint8)), low, scale)
    return Quantized(g.map(lambda v, s, z: quantized(v / s, z), x, scale, zero), scale, zero)


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(g: Builder, x: Tensor) -> list[Tensor]:
    require(x.dtype == ex.FLOAT32, f"it needs float32, not {x.dtype}")
    y = quantize_dynamically(g, x)
    return [y.data, y.scale, y.zero]
