"""The attention of language models from ONNX Runtime's builder."""

from dataclasses import dataclass

from clinfer.errors import UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.attention import Score, Span, attend, fits_kernels, within
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.extent import greatest
from clinfer.ir.state import append, is_state
from clinfer.ir.tensor import Tensor
from clinfer.ops.onnx.attention import merge_heads, repeat_heads, rotated, split_heads
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.onnx.matmul import transposed
from clinfer.ops.onnx.normalization import rms_normalization
from clinfer.ops.onnx.quantize import MICROSOFT
from clinfer.ops.operands import (
    INTEGERS,
    float_type,
    integer,
    require,
    require_choice,
    require_kind,
    require_rank,
    require_shape,
    scalar,
    widened,
)
from clinfer.ops.registry import operator

_BEFORE_SOFTMAX, _AFTER_SOFTMAX = 1, 2


@dataclass(frozen=True)
class _Lengths:
    """Where each sequence of the batch stands. The device reads them, so they do not steer the plan."""

    last: Tensor  # [batch]: the position of its last token
    valid: Tensor | None  # [batch]: how many of the new tokens are no padding
    longest: int

    @staticmethod
    def _of(tensor: Tensor, batch: Expr) -> Expr:
        return ex.cast(scalar(tensor) if tensor.size == 1 else ex.at(tensor, batch), ex.INT32)

    def total(self, batch: Expr) -> Expr:
        return self._of(self.last, batch) + 1

    def start(self, batch: Expr, tokens: int) -> Expr:
        """The position of the first of the new tokens."""
        total = self.total(batch)
        return total - (self._of(self.valid, batch) if self.valid else ex.minimum(total, ex.argument(tokens)))

    def checked_start(self, batch: Expr, tokens: int, held: int) -> Expr:
        total, start = self.total(batch), self.start(batch, tokens)
        is_within = (total > 0) & (total <= ex.argument(self.longest))
        checks = {"seqlens_k is negative, or beyond total_sequence_length": is_within}
        if self.valid:
            earliest = ex.maximum(total - ex.argument(tokens), 0)
            checks["query_seqlens is out of range"] = ~is_within | ((start >= earliest) & (start <= total))
        checks["seqlens_k counts tokens that the past lacks"] = ~is_within | (start <= ex.argument(held))
        for message, holds in checks.items():
            start = ex.checked(start, holds, message)
        return start


def _split(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, kv_heads: int
) -> list[Tensor]:
    require((key is None) == (value is None), "key and value come together")
    require(kv_heads > 0 and heads > 0 and heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads}")
    if key is None or value is None:
        packed = split_heads(query, heads + 2 * kv_heads)
        return [packed.slice(1, 0, heads), *(packed.slice(1, heads + n * kv_heads, kv_heads) for n in (0, 1))]
    q, k = split_heads(query, heads), split_heads(key, kv_heads)
    require_shape(key, "key", (q.shape[0], k.shape[2], kv_heads * q.shape[3]))
    require_shape(value, "value", key.shape)
    return [q, k, split_heads(value, kv_heads)]


def _present(g: Builder, past: Tensor | None, new: Tensor, lengths: _Lengths) -> Tensor:
    """As long as `past` if that has room, as a shared buffer has. What is not filled holds zeros."""
    batch, heads, tokens, size = new.shape
    if past is not None:
        require_rank(past, "the past", 4, 4)
        require_shape(past, "the past", (batch, heads, past.shape[2], size))
        # A text of one token has a fixed length.
        last = lengths.last.array().ravel().tolist() if lengths.last.is_constant else g.formulas(lengths.last)
        if is_state(g, past, 2) and last is not None:
            total = past.shape[2] + tokens
            if lengths.valid is None and lengths.longest == total and all(end == total - 1 for end in last):
                return append(g, past, new, 2)
    held = 0 if past is None else past.shape[2]

    def element(i: Indices) -> Expr:
        token = i[2] - lengths.checked_start(i[0], tokens, held)
        fresh = ex.where(token < ex.argument(tokens), ex.at(new, i[0], i[1], token, i[3]), 0)
        return ex.where(token < 0, ex.literal(0, new.dtype) if past is None else ex.at(past, *i), fresh)

    return g.generate((batch, heads, greatest(held, lengths.longest), size), element)


def _spelled_out(
    g: Builder, q: Tensor, k: Tensor, v: Tensor, score: Score, span: Span, sink: Tensor | float | None
) -> list[Tensor]:
    """The result, the scores and their softmax. A sink is one more score, whose value is zero."""
    heads, dtype, wide = q.shape[1], q.dtype, ex.compute_type(q.dtype)
    q, k, v = (repeat_heads(g, convert(g, x, wide), heads) for x in (q, k, v))
    products = g.matmul(q, transposed(k))
    scores = g.generate(products.shape, lambda i: score(ex.at(products, *i)))
    masked = g.generate(products.shape, lambda i: within(span, ex.at(scores, *i), i))
    if sink is None:
        shares = g.softmax(masked, [3])
    else:

        def sunk(i: Indices) -> Expr:
            return ex.cast(ex.at(sink, i[1]), wide) if isinstance(sink, Tensor) else ex.literal(sink, wide)

        sinks = g.generate((1, heads, 1, 1), sunk)
        top = g.map(ex.maximum, g.reduce("max", masked, [3]), sinks)
        weights = g.map(lambda s, most: ex.call("exp", s - most), masked, top)
        total = g.map(
            lambda w, s, most: w + ex.call("exp", s - most), g.reduce("sum", weights, [3]), sinks, top
        )
        shares = g.map(Expr.__truediv__, weights, total)
    shown = g.generate(products.shape, lambda i: within(span, ex.at(scores, *i), i, 0))
    return [convert(g, x, dtype) for x in (g.matmul(shares, v), shown, shares)]


