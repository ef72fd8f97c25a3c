"""Seeded random graphs for kinds of fault that other runtimes have had, checked against onnxruntime."""

import itertools

import numpy as np
import pytest

from tests.support.graphs import L2_LIMITS, STORAGES, Const, Net, assert_within, random_array

KINDS = []


def kind(build):
    KINDS.append(build)
    return build


def picture(rng, channels=None):
    ragged = rng.choice([1, 2, 3, 5, 6, 7, 9]) if channels is None else channels
    return random_array(rng, (rng.integers(1, 3), ragged, rng.integers(5, 12), rng.integers(5, 12)))


def conv(net, rng, x, channels, filters, size=3, **attributes):
    weight = random_array(rng, (filters, channels, size, size)) / np.float32(size * channels**0.5)
    return net.op("Conv", x, Const(weight), **({"pads": [size // 2] * 4} | attributes))


def convolved(net, rng, x=None):
    """A tensor with spare lanes in its last texel, and its number of channels."""
    x, channels = picture(rng) if x is None else x, int(rng.choice([2, 3, 5, 6, 7, 9]))
    return conv(net, rng, x, x.shape[1], channels), channels


@kind
def undefined_spare_lanes(net, rng):
    y, channels = convolved(net, rng)
    positive = net.op("Add", net.op("Abs", y), Const(np.ones((channels, 1, 1), np.float32)))
    op = rng.choice(["Div", "Log", "Reciprocal"])
    z = net.op(op, y, positive) if op == "Div" else net.op(op, positive)
    conv(net, rng, z, channels, 5)


@kind
def channel_boundaries_inside_a_texel(net, rng):
    x = picture(rng)
    parts, counts = zip(*(convolved(net, rng, x) for _ in range(3)))
    cut = int(rng.integers(1, sum(counts)))
    halves = net.op("Split", net.op("Concat", *parts, axis=1), [cut, sum(counts) - cut], axis=1, outputs=2)
    return [conv(net, rng, half, count, 3) for half, count in zip(halves, (cut, sum(counts) - cut))]


@kind
def spare_lanes_in_a_reduction(net, rng):
    below = net.op("Sub", Const(-1, np.float32), net.op("Abs", convolved(net, rng)[0]))
    reduced = [net.op(op, below, [1]) for op in ("ReduceMax", "ReduceMean", "ReduceLogSumExp")]
    return [*reduced, net.op("ReduceMin", net.op("Neg", below), [1]), net.op("Softmax", below, axis=1)]


@kind
def one_channel_broadcast(net, rng):
    x = picture(rng)
    many, one = convolved(net, rng, x)[0], conv(net, rng, x, x.shape[1], 1)
    op = rng.choice(["Sub", "Mul", "Max"])
    return [net.op(op, many, one), net.op(op, one, many)]


@kind
def wider_than_any_image(net, rng):
    x = random_array(rng, (1, 2, rng.integers(70000, 90000)))
    y = net.op("Conv", x, Const(random_array(rng, (5, 2, rng.integers(2, 9)))), strides=[rng.integers(1, 3)])
    net.op("Conv", net.op("Relu", y), Const(random_array(rng, (3, 5, 3))))


@kind
def long_sums(net, rng):
    x = net.op("Relu", random_array(rng, (1, 3, rng.integers(200, 300), rng.integers(200, 300))) + 20)
    return [net.op("GlobalAveragePool", x), net.op("ReduceMean", x, [3, 2]), net.op("ReduceL2", x, [2, 3])]


@kind
def large_intermediates(net, rng):
    x = net.name(random_array(rng, (3, rng.integers(50, 400))) * 400)
    squares = net.op("Mul", x, x) if rng.integers(2) else net.op("Pow", x, Const(2, np.float32))
    net.op("Div", x, net.op("Sqrt", net.op(rng.choice(["ReduceSum", "ReduceMean"]), squares, [1])))


@kind
def lowest_float_as_a_mask(net, rng):
    tokens = rng.integers(3, 20)
    q, k, v = (
        random_array(rng, shape) for shape in [(2, 2, tokens, 8), (2, 2, 8, tokens), (2, 2, tokens, 8)]
    )
    hidden = np.float32(np.arange(tokens) >= rng.integers(1, tokens, (2, 1, 1, 1)))
    mask = net.op("Mul", hidden, Const(np.finfo(np.float32).min))
    net.op("MatMul", net.op("Softmax", net.op("Add", net.op("MatMul", q, k), mask)), v)


@kind
def activations_far_from_zero(net, rng):
    x = net.name(random_array(rng, (7, 31)) * 10 ** rng.uniform(0, 3.5, (7, 31)).astype(np.float32))
    ops = rng.choice(["Sigmoid", "Tanh", "Softplus", "Mish", "Gelu", "Elu", "Erf", "LogSoftmax"], 4, False)
    return [*(net.op(op, x) for op in ops), net.op("Gelu", x, approximate="tanh")]


@kind
def exact_integers(net, rng):
    a, b = net.name(rng.integers(-(2**61), 2**61, (5, 7))), net.name(rng.integers(2**33, 2**40, 7))
    total = net.op("Add", a, b)
    return [
        net.op("Mod", total, b),
        net.op("Div", a, b),
        net.op("Transpose", total),
        net.op("Less", a, total),
    ]


@kind
def a_fused_value_that_is_also_an_output(net, rng):
    y, channels = convolved(net, rng)
    chain = [y, net.op("Add", y, Const(random_array(rng, (channels, 1, 1))))]
    chain.append(net.op("Relu", chain[-1]))
    return [*rng.choice(chain, 2, False).tolist(), net.op("Add", chain[-1], y)]


@kind
def depthwise_with_every_attribute(net, rng):
    x = picture(rng, rng.integers(2, 10))
    dilations, strides, pads = (rng.integers(1, 3, count).tolist() for count in (2, 2, 4))
    filters = x.shape[1] * rng.integers(1, 3)
    conv(net, rng, x, 1, filters, group=x.shape[1], dilations=dilations, strides=strides, pads=pads)


@kind
def transposed_convolution_padding(net, rng):
    x, strides = picture(rng), rng.integers(2, 4, 2)
    weight = Const(random_array(rng, (x.shape[1], 3, *rng.integers(2, 5, 2))))
    extra, pads = rng.integers(0, strides).tolist(), rng.integers(0, 3, 4).tolist()
    net.op("ConvTranspose", x, weight, strides=strides.tolist(), output_padding=extra, pads=pads)


@kind
def sizes_that_nothing_divides(net, rng):
    rows, depth, cols = rng.choice([1, 7, 13, 67, 131, 257], 3)
    a, b = net.name(random_array(rng, (rows, depth))), random_array(rng, (depth, cols))
    return [net.op("MatMul", a, b), net.op("MatMul", a, Const(b))]


@kind
def fractional_scales(net, rng):
    x, scales = net.name(picture(rng)), Const([1, 1, *rng.choice([0.6, 0.75, 1.3, 1.5, 2.5], 2)], np.float32)
    rounding = rng.choice(["round_prefer_floor", "round_prefer_ceil"])
    halves = Const([1, 1, 0.5, 2], np.float32)  # exact ties
    return [
        net.op("Resize", x, None, scales, mode="linear"),
        net.op("Resize", x, None, halves, nearest_mode=rounding),
    ]


@kind
def softmax_before_opset_13(net, rng):
    net.opset = int(rng.integers(7, 13))
    y = convolved(net, rng)[0]
    return [net.op("Softmax", y), net.op("LogSoftmax", y, axis=rng.integers(0, 4))]


@kind
def slice_bounds_at_run_time(net, rng):
    starts, ends = rng.integers(-4, -1, 2), rng.permutation([2**63 - 1, -1])
    net.op("Slice", convolved(net, rng)[0], starts, ends, np.array([-1, 2]), rng.integers(1, 3, 2))


def cases():
    """By default each kind runs once, in one of the four settings."""
    settings = list(itertools.product(STORAGES, L2_LIMITS))
    for (place, build), seed, setting in itertools.product(enumerate(KINDS), range(3), settings):
        is_default = seed == 0 and setting == settings[place % 4]
        name = "-".join([build.__name__, str(seed), *setting])
        yield pytest.param(build, seed, *setting, id=name, marks=() if is_default else pytest.mark.slow)


@pytest.mark.parametrize(("build", "seed", "mem", "precision"), list(cases()))
def test_kind(build, seed, mem, precision):
    net = Net()
    outputs = build(net, np.random.default_rng(seed)) or ()
    results = net.run_device(*outputs, mem=mem, precision=precision, no_host=True, use_cache=False)
    for actual, expected in zip(results, net.run_onnxruntime(*outputs), strict=True):
        assert_within(actual, expected, precision)
