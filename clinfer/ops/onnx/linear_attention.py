"""The operators of language models that carry a state of fixed size from call to call."""

from clinfer.errors import UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.fixed_state import behind, unwritten_state, write_state
from clinfer.ir.linear_attention import LinearAttention
from clinfer.ir.tensor import Tensor, allocate, constant, empty
from clinfer.ops import sliding
from clinfer.ops.onnx.activations import sigmoid
from clinfer.ops.onnx.attention import split_heads
from clinfer.ops.onnx.conv import add_bias, convolve
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.onnx.movement import join
from clinfer.ops.operands import float_type, require, require_choice, require_rank, require_shape, widened
from clinfer.ops.registry import operator

_MOST_DEPTH = 4096  # a work-item keeps whole columns of a state on its stack
_MOST_TAPS = 8  # in one expression


def by_token(x: Tensor, heads: int) -> Tensor:
    """[batch, tokens, heads × size] as [batch, tokens, heads, size]."""
    return split_heads(x, heads).move_axis(1, 2)


def require_rule(rule: str, decay: Tensor | None, rate: Tensor | None) -> None:
    require_choice("update_rule", rule, "linear", "gated", "delta", "gated_delta")
    require((decay is not None) == ("gated" in rule), "decay goes with the gated rules, and no others")
    require((rate is not None) == ("delta" in rule), "beta goes with the delta rules, and no others")


def attend_linearly(
    g: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Tensor | None,
    decay: Tensor | None,
    rate: Tensor | None,
    scale: float,
    kept: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result and the last state; and the `kept` last on axis 1, as float32. q, k and v are `by_token`."""
    batch, tokens = q.shape[:2]
    query_heads, depth, key_heads, heads, size = map(int, (*q.shape[2:], k.shape[2], *v.shape[2:]))
    readers, dtype, shape = max(query_heads, heads), q.dtype, (batch, heads, depth, size)
    require(ex.compute_type(dtype) == ex.FLOAT32, f"it needs float32 or float16, not {dtype}")
    require(depth > 0 and size > 0, "its heads have no elements")
    if depth > _MOST_DEPTH:
        raise UnsupportedError(f"its keys have {depth} elements, and the limit is {_MOST_DEPTH}")
    require(readers % query_heads == 0 == readers % heads, f"{query_heads} heads cannot share {heads}")
    require(heads % key_heads == 0, f"{heads} heads cannot share {key_heads}")
    require_shape(k, "the key, split into heads,", (batch, tokens, key_heads, depth))
    require_shape(v, "the value, split into heads,", (batch, tokens, heads, size))
    if decay is not None:
        require_shape(decay, "decay", (batch, tokens, heads), (batch, tokens, heads * depth))
        decay = g.map(lambda d: ex.call("exp", widened(d)), decay)
    if rate is not None:
        require_shape(rate, "beta", (batch, tokens, heads), (batch, tokens, 1))
    past = past or constant(0, dtype).expand(shape)
    require_shape(past, "the past state", shape)
    if batch * tokens == 0:
        return empty((batch, tokens, readers * size), dtype), past, empty((batch, 0, *shape[1:]), ex.FLOAT32)

    fixed, (old, as_past) = unwritten_state(g, past), behind(g, past)
    slot = fixed.new if fixed and kept == 1 and fixed.new.is_whole else None
    rows = batch * tokens * readers
    result = allocate((rows + (0 if slot else batch * kept * heads * depth), size), ex.FLOAT32)
    layer = LinearAttention(
        output=result.value,
        expr=ex.accumulator(ex.FLOAT32),
        query=widened(ex.load(q)) if scale == 1 else widened(ex.load(q)) * (scale or depth**-0.5),
        key=widened(ex.load(k)),
        value=widened(ex.load(v)),
        decay=ex.load(decay) if decay else None,
        rate=widened(ex.load(rate.expand((batch, tokens, heads)))) if rate else None,
        past=as_past(ex.load(old)),
        batch=batch,
        tokens=tokens,
        query_heads=query_heads,
        key_heads=key_heads,
        heads=heads,
        depth=depth,
        size=size,
        decays=int(decay.shape[2]) // heads if decay else 1,
        kept=kept,
        slot=slot.value if slot else None,
    )
    g.emit(layer, result)
    states = (slot or result.slice(0, rows, result.shape[0] - rows)).viewed((batch, kept, *shape[1:]))
    present = convert(g, states.slice(1, kept - 1, 1).viewed(shape), float_type(past))
    if fixed and slot:
        fixed.present = present
    return (
        convert(g, result.slice(0, 0, rows).viewed((batch, tokens, readers * size)), dtype),
        present,
        states,
    )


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
    float_type(q, k, v, decay, rate)
    require_rule(update_rule, decay, rate)
    require(not v_num_heads or q_num_heads == kv_num_heads, "v_num_heads needs as many query as key heads")
    q, k, v = by_token(q, q_num_heads), by_token(k, kv_num_heads), by_token(v, v_num_heads or kv_num_heads)
    require(q_num_heads % kv_num_heads == 0, f"{q_num_heads} heads cannot share {kv_num_heads}")
    if not any(g.wanted[2:]):
        return [*attend_linearly(g, q, k, v, past, decay, rate, scale)[:2]]
    y, present, states = attend_linearly(g, q, k, v, past, decay, rate, scale, q.shape[1])
    return [y, present, convert(g, states, present.dtype)]


def _convolve_few_taps(
    g: Builder, x: Tensor, w: Tensor, bias: Tensor | None, past: Tensor, dilation: int
) -> tuple[Tensor, Tensor]:
    """Two maps along the channels, which are last in the products around it. Neither joins the signal."""
    (batch, channels, length), kept = x.shape, past.shape[2]
    old, as_past = behind(g, past)
    old, new, taps = (g.texels(part.move_axis(1, 2)) for part in (old, x, w.move_axis(0, 1)))

    def signal(i: Indices, start: int) -> Expr:
        place = i[1] + ex.argument(start)
        fresh = widened(ex.at(new, i[0], place - kept, i[2]))
        return ex.where(place < kept, as_past(ex.at(old, i[0], place, i[2])), fresh) if kept else fresh

    def element(i: Indices) -> Expr:
        terms = [signal(i, tap * dilation) * widened(ex.at(taps, 0, tap, i[2])) for tap in range(w.shape[2])]
        return ex.cast(sum(terms[1:] + ([widened(ex.at(bias, i[2]))] if bias else []), terms[0]), x.dtype)

    y = g.generate((batch, length, channels), element)
    present = g.generate((batch, kept, channels), lambda i: ex.cast(signal(i, length), x.dtype))
    return y.move_axis(2, 1), present.move_axis(2, 1)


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
    if bias is not None:
        require_shape(bias, "the bias", (channels,))
    if w.shape[2] <= _MOST_TAPS:
        y, present = _convolve_few_taps(g, x, w, bias, past, dilation)
    else:
        signal = join(g, [past, x], 2)
        axes = sliding.slides(signal.shape[2:], w.shape[2:], None, [dilation], None)
        y, present = add_bias(g, convolve(g, signal, w, axes, channels), bias), signal.slice(2, length, kept)
    if activation != "none":
        y = g.map(lambda v: v * sigmoid(v), y)
    if fixed := unwritten_state(g, past):
        write_state(g, fixed, present)  # at once, so that the input need not outlive the later layers
    return [y, present]
