"""One plan serves many shapes, and never one outside its guards."""

import re
from dataclasses import asdict, replace

import numpy as np
import onnx
import pytest

from clinfer.engine import builtin
from clinfer.engine.model import Model
from clinfer.engine.profile.tunings import save_tunings
from clinfer.errors import ClinferError, ModelError
from clinfer.ir.builder import Builder
from clinfer.ir.extent import is_free
from clinfer.runtime.devices import choose_device
from clinfer.schedule.matmul_choice import Problem, candidates
from clinfer.tools.inspect.ranges import range_of
from tests.checks.conformance import load_cases
from tests.support.free_graphs import EDGES, free_graph, with_free_axes
from tests.support.graphs import Const, Net, assert_matches, run_onnxruntime, single
from tests.support.kernels import PROFILES, STORAGES, normal
from tests.support.numpy_target import on_numpy
from tests.support.plans import plan_for

LIMITS = {"fp32": 2e-5, "fp16": 1e-2}


def expected_for(model, feeds):
    """ONNX Runtime refuses some empty tensors; exact lowering in NumPy then stands in."""
    if all(array.size for array in feeds.values()):
        return run_onnxruntime(model, feeds)
    return on_numpy(model, is_exact=True)[1](feeds)


def assert_near(actual, expected, limit):
    for got, wanted in zip(actual, expected, strict=True):
        assert got.shape == wanted.shape
        assert np.linalg.norm(got - wanted) <= limit * np.linalg.norm(wanted), got.shape


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(n, marks=pytest.mark.slow) for n in range(16, 200))]
)
def test_lowering_and_passes_hold_at_every_size(seed):
    (model, feeds), rng = free_graph(seed, 4), np.random.default_rng(seed)
    runner, run = on_numpy(model, passes=True)
    for size in rng.permutation(EDGES[:18]):
        given = feeds(rng, rng.choice([1, 2, 3]), size)
        assert_near(run(given), expected_for(model, given), LIMITS["fp32"])
    assert runner.planned < 16


