"""The nodes that the engine adds to score several texts at once.

`texts` has a row for each, of which the first `length` tokens count.
"""

from collections.abc import Sequence
from functools import partial
from math import inf

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.graph import ENGINE_DOMAIN
from clinfer.ir.layers import Map
from clinfer.ir.state import open_state
from clinfer.ir.tensor import Tensor
from clinfer.ops.generation import filtered_bits, last_tokens, own_lengths
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.onnx.ordering import top_k_1
from clinfer.ops.operands import integer, require, resized
from clinfer.ops.registry import operator

_added = partial(operator, domain=ENGINE_DOMAIN)


def _exp(x: Expr) -> Expr:
    """Subnormal results count for nothing in a sum, and are slow on some processors."""
    is_negligible = x < -80
    return ex.where(is_negligible, 0, ex.call("exp", ex.where(is_negligible, 0, x)))


@_added("Rows")
def rows(g: Builder, x: Tensor, *, count: int) -> Tensor:
    """The same for each text, without a copy."""
    return x.expand((count, *x.shape[1:]))


@_added("Inherit")
def inherit(
    g: Builder, parents: Tensor, length: Tensor, *, slot: str, shape: Sequence[int], axis: int, dtype: str
) -> Tensor:
    """Gives each row of a cache the past of its parent, in place. A parent must be its own parent."""
    sizes = resized(tuple(shape), axis, integer(g, length))
    past = open_state(g, slot, sizes, axis, ex.FLOAT32 if dtype == "bfloat16" else np.dtype(dtype))
    stored = past.move_axis(axis, 0)
    token, row, *rest = (ex.position(stored.shape, at) for at in range(stored.rank))
    element = ex.at(stored, token, ex.at(parents, row), *rest)
    renewed = open_state(g, slot, sizes, axis, past.dtype)
    g.layers.append(Map(output=renewed.value, expr=element, origins=g.origins))
    return parents


@_added("LastLogits")
def last_logits(g: Builder, logits: Tensor) -> Tensor:
    """[texts, vocabulary], in float32."""
    return convert(g, last_tokens(g, logits), ex.FLOAT32)


@_added("LogChances")
def log_chances(g: Builder, scores: Tensor) -> Tensor:
    return g.normalize(
        scores,
        [1],
        [("max", lambda v: v), ("sum", lambda v, top: _exp(v - top))],
        lambda v, top, total: v - top - ex.call("log", total),
    )


@_added("Filter")
def filter_rows(g: Builder, scores: Tensor, texts: Tensor, length: Tensor, rules: Tensor) -> Tensor:
    bits = filtered_bits(g, scores, texts, ex.argument(integer(g, length)), rules)
    return g.map(lambda word: ex.bitcast(word, ex.FLOAT32), bits)


@_added("Timestamps")
def timestamps(
    g: Builder,
    scores: Tensor,
    texts: Tensor,
    length: Tensor,
    *,
    prompt: int,
    end: int,
    first: int,
    slack: int,
) -> Tensor:
    """Whisper's grammar: each segment lies between two timestamps, and time does not run backwards.

    The ids from `first` on are timestamps, and those below `end` are text. The first segment starts within
    `slack` steps. Where the timestamps together are likelier than any other token, one of them follows.
    """
    count, tokens = scores.shape[1], integer(g, length)
    require(first < count, "the model has no tokens for timestamps")
    latest = g.reduce("max", texts.slice(1, 0, tokens), [1])
    last, made = ex.argument(tokens - 1), ex.argument(tokens - prompt)

    def bound(i: Indices) -> Expr:
        """Of the ids that may follow: the least text, and the least and the greatest timestamp."""
        is_stamp = ex.at(texts, i[0], last) >= first
        follows_stamp = (made < 2) | (ex.at(texts, i[0], ex.maximum(last - 1, 0)) >= first)
        has_closed, has_opened = is_stamp & ~follows_stamp, is_stamp & follows_stamp
        least_text = ex.where(made < 1, first, ex.where(has_closed, end, made * 0))
        least_stamp = ex.where(has_opened, count, ex.at(latest, i[0], 0) + ex.cast(~has_closed, ex.INT32))
        greatest = ex.where(made < 1, first + slack, made * 0 + count)
        return ex.where(i[1] < 1, least_text, ex.where(i[1] < 2, ex.maximum(least_stamp, first), greatest))

    bounds = g.generate((scores.shape[0], 3), bound)
    least_text, least_stamp, greatest = (
        ex.load(bounds.slice(1, k, 1).expand(scores.shape)) for k in range(3)
    )

    def allowed(i: Indices) -> Expr:
        is_text = (i[1] >= least_text) & (i[1] < first - 1)  # that one asks for no timestamps
        return ex.where(is_text | ((i[1] >= least_stamp) & (i[1] <= greatest)), ex.load(scores), -inf)

    masked = g.generate(scores.shape, allowed)
    best_text = g.reduce("max", masked.slice(1, 0, first), [1])
    gaps = g.map(lambda v, best: _exp(v - best), masked.slice(1, first, count - first), best_text)
    odds = ex.load(g.reduce("sum", gaps, [1]).expand(scores.shape))
    return g.generate(scores.shape, lambda i: ex.where((odds > 1) & (i[1] < first), -inf, ex.load(masked)))


@_added("Extend")
def extend(
    g: Builder, texts: Tensor, length: Tensor, tokens: Tensor, padding: Tensor | None = None
) -> Tensor:
    new = ex.cast(ex.load(tokens.expand(texts.shape)), texts.dtype)
    place = own_lengths(integer(g, length), padding, texts.shape)
    return g.generate(texts.shape, lambda i: ex.where(ex.equal(i[1], place), new, ex.load(texts)))


@_added("ScoreOf")
def score_of(g: Builder, scores: Tensor, tokens: Tensor) -> Tensor:
    return g.generate(scores.shape[:1], lambda i: ex.at(scores, i[0], ex.at(tokens, i[0], 0)))


@_added("Best")
def best(g: Builder, scores: Tensor, *, count: int) -> tuple[Tensor, Tensor]:
    """Each text's best scores and their tokens. A NaN comes first."""
    return top_k_1(g, scores, k=min(count, int(scores.shape[1])))
