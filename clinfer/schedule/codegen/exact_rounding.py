"""Quotients, roots and powers for a device whose own are a few ulps off, so that Floor(n / n) is 1.

The device's result is only an estimate, which a remainder in integers corrects. That needs no `fma`, and
holds whether or not the device flushes subnormals. The remainders are small, so their terms may wrap.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from clinfer.ir import expr as ex
from clinfer.ir.expr import FLOAT32, INT32, Expr
from clinfer.ir.integer import ROUNDER
from clinfer.plan.device_info import DeviceInfo

_FRACTION_BITS, _BIAS = 23, 127
_LEADING_ONE = 1 << _FRACTION_BITS
_SIGN, _ONE, _INFINITY, _ROUNDER_BITS = -(2**31), 0x3F800000, 0x7F800000, 0x4B400000


def _bits(x: Expr) -> Expr:
    return ex.bitcast(x, INT32)


def _float(bits: Expr) -> Expr:
    return ex.bitcast(bits, FLOAT32)


def _nearest(x: Expr) -> Expr:
    """Of a small number. Unlike a cast, it is defined for NaN."""
    return _bits(x + ROUNDER) - _ROUNDER_BITS


def _count(holds: Expr) -> Expr:
    return ex.where(holds, ex.literal(1, INT32), 0)


@dataclass(frozen=True)
class _Parts:
    is_ordinary: Expr  # finite, and not zero
    exponent: Expr  # with no bias
    significand: Expr  # of 24 bits, also for a subnormal
    unit: Expr  # an ordinary number scaled to a size from 1 to 2; any other as it is


def _parts(x: Expr) -> _Parts:
    size = _bits(x) & ~_SIGN
    normal = ex.where(size < _LEADING_ONE, _bits(ex.cast(size, FLOAT32)) - (149 << _FRACTION_BITS), size)
    fraction, is_ordinary = normal & (_LEADING_ONE - 1), (size > 0) & (size < _INFINITY)
    unit = ex.where(is_ordinary, _float(_bits(x) & _SIGN | fraction | _ONE), x)
    return _Parts(is_ordinary, (normal >> _FRACTION_BITS) - _BIAS, fraction | _LEADING_ONE, unit)


def _rounded(extended: Expr, exponent: Expr) -> Expr:
    """The bits of a size whose significand has two more bits, the last set if any beyond it is."""
    shift = ex.minimum(ex.maximum(1 - _BIAS - exponent, 0), 25) + 2
    half = ex.literal(1, INT32) << (shift - 1)
    significand = (extended + half - 1 + (extended >> shift & 1)) >> shift
    bits = (ex.maximum(exponent + _BIAS - 1, 0) << _FRACTION_BITS) + significand
    return ex.where(exponent > _BIAS, _INFINITY, bits)


def _quotient(dividend: Expr, divisor: Expr) -> Expr:
    a, b = _parts(dividend), _parts(divisor)
    reciprocal = 1 / b.unit
    estimate, doubled = a.unit * reciprocal, _count(a.significand < b.significand)
    guess = _bits(abs(estimate)) - _ONE + ((doubled + 1) << _FRACTION_BITS)
    scaled = a.significand << (doubled + _FRACTION_BITS)
    near = guess + _nearest(ex.cast(scaled - guess * b.significand, FLOAT32) * (abs(reciprocal) * 2.0**-23))
    excess = scaled - near * b.significand
    whole, rest = near - _count(excess < 0), ex.where(excess < 0, excess + b.significand, excess)
    extended = whole << 2 | _count(rest + rest > b.significand) << 1 | _count(rest > 0)
    size = _rounded(extended, a.exponent - b.exponent - doubled)
    return ex.where(a.is_ordinary & b.is_ordinary, _float(_bits(estimate) & _SIGN | size), estimate)


def _root(square: Expr) -> Expr:
    x = _parts(square)
    odd = x.exponent & 1
    estimate = ex.call("sqrt", ex.where(odd > 0, x.unit + x.unit, x.unit))
    guess, scaled = _bits(estimate) - _ONE + _LEADING_ONE, x.significand << (odd + _FRACTION_BITS)
    near = guess + _nearest(ex.cast(scaled - guess * guess, FLOAT32) * 2.0**-24 / estimate)
    excess = scaled - near * near
    significand = near + _count(excess > near) - _count(excess <= -near)
    size = (((x.exponent >> 1) + _BIAS - 1) << _FRACTION_BITS) + significand
    return ex.where(x.is_ordinary & (x.unit > 0), _float(size), estimate)


def _is_whole(x: Expr) -> Expr:
    return ex.equal(x, ex.call("rint", x))


def _power(base: Expr, exponent: Expr) -> Expr:
    """Exact where a float holds the result. The base is an odd number times a power of two."""
    x, estimate = _parts(base), Expr("pow", FLOAT32, (base, exponent))
    zeros = _parts(ex.cast(x.significand & -x.significand, FLOAT32)).exponent
    odd, times = ex.cast(x.significand >> zeros, FLOAT32), exponent
    for _ in range(3):  # 3 ** 16 is too long for a float, so there is no further root to take
        root = ex.call("rint", ex.call("sqrt", odd))
        is_square = ~_is_whole(times) & ex.equal(root * root, odd)
        odd, times = ex.where(is_square, root, odd), ex.where(is_square, times + times, times)
    product, square = ex.literal(1, FLOAT32), odd
    for bit in (1, 2, 4, 8):
        product, square = ex.where((_nearest(times) & bit) > 0, product * square, product), square * square
    twos = ex.cast(x.exponent - _FRACTION_BITS + zeros, FLOAT32) * exponent
    is_exact = ex.equal(odd, 1) | (_is_whole(times) & (times >= 0) & (times < 16) & (product < 2**24))
    is_exact &= x.is_ordinary & _is_whole(exponent * 128) & _is_whole(twos) & (abs(twos) < 256)
    y = _parts(product)
    size = _rounded(y.significand << 2, y.exponent + _nearest(twos))
    return ex.where(is_exact & ~ex.is_nan(estimate), _float(_bits(estimate) & _SIGN | size), estimate)


def _is_root_mean_square(x: Expr, terms: Sequence[Expr]) -> bool:
    """Made of sums of squares and positive numbers alone, so that nothing in it can cancel."""
    if x.op == "statistic":
        return terms[x.payload].op == "mul" and terms[x.payload].args[0] is terms[x.payload].args[1]
    if x.op in ("add", "mul", "div", "sqrt"):
        return all(_is_root_mean_square(arg, terms) for arg in x.args)
    return (x.number or 0) > 0


def with_inexact_scale(factor: Expr, terms: Sequence[Expr]) -> Expr:
    """For a factor of a long sum's terms, in which the last bits of its normalisation cannot show."""
    if factor.op == "mul" or (factor.op == "cast" and factor.dtype.kind == "f"):
        return Expr(
            factor.op, factor.dtype, tuple(with_inexact_scale(x, terms) for x in factor.args), factor.payload
        )
    if not factor.args or not _is_root_mean_square(factor, terms):
        return factor
    return ex.rewrite(
        factor, lambda x: Expr(f"uncorrected_{x.op}", x.dtype, x.args) if x.op in ("div", "sqrt") else None
    )


def with_exact_rounding(root: Expr, device: DeviceInfo) -> Expr:
    """Even a GPU that divides exactly may miss a power of two, as NVIDIA's do."""
    if device.capabilities.exact_division and device.is_cpu:
        return root
    corrections: dict[str, Callable[..., Expr]] = {"pow": _power}
    if not device.capabilities.exact_division:
        corrections |= {"div": _quotient, "sqrt": _root}
    return ex.rewrite(
        root, lambda x: corrections[x.op](*x.args) if x.dtype == FLOAT32 and x.op in corrections else None
    )
