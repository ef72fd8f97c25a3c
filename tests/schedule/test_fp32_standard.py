"""Every variant of product, convolution and attention, element by element, on hostile data.

The standard is in docs/accuracy.md. Each case compiles once, and then takes every kind of data.
"""

from functools import partial

import numpy as np
import pytest

from tests.schedule.test_decoding_kernels import FORMATS
from tests.schedule.test_matmul_kernels import VARIANTS, first_of
from tests.support import kernels
from tests.support.graphs import Const, Net
from tests.support.hostile import KINDS, TOLERANCE, assert_meets_standard, hostile, varied_filters
from tests.support.kernels import convolve, engine_for, normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SLOW = pytest.mark.slow
LONG = 49152
ROUNDS = [1, pytest.param(12, marks=SLOW)]


def check(engine, net, kernel, reference, rounds, pick=None):
    """`reference` takes the inputs in float64, and gives the arguments of `assert_meets_standard`."""
    executable = engine.replay(engine.compile(kernels.tuned_network(engine, net, (), pick)))
    assert any(kernel in layer.kernel for layer in executable.plan.layers) != kernels.is_disabled(kernel)
    rng = np.random.default_rng(0)
    for kind in [*KINDS] * rounds:
        for name, array in net.feeds.items():
            feeds = net.feeds | {name: hostile(rng, kind, array.shape)}
            kernels.poison(executable)
            (actual,) = executable.run(feeds).values()
            exact, magnitudes, *tolerance = reference(*(x.astype(np.float64) for x in feeds.values()))
            assert_meets_standard(actual, exact, magnitudes, f"{kind} in {name}", *tolerance)


def bilinear(function, *constants):
    return lambda *xs: (function(*xs, *constants), function(*map(np.abs, (*xs, *constants))))


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize(("profile", "variant"), VARIANTS)
def test_products(profile, variant, rounds):
    net, rng = Net(), np.random.default_rng(1)
    net.op("MatMul", normal(rng, 2, 3 if variant == "vector" else 139, 203), normal(rng, 2, 203, 75))
    check(engine_for(profile), net, variant, bilinear(np.matmul), rounds, first_of(variant))


def flat(rng, *shape):
    """The same along the last axis but one, so that every addition to a sum rounds the same way."""
    return rng.uniform(0.1, 1, shape[-1]).astype(np.float32) * np.ones(shape, np.float32)


@pytest.mark.parametrize(("profile", "variant"), VARIANTS)
def test_long_products(profile, variant):
    def unsplit(choices):
        return first_of(variant)(
            x for x in choices if x.splits == 1 and (x.slices == 1 or variant == "vector")
        )

    net, b = Net(), flat(np.random.default_rng(1), LONG, 40)
    net.op("MatMul", np.ones((3, LONG), np.float32), Const(b))
    (actual,), _ = kernels.run(engine_for(profile), net, pick=unsplit)
    np.testing.assert_allclose(actual, LONG * b[:3], TOLERANCE)


@SLOW
@pytest.mark.parametrize("profile", ["cpu", "desktop", "nvidia"])
def test_every_tile(profile):
    engine, net, rng = engine_for(profile), Net(), np.random.default_rng(1)
    filters = varied_filters(rng, 72, 56, 3, 3)
    net.op("Conv", normal(rng, 1, 56, 11, 13), Const(filters), pads=[1] * 4)
    (problem,) = engine.schedule(kernels.network_of(net, ())).problems.values()
    for choice in kernels.candidates(problem, engine.info):
        if choice.splits in (1, 3):
            reference = bilinear(partial(convolve, pads=[1] * 4), filters)
            check(engine, net, str(choice), reference, 1, lambda _, choice=choice: choice)


