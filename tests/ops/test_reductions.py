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

REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceProd": np.prod,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceL1": lambda x, **how: np.sum(abs(x), **how),
    "ReduceL2": lambda x, **how: np.sqrt(np.sum(x * x, **how)),
    "ReduceSumSquare": lambda x, **how: np.sum(x * x, **how),
    "ReduceLogSum": lambda x, **how: np.log(np.sum(x, **how)),
    "ReduceLogSumExp": lambda x, **how: np.log(np.sum(np.exp(x), **how)),
}


@pytest.mark.parametrize("op", REDUCTIONS)
def test_reductions(op):
    rng = np.random.default_rng(0)
    for _ in range(30):
        dtype, keepdims, noop = rng.choice(FLOATS), int(rng.integers(2)), int(rng.integers(2))
        x = np.asarray(rng.uniform(0.7, 1.3, random_shape(rng, 0, 8, 2)), dtype)
        x = x if op == "ReduceLogSum" else np.asarray(x * rng.choice([-1, 1], x.shape), dtype)
        axes = [axis - x.ndim * int(rng.integers(2)) for axis in range(x.ndim) if rng.random() < 0.4]
        if noop:
            net = single(op, x, axes, keepdims=keepdims, noop_with_empty_axes=1)
        else:
            net = single(op, x, axes=axes, keepdims=keepdims, opset=11)
        over = tuple(axes) if axes or noop else None
        expected = REDUCTIONS[op](x.astype(float), axis=over, keepdims=bool(keepdims))
        assert_matches(net.run_numpy(), [np.asarray(expected, dtype)])


@pytest.mark.parametrize("op", sorted(REDUCTIONS.keys() - {"ReduceMean"}))
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_of_nothing(op, axis):
    check(single(op, np.zeros((2, 0, 3), np.float32), [axis]))


def test_integer_reductions_are_exact():
    rng, net = np.random.default_rng(1), Net()
    x, flags = rng.integers(-(2**58), 2**58, (3, 7)), rng.random((6, 2)) < 0.5
    narrow = np.int32([2**31 - 1, 2**31 - 3])
    outputs = [net.op(op, x, [1], keepdims=0) for op in ("ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1")]
    outputs += [net.op("ReduceMean", narrow), net.op("ReduceMax", flags, [1], keepdims=0)]
    expected = [x.sum(1), x.max(1), x.min(1), abs(x).sum(1), np.int32([2**31 - 2]), flags.any(1)]
    assert_matches(net.run_numpy(*outputs), expected)
    assert_matches(net.run_device(*outputs, precision="fp16"), expected)


def test_log_sum_exp_far_from_zero():
    x = np.float32([[1000, 999], [-1000, -1001], [-np.inf, -np.inf], [np.inf, 0]])
    assert_matches(single("ReduceLogSumExp", x, [1], keepdims=0).run_numpy(), [np.logaddexp(*x.T)])


def with_ties(rng, shape, dtype):
    pool = random_array(rng, 3, dtype)
    if dtype in FLOATS:
        pool = np.append(pool, np.array([0, -0.0, np.inf, -np.inf, np.nan], dtype))
    return rng.choice(pool, shape)


def arg_expected(op, x, axis, last):
    function = np.argmax if op == "ArgMax" else np.argmin
    return x.shape[axis] - 1 - function(np.flip(x, axis), axis) if last else function(x, axis)


@pytest.mark.parametrize("dtype", [*SIGNED, *UNSIGNED, *FLOATS])
@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_arg_extremes(op, dtype):
    rng = np.random.default_rng(2)
    for _ in range(10):
        x, last = with_ties(rng, random_shape(rng, 1, 4), dtype), int(rng.integers(2))
        axis = int(rng.integers(-x.ndim, x.ndim))
        net = single(op, x, axis=axis, keepdims=0, select_last_index=last)
        assert_matches(net.run_numpy(), [arg_expected(op, x, axis, last)])


