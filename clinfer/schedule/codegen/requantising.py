"""Cheaper forms of quantising, which give the same integers. They bound the speed of small 8-bit products."""

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.expr import Expr
from clinfer.ir.integer import ROUNDER
from clinfer.plan.device_info import DeviceInfo


def _clamp_of(node: Expr) -> tuple[Expr, float, float] | None:
    """What `ops.onnx.quantize.quantized` rounds here, and its constant bounds."""
    if node.op != "add" or node.dtype != ex.FLOAT32 or node.args[1].number != ROUNDER:
        return None
    if (clamped := node.args[0]).op != "where" or (raised := clamped.args[1]).op != "where":
        return None
    (_, steps, low), high = raised.args, clamped.args[2]
    if clamped.args[0] is not (raised < high) or raised.args[0] is not (low < steps):
        return None
    if low.number is None or high.number is None or not -(2**16) <= low.number <= high.number <= 2**16:
        return None
    return (steps, low.number, high.number) if low.number.is_integer() and high.number.is_integer() else None


def _without_round_trip(node: Expr) -> Expr | None:
    """Dequantising what was just quantised, with the same zero point, needs no integers."""
    if node.op != "cast" or node.dtype != ex.FLOAT32 or (centred := node.args[0]).op != "sub":
        return None
    widened, zero = centred.args
    if widened.op != "cast" or (stored := widened.args[0]).op != "cast" or stored.dtype.kind not in "iu":
        return None
    if (total := stored.args[0]).op != "add" or total.args[1] is not zero or total.args[0].op != "bitcast":
        return None
    number = zero.args[0].number if zero.op == "cast" and zero.args[0].dtype == stored.dtype else None
    rounded, limits = total.args[0].args[0], np.iinfo(stored.dtype)
    if number is None or limits.bits > 16 or centred.dtype != ex.INT32 or not (clamp := _clamp_of(rounded)):
        return None
    return rounded - ROUNDER if limits.min <= clamp[1] + number and clamp[2] + number <= limits.max else None


def _clamped_first(node: Expr, device: DeviceInfo) -> Expr | None:
    """A bounded dividend has a finite quotient, whose exact remainder corrects an estimate's last bit."""
    if not (clamp := _clamp_of(node)) or (quotient := clamp[0]).op != "div":
        return None
    x, divisor = quotient.args
    if not 1e-15 < (scale := divisor.number or 0) < 1e15:
        return None
    low, high = (ex.argument(bound * scale, ex.FLOAT32) for bound in clamp[1:])
    if device.is_cpu:  # where `fmax` is a call
        x = Expr("bounded", ex.FLOAT32, (x, low, high))
    else:
        x = Expr("fmin", ex.FLOAT32, (Expr("fmax", ex.FLOAT32, (x, low)), high))
    reciprocal = ex.argument(1 / scale, ex.FLOAT32)
    estimate = x * reciprocal
    return ex.multiply_add(ex.multiply_add(-estimate, divisor, x), reciprocal, estimate) + ROUNDER


def with_cheap_requantising(root: Expr, device: DeviceInfo) -> Expr:
    root = ex.rewrite(root, _without_round_trip)
    return (
        ex.rewrite(root, lambda node: _clamped_first(node, device))
        if device.capabilities.fused_multiply_add
        else root
    )
