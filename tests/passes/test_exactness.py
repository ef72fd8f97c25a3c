"""No rewrite changes a result that the plain computation gives exactly."""

import numpy as np
import pytest
from onnx import helper

from clinfer.passes import optimise
from tests.support.graphs import Const, Net, assert_matches, check_device
from tests.support.kernels import network_of, normal
from tests.support.numpy_target import on_numpy

DIVISORS = np.float32([41, 47, 55, 61, 82, 83, 94, 97])


def number(value):
    return Const(value, np.float32)


def assert_exact(net, *outputs):
    actual = on_numpy(net.model(*outputs), passes=True)[1](net.feeds)
    for got, wanted in zip(actual, net.run_onnxruntime(*outputs), strict=True):
        np.testing.assert_array_equal(got, wanted)


def product(net, op, x, weights):
    if op == "Conv":
        y = net.op(op, x.T[None, :, :, None], Const(weights.T[:, :, None, None]))
        return net.op("Transpose", y, perm=[0, 3, 2, 1])
    return net.op(op, x, Const(weights))


def whole_quotients(net, op="MatMul"):
    x = np.float32(np.random.default_rng(0).integers(0, 9, (64, 8))) * DIVISORS
    return net.op("Div", product(net, op, x, np.eye(8, dtype=np.float32)), Const(DIVISORS))


def trained_quotients(net, op="MatMul"):
    """Each row picks one row of the weights, the first of which is the divisor."""
    weights = normal(np.random.default_rng(0), 1, 200) * np.float32([[1], [2], [4]])
    return net.op("Div", product(net, op, np.eye(3, dtype=np.float32), weights), Const(weights[0]))


def in_a_later_plan(net, y):
    return net.op("Floor", net.op("Compress", y, np.ones(3, bool), axis=0))


def in_a_branch(net, y):
    def branch(op):
        output = helper.make_tensor_value_info(op, 1, None)
        return helper.make_graph([helper.make_node(op, [y], [op])], op, [], [output])

    holds = net.op("Less", net.op("ReduceSum", y, keepdims=0), number(1e9))
    return net.op("If", holds, then_branch=branch("Floor"), else_branch=branch("Ceil"))


STEPS = {
    "Floor": lambda net, y: net.op("Floor", y),
    "Ceil": lambda net, y: net.op("Ceil", y),
    "Round": lambda net, y: net.op("Round", net.op("Mul", y, number(1.5))),
    "Cast": lambda net, y: net.op("Cast", y, to=6),
    "Equal": lambda net, y: net.op("Equal", y, number(1)),
    "Sign": lambda net, y: net.op("Sign", net.op("Sub", y, number(1))),
    "Mod": lambda net, y: net.op("Mod", y, number(1), fmod=1),
    "ArgMin": lambda net, y: net.op("ArgMin", y, axis=-1),
    "TopK": lambda net, y: net.op("TopK", y, [4], largest=0, outputs=2)[1],
    "QuantizeLinear": lambda net, y: net.op("QuantizeLinear", y, number(2 / 3), Const(0, np.uint8)),
    "behind a reduction": lambda net, y: net.op("Floor", net.op("ReduceMin", y, [-1])),
    "behind a product": lambda net, y: net.op(
        "Floor", net.op("MatMul", np.eye(3, dtype=np.float32), net.op("Slice", y, [0], [3], [-2]))
    ),
    "in a later plan": lambda net, y: in_a_later_plan(net, net.op("Flatten", y, axis=-1)),
    "in a branch": in_a_branch,
}


@pytest.mark.parametrize("op", ["MatMul", "Gemm", "Conv"])
@pytest.mark.parametrize("quotients", [whole_quotients, trained_quotients])
@pytest.mark.parametrize("step", STEPS)
def test_a_step_sees_the_plain_quotient(step, quotients, op):
    net = Net()
    assert_exact(net, STEPS[step](net, quotients(net, op)))


def test_whole_weights_are_never_scaled_inexactly():
    rng, net = np.random.default_rng(0), Net()
    a, b = np.float32(rng.integers(1, 99, (2, 64)))
    zeros = net.op("MatMul", np.stack([a, b, a + b], 1), number([[1], [1], [-1]]))
    assert_exact(net, net.op("MatMul", net.op("Mul", zeros, number(0.1)), Const(normal(rng, 1, 5))))


def test_biases_are_added_in_their_order():
    net = Net()
    y = net.op("MatMul", np.float32([[1], [2]]), number([[2**-20]]))
    assert_exact(net, net.op("Add", net.op("Add", y, number(100)), number(-99)))


