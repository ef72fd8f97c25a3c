"""Distances between rows, for scikit-learn's nearest neighbours and Gaussian processes."""

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor
from clinfer.ops.operands import float_type, require, require_choice, require_rank
from clinfer.ops.registry import operator


@operator("CDist", domain="com.microsoft")
def pairwise_distances(g: Builder, a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    """From differences: a product of matrices would lose the distances of near neighbours to cancellation."""
    float_type(a, b)
    require_choice("metric", metric, "sqeuclidean", "euclidean", "manhattan", "cityblock")
    require_rank(a, "A", 2, 2)
    require_rank(b, "B", 2, 2)
    require(a.shape[1] == b.shape[1], f"the rows have {a.shape[1]} and {b.shape[1]} elements")

    def term(pair: list[Expr], column: list[Expr]) -> Expr:
        difference = ex.at(a, pair[0], *column) - ex.at(b, pair[1], *column)
        return difference * difference if metric.endswith("euclidean") else abs(difference)

    total = g.fold("sum", (a.shape[0], b.shape[0]), a.shape[1:], term)
    return g.map(lambda square: ex.call("sqrt", square), total) if metric == "euclidean" else total
