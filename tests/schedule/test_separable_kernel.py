"""Depthwise convolutions joined with their pointwise neighbours, against NumPy."""

import numpy as np
import onnx
import pytest

from clinfer.engine.model import Model
from clinfer.engine.running.runner import Trace
from clinfer.ir.reference import evaluate_network
from clinfer.passes import optimise, separable
from clinfer.schedule.codegen import kernel_builder
from clinfer.schedule.tuning_keys import storage_key
from tests.support import kernels
from tests.support.graphs import Const, Net, run_onnxruntime
from tests.support.kernels import assert_close, convolve, engine_for, network_of, normal

TWO_CORES = {"compute_units": 2}


@pytest.fixture(autouse=True)
def small_pictures_join(monkeypatch):
    for limit in ("_LEAST_ELEMENTS", "_LEAST_WIDTH", "_LEAST_BAND"):
        monkeypatch.setattr(separable, limit, 0)


def conv(net, rng, value, filters, window=(1, 1), **attributes):
    """A value is a tensor's name with its expected content. The bias makes wrong padding show."""
    name, x = value
    weight = normal(rng, filters, x.shape[1] // attributes.get("group", 1), *window)
    weight /= np.sqrt(weight[0].size)
    bias = normal(rng, filters)
    expected = convolve(x, weight, **attributes) + bias[:, None, None]
    return net.op("Conv", name, Const(weight), Const(bias), **attributes), expected


def relu(net, value):
    return net.op("Relu", value[0]), np.maximum(value[1], 0)


def plus_noise(net, rng, value):
    noise = normal(rng, *value[1].shape)
    return net.op("Add", value[0], noise), value[1] + noise


def block(net, rng, shape, expanded, filters, window=(3, 3), **attributes):
    """Each part adds a tensor of its own size, so that all three must know their place."""
    value = (x := normal(rng, *shape)), x
    if expanded:
        value = relu(net, plus_noise(net, rng, conv(net, rng, value, expanded)))
    channels = value[1].shape[1]
    value = conv(net, rng, value, channels, window, group=channels, **attributes)
    return plus_noise(net, rng, conv(net, rng, relu(net, plus_noise(net, rng, value)), filters))


def separable_kernels(net, values, profile="cpu", changes=TWO_CORES, **options):
    results, plan = kernels.run(engine_for(profile, changes, **options), net, *(name for name, _ in values))
    assert_close(results, [expected for _, expected in values], 1e-5)
    return [layer.kernel.split()[0] for layer in plan.layers if layer.kind == "SeparableConv"]


@pytest.mark.parametrize("profile", ["cpu", "narrow cpu"])
def test_odd_sizes(profile, monkeypatch):
    monkeypatch.setattr(kernel_builder, "_MOST_CACHED_BYTES", 0)
    net, rng = Net(), np.random.default_rng(0)
    values = [
        block(net, rng, (3, 5, 9, 13), 42, 21, pads=[1, 1, 1, 1]),
        block(net, rng, (2, 19, 11, 17), 0, 7, (2, 3), strides=[2, 1], pads=[4, 9, 3, 11]),
        block(net, rng, (1, 6, 8, 75), 250, 33, (5, 5), strides=[1, 2], pads=[2, 1, 0, 2]),  # several blocks
    ]
    assert separable_kernels(net, values, profile, mem="buffer") == ["separable"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_blocks(seed):
    net, rng = Net(), np.random.default_rng(seed)

    def some(low, high, size=None):
        return rng.integers(low, high + 1, size).tolist()

    expanded = some(9, 256) * some(0, 1)
    shape = (some(1, 3), some(1, 60) if expanded else some(9, 256), some(5, 70), some(5, 130))
    geometry = {"strides": some(1, 2, 2), "pads": some(0, 6, 4)}
    value = block(net, rng, shape, expanded, some(1, 64), some(2, 5, 2), **geometry)
    profile, cores = ["cpu", "narrow cpu"][seed % 2], {"compute_units": some(1, 9)}
    assert separable_kernels(net, [value], profile, cores, mem="buffer") == ["separable"]


@pytest.mark.parametrize(("mem", "avoided"), [("image", ()), ("buffer", ("conv_separable",))])
def test_the_parts_run_apart_where_the_kernel_cannot(mem, avoided):
    net, rng = Net(), np.random.default_rng(1)
    value = block(net, rng, (1, 5, 9, 13), 20, 8, pads=[1, 1, 1, 1])
    assert separable_kernels(net, [value], changes={"failed_kernels": avoided}, mem=mem) == ["panel"]


def _twice_read(net, rng, wide, rest):
    return [rest(wide), wide]


def _turned(net, rng, wide, rest):
    return [rest((net.op("Transpose", wide[0], perm=[0, 1, 3, 2]), wide[1].swapaxes(2, 3)))]


def _cropped(net, rng, wide, rest):
    ends = (Const(np.array([number])) for number in (1, 9, 2))
    return [rest((net.op("Slice", wide[0], *ends), wide[1][:, :, 1:]))]


def _added_again(net, rng, wide, rest):
    name, expected = rest(wide)
    return [(net.op("Add", name, wide[0]), expected + wide[1])]


@pytest.mark.parametrize("use", [_twice_read, _turned, _cropped, _added_again])
def test_an_expansion_that_is_used_otherwise_stays_apart(use):
    net, rng = Net(), np.random.default_rng(2)

    def rest(value):
        return conv(net, rng, conv(net, rng, value, 20, (3, 3), group=20, pads=[1] * 4), 20)

    x = normal(rng, 1, 8, 9, 9)
    values = use(net, rng, relu(net, conv(net, rng, (x, x), 20)), rest)
    assert separable_kernels(net, values, mem="buffer") == ["separable"]


def test_a_quantised_part_stays_apart():
    net, rng, step = Net(), np.random.default_rng(4), Const(np.float32(0.05))
    x = normal(rng, 1, 20, 9, 9)
    name, expected = conv(net, rng, (x, x), 20, (3, 3), group=20)
    rounded = net.op("DequantizeLinear", net.op("QuantizeLinear", name, step), step)
    name, _ = conv(net, rng, (rounded, expected), 8)
    kinds = [layer.kind for layer in engine_for("cpu").optimised(network_of(net, [name])).layers]
    assert kinds.count("Conv") == 2


def test_one_plan_serves_pictures_of_many_sizes():
    net, rng = Net(), np.random.default_rng(5)
    x = normal(rng, 2, 6, 9, 9)
    wide = relu(net, conv(net, rng, (x, x), 200))
    name, _ = conv(net, rng, relu(net, conv(net, rng, wide, 200, (3, 3), group=200, strides=[2, 2])), 10)
    model = onnx.load_from_string(net.model(name))
    (port,) = model.graph.input
    for axis in (0, 2, 3):
        port.type.tensor_type.shape.dim[axis].dim_param = f"size{axis}"
    with Model(saved := model.SerializeToString(), mem="buffer") as session:
        session.engine.info = engine_for("cpu").info
        for batch, *sides in [(2, 20, 30), (3, 131, 7), (2, 7, 201), (5, 40, 97), (1, 3, 3), (2, 4, 65)]:
            feeds, trace = {port.name: normal(rng, batch, 6, *sides)}, Trace()
            assert_close(session.run(None, feeds, trace=trace), run_onnxruntime(saved, feeds), 1e-5)
            if min(sides) > 4:
                assert (session.runner.planned, trace.plans[0].layers[1].kind) == (1, "SeparableConv")


def test_joining_changes_neither_the_meaning_nor_the_key_of_a_stored_tuning():
    net, rng = Net(), np.random.default_rng(3)
    name, expected = block(net, rng, (2, 5, 9, 13), 20, 8, pads=[1, 1, 1, 1])
    engine, network = engine_for("cpu"), network_of(net, [name])
    joined = engine.optimised(network)
    assert [len(layer.parts) for layer in joined.layers if layer.kind == "SeparableConv"] == [3]
    assert_close(evaluate_network(joined, net.feeds).values(), [expected], 1e-5)
    assert storage_key(joined, engine.options) == storage_key(optimise(network), engine.options)
