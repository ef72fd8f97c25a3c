"""Cheaper forms of expressions, as accurate as float32 allows the plain ones to be."""

import math

from clinfer.ir import expr as ex
from clinfer.ir.expr import Expr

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


def _one_plus_erf(x: Expr) -> Expr:
    """The sum in GELU needs only absolute accuracy, which takes half the work of erf itself."""
    size = abs(x)
    series = ex.literal(_LOG_ERFC[0], x.dtype)
    for coefficient in _LOG_ERFC[1:]:
        series = ex.multiply_add(series, size, coefficient)
    tail = ex.where(size > 4, 0, ex.call("exp", series * size))
    return ex.where(x > 0, 2 - tail, tail)


def _shortcut(node: Expr) -> Expr | None:
    if node.op != "add" or ex.compute_type(node.dtype) != ex.FLOAT32:
        return None
    for erf, one in (node.args, node.args[::-1]):
        if erf.op == "erf" and one.number == 1:
            x = erf.args[0]
            if x.op == "div" and (divisor := x.args[1].number) and 1e-30 < math.fabs(divisor) < 1e30:
                x = x.args[0] * ex.argument(1 / divisor, x.dtype)
            return _one_plus_erf(x)
    return None


def _load_last(node: Expr) -> Expr | None:
    """One order for a sum, so that `x + residual` and `residual + x` share a kernel."""
    if node.op == "add" and node.args[0].op == "load" and node.args[1].args:
        return node.args[1] + node.args[0]
    return None


def _quotient_by_multiplying(node: Expr) -> Expr | None:
    """For a clamped quotient, as in quantising. The exact remainder corrects the estimate's last bit."""
    if node.op != "where" or (quotient := node.args[1]).op != "div" or quotient.dtype != ex.FLOAT32:
        return None
    (x, divisor), test = quotient.args, node.args[0]
    if test.op != "lt" or test.args != (node.args[2], quotient) or not 1e-15 < (divisor.number or 0) < 1e15:
        return None
    reciprocal = ex.argument(1 / (divisor.number or 1), ex.FLOAT32)
    estimate = x * reciprocal
    corrected = ex.multiply_add(ex.multiply_add(-estimate, divisor, x), reciprocal, estimate)
    result = ex.where(abs(estimate) < 1e15, corrected, estimate)  # an infinity has no remainder
    return ex.where(node.args[2] < result, result, node.args[2])


def with_shortcuts(root: Expr, fuses_multiply_add: bool) -> Expr:
    root = ex.rewrite(ex.rewrite(root, _load_last), _shortcut)
    return ex.rewrite(root, _quotient_by_multiplying) if fuses_multiply_add else root
