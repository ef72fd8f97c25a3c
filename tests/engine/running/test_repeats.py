"""A run that repeats gets megakernels and a shortcut. Neither may change a bit of its result."""

from concurrent.futures import ThreadPoolExecutor
from weakref import WeakSet

import numpy as np
import onnx
import pytest

from clinfer.engine.model import Model
from clinfer.errors import InputError
from clinfer.runtime import programs
from clinfer.runtime.executable import ResidentPlan
from clinfer.tools.bench.stages import stage_shares
from tests.support.graphs import Const, Net, assert_within, run_onnxruntime
from tests.support.kernels import normal


@pytest.fixture(autouse=True)
def _no_other_session(monkeypatch):
    """Those that earlier tests left open would make this a pipeline, whose megakernels come later."""
    monkeypatch.setattr(programs, "_in_use", WeakSet())


def branching_network(rng):
    """Layers of every kind that can be a stage, with branches that may run side by side."""
    net = Net()

    def conv(x, channels, filters, size, group=1):
        weight = normal(rng, filters, channels // group, size, size) / np.sqrt(channels // group * size**2)
        return net.op("Conv", x, Const(weight, np.float32), pads=[size // 2] * 4, group=group)

    x = net.op("Relu", conv(normal(rng, 1, 3, 12, 12), 3, 32, 3))
    for _ in range(2):
        branches = [conv(x, 32, 32, 3, group=32), net.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)]
        branches.append(conv(net.op("MaxPool", x, kernel_shape=[3, 1], pads=[1, 0] * 2), 32, 32, 3))
        x = conv(net.op("Concat", *branches, axis=1), 96, 32, 1)
        x = net.op("Mul", x, net.op("Sigmoid", conv(net.op("GlobalAveragePool", x), 32, 32, 1)))
    rows = net.op("LayerNormalization", net.op("Transpose", x, perm=[0, 2, 3, 1]), Const(normal(rng, 32)))
    model = onnx.load_from_string(net.model(rows))
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    return model.SerializeToString()


def megakernels_in_use(model):
    (work,) = [step.work for step in model.runner.segments if isinstance(step.work, ResidentPlan)][:1]
    return work.linked.plan.megakernels


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.slow)])
def test_megakernels_come_with_the_first_repeat_and_give_the_same_bits(precision, tmp_path):
    rng = np.random.default_rng(0)
    saved, feeds = branching_network(rng), [{"x0": normal(rng, 1, 3, height, 12)} for height in (12, 11, 10)]
    with Model(saved, precision=precision, cache_dir=tmp_path) as model:
        if not (model.engine.info.is_cpu or model.engine.info.capabilities.tensor_cores):
            pytest.skip("only CPUs and NVIDIA GPUs have megakernels")
        apart = [model.run(None, each)[0] for each in feeds[::-1]][::-1]
        assert not megakernels_in_use(model)
        for each, expected in [*zip(feeds, apart)] * 2:
            for _ in range(4):
                np.testing.assert_array_equal(model.run(None, each)[0], expected)
            assert_within(expected, run_onnxruntime(saved, each)[0], precision)
        assert not all(wait for megakernel in megakernels_in_use(model) for wait in megakernel.waits)
    with Model(saved, precision=precision, cache_dir=tmp_path, require_cache=True) as model:
        for each, expected in [*zip(feeds, apart)] * 2:
            np.testing.assert_array_equal(model.run(None, each)[0], expected)
        assert megakernels_in_use(model)


def test_a_megakernel_s_time_is_shared_by_its_stamps():
    stamps = np.array([2**31 - 5, 0, 2**31 + 5, 2**31 + 35], np.uint32).view(np.int32)
    np.testing.assert_allclose(stage_shares(stamps, [True, False, True]), [0.125, 0.125, 0.75], 1e-3)
    np.testing.assert_allclose(stage_shares(np.zeros(3, np.int32), [True, True]), [0.5, 0.5])


@pytest.fixture(scope="module")
def lookup():
    """A table's rows, twice over and plus one."""
    net, table = Net(), normal(np.random.default_rng(1), 9, 5)
    rows = net.op("Gather", Const(table), np.zeros(3, np.int64))
    outputs = net.op("Add", rows, rows), net.op("Add", rows, Const(1, np.float32))
    saved = onnx.load_from_string(net.model(*outputs))
    saved.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    with Model(saved.SerializeToString()) as model:
        yield model, table, outputs


def test_a_shortcut_serves_only_its_own_request(lookup):
    (model, table, outputs), rng, kept = lookup, np.random.default_rng(2), []
    for count, names in [(3, None), (4000, None), (3, outputs[::-1]), (3, outputs[1:]), (0, None), (3, None)]:
        for _ in range(4):
            indices = rng.integers(0, 9, 2 * count)[::2]
            expected = dict(zip(outputs, (2 * table[indices], table[indices] + 1)))
            kept += zip(model.run(names, {"x0": indices}), map(expected.get, names or outputs), strict=True)
        assert model._last[1] is not None or not count
    for actual, wanted in kept:
        np.testing.assert_array_equal(actual, wanted)


def test_a_shortcut_still_refuses_bad_input(lookup):
    model, table, _ = lookup
    for bad in (np.array([0, 9, 1]), np.array([0, 1, 2], np.int32)):
        for _ in range(4):
            np.testing.assert_array_equal(model.run(None, {"x0": np.arange(3)})[0], 2 * table[:3])
        with pytest.raises(InputError):
            model.run(None, {"x0": bad})


def test_threads_share_a_shortcut(lookup):
    model, table, _ = lookup

    def check(seed):
        indices = np.random.default_rng(seed).integers(0, 9, 3 if seed % 16 else 700)
        np.testing.assert_array_equal(model.run(None, {"x0": indices})[0], 2 * table[indices])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(400)))


def test_a_shortcut_notices_a_value_that_steers():
    net, x = Net(), np.arange(6, dtype=np.float32)
    net.op("Neg", net.op("Reshape", x, np.array([2, 3])))
    with Model(net.model()) as model:
        for shape in [(2, 3)] * 4 + [(3, 2)]:
            (actual,) = model.run(None, {"x0": x, "x1": np.array(shape)})
            np.testing.assert_array_equal(actual, -x.reshape(shape))


def test_a_mean_over_a_free_size_needs_one_plan_in_fp16(tmp_path):
    rng, net = np.random.default_rng(3), Net()
    net.op("Mul", x := net.name(normal(rng, 1, 8, 20, 5)), net.op("GlobalAveragePool", x))
    saved = onnx.load_from_string(net.model())
    saved.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    with Model(saved.SerializeToString(), precision="fp16", cache_dir=tmp_path) as model:
        for x in (normal(rng, 1, 8, height, 5) for height in (20, 21, 22)):
            assert_within(model.run(None, {"x0": x})[0], x * x.mean((2, 3), keepdims=True), "fp16")
        assert model.runner.planned == 1
