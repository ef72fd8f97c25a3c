"""The masks of ONNX Runtime's attention operators, which hide a key by adding a large negative number."""

from collections.abc import Callable

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import POSITIONS, Shape, Tensor
from clinfer.ops.operands import INTEGERS, require, require_kind, require_rank, require_shape, widened

_LOWEST = float(np.finfo(np.float32).min)


def _positions(shape: Shape, axis: int) -> Tensor:
    return Tensor(POSITIONS, shape, tuple(int(a == axis) for a in range(len(shape))))


def _visible(mask: Tensor, shape: Shape, past: int) -> tuple[Callable[..., Expr], list[Tensor]]:
    """Whether a key may be seen, as a function of one element from each of some tensors."""
    batch, _, queries, keys = shape
    require_kind(INTEGERS, mask)
    require_rank(mask, "the mask", 1, 4)
    if mask.rank == 1:
        # The longest form goes on with offsets, which only say where the padded sequences start.
        require_shape(mask, "a mask of lengths", [batch], [2 * batch], [3 * batch + 2])
        key, ends = _positions(shape, 3), mask.slice(0, 0, batch).viewed((batch, 1, 1, 1))
        if mask.size != 2 * batch:
            return lambda k, end: ex.cast(k, end.dtype) < end, [key, ends]
        starts = mask.slice(0, batch, batch).viewed(ends.shape)
        return lambda k, a, b: (ex.cast(k, a.dtype) >= a) & (ex.cast(k, b.dtype) < b), [key, starts, ends]
    if mask.rank == 2:
        require_shape(mask, "the mask", (batch, keys), (batch, 1), (1, 1))
        mask = mask.viewed((mask.shape[0], 1, 1, mask.shape[1]))
    elif mask.rank == 3:
        require_shape(mask, "the mask", (batch, queries, keys))
        mask = mask.viewed((batch, 1, queries, keys))
    else:
        longest = mask.shape[3]
        require_shape(mask, "the mask", (batch, 1, longest, longest))
        require(longest >= keys, f"the mask is for {longest} tokens, and there are {keys}")
        mask = mask.slice(2, past, queries).slice(3, 0, keys)
    return lambda v: v > 0, [mask]


def masked(
    g: Builder,
    scores: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    past: int,
    causal: bool,
    hidden: float,
) -> Tensor:
    """Scores [batch, heads, queries, keys], of which the first `past` keys precede every query."""
    shape = scores.shape
    if mask is not None:
        visible, inputs = _visible(mask, shape, past)
        scores = g.map(
            lambda s, *m: s + ex.where(visible(*m), ex.literal(0, s.dtype), hidden), scores, *inputs
        )
    if bias is not None:
        require_rank(bias, "attention_bias", 4, 4)
        scores = g.map(lambda s, b: s + widened(b), scores, bias.expand(shape))
    if causal and shape[2] > 1:
        scores = g.map(
            lambda s, query, key: ex.where(key <= query + ex.argument(past), s, _LOWEST),
            scores,
            _positions(shape, 2),
            _positions(shape, 3),
        )
    return scores