@pytest.mark.parametrize(
    ("size", "weight", "factors"),
    [
        (1e30, 1e-30, [[1, 1e-20]]),
        (1e-30, 1e37, [[1, 1e3]]),
        (1, 1e10, [1e30, 1e-30]),
        (np.inf, 1e-30, [[1, 1e-20]]),
    ],
)
def test_factors_neither_push_weights_out_of_range_nor_hide_an_overflow(size, weight, factors):
    rng, net = np.random.default_rng(0), Net()
    y = net.op("MatMul", np.full((3, 1), size, np.float32), number(weight * rng.uniform(1, 2, (1, 2))))
    for factor in factors:
        y = net.op("Mul", y, number(factor))
    net.op("MatMul", net.op("Slice", y, [1], [2], [1]), Const(normal(rng, 1, 4)))
    np.testing.assert_allclose(on_numpy(net.model(), passes=True)[1](net.feeds), net.run_onnxruntime(), 1e-5)


def test_factors_that_keep_attention_in_range_stay_where_they_are():
    rng, net = np.random.default_rng(0), Net()
    q, k = (net.op("Mul", normal(rng, 1, 2, 5, 8) * 1e25, number(1e-25)) for _ in range(2))
    scores = net.op("MatMul", q, net.op("Transpose", k, perm=[0, 1, 3, 2]))
    net.op("MatMul", net.op("Softmax", scores), normal(rng, 1, 2, 5, 8))
    actual = on_numpy(net.model(), passes=True)[1](net.feeds)
    np.testing.assert_allclose(actual, net.run_onnxruntime(), atol=1e-5, equal_nan=False)


def test_a_classifiers_batch_norms_are_folded():
    rng, net = np.random.default_rng(0), Net()
    y = net.name(normal(rng, 2, 8, 6, 6))
    for activation in ("Relu", "LeakyRelu", "HardSwish"):
        inner = net.op("Conv", y, Const(normal(rng, 8, 8, 3, 3)), pads=[1] * 4)
        inner = net.op("BatchNormalization", inner, *(Const(abs(normal(rng, 8)) + 0.1) for _ in range(4)))
        y = net.op(activation, net.op("Add", inner, y))
    net.op("ArgMax", net.op("MatMul", net.op("Flatten", y), Const(normal(rng, 288, 10))), axis=1)
    convolutions = [x for x in optimise(network_of(net, ())).layers if x.kind == "Conv"]
    assert [layer.scale is not None for layer in convolutions] == [True] * 3


def test_on_the_device():
    net = Net()
    flat = np.arange(1, 65, dtype=np.float32).reshape(1, 64, 1, 1) * np.ones((9, 41), np.float32)
    means = (
        net.op("AveragePool", flat, kernel_shape=[1, 41]),
        net.op("AveragePool", flat, kernel_shape=[7, 7], pads=[3] * 4),
    )
    outputs = [net.op("Floor", y) for y in (whole_quotients(net), trained_quotients(net, "Conv"), *means)]
    check_device(net, *outputs, rtol=0)


def test_a_rows_divisor_is_not_inverted_before_a_step_in_another_layer():
    net, sizes = Net(23), np.arange(1, 129, dtype=np.float32)[:, None]
    x, ones = net.name(sizes * np.eye(1, 8, dtype=np.float32)), np.ones(8, np.float32)
    shares = net.op("Div", x, net.op("ReduceSum", x, [1]))
    units = net.op("RMSNormalization", sizes * ones, Const(ones), epsilon=0.0)
    outputs = [net.op("Floor", net.op("ReduceMax", y, [1])) for y in (shares, units)]
    assert_matches(net.run_device(*outputs), [np.ones_like(sizes)] * 2, 0)


def test_a_loops_next_trip_sees_the_plain_quotient():
    net, inner = Net(), Net()
    carried = helper.make_tensor_value_info("carried", 1, None)
    weights = normal(np.random.default_rng(0), 1, 200)
    y = inner.op("Div", inner.op("MatMul", "x0", Const(weights)), Const(weights))
    scalars = [helper.make_tensor_value_info(name, code, []) for name, code in (("trip", 7), ("goes", 9))]
    results = [helper.make_tensor_value_info(name, 1, None) for name in (y, inner.op("Floor", "carried"))]
    body = helper.make_graph(
        inner.nodes,
        "body",
        [*scalars, carried],
        [scalars[1], *results],
        inner.initializers,
    )
    net.name(np.ones((2, 1), np.float32))
    start = np.zeros((2, 200), np.float32)
    assert_exact(net, net.op("Loop", np.array(2), None, start, body=body, outputs=2)[1])
