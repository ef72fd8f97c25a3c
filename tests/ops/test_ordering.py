"""Running totals, TopK and the scatters."""

from fractions import Fraction
from math import floor

import numpy as np
import pytest

from clinfer.errors import InputError, ModelError
from tests.support.graphs import (
    FLOATS,
    SIGNED,
    STORAGES,
    UNSIGNED,
    Const,
    Net,
    assert_matches,
    check,
    check_device,
    random_array,
    random_shape,
    single,
)


def running(function, x, axis, exclusive, reverse):
    rows = np.moveaxis(np.flip(x, axis) if reverse else x, axis, 0)
    if exclusive:
        rows = np.concatenate([np.full_like(rows[:1], function.identity), rows[:-1]])
    totals = np.moveaxis(function.accumulate(rows, dtype=float if x.dtype.kind == "f" else x.dtype), 0, axis)
    return (np.flip(totals, axis) if reverse else totals).astype(x.dtype)


@pytest.mark.parametrize(("op", "function"), [("CumSum", np.add), ("CumProd", np.multiply)])
@pytest.mark.parametrize("dtype", [np.int32, np.uint64, *FLOATS])
def test_running_totals(op, function, dtype):
    rng = np.random.default_rng(0)
    for length in (0, 1, 5, 256, 257, 512, 700):
        shape = list(random_shape(rng, 1, 4, 3))
        axis, exclusive, reverse = int(rng.integers(-len(shape), len(shape))), *rng.integers(0, 2, 2).tolist()
        shape[axis] = length
        x = (
            rng.uniform(0.9, 1.1, shape).astype(dtype)
            if dtype in FLOATS
            else random_array(rng, shape, dtype) | 1
        )
        net = single(op, x, Const(axis), exclusive=exclusive, reverse=reverse, opset=26)
        assert_matches(net.run_numpy(), [running(function, x, axis, exclusive, reverse)])


def test_running_totals_on_the_device():
    rng, net = np.random.default_rng(1), Net(29)
    long, x = rng.integers(-(2**40), 2**40, 1_000_003), rng.uniform(0.9, 1.1, (2, 300, 3)).astype(np.float32)
    logs = random_array(rng, (600, 3)) * 200
    logs[:280, 0], logs[100, 1], logs[300, 1], logs[500, 2] = -np.inf, np.inf, np.inf, np.nan
    outputs = [
        net.op("CumSum", long, Const(0)),
        net.op("CumProd", x, Const(1), exclusive=1, reverse=1),
        net.op("LogCumSumExp", logs),
    ]
    with np.errstate(invalid="ignore"):
        expected = [long.cumsum(), running(np.multiply, x, 1, 1, 1), np.logaddexp.accumulate(logs)]
    assert_matches(net.run_numpy(*outputs), expected)
    check_device(net, *outputs, expected=expected)


def top(x, count, axis, largest):
    keys = (-x if x.dtype.kind == "f" else ~x) if largest else x
    indices = np.argsort(keys, axis, kind="stable").take(range(count), axis)
    return [np.take_along_axis(x, indices, axis), indices]


@pytest.mark.parametrize("dtype", [*SIGNED, *UNSIGNED, *FLOATS])
def test_top_k_breaks_ties_by_index(dtype):
    rng = np.random.default_rng(2)
    for length in (1, 2, 8, 9, 64, 65, 600):
        shape = list(random_shape(rng, 1, 3, 3))
        axis, largest = int(rng.integers(-len(shape), len(shape))), int(rng.integers(2))
        shape[axis] = length
        x = rng.choice(random_array(rng, 20, dtype), shape)
        for count in (0, 1, int(rng.integers(length)), length):
            net = single("TopK", x, [count], axis=axis, largest=largest, outputs=2)
            assert_matches(net.run_numpy(), top(x, count, axis, largest))


def test_top_k_with_k_as_an_attribute():
    check(single("TopK", random_array(np.random.default_rng(3), (3, 9)), k=4, outputs=2, opset=9))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize(("length", "count"), [(50_257, 50), (50_257, 50_257), (77, 9), (5, 1)])
