"""The normalisations."""

import numpy as np
import pytest

from clinfer.errors import ModelError
from tests.support.graphs import (
    Const,
    Net,
    assert_matches,
    check,
    check_device,
    random_array,
    random_shape,
    single,
)

OPS = ["Batch", "Layer", "RMS", "Instance", "Group", "Lp", "MeanVariance"]
CLOSE = {"atol": 1e-4}


def random_normalization(kind, seed):
    rng = np.random.default_rng(seed)
    shape = (2, int(rng.choice([2, 4, 6])), *random_shape(rng, 1, 3, min_size=3))
    x, axis = random_array(rng, shape), int(rng.integers(-len(shape), len(shape)))
    op = f"{kind}Normalization"

    def weights(count, size=shape[1]):
        return [Const(rng.uniform(0.5, 2, size), np.float32) for _ in range(count)]

    match kind:
        case "Batch":
            training = {"training_mode": 1, "outputs": 3, "momentum": 0.7} if seed % 2 else {}
            return single(op, x, *weights(4), epsilon=0.1, **training)
        case "Layer":
            return single(op, x, *weights(seed % 2 + 1, shape[axis:]), axis=axis, epsilon=0.1, outputs=3)
        case "RMS":
            return single(op, x, *weights(1, shape[axis:]), axis=axis, epsilon=0.1, opset=23)
        case "Instance":
            return single(op, x, *weights(2), epsilon=0.1)
        case "Group":
            return single(op, x, *weights(2), epsilon=0.1, num_groups=2)
        case "Lp":
            return single(op, x, axis=axis, p=seed % 2 + 1)
    return single(op, x, axes=[0, *range(2, len(shape))])


@pytest.mark.parametrize("kind", OPS)
def test_random_graphs(kind):
    for seed in range(25):
        check(random_normalization(kind, seed), **CLOSE)


@pytest.mark.parametrize("kind", ["Batch", "Layer"])
def test_on_the_device(kind):
    check_device(random_normalization(kind, 4), **CLOSE)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 9])
def test_local_response(size):
    x = random_array(np.random.default_rng(size), (2, 6, 3, 4))
    padded = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), (0, 0), (0, 0)])
    squares = sum(padded[:, start : start + 6] for start in range(size))
    net = single("LRN", x, size=size, alpha=0.5, beta=0.6, bias=2.0)
    assert_matches(net.run_numpy(), [x / (2 + 0.5 / size * squares) ** 0.6])


def test_older_meanings():
    rng = np.random.default_rng(0)
    x = random_array(rng, (2, 4, 3))
    scale, bias = random_array(rng, (2, 2))
    by_channel = single("GroupNormalization", x, scale.repeat(2), bias.repeat(2), num_groups=2)
    by_group = single("GroupNormalization", x, scale, bias, num_groups=2, opset=18)
    assert_matches(by_group.run_numpy(), by_channel.run_onnxruntime())
    check(single("BatchNormalization", x, *np.abs(random_array(rng, (4, 4, 3))), spatial=0, opset=7))


def test_a_large_mean_does_not_swamp_the_variance():
    x = random_array(np.random.default_rng(0), (3, 64)) + 3000
    exact = (x - x.mean(1, np.float64, keepdims=True)) / x.std(1, np.float64, keepdims=True)
    net = single("LayerNormalization", x, Const(np.ones(64), np.float32))
    check_device(net, expected=[exact.astype(np.float32)], atol=2e-3)


@pytest.mark.parametrize("kind", ["Lp", "Layer", "RMS", "Instance"])
def test_squares_beyond_half_precision(kind):
    x = random_array(np.random.default_rng(0), (2, 3, 50)) * 400
    ones = {"Lp": [], "Instance": [np.ones(3)] * 2}.get(kind, [np.ones(50)])
    net = single(f"{kind}Normalization", x, *(Const(each, np.float32) for each in ones), opset=23)
    assert_matches(net.run_device(precision="fp16"), net.run_onnxruntime(), 1e-2, 2e-3)


@pytest.mark.parametrize("channels", [3, pytest.param(6, marks=pytest.mark.slow)])
def test_spare_lanes_take_no_part(channels):
    rng = np.random.default_rng(channels)
    net = Net()
    y = net.op("Conv", random_array(rng, (1, 2, 4, 5)), Const(random_array(rng, (channels, 2, 1, 1))))
    y = net.op("LRN", net.op("LpNormalization", y, axis=1), size=3, alpha=0.5)
    y = net.op("GroupNormalization", y, *map(Const, random_array(rng, (2, channels))), num_groups=3)
    net.op("Conv", y, Const(random_array(rng, (2, channels, 1, 1))))
    check_device(net, **CLOSE)


def test_bad_nodes_are_refused():
    x, three = np.ones((1, 4, 2), np.float32), np.ones(3, np.float32)
    for net, cause in [
        (single("BatchNormalization", x, *[three] * 4), "scale has shape"),
        (single("LayerNormalization", x, three), "broadcast"),
        (single("LayerNormalization", x, three, axis=3), "axis"),
        (single("GroupNormalization", x, three, three, num_groups=3), "groups"),
        (single("LpNormalization", x.astype(np.int32)), "floating"),
    ]:
        with pytest.raises(ModelError, match=cause):
            net.run_numpy()