def _refuse_other_caches(**settings: object) -> None:
    for name, is_used in settings.items():
        if is_used:
            raise UnsupportedError(f"{name} is not supported: the cache must hold every token, as floats")


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    g: Builder,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Tensor]:
    _refuse_other_caches(
        sliding_window_cache=sliding_window_cache,
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        kv_cache_bit_width=kv_cache_bit_width,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    given = (key, value, past_key, past_value, cos_cache, sin_cache, attention_bias, head_sink)
    float_type(query, *given, q_norm_weight, k_norm_weight)
    require_choice("causal", causal, 0, 1)
    require_choice("qk_output", qk_output, 0, _BEFORE_SOFTMAX, _AFTER_SOFTMAX)
    require((past_key is None) == (past_value is None), "past_key and past_value come together")
    require(
        (q_norm_weight is None) == (k_norm_weight is None), "q_norm_weight and k_norm_weight come together"
    )
    require(
        local_window_size == -1 or (causal == 1 and local_window_size > 0),
        "its window is empty, or not causal",
    )
    q, k, v = _split(query, key, value, num_heads, kv_num_heads)
    batch, _, tokens, size = q.shape
    require(k.shape[2] in (tokens, 0), "query and key must have the same number of tokens")
    counts = [seqlens_k, *filter(None, [query_seqlens])]
    require_kind(INTEGERS, *counts)
    require(
        all(x.size == batch for x in counts), "seqlens_k and query_seqlens need one entry for each sequence"
    )
    last, *valid = (g.reshape(x, (batch,)) for x in counts)
    lengths = _Lengths(last, next(iter(valid), None), integer(g, total_sequence_length))
    require(lengths.longest >= tokens, "total_sequence_length is less than the number of new tokens")

    if q_norm_weight is not None and k_norm_weight is not None:
        q = rms_normalization(g, q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = rms_normalization(g, k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        require(cos_cache is not None and sin_cache is not None, "do_rotary needs cos_cache and sin_cache")
        assert cos_cache is not None and sin_cache is not None
        require_rank(cos_cache, "cos_cache", 2, 2)
        require_shape(sin_cache, "sin_cache", cos_cache.shape)
        require(2 * cos_cache.shape[1] <= size, f"cos_cache is too wide for heads of {size}")
        if position_ids is not None:
            require_rank(position_ids, "position_ids", 2, 2)
            require_shape(position_ids, "position_ids", (batch, greatest(position_ids.shape[1], tokens)))

        def row(sequence: Expr, token: Expr) -> list[Expr]:
            if position_ids is None:
                position = lengths.start(sequence, tokens) + token
            elif tokens > 1 and tokens == lengths.longest:  # a first prompt counts on from one element
                position = ex.cast(ex.at(position_ids, 0, 0), ex.INT32) + token
            else:
                position = ex.cast(ex.at(position_ids, sequence, token), ex.INT32)
            fits = (position >= 0) & (position < ex.argument(cos_cache.shape[0]))
            return [ex.checked(position, fits, "a position lies beyond cos_cache, which ends the context")]

        q, k = (rotated(g, x, cos_cache, sin_cache, row, bool(rotary_interleaved)) for x in (q, k))
    present = [_present(g, past, new, lengths) for past, new in ((past_key, k), (past_value, v))]
    k, v = (x.slice(2, 0, lengths.longest) for x in present)
    bias = attention_bias
    if bias is not None:
        require_rank(bias, "attention_bias", 4, 4)
        bias = bias.slice(3, 0, lengths.longest).expand((batch, num_heads, tokens, lengths.longest))
    if head_sink is not None:
        require_shape(head_sink, "head_sink", (num_heads,))

    def score(product: Expr) -> Expr:
        scored = product * (scale or size**-0.5)
        if softcap > 0:
            scored = ex.call("tanh", scored / softcap) * softcap
        return scored if bias is None else scored + widened(ex.load(bias))

    def span(sequence: Expr, token: Expr) -> tuple[Expr, Expr]:
        end = lengths.total(sequence)
        if causal:
            end = ex.minimum(lengths.start(sequence, tokens) + token + 1, end)
        if local_window_size < 0:
            return ex.literal(0, ex.INT32), end
        return ex.maximum(end - ex.argument(local_window_size), 0), end

    sink = head_sink or (0.0 if smooth_softmax == 1 else None)
    if sink is None and not any(g.wanted[3:]) and fits_kernels(q, v):
        return [merge_heads(g, attend(g, q, k, v, score, span)), *present]
    results = _spelled_out(g, q, k, v, score, span, sink)
    return [
        merge_heads(g, results[0]),
        *present,
        results[qk_output or _BEFORE_SOFTMAX],
    ]
