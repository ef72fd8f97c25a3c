"""Each built-in function that generated code calls, on the default device, against NumPy in float64."""

import math

import numpy as np
import pytest

from clinfer.ir.expr import FLOAT_FUNCTIONS
from clinfer.runtime.devices import choose_device
from clinfer.schedule.codegen import expression
from tests.support.graphs import Const, Net, type_code
from tests.support.kernels import engine_for, run

UNARY = {name.capitalize(): getattr(np, name) for name in sorted(FLOAT_FUNCTIONS - {"erf", "rint", "trunc"})}
UNARY |= {
    "Erf": np.vectorize(math.erf),
    "Round": np.rint,
    "Abs": np.abs,
    "Reciprocal": np.reciprocal,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(0, x),
}
BINARY = {"Pow": np.power, "Mod": np.fmod, "Div": np.divide, "Min": np.minimum, "Max": np.maximum}
ANGULAR = ("Sin", "Cos", "Tan")
PROFILES = {16: "cpu", 8: "narrow cpu", 4: "desktop", 1: "desktop"}
ULPS = 16  # the most that OpenCL allows any function
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def awkward(rng, count, dtype):
    """Ordinary, huge, tiny, subnormal, infinite and NaN, in any order."""
    limits = np.finfo(dtype)
    special = [0, 0.5, 1, 2, 2.5, 3, 1e-4, 88.5, 89.3, 200, 2**23 - 1, 2**23, 1.7e9, np.inf, np.nan]
    special += [limits.max, limits.tiny, limits.tiny / 64]
    kinds = [
        rng.choice(special, count),
        rng.normal(0, 1, count),
        rng.normal(0, 30, count),
        2 ** rng.uniform(limits.minexp, limits.maxexp, count),
    ]
    return (np.choose(rng.integers(0, len(kinds), count), kinds) * rng.choice([-1, 1], count)).astype(dtype)


def in_lanes(lanes, net, outputs, changes=None):
    """A result of eight bytes has no vector form, so its kernel computes scalars."""
    engine = engine_for(PROFILES[lanes], changes, mem="buffer")
    if lanes > 1 or any(x.dtype == np.float64 for x in net.feeds.values()):
        return run(engine, net, *outputs)[0]
    for op, dtype in (("Cast", np.float32), ("BitCast", np.int32), ("Cast", np.int64)):
        outputs = [net.op(op, y, to=type_code(dtype)) for y in outputs]
    return [y.astype(np.int32).view(np.float32) for y in run(engine, net, *outputs)[0]]


def flushed(x):
    return np.where(abs(x) < np.finfo(x.dtype).tiny, x * 0, x) if x.itemsize == 4 else x


def check_functions(names, lanes, dtype):
    """A device may take a subnormal for zero."""
    if dtype == np.float64 and not choose_device().info.has_fp64:
        pytest.skip("needs float64")
    rng, net = np.random.default_rng(lanes), Net(29)
    operands = [awkward(rng, 16 * 1024, dtype) for _ in range(2)]
    a, b = map(net.name, operands)
    outputs = [
        net.op(name, a) if name in UNARY else net.op(name, a, b, fmod=1 if name == "Mod" else None)
        for name in names
    ]
    limits = np.finfo(dtype)
    tolerance = limits.eps * (1 if dtype == np.float16 else ULPS)
    for name, actual in zip(names, in_lanes(lanes, net, outputs)):
        is_right = np.zeros(actual.shape, bool)
        for inputs in (operands, map(flushed, operands)):
            x, y = (operand.astype(np.float64) for operand in inputs)
            wanted = (UNARY[name](x) if name in UNARY else BINARY[name](x, y)).astype(dtype)
            is_right |= np.isclose(actual.astype(dtype), wanted, tolerance, limits.tiny, equal_nan=True)
        wrong = [array[~is_right][:4] for array in (*operands, actual, wanted)]
        assert is_right.all(), "{} of {} and {} is {}, not {}".format(name, *wrong)


def shapes(*quick):
    every = [*((lanes, dtype) for lanes in PROFILES for dtype in (np.float32, np.float16)), (1, np.float64)]
    return [pytest.param(*shape, marks=() if shape in quick else slow) for shape in every]


@pytest.mark.parametrize(("lanes", "dtype"), shapes((16, np.float32)))
def test_a_large_angle_leaves_its_neighbours_alone(lanes, dtype):
    check_functions(ANGULAR, lanes, dtype)


@pytest.mark.parametrize(("lanes", "dtype"), shapes())
def test_every_other_function_beside_awkward_neighbours(lanes, dtype):
    check_functions([name for name in UNARY | BINARY if name not in ANGULAR], lanes, dtype)


