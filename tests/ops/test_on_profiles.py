"""Generated kernel text against the NumPy evaluator, as planned for a CPU and for a GPU."""

import numpy as np
import pytest

from tests.ops.test_elementwise import ACTIVATIONS, FAR, MATHS, SPECIAL, extremes
from tests.ops.test_movement import chain
from tests.support.graphs import ALL_TYPES, FLOATS, Const, Net, assert_matches, random_array, type_code
from tests.support.kernels import engine_for, run, stored


def agrees(profile, net, *outputs, mem="buffer", **tolerances):
    results, _ = run(engine_for(profile, mem=mem), net, *outputs)
    assert_matches(results, net.run_numpy(*outputs), **tolerances)


def awkward(dtype):
    if dtype in FLOATS:
        return np.concatenate([SPECIAL, FAR[::3], [0.1, -3.3]]).astype(dtype)
    return (
        np.array([False, True, True]) if dtype == np.bool_ else np.append(extremes(dtype), ~extremes(dtype))
    )


def one_of(net, rows, results):
    """Row r takes result r, so that many operators fuse into few kernels."""
    chosen = results[0]
    for row, result in enumerate(results[1:], 1):
        chosen = net.op("Where", net.op("Equal", rows, Const(row, np.int32)), result, chosen)
    return chosen


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["cpu", "desktop"])
@pytest.mark.parametrize("dtype", ALL_TYPES)
def test_every_elementwise_operator_on_awkward_values(profile, dtype):
    values, net = awkward(dtype), Net(29)
    pairs = np.stack(np.meshgrid(values, values)).reshape(2, 1, -1)
    a, b, rows = map(net.name, [*pairs.repeat(64, 1), np.indices((64, pairs.shape[2]), np.int32)[0]])
    if dtype == np.bool_:
        results = [net.op(op, a, b) for op in ("And", "Or", "Xor", "Equal")] + [net.op("Not", a)]
    else:
        results = [net.op(op, a, b) for op in ("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "PRelu")]
        results += [net.op(op, a) for op in ("Abs", "Neg", "Sign", "Relu")] + [net.op("Mod", a, b, fmod=1)]
        tests = ("Less", "LessOrEqual", "Equal")
        results += [net.op("Cast", net.op(op, a, b), to=type_code(dtype)) for op in tests]
    if dtype in FLOATS:
        results += [net.op(op, a) for op in (*MATHS, "Expm1", "Log1p") if not op.startswith("Is")]
        results += [net.op(op, a, **attributes) for op, attributes in ACTIVATIONS[:16]] + [
            net.op("Pow", a, b)
        ]
    elif dtype != np.bool_:
        results += [net.op("Bitwise" + op, a, b) for op in ("And", "Or", "Xor")] + [net.op("BitwiseNot", a)]
        results += [net.op("BitShift", a, b, direction=way) for way in ("LEFT", "RIGHT")]
    groups = [one_of(net, rows, results[start : start + 12]) for start in range(0, len(results), 12)]
    agrees(profile, net, *groups)


@pytest.mark.slow
@pytest.mark.parametrize("source", ALL_TYPES)
def test_every_cast(source):
    rng, net = np.random.default_rng(0), Net(26)
    x = net.name(
        rng.uniform(0, 127, 37).astype(source) if source in FLOATS else random_array(rng, 37, source)
    )
    outputs = [net.op("Cast", x, to=type_code(target)) for target in ALL_TYPES]
    same_width = [t for t in ALL_TYPES if np.dtype(t).itemsize == np.dtype(source).itemsize]
    agrees("desktop", net, *outputs, *(net.op("BitCast", x, to=type_code(t)) for t in same_width))


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["cpu", "desktop"])
@pytest.mark.parametrize("seed", range(100, 124))
def test_random_chains(profile, seed):
    net, name, _ = chain(seed, np.float32 if seed % 2 else ALL_TYPES[seed // 2 % 12])
    agrees(profile, net, name, mem="image", rtol=0)


@pytest.mark.parametrize("mem", ["buffer", "image"])
def test_sorts_totals_and_scatters_as_planned_for_a_gpu(mem):
    rng, net = np.random.default_rng(1), Net()
    x = stored(net, random_array(rng, (700, 8)))
    updates = stored(net, random_array(rng, (900, 8)))
    outputs = [
        *net.op("TopK", x, [70], axis=0, outputs=2),
        net.op("CumSum", x, Const(0), reverse=1),
        net.op("Relu", net.op("ScatterND", x, rng.integers(-700, 700, (900, 1)), updates, reduction="add")),
        net.op("ArgMin", x),
    ]
    agrees("desktop", net, *outputs, mem=mem, atol=1e-4)
