"""Cheaper forms of expressions, as accurate as the type that their result is stored in allows."""

import math
from collections.abc import Sequence

from clinfer.ir import expr as ex
from clinfer.ir.expr import Expr
from clinfer.plan.device_info import DeviceInfo
from clinfer.schedule.codegen.exact_rounding import with_exact_rounding
from clinfer.schedule.codegen.requantising import with_cheap_requantising

_LOG2_E = math.log2(math.e)

# log(erfc(x)) / x on [0, 4], highest power first: a minimax fit that errs by 2e-08 in erfc.
_LOG_ERFC = (
    -3.145604468e-05,
    3.089191957e-04,
    -1.032736253e-03,
    -5.364588200e-04,
    1.958360708e-02,
    -1.029194795e-01,
    -6.365977562e-01,
    -1.128380250e00,
)
# The same in base 2, for results that are stored as halves. It errs by 2e-06, and falls for ever.
_SHORT_LOG2_ERFC = (-0.0028223737, 0.029099179, -0.14801547, -0.91882959, -1.6278441)


def _series(coefficients: Sequence[float], x: Expr) -> Expr:
    """With no constant term."""
    total = ex.literal(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = ex.multiply_add(total, x, coefficient)
    return total * x


def _series_in_pairs(coefficients: Sequence[float], x: Expr) -> Expr:
    """The same by Estrin's scheme, whose chain is half as long. Their number is a power of two."""
    terms, power = [ex.literal(coefficient, x.dtype) for coefficient in coefficients], x
    while len(terms) > 1:
        terms = [ex.multiply_add(high, power, low) for high, low in zip(terms[::2], terms[1::2])]
        power *= power
    return terms[0] * x


def _native(function: str, x: Expr) -> Expr:
    return Expr(f"native_{function}", x.dtype, (x,))


def _erfc(size: Expr, device: DeviceInfo, is_for_half: bool) -> Expr:
    if device.is_cpu:
        return ex.where(size > 4, 0, Expr("bounded_exp", size.dtype, (_series_in_pairs(_LOG_ERFC, size),)))
    if not device.capabilities.accurate_natives:
        return ex.where(size > 4, 0, ex.call("exp", _series(_LOG_ERFC, size)))
    if is_for_half:
        return _native("power", _series(_SHORT_LOG2_ERFC, size))
    return ex.where(size > 4, 0, _native("power", _series([_LOG2_E * c for c in _LOG_ERFC], size)))


def _one_plus_erf(node: Expr, device: DeviceInfo, is_for_half: bool) -> Expr | None:
    """The sum in GELU needs only absolute accuracy, which takes half the work of erf itself."""
    if node.op != "add" or ex.compute_type(node.dtype) != ex.FLOAT32:
        return None
    for erf, one in (node.args, node.args[::-1]):
        if erf.op == "erf" and one.number == 1:
            x = erf.args[0]
            if x.op == "div" and (divisor := x.args[1].number) and 1e-30 < math.fabs(divisor) < 1e30:
                x = x.args[0] * ex.argument(1 / divisor, x.dtype)
            tail = _erfc(abs(x), device, is_for_half)
            return ex.where(x > 0, 2 - tail, tail)
    return None


def _one_plus_tanh(node: Expr, device: DeviceInfo, is_for_half: bool) -> Expr | None:
    """As in GELU's other form. It is twice a sigmoid."""
    if is_for_half and device.capabilities.accurate_natives and ex.compute_type(node.dtype) == ex.FLOAT32:
        for tanh, one in (node.args, node.args[::-1]):
            if tanh.op == "tanh" and one.number == 1:
                power = _native("power", tanh.args[0] * (-2 * _LOG2_E))
                return _native("reciprocal", ex.multiply_add(power, ex.literal(0.5, power.dtype), 0.5))
    return None


def _sigmoid(node: Expr, device: DeviceInfo, is_for_half: bool) -> Expr | None:
    if node.op != "div" or ex.compute_type(node.dtype) != ex.FLOAT32 or node.args[0].number != 1:
        return None
    total = node.args[1]
    if total.op != "add" or total.args[0].number != 1 or total.args[1].op != "exp":
        return None
    (x,) = total.args[1].args
    if device.is_cpu:  # beyond these bounds the sum is one, or infinite
        total = 1 + Expr("bounded_exp", x.dtype, (ex.minimum(ex.maximum(x, -20), 89),))
    if (
        not device.capabilities.accurate_natives
    ):  # the sum is inexact, so correcting the quotient gains nothing
        return Expr("uncorrected_div", x.dtype, (node.args[0], total))
    return _native("reciprocal", 1 + _native("power", x * _LOG2_E) if is_for_half else total)


def _load_last(node: Expr) -> Expr | None:
    """One order for a sum, so that `x + residual` and `residual + x` share a kernel."""
    if node.op == "add" and node.args[0].op == "load" and node.args[1].args:
        return node.args[1] + node.args[0]
    return None


def _keep_rounding(node: Expr) -> Expr | None:
    """Mesa's compiler drops a conversion to float and back. A zero that it cannot know hides it."""
    if node.op != "cast" or (rounded := node.args[0]).op != "cast" or rounded.dtype != ex.FLOAT32:
        return None
    if rounded.args[0].dtype.itemsize < 4:  # which is exact
        return None
    return ex.cast(ex.bitcast(ex.bitcast(rounded, ex.INT32) | ex.argument(0), ex.FLOAT32), node.dtype)


def with_shortcuts(root: Expr, device: DeviceInfo, is_for_half: bool) -> Expr:
    root = ex.rewrite(root, lambda node: (_load_last if node.op == "add" else _keep_rounding)(node))

    def shortcut(node: Expr) -> Expr | None:
        if node.op != "add":
            return _sigmoid(node, device, is_for_half)
        has_tanh = any(arg.op == "tanh" for arg in node.args)
        return (_one_plus_tanh if has_tanh else _one_plus_erf)(node, device, is_for_half)

    return with_exact_rounding(with_cheap_requantising(ex.rewrite(root, shortcut), device), device)
