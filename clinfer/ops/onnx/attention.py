"""Softmax attention and rotary position embeddings."""

from collections.abc import Callable
from functools import reduce
from math import inf

from clinfer.ir import expr as ex
from clinfer.ir.attention import attend, can_attend
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.extent import least
from clinfer.ir.tensor import POSITIONS, DType, Tensor, constant
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.onnx.matmul import transposed
from clinfer.ops.onnx.movement import concat, join
from clinfer.ops.operands import (
    checked_index,
    float_type,
    require,
    require_choice,
    require_rank,
    require_shape,
    widened,
)
from clinfer.ops.registry import operator

_DOUBLE = 11


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """[batch, tokens, heads × size] as [batch, heads, tokens, size]."""
    require_rank(x, "each input", 3, 3)
    heads = heads or 0
    require(heads > 0 and x.shape[2] % heads == 0, f"shape {list(x.shape)} does not split into {heads} heads")
    return x.viewed((*x.shape[:2], heads, x.shape[2] // heads)).move_axis(2, 1)


def merge_heads(g: Builder, x: Tensor) -> Tensor:
    batch, heads, tokens, size = x.shape
    return g.reshape(x.move_axis(1, 2), (batch, tokens, heads * size))


def repeat_heads(g: Builder, x: Tensor, heads: int) -> Tensor:
    """Repeat each head in place until there are `heads`."""
    batch, own, *rest = x.shape
    require(own > 0 and heads % own == 0, f"{heads} heads cannot share {own}")
    repeated = x.viewed((batch, own, 1, *rest)).expand((batch, own, heads // own, *rest))
    return g.reshape(repeated, (batch, heads, *rest))


def _counter(count: int, trailing: int) -> Tensor:
    return Tensor(POSITIONS, (count, *[1] * trailing), (1, *[0] * trailing))


class _Bias:
    """What masks add to the scores: `element`, of one value from each of `inputs`."""

    def __init__(
        self,
        shape: tuple[int, ...],
        past: int,
        reach: tuple[int, int],
        mask: Tensor | None,
        filled: Tensor | None,
    ) -> None:
        self.queries, self.keys, self.past, self.filled = shape[2], shape[3], past, filled
        self.left, self.right = (least(side, sum(shape[2:])) for side in reach)
        self.has_mask, self.has_filled = mask is not None, filled is not None
        self.inputs = [_counter(shape[2], 1), _counter(shape[3], 0), *filter(None, (mask, filled))]

    @property
    def may_hide_a_row(self) -> bool:
        return self.has_mask or self.has_filled or self.left >= 0

    def span(self, batch: Expr, query: Expr) -> tuple[Expr, Expr]:
        end = (
            ex.argument(self.keys)
            if self.filled is None
            else ex.cast(ex.at(self.filled, batch, 0, 0, 0), ex.INT32)
        )
        query += ex.argument(self.past) if self.filled is None else end - ex.argument(self.queries)
        return (
            query - ex.argument(self.left) if self.left >= 0 else ex.literal(0, ex.INT32),
            ex.minimum(query + ex.argument(self.right + 1), end) if self.right >= 0 else end,
        )

    def element(self, dtype: DType, query: Expr, key: Expr, *given: Expr) -> Expr:
        added, allowed = ex.literal(0, dtype), []
        if self.has_mask and given[0].dtype == ex.BOOL:
            allowed.append(given[0])
        elif self.has_mask:
            added = ex.cast(given[0], dtype)
        if self.has_filled:
            allowed.append(key < ex.cast(given[-1], ex.INT32))
            query += ex.cast(given[-1], ex.INT32) - ex.argument(self.queries)
        else:
            query += ex.argument(self.past)
        if self.left >= 0:
            allowed.append(key >= query - ex.argument(self.left))
        if self.right >= 0:
            allowed.append(key <= query + ex.argument(self.right))
        return ex.where(reduce(Expr.__and__, allowed), added, -inf) if allowed else added


def _whole_mask(g: Builder, mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A mask that is short of keys hides the rest."""
    require_rank(mask, "attn_mask", 1, 4)
    if mask.dtype.kind in "iu":
        mask = convert(g, mask, ex.FLOAT32)
    if (missing := shape[3] - mask.shape[-1]) > 0:
        hidden = constant(False if mask.dtype == ex.BOOL else -inf, mask.dtype)
        mask = join(g, [mask, hidden.expand((*mask.shape[:-1], missing))], mask.rank - 1)
    mask.expand(shape)
    return mask


@operator("Attention", since=23)
def attention(
    g: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    filled: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> list[Tensor]:
    dtype, packed = float_type(q, k), q.rank == 3
    require_choice("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    require_choice("softmax_precision", softmax_precision, 1, 10, _DOUBLE, 16)
    require(min(left_window_size, right_window_size) >= -1, "a window's size must be -1 or more")
    require((past_key is None) == (past_value is None), "past_key and past_value come together")
    require(past_key is None or filled is None, "nonpad_kv_seqlen cannot be combined with past_key")
    if packed:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    for name, x, stated in (("Q", q, q_num_heads), ("K", k, kv_num_heads), ("V", v, kv_num_heads)):
        float_type(x)
        require_rank(x, name, 4, 4)
        require(stated in (None, x.shape[1]), f"{name} has {x.shape[1]} heads, not {stated}")
    new_keys = k.shape[2]
    if past_key is not None and past_value is not None:
        k, v = concat(g, past_key, k, axis=2), concat(g, past_value, v, axis=2)
    batch, heads, queries, size = q.shape
    require_shape(k, "K", (batch, *k.shape[1:3], size))
    require_shape(v, "V", (*k.shape[:3], v.shape[3]))
    shape = (batch, heads, queries, k.shape[2])
    if filled is not None:
        require_shape(filled, "nonpad_kv_seqlen", (batch,))
        filled = filled.viewed((batch, 1, 1, 1))
    reach = (left_window_size, 0 if is_causal else right_window_size)
    mask = mask and _whole_mask(g, mask, shape)
    bias = _Bias(shape, shape[3] - new_keys, reach, mask, filled)

    # The softmax is never less precise than float32.
    wide = ex.FLOAT64 if softmax_precision == _DOUBLE else ex.compute_type(dtype)
    factor = max(size, 1) ** -0.5 if scale is None else scale

    def score(product: Expr) -> Expr:
        scored = product * factor
        if softcap > 0:
            scored = ex.call("tanh", scored / softcap) * softcap
        if mask is None:
            return scored
        given = ex.load(mask.expand(shape))
        return ex.where(given, scored, -inf) if mask.dtype == ex.BOOL else scored + ex.cast(given, ex.FLOAT32)

    if (
        wide == ex.FLOAT32
        and v.dtype == dtype
        and not any(g.wanted[3:])
        and 0 not in (*shape, size)
        and can_attend(q, v)
    ):
        require(k.shape[1] > 0 and heads % k.shape[1] == 0, f"{heads} heads cannot share {k.shape[1]}")
        y = attend(g, q, k, v, score, bias.span)
        return [merge_heads(g, y) if packed else y, k, v]
    products = g.matmul(q, transposed(repeat_heads(g, k, heads)))
    stages = [g.map(lambda s: ex.cast(s, wide) * factor, products)]
    stages.append(
        g.map(lambda s: ex.call("tanh", s / softcap) * softcap, *stages) if softcap > 0 else stages[0]
    )
    masks = bias.may_hide_a_row or bias.right >= 0
    stages.append(
        g.map(lambda s, *m: s + bias.element(wide, *m), stages[1], *bias.inputs) if masks else stages[1]
    )
    stages.append(g.softmax(stages[2], [3]))
    weighed_in = ex.compute_type(dtype)
    y = g.matmul(convert(g, stages[3], weighed_in), repeat_heads(g, convert(g, v, weighed_in), heads))

    results = [y, stages[qk_matmul_output_mode]] if any(g.wanted[3:]) else [y]
    if bias.may_hide_a_row:
        added = g.map(lambda *m: bias.element(wide, *m), *bias.inputs)
        best = g.reduce("max", added, [added.rank - 1])
        for index, result in enumerate(results[: 2 if qk_matmul_output_mode == 3 else 1]):
            results[index] = g.map(lambda r, top: ex.where(ex.equal(top, -inf), 0, r), result, best)
    y, *exposed = (convert(g, result, dtype) for result in results)
    return [merge_heads(g, y) if packed else y, k, v, *exposed]


def rotated(
    g: Builder,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    row: Callable[[Expr, Expr], list[Expr]],
    interleaved: bool,
) -> Tensor:
    """Turns pairs at the start of each head of x [batch, heads, tokens, size].

    `row` of a batch and token index leads to their angles in the tables.
    """
    by_token, half = x.move_axis(1, 2), cos.shape[-1]

    def element(i: Indices) -> Expr:
        own, angles = widened(ex.at(by_token, *i)), row(i[0], i[1])

        def turned(partner: Expr, pair: Expr, sign: int) -> Expr:
            c, s = (widened(ex.at(table, *angles, pair)) for table in (cos, sin))
            across = widened(ex.at(by_token, *i[:3], partner)) * s
            return own * c + across if sign > 0 else own * c - across

        if interleaved:
            y = ex.where(
                ex.equal(i[3] & 1, 0), turned(i[3] + 1, i[3] >> 1, -1), turned(i[3] - 1, i[3] >> 1, 1)
            )
        else:  # each side reads in order, so it loads whole vectors
            y = ex.where(i[3] < half, turned(i[3] + half, i[3], -1), turned(i[3] - half, i[3] - half, 1))
        return ex.cast(y if 2 * half == x.shape[3] else ex.where(i[3] < 2 * half, y, own), x.dtype)

    return g.generate(by_token.shape, element).move_axis(2, 1)


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    g: Builder,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    float_type(x, cos, sin)
    require_rank(x, "the input", 3, 4)
    by_token = (x if x.rank == 4 else split_heads(x, num_heads)).move_axis(1, 2)
    batch, tokens, _, size = by_token.shape
    turned = rotary_embedding_dim or size
    require(0 <= turned <= size and turned % 2 == 0, f"{turned} of {size} elements cannot turn in pairs")
    half = turned // 2
    require_shape(sin, "sin_cache", cos.shape)
    require_shape(cos, "cos_cache", (*cos.shape[: 2 if positions is None else 1], half))
    if positions is None:
        cos, sin = (table.expand((batch, tokens, half)) for table in (cos, sin))
    else:
        positions = positions.expand((batch, tokens))

    def row(sequence: Expr, token: Expr) -> list[Expr]:
        if positions is None:
            return [sequence, token]
        return [checked_index(ex.at(positions, sequence, token), cos.shape[0])]

    y = rotated(g, by_token.move_axis(2, 1), cos, sin, row, bool(interleaved))
    return y if x.rank == 4 else merge_heads(g, y)
