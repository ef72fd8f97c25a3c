"""The two classification losses."""

from typing import Any

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.onnx.reductions import log_softmax
from clinfer.ops.operands import (
    FLOATS,
    INTEGERS,
    checked_index,
    require_choice,
    require_kind,
    require_same_type,
    resized,
    widened,
)
from clinfer.ops.registry import normal_axes, operator


@operator("NegativeLogLikelihoodLoss")
def likelihood_loss(
    g: Builder,
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    require_kind(FLOATS, x)
    require_kind(INTEGERS, labels)
    require_choice("reduction", reduction, "none", "sum", "mean")
    if x.rank < 2 or labels.shape != resized(x.shape, 1):
        raise ModelError(f"labels of shape {list(labels.shape)} do not fit scores of shape {list(x.shape)}")
    classes = x.shape[1]
    weights = constant(1, x.dtype).expand([classes]) if weights is None else weights
    require_same_type(x, weights)
    if weights.shape != (classes,):
        raise ModelError(f"weights of shape {list(weights.shape)} do not fit {classes} classes")

    def term(i: Indices, with_score: bool) -> Expr:
        given = ex.cast(ex.at(labels, *i), ex.INT64)
        ignored = None if ignore_index is None else ex.equal(given, ignore_index)
        label = checked_index(given if ignored is None else ex.where(ignored, 0, given), classes)
        result = widened(ex.at(weights, label))
        if with_score:
            result *= -widened(ex.at(x, i[0], label, *i[1:]))
        return result if ignored is None else ex.where(ignored, 0, result)

    if reduction == "none":
        return g.generate(labels.shape, lambda i: ex.cast(term(i, True), x.dtype))
    total = g.fold("sum", (), labels.shape, lambda _, i: term(i, True))
    if reduction == "sum":
        return convert(g, total, x.dtype)
    count = g.fold("sum", (), labels.shape, lambda _, i: term(i, False))
    return g.map(lambda a, b: ex.cast(a / b, x.dtype), total, count)


@operator("SoftmaxCrossEntropyLoss", further=("ignore_index", "reduction"))
def cross_entropy_loss(
    g: Builder, x: Tensor, labels: Tensor, weights: Tensor | None = None, **loss: Any
) -> tuple[Tensor, Tensor]:
    require_kind(FLOATS, x)
    logs = log_softmax(g, x, normal_axes([1], x.rank))
    return likelihood_loss(g, logs, labels, weights, **loss), logs