@slow
@pytest.mark.parametrize("lanes", PROFILES)
def test_conversions_beside_awkward_neighbours(lanes):
    rng, net = np.random.default_rng(lanes), Net(29)
    x, whole = awkward(rng, 4096, np.float32), rng.integers(-(2**31), 2**31, 4096, np.int32)
    outputs = [net.op("Cast", v, to=type_code(t)) for v, t in ((x, "f2"), (x, "i4"), (whole, "f4"))]
    halves, truncated, floats = in_lanes(lanes, net, outputs)
    np.testing.assert_array_equal(halves, x.astype(np.float16))
    np.testing.assert_array_equal(truncated[abs(x) < 2**31], np.trunc(x[abs(x) < 2**31]))
    np.testing.assert_array_equal(floats, whole.astype(np.float32))


@pytest.fixture(params=["inexact", pytest.param("as it is", marks=slow)])
def changes(request, monkeypatch):
    """An inexact device's quotients, roots and powers are two ulps off, up or down by an operand's bits."""
    if request.param == "as it is":
        return {}
    write = expression.c_operation

    def roughly(node, args, lanes):
        text, n = write(node, args, lanes), str(lanes) * (lanes > 1)
        if node.op not in ("div", "sqrt", "pow") or node.dtype != np.float32:
            return text
        return f"({text} * ((as_int{n}({args[-1]}) & 0x210000) != 0 ? (float{n})(1.0000001f) : 0.9999999f))"

    monkeypatch.setattr(expression, "c_operation", roughly)
    return {"exact_division": False, "has_avx2": False, "has_vnni": False, "name": "Mali", "vendor": "ARM"}


WIDTHS = [4, *(pytest.param(lanes, marks=slow) for lanes in (1, 16))]


def assert_same_bits(actual, wanted):
    np.testing.assert_array_equal(actual, wanted)
    np.testing.assert_array_equal(*(np.signbit(x[~np.isnan(wanted)]) for x in (actual, wanted)))


@pytest.mark.parametrize("lanes", WIDTHS)
def test_quotients_and_roots_are_correctly_rounded(changes, lanes):
    rng, net = np.random.default_rng(0), Net(29)
    n, m = np.float32(rng.integers(1, 4096, (2, 1 << 16)))
    any_bits = rng.integers(0, 2**32, (2, 1 << 16), np.uint32).view(np.float32)
    odd = [awkward(rng, 1 << 16, np.float32) for _ in range(2)]
    a, b = np.concatenate([[n * m, n], [n * n, n], odd, odd[:1] * 2, any_bits], axis=1)
    x, y = net.name(a), net.name(b)
    outputs = [net.op("Div", x, y), net.op("Reciprocal", y), net.op("Sqrt", x), net.op("Mod", x, y, fmod=1)]
    *results, rest = in_lanes(lanes, net, outputs, changes)
    for actual, wanted in zip(results, (a / b, 1 / b, np.sqrt(a)), strict=True):
        assert_same_bits(actual, wanted)
    np.testing.assert_array_equal(rest[: 2 * n.size], 0)


@pytest.mark.parametrize("lanes", WIDTHS)
def test_a_power_that_a_float_holds_is_exact(changes, lanes):
    bases = np.concatenate([np.arange(-20, 700), np.arange(1, 64) ** 4, 2.0 ** np.arange(-120, 120), [6561]])
    exponents = np.concatenate([np.arange(-4, 25), np.arange(-8, 16) / 4, [0.125, 100, -100]])
    a, b = np.float32(np.meshgrid([*bases, *bases / 16], exponents)).reshape(2, -1)
    wanted, net = np.power(a.astype(np.float64), b), Net(29)
    is_held = (wanted == np.float32(wanted)) & (abs(wanted) >= 2.0**-126) & (a != 0)
    (actual,) = in_lanes(lanes, net, [net.op("Pow", a, b)], changes)
    np.testing.assert_array_equal(actual[is_held], wanted[is_held])
    np.testing.assert_allclose(actual, np.float32(wanted), ULPS * 2.0**-23, 2.0**-126)


def test_means_and_quantisers_round_as_exact_division_does(changes):
    net, n = Net(29), np.arange(1, 201, dtype=np.float32)
    rows, ties = n[:, None].repeat(41, 1), (n - 100.5) * 41
    outputs = [
        net.op("ReduceMean", rows, [1], keepdims=0),
        net.op("Mean", n, n, n),
        net.op("QuantizeLinear", ties, Const(41, np.float32), Const(0, np.int8)),
    ]
    for actual, wanted in zip(in_lanes(4, net, outputs, changes), (n, n, np.rint(n - 100.5)), strict=True):
        np.testing.assert_array_equal(actual, wanted)
