"""The operators of language models that carry a state of fixed size from call to call."""

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops import sliding
from clinfer.ops.onnx.activations import sigmoid
from clinfer.ops.onnx.attention import repeat_heads, split_heads
from clinfer.ops.onnx.conv import add_bias, convolve
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.onnx.movement import join
from clinfer.ops.operands import float_type, require, require_choice, require_rank, require_shape, widened
from clinfer.ops.registry import operator


def _read(g: Builder, vectors: Tensor, token: int, state: Tensor) -> Tensor:
    """One token's vector for each head times the state that the head shares: [batch, heads, size]."""
    batch, heads, _, depth = vectors.shape
    share = heads // state.shape[1]

    def term(i: Indices, k: Indices) -> Expr:
        return widened(ex.at(vectors, *i[:2], token, *k)) * ex.at(state, i[0], i[1] / share, *k, i[2])

    return g.fold("sum", (batch, heads, state.shape[3]), [depth], term)


def _advance(
    g: Builder, state: Tensor, token: int, k: Tensor, v: Tensor, decay: Tensor | None, rate: Tensor | None
) -> Tensor:
    def now(x: Tensor) -> Tensor:
        return x.slice(2, token, 1)

    if decay is not None:
        state = g.map(lambda s, d: s * ex.call("exp", widened(d)), state, now(decay).move_axis(3, 2))
    update = now(v)
    if rate is not None:
        recalled = _read(g, k, token, state).viewed(update.shape)
        update = g.map(lambda old, new, r: widened(r) * (widened(new) - old), recalled, update, now(rate))
    return g.map(lambda s, key, u: s + widened(key) * widened(u), state, now(k).move_axis(3, 2), update)


# The specification makes `chunk_size` a hint that does not change results.
@operator("LinearAttention", since=27)
def linear_attention(
    g: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    rate: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> list[Tensor]:
    dtype = float_type(q, k, v, decay, rate)
    require_choice("update_rule", update_rule, "linear", "gated", "delta", "gated_delta")
    require((decay is not None) == ("gated" in update_rule), "decay goes with the gated rules, and no others")
    require((rate is not None) == ("delta" in update_rule), "beta goes with the delta rules, and no others")
    require(not v_num_heads or q_num_heads == kv_num_heads, "v_num_heads needs as many query as key heads")
    heads = v_num_heads or kv_num_heads
    q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, heads)
    require(q_num_heads % kv_num_heads == 0, f"{q_num_heads} heads cannot share {kv_num_heads}")
    q, k = repeat_heads(g, q, v_num_heads or q_num_heads), repeat_heads(g, k, heads)
    batch, readers, tokens, depth = q.shape
    size = v.shape[3]
    require_shape(k, "the key, split into heads,", (batch, heads, tokens, depth))
    require_shape(v, "the value, split into heads,", (batch, heads, tokens, size))
    if decay is not None:
        require_shape(decay, "decay", (batch, tokens, heads), (batch, tokens, heads * depth))
        decay = split_heads(decay, heads)
    if rate is not None:
        require_shape(rate, "beta", (batch, tokens, heads), (batch, tokens, 1))
        rate = split_heads(rate, rate.shape[2])
    past = past or constant(0, dtype).expand((batch, heads, depth, size))
    require_shape(past, "past_state", (batch, heads, depth, size))

    state = convert(g, past, ex.compute_type(dtype))
    outputs = [constant(0, state.dtype).expand((batch, 0, readers * size))]
    history = [constant(0, state.dtype).expand((batch, 0, *state.shape[1:]))]
    for token in range(tokens):
        state = _advance(g, state, token, k, v, decay, rate)
        outputs.append(_read(g, q, token, state).viewed((batch, 1, readers * size)))
        history.append(state.viewed((batch, 1, *state.shape[1:])))
    factor = scale or max(depth, 1) ** -0.5
    y = g.map(lambda o: ex.cast(o * factor, dtype), join(g, outputs, 1))
    states = [state, join(g, history, 1)] if any(g.wanted[2:]) else [state]
    return [y, *(convert(g, each, float_type(past)) for each in states)]


@operator("CausalConvWithState", since=27)
def causal_conv_with_state(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Tensor]:
    dtype = float_type(x, w, bias, past)
    require_choice("activation", activation, "none", "silu", "swish")
    require_rank(x, "the input", 3, 3)
    batch, channels, length = x.shape
    require_shape(w, "the weight", (channels, 1, *w.shape[-1:]))
    require(w.shape[2] > 0 and dilation > 0, "the kernel's size and dilation must be positive")
    kept = (w.shape[2] - 1) * dilation
    past = past or constant(0, dtype).expand((batch, channels, kept))
    require_shape(past, "past_state", (batch, channels, kept))
    signal = join(g, [past, x], 2)
    axes = sliding.slides(signal.shape[2:], w.shape[2:], None, [dilation], None)
    y = add_bias(g, convolve(g, signal, w, axes, channels), bias)
    return [y if activation == "none" else g.map(lambda v: v * sigmoid(v), y), signal.slice(2, length, kept)]
