"""Activations, each one expression in a form that stays finite far from zero."""

import math

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor
from clinfer.ops.onnx.elementwise import unary
from clinfer.ops.operands import FLOATS, NUMBERS, require_choice, require_kind
from clinfer.ops.registry import operator


def sigmoid(v: Expr) -> Expr:
    return 1 / (1 + ex.call("exp", -v))


def softplus(v: Expr) -> Expr:
    return ex.maximum(v, 0) + ex.call("log1p", ex.call("exp", -abs(v)))


def _ramp(v: Expr, alpha: float, beta: float) -> Expr:
    return ex.minimum(ex.maximum(v * alpha + beta, 0), 1)


def elu(v: Expr, alpha: float) -> Expr:
    return ex.where(v < 0, ex.call("expm1", v) * alpha, v)


def gelu_of(v: Expr, approximate: str) -> Expr:
    require_choice("approximate", approximate, "none", "tanh")
    if approximate == "none":
        return v * 0.5 * (1 + ex.call("erf", v * math.sqrt(0.5)))
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    return v * sigmoid(v * (1 + v * v * 0.044715) * math.sqrt(8 / math.pi))


unary("Relu", NUMBERS, lambda v: ex.maximum(v, 0))
unary("Sigmoid", FLOATS, sigmoid)
unary("Softplus", FLOATS, softplus)
unary("Softsign", FLOATS, lambda v: v / (1 + abs(v)))
unary("Mish", FLOATS, lambda v: v * ex.call("tanh", softplus(v)))
unary("HardSwish", FLOATS, lambda v: v * _ramp(v, 1 / 6, 0.5))
unary("HardSigmoid", FLOATS, _ramp, alpha=0.2, beta=0.5)
unary("LeakyRelu", FLOATS, lambda v, alpha: ex.where(v < 0, v * alpha, v), alpha=0.01)
unary("ThresholdedRelu", FLOATS, lambda v, alpha: ex.where(v > alpha, v, 0), alpha=1.0)
unary("Elu", FLOATS, elu, alpha=1.0)
unary(
    "Selu",
    FLOATS,
    lambda v, alpha, gamma: elu(v, alpha) * gamma,
    6,
    alpha=1.6732631921768188,
    gamma=1.0507010221481323,
)


@operator("PRelu", 7)
def parametric_relu(g: Builder, x: Tensor, slope: Tensor) -> Tensor:
    require_kind(NUMBERS, x, slope)
    return g.map(lambda v, factor: ex.where(v < 0, v * factor, v), x, slope.expand(x.shape))


@operator("Celu")
def celu(g: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    require_kind(FLOATS, x)
    if alpha == 0:
        raise ModelError("alpha must not be zero")
    return g.map(lambda v: ex.where(v < 0, ex.call("expm1", v / alpha) * alpha, v), x)


@operator("Shrink")
def shrink(g: Builder, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    require_kind(NUMBERS, x)
    real = x.dtype if x.dtype.kind == "f" else ex.FLOAT32 if x.dtype.itemsize < 4 else ex.FLOAT64

    def shrunk(v: Expr) -> Expr:
        wide = ex.cast(v, real)
        if real != x.dtype and abs(bias) < 2**63 and bias == int(bias):  # exact on large integers
            step = ex.cast(ex.literal(bias, ex.INT64), x.dtype)
            raised, lowered = v + step, v - step
        else:
            raised, lowered = ex.cast(wide + bias, x.dtype), ex.cast(wide - bias, x.dtype)
        return ex.where(wide < -lambd, raised, ex.where(wide > lambd, lowered, 0))

    return g.map(shrunk, x)


@operator("Gelu")
def gelu(g: Builder, x: Tensor, *, approximate: str = "none") -> Tensor:
    require_kind(FLOATS, x)
    return g.map(lambda v: gelu_of(v, approximate), x)


@operator("Swish")
def swish(g: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    require_kind(FLOATS, x)
    return g.map(lambda v: v * sigmoid(v * alpha), x)


def _require_gate(gate: Tensor, x: Tensor) -> None:
    require_kind(FLOATS, gate, x)
    if gate.shape != x.shape:
        raise ModelError(f"the gate has shape {list(gate.shape)}, and the value {list(x.shape)}")


@operator("GeGLU")
def gelu_gated(g: Builder, gate: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    _require_gate(gate, x)
    return g.map(lambda a, v: gelu_of(a, approximate) * v, gate, x)


@operator("SwiGLU")
def swish_gated(g: Builder, gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    _require_gate(gate, x)
    return g.map(lambda a, v: a * sigmoid(a * alpha) * v, gate, x)
