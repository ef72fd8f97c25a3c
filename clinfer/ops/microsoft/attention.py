"""Attention as ONNX Runtime's transformer optimiser writes it, with or without its input projection."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from clinfer.errors import UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor
from clinfer.ops.microsoft.activations import biased
from clinfer.ops.microsoft.masks import masked
from clinfer.ops.microsoft.normalization import summed
from clinfer.ops.microsoft.qlinear import matmul_integer_to_float
from clinfer.ops.microsoft.rotary import rotated_from
from clinfer.ops.onnx.attention import merge_heads, split_heads
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.onnx.matmul import matmul, transposed
from clinfer.ops.onnx.movement import concat, join
from clinfer.ops.onnx.quantize import MICROSOFT
from clinfer.ops.operands import (
    as_scalar,
    checked_index,
    float_type,
    integer,
    require,
    require_rank,
    require_shape,
    resized,
)
from clinfer.ops.registry import operator

_SCORING = ("mask_filter_value", "scale", "unidirectional")


@dataclass(frozen=True)
class _Scoring:
    mask: Tensor | None
    bias: Tensor | None
    unidirectional: int = 0
    mask_filter_value: float = -10000.0
    scale: float = 0.0  # 0 is the default, one over the root of a head's size

    def attend(self, g: Builder, q: Tensor, k: Tensor, v: Tensor, past: int) -> tuple[Tensor, Tensor]:
        """The result with its heads merged, and the scores before the softmax."""
        dtype = float_type(q, k, v, self.bias)
        require_shape(k, "the key", resized(q.shape, 2, k.shape[2]))
        require_shape(v, "the value", resized(k.shape, 3, v.shape[3]))
        q, k, v = (convert(g, x, ex.compute_type(dtype)) for x in (q, k, v))
        factor = self.scale or max(q.shape[3], 1) ** -0.5
        scores = g.map(lambda s: s * factor, g.matmul(q, transposed(k)))
        scores = masked(
            g, scores, self.mask, self.bias, past, bool(self.unidirectional), self.mask_filter_value
        )
        return convert(g, merge_heads(g, g.matmul(g.softmax(scores, [3]), v)), dtype), scores


def _past_length(g: Builder, past: Tensor | None, filled: Tensor | None) -> int:
    """`filled` comes with a buffer that has room for more."""
    require(past is not None or filled is None, "past_sequence_length needs a past state")
    if past is None:
        return 0
    require_rank(past, "the past state", 4, 5)
    return past.shape[-2] if filled is None else integer(g, filled)


def _extended(
    g: Builder, past: Tensor | None, new: Tensor, length: int, shared: bool
) -> tuple[Tensor, Tensor]:
    """The present state, and the part of it that holds tokens."""
    if past is None:
        return new, new
    axis = new.rank - 2
    if not shared:
        present = concat(g, past, new, axis=axis)
        return present, present
    room, total = past.shape[axis], length + new.shape[axis]
    require(length >= 0 and total <= room, f"tokens {length} to {total} do not fit a past state of {room}")
    present = concat(g, past.slice(axis, 0, length), new, past.slice(axis, total, room - total), axis=axis)
    return present, present.slice(axis, 0, total)


def _self_attention(
    g: Builder,
    qkv: Tensor,
    sizes: Sequence[int],
    heads: int,
    scoring: _Scoring,
    past: Tensor | None,
    filled: Tensor | None,
    turned: int | None,
) -> list[Tensor]:
    """From the merged projections. One state holds the keys and then the values."""
    sizes = sizes or [qkv.shape[2] // 3] * 3
    require(
        len(sizes) == 3 and sizes[0] == sizes[1] and sum(sizes) == qkv.shape[2],
        f"{qkv.shape[2]} columns of weights do not split into Q, K and V of {list(sizes)}",
    )
    starts = accumulate(sizes, initial=0)
    q, k, v = (split_heads(qkv.slice(2, start, size), heads) for start, size in zip(starts, sizes))
    length = _past_length(g, past, filled)
    if turned is not None:
        q, k = (rotated_from(g, x, length, turned) for x in (q, k))
    if past is None and not any(g.wanted[1:]):
        return [scoring.attend(g, q, k, v, 0)[0]]
    require(sizes[1] == sizes[2], "a past or present state needs keys and values of one size")
    if turned is None:
        pairs = qkv.slice(2, sizes[0], 2 * sizes[1]).viewed((*qkv.shape[:2], 2, heads, k.shape[3]))
        new = pairs.permute((2, 0, 3, 1, 4))
    else:
        new = join(g, [x.viewed((1, *x.shape)) for x in (k, v)], 0)
    present, used = _extended(g, past, new, length, filled is not None)
    k, v = (used.slice(0, index, 1).viewed(used.shape[1:]) for index in range(2))
    return [scoring.attend(g, q, k, v, length)[0], present]


@operator("Attention", domain=MICROSOFT, further=_SCORING)
def attention(
    g: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    float_type(x, weights, bias, past)
    require_rank(x, "the input", 3, 3)
    require_rank(weights, "the weights", 2, 2)
    shared = bool(past_present_share_buffer) and past is not None
    require(
        not shared or past_sequence_length is not None, "past_present_share_buffer needs past_sequence_length"
    )
    scoring = _Scoring(mask, attention_bias, **attributes)
    qkv, filled = biased(g, matmul(g, x, weights), bias), past_sequence_length if shared else None
    turned = rotary_embedding_dim if do_rotary else None
    return _self_attention(g, qkv, qkv_hidden_sizes, num_heads, scoring, past, filled, turned)


@operator("QAttention", domain=MICROSOFT, further=_SCORING)
def quantized_attention(
    g: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    require_rank(x, "the input", 3, 3)
    require_rank(weights, "the weights", 2, 2)
    require_shape(bias, "the bias", weights.shape[1:])
    require(
        not past_present_share_buffer, "past_present_share_buffer needs a length, which it has no input for"
    )
    qkv = matmul_integer_to_float(g, x, weights, as_scalar(x_scale), weight_scale, x_zero, weight_zero, bias)
    scoring = _Scoring(mask, None, **attributes)
    return _self_attention(g, qkv, (), num_heads, scoring, past, None, 0 if do_rotary else None)


def _unpacked(x: Tensor, name: str, heads: int, count: int) -> list[Tensor]:
    require_shape(x, name, (*x.shape[:2], heads, count, x.shape[-1]))
    return [x.slice(3, n, 1).viewed(resized(x.shape, 3)).move_axis(2, 1) for n in range(count)]


def _projections(
    g: Builder, query: Tensor, key: Tensor | None, value: Tensor | None, bias: Tensor | None, heads: int
) -> list[Tensor]:
    """Q, K and V as [batch, heads, tokens, size], from any of the forms that they come in."""
    if key is None:
        require(value is None, "a value needs a key")
        parts = _unpacked(query, "a query with no key", heads, 3)
    elif value is None:
        parts = [split_heads(query, heads), *_unpacked(key, "a key with no value", heads, 2)]
    elif key.rank == value.rank == 4:
        parts = [split_heads(query, heads), key, value]
    else:
        parts = [split_heads(x, heads) for x in (query, key, value)]
    if bias is None:
        return parts
    sizes = [heads * part.shape[3] for part in parts]
    require_shape(bias, "the bias", [sum(sizes)])
    # Keys and values that come in heads are an earlier step's, and have their bias already.
    count = 1 if key is not None and key.rank == 4 else 3
    for index, start in zip(range(count), accumulate(sizes, initial=0)):
        shift = bias.slice(0, start, sizes[index]).viewed((heads, 1, parts[index].shape[3]))
        parts[index] = summed(g, parts[index], shift)
    return parts


def _by_beam(g: Builder, state: Tensor, sources: Tensor, past: int) -> Tensor:
    """Each past token from the beam that `sources` [batch, beams, tokens] names."""
    require_rank(sources, "cache_indirection", 3, 3)
    batch, beams, room = sources.shape
    require(
        batch * beams == state.shape[0] and room >= past,
        f"cache_indirection of shape {list(sources.shape)} does not fit a state of shape {list(state.shape)}",
    )

    def element(i: Indices) -> Expr:
        item, beam = i[0] / ex.argument(beams), i[0] % ex.argument(beams)
        source = ex.where(i[2] < ex.argument(past), ex.at(sources, item, beam, i[2]), beam)
        return ex.at(state, item * ex.argument(beams) + checked_index(source, beams), *i[1:])

    return g.generate(state.shape, element)


@operator("MultiHeadAttention", domain=MICROSOFT, further=_SCORING)
def multi_head_attention(
    g: Builder,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> list[Tensor]:
    dtype = float_type(query, key, value, bias, past_key, past_value)
    require((past_key is None) == (past_value is None), "past_key and past_value come together")
    q, k, v = _projections(g, query, key, value, bias, num_heads)
    scoring = _Scoring(mask, attention_bias, **attributes)
    if scoring.unidirectional and q.shape[2] > 1 and q.shape[2] != k.shape[2]:
        raise UnsupportedError(
            f"unidirectional with {q.shape[2]} queries and {k.shape[2]} new keys is ambiguous"
        )
    length, shared = _past_length(g, past_key, past_sequence_length), past_sequence_length is not None
    present_key, k = _extended(g, past_key, k, length, shared)
    present_value, v = _extended(g, past_value, v, length, shared)
    if cache_indirection is not None:
        k, v = (_by_beam(g, state, cache_indirection, length) for state in (k, v))
    y, scores = scoring.attend(g, q, k, v, length)
    return [y, present_key, present_value, *([convert(g, scores, dtype)] if any(g.wanted[3:]) else [])]