@pytest.mark.parametrize(("op", "dtype", "last"), [("ArgMax", np.float32, 0), ("ArgMin", np.int64, 1)])
def test_arg_extremes_on_the_device(op, dtype, last):
    x = with_ties(np.random.default_rng(3), (3, 1001, 2), dtype)
    net = single(op, x, axis=1, keepdims=0, select_last_index=last)
    check_device(net, expected=[arg_expected(op, x, 1, last)])


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [7, 11, 13])
def test_softmax_family(op, opset):
    rng = np.random.default_rng(opset)
    for _ in range(15):
        x = random_array(rng, random_shape(rng, 2, 5)) * 30
        axis = rng.choice([None, *range(0 if opset < 11 else -x.ndim, x.ndim)])
        check(single(op, x, axis=axis, opset=opset))


def test_log_softmax_keeps_a_probability_near_one():
    x = np.float32([[0, -18, -19], [5, 5, -np.inf]])
    expected = x - np.logaddexp.reduce(x.astype(float), 1, keepdims=True)
    assert_matches(single("LogSoftmax", x).run_device(), [expected.astype(np.float32)], atol=0)


@pytest.mark.parametrize("channels", [1, 5])
def test_spare_lanes_take_no_part(channels):
    rng, net = np.random.default_rng(4), Net(11)
    weight = -abs(random_array(rng, (channels, 2, 1, 1)))
    negative = net.op("Conv", abs(random_array(rng, (2, 2, 3, 3))), Const(weight))
    outputs = [net.op(op, negative, axes=[1]) for op in ("ReduceMax", "ReduceProd", "ReduceLogSumExp")]
    check_device(net, *outputs, net.op("ArgMax", negative, axis=1), net.op("Softmax", negative, axis=1))


@pytest.mark.parametrize("mem", STORAGES)
@pytest.mark.parametrize(("dtype", "precision"), [(np.float32, "fp16"), (np.float16, "fp32")])
def test_sums_beyond_the_range_of_half(mem, dtype, precision):
    x, net = np.random.default_rng(5).uniform(200, 400, (2, 5000)).astype(dtype), Net()
    name, exact = net.name(x), x.astype(float)
    outputs = [net.op("ReduceMean", name, [1]), net.op("Div", name, net.op("ReduceL2", name, [1]))]
    expected = [exact.mean(1, keepdims=True), exact / np.linalg.norm(exact, axis=1, keepdims=True)]
    results = net.run_device(*outputs, mem=mem, precision=precision)
    assert_matches(results, [array.astype(dtype) for array in expected], rtol=4e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_lowest_float_as_a_mask(precision):
    rng, net = np.random.default_rng(6), Net()
    hidden = net.op("Cast", np.arange(7) > rng.integers(0, 7, (5, 1)), to=1)
    mask = net.op("Mul", hidden, Const(np.finfo(np.float32).min))
    net.op("Softmax", net.op("Add", random_array(rng, (3, 5, 7)), mask))
    assert_matches(net.run_device(precision=precision), net.run_onnxruntime(), rtol=1e-2)


@pytest.mark.parametrize("op", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_losses(op, reduction):
    rng = np.random.default_rng(7)
    for ignored in (None, 1, -100, None, 9):
        x = random_array(rng, (6, 4, *random_shape(rng, 0, 3)))
        labels = rng.choice([0, 1, 2, 3, ignored or 0], x[:, 0].shape)
        weights = [rng.random(4, np.float32)] * int(rng.integers(2))
        net = single(op, x, labels, *weights, ignore_index=ignored, reduction=reduction)
        assert_matches(net.run_numpy(), net.run_onnx_reference())


def test_refusals():
    x = np.ones((2, 3), np.float32)
    with pytest.raises(ModelError, match="axis 2 is out of range"):
        single("ReduceSum", x, [2]).run_numpy()
    with pytest.raises(ModelError, match="empty"):
        single("ArgMax", x[:0]).run_numpy()
    with pytest.raises(InputError, match="out of range"):
        single("NegativeLogLikelihoodLoss", x, np.int64([0, 3])).run_numpy()