def device_cases(seeds, marks=()):
    for seed in seeds:
        profile = ("cpu", "desktop", "mobile", "nvidia")[seed // 2 % 4]
        yield pytest.param(seed, profile, *STORAGES[(seed + seed // 8) % 4], marks=marks)


@pytest.mark.parametrize(
    ("seed", "profile", "mem", "precision"),
    [*device_cases((0, 2, 6, 7)), *device_cases((1, 3, 4, 5, *range(8, 64)), pytest.mark.slow)],
)
def test_many_shapes_in_one_session_and_again_from_the_cache(seed, profile, mem, precision):
    info = choose_device().info
    if (profile == "nvidia" and not info.capabilities.tensor_cores) or (profile == "cpu" and not info.is_cpu):
        pytest.skip("needs another device")
    (model, feeds), rng = free_graph(seed), np.random.default_rng(seed)
    batch = 1 + seed % 3
    sizes = EDGES if profile == "cpu" or not info.is_cpu else (0, 1, 33, 48, 63, 64)  # few plans to compile
    cases = [feeds(rng, batch, size) for size in rng.permutation(sizes)] + [feeds(rng, 0, 5)] * (not seed % 2)
    answers = []
    for is_first in (True, False):
        with Model(model, mem=mem, precision=precision, require_cache=not is_first) as session:
            session.engine.info = replace(info, **PROFILES[profile])
            for number, given in enumerate(cases):
                outputs = session.run(None, given)
                if is_first:
                    answers.append(outputs)
                    assert_near(outputs, expected_for(model, given), LIMITS[precision])
                else:
                    assert_matches(outputs, answers[number], 0, 0)
            assert is_first or session.runner.planned == 0


def with_every_axis_free(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for port in model.graph.input:
        for dim in port.type.tensor_type.shape.dim:
            dim.dim_param = f"size {dim.dim_value}"
    return model.SerializeToString()


def outcome(run, feeds):
    try:
        return run(feeds)
    except ClinferError as error:
        # A bad index is a ModelError where the plan knows it, and an InputError where a kernel finds it.
        return IndexError if re.search(r"index (-?\d+ )?is out of range", str(error)) else type(error)


def check_node_case(case, rng):
    """Each size of the case changes in turn. The plan for a range must do just what an exact one does."""
    given = dict(zip((port.name for port in case.model.graph.input), case.data_sets[0][0]))
    try:
        (_, ranged), (_, exact) = (
            on_numpy(with_every_axis_free(case), passes=True, is_exact=e) for e in (False, True)
        )
    except ModelError:
        return
    sizes = sorted({size for array in given.values() for size in array.shape})
    for changes in [{}, *({size: size + step} for size in sizes for step in (1, 5, -1) if size + step >= 0)]:
        feeds = {
            name: rng.choice(x.ravel(), shape)
            if (shape := tuple(changes.get(s, s) for s in x.shape)) != x.shape and x.size
            else x
            for name, x in given.items()
        }
        got, wanted = outcome(ranged, feeds), outcome(exact, feeds)
        if isinstance(wanted, list):
            assert isinstance(got, list), (case.name, changes, got)
            assert_matches(got, wanted, 2e-3, 1e-4)
        else:
            assert got is wanted, (case.name, changes)


@pytest.mark.parametrize("share", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 48))])
def test_every_operator_at_other_sizes_than_its_first(share):
    def is_usable(case):
        is_random = any(word in case.name for word in ("bernoulli", "random", "multinomial"))
        return case.is_counted and not is_random and all(np.size(x) < 20000 for x in case.data_sets[0][0])

    for case in [case for case in load_cases() if is_usable(case)][share::48]:
        check_node_case(case, np.random.default_rng(share))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transform", ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
def test_resizing_needs_no_plan_for_each_size(mode, transform):
    rng, net = np.random.default_rng(0), Net()
    x, like = net.name(normal(rng, 1, 2, 3, 3)), net.name(normal(rng, 1, 2, 3, 3))
    settings = {"mode": mode, "coordinate_transformation_mode": transform}
    outputs = [
        net.op("Resize", x, None, None, net.op("Shape", like), **settings),
        net.op("Resize", x, None, Const([1, 1, 2, 3], np.float32), nearest_mode="floor", **settings),
    ]
    model = with_free_axes(net.model(*outputs), {x: (None, None, "h", "w"), like: (None, None, "y", "x")})
    runner, run = on_numpy(model)
    for _ in range(12):  # sizes with no common factor, so that float32 coordinates meet no tie
        feeds = {
            x: normal(rng, 1, 2, *rng.choice([5, 7, 11], 2)),
            like: normal(rng, 1, 2, *rng.choice([2, 4, 8, 18], 2)),
        }
        assert_matches(run(feeds), run_onnxruntime(model, feeds), atol=1e-4)
    assert runner.planned == 1


def encoder_feeds(tokens):
    return {"input_ids": np.arange(tokens)[None], "attention_mask": np.ones((1, tokens), np.int64)}


@pytest.mark.parametrize(
    ("first", "bound", "is_square"), [(0, 0, False), (2, -1, False), (0, 1, True), (-1, 0, True)]
)
def test_a_mask_that_lets_every_query_through_stays_linear(first, bound, is_square):
    net, rng = Net(), np.random.default_rng(0)
    keys = net.name(rng.random(7) < 0.5)
    count = net.op("Add", net.op("Size", keys), Const(first, np.int64))
    queries = net.op("Unsqueeze", net.op("Range", Const(first, np.int64), count, Const(1, np.int64)), [1])
    mask = net.op("And", net.op("GreaterOrEqual", queries, Const(bound, np.int64)), keys)
    net.op("MatMul", net.op("Cast", mask, to=1), net.op("Cast", keys, to=1))
    model = with_free_axes(net.model(), {keys: ("tokens",)})
    session = Model(model, use_cache=False)
    for tokens in (7, 40):
        feeds = {keys: rng.random(tokens) < 0.5}
        assert_matches(session.run(None, feeds), run_onnxruntime(model, feeds))
    masks = [layer for layer in plan_for(session, feeds).layers if "And" in layer.ops]
    assert max(layer.rows * layer.cols for layer in masks) == (40 * 40 if is_square else 40)


def test_one_plan_convolves_pictures_of_any_size_on_a_cpu():
    rng = np.random.default_rng(0)
    net = single("Conv", normal(rng, 1, 24, 40, 40), Const(normal(rng, 16, 24, 3, 3)), pads=[1] * 4)
    model = with_free_axes(net.model(), {"x0": (None, None, "height", "width")})
    session = Model(model, "cpu", use_cache=False)
    for size in [(40, 40), (2, 2), (3, 9), (5, 4), (17, 2), (101, 33)]:
        feeds = {"x0": normal(rng, 1, 24, *size)}
        assert_matches(session.run(None, feeds), run_onnxruntime(model, feeds), atol=1e-3)
    assert session.runner.planned == 1


def test_a_size_outside_the_guards_gets_the_models_own_error():
    runner, run = on_numpy(builtin.build("encoder"))
    for tokens in (9, 512, 2):
        assert run(encoder_feeds(tokens))[0].shape == (1, tokens, 256)
    with pytest.raises(ModelError, match="do not broadcast"):
        run(encoder_feeds(513))
    assert runner.planned == 1


def test_a_planners_bug_is_not_hidden_by_exact_sizes():
    def check(network, tracer):
        if tracer.variables:
            raise KeyError("planted")

    with pytest.raises(KeyError, match="planted"):
        on_numpy(builtin.build("encoder"), check=check)[1](encoder_feeds(9))


def test_an_operator_that_breaks_on_free_sizes_only_is_named(monkeypatch):
    def exact_only(g, function, x):
        if is_free(*x.shape):
            raise TypeError("planted")
        return original(g, function, x)

    original = Builder.map
    monkeypatch.setattr(Builder, "map", exact_only)
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
    _, run = on_numpy(onnx.parser.parse_model(text).SerializeToString())
    with pytest.warns(UserWarning, match="bug in clinfer.*planted"):
        assert run({"x": np.float32([1, 2])})[0].tolist() == [-1, -2]


def test_a_size_read_from_the_device_is_free_in_the_next_segment(tmp_path):
    net, rng = Net(), np.random.default_rng(0)
    x = net.name(np.zeros(4, np.float32))
    length = net.op("Cast", net.op("ReduceSum", net.op("Ceil", net.op("Exp", x)), keepdims=0), to=7)
    wave = net.op(
        "Sin", net.op("Cast", net.op("Range", Const(0, np.int64), length, Const(1, np.int64)), to=1)
    )
    model = with_free_axes(net.model(net.op("Mul", wave, net.op("ReduceMax", x))), {x: ["n"]})
    for planned in (2, 0):
        session = Model(model, cache_dir=tmp_path)
        for size in rng.integers(3, 200, 6):
            feeds = {x: normal(rng, size)}
            assert_matches(session.run(None, feeds), run_onnxruntime(model, feeds))
        assert session.runner.planned <= planned * (1 if session.engine.info.is_cpu else 6)


def test_the_node_that_pins_a_size_is_named():
    net = single("Det", np.zeros((2, 3, 3), np.float32))
    net.nodes[0].name = "volume"
    model = with_free_axes(net.model(), {"x0": ("batch", "n", "n")})
    runner, run = on_numpy(model, keeps_networks=True)
    run({"x0": normal(np.random.default_rng(0), 2, 3, 3)})
    sizes = {size.name: size for size in range_of(runner.segments[0]).sizes}
    assert (sizes["n"].low, sizes["n"].high, sizes["n"].pinned_by) == (3, 3, "volume")
    assert sizes["batch"].low == 2 and sizes["batch"].high > 1000 and sizes["batch"].pinned_by is None


def test_a_tuning_for_one_size_holds_inside_a_range(tmp_path):
    rng = np.random.default_rng(0)
    model = with_free_axes(
        single("MatMul", normal(rng, 1, 24), Const(normal(rng, 24, 40))).model(), {"x0": ["n"]}
    )
    session = Model(model, cache_dir=tmp_path, tensor_cores=False)
    feeds = {size: {"x0": normal(rng, size, 24)} for size in (50, 60, 55)}
    (layer,) = plan_for(session, feeds[60]).layers
    other = candidates(Problem(1, 60, 40, 24, 0, False, False, False, False), session.engine.info)[1]
    save_tunings(tmp_path, session.engine.info, {layer.problem: asdict(other)})
    session = Model(model, cache_dir=tmp_path, tensor_cores=False)
    kernels = [plan_for(session, given).layers[0].kernel for given in feeds.values()]
    assert kernels[1] == str(other) != layer.kernel and kernels[0] == kernels[2] != str(other)
    assert session.runner.planned == 2


def test_each_weight_is_held_once_whatever_the_shapes():
    rng, net = np.random.default_rng(0), Net()
    y = net.op("Conv", normal(rng, 1, 32, 1, 1), Const(normal(rng, 32, 32, 3, 3)), pads=[1] * 4)
    net.op("Conv", y, Const(normal(rng, 512, 32, 1, 1)))
    session = Model(with_free_axes(net.model(), {"x0": (None, None, "h", "w")}), use_cache=False)
    plans = [plan_for(session, {"x0": normal(rng, 1, 32, *size)}) for size in ((1, 1), (1, 4), (24, 24))]
    needed = {a.key: a.nbytes for plan in plans for a in plan.allocations if a.key}
    assert session.runner.planned == 3 and len(session.engine.streams) == 1
    assert sum(block.memory.capacity for block in set(session.engine.weights.values())) == sum(
        needed.values()
    )
    assert len(needed) < sum(bool(a.key) for plan in plans for a in plan.allocations)
