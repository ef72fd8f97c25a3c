"""Group norms, concatenations and doubled pictures: right against NumPy, with no copies in their plans."""

from contextlib import nullcontext

import numpy as np
import pytest
from onnx import numpy_helper

from clinfer.engine.model import Model
from clinfer.ir.reference import evaluate, evaluate_network
from clinfer.loader import load_graph
from clinfer.passes import optimise
from clinfer.plan.plan import IN_PLACE
from clinfer.tools.jobs.independence import prove_independent
from clinfer.tools.shared.recording import record_run, step_through
from clinfer.tools.tune.candidates import Candidate, find_tasks
from tests.support import kernels
from tests.support.free_graphs import with_free_axes
from tests.support.graphs import Const, Net, assert_matches, run_onnxruntime
from tests.support.kernels import LIMITS, assert_close, convolve, engine_for, network_of, normal
from tests.support.plans import plan_for
from tests.support.tiers import held_back

slow = pytest.mark.slow
everywhere = pytest.mark.parametrize(
    ("profile", "mem", "precision"),
    [
        ("cpu", "buffer", "fp32"),
        ("desktop", "buffer", "fp16"),
        pytest.param("cpu", "buffer", "fp16", marks=slow),
        pytest.param("narrow cpu", "buffer", "fp32", marks=slow),
        pytest.param("desktop", "buffer", "fp32", marks=slow),
        pytest.param("mobile", "buffer", "fp32", marks=slow),
        pytest.param("mobile", "image", "fp16", marks=slow),
        *(pytest.param("nvidia", "buffer", precision) for precision in LIMITS),
    ],
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def picture(net, x):
    """Channels last, as a convolution leaves it."""
    return net.op("MaxPool", x, kernel_shape=[1, 1])


def conv(net, rng, x, channels, filters, size=3):
    weight = normal(rng, filters, channels, size, size) / (size * channels**0.5)
    return net.op("Conv", x, Const(weight), Const(normal(rng, filters)), pads=[size // 2] * 4)


def group_norm(net, x, groups, gain, shift, spelling="reshapes"):
    """With SiLU after it."""
    if spelling == "GroupNorm":
        operands = net.op("Transpose", x, perm=[0, 2, 3, 1]), Const(gain), Const(shift)
        y = net.op("GroupNorm", *operands, groups=groups, activation=1, domain="com.microsoft")
        return net.op("Transpose", y, perm=[0, 3, 1, 2])
    if spelling == "GroupNormalization":
        y = net.op("GroupNormalization", x, Const(gain), Const(shift), num_groups=groups)
    else:
        ones = np.ones(groups, np.float32)
        y = net.op(
            "InstanceNormalization", net.op("Reshape", x, [0, groups, -1]), Const(ones), Const(0 * ones)
        )
        y = net.op("Mul", net.op("Reshape", y, net.op("Shape", x)), Const(gain[:, None, None]))
        y = net.op("Add", y, Const(shift[:, None, None]))
    return net.op("Mul", y, net.op("Sigmoid", y))


def exact_group_norm(x, groups, gain, shift):
    rows = x.astype(np.float64).reshape(len(x), groups, -1)
    unit = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    y = unit.reshape(x.shape) * gain[:, None, None] + shift[:, None, None]
    return y / (1 + np.exp(-y))


def kinds_of(net):
    return [layer.kind for layer in optimise(network_of(net, ())).layers]


@pytest.mark.parametrize("spelling", ["reshapes", "GroupNormalization", "GroupNorm"])
def test_a_group_norm_is_its_statistics_and_one_map(spelling, rng):
    net, x, gain, shift = Net(), normal(rng, 2, 30, 5, 7), normal(rng, 30), normal(rng, 30)
    picture(net, group_norm(net, picture(net, x), 3, gain, shift, spelling))
    assert kinds_of(net) == ["Map", "Pool", "Moments", "Map", "Pool", "Map"]
    (y,) = evaluate_network(optimise(network_of(net, ())), net.feeds).values()
    np.testing.assert_allclose(y, exact_group_norm(x, 3, gain, shift), 1e-5, 1e-5)


@pytest.mark.parametrize(
    "shape", [(2, 3, -1), (2, 4, 3, -1), (2, 8, -1), (1, 4, -1), (4, 3, -1), (2, 12, -1)]
)
def test_instance_norms_between_other_reshapes(shape, rng):
    net, x = Net(), normal(rng, 2, 12, 4, 6)
    grouped = net.op("Reshape", picture(net, x), list(shape))
    y = net.op("InstanceNormalization", grouped, Const(normal(rng, shape[1])), normal(rng, shape[1]))
    outputs = y, net.op("Reshape", y, list(x.shape))
    assert_matches(net.run_numpy(*outputs), net.run_onnxruntime(*outputs))


@everywhere
@pytest.mark.parametrize(("channels", "width"), [(40, 29), (48, 13)], ids=["in parts", "whole on a GPU"])
def test_group_norms_keep_their_digits(profile, mem, precision, channels, width, rng):
    """Far from zero, and with outliers where a part of the picture starts."""
    x, gain, shift = normal(rng, 2, channels, 37, width), normal(rng, channels), normal(rng, channels)
    groups = x.reshape(2, 4, -1, 37, width)
    groups[0, 0] += 300
    groups[0, 1, :, 0, 0] = 1e4
    groups[1, 0] = 7
    groups[1, 1] += 50 * normal(rng, channels // 4, 1, 1)
    x[1, -1, -1, -1] = np.inf
    net, x = Net(), x.astype(np.float16).astype(np.float32)
    group_norm(net, picture(net, x), 4, gain, shift)
    (y,), plan = kernels.run(engine_for(profile, mem=mem, precision=precision), net)
    with np.errstate(invalid="ignore"):
        expected = exact_group_norm(x, 4, gain, shift)
    np.testing.assert_allclose(y, expected, 2**-10 if precision == "fp16" else 1e-5, 1e-4)
    assert ("moments" in [layer.kernel for layer in plan.layers]) == (width == 29 or "cpu" in profile)


@pytest.mark.parametrize(
    "tier", ["generic", pytest.param("generic-gpu", marks=slow), pytest.param("", marks=slow)]
)
def test_a_group_norm_of_odd_widths(tier, rng):
    net, x, gain, shift = Net(), normal(rng, 3, 6, 19, 23) + 5, normal(rng, 6), normal(rng, 6)
    group_norm(net, picture(net, x), 2, gain, shift)
    with held_back(tier) if tier else nullcontext():
        (y,) = net.run_device()
    np.testing.assert_allclose(y, exact_group_norm(x, 2, gain, shift), 1e-5, 1e-5)


def dense_block(rng, layers=3, side=9):
    """Each convolution reads all before it, and the first tensor comes from a map with rows of its own."""
    net, x = Net(), normal(rng, 2, 16, side, side + 2)
    features = [net.op("Mul", picture(net, x), picture(net, x + 1))]
    features[0] = net.op("Add", features[0], net.op("Relu", features[0]))
    for index in range(layers):
        joined = net.op("Concat", *features, axis=1)
        features.append(net.op("LeakyRelu", conv(net, rng, joined, 16 + 8 * index, 8), alpha=0.2))
    last = conv(net, rng, net.op("Relu", net.op("Concat", *features, axis=1)), 16 + 8 * layers, 16, 1)
    net.op("Add", last, features[0])
    return net


@everywhere
def test_parts_are_written_side_by_side(profile, mem, precision, rng):
    net = dense_block(rng)
    results, plan = kernels.run(engine_for(profile, mem=mem, precision=precision), net)
    assert_close(results, net.run_onnxruntime(), LIMITS[precision])
    assert [layer.kernel for layer in plan.layers].count(IN_PLACE) == (2 if mem == "buffer" else 0)


def test_nested_concatenations_need_no_launch(rng):
    engine, net = engine_for("desktop"), dense_block(rng, layers=12)
    plan = engine.schedule(network_of(net, ())).plan
    launched = [plan.layers[launch.layer].ops for launch in plan.launches]
    assert [ops for ops in launched if "Concat" in ops] == [("Concat", "Relu")]


@pytest.mark.parametrize(
    "case", ["twice", "two orders", "an output", "read by index", "narrow", "kept in fp32"]
)
def test_parts_that_cannot_move_are_copied(case, rng):
    net, width = Net(), 4 if case == "narrow" else 8
    a, b = (conv(net, rng, normal(rng, 1, 4, 5, 5), 4, width) for _ in range(2))
    outputs = [picture(net, net.op("Concat", a, a if case == "twice" else b, axis=1))]
    if case == "two orders":
        outputs.append(picture(net, net.op("Concat", b, a, axis=1)))
    elif case == "an output":
        outputs.append(net.op("Transpose", a, perm=[0, 2, 3, 1]))
    elif case == "read by index":
        outputs.append(net.op("Pad", a, [0, 0, 1, 1] * 2))
    net.nodes[0].name = "first"
    options = {"precision": "fp16", "keep_fp32": ("first",)} if case == "kept in fp32" else {}
    plan = engine_for("desktop", **options).schedule(network_of(net, outputs)).plan
    assert IN_PLACE not in [layer.kernel for layer in plan.layers]


@pytest.mark.parametrize(
    ("attributes", "is_folded"),
    [
        ({"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}, True),
        ({}, True),
        ({"coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil"}, False),
        ({"mode": "linear"}, False),
    ],
)
def test_a_doubled_picture_is_never_made(attributes, is_folded, rng):
    net, scales = Net(), Const([1, 1, 2, 2], np.float32)
    conv(net, rng, net.op("Resize", normal(rng, 2, 5, 33, 35), None, scales, **attributes), 5, 12)
    network = optimise(network_of(net, ()))
    assert_matches(list(evaluate_network(network, net.feeds).values()), net.run_onnxruntime())
    assert [x.window.taps for x in network.layers if x.kind == "Conv"] == [4 if is_folded else 9]


@everywhere
def test_a_doubled_picture_on_the_device(profile, mem, precision, rng):
    net, x, weight = Net(), normal(rng, 1, 8, 33, 35), normal(rng, 8, 8, 3, 3)
    net.op("Conv", net.op("Resize", x, None, Const([1, 1, 2, 2], np.float32)), Const(weight), pads=[1] * 4)
    results, _ = kernels.run(engine_for(profile, mem=mem, precision=precision), net)
    assert_close(results, [convolve(x.repeat(2, 2).repeat(2, 3), weight, pads=[1] * 4)], LIMITS[precision])


@pytest.mark.parametrize("profile", ["cpu", pytest.param("desktop", marks=slow)])
def test_a_doubled_infinity_gives_what_its_own_terms_do(profile, rng):
    net, x, weight = Net(), normal(rng, 2, 5, 32, 33), normal(rng, 16, 5, 3, 3)
    x[0, 1, 0, 0], x[1, 2, 7, 9], x[1, 4, -1, -1], weight[3] = np.inf, -np.inf, np.nan, 0
    net.op("Conv", net.op("Resize", x, None, Const([1, 1, 2, 2], np.float32)), Const(weight), pads=[1] * 4)
    with np.errstate(invalid="ignore"):
        expected = convolve(x.repeat(2, 2).repeat(2, 3), weight, pads=[1] * 4)
    for y in (*kernels.run(engine_for(profile), net)[0], *net.run_numpy()):
        np.testing.assert_allclose(y, expected, 1e-5, 1e-5)


def small_unet(rng):
    """With a skip that is joined to a doubled picture, and a group norm of the two."""
    net, scales = Net(), Const([1, 1, 2, 2], np.float32)
    skip = conv(net, rng, normal(rng, 2, 4, 8, 6), 4, 8)
    small = net.op("MaxPool", skip, kernel_shape=[2, 2], strides=[2, 2])
    joined = net.op("Concat", conv(net, rng, net.op("Resize", small, None, scales), 8, 16), skip, axis=1)
    conv(net, rng, group_norm(net, joined, 4, normal(rng, 24), normal(rng, 24)), 24, 4)
    return net


@pytest.mark.parametrize("profile", ["cpu", pytest.param("desktop", marks=slow)])
def test_one_plan_serves_many_sizes(profile, rng):
    model = with_free_axes(small_unet(rng).model(), {"x0": ("batch", None, "height", "width")})
    with Model(model) as session:
        session.engine.info = engine_for(profile).info
        for shape in [(2, 4, 12, 10), (3, 4, 6, 22), (2, 4, 40, 26), (2, 4, 66, 70), (3, 4, 80, 64)]:
            feeds = {"x0": normal(rng, *shape)}
            assert_close(session.run(None, feeds), run_onnxruntime(model, feeds), LIMITS["fp32"])
            assert IN_PLACE in [layer.kernel for layer in plan_for(session, feeds).layers]
        assert profile != "cpu" or session.runner.planned <= 2


def test_the_tools_see_each_part_of_a_block(rng):
    net = dense_block(rng)
    with Model(net.model()) as session:
        (segment,) = record_run(session, net.feeds).segments
        memory, layers = segment.input_memory(), segment.network.layers
        for index, flat in step_through(segment):
            np.testing.assert_allclose(flat, evaluate(layers[index], memory), 1e-4, 1e-4)
            memory[layers[index].output] = flat
        assert all(layer.output in memory for layer in layers)
        trial = Candidate(find_tasks([segment], session.engine)[1], None, session.engine)
        assert trial.agrees(trial.bind(session.engine))


@slow
@pytest.mark.parametrize("precision", LIMITS)
def test_a_model_in_float16(precision, rng):
    net = small_unet(rng)
    net.feeds["x0"] = normal(rng, 1, 4, 64, 66)
    expected = net.run_onnxruntime()
    net.feeds["x0"] = net.feeds["x0"].astype(np.float16)
    for weight in net.initializers:
        if (array := numpy_helper.to_array(weight)).dtype == np.float32 and array.tolist() != [1, 1, 2, 2]:
            weight.CopyFrom(numpy_helper.from_array(array.astype(np.float16), weight.name))
    with Model(net.model(), precision=precision) as session:
        assert_close(session.run(None, net.feeds), expected, LIMITS["fp16"])
        assert {"Subpixel", "Moments"} <= {layer.kind for layer in plan_for(session, net.feeds).layers}


def test_a_jobs_pictures_may_still_share_a_batch(rng):
    model = with_free_axes(small_unet(rng).model(), {"x0": ("batch", None, "height", "width")})
    prove_independent(load_graph(model), {"x0": normal(rng, 1, 4, 64, 66)}, {}, 4)
