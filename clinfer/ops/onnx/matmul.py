"""Matrix products."""

from collections.abc import Callable

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor
from clinfer.ops.onnx.integer_matmul import dequantized_matmul
from clinfer.ops.operands import common_type, float_type, require, require_rank, require_shape
from clinfer.ops.packed import packed_matmul, weights_behind
from clinfer.ops.registry import operator


def transposed(x: Tensor) -> Tensor:
    return x.move_axis(x.rank - 1, x.rank - 2) if x.rank > 1 else x


def with_vectors(a: Tensor, b: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`multiply` under NumPy's rule that a vector is a matrix whose extra axis is dropped afterwards."""
    require_rank(a, "the left operand", 1)
    require_rank(b, "the right operand", 1)
    y = multiply(a.viewed((1, a.size)) if a.rank == 1 else a, b.viewed((b.size, 1)) if b.rank == 1 else b)
    *batch, rows, cols = y.shape
    return y.viewed([*batch, *(size for size, x in ((rows, a), (cols, b)) if x.rank > 1)])


def _product(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    weights = weights_behind(g, b)
    return packed_matmul(g, a, weights) if weights else with_vectors(a, b, g.matmul)


@operator("MatMul")
def matmul(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    require(common_type(a, b).kind in "fiu", f"it needs numbers, not {a.dtype}")
    return dequantized_matmul(g, a, b) or _product(g, a, b)


@operator("Gemm")
def gemm(
    g: Builder,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Tensor:
    require_rank(a, "A", *((2, 2) if g.opset < 29 else (1,)))
    require_rank(b, "B", 2, 2)
    dtype = common_type(a, b, c)
    require(dtype.kind in "fiu", f"it needs numbers, not {dtype}")
    exact = None if transA else dequantized_matmul(g, a, b, bool(transB))
    y = exact or _product(g, transposed(a) if transA else a, transposed(b) if transB else b)
    whole_factors = all(factor >= 0 and float(factor).is_integer() for factor in (alpha, beta))
    wide = dtype if dtype.kind == "f" or whole_factors else ex.FLOAT64

    def scaled(v: Expr, factor: float) -> Expr:
        return ex.cast(v, wide) if factor == 1 else ex.cast(v, wide) * factor

    if c is None or beta == 0:
        return y if alpha == 1 else g.map(lambda v: ex.cast(scaled(v, alpha), dtype), y)
    require(bool(broadcast) or c.shape == y.shape, f"C has shape {list(c.shape)}, and broadcast is off")
    return g.map(lambda v, bias: ex.cast(scaled(v, alpha) + scaled(bias, beta), dtype), y, c.expand(y.shape))


@operator("GroupedMatMul", since=29)
def grouped_matmul(
    g: Builder, x: Tensor, weights: Tensor, chosen: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    wide = ex.compute_type(float_type(x, weights, bias))
    require_rank(weights, "weights", 3, 3)
    require_rank(chosen, "group_indices", 2, 2)
    require(chosen.dtype.kind == "i", f"group_indices must be integers, not {chosen.dtype}")
    weights = transposed(weights) if transB else weights
    groups, depth, cols = weights.shape
    require_shape(x, "the input", (chosen.shape[0], depth))
    if bias is not None:
        require_shape(bias, "the bias", (groups, cols))

    def term(i: Indices, k: Indices) -> Expr:
        weight = ex.at(weights, ex.at(chosen, *i[:2]), *k, i[2])
        return ex.cast(ex.at(x, i[0], *k), wide) * ex.cast(weight, wide)

    y = g.fold("sum", (*chosen.shape, cols), [depth], term)

    def element(i: Indices) -> Expr:
        group = ex.at(chosen, *i[:2])
        total = ex.at(y, *i) if bias is None else ex.at(y, *i) + ex.cast(ex.at(bias, group, i[2]), wide)
        known = (group >= 0) & (group < ex.argument(groups, group.dtype))
        return ex.checked(ex.cast(total, x.dtype), known, "a group index of GroupedMatMul is out of range")

    return g.generate(y.shape, element)
