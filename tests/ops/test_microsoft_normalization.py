"""The normalisations that ONNX Runtime's optimisers write."""

import numpy as np
import pytest

from clinfer.errors import InputError
from clinfer.passes import optimise
from tests.support.graphs import (
    Const,
    Net,
    assert_matches,
    check,
    check_device,
    microsoft,
    random_array,
    single,
)
from tests.support.kernels import network_of, normal


@pytest.mark.parametrize("op", ["SimplifiedLayerNormalization", "LayerNormalization"])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("stash_type", [None, 0, 1])
def test_layer_normalizations_of_old_opsets(op, axis, stash_type):
    rng = np.random.default_rng(1)
    x = random_array(rng, (2, 3, 5)) + 1
    scale = Const(random_array(rng, x.shape[axis:]))
    outputs = 1 if stash_type == 0 else 3 if op == "LayerNormalization" else 2
    check(single(op, x, scale, opset=12, outputs=outputs, axis=axis, epsilon=0.1, stash_type=stash_type))


def test_the_old_layer_normalization_gives_the_type_of_its_scale():
    rng = np.random.default_rng(2)
    x, scale = random_array(rng, (3, 5), np.float16), random_array(rng, 5)
    expected = single("LayerNormalization", x.astype(np.float32), scale).run_onnxruntime()
    assert_matches(single("LayerNormalization", x, scale, opset=12).run_numpy(), expected)


@pytest.mark.parametrize("op", ["LayerNormalization", "RMSNormalization", "GroupNormalization"])
def test_stash_type_zero_is_the_default(op):
    rng = np.random.default_rng(3)
    x, *vectors = (random_array(rng, shape) for shape in [(2, 4, 4), 4, 4])
    operands = [x, *vectors[: 1 if op == "RMSNormalization" else 2]]
    groups = 2 if op == "GroupNormalization" else None
    expected = single(op, *operands, opset=23, num_groups=groups).run_onnxruntime()
    assert_matches(single(op, *operands, opset=23, num_groups=groups, stash_type=0).run_numpy(), expected)


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
@pytest.mark.parametrize(
    "shapes", [[(2, 3, 6), (2, 3, 6)], [(2, 3, 6), (1, 3, 6)], [(2, 3, 6), (3, 6)], [(3, 6), (3, 6)]]
)
@pytest.mark.parametrize("optional", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_skip_normalizations(op, shapes, optional, dtype):
    rng = np.random.default_rng(4)
    count = 1 if not optional else 3 if op == "SkipLayerNormalization" else 2
    operands = [random_array(rng, shape, dtype) for shape in [*shapes, *[6] * count]]
    net = microsoft(op, *operands, outputs=4, epsilon=0.1 if optional else None)
    check(net, **({"rtol": 4e-3, "atol": 4e-3} if dtype == np.float16 else {}))


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_the_sum_joins_the_product_before_it(op):
    rng, net = np.random.default_rng(5), Net()
    x = net.name(normal(rng, 2, 3, 8))
    operands = net.op("MatMul", x, Const(normal(rng, 8, 8))), x, *map(Const, normal(rng, 2, 8))
    y, _, _, total = net.op(op, *operands, outputs=4, domain="com.microsoft")
    assert [layer.kind for layer in optimise(network_of(net, (y, total))).layers] == ["MatMul", "Normalize"]


def embedding_operands(rng, has_segments, has_mask, table):
    """`table` makes an array of a shape."""
    ids, segment_ids = (rng.integers(0, count, (3, 5), np.int32) for count in (11, 2))
    mask = (np.arange(5) < [[5], [2], [0]]).astype(np.int32) if has_mask else None
    words, positions, segments, gamma, beta = map(Const, map(table, [(11, 6), (7, 6), (2, 6), 6, 6]))
    if not has_segments:
        segment_ids = segments = None
    return [ids, segment_ids, words, positions, segments, gamma, beta, mask]


@pytest.mark.parametrize("has_segments", [False, True])
@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("position_rows", [None, 1, 3])
def test_embedding(has_segments, has_mask, position_rows):
    rng = np.random.default_rng(6)
    operands = embedding_operands(rng, has_segments, has_mask, lambda shape: random_array(rng, shape))
    positions = position_rows and rng.integers(0, 7, (position_rows, 5), np.int32)
    net = microsoft(
        "EmbedLayerNormalization", *operands, positions, outputs=3, epsilon=0.1, mask_index_type=1
    )
    (check_device if has_segments and has_mask and not position_rows else check)(net)


@pytest.mark.parametrize("wrong", [-1, 11])
def test_a_word_outside_the_table_is_an_error(wrong):
    rng = np.random.default_rng(7)
    operands = embedding_operands(rng, True, True, lambda shape: random_array(rng, shape))
    operands[0][1, 2] = wrong
    with pytest.raises(InputError, match="out of range"):
        microsoft("EmbedLayerNormalization", *operands).run_numpy()


@pytest.mark.parametrize("has_segments", [False, True])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_quantized_embedding(has_segments, dtype):
    rng = np.random.default_rng(8)
    operands = embedding_operands(rng, has_segments, True, lambda shape: random_array(rng, shape, dtype))
    for settings in (rng.uniform(0.01, 0.02, 5).astype(np.float32), random_array(rng, 5, dtype)):
        operands += [table and Const(setting) for table, setting in zip(operands[2:7], settings)]
    check(microsoft("QEmbedLayerNormalization", *operands, outputs=2, epsilon=0.1))


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("activation", [0, 1])
@pytest.mark.parametrize("skip_shape", [None, (2, 6, 3, 5), (2, 6, 1, 1), (2, 6)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_group_norm(channels_last, activation, skip_shape, dtype):
    def laid_out(x):
        return (np.moveaxis(x, 1, -1) if channels_last else x).astype(dtype)

    rng = np.random.default_rng(9)
    x, (gamma, beta), extra = random_array(rng, (2, 6, 3, 5), dtype), normal(rng, 2, 6), []
    total = x.astype(np.float64)
    if skip_shape:
        skip, bias = random_array(rng, skip_shape, dtype), random_array(rng, 6, dtype)
        total += skip if skip.ndim == 4 else skip[..., None, None]
        total += bias[:, None, None] * activation
        extra = [laid_out(skip), bias if activation else None]
    groups = total.reshape(2, 3, -1)
    unit = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 0.1)
    y = unit.reshape(x.shape) * gamma[:, None, None] + beta[:, None, None]
    expected = [y / (1 + np.exp(-y)) if activation else y, total][: 2 if extra else 1]
    settings = {"activation": activation, "channels_last": channels_last, "groups": 3, "epsilon": 0.1}
    op = "SkipGroupNorm" if extra else "GroupNorm"
    net = microsoft(op, laid_out(x), gamma, beta, *extra, outputs=len(expected), **settings)
    assert_matches(net.run_numpy(), list(map(laid_out, expected)), atol=4e-3 if dtype == np.float16 else None)
