"""Arithmetic, comparison, logic and casts."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import DType, Tensor, broadcast_shape, constant
from clinfer.ops import float8
from clinfer.ops.operands import (
    BOOLS,
    ELEMENT_TYPES,
    FLOATS,
    INTEGERS,
    MAX_OPERANDS,
    NUMBERS,
    STANDARD,
    as_scalar,
    element_type,
    require_choice,
    require_kind,
    require_same_type,
    widened,
)
from clinfer.ops.phase import settle_phase
from clinfer.ops.registry import operator

Binary = Callable[[Expr, Expr], Expr]


def unary(op: str, kinds: str, function: Callable[..., Expr], since: int = 1, **defaults: float) -> None:
    """Register an operator of one input. `function` takes an element, and the attributes in `defaults`."""

    @operator(op, since, further=tuple(defaults))
    def lower(g: Builder, x: Tensor, **attributes: float) -> Tensor:
        require_kind(kinds, x)
        return g.map(partial(function, **defaults | attributes), x)


def _binary(op: str, kinds: str, function: Binary) -> None:
    @operator(op, 7)
    def lower(g: Builder, a: Tensor, b: Tensor) -> Tensor:
        require_kind(kinds, a, b)
        return g.map(function, a, b)


def _sign(v: Expr) -> Expr:
    return ex.where(v > 0, 1, v if v.dtype.kind == "u" else ex.where(v < 0, -1, v))


for _name in ex.FLOAT_FUNCTIONS - {"rint", "trunc", "erf"}:
    unary(_name.capitalize(), FLOATS, partial(ex.call, _name))
unary("Round", FLOATS, partial(ex.call, "rint"))
unary("Reciprocal", FLOATS, lambda v: 1 / v)
unary("IsNaN", FLOATS, ex.is_nan)
unary("Abs", NUMBERS, lambda v: v if v.dtype.kind == "u" else abs(v))
unary("Sign", NUMBERS, _sign)
unary("Not", BOOLS, lambda v: ~v)
unary("BitwiseNot", INTEGERS, lambda v: ~v)


@operator("Neg")
def negate(g: Builder, x: Tensor) -> Tensor:
    require_kind(NUMBERS, x)
    y = g.map(Expr.__neg__, x)
    g.negated[y.value] = y, x
    return y


_binary("Add", NUMBERS, lambda a, b: a + b)
_binary("Sub", NUMBERS, lambda a, b: a - b)
_binary("Mul", NUMBERS, lambda a, b: a * b)
_binary("Div", NUMBERS, lambda a, b: a / b)
_binary("Equal", STANDARD, ex.equal)
_binary("Less", NUMBERS, lambda a, b: a < b)
_binary("LessOrEqual", NUMBERS, lambda a, b: a <= b)
_binary("Greater", NUMBERS, lambda a, b: a > b)
for _prefix, _kinds in (("", BOOLS), ("Bitwise", INTEGERS)):
    _binary(_prefix + "And", _kinds, lambda a, b: a & b)
    _binary(_prefix + "Or", _kinds, lambda a, b: a | b)
    _binary(_prefix + "Xor", _kinds, lambda a, b: a ^ b)


@operator("GreaterOrEqual", 7)
def greater_or_equal(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    require_kind(NUMBERS, a, b)
    # An encoder's mask asks this of each query's position, which would make it square.
    if a.value in g.counts and b.is_constant and b.dtype == a.dtype and (b.array() <= 0).all():
        return constant(True).expand(broadcast_shape(a.shape, b.shape))
    return g.map(lambda left, right: left >= right, a, b)


@operator("Erf")
def erf(g: Builder, x: Tensor) -> Tensor:
    require_kind(NUMBERS, x)
    real = x.dtype if x.dtype.kind == "f" else ex.FLOAT32
    return g.map(lambda v: ex.cast(ex.call("erf", ex.cast(v, real)), x.dtype), x)


@operator("IsInf")
def is_inf(g: Builder, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    require_kind(FLOATS, x)
    if detect_negative and detect_positive:
        return g.map(lambda v: ex.equal(abs(v), np.inf), x)
    if detect_negative or detect_positive:
        return g.map(lambda v: ex.equal(v, np.inf if detect_positive else -np.inf), x)
    return constant(False).expand(x.shape)


def floored_remainder(a: Expr, b: Expr) -> Expr:
    """The remainder with the sign of the divisor."""
    rest = a % b
    if a.dtype.kind == "u":
        return rest
    zero = ex.where(b < 0, ex.literal(-0.0, a.dtype), 0) if a.dtype.kind == "f" else rest
    return ex.where(ex.equal(rest, 0), zero, ex.where((rest < 0) ^ (b < 0), rest + b, rest))


@operator("Mod")
def mod(g: Builder, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    require_kind(NUMBERS, a, b)
    require_choice("fmod", fmod, 0, 1)
    return g.map((lambda left, right: left % right) if fmod else floored_remainder, a, b)


@operator("BitShift")
def bit_shift(g: Builder, x: Tensor, counts: Tensor, *, direction: str) -> Tensor:
    require_kind(INTEGERS, x, counts)
    require_choice("direction", direction, "LEFT", "RIGHT")
    last_bit = 8 * x.dtype.itemsize - 1

    def shifted(v: Expr, count: Expr) -> Expr:
        within = count & last_bit
        if direction == "LEFT":
            return ex.where(ex.equal(count, within), v << within, 0)
        return ex.where(ex.equal(count, within), v >> within, v >> last_bit if v.dtype.kind == "i" else 0)

    return g.map(shifted, x, counts)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By repeated squaring. Past 63 every base but 0 and ±1 overflows, and for those only parity counts."""
    steps = ex.cast(ex.where((exponent < 0) | (exponent > 63), (exponent & 1) + 62, exponent), ex.INT32)
    result, square = ex.literal(1, base.dtype), base
    for bit in range(6):
        result = ex.where(ex.equal(steps & (1 << bit), 0), result, result * square)
        square = square * square
    return ex.where((exponent < 0) & ~ex.equal(abs(base), 1), 0, result)


