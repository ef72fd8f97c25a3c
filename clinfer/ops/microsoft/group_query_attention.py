"""The attention of language models from ONNX Runtime's builder."""

from math import inf

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.attention import Score, Span, attend, can_attend, fits_kernels, within
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.extent import greatest, same
from clinfer.ir.tensor import DType, Tensor
from clinfer.ops.microsoft.key_cache import Kept, Lengths, codec_of, keep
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
    widened,
)
from clinfer.ops.registry import operator

_BEFORE_SOFTMAX, _AFTER_SOFTMAX = 1, 2
Sink = Tensor | float | None  # one more score for each head, whose value is zero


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


def _sink_of(sink: Sink, head: Expr, dtype: DType) -> Expr:
    return ex.cast(ex.at(sink, head), dtype) if isinstance(sink, Tensor) else ex.literal(sink, dtype)


def _shared_product(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    """The heads of `a` that share one of `b` are rows of one product."""
    batch, heads, tokens, depth = a.shape
    rows = g.reshape(a, (batch, b.shape[1], heads // b.shape[1] * tokens, depth))
    return g.reshape(g.matmul(rows, b), (batch, heads, tokens, b.shape[3]))


def _spelled_out(
    g: Builder, q: Tensor, k: Tensor, v: Tensor, score: Score, span: Span, sink: Sink
) -> list[Tensor]:
    """The result, the scores and their softmax."""
    heads, wide = q.shape[1], ex.compute_type(q.dtype)
    q, k, v = (convert(g, x, wide) for x in (q, k, v))
    products = _shared_product(g, q, transposed(k))
    scores = g.generate(products.shape, lambda i: score(ex.at(products, *i)))
    masked = g.generate(products.shape, lambda i: within(span, ex.at(scores, *i), i))
    if sink is None:
        shares = g.softmax(masked, [3])
    else:
        sinks = g.generate((1, heads, 1, 1), lambda i: _sink_of(sink, i[1], wide))
        top = g.map(ex.maximum, g.reduce("max", masked, [3]), sinks)
        weights = g.map(lambda s, most: ex.call("exp", s - most), masked, top)
        total = g.map(
            lambda w, s, most: w + ex.call("exp", s - most), g.reduce("sum", weights, [3]), sinks, top
        )
        shares = g.map(Expr.__truediv__, weights, total)
    shown = g.generate(products.shape, lambda i: within(span, ex.at(scores, *i), i, 0))
    return [_shared_product(g, shares, v), shown, shares]


def _scaled(g: Builder, x: Tensor, scale: Tensor | None) -> Tensor:
    """[batch, heads, tokens, size] times the scale of the cache's head that each head reads."""
    if scale is None:
        return x
    by_token = x.move_axis(1, 2)
    factors = g.reshape(repeat_heads(g, scale.viewed((1, *scale.shape)), x.shape[1]), by_token.shape[2:])
    return g.map(lambda v, factor: widened(v) * factor, by_token, factors).move_axis(2, 1)


def _over_rows(
    kept: Kept, score: Score, span: Span, sink: Sink, window: int, i: Indices
) -> tuple[Score, Span]:
    """Both count positions in the text. The results count the rows that are `kept`, over which `i` ranges."""
    lead, start = int(kept.has_sink_row), ex.literal(0, ex.INT32)

    def shifted(sequence: Expr, token: Expr) -> tuple[Expr, Expr]:
        if kept.ring:
            return start, ex.argument(kept.rows.shape[2])
        first, end = span(sequence, token)
        dropped = (kept.first(sequence) if kept.first else start) - lead
        return first - dropped, end - dropped

    def masked(product: Expr) -> Expr:
        scored = score(product)
        if kept.ring:
            newest, capacity = kept.ring
            age = ex.argument(newest + lead) - i[3]
            scored = ex.where(ex.where(age < 0, age + capacity, age) < window, scored, -inf)
        elif lead and window > 0:
            scored = ex.where(i[3] < shifted(i[0], i[2])[0], -inf, scored)
        return ex.where(i[3] < 1, _sink_of(sink, i[1], scored.dtype), scored) if lead else scored

    if lead:
        return masked, lambda sequence, token: (start, shifted(sequence, token)[1])
    return masked, shifted if kept.ring or kept.first else span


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
    dtype = float_type(
        query, key, value, cos_cache, sin_cache, attention_bias, head_sink, q_norm_weight, k_norm_weight
    )
    require_choice("sliding_window_cache", sliding_window_cache, 0, 1)
    require(
        local_window_size > 0 or not sliding_window_cache, "sliding_window_cache needs a local_window_size"
    )
    if sliding_window_cache and any(g.wanted[3:]):
        raise UnsupportedError("qk_output is not supported with sliding_window_cache")
    require(k_quant_type != "NONE" or not kv_cache_bit_width, "kv_cache_bit_width needs a k_quant_type")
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
    lengths = Lengths(last, next(iter(valid), None), integer(g, total_sequence_length))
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
    if head_sink is not None:
        require_shape(head_sink, "head_sink", (num_heads,))
    sink, sliding = (
        head_sink or (0.0 if smooth_softmax == 1 else None),
        local_window_size * sliding_window_cache,
    )
    key_codec = codec_of(g, k, past_key, k_quant_type, k_scale, kv_cache_bit_width)
    value_codec = codec_of(g, v, past_value, v_quant_type, v_scale, kv_cache_bit_width)
    require((k_scale is None) == (v_scale is None), "the keys and values are quantised together")
    keys, values = (
        keep(g, past, codec.encoded(g, new), lengths, codec.zero, sliding, sink is not None)
        for past, new, codec in ((past_key, k, key_codec), (past_value, v, value_codec))
    )
    require(keys.rows.shape[2] == values.rows.shape[2], "past_key and past_value must have as many tokens")
    shape = (batch, num_heads, tokens, keys.rows.shape[2])
    indices, bias = [ex.position(shape, axis) for axis in range(4)], None
    if attention_bias is not None:
        require_rank(attention_bias, "attention_bias", 4, 4)
        biases = attention_bias.slice(3, 0, lengths.longest).expand((*shape[:3], lengths.longest))
        bias = (
            ex.at(biases, *indices[:3], indices[3] + keys.first(indices[0]))
            if keys.first
            else ex.load(biases)
        )

    def score(product: Expr) -> Expr:
        scored = product * (scale or size**-0.5)
        if softcap > 0:
            scored = ex.call("tanh", scored / softcap) * softcap
        return scored if bias is None else scored + widened(bias)

    def span(sequence: Expr, token: Expr) -> tuple[Expr, Expr]:
        end = lengths.total(sequence)
        if causal:
            end = ex.minimum(lengths.start(sequence, tokens) + token + 1, end)
        if local_window_size < 0:
            return ex.literal(0, ex.INT32), end
        return ex.maximum(end - ex.argument(local_window_size), 0), end

    q, scoring = (
        _scaled(g, q, key_codec.scale),
        _over_rows(keys, score, span, sink, local_window_size, indices),
    )
    sink = None if keys.has_sink_row else sink
    is_fused = sink is None and not any(g.wanted[3:]) and can_attend(q, v)
    k, v = keys.rows, values.rows
    if not (
        is_fused and fits_kernels(q, v) and same(tokens, 1) and k.dtype == v.dtype == np.int8
    ):  # else the kernels read the bytes
        k, v = key_codec.steps(g, k), value_codec.steps(g, v)
    y, *scores = [attend(g, q, k, v, *scoring)] if is_fused else _spelled_out(g, q, k, v, *scoring, sink)
    y = merge_heads(g, convert(g, _scaled(g, y, value_codec.scale), dtype))
    shown = [convert(g, scores[qk_output == _AFTER_SOFTMAX], dtype)] if scores else []
    return [y, keys.present, values.present, *shown]
