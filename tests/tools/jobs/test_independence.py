"""The proof that a job's files may share a batch, on seeded random graphs, against onnxruntime."""

import numpy as np
import pytest

from clinfer.engine import builtin
from clinfer.loader import load_graph
from clinfer.tools.jobs.independence import UnprovedError, prove_independent
from tests.support.free_graphs import with_free_axes
from tests.support.graphs import Const, Net, random_array, run_onnxruntime

SIDE, FILES = 4, 4  # equal, so that one axis can pass for another
SHAPE = (SIDE, SIDE, SIDE)


def weight(rng, *shape):
    return Const(random_array(rng, shape))


def count(net, x):
    return net.op("Squeeze", net.op("Shape", x, end=1))


def places(net, x):
    return net.op("Range", Const(0, np.int64), count(net, x), Const(1, np.int64))


def per_file(net, values):
    return net.op("Reshape", values, [-1, 1, 1, 1])


def gathered_flat(net, rng, x):
    """As exporters index a padding mask."""
    first = net.op("Mul", per_file(net, places(net, x)), [SIDE**3])
    indices = net.op("Add", first, Const(rng.integers(0, SIDE**3, SHAPE)))
    return net.op("Gather", net.op("Reshape", x, [-1]), indices)


def recurrent(net, rng, x, order):
    steps = net.op("Transpose", net.op("Reshape", x, [-1, SIDE**2, SIDE]), perm=order)
    y = net.op("GRU", steps, weight(rng, 1, 12, 4), weight(rng, 1, 12, 4), hidden_size=4)
    return net.op("Reshape", net.op("Transpose", net.op("Squeeze", y, [1]), perm=order), [-1, *SHAPE])


def axis(rng):
    return int(rng.integers(1, 4))


def flipped(net, x, along):
    return net.op("Slice", x, [-1], [-(2**62)], [along], [-1])


def shifted(net, x, along, mode="constant"):
    padded = net.op("Pad", x, [1, 0], None, [along], mode=mode)
    return net.op("Slice", padded, [0], [-1], [along])


def with_token(net, rng, x):
    token = net.op(
        "Expand", weight(rng, 1, 1, SIDE, SIDE), net.op("Shape", net.op("Slice", x, [0], [1], [1]))
    )
    return net.op("Slice", net.op("Concat", net.op("Neg", token), x, axis=1), [0], [SIDE], [1])


