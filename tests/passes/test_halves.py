"""A float16 model's inner values are float32, while its weights, inputs and outputs stay halves."""

import numpy as np
import pytest
from onnx import numpy_helper

from clinfer.passes import optimise
from tests.support.graphs import Const, Net, assert_matches, check_device
from tests.support.kernels import engine_for, network_of
from tests.support.numpy_target import on_numpy


def drawn(rng, *shape, size=1):
    return np.float16(size * rng.standard_normal(shape))


def half(value):
    return Const(value, np.float16)


def run(net, *outputs):
    return on_numpy(net.model(*outputs), passes=True)[1](net.feeds)


def spelled_norm(net, x):
    centred = net.op("Sub", x, net.op("ReduceMean", x, [-1]))
    variance = net.op("ReduceMean", net.op("Pow", centred, half(2)), [-1])
    return net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, half(1e-5))))


# Each takes [2, 4, 8, 8] of squares, which are mostly beyond a half's range.
READERS = {
    "norm": lambda net, rng, y: spelled_norm(net, y),
    "LayerNormalization": lambda net, rng, y: net.op("LayerNormalization", y, Const(drawn(rng, 8))),
    "MatMul": lambda net, rng, y: net.op("MatMul", y, Const(drawn(rng, 8, 8))),
    "Conv": lambda net, rng, y: net.op("Conv", y, Const(drawn(rng, 4, 4, 3, 3))),
    "MaxPool": lambda net, rng, y: net.op("MaxPool", y, kernel_shape=[2, 2]),
    "AveragePool": lambda net, rng, y: net.op("AveragePool", y, kernel_shape=[2, 2]),
    "ReduceSum": lambda net, rng, y: net.op("ReduceSum", y, [1]),
    "Clip": lambda net, rng, y: net.op("Clip", y, half(1)),
    "Concat": lambda net, rng, y: net.op("Concat", y, drawn(rng, 2, 4, 8, 8), axis=1),
    "Gather": lambda net, rng, y: net.op("Gather", y, np.array([3, 0]), axis=2),
    "CumSum": lambda net, rng, y: net.op("CumSum", y, Const(3)),
    "Resize": lambda net, rng, y: net.op("Resize", y, None, Const([1, 1, 2, 2], np.float32), mode="linear"),
    "ScatterND": lambda net, rng, y: net.op(
        "ScatterND", drawn(rng, 3, 4, 8, 8), np.array([[2], [2]]), y, reduction="add"
    ),
}


def overflowing(reader, dtype):
    rng, net = np.random.default_rng(0), Net()
    x = net.name(drawn(rng, 2, 4, 8, 8, size=900))
    y = READERS[reader](net, rng, net.op("Mul", x, x))
    net.op("Mul", y, half(1 if "norm" in reader.lower() else 2**-12))
    if dtype == np.float32:
        net.feeds = {name: x.astype(dtype) if x.dtype == np.float16 else x for name, x in net.feeds.items()}
        for stored in net.initializers:
            if (array := numpy_helper.to_array(stored)).dtype == np.float16:
                stored.CopyFrom(numpy_helper.from_array(array.astype(dtype), stored.name))
    return net


@pytest.mark.parametrize("reader", READERS)
def test_nothing_overflows_between_operators(reader):
    (wide,) = overflowing(reader, np.float32).run_onnxruntime()
    assert_matches(run(overflowing(reader, np.float16)), [np.float16(wide)], 1e-3, 1e-3)


@pytest.mark.parametrize(
    "reader", [pytest.param(x, marks=[pytest.mark.slow] * (x != "norm")) for x in READERS]
)
def test_nothing_overflows_on_the_device(reader):
    (wide,) = overflowing(reader, np.float32).run_onnxruntime()
    check_device(overflowing(reader, np.float16), expected=[np.float16(wide)], rtol=1e-3, atol=1e-3)


def test_an_output_that_overflows_does_not_spoil_its_readers():
    net, x = Net(), np.float16([3, 300])
    square = net.op("Mul", x, x)
    assert_matches(run(net, square, net.op("Sqrt", square)), [np.float16([9, np.inf]), x], 0)


def test_casts_and_steps_read_a_halfs_digits():
    net, x = Net(), np.float16([2.236, 1.001, 300, 301])
    square, exact = net.op("Mul", x, x), np.float32(x) ** 2
    rounded = np.float32([5, np.float16(exact[1]), *exact[2:]])
    outputs = {
        net.op("Cast", square, to=1): rounded,
        net.op("Equal", square, half(5)): rounded == 5,
        net.op("ArgMax", square): np.array([3]),
        net.op("IsInf", square): exact > 65504,
        net.op("Cast", net.op("Cast", exact, to=10), to=1): np.where(exact > 65504, np.inf, rounded),
    }
    assert_matches(run(net, *outputs), list(outputs.values()), 0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("rows", [1, 24])
def test_weights_stay_at_two_bytes(rows, precision):
    rng, net = np.random.default_rng(0), Net()
    y = net.op("Gather", Const(drawn(rng, 256, 256)), rng.integers(0, 256, rows))
    for _ in range(2):
        y = net.op("MatMul", spelled_norm(net, y), net.op("Transpose", Const(drawn(rng, 256, 256))))
    engine = engine_for("desktop", precision=precision)
    plan = engine.schedule(network_of(net, ())).plan
    assert sum(x.nbytes for x in plan.allocations if x.role == "weights") < 2.1 * 3 * 256 * 256


def test_attention_is_fused_and_its_projections_merged():
    rng, net = np.random.default_rng(0), Net()
    x = net.name(drawn(rng, 1, 6, 16))

    def heads(order):
        y = net.op("Add", net.op("MatMul", x, Const(drawn(rng, 16, 16, size=0.3))), Const(drawn(rng, 16)))
        return net.op("Transpose", net.op("Reshape", y, [1, 6, 2, 8]), perm=order)

    scores = net.op("Mul", net.op("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), half(0.35))
    net.op("Transpose", net.op("MatMul", net.op("Softmax", scores), heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    assert [layer.kind for layer in optimise(network_of(net, ())).layers] == ["MatMul", "Attention"]
    assert_matches(run(net), net.run_onnxruntime(), atol=4e-3)
