"""ONNX Runtime's fused activations, products and convolutions.

One that its CPU provider lacks is compared with the standard operators that it stands for.
"""

import itertools

import numpy as np
import pytest

from clinfer import InferenceSession
from clinfer.errors import ModelError, UnsupportedError
from tests.support.graphs import Const, Net, assert_matches, check, microsoft, single
from tests.support.kernels import normal


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def standard(op, *operands, **attributes):
    return single(op, *operands, **attributes).run_onnxruntime()[0]


def test_the_gelu_family(rng):
    x, bias, w = normal(rng, 2, 3, 8) * 3, normal(rng, 8), normal(rng, 8, 8)
    for op, *operands in [("Gelu",), ("FastGelu",), ("FastGelu", bias), ("BiasGelu", bias), ("QuickGelu",)]:
        check(microsoft(op, x, *operands))
    check(microsoft("QuickGelu", x, alpha=0.7))
    left, right = np.split(x + bias, 2, axis=2)
    assert_matches(microsoft("BiasSplitGelu", x, bias).run_numpy(), [left * standard("Gelu", right)])
    for extra in ([], [bias]):
        expected = microsoft("FastGelu", x @ w, *extra).run_onnxruntime()
        assert_matches(microsoft("GemmFastGelu", x, w, *extra).run_numpy(), expected)


def test_bias_add(rng):
    (x, skip), bias = normal(rng, 2, 2, 3, 5), normal(rng, 5)
    assert_matches(microsoft("BiasAdd", x, bias, skip).run_numpy(), [x + bias + skip])


@pytest.mark.parametrize(
    ("axis", "inner", "shape"),
    [(3, 1, (2, 1, 1, 5)), (-1, 0, (1, 3, 4, 5)), (2, 1, (2, 1, 4, 5)), (1, 0, (3, 4, 5))],
)
def test_bias_softmax(rng, axis, inner, shape):
    x, bias = normal(rng, 2, 3, 4, 5), normal(rng, *shape)
    expected = standard("Softmax", x + bias, axis=axis, opset=11)
    assert_matches(
        microsoft("BiasSoftmax", x, bias, axis=axis, is_inner_broadcast=inner).run_numpy(), [expected]
    )


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, None) for name in (None, "Relu", "Tanh", "Sigmoid", "HardSwish")),
        ("LeakyRelu", [0.3]),
        ("Clip", [-0.5, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
@pytest.mark.parametrize("inputs", [2, 3, 4])
def test_fused_conv(rng, activation, parameters, inputs):
    operands = (
        normal(rng, 2, 4, 7, 6),
        Const(normal(rng, 6, 2, 3, 2)),
        normal(rng, 6),
        normal(rng, 2, 6, 4, 5),
    )
    window = {
        "group": 2,
        "strides": [2, 1],
        "dilations": [1, 2],
        "pads": [1, 0, 1, 1],
        "kernel_shape": [3, 2],
    }
    check(
        microsoft(
            "FusedConv", *operands[:inputs], activation=activation, activation_params=parameters, **window
        )
    )


@pytest.mark.parametrize("plane", [(7,), (7, 6)])
def test_channels_last_conv(rng, plane):
    x, w, bias = normal(rng, 2, 4, *plane), normal(rng, 6, 2, *(3, 2)[: len(plane)]), normal(rng, 6)
    window = {"group": 2, "auto_pad": "SAME_LOWER", "strides": [2] * len(plane)}
    net = microsoft("NhwcConv", np.moveaxis(x, 1, -1), np.moveaxis(w, 1, -1), bias, **window)
    assert_matches(net.run_numpy(), [np.moveaxis(standard("Conv", x, w, bias, **window), 1, -1)])


@pytest.mark.parametrize(
    ("activation", "names"),
    [
        *((name, []) for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
        *((name, ["alpha"]) for name in ("LeakyRelu", "Elu", "ThresholdedRelu")),
        *((name, ["alpha", "beta"]) for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")),
        ("Selu", ["alpha", "gamma"]),
    ],
)
def test_fused_gemm(rng, activation, names):
    settings = {f"activation_{name}": value for name, value in zip(names, (0.3, 0.6))}
    a, b, c = normal(rng, 4, 3), normal(rng, 5, 4), normal(rng, 5)
    check(
        microsoft(
            "FusedGemm", a, b, c, activation=activation, alpha=0.5, beta=2.0, transA=1, transB=1, **settings
        )
    )
    check(microsoft("FusedGemm", a.T, b.T, activation=activation, **settings))


@pytest.mark.parametrize("flags", list(itertools.product([0, 1], repeat=4)))
def test_fused_matmul(rng, flags):
    def stored(x, matrix, batch):
        x = x.swapaxes(2, 3) if matrix else x
        return np.moveaxis(x, 2, 0) if batch else x

    a, b = stored(normal(rng, 2, 3, 4, 5), *flags[:2]), stored(normal(rng, 2, 3, 5, 6), *flags[2:])
    settings = dict(zip(["transA", "transBatchA", "transB", "transBatchB"], flags))
    check(microsoft("FusedMatMul", a, b, alpha=0.3, **settings))


@pytest.mark.parametrize("op", ["FusedMatMul", "TransposeMatMul"])
@pytest.mark.parametrize("shapes", [[(4,), (2, 3, 4)], [(2, 4, 3), (4,)], [(2, 1, 4, 3), (3, 5, 4)]])
def test_fused_matmul_broadcasts_and_takes_vectors(rng, op, shapes):
    """Against NumPy, since ONNX Runtime misreads a transposed batch before a vector."""
    operands = [normal(rng, *shape) for shape in shapes]
    expected = np.matmul(*(x.mT if x.ndim > 1 else x for x in operands))
    assert_matches(microsoft(op, *operands, transA=1, transB=1).run_numpy(), [expected])


def test_a_wrong_activation_is_named(rng):
    x = normal(rng, 1, 1, 2, 2)
    with pytest.raises(UnsupportedError, match="the activation 'Softmax'"):
        microsoft("FusedConv", x, x, activation="Softmax").run_numpy()
    with pytest.raises(ModelError, match="takes 2 activation_params, not 1"):
        microsoft("FusedConv", x, x, activation="Clip", activation_params=[0.0]).run_numpy()
    with pytest.raises(ModelError, match="'Relu' takes no beta"):
        microsoft("FusedGemm", x[0, 0], x[0, 0], activation="Relu", activation_beta=1.0).run_numpy()


def test_a_model_laid_out_for_one_cpu_is_told_how_to_be_saved(rng):
    net = Net()
    net.op("ReorderInput", normal(rng, 1, 8, 2, 2), domain="com.microsoft.nchwc")
    with pytest.raises(UnsupportedError, match=r"nchwc\.ReorderInput.*save it at the extended level"):
        InferenceSession(net.model()).run(None, net.feeds)