APART = [
    lambda net, rng, x: net.op("Conv", x, weight(rng, SIDE, SIDE, 3, 3), pads=[1] * 4),
    lambda net, rng, x: net.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
    lambda net, rng, x: net.op("MatMul", x, weight(rng, SIDE, SIDE)),
    lambda net, rng, x: net.op("MatMul", weight(rng, SIDE, SIDE), x),
    lambda net, rng, x: net.op("Tanh", net.op("MatMul", x, x)),
    lambda net, rng, x: net.op("Softmax", x, axis=axis(rng)),
    lambda net, rng, x: net.op("LayerNormalization", x, weight(rng, SIDE)),
    lambda net, rng, x: net.op("InstanceNormalization", x, weight(rng, SIDE), weight(rng, SIDE)),
    lambda net, rng, x: net.op("Sub", x, net.op("ReduceMax", x, [axis(rng)])),
    lambda net, rng, x: net.op("Transpose", x, perm=[0, *(1 + rng.permutation(3)).tolist()]),
    lambda net, rng, x: net.op("Gather", x, Const(rng.permutation(SIDE)), axis=axis(rng)),
    lambda net, rng, x: net.op("Add", x, net.op("GatherElements", x, net.op("ArgMax", x, axis=3), axis=3)),
    lambda net, rng, x: net.op("Resize", net.op("Concat", x, x, axis=3), None, Const([1, 1, 1, 0.5], "f4")),
    lambda net, rng, x: net.op("TopK", x, [SIDE], outputs=2)[0],
    lambda net, rng, x: net.op("CumSum", x, Const(axis(rng), np.int64)),
    lambda net, rng, x: flipped(net, x, axis(rng)),
    lambda net, rng, x: shifted(net, x, axis(rng), "edge"),
    lambda net, rng, x: recurrent(net, rng, x, [1, 0, 2]),
    gathered_flat,
    with_token,
]
MIXING = [
    lambda net, rng, x: net.op("Div", x, net.op("ReduceMax", net.op("Abs", x))),
    lambda net, rng, x: net.op("Sub", x, net.op("ReduceMean", x, [0])),
    lambda net, rng, x: net.op("Softmax", x, axis=0),
    lambda net, rng, x: net.op("CumSum", x, Const(0, np.int64)),
    lambda net, rng, x: net.op("Add", x, net.op("Slice", x, [0], [1], [0])),
    lambda net, rng, x: net.op("Add", x, net.op("Gather", x, [-1])),
    lambda net, rng, x: net.op("Mul", x, net.op("Cast", count(net, x), to=1)),
    lambda net, rng, x: net.op("Add", x, net.op("Cast", per_file(net, places(net, x)), to=1)),
    lambda net, rng, x: net.op("Add", x, net.op("Gather", weight(rng, 99), count(net, x))),
    lambda net, rng, x: net.op(
        "Add", x, net.op("ReduceSum", net.op("Expand", weight(rng, 1), net.op("Shape", x)))
    ),
    lambda net, rng, x: net.op("Reshape", net.op("Transpose", x, perm=[1, 0, 2, 3]), [-1, *SHAPE]),
    lambda net, rng, x: net.op("Reshape", shifted(net, net.op("Reshape", x, [-1]), 0), [-1, *SHAPE]),
    lambda net, rng, x: net.op("Einsum", x, x, x, equation="aijk,bijk,bijk->aijk"),
    lambda net, rng, x: net.op("DequantizeLinear", *net.op("DynamicQuantizeLinear", x, outputs=3)),
    lambda net, rng, x: net.op(
        "Gather", x, net.op("Mul", net.op("ArgMax", net.op("Flatten", x), axis=1, keepdims=0), [0])
    ),
    lambda net, rng, x: flipped(net, x, 0),
    lambda net, rng, x: shifted(net, x, 0),
    lambda net, rng, x: shifted(net, x, 0, "wrap"),
    lambda net, rng, x: recurrent(net, rng, x, [0, 1, 2]),
]


def chain(rng, links):
    """The model, a batch for it, and whether onnxruntime gives each file its own result."""
    net = Net()
    x = net.name(batch := random_array(rng, (FILES, *SHAPE)))
    for link in links:
        x = link(net, rng, x)
    model = with_free_axes(net.model(x), {"x0": ("n",)})
    alone = np.concatenate([run_onnxruntime(model, {"x0": file[None]})[0] for file in batch])
    return load_graph(model), batch, np.allclose(run_onnxruntime(model, {"x0": batch})[0], alone, 1e-4, 1e-4)


def some(rng, most):
    return [APART[index] for index in rng.integers(0, len(APART), rng.integers(0, most + 1))]


@pytest.mark.parametrize("seed", range(3 * len(APART)))
def test_files_that_stay_apart_are_proved_so(seed):
    rng = np.random.default_rng(seed)
    graph, batch, is_independent = chain(rng, [*some(rng, 2), APART[seed % len(APART)], *some(rng, 2)])
    assert is_independent
    prove_independent(graph, {"x0": batch[:1]}, {}, FILES)
    prove_independent(graph, {"x0": batch[:3]}, {}, 5)


@pytest.mark.parametrize("seed", range(3 * len(MIXING)))
def test_files_that_mix_are_never_proved_apart(seed):
    rng, most = np.random.default_rng(seed), seed // len(MIXING)
    graph, batch, is_independent = chain(
        rng, [*some(rng, most), MIXING[seed % len(MIXING)], *some(rng, most)]
    )
    assert most or not is_independent  # a later link may hide it
    with pytest.raises(UnprovedError):
        prove_independent(graph, {"x0": batch[:1]}, {}, FILES)


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2"])
def test_classifiers_are_proved(name):
    graph = load_graph(builtin.build(name))
    prove_independent(graph, {graph.inputs[0].name: np.ones((1, 3, 224, 224), np.float32)}, {}, 32)
