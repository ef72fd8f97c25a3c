"""Sorts and scatters give the same bits whichever kernels a device gets."""

from itertools import product

import numpy as np
import onnx
import pytest

from clinfer.engine.model import Model
from tests.ops.test_ordering import COMBINE, scatter_problems, top
from tests.support.graphs import FLOATS, SIGNED, UNSIGNED, Const, Net, assert_matches, random_array, single
from tests.support.kernels import engine_for, network_of, normal, run

PROFILES = ["cpu", "desktop"]
CPU_BY_DEFAULT = ["cpu", pytest.param("desktop", marks=pytest.mark.slow)]


def kernels_of(plan):
    return {name.rpartition("_")[0] for name in plan.kernels} - {"map"}


def awkward_rows(rng, length, dtype):
    """Random, rising, falling, constant, of few values, and with the extremes last."""
    x = random_array(rng, length, dtype)
    few, late = rng.choice(x[:3], length), x.copy()
    late[-2:] = [x.min(), x.max()][:length]
    return np.stack([x, np.sort(x), np.sort(x)[::-1], np.full_like(x, x[0]), few, late])


def check_top(profile, dtype, problems, largest):
    rng, net, outputs, expected = np.random.default_rng(0), Net(), [], []
    for length, count in problems:
        x = awkward_rows(rng, length, dtype)
        outputs += net.op("TopK", x, [count], largest=largest, outputs=2)
        expected += top(x, count, -1, largest)
    assert_matches(run(engine_for(profile), net, *outputs)[0], expected, rtol=0)


@pytest.mark.parametrize("profile", CPU_BY_DEFAULT)
def test_each_way_to_the_top(profile):
    check_top(profile, np.float32, [(7, 2), (40, 40), (1003, 5), (1003, 300), (1003, 1003), (5003, 17)], 1)


@pytest.mark.slow
@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [*SIGNED, *UNSIGNED, *FLOATS])
def test_top_of_every_type(profile, largest, dtype):
    lengths = (1, 2, 31, 32, 41, 544, 1025, 9001)
    problems = [(n, k) for n in lengths for k in {1, 16, 17, 100, n // 2, n - 1, n} if 0 < k <= n]
    check_top(profile, dtype, problems, largest)


@pytest.mark.parametrize("profile", CPU_BY_DEFAULT)
def test_nan_is_greatest_and_zeros_tie(profile):
    values = np.float32([-np.inf, -1, -1e-45, -0.0, 0, 1e-45, np.inf, np.nan, -np.nan])
    picks = np.random.default_rng(1).integers(0, len(values), (700, 3))
    ranks, net, outputs, expected = np.array([0, 1, 2, 3, 3, 4, 5, 6, 6])[picks], Net(), [], []
    for count in (20, 700):
        outputs.append(net.op("TopK", values[picks], [count], axis=0, largest=0, outputs=2)[1])
        expected.append(top(ranks, count, 0, False)[1])
    assert_matches(
        single("TopK", values[picks], [700], axis=0, outputs=2).run_numpy()[1:], top(ranks, 700, 0, True)[1:]
    )
    assert_matches(net.run_numpy(*outputs), expected)
    assert_matches(run(engine_for(profile), net, *outputs)[0], expected)


@pytest.mark.parametrize("profile", CPU_BY_DEFAULT)
def test_cores_share_a_scatter_without_changing_its_order(profile):
    rng, net = np.random.default_rng(2), Net()
    x, rows, updates = normal(rng, 1001, 33), rng.integers(-1001, 1001, (6000, 1)), normal(rng, 6000, 33)
    sums, last = x.copy(), x.copy()
    for row, update in zip(rows[:, 0], updates):
        sums[row] += update
        last[row] = update
    outputs = [
        net.op("ScatterND", x, rows, updates, reduction="add"),
        net.op("Neg", net.op("ScatterND", x, Const(rows), updates, reduction="add")),
        net.op("ScatterND", x, np.tile(rows, (25, 1)), np.tile(updates, (25, 1))),
    ]
    results, _ = run(engine_for(profile, {"compute_units": 3}), net, *outputs)
    assert_matches(results, [sums, -sums, last], rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [
        *product(COMBINE, [np.int8, np.uint64, np.float16, np.float64, np.bool_]),
        *product(["mean"], [np.int8, np.float16]),
    ],
)
def test_scatters_of_every_type_agree(reduction, dtype):
    for net, _ in scatter_problems(np.random.default_rng(3), dtype, "add"):
        net.opset = 29
        next(a for a in net.nodes[0].attribute if a.name == "reduction").s = reduction.encode()
        on_cpu, on_gpu = (run(engine_for(profile), net)[0] for profile in PROFILES)
        assert_matches(on_cpu, on_gpu, rtol=0)
        assert_matches(on_cpu, net.run_numpy())


def test_a_cpu_falls_back_on_the_kernels_of_gpus():
    rng, net = np.random.default_rng(4), Net()
    x, indices = normal(rng, 9), rng.integers(0, 9, 9)
    outputs = [net.op("ScatterElements", x, indices, x, reduction=r) for r in ("add", "none")]
    network = network_of(net, [*outputs, *net.op("TopK", x, [3], outputs=2)])
    serial = ("sort_serial", "scatter_serial")
    assert kernels_of(engine_for("cpu").schedule(network).plan) == set(serial)
    plan = engine_for("cpu", {"failed_kernels": serial}).schedule(network).plan
    assert kernels_of(plan) == {"merge_runs", "scatter", "last_index"}


def test_a_gpu_sorts_slots_once_and_constant_ones_never():
    rng = np.random.default_rng(5)
    x, indices = normal(rng, 8), rng.integers(0, 8, 8)
    for mark, sorts in ((np.asarray, 1), (Const, 0)):
        net = single("ScatterElements", x, mark(indices), x, reduction="mean", opset=29)
        plan = engine_for("desktop").schedule(network_of(net, [])).plan
        assert sum(launch.kernel.startswith("merge_runs") for launch in plan.launches) == sorts


@pytest.mark.slow
def test_free_sizes():
    rng, net = np.random.default_rng(6), Net()
    x = net.name(normal(rng, 2, 2))
    values, indices = net.op("TopK", x, [20], outputs=2)
    model = onnx.load_from_string(
        net.model(indices, net.op("ScatterElements", x, indices, values, axis=1, reduction="add"))
    )
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, ("rows", "length")):
        dim.dim_param = name
    with Model(model.SerializeToString()) as session:
        for shape in ((3, 50), (2, 20), (5, 3001), (40, 4000), (3, 700)):
            array = normal(rng, *shape)
            best, places = top(array, 20, 1, True)
            doubled = array.copy()
            np.put_along_axis(doubled, places, 2 * best, 1)
            assert_matches(session.run(None, {x: array}), [places, doubled], rtol=0)
