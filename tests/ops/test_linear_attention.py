"""ONNX Runtime's operators for layers that keep no keys, beside its own kernels."""

import numpy as np
import pytest

from clinfer.engine.model import Model
from tests.support.free_graphs import with_free_axes
from tests.support.graphs import Const, Net, assert_matches, check, microsoft
from tests.support.kernels import LIMITS, assert_close, engine_for, normal, run, stored


def unit_heads(rng, batch, tokens, heads, depth):
    x = normal(rng, batch, tokens, heads, depth)
    return (x / np.linalg.norm(x, axis=3, keepdims=True)).reshape(batch, tokens, -1)


def operands(rng, tokens, heads=(2, 2, 4), depth=5, size=3, rule="gated_delta", decays=1, window=()):
    """`heads` are the query's, the key's and the value's."""
    q, k = (unit_heads(rng, 2, tokens, count, depth) for count in heads[:2])
    v, past = normal(rng, 2, tokens, heads[2] * size), normal(rng, *window, 2, heads[2], depth, size)
    v[0, 0, 0] = 100
    decay = -rng.random((2, tokens, heads[2] * decays), np.float32) if "gated" in rule else None
    return [q, k, v, past, decay, rng.random((2, tokens, heads[2]), np.float32) if "delta" in rule else None]


@pytest.mark.parametrize("heads", [(2, 2, 2), (4, 2, 2), (2, 2, 4), (2, 4, 4)])
@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
def test_linear_attention(rule, heads):
    form = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule, "outputs": 2}
    for tokens, decays in ((1, 1), (6, 5)):
        given = operands(np.random.default_rng(0), tokens, heads, rule=rule, decays=decays)
        check(microsoft("LinearAttention", *given, **form))


@pytest.mark.parametrize("tokens", [2, 5])
def test_a_window_holds_the_states_after_the_last_tokens(tokens):
    rng = np.random.default_rng(0)
    q, k, v, past, decay, rate = operands(rng, tokens, window=[3])
    x, w, tails = normal(rng, 2, 4, tokens), normal(rng, 4, 1, 3), normal(rng, 3, 2, 4, 2)

    def nets(count, past, tail, window=None):
        given = [q[:, :count], k[:, :count], v[:, :count], past, decay[:, :count], rate[:, :count]]
        yield microsoft(
            "LinearAttention", *given, q_num_heads=2, kv_num_heads=4, outputs=2, state_window=window
        )
        yield microsoft("CausalConvWithState", x[..., :count], w, None, tail, outputs=2, state_window=window)

    for index, net in enumerate(nets(tokens, past, tails, 3)):
        steps = [[*nets(count, past[2], tails[2])][index].run_onnxruntime() for count in range(1, tokens + 1)]
        states = [0 * steps[0][1]] + [state for _, state in steps]
        assert_matches(net.run_numpy(), [steps[-1][0], np.stack(states[-3:])])


@pytest.mark.parametrize("gate", ["none", "softplus", "sigmoid"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_gated_delta_net(gate, is_packed):
    rng = np.random.default_rng(0)
    q, k, v, past, decay, rate = operands(rng, 4)
    parts = [x.reshape(2, 4, heads, -1) for x, heads in ((3 * q, 2), (3 * k, 2), (v, 4))]
    parts = [np.concatenate([3 * q, 3 * k, v], 2), None, None] if is_packed else parts
    settings = [normal(rng, 4), normal(rng, 4)] if gate != "none" else []
    form = {"gate_activation": gate, "beta_activation": "sigmoid", "qk_l2_norm": 1, "outputs": 2}
    check(
        microsoft("GatedDeltaNet", *parts, None, decay, rate, past.swapaxes(2, 3).copy(), *settings, **form)
    )


@pytest.mark.parametrize(("taps", "length"), [(1, 3), (4, 1), (4, 7), (11, 5)])
@pytest.mark.parametrize("channels_last", [0, 1])
def test_causal_convolution(taps, length, channels_last):
    rng = np.random.default_rng(0)
    x, past = (normal(rng, *((2, n, 3, 2) if channels_last else (2, 6, n))) for n in (length, 2 * taps - 2))
    form = {"activation": "silu", "dilation": 2, "channels_last": channels_last, "outputs": 2}
    check(microsoft("CausalConvWithState", x, Const(normal(rng, 6, 1, taps)), normal(rng, 6), past, **form))


def test_gates():
    rng = np.random.default_rng(0)
    a, b = 30 * normal(rng, 2, 2, 3, 8)
    check(microsoft("LinearAttentionGate", a, normal(rng, 8), normal(rng, 8), b, outputs=2))
    check(microsoft("GatedAdd", a, b, normal(rng, 2, 3, 1)))
    for activation in ("silu", "sigmoid"):
        check(microsoft("GatedRMSNorm", a, normal(rng, 4), b, activation=activation, epsilon=0.1))


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotation_by_three_positions(layout, interleaved):
    rng = np.random.default_rng(0)
    form = {"mrope_section": [4, 2, 1], "mrope_layout": layout, "interleaved": interleaved, "num_heads": 2}
    for shape, more in (((2, 3, 28), {}), ((2, 2, 3, 20), {"rotary_embedding_dim": 14, "scale": 1.5})):
        given = [normal(rng, *shape), rng.integers(9, size=(3, 2, 3)), *normal(rng, 2, 9, 7)]
        check(microsoft("MRotaryEmbedding", *given, **form, **more))


def kernel_cases():
    for profile in ("cpu", "desktop", "mobile", "nvidia"):
        for decays, mem, precision in ((1, "buffer", "fp32"), (37, "buffer", "fp32"), (1, "image", "fp16")):
            is_quick = profile == "nvidia" and decays > 1
            yield pytest.param(profile, decays, mem, precision, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("profile", "decays", "mem", "precision"), [*kernel_cases()])
def test_kernel(profile, decays, mem, precision):
    net, heads = Net(), (4, 2, 2) if decays > 1 else (2, 2, 4)
    given = operands(np.random.default_rng(0), 9, heads, 37, 42, decays=decays)
    given[:3] = given[:3] if precision == "fp32" else [stored(net, x) for x in given[:3]]
    net.op(
        "LinearAttention",
        *given,
        domain="com.microsoft",
        q_num_heads=heads[0],
        kv_num_heads=heads[2],
        outputs=2,
    )
    results, expected = run(engine_for(profile, mem=mem, precision=precision), net)[0], net.run_onnxruntime()
    assert_close(results, expected, LIMITS[precision])
    if precision == "fp32":
        assert_matches(results, expected)


def test_one_plan_serves_every_length():
    def net_of(tokens):
        given = operands(np.random.default_rng(0), tokens)
        return microsoft("LinearAttention", *given, q_num_heads=2, kv_num_heads=4, outputs=2)

    first = net_of(7)
    session = Model(
        with_free_axes(first.model(), {n: [None, "tokens"] for n, x in first.feeds.items() if x.ndim == 3})
    )
    for net in map(net_of, (7, 2, 300)):
        assert_matches(session.run(None, net.feeds), net.run_onnxruntime())
    assert len(session.runner.segments) == 1