def _power(base: Expr, exponent: Expr) -> Expr:
    if base.dtype.kind == "f":
        real = base.dtype if base.dtype == exponent.dtype else ex.compute_type(base.dtype)
        known = exponent.number
        count = ex.cast(exponent, real) if known is None else ex.argument(known, real)
        return ex.cast(ex.power(ex.cast(base, real), count), base.dtype)
    if exponent.dtype.kind != "f":
        return _integer_power(base, exponent)
    exact = _integer_power(base, ex.cast(exponent, ex.INT64))
    if exponent.number is not None and exponent.number.is_integer():
        return exact
    rounded = ex.cast(ex.power(ex.cast(base, ex.FLOAT64), ex.cast(exponent, ex.FLOAT64)), base.dtype)
    return ex.where(ex.equal(exponent, ex.call("trunc", exponent)), exact, rounded)


@operator("Pow", 7)
def power(g: Builder, base: Tensor, exponent: Tensor) -> Tensor:
    require_kind(NUMBERS, base, exponent)
    return g.map(_power, base, exponent)


def _combined(g: Builder, function: Binary, inputs: Sequence[Tensor]) -> Tensor:
    if not inputs:
        raise ModelError("it needs at least one input")
    require_kind(NUMBERS, *inputs)
    require_same_type(*inputs)
    result = inputs[0]
    for start in range(1, len(inputs), MAX_OPERANDS - 1):
        result = g.map(lambda *v: reduce(function, v), result, *inputs[start : start + MAX_OPERANDS - 1])
    return result


@operator("Mean")
def mean(g: Builder, *inputs: Tensor) -> Tensor:
    require_kind(FLOATS, *inputs)
    summed = _combined(g, lambda a, b: widened(a) + widened(b), inputs)
    return g.map(lambda v: ex.cast(v / len(inputs), inputs[0].dtype), summed)


operator("Sum")(lambda g, *inputs: _combined(g, Expr.__add__, inputs))
operator("Min")(lambda g, *inputs: _combined(g, ex.minimum, inputs))
operator("Max")(lambda g, *inputs: _combined(g, ex.maximum, inputs))


@operator("Clip", 6)
def clip_6(g: Builder, x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    require_kind(FLOATS, x)
    widest = float(np.finfo(np.float32).max)
    low, high = -widest if min is None else min, widest if max is None else max
    return g.map(lambda v: ex.minimum(ex.maximum(v, low), high), x)


@operator("Clip", 11)
def clip(g: Builder, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    require_kind(NUMBERS, x)
    # As a half, float32's limit is infinite, so an inner value of a float16 model may pass 65504.
    limits = np.finfo(ex.compute_type(x.dtype)) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    low = constant(limits.min, x.dtype) if low is None else as_scalar(low)
    high = constant(limits.max, x.dtype) if high is None else as_scalar(high)
    return g.map(lambda v, floor, ceiling: ex.minimum(ex.maximum(v, floor), ceiling), x, low, high)


@operator("Where")
def where(g: Builder, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    require_kind(STANDARD, condition, if_true, if_false)
    y = g.map(ex.where, condition, if_true, if_false)
    if g.uneven_spectra and g.layers and g.layers[-1].output is y.value:
        settle_phase(g)
    return y


def convert(g: Builder, x: Tensor, dtype: DType, saturates: bool = True) -> Tensor:
    if x.dtype == dtype:
        return x
    if x.is_constant and x.dtype not in ELEMENT_TYPES.values() and np.can_cast(x.dtype, np.float32):
        x = constant(x.array(), np.float32)  # weights stored in a narrow type, such as an 8-bit float
    if float8.is_float8(x.dtype):
        x = g.map(float8.to_float, x)
    require_kind(STANDARD, x)
    if float8.is_float8(dtype):
        return g.map(lambda v: float8.from_float(v, dtype, saturates), x)
    return g.map(lambda v: ~ex.equal(v, 0) if dtype == ex.BOOL else ex.cast(v, dtype), x)


# `round_mode` concerns only conversions to float8e8m0, which are refused.
@operator("Cast", 6)
def cast(g: Builder, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(g, x, float8.result_type(to), bool(saturate))


@operator("CastLike")
def cast_like(g: Builder, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if not float8.is_float8(like.dtype):
        require_kind(STANDARD, like)
    return convert(g, x, like.dtype, bool(saturate))


@operator("BitCast")
def bit_cast(g: Builder, x: Tensor, *, to: int) -> Tensor:
    require_kind(STANDARD, x)
    dtype = element_type(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ModelError(f"{x.dtype} and {dtype} have different widths")
    if ex.BOOL in (dtype, x.dtype):
        return convert(g, x, dtype)
    return g.map(lambda v: ex.bitcast(v, dtype), x)
