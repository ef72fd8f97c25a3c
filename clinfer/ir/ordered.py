"""Layers whose result depends on the order of elements, and their NumPy meaning."""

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


def order_key(v: Expr) -> Expr:
    """A signed integer of at least 32 bits that sorts as `v` does. The zeros tie, and NaN is greatest."""
    signed = ex.INT64 if v.dtype.itemsize == 8 else ex.INT32
    limits = np.iinfo(signed)
    if v.dtype.kind == "f":
        bits = ex.bitcast(ex.cast(v, ex.compute_type(v.dtype)), signed)
        return ex.where(ex.is_nan(v), limits.max, ex.where(bits < 0, -(bits & limits.max), bits))
    if v.dtype.kind == "u" and v.dtype.itemsize >= 4:
        return ex.bitcast(v, signed) ^ limits.min
    return ex.cast(v, signed)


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
    """The indices of the first `count` elements along the last axis of x, once sorted by `order_key`.

    Equal elements stay in the order of their indices.
    """

    x: Tensor
    count: int
    descending: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Scatter(Layer):
    """x [slots, inner], with each row of updates [count, inner] combined into its slot, first to last."""

    op: ScatterOp
    x: Tensor
    updates: Tensor
    slots: Tensor  # [count]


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
    x = fetch(layer.x, memory)
    if not layer.descending:
        return np.argsort(x, kind="stable")[..., : layer.count].astype(np.int32)
    # Negating would leave NaN last. Reversing before and after keeps ties in order.
    backwards = np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
    return np.asarray(x.shape[-1] - 1 - backwards[..., : layer.count], np.int32)


@own_result.register
def _scatter(layer: Scatter, memory: Memory) -> Array:
    result = fetch(layer.x, memory).copy()
    COMBINE[layer.op].at(result, fetch(layer.slots, memory), fetch(layer.updates, memory))
    return result
