"""Layers whose result depends on the order of elements, and their NumPy meaning.

None needs scratch memory. Long axes take several such layers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.expr import Expr
from clinfer.ir.layers import Layer
from clinfer.ir.reference import COMBINE, Memory, fetch, own_result
from clinfer.ir.tensor import Array, Tensor

PrefixOp = Literal["sum", "prod", "logsumexp"]
ScatterOp = Literal["sum", "prod", "max", "min"]


def _add_logs(a: Expr, b: Expr) -> Expr:
    gap = ex.where(ex.equal(a, b), 0, abs(a - b))  # equal infinities have no difference
    return ex.maximum(a, b) + ex.call("log1p", ex.call("exp", -gap))


COMBINERS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "sum": lambda a, b: a + b,
    "prod": lambda a, b: a * b,
    "max": ex.maximum,
    "min": ex.minimum,
    "logsumexp": _add_logs,
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Prefix(Layer):
    """Running totals along axis 1 of x [outer, length, inner], starting afresh every `block` elements."""

    op: PrefixOp
    x: Tensor
    block: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Sort(Layer):
    """One pass of a merge sort of indices into keys [rows, length]: lowest key first, then lowest index.

    `order` [rows, count] holds sorted runs of `run` indices. Each `span` of it is merged, and the first
    `keep` of every span are stored. A row's last run and last span may be short.
    """

    keys: Tensor
    order: Tensor
    run: int
    span: int
    keep: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Scatter(Layer):
    """x [slots, inner], with each row of updates [count, inner] combined into its slot, first to last.

    `order` [count] lists the updates sorted by slot, and `targets` [count] their slots in that order.
    """

    op: ScatterOp
    x: Tensor
    updates: Tensor
    order: Tensor
    targets: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class LastIndex(Layer):
    """For each element of the output, the last place in slots [count] that names it; or else -1."""

    slots: Tensor
    takes_epilogue: ClassVar[bool] = False


@own_result.register
def _last_index(layer: LastIndex, memory: Memory) -> Array:
    table, slots = np.full(layer.output.size, -1, np.int32), fetch(layer.slots, memory)
    np.maximum.at(table, slots, np.arange(slots.size, dtype=np.int32))
    return table


@own_result.register
def _prefix(layer: Prefix, memory: Memory) -> Array:
    x = fetch(layer.x, memory)
    combine = np.logaddexp if layer.op == "logsumexp" else COMBINE[layer.op]
    blocks = np.split(x, range(layer.block, x.shape[1], layer.block), axis=1)
    return np.concatenate([combine.accumulate(block, axis=1, dtype=x.dtype) for block in blocks], axis=1)


@own_result.register
def _sort(layer: Sort, memory: Memory) -> Array:
    order = fetch(layer.order, memory)
    span, place = np.divmod(np.arange(order.shape[1]), layer.span)
    keys = np.take_along_axis(fetch(layer.keys, memory), order, axis=1)
    merged = np.lexsort([order, keys, np.broadcast_to(span, order.shape)])
    return np.take_along_axis(order, merged[:, place < layer.keep], axis=1)


@own_result.register
def _scatter(layer: Scatter, memory: Memory) -> Array:
    result, targets = fetch(layer.x, memory).copy(), fetch(layer.targets, memory)
    updates = fetch(layer.updates, memory)[fetch(layer.order, memory)]
    COMBINE[layer.op].at(result, targets, updates)
    return result
