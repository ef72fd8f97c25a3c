"""Attention in its several forms, and the recurrent operators."""

import numpy as np
import pytest

from clinfer.errors import InputError, ModelError
from tests.support.graphs import Const, assert_matches, check, check_device, random_array, single


def random_attention(seed):
    rng = np.random.default_rng(seed)
    shared, share, queries, keys = rng.integers(1, 4, 4).tolist()
    heads, total = shared * share, keys
    shapes = [(2, heads, queries, 8), (2, shared, keys, 8), (2, shared, keys, 5)]
    tensors = [random_array(rng, shape) for shape in shapes]
    settings = {"is_causal": int(rng.integers(2)), "scale": [None, 0.7][rng.integers(2)]}
    settings |= {
        name: int(rng.integers(-1, 2)) for name in ("left_window_size", "right_window_size") if seed % 2
    }
    if rng.random() < 0.5:
        tensors = [x.swapaxes(1, 2).reshape(2, x.shape[2], -1) for x in tensors]
        settings |= {"q_num_heads": heads, "kv_num_heads": shared}
    cache = [None] * 3
    if seed % 3 == 1:
        cache[:2], total = (random_array(rng, (2, shared, 3, size)) for size in (8, 5)), keys + 3
    elif seed % 3 == 2:
        cache[2] = rng.integers(keys + 1, size=2)
    mask_shape = (2, heads, queries, rng.integers(max(total - 1, 1), total + 1))[rng.integers(3) :]
    mask = [None, random_array(rng, mask_shape), random_array(rng, mask_shape, bool)][rng.integers(3)]
    if rng.random() < 0.5:
        mode = int(rng.integers(4))
        settings |= {"outputs": 4, "qk_matmul_output_mode": mode, "softcap": 1.5 if mode else None}
    return single("Attention", *tensors, mask, *cache, opset=25, **settings)


def random_rotary_embedding(seed):
    rng = np.random.default_rng(seed)
    packed, interleaved, by_position, partial = rng.integers(2, size=4).tolist()
    x, half = random_array(rng, (2, 5, 24) if packed else (2, 3, 5, 8)), 2 if partial else 4
    cos, sin = random_array(rng, (2, 9, half) if by_position else (2, 2, 5, half))
    positions = [rng.integers(9, size=(2, 5))] * by_position
    settings = {"interleaved": interleaved, "rotary_embedding_dim": 4 * partial, "num_heads": 3}
    return single("RotaryEmbedding", x, cos, sin, *positions, opset=23, **settings)


def random_linear_attention(seed):
    rng = np.random.default_rng(seed)
    rule = ["gated_delta", "linear", "gated", "delta"][seed % 4]
    queries, values = [(2, 0), (4, 0), (2, 6)][seed % 3]
    heads, tokens = values or 2, int(rng.choice([1, 3, 10]))
    q, k, v = (random_array(rng, (2, tokens, size)) / 2 for size in (queries * 3, 2 * 3, heads * 5))
    past = random_array(rng, (2, heads, 3, 5)) if rng.random() < 0.5 else None
    decay = -abs(random_array(rng, (2, tokens, heads * rng.choice([1, 3])))) if "gated" in rule else None
    rate = rng.random((2, tokens, rng.choice([1, heads])), np.float32) if "delta" in rule else None
    settings = {"q_num_heads": queries, "kv_num_heads": 2, "v_num_heads": values, "update_rule": rule}
    return single("LinearAttention", q, k, v, past, decay, rate, opset=29, outputs=3, **settings)


def random_causal_conv(seed):
    rng = np.random.default_rng(seed)
    channels, length, size, dilation = rng.integers(1, 5, 4).tolist()
    x, w = random_array(rng, (2, channels, length)), Const(random_array(rng, (channels, 1, size)))
    past = random_array(rng, (2, channels, (size - 1) * dilation)) if seed % 3 else None
    settings = {"dilation": dilation, "activation": ["silu", "none"][seed % 2]}
    return single(
        "CausalConvWithState", x, w, random_array(rng, channels), past, opset=29, outputs=2, **settings
    )


MAKERS = [random_attention, random_rotary_embedding, random_linear_attention, random_causal_conv]


@pytest.mark.parametrize("make", MAKERS)
def test_random_graphs(make):
    for seed in range(150 if make is random_attention else 36):
        net = make(seed)
        assert_matches(net.run_numpy(), net.run_onnx_reference())