def test_top_k_on_the_device(dtype, length, count):
    rng = np.random.default_rng(4)
    x = rng.choice(random_array(rng, length // 2, dtype), (2, length))
    check_device(single("TopK", x, [count], outputs=2), expected=top(x, count, -1, True), rtol=0)


COMBINE = {
    "none": lambda _, new: new,
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def scattered(x, places, updates, reduction):
    result = x.copy()
    for place, update in zip(places, updates):
        result[tuple(place)] = COMBINE[reduction](result[tuple(place)], update)
    return result


def scatter_problems(rng, dtype, reduction, mark=np.asarray):
    x = random_array(rng, random_shape(rng, 1, 4, 4), dtype)
    axis, depth = int(rng.integers(x.ndim)), int(rng.integers(1, x.ndim + 1))
    shape = [9 if a == axis else rng.integers(1, size + 1) for a, size in enumerate(x.shape)]
    indices, updates = rng.integers(-x.shape[axis], x.shape[axis], shape), random_array(rng, shape, dtype)
    places = [(*i[:axis], indices[i], *i[axis + 1 :]) for i in np.ndindex(*shape)]
    net = single("ScatterElements", x, mark(indices), updates, axis=axis - x.ndim, reduction=reduction)
    yield net, scattered(x, places, updates.ravel(), reduction)
    tuples = np.stack([rng.integers(-size, size, (2, 6)) for size in x.shape[:depth]], -1)
    rows = random_array(rng, (2, 6, *x.shape[depth:]), dtype)
    net = single("ScatterND", x, mark(tuples), rows, reduction=reduction)
    yield net, scattered(x, tuples.reshape(12, -1), np.concatenate(rows), reduction)


@pytest.mark.parametrize("reduction", COMBINE)
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8, np.bool_])
def test_scatters(reduction, dtype):
    rng = np.random.default_rng(5)
    for mark in [np.asarray, Const] * 4:
        for net, expected in scatter_problems(rng, dtype, reduction, mark):
            assert_matches(net.run_numpy(), [expected])


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [("none", np.float32), ("add", np.float32), ("mul", np.int8), ("max", np.float16), ("min", np.int64)],
)
def test_scatters_on_the_device(reduction, dtype):
    for net, expected in scatter_problems(np.random.default_rng(6), dtype, reduction):
        check_device(net, expected=[expected])


@pytest.mark.parametrize("mem", STORAGES)
def test_repeated_indices_are_summed_in_order(mem):
    rng = np.random.default_rng(7)
    x, indices, updates = random_array(rng, 101), rng.integers(0, 100, 60_000), random_array(rng, 60_000)
    net, expected = single("ScatterElements", x, indices, updates, reduction="add"), x.copy()
    np.add.at(expected, indices, updates)
    assert_matches(net.run_device(mem=mem), [expected], rtol=0)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64, np.float32])
def test_scatter_mean_is_exact_and_rounds_down(dtype):
    rng = np.random.default_rng(8)
    x, indices, updates = random_array(rng, 9, dtype), rng.integers(0, 8, 30), random_array(rng, 30, dtype)
    groups = [[own, *updates[indices == slot].tolist()] for slot, own in enumerate(x.tolist())]
    means = [sum(map(Fraction, group)) / len(group) for group in groups]
    expected = np.array([float(mean) if dtype in FLOATS else floor(mean) for mean in means], dtype)
    assert_matches(
        single("ScatterElements", x, indices, updates, reduction="mean", opset=29).run_numpy(), [expected]
    )


@pytest.mark.parametrize("spread", [(7, 3, 4), (7, 3, 2), (7, 2, 4)])
@pytest.mark.parametrize("given", [(7, 1, 1), (1, 1, 1)])
def test_scatter_with_a_broadcast_index(given, spread):
    rng, net = np.random.default_rng(10), Net()
    indices = net.op("Expand", rng.integers(-5, 5, given), spread)
    net.op(
        "ScatterElements", random_array(rng, (5, 3, 4)), indices, random_array(rng, spread), reduction="add"
    )
    check(net)


def test_max_unpool():
    net = Net()
    x = random_array(np.random.default_rng(9), (2, 3, 6, 4))
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    net.op("MaxUnpool", *single("MaxPool", x, outputs=2, **window).run_onnxruntime(), **window)
    check(net)


@pytest.mark.parametrize("index", [4, -5, 2**32])
def test_a_scatter_out_of_range_is_an_error(index):
    x = np.ones(4, np.float32)
    for op, indices in (("ScatterElements", [0, index]), ("ScatterND", [[0], [index]])):
        with pytest.raises(InputError, match="out of range"):
            single(op, x, np.int64(indices), x[:2]).run_device()


def test_refusals():
    x = np.ones((2, 3), np.float32)
    with pytest.raises(ModelError, match="cannot take 4 of 3"):
        single("TopK", x, [4], outputs=2).run_numpy()
    with pytest.raises(ModelError, match="do not fit"):
        single("ScatterND", x, np.int64([[0]]), x).run_numpy()
    with pytest.raises(ModelError, match="reduction"):
        single("ScatterElements", x, np.int64(x), x, reduction="median").run_numpy()