def convolution(x_shape, filters_shape, **attributes):
    net, rng = Net(), np.random.default_rng(2)
    filters = varied_filters(rng, *filters_shape)
    net.op("Conv", normal(rng, *x_shape), Const(filters), **attributes)
    return net, bilinear(partial(convolve, **attributes), filters)


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("conv", ["direct", pytest.param("im2col", marks=SLOW)])
@pytest.mark.parametrize(("profile", "variant"), VARIANTS)
def test_convolutions_as_products(profile, variant, conv, rounds):
    side = 3 if variant == "vector" else 13
    net, reference = convolution((1, 27, side, side), (45, 27, 3, 2), pads=[1, 0, 1, 1], strides=[1, 2])
    check(engine_for(profile, conv=conv), net, variant, reference, rounds, first_of(variant))


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize(
    ("profile", "mem", "kernel", "x_shape", "filters_shape", "group"),
    [
        ("cpu", "buffer", "winograd", (2, 27, 18, 21), (61, 27, 3, 3), 1),
        ("narrow cpu", "buffer", "winograd", (1, 256, 14, 15), (21, 256, 3, 3), 1),
        pytest.param("narrow cpu", "buffer", "winograd", (1, 512, 14, 15), (21, 512, 3, 3), 1, marks=SLOW),
        pytest.param("cpu", "image", "winograd", (1, 130, 23, 13), (35, 130, 3, 3), 1, marks=SLOW),
        ("cpu", "buffer", "grouped", (1, 15, 9, 11), (21, 5, 3, 3), 3),
        ("cpu", "buffer", "stem", (2, 3, 9, 41), (23, 3, 3, 3), 1),
        ("cpu", "buffer", "depthwise", (1, 21, 9, 11), (21, 1, 3, 3), 21),
        ("desktop", "image", "depthwise", (1, 21, 9, 11), (21, 1, 3, 3), 21),
    ],
)
def test_convolutions_with_kernels_of_their_own(profile, mem, kernel, x_shape, filters_shape, group, rounds):
    net, reference = convolution(x_shape, filters_shape, pads=[1, 0, 2, 1], group=group)
    check(engine_for(profile, mem=mem), net, kernel, reference, rounds)


@pytest.mark.parametrize("rounds", ROUNDS)
def test_separable_convolutions(rounds):
    net, rng = Net(), np.random.default_rng(3)
    weights = [varied_filters(rng, *x) for x in [(44, 11, 1, 1), (44, 1, 3, 3), (13, 44, 1, 1)]]
    wide = net.op("Conv", normal(rng, 1, 11, 60, 57), Const(weights[0].clip(-1, 1) / 16))
    filtered = net.op("Conv", wide, Const(weights[1].clip(-1, 1)), group=44, pads=[1] * 4)
    net.op("Conv", filtered, Const(weights[2].clip(-1, 1)))

    def all_three(x, first, second, third):
        return convolve(convolve(convolve(x, first / 16), second, group=44, pads=[1] * 4), third)

    check(engine_for("cpu"), net, "separable", bilinear(all_three, *(x.clip(-1, 1) for x in weights)), rounds)


def test_whole_numbers_convolve_exactly():
    net, rng = Net(), np.random.default_rng(4)
    x, filters = rng.integers(0, 9, (1, 32, 20, 20)), rng.integers(-8, 9, (16, 32, 3, 3)) / 4
    net.op("Conv", x.astype(np.float32), Const(filters, np.float32))
    np.testing.assert_array_equal(kernels.run(engine_for("cpu"), net)[0][0], convolve(x, filters))


QUICK_FORMATS = {("cpu", "4 bits"), ("narrow cpu", "2 bits"), ("desktop", "4 bits, zeros"), ("cpu", "floats")}


@pytest.mark.parametrize(
    ("profile", "form", "rows"),
    [
        pytest.param(profile, form, rows, marks=[SLOW] * (rows > 1 or (profile, form) not in QUICK_FORMATS))
        for profile in ("cpu", "narrow cpu", "desktop", "mobile", "nvidia")
        for form in FORMATS
        for rows in (1, 21)
    ],
)
def test_one_row_and_packed_weights(profile, form, rows):
    def product(a):
        net = Net()
        FORMATS[form](net, np.random.default_rng(5), a, 272, 75)
        return net

    (weights,) = product(np.eye(272, dtype=np.float32)).run_numpy()
    kernel = "matvec" if rows == 1 and form != "odd blocks" else ""
    net = product(normal(np.random.default_rng(6), rows, 272))
    check(engine_for(profile), net, kernel, bilinear(np.matmul, weights), 4)


