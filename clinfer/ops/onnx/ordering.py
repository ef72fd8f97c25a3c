"""Running totals and TopK."""

from math import prod

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.extent import is_free
from clinfer.ir.ordered import COMBINERS, Prefix, PrefixOp, Sort
from clinfer.ir.tensor import Tensor, allocate, constant
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.onnx.movement import padded
from clinfer.ops.operands import FLOATS, NUMBERS, integer, require_kind
from clinfer.ops.registry import normal_axis, operator

PREFIX_BLOCK = 256  # elements that one work-item totals in turn
_LONGEST_FREE_BLOCK = 2048  # so that one plan serves the lengths of most texts


def _running(g: Builder, op: PrefixOp, x: Tensor) -> Tensor:
    """Along axis 1 of three: totals within blocks, joined to the running total of the blocks before."""
    result = allocate(x.shape, x.dtype)
    own = ex.accumulator(x.dtype)
    block = x.shape[1] if is_free(x.shape[1]) and x.shape[1] <= _LONGEST_FREE_BLOCK else PREFIX_BLOCK
    local = g.emit(Prefix(output=result.value, expr=own, op=op, x=x, block=block), result)
    if x.shape[1] <= block:
        return local
    ends = local.slice(1, PREFIX_BLOCK - 1, (x.shape[1] - 1) // PREFIX_BLOCK, PREFIX_BLOCK)
    carried = _running(g, op, ends)

    def element(i: Indices) -> Expr:
        earlier, within = i[1] / PREFIX_BLOCK - 1, ex.load(local)
        return ex.where(earlier < 0, within, COMBINERS[op](ex.at(carried, i[0], earlier, i[2]), within))

    return g.generate(x.shape, element)


def cumulative(
    g: Builder, op: PrefixOp, x: Tensor, axis: int, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    axis = normal_axis(axis, x.rank)
    if x.size == 0:
        return x
    length = x.shape[axis]
    start, step = (length - 1, -1) if reverse else (0, 1)
    rows = g.reshape(x, (prod(x.shape[:axis]), length, prod(x.shape[axis + 1 :]))).slice(
        1, start, length, step
    )
    totals = _running(g, op, convert(g, rows, ex.compute_type(x.dtype)))
    if exclusive:
        totals = padded(g, totals, {1: (1, -1)}, fill=constant(int(op == "prod"), totals.dtype))
    return convert(g, totals, x.dtype).slice(1, start, length, step).viewed(x.shape)


@operator("CumSum")
def cumulative_sum(g: Builder, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    require_kind(NUMBERS, x)
    return cumulative(g, "sum", x, integer(g, axis), exclusive, reverse)


@operator("CumProd")
def cumulative_product(
    g: Builder, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    require_kind(NUMBERS, x)
    return cumulative(g, "prod", x, integer(g, axis), exclusive, reverse)


@operator("LogCumSumExp")
def cumulative_log_sum_exp(g: Builder, x: Tensor, *, axis: int = 0) -> Tensor:
    require_kind(FLOATS, x)
    return cumulative(g, "logsumexp", x, axis)


def _top(g: Builder, x: Tensor, count: int, axis: int, largest: int) -> tuple[Tensor, Tensor]:
    require_kind(NUMBERS, x)
    axis, last = normal_axis(axis, x.rank), x.rank - 1
    rows = x.move_axis(axis, last)
    *outer, length = rows.shape
    if not 0 <= count <= length:
        raise ModelError(f"cannot take {count} of {length} elements")
    chosen, own = allocate((*outer, count), ex.INT32), ex.accumulator(ex.INT32)
    chosen = g.emit(
        Sort(output=chosen.value, expr=own, x=rows, count=count, descending=bool(largest)), chosen
    )
    values = g.generate(chosen.shape, lambda i: ex.at(rows, *i[:-1], ex.load(chosen)))
    return values.move_axis(last, axis), convert(g, chosen, ex.INT64).move_axis(last, axis)


@operator("TopK")
def top_k_1(g: Builder, x: Tensor, *, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    return _top(g, x, k, axis, largest=1)


@operator("TopK", 10)
def top_k(
    g: Builder, x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """The result is always sorted: `sorted=0` allows any order."""
    return _top(g, x, integer(g, k), axis, largest)
