"""The parts of Qwen3.5's and LFM2's layers that keep no keys, in ONNX Runtime's own forms."""

from math import prod

from clinfer.errors import UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.extent import least
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.onnx.activations import sigmoid, softplus
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.onnx.linear_attention import attend_linearly, by_token, causal_conv_with_state, require_rule
from clinfer.ops.onnx.matmul import with_vectors
from clinfer.ops.onnx.movement import join
from clinfer.ops.onnx.normalization import rms_normalization
from clinfer.ops.onnx.quantize import MICROSOFT
from clinfer.ops.onnx.recurrence import pick
from clinfer.ops.operands import float_type, require, require_choice, require_rank, require_shape, widened
from clinfer.ops.registry import operator

_LONGEST_WINDOW = 8  # of states


def _latest(past: Tensor | None, window: int) -> Tensor | None:
    """With a `state_window`, a state has a first axis of those after the last tokens."""
    require(
        0 <= window <= _LONGEST_WINDOW, f"state_window is {window}, and must be from 0 to {_LONGEST_WINDOW}"
    )
    if past is None or not window:
        return past
    require(
        past.shape[:1] == (window,), f"past_state has shape {list(past.shape)}, with no window of {window}"
    )
    return pick(past, window - 1)


# `chunk_size` is a hint that does not change results, here and in GatedDeltaNet.
@operator("LinearAttention", domain=MICROSOFT)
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
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> list[Tensor]:
    float_type(q, k, v, decay, rate)
    require_rule(update_rule, decay, rate)
    require_rank(k, "the key", 3, 3)
    q, v = by_token(q, q_num_heads), by_token(v, kv_num_heads)
    k, kept = (
        by_token(k, k.shape[2] // max(q.shape[3], 1)),
        least(q.shape[1], state_window) if state_window else 1,
    )
    y, present, states = attend_linearly(g, q, k, v, _latest(past, state_window), decay, rate, scale, kept)
    if not state_window:
        return [y, present]

    def element(i: Indices) -> Expr:
        place = i[0] - ex.argument(state_window - kept)
        return ex.cast(ex.where(place < 0, 0, ex.at(states, i[1], place, *i[2:])), present.dtype)

    return [y, g.generate((state_window, *present.shape), element)]


def _unit_vectors(g: Builder, x: Tensor) -> Tensor:
    stages = [("sum", lambda v: ex.power(widened(v), 2))]
    return g.normalize(x, [3], stages, lambda v, total: widened(v) / ex.call("sqrt", total + 1e-12))  # type: ignore[arg-type]


@operator("GatedDeltaNet", domain=MICROSOFT)
def gated_delta_net(
    g: Builder,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    starts: Tensor | None = None,
    decay: Tensor | None = None,
    rate: Tensor | None = None,
    past: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *,
    beta_activation: str = "none",
    chunk_size: int = 64,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
) -> list[Tensor]:
    """Its state is the transpose of LinearAttention's."""
    if starts is not None:
        raise UnsupportedError("cu_seqlens is not supported: build the model without use_paged_attention")
    dtype = float_type(q, k, v)
    require_rule(update_rule, decay, rate)
    require_choice("beta_activation", beta_activation, "none", "sigmoid")
    require_choice("gate_activation", gate_activation, "none", "softplus", "qwen", "sigmoid", "kda")
    require((k is None) == (v is None), "key and value come together")
    require(past is not None or (k is not None and q.rank == 4), "it needs initial_state")
    if past is not None:
        require_rank(past, "initial_state", 4, 4)
        require(past.dtype == ex.FLOAT32, f"initial_state must be float32, not {past.dtype}")
    lead = q.shape[: -1 if k is None else -2]
    require(len(lead) in (1, 2), f"the query has shape {list(q.shape)}")
    batch = past.shape[0] if past else lead[0]
    sequences = (batch, prod(lead) // max(batch, 1))
    if k is None or v is None:
        assert past is not None
        (_, heads, size, depth), packed = past.shape, g.reshape(q, (*sequences, q.shape[-1]))
        width = (packed.shape[2] - heads * size) // 2
        q, k = (by_token(packed.slice(2, n * width, width), width // max(depth, 1)) for n in range(2))
        v = by_token(packed.slice(2, 2 * width, packed.shape[2] - 2 * width), heads)
    else:
        q, k, v = (g.reshape(x, (*sequences, *x.shape[-2:])) for x in (q, k, v))
    if qk_l2_norm:
        q, k = _unit_vectors(g, q), _unit_vectors(g, k)
    decay, rate = (x and g.reshape(x, (*sequences, prod(x.shape[len(lead) :]))) for x in (decay, rate))
    if rate is not None and beta_activation == "sigmoid":
        rate = g.map(lambda b: sigmoid(widened(b)), rate)
    if decay is not None and gate_activation != "none":
        require(a_log is not None and dt_bias is not None, "gate_activation needs a_log and dt_bias")
        assert a_log is not None and dt_bias is not None

        def gate(raw: Expr, log: Expr, bias: Expr) -> Expr:
            if gate_activation in ("softplus", "qwen"):
                return -ex.call("exp", log) * softplus(widened(raw) + bias)
            return sigmoid(ex.call("exp", log) * (widened(raw) + bias)) * gate_lower_bound

        settings = (g.reshape(x, (v.shape[2], x.size // v.shape[2])) for x in (a_log, dt_bias))
        decay = g.reshape(g.map(gate, by_token(decay, v.shape[2]), *settings), decay.shape)
    zeros = constant(0, ex.FLOAT32).expand((batch, v.shape[2], q.shape[3], v.shape[3]))
    y, present, _ = attend_linearly(g, q, k, v, past.move_axis(3, 2) if past else zeros, decay, rate, scale)
    return [
        g.reshape(convert(g, y, dtype), (*lead, y.shape[2] // v.shape[3], v.shape[3])),
        present.move_axis(2, 3),
    ]


@operator("CausalConvWithState", domain=MICROSOFT)
def causal_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> list[Tensor]:
    if ndim != 1:
        raise UnsupportedError(f"ndim is {ndim}, and only sequences are supported")
    require_rank(x, "the input", 3)
    given, past = x, _latest(past, state_window)
    if channels_last:
        x = g.reshape(x, (*x.shape[:2], prod(x.shape[2:]))).move_axis(2, 1)
        past = past and g.reshape(past, (*past.shape[:2], prod(past.shape[2:]))).move_axis(2, 1)
    y, present = causal_conv_with_state(g, x, w, bias, past, activation=activation, dilation=dilation)
    if state_window:
        signal = join(g, [past or constant(0, x.dtype).expand(present.shape), x], 2)

        def element(i: Indices) -> Expr:
            start = i[0] + ex.argument(x.shape[2] - state_window + 1)
            return ex.where(start > 0, ex.at(signal, i[1], i[2], start + i[3]), 0)

        present = g.generate((state_window, *present.shape), element)
    if not channels_last:
        return [y, present]
    turned = (part.move_axis(part.rank - 2, part.rank - 1) for part in (y, present))
    return [g.reshape(part, (*part.shape[:-1], *given.shape[2:])) for part in turned]


@operator("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    g: Builder, a: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
) -> list[Tensor]:
    dtype = float_type(a, b)
    float_type(dt_bias, decay_scale)
    for name, vector in (("dt_bias", dt_bias), ("decay_scale", decay_scale)):
        require_shape(vector, name, a.shape[-1:])

    def decay(v: Expr, bias: Expr, scale: Expr) -> Expr:
        return ex.cast(widened(scale) * softplus(widened(v) + widened(bias)), dtype)

    if b is None:
        return [g.map(decay, a, dt_bias, decay_scale)]
    require_shape(b, "b", a.shape)
    return [g.map(decay, a, dt_bias, decay_scale), g.map(sigmoid, b)]


@operator("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(
    g: Builder, x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    dtype = float_type(x, scale, gate)
    require_choice("activation", activation, "silu", "swish", "sigmoid")
    require_rank(x, "X", 1)
    require_rank(scale, "scale", 1, 1)
    require_shape(gate, "the gate", x.shape)
    require(scale.size > 0 and x.shape[-1] % scale.size == 0, f"X's rows are no whole groups of {scale.size}")
    shape = (*x.shape[:-1], x.shape[-1] // scale.size, scale.size)
    unit = rms_normalization(g, x.viewed(shape), scale, epsilon=epsilon)

    def gated(v: Expr, z: Expr) -> Expr:
        return ex.cast(v * (sigmoid(z) if activation == "sigmoid" else z * sigmoid(z)), dtype)

    return g.reshape(g.map(gated, unit, gate.viewed(shape)), x.shape)


@operator("GatedAdd", domain=MICROSOFT)
def gated_add(g: Builder, x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None) -> Tensor:
    float_type(x, y, gate, gate_weight)
    if gate_weight is not None:
        gate = g.map(sigmoid, with_vectors(gate, gate_weight, g.matmul))
    require_shape(y, "Y", x.shape)
    require_shape(gate, "the gate", (*x.shape[:-1], 1))
    return g.map(lambda a, b, opened: a + b * opened, x, y, gate)