@pytest.mark.parametrize("profile", ["nvidia", pytest.param("cpu", marks=SLOW)])
def test_float16_weights_stay_halves_under_floats(profile):
    net, rng = Net(), np.random.default_rng(5)
    weights, a = normal(rng, 203, 75).astype(np.float16), normal(rng, 139, 203).astype(np.float16)
    net.op("MatMul", net.op("Mul", a, a), Const(weights))
    (actual,), plan = kernels.run(engine_for(profile), net)
    np.testing.assert_allclose(actual, np.square(a, dtype=float) @ weights, 1e-3, 1e-4)
    assert plan.bytes_of("weights") < 2 * weights.nbytes


def attend(q, k, v, mask, own):
    """A score is a product, whose own error is a relative error of its weight."""
    scores = np.where(own, q @ k.swapaxes(2, 3) / 4 + mask, -np.inf)
    reach = np.nan_to_num(np.abs(q) @ np.abs(k).swapaxes(2, 3) / 4, posinf=0) * own
    doubt = 2e-6 * reach
    best = np.max(scores - doubt, -1, keepdims=True)
    doubt = np.where(scores + doubt > best - 110, doubt, 0).max(-1, keepdims=True)
    sees_nothing = (scores == -np.inf).all(-1, keepdims=True) & ~own.all()  # the operator then gives zeros
    weights = np.where(sees_nothing, 0, kernels.softmax(scores))
    terms = np.where(own[..., None], weights[..., None] * v[:, :, None], 0)
    exact, magnitudes = terms.sum(3), np.abs(terms).sum(3)
    # Where the scores are too large for fp32 to tell apart, or a weight is subnormal, either answer is right.
    is_subnormal = ((weights < 1e-37) & (scores > -np.inf))[..., None]
    lost = np.abs(np.where(is_subnormal, terms, 0)).sum(3)
    is_open = (doubt > 0.1) | (reach.max(-1, keepdims=True) > 1e37) | np.isinf(lost)
    magnitudes = np.where(is_open, np.inf, magnitudes + lost / TOLERANCE)
    return np.where(is_open, 0, exact), magnitudes, TOLERANCE + 3 * doubt


each_attention = pytest.mark.parametrize(
    ("profile", "variant", "queries", "size"),
    [
        ("cpu", "panel", 37, 16),
        ("cpu", "row", 2, 32),
        ("desktop", "tiled", 37, 12),
        ("desktop", "split", 2, 12),
        ("mobile", "register", 37, 12),
        ("nvidia", "tensor", 75, 32),
        ("nvidia", "split", 2, 40),
    ],
)


@SLOW
@each_attention
def test_long_attention(profile, variant, queries, size):
    net, rng = Net(23), np.random.default_rng(7)
    k, v = flat(rng, 1, 1, LONG, size), flat(rng, 1, 1, LONG, size)
    net.op("Attention", normal(rng, 1, 1, queries, size), k, v)
    (actual,), plan = kernels.run(engine_for(profile), net)
    assert any(f"attention_{variant}" == x.kernel for x in plan.layers) != kernels.is_disabled(variant)
    np.testing.assert_allclose(actual, v[:, :, :queries], TOLERANCE)


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("is_causal", [False, True])
@each_attention
def test_attention(profile, variant, queries, size, is_causal, rounds):
    net, rng, keys = Net(23), np.random.default_rng(7), 131 if queries > 2 else 701
    q, k, v = (net.name(normal(rng, 1, 2, tokens, size)) for tokens in (queries, keys, keys))
    own, mask = np.ones((queries, keys), bool), np.zeros(keys, np.float32)
    if is_causal:  # later keys are none of a query's terms
        own = np.tril(own)
        net.op("Attention", q, k, v, is_causal=1, scale=0.25)
    else:  # masked keys are terms with a weight of zero
        mask[rng.random(keys - 1).argsort()[:9]] = -np.inf
        scores = net.op("MatMul", q, net.op("Transpose", k, perm=(0, 1, 3, 2)))
        masked = net.op("Add", net.op("Mul", scores, Const(0.25, np.float32)), Const(mask))
        net.op("MatMul", net.op("Softmax", masked), v)
    check(engine_for(profile), net, f"attention_{variant}", partial(attend, mask=mask, own=own), rounds)
