"""Builds Attention layers for operators that know which keys each query sees."""

from collections.abc import Callable
from dataclasses import replace
from math import inf

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.extent import is_free, same
from clinfer.ir.layers import Attention
from clinfer.ir.tensor import TEXEL, Tensor, allocate, round_up

Score = Callable[[Expr], Expr]  # of q · k; what it loads ranges over (batch, head, query, key)
Span = Callable[
    [Expr, Expr], tuple[Expr, Expr]
]  # of the batch and query: the first key, and one past the last


def can_attend(q: Tensor, v: Tensor) -> bool:
    return ex.compute_type(q.dtype) == ex.FLOAT32 and not is_free(q.shape[3], v.shape[3])


def fits_kernels(q: Tensor, v: Tensor) -> bool:
    """Whether every attention kernel can read such heads as they are, and keep them in registers."""
    largest = 256 if same(q.shape[2], 1) else 128
    return can_attend(q, v) and not any(size % TEXEL or size > largest for size in (q.shape[3], v.shape[3]))


def in_whole_texels(g: Builder, x: Tensor) -> Tensor:
    """With zeros after each head's last element, as many as fill its texel."""
    x = g.texels(x)
    return replace(x, shape=(*x.shape[:3], round_up(x.shape[3], TEXEL)), strides=(*x.strides[:3], 1))


def within(span: Span, scored: Expr, i: Indices, otherwise: float = -inf) -> Expr:
    first, end = span(i[0], i[2])
    return ex.where((i[3] < end) if first.number == 0 else (i[3] >= first) & (i[3] < end), scored, otherwise)


def attend(g: Builder, q: Tensor, k: Tensor, v: Tensor, score: Score, span: Span) -> Tensor:
    """[batch, heads, queries, size]. Neither end of a span may fall from one query to the next."""
    shape = (*q.shape[:3], k.shape[2])
    indices = [ex.position(shape, axis) for axis in range(4)]
    size, (q, k, v) = v.shape[3], (in_whole_texels(g, x) for x in (q, k, v))
    result = allocate((*shape[:3], v.shape[3]), q.dtype, (0, 2, 1, 3))
    layer = Attention(
        output=result.value,
        expr=ex.accumulator(q.dtype),
        q=q,
        k=k,
        v=v,
        score=within(span, score(ex.accumulator(ex.FLOAT32)), indices),
        span=span(ex.position(shape[:3], 0), ex.position(shape[:3], 2)),
    )
    return g.emit(layer, result).slice(3, 0, size)
