"""Attention as two products around a softmax, for a slice of the queries at a time.

A slice's scores are bounded, or else linear in the keys, so memory is linear in the length.
"""

from collections.abc import Iterator
from math import inf

from clinfer.ir import expr as ex
from clinfer.ir.expr import FLOAT32, Expr
from clinfer.ir.extent import greatest
from clinfer.ir.layers import Attention
from clinfer.ir.tensor import Tensor, ceil_div, split_dims
from clinfer.plan.device_info import DeviceInfo

MOST_SCORES = 1 << 24  # which fill the largest GPU
FEWEST_QUERIES = 64  # that are worth reading all the keys for


def query_slices(layer: Attention, device: DeviceInfo) -> Iterator[tuple[int, int, Expr]]:
    """Each one's first query, how many it has, and its `score`."""
    (batch, heads, queries, _), keys = layer.q.shape, layer.k.shape[2]
    most = greatest(min(MOST_SCORES, device.max_allocation // 8) // (batch * heads * keys), FEWEST_QUERIES)
    count = 1 << (ceil_div(queries, most) - 1).bit_length()  # so that a plan serves a range of lengths
    loads = (node for node in ex.walk([layer.score]) if node.op == "load")
    axes = {node: split_dims(node.payload.dims, [batch * heads, queries, keys]) or [] for node in loads}
    # No stride leads from query to query of such a table, which is as large as the scores anyway.
    if count == 1 or not all(groups and len(groups[1]) < 2 for groups in axes.values()):
        yield 0, queries, layer.score
        return
    for index in range(count):
        start, end = (queries * at // count for at in (index, index + 1))
        sliced = {}
        for node, (outer, own, inner) in axes.items():
            stride = own[0][1] if own else 0
            shape, strides = zip(*outer, (end - start, stride), *inner)
            view = Tensor(node.payload.value, shape, strides, node.payload.offset + start * stride)
            sliced[node] = Expr("load", node.dtype, payload=view)
        yield start, end - start, ex.rewrite(layer.score, sliced.get)


def softmax_of(layer: Attention, score: Expr) -> tuple[tuple[Expr, Expr], Expr]:
    """The terms of its maximum and its sum, and each key's share."""
    top, total = ex.statistic(0, FLOAT32), ex.statistic(1, FLOAT32)
    weight = ex.call("exp", score - top)
    share = weight * (1 / total)
    share = ex.where(ex.equal(top, -inf), 0, share) if layer.span else share
    return (score, weight), ex.where(ex.is_nan(share), 0, share) if layer.zero_undefined else share


def seen_values(layer: Attention, ends: Tensor) -> Expr:
    """With zeros past the last query's span, where a cache may hold anything. `ends` holds every span's."""
    (_, heads, queries, _), v = layer.q.shape, layer.v
    last = Tensor(ends.value, v.shape, (heads * queries, heads // v.shape[1] * queries, 0, 0), queries - 1)
    element = ex.cast(ex.load(v), FLOAT32)  # a cache may hold bytes
    return ex.where(ex.position(v.shape, 2) < ex.load(last), element, 0)
