"""A node may name optional outputs that nothing reads."""

import numpy as np
import pytest

from tests.support.graphs import Const, assert_matches, check, check_device, microsoft, random_array, single

RNG = np.random.default_rng(0)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def floats(*shape):
    return random_array(RNG, shape)


def statistics(*shape):
    return [Const(RNG.uniform(0.5, 2, shape), np.float32) for _ in range(4)]


X, ROWS, HEADS = floats(2, 3, 4, 5) * 3 + 5, floats(1, 3, 16), floats(1, 2, 3, 8)
IDS, ONE, ZERO = np.int32([[1, 0, 2]]), np.float32(0.1), np.uint8(0)
GROUPED = ROWS, ROWS, ROWS, None, None, np.int32([2]), Const(3, np.int32)
NODES = {
    "BatchNormalization 7": single("BatchNormalization", X, *statistics(3), outputs=5, opset=7),
    "BatchNormalization 9": single("BatchNormalization", X, *statistics(3), outputs=5, opset=13),
    "BatchNormalization 15": single("BatchNormalization", X, *statistics(3), outputs=3, training_mode=1),
    "Dropout 7": single("Dropout", X, outputs=2, opset=7),
    "Dropout 13": single("Dropout", X, outputs=2),
    "MaxPool": single("MaxPool", X, kernel_shape=[2, 2], outputs=2, opset=8),
    "LayerNormalization": single("LayerNormalization", X, floats(5), outputs=3),
    "SimplifiedLayerNormalization": single("SimplifiedLayerNormalization", X, floats(5), outputs=2),
    **{
        op: single(op, ROWS, floats(1, 2 * gates, 16), floats(1, 2 * gates, 2), hidden_size=2, outputs=count)
        for op, gates, count in [("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)]
    },
    "SoftmaxCrossEntropyLoss": single("SoftmaxCrossEntropyLoss", floats(2, 3), np.int64([2, 0]), outputs=2),
    "Attention": single("Attention", HEADS, HEADS, HEADS, outputs=4, opset=23),
    "SkipLayerNormalization": microsoft("SkipLayerNormalization", ROWS, ROWS, floats(16), outputs=4),
    "SkipSimplified": microsoft("SkipSimplifiedLayerNormalization", ROWS, ROWS, floats(16), outputs=4),
    "EmbedLayerNormalization": microsoft(
        "EmbedLayerNormalization", IDS, None, floats(3, 4), floats(3, 4), None, *floats(2, 4), outputs=3
    ),
    "Attention of Microsoft": microsoft(
        "Attention", ROWS, floats(16, 48), floats(48), num_heads=2, outputs=2
    ),
    "QAttention": microsoft(
        "QAttention",
        random_array(RNG, (1, 3, 16), np.uint8) // 64,
        random_array(RNG, (16, 48), np.uint8) // 64,
        floats(48),
        ONE,
        ONE,
        num_heads=2,
        outputs=2,
    ),
    "MultiHeadAttention": microsoft("MultiHeadAttention", ROWS, ROWS, ROWS, num_heads=2, outputs=3),
    "GroupQueryAttention": microsoft("GroupQueryAttention", *GROUPED, num_heads=2, kv_num_heads=2, outputs=4),
}


@pytest.mark.parametrize("name", NODES)
def test_the_first_output_alone_is_read(name):
    check(NODES[name], NODES[name].nodes[0].output[0], **CLOSE)


def test_an_old_batch_normalization_that_names_its_statistics_takes_them_from_the_batch():
    check_device(NODES["BatchNormalization 7"], **CLOSE)


def test_statistics_for_each_element():
    scale, bias, *_ = operands = statistics(3, 4, 5)
    net = single("BatchNormalization", X, *operands, spatial=0, outputs=5, opset=7)
    expected = (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5) * scale.array + bias.array
    assert_matches(net.run_numpy()[:1], [expected], **CLOSE)


def test_outside_training_mode_the_running_statistics_stay():
    operands = statistics(3)
    (y,) = single("BatchNormalization", X, *operands).run_onnxruntime()
    net = single("BatchNormalization", X, *operands, outputs=3)
    assert_matches(net.run_numpy(), [y, operands[2].array, operands[3].array], **CLOSE)
