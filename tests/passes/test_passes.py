"""Fusion leaves few kernels, whatever the spelling, and never changes a result."""

import math

import numpy as np
import pytest

from clinfer.engine import builtin
from clinfer.ir.reference import evaluate_network
from clinfer.ir.tensor import allocate, constant
from clinfer.ir.views import compose
from clinfer.loader import load_graph
from clinfer.ops.lowering import lower
from clinfer.passes import optimise
from tests.support.graphs import Const, Net, assert_matches
from tests.support.kernels import network_of, normal


def kinds(net, *outputs):
    """The layers left, once their results have matched ONNX Runtime's."""
    network = optimise(network_of(net, outputs))
    results = list(evaluate_network(network, net.feeds).values())
    assert_matches(results, net.run_onnxruntime(*outputs), 1e-3, 1e-4)
    return [layer.kind for layer in network.layers]


def number(value):
    return Const(value, np.float32)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_batch_norm_residual_and_activation_join_the_convolution(rng):
    net = Net()
    y = net.op("Conv", normal(rng, 2, 5, 6, 6), Const(normal(rng, 7, 5, 3, 3)), Const(normal(rng, 7)))
    y = net.op("BatchNormalization", y, *(Const(abs(normal(rng, 7)) + 0.1) for _ in range(4)))
    net.op("Relu", net.op("Add", y, normal(rng, 2, 7, 4, 4)))
    assert kinds(net) == ["Map", "Conv", "Map"]  # the maps convert the layout
    assert optimise(network_of(net, ())).layers[1].scale is not None


def test_layer_norm_spelled_out_is_one_kernel(rng):
    net = Net()
    x = net.name(normal(rng, 3, 5, 11))
    centred = net.op("Sub", x, net.op("ReduceMean", x, [-1]))
    variance = net.op("ReduceMean", net.op("Pow", centred, number(2)), [-1])
    y = net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, number(1e-5))))
    net.op("Add", net.op("Mul", y, Const(normal(rng, 11))), Const(normal(rng, 11)))
    assert kinds(net) == ["Normalize"]


def test_softmax_spelled_out_is_one_kernel(rng):
    net = Net()
    x = net.name(normal(rng, 4, 9))
    weights = net.op("Exp", net.op("Sub", x, net.op("ReduceMax", x, [1])))
    net.op("Div", weights, net.op("ReduceSum", weights, [1]))
    assert kinds(net) == ["Normalize"]


def test_gelu_spelled_out_joins_the_product(rng):
    net = Net()
    y = net.op("MatMul", normal(rng, 2, 3, 8), Const(normal(rng, 8, 5)))
    share = net.op("Add", net.op("Erf", net.op("Div", y, number(math.sqrt(2)))), number(1))
    net.op("Mul", net.op("Mul", y, share), number(0.5))
    assert kinds(net) == ["MatMul"]


def test_a_fused_tensor_that_is_an_output_survives(rng):
    net = Net()
    y = net.op("MatMul", normal(rng, 3, 8), Const(normal(rng, 8, 5)))
    assert kinds(net, y, net.op("Relu", y)) == ["MatMul", "Map"]


def test_a_repeated_map_is_computed_once(rng):
    net = Net()
    x = net.name(normal(rng, 4, 8))
    products = [net.op("MatMul", net.op("Exp", x), Const(normal(rng, 8, 3))) for _ in range(3)]
    assert kinds(net, *products) == ["Map", "MatMul", "MatMul", "MatMul"]


@pytest.mark.parametrize("batch", [1, 3])
def test_arithmetic_on_a_broadcast_vector_joins_its_readers(batch, rng):
    net = Net()
    both = net.op("Add", normal(rng, batch, 1, 16), Const(normal(rng, 16)))
    scale, shift = net.op("Split", both, axis=2, num_outputs=2, outputs=2)
    y = net.op("Mul", net.op("Softmax", normal(rng, batch, 40, 8)), net.op("Add", scale, number(1)))
    net.op("Mul", net.op("MatMul", net.op("Add", y, shift), Const(normal(rng, 8, 8))), shift)
    assert kinds(net) == ["Normalize", "MatMul"]


@pytest.mark.parametrize("batch", [1, 3])
def test_a_transformer_layer_is_seven_kernels(batch):
    graph = load_graph(builtin.build("encoder"))
    specs = {port.name: ((batch, 20), port.dtype) for port in graph.inputs}
    found = [layer.kind for layer in optimise(lower(graph, specs, [graph.outputs[0].name])).layers]
    first, second = [index for index, kind in enumerate(found) if kind == "Attention"][:2]
    assert second - first == 7


def _grow(net, rng, name, shape, known):
    """One random node on `name`. Returns its output and shape."""
    rank, axis = len(shape), int(rng.integers(len(shape)))
    match int(rng.integers(9)):
        case 0:
            order = rng.permutation(rank).tolist()
            return net.op("Transpose", name, perm=order), tuple(shape[a] for a in order)
        case 1:
            new = tuple(rng.permutation(shape).tolist())
            return net.op("Reshape", name, list(new)), new
        case 2:
            reduced = net.op(str(rng.choice(["ReduceMean", "ReduceMax"])), name, [axis])
            return net.op("Sub", name, reduced), shape
        case 3:
            return net.op("Softmax", name, axis=axis), shape
        case 4:
            cols = int(rng.integers(1, 7))
            return net.op("MatMul", name, Const(normal(rng, shape[-1], cols) / 2)), (*shape[:-1], cols)
        case 5:
            filters = int(rng.integers(1, 7))
            y = net.op("Conv", name, Const(normal(rng, filters, shape[1], 3, 3) / 5), pads=[1] * 4)
            return y, (shape[0], filters, *shape[2:])
        case 6:
            other = Const(normal(rng, *(size if rng.random() < 0.4 else 1 for size in shape)))
            return net.op(
                str(rng.choice(["Add", "Mul", "Sub"])), *[name, other][:: rng.choice([1, -1])]
            ), shape
        case 7:
            partners = [other for other, other_shape in known if other_shape == shape]
            return net.op("Add", name, str(rng.choice(partners))), shape
    return net.op("Tanh", name), shape


def random_net(seed):
    rng, net = np.random.default_rng(seed), Net()
    shape = tuple(rng.integers(1, 6, 4).tolist())
    known = [(net.name(normal(rng, *shape)), shape)]
    for _ in range(9):
        known.append(_grow(net, rng, *known[-1 if rng.random() < 0.8 else rng.integers(len(known))], known))
    return net, list(dict.fromkeys([known[-1][0], known[rng.integers(1, len(known))][0]]))


def test_random_graphs_keep_their_results():
    before = after = 0
    for seed in range(400):
        net, outputs = random_net(seed)
        before += len(network_of(net, outputs).layers)
        after += len(kinds(net, *outputs))
    assert after < 0.9 * before  # or the graphs would not be testing fusion


def test_composed_views_show_the_same_elements(rng):
    found = 0
    for _ in range(300):
        data = constant(normal(rng, 4, 6, 5)).permute(rng.permutation(3).tolist()).slice(0, 1, 3)
        copy = allocate(rng.permutation(data.shape).tolist(), np.float32)
        view = copy.permute(rng.permutation(3).tolist()).slice(1, 1, 2)
        if (seen := compose(view, data)) is not None:
            np.testing.assert_array_equal(seen.array(), view.array(data.array().ravel()))
            found += 1
    assert found > 30
