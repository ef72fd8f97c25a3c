"""Operators that write at computed indices.

Updates take effect first to last, so repeated indices give the same result on every run and device.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.ordered import LastIndex, Scatter, ScatterOp
from clinfer.ir.tensor import Tensor, allocate, constant, dense_strides
from clinfer.ops.onnx.elementwise import convert, floored_remainder
from clinfer.ops.onnx.gathers import require_within
from clinfer.ops.operands import (
    FLOATS,
    INTEGERS,
    NUMBERS,
    checked_index,
    integers,
    require_choice,
    require_kind,
    require_same_type,
    valid_shape,
)
from clinfer.ops.registry import normal_axis, operator

_OPS: dict[str, ScatterOp] = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _replaced_rows(g: Builder, x: Tensor, slots: Tensor, updates: Tensor) -> Tensor:
    """A table says which update each row takes."""
    table = allocate(x.shape[:1], ex.INT32)
    g.emit(LastIndex(output=table.value, expr=ex.accumulator(ex.INT32), slots=slots), table)

    def element(i: Indices) -> Expr:
        source = ex.at(table, i[0])
        return ex.where(source < 0, ex.load(x), ex.at(updates, source, i[1]))

    return g.generate(x.shape, element)


def _combined_rows(g: Builder, x: Tensor, slots: Tensor, updates: Tensor, reduction: str) -> Tensor:
    def collect(op: ScatterOp, base: Tensor, rows: Tensor) -> Tensor:
        if base.dtype == ex.BOOL and op in ("sum", "prod"):
            op = "max" if op == "sum" else "min"
        result, own = allocate(base.shape, base.dtype), ex.accumulator(base.dtype)
        layer = Scatter(output=result.value, expr=own, op=op, x=base, updates=rows, slots=slots)
        return g.emit(layer, result)

    if reduction != "mean":
        return collect(_OPS[reduction], x, updates)
    require_kind(NUMBERS, x)
    one = constant(1, np.int32)
    counts = collect("sum", one.expand((x.shape[0], 1)), one.expand((slots.size, 1)))
    if x.dtype.kind == "f":
        real = ex.compute_type(x.dtype)
        total = collect("sum", convert(g, x, real), convert(g, updates, real))
        return g.map(lambda v, n: ex.cast(v / ex.cast(n, real), x.dtype), total, counts)
    # Summing the halves of each integer apart cannot overflow; long division then joins them.
    wide = np.dtype(f"{x.dtype.kind}8")
    highs = collect("sum", *(g.map(lambda v: ex.cast(v, wide) >> 32, part) for part in (x, updates)))
    lows = collect(
        "sum", *(g.map(lambda v: ex.cast(v, np.uint64) & 2**32 - 1, part) for part in (x, updates))
    )

    def mean(high: Expr, low: Expr, count: Expr) -> Expr:
        rest = floored_remainder(high, ex.cast(count, wide))
        upper = ex.cast((high - rest) / ex.cast(count, wide), np.uint64) << 32
        return ex.cast(upper + ((ex.cast(rest, np.uint64) << 32) + low) / ex.cast(count, np.uint64), x.dtype)

    return g.map(mean, highs, lows, counts)


def _scatter(g: Builder, x: Tensor, indexed: int, slots: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """`slots` numbers the positions on the first `indexed` axes of `x` in row-major order."""
    require_same_type(x, updates)
    require_choice("reduction", reduction, "none", *_OPS, "mean")
    if updates.size == 0:
        return x
    if x.size == 0:
        raise ModelError(f"every index is out of range for shape {list(x.shape)}")
    inner = prod(x.shape[indexed:])
    rows, updates = g.reshape(x, (x.size // inner, inner)), g.reshape(updates, (slots.size, inner))
    slots = g.reshape(slots, [slots.size])
    if reduction == "none":
        return _replaced_rows(g, rows, slots, updates).viewed(x.shape)
    return _combined_rows(g, rows, slots, updates, reduction).viewed(x.shape)


def _row_major(indices: Indices, shape: Sequence[int]) -> Expr:
    terms = (index * ex.argument(stride) for index, stride in zip(indices, dense_strides(shape)))
    return sum(terms, ex.literal(0, ex.INT32))


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    g: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    require_kind(INTEGERS, indices)
    axis = normal_axis(axis, x.rank)
    require_within(x, indices, axis)
    if updates.shape != indices.shape:
        raise ModelError(f"updates have shape {list(updates.shape)}, and indices {list(indices.shape)}")
    # An index that is broadcast over whole rows, as graph networks' are, is read once for each row.
    depth = x.rank
    while (
        depth > axis + 1
        and not indices.strides[depth - 1]
        and indices.shape[depth - 1] == x.shape[depth - 1] > 0
    ):
        depth -= 1
        indices = indices.slice(depth, 0, 1)
    index, sizes = checked_index(ex.load(indices), x.shape[axis]), x.shape[:depth]
    slots = g.generate(indices.shape, lambda i: _row_major([*i[:axis], index, *i[axis + 1 : depth]], sizes))
    return _scatter(g, x, depth, slots, updates, reduction)


@operator("ScatterND")
def scatter_nd(g: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    require_kind(INTEGERS, indices)
    depth = indices.shape[-1] if indices.rank else x.rank + 1
    if depth > x.rank or updates.shape != indices.shape[:-1] + x.shape[depth:]:
        raise ModelError(
            f"indices of shape {list(indices.shape)} and updates of shape {list(updates.shape)} "
            f"do not fit data of shape {list(x.shape)}"
        )
    sizes = x.shape[:depth]

    def slot(i: Indices) -> Expr:
        return _row_major([checked_index(ex.at(indices, *i, a), size) for a, size in enumerate(sizes)], sizes)

    return _scatter(g, x, depth, g.generate(indices.shape[:-1], slot), updates, reduction)


@operator("MaxUnpool")
def max_unpool(
    g: Builder,
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    require_kind(FLOATS, x)
    require_kind(INTEGERS, indices)
    spatial = len(kernel_shape)
    pads, strides = pads or [0] * 2 * spatial, strides or [1] * spatial
    if (x.rank - 2, len(strides), len(pads), indices.shape) != (spatial, spatial, 2 * spatial, x.shape):
        raise ModelError(f"its window or indices do not fit an input of shape {list(x.shape)}")
    if output_shape is None:
        axes = zip(x.shape[2:], strides, kernel_shape, pads, pads[spatial:])
        sizes = [
            *x.shape[:2],
            *((n - 1) * step + size - before - after for n, step, size, before, after in axes),
        ]
    elif len(sizes := integers(g, output_shape)) != x.rank:
        raise ModelError(f"output shape {sizes} does not have rank {x.rank}")
    zeros = constant(0, x.dtype).expand(valid_shape(sizes))
    index = checked_index(ex.load(indices), zeros.size)
    return _scatter(g, zeros, x.rank, g.generate(x.shape, lambda _: index), x, "none")