@pytest.mark.parametrize("make", MAKERS[:2])
def test_on_the_device(make):
    net = make(1)
    check_device(net, expected=net.run_onnx_reference())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("hidden", [np.finfo(np.float32).min, -np.inf, -1e9])
def test_extreme_masks(precision, hidden):
    q, k, v = random_array(np.random.default_rng(0), (3, 1, 2, 7, 8))
    net = single("Attention", q, k, v, np.where(np.tri(7), 0, hidden).astype(np.float32), opset=23)
    assert_matches(net.run_device(precision=precision), net.run_onnx_reference(), 1e-2, 5e-3)


def test_only_fully_masked_rows_become_zero():
    q, k, v = random_array(np.random.default_rng(0), (3, 1, 1, 3, 4))
    q[0, 0, 1, 0] = np.nan
    (y,) = single("Attention", q, k, v, np.tri(3, k=-1, dtype=bool), opset=23).run_device()
    assert not y[0, 0, 0].any() and np.isnan(y[0, 0, 1]).all() and np.isfinite(y[0, 0, 2]).all()


def test_a_position_beyond_the_cache_is_an_error():
    x, table = np.ones((1, 1, 1, 4), np.float32), np.ones((3, 2), np.float32)
    with pytest.raises(InputError, match="out of range"):
        single("RotaryEmbedding", x, table, table, np.int64([[3]]), opset=23).run_numpy()


RECURRENT = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}  # gates and activations


def random_recurrent(op, seed, layout=0):
    rng = np.random.default_rng(seed)
    (gates, functions), direction = RECURRENT[op], ["bidirectional", "forward", "reverse"][seed % 3]
    ways, steps, states = 2 if seed % 3 == 0 else 1, int(rng.choice([1, 4, 10])), 2 if op == "LSTM" else 1

    def maybe(value):
        return value if rng.random() < 0.6 else None

    def weights(*shape):
        return Const(random_array(rng, (ways, *shape)) / 3)

    def laid_out(*shape):
        return random_array(rng, shape).swapaxes(0, layout)

    inputs = [laid_out(steps, 3, 6), weights(gates * 5, 6), weights(gates * 5, 5), maybe(weights(gates * 10))]
    inputs.append(maybe(rng.integers(1, steps + 1, 3, np.int32)))
    inputs += [maybe(laid_out(ways, 3, 5)) for _ in range(states)]
    settings = {"direction": direction, "hidden_size": 5, "clip": maybe(0.9), "layout": layout}
    if op == "LSTM":
        inputs.append(maybe(weights(15)))
        settings["input_forget"] = int(rng.integers(2))
    elif op == "GRU":
        settings["linear_before_reset"] = int(rng.integers(2))
    if seed % 2:
        names = rng.choice(["HardSigmoid", "ScaledTanh", "Softsign", "LeakyRelu", "Elu"], ways * functions)
        alpha, beta = rng.uniform(0.2, 0.8, (2, ways * functions)).tolist()
        if op == "RNN":  # onnxruntime's RNN takes these by direction, and not as they are needed
            names[0] = "ScaledTanh"
        settings |= {"activations": names.tolist(), "activation_alpha": alpha, "activation_beta": beta}
    return single(op, *inputs, outputs=1 + states, **settings)


@pytest.mark.parametrize("op", RECURRENT)
def test_recurrent(op):
    for seed in range(48):
        check(random_recurrent(op, seed))


@pytest.mark.parametrize("op", RECURRENT)
def test_batch_first_layout(op):
    for seed in range(6):
        y, *states = random_recurrent(op, seed).run_onnxruntime()
        expected = [np.moveaxis(y, 2, 0), *(state.swapaxes(0, 1) for state in states)]
        assert_matches(random_recurrent(op, seed, layout=1).run_numpy(), expected)


def test_recurrent_on_the_device():
    check_device(random_recurrent("LSTM", 1))


def test_bad_recurrent_nodes_are_refused():
    x, w = np.ones((2, 1, 3), np.float32), np.ones((1, 3, 3), np.float32)
    with pytest.raises(ModelError, match="W has shape"):
        single("LSTM", x, w, w, hidden_size=3).run_numpy()
    with pytest.raises(ModelError, match="not an activation"):
        single("RNN", x, w, w, activations=["Gelu"]).run_numpy()
    with pytest.raises(InputError, match="sequence length"):
        single("RNN", x, w, w, None, np.int32([3])).run_numpy()
