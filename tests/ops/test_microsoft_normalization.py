"""The normalisations that ONNX Runtime's optimisers write."""

import numpy as np
import pytest

from tests.support.graphs import Const, assert_matches, check, microsoft, random_array, single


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
