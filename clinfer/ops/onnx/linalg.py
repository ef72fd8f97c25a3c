"""Determinants."""

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.onnx.reductions import arg_extreme
from clinfer.ops.operands import FLOATS, require_kind
from clinfer.ops.registry import operator


def _eliminate(g: Builder, x: Tensor, so_far: Tensor) -> tuple[Tensor, Tensor]:
    """One step of Gaussian elimination on x [batch, n, n]: what is left, and the product of the pivots."""
    batch, size, _ = x.shape
    best = arg_extreme(g, g.map(abs, x.slice(2, 0, 1).viewed((batch, size))), 1)

    def product(i: Indices) -> Expr:
        pivot_row = ex.at(best, *i)
        pivot = ex.at(x, *i, pivot_row, 0)
        return ex.at(so_far, *i) * ex.where(pivot_row > 0, -pivot, pivot)

    def remainder(i: Indices) -> Expr:
        matrix, row, col = i[0], i[1] + 1, i[2] + 1
        pivot_row = ex.at(best, matrix)
        row = ex.where(ex.equal(row, pivot_row), 0, row)
        pivot = ex.at(x, matrix, pivot_row, 0)
        factor = ex.where(ex.equal(pivot, 0), 0, ex.at(x, matrix, row, 0) / pivot)
        return ex.at(x, matrix, row, col) - factor * ex.at(x, matrix, pivot_row, col)

    return g.generate((batch, size - 1, size - 1), remainder), g.generate([batch], product)


@operator("Det")
def determinant(g: Builder, x: Tensor) -> Tensor:
    require_kind(FLOATS, x)
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise ModelError(f"it needs square matrices, not shape {list(x.shape)}")
    size = x.shape[-1]
    if x.size == 0:
        return constant(1, x.dtype).expand(x.shape[:-2])
    rest = g.reshape(convert(g, x, ex.compute_type(x.dtype)), (x.size // size**2, size, size))
    result = constant(1, rest.dtype).expand(rest.shape[:1])
    for _ in range(size):
        rest, result = _eliminate(g, rest, result)
    return convert(g, result, x.dtype).viewed(x.shape[:-2])
