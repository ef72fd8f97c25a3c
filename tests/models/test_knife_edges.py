"""Seeded random graphs whose result turns on a last bit or a tiny value, checked against onnxruntime."""

import itertools

import numpy as np
import pytest

from tests.support.graphs import L2_LIMITS, STORAGES, Const, Net, assert_within, random_array

KINDS = []


def kind(build):
    KINDS.append(build)
    return build


def number(value):
    return Const(value, np.float32)


def rows(rng):
    return random_array(rng, (int(rng.integers(40, 90)), int(rng.choice([5, 16, 19, 32, 70]))))


def computed(net, rng, x):
    """An inexact function of the input, ending in a product or a library function."""
    x = net.op("Add", x, number(rng.uniform(0.1, 1)))
    last = str(rng.choice(["Mul", "Exp", "Tanh", "Erf", "Sin", "Sigmoid", "Atan", "Softplus"]))
    if last == "Mul":
        return net.op("Mul", x, number(rng.uniform(0.1, 1)))
    return net.op(last, net.op("Mul", x, number(0.3)))


def picture(rng):
    return random_array(rng, (2, int(rng.integers(1, 9)), *rng.integers(9, 20, 2).tolist()))


def pooled(net, x):
    return net.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)


@kind
def equal_to_an_extreme(net, rng):
    outputs = []
    for dtype in (7, 1, 9, 7):  # as int64 it has no vector form
        v = computed(net, rng, rows(rng))
        extreme = net.op(str(rng.choice(["ReduceMax", "ReduceMin"])), v, [int(rng.choice([1, 1, 0]))])
        outputs.append(net.op("Cast", net.op("Equal", v, extreme), to=dtype))
    return outputs


@kind
def zero_or_one_at_the_maximum(net, rng):
    v, w = computed(net, rng, rows(rng)), net.op("Abs", computed(net, rng, rows(rng)))
    gap = net.op("Sign", net.op("Sub", v, net.op("ReduceMax", v, [1])))
    share = net.op("Div", w, net.op("ReduceMax", w, [1]))
    return gap, net.op("Less", share, number(1))


@kind
def a_product_less_itself(net, rng):
    x = rows(rng)
    a, b = net.name(x), net.name(random_array(rng, x.shape))
    product = net.op("Mul", a, b)
    differences = net.op("Sub", net.op("Mul", a, b), net.op("Mul", b, a)), net.op("Sub", product, product)
    return [net.op("Sqrt", difference) for difference in differences]


@kind
def scaled_masks(net, rng):
    outputs = []
    for huge in (-1e9, -1e30, -3e38):
        x = rows(rng)
        mask = np.float32(rng.random(x.shape) < 0.3) * np.float32(huge)
        mask[::3] = huge
        scores = net.op("Mul", net.op("Add", x, mask), number(rng.uniform(0.1, 0.9)))
        outputs.append(net.op(str(rng.choice(["Softmax", "Softmax", "LogSoftmax"])), scores))
    return outputs


@kind
def scaled_masks_in_attention(net, rng):
    outputs = []
    for queries, huge in ((int(rng.integers(5, 70)), -1e30), (1, -1e12)):
        q, k, v = (random_array(rng, (2, 2, n, 32)) for n in (queries, 37, 37))
        mask = np.float32(rng.random((2, 1, 1, 37)) < [[[[0.3]]], [[[1]]]]) * np.float32(huge)
        scores = net.op("Add", net.op("MatMul", q, net.op("Transpose", k, perm=[0, 1, 3, 2])), mask)
        outputs.append(net.op("MatMul", net.op("Softmax", net.op("Mul", scores, number(0.1767767))), v))
    return outputs


@kind
def rounding_by_a_large_constant(net, rng):
    outputs = []
    for large, back in ((12582912, 12582912), (12582912, 12582900), (3 * 2**20, 3 * 2**20)):
        x = np.float32(rng.integers(-8, 9, (20, 12)))
        # Every sum is exact, in halves too.
        weight = np.float32(rng.integers(-8, 9, (12, 9)) / 16)
        v = net.op("MatMul", x, Const(weight))
        outputs.append(net.op("Sub", net.op("Add", v, number(large)), number(back)))
    return outputs


@kind
def peaks(net, rng):
    outputs = []
    for test in ("Equal", "GreaterOrEqual", "Sub"):
        x = net.name(picture(rng)) if rng.random() < 0.5 else computed(net, rng, picture(rng))
        found = net.op(test, x, pooled(net, x))
        found = net.op("Equal", found, number(0)) if test == "Sub" else found
        outputs.append(net.op("Where", found, x, number(0)) if rng.random() < 0.5 else found)
    return outputs


@kind
def decisions_on_a_pooled_copy(net, rng):
    x = pooled(net, 40 * picture(rng))
    lowest = net.op("Neg", pooled(net, net.op("Neg", y := net.name(picture(rng)))))
    flat = net.op("Flatten", pooled(net, 1 + picture(rng) / 1000))
    return (
        net.op("Cast", net.op("Floor", x), to=7),
        net.op("Equal", y, lowest),
        net.op("ArgMax", flat, axis=1),
        net.op("TopK", flat, [5], outputs=2)[1],
    )


@kind
def guards_near_zero(net, rng):
    outputs = []
    for guard in ("Add", "Max", "Add"):
        a = net.op("Relu", rows(rng))
        b = net.op(guard, a, number(10.0 ** -rng.integers(8, 13)))
        b = net.op("Sqrt", b) if rng.random() < 0.3 else b
        outputs += [net.op("Log", b), net.op("Div", a, b), net.op("Reciprocal", net.op("Transpose", b))]
    return outputs


@kind
def guards_behind_other_layers(net, rng):
    guarded = net.op("Add", net.op("Relu", picture(rng) - 2), number(1e-9))
    x = rows(rng)
    energy = net.op("Add", net.op("Relu", x - 3), number(1e-10))
    bands = net.op("MatMul", energy, Const(np.abs(random_array(rng, (x.shape[1], 8)))))
    chances = net.op("Softmax", 8 * rows(rng))
    clipped = net.op("Clip", net.op("Sigmoid", 3 * rows(rng)), number(1e-3), number(1 - 1e-4))
    rest = net.op("Sub", number(1), clipped)
    return (
        *(net.op("Log", y) for y in (pooled(net, guarded), bands, chances, clipped, rest)),
        net.op("Transpose", chances),
        net.op("ReduceSum", bands, [0]),
    )


def cases():
    """By default each kind runs in both precisions, under one storage each."""
    for (place, build), seed, mem, precision in itertools.product(
        enumerate(KINDS), range(6), STORAGES, L2_LIMITS
    ):
        is_default = seed == 0 and mem == STORAGES[(place + (precision == "fp16")) % 2]
        name = f"{build.__name__}-{seed}-{mem}-{precision}"
        yield pytest.param(build, seed, mem, precision, id=name, marks=() if is_default else pytest.mark.slow)


@pytest.mark.parametrize(("build", "seed", "mem", "precision"), list(cases()))
def test_kind(build, seed, mem, precision):
    net = Net()
    outputs = build(net, np.random.default_rng(seed))
    results = net.run_device(*outputs, mem=mem, precision=precision, no_host=True, use_cache=False)
    for actual, expected in zip(results, net.run_onnxruntime(*outputs), strict=True):
        assert_within(actual, expected, precision)
