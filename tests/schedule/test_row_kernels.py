"""The map, reduction, window and attention kernels against NumPy, over odd sizes."""

import math
from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support import kernels
from tests.support.graphs import Const, Net
from tests.support.kernels import (
    LIMITS,
    assert_close,
    convolve,
    engine_for,
    in_every_storage,
    normal,
    softmax,
    stored,
    windows,
)

everywhere = pytest.mark.parametrize(
    ("profile", "mem", "precision"),
    [*in_every_storage("cpu"), *in_every_storage("desktop", halves="image")],
)


def check(net, cases, profile, mem="buffer", precision="fp32", changes=None):
    engine = engine_for(profile, changes, mem=mem, precision=precision)
    results, plan = kernels.run(engine, net, *(name for name, _ in cases))
    assert_close(results, [expected for _, expected in cases], LIMITS[precision])
    return plan


def spatial(net, x):
    """`x` channels-last and padded, as a convolution leaves it."""
    return net.op("MaxPool", x, kernel_shape=[1, 1])


@everywhere
def test_windows(profile, mem, precision):
    net, rng, cases = Net(), np.random.default_rng(1), []
    for size, strides, dilations in [((3, 3), (1, 2), (1, 1)), ((2, 4), (3, 1), (2, 3))]:
        x = normal(rng, 2, 2 * int(rng.integers(5, 20)) + 1, 13, 19)
        geometry = {"strides": strides, "dilations": dilations, "pads": (1, 0, 0, 1)}
        weight = normal(rng, x.shape[1], 1, *size)
        cases += [
            (
                net.op("Conv", x, Const(weight), group=len(weight), **geometry),
                convolve(x, weight, group=len(weight), **geometry),
            ),
            (
                net.op("MaxPool", -abs(x), kernel_shape=size, **geometry),
                windows(-abs(x), size, fill=-np.inf, **geometry).max((4, 5)),
            ),
        ]
    mean = np.nanmean(windows(x, size, fill=np.nan, **geometry), (4, 5))
    cases.append((net.op("AveragePool", x, kernel_shape=size, **geometry), mean))
    plan = check(net, cases, profile, mem, precision, {"compute_units": 1})
    assert {layer.storage for layer in plan.layers if layer.kernel in ("pool", "depthwise")} == {mem}


@pytest.mark.parametrize(("mem", "precision"), list(in_every_storage(halves="image")))
def test_depthwise_takes_several_pixels_on_a_full_gpu(mem, precision):
    net, rng = Net(), np.random.default_rng(2)
    x, weight = normal(rng, 2, 21, 18, 15), normal(rng, 42, 1, 3, 3)
    y = net.op("Conv", x, Const(weight), group=21, pads=[1] * 4)
    plan = check(net, [(y, convolve(x, weight, pads=[1] * 4, group=21))], "mobile", mem, precision)
    assert any("#define PIXELS 2" in source for source in plan.kernels.values())


@everywhere
def test_maps_broadcast_and_zero_their_padding(profile, mem, precision):
    net, rng = Net(), np.random.default_rng(3)
    x, plane, weight = abs(normal(rng, 2, 19, 5, 7)) + 0.5, normal(rng, 2, 1, 5, 7), normal(rng, 3, 19, 1, 1)
    picture = spatial(net, x)
    # The spare lanes would hold 0/0.
    mixed = net.op("Add", net.op("Div", picture, net.op("Sqrt", picture)), plane)
    joined = net.op("Concat", mixed, picture, axis=1)
    y = net.op("Conv", joined, Const(np.concatenate([weight, -weight], 1)))
    cases = [(y, convolve(np.sqrt(x) + plane - x, weight)), (mixed, np.sqrt(x) + plane)]
    check(net, cases, profile, mem, precision)


@everywhere
def test_reductions(profile, mem, precision):
    net, rng = Net(), np.random.default_rng(4)
    x = normal(rng, 3, 37, 9, 11) - 4
    picture = spatial(net, x)
    cases = [
        (net.op("ReduceMean", picture, [2, 3]), x.mean((2, 3), keepdims=True)),
        (net.op("ReduceMax", picture, [1]), x.max(1, keepdims=True)),
        (net.op("ReduceSum", picture, [0, 1, 2, 3]), x.sum(dtype=np.float64, keepdims=True)),
    ]
    check(net, cases, profile, mem, precision)


@everywhere
def test_normalisations(profile, mem, precision):
    net, rng, cases = Net(), np.random.default_rng(5), []
    for rows, length in [(5, 7), (37, 212)]:
        x, gain, shift = normal(rng, rows, length) + 2, normal(rng, length), normal(rng, length)
        kept = stored(net, x)
        centred = x - x.mean(1, keepdims=True, dtype=np.float64)
        cases += [
            (net.op("Softmax", kept), softmax(x)),
            (
                net.op("LayerNormalization", kept, Const(gain), Const(shift)),
                centred / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain + shift,
            ),
        ]
    check(net, cases, profile, mem, precision)


@pytest.mark.parametrize("profile", ["cpu", "desktop"])
def test_long_sums_and_nan(profile):
    net, x = Net(), np.random.default_rng(6).random(300_007, np.float32)
    with_nan = np.where(np.arange(x.size) == 1234, np.nan, x).astype(np.float32)
    outputs = net.op("ReduceSum", x), net.op("ReduceMax", with_nan), net.op("Relu", with_nan)
    (total, top, relu), _ = kernels.run(engine_for(profile), net, *outputs)
    np.testing.assert_allclose(total, x.sum(dtype=np.float64), rtol=1e-6)
    assert np.isnan(top)
    np.testing.assert_array_equal(relu, with_nan)


@pytest.mark.parametrize("profile", ["cpu", "desktop"])
@pytest.mark.parametrize(
    ("op", "function"), [("Exp", np.exp), ("Erf", np.vectorize(math.erf)), ("Tanh", np.tanh)]
)
def test_functions_hold_over_the_whole_range(profile, op, function):
    sizes = np.concatenate([np.geomspace(1e-30, 200, 4000), np.linspace(0, 6, 4000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    net = Net()
    net.op(op, x)
    (y,), _ = kernels.run(engine_for(profile), net)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            y, function(x.astype(np.float64)).astype(np.float32), rtol=1e-6, atol=2e-38
        )


def add_attention(net, rng, batch, heads, queries, keys, size, mask, zero_undefined=False, kind=np.asarray):
    def split(x):
        return x.reshape(batch, -1, heads, size).transpose(0, 2, 1, 3).astype(np.float64)

    q, k, v = (normal(rng, batch, tokens, heads * size) for tokens in (queries, keys, keys))
    q_name, k_name, v_name = (
        net.op("Transpose", net.op("Reshape", stored(net, x), [batch, -1, heads, size]), perm=order)
        for x, order in ((q, (0, 2, 1, 3)), (k, (0, 2, 3, 1)), (v, (0, 2, 1, 3)))
    )
    scores = net.op("Div", net.op("MatMul", q_name, k_name), Const(math.sqrt(size), np.float32))
    weights = net.op("Softmax", net.op("Add", scores, kind(mask)))
    with np.errstate(invalid="ignore"):
        expected = softmax((split(q) @ split(k).swapaxes(2, 3) / math.sqrt(size)).astype(np.float32) + mask)
    if zero_undefined:
        weights = net.op("Where", net.op("IsNaN", weights), Const(0, np.float32), weights)
        expected = np.nan_to_num(expected)
    y = net.op("Transpose", net.op("MatMul", weights, v_name), perm=(0, 2, 1, 3))
    return y, (expected @ split(v)).transpose(0, 2, 1, 3)


@pytest.mark.parametrize(
    ("profile", "mem", "precision"),
    [
        *(case for profile in ("cpu", "desktop", "nvidia") for case in in_every_storage(profile)),
        *(case for profile in ("vega", "mobile") for case in in_every_storage(profile, halves="image")),
    ],
)
def test_attention(profile, mem, precision):
    net, rng = Net(), np.random.default_rng(7)
    lowest = np.where(rng.random((2, 1, 1, 131)) < 0.3, np.finfo(np.float32).min, 0).astype(np.float32)
    lowest[1] = np.finfo(np.float32).min
    # Whole blocks of keys are masked, and for the last queries every key.
    causal = np.where(np.arange(70) > np.arange(75)[:, None], 0, -np.inf).astype(np.float32)
    size = 64 if profile == "nvidia" else 12
    cases = [
        add_attention(net, rng, 2, 3, 37, 131, 16, lowest),
        add_attention(net, rng, 1, 2, 75, 70, size, causal, True),
    ]
    plan = check(net, cases, profile, mem, precision)
    variant = {"cpu": "panel", "mobile": "register", "nvidia": "tensor"}.get(profile, "tiled")
    used = [layer.kernel for layer in plan.layers if layer.kind == "Attention"]
    assert used.count(f"attention_{variant}") == (0 if kernels.is_disabled(variant) else 2)


def test_a_cpu_reads_biases_and_masks_with_their_queries_last():
    net, rng = Net(), np.random.default_rng(9)
    shapes = [((3, 49, 50), Const), ((2, 1, 49, 50), np.asarray), ((2, 3, 49, 50), np.asarray)]
    cases = [add_attention(net, rng, 2, 3, 49, 50, 32, 9 * normal(rng, *x), kind=kind) for x, kind in shapes]
    plan = check(net, cases, "narrow cpu", "buffer", "fp32")
    launches = Counter(x.layer for x in plan.launches if plan.layers[x.layer].kind == "Attention")
    assert sorted(launches.values()) == [1, 1, 2]  # only a fed mask that heads share is copied in each run
    sources = [plan.kernels[x.kernel] for x in plan.launches if x.kernel.startswith("attention")]
    assert ["const int lane = 15" in source for source in sources] == [False, False, True]


@pytest.mark.parametrize("profile", ["cpu", "desktop"])
def test_gelu_is_as_accurate_as_its_definition_in_fp32(profile):
    x = np.concatenate([np.linspace(-8, 8, 20001), [-1e30, -1e4, 1e4, 1e30, np.inf, np.nan]]).astype(
        np.float32
    )
    net = Net()
    net.op("Gelu", x)
    (y,), _ = kernels.run(engine_for(profile), net)
    share = np.array([math.erfc(-float(value) / math.sqrt(2)) / 2 for value in x])
    np.testing.assert_allclose(y, x * share, rtol=3e-7, atol=2e-7)
    assert y[20001] == 0


@pytest.mark.parametrize("mem", ["buffer", "image"])
def test_halves_round_to_nearest(mem):
    net, x = Net(), normal(np.random.default_rng(8), 1, 4, 9, 9)
    x[0, 0, 0, :3] = 65519.996, np.inf, np.nan
    spatial(net, x)
    (y,), _ = kernels.run(engine_for("desktop", mem=mem, precision="fp16"), net)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(y, x.astype(np.float16))


@pytest.mark.parametrize("profile", ["cpu", "desktop"])
def test_a_cast_to_halves_and_back_rounds(profile):
    net, x = Net(), normal(np.random.default_rng(8), 5, 32)
    x[0, :5] = 65520, -1e-9, -np.inf, np.nan, 1 + 2**-11
    halves = [net.op("Cast", given, to=TensorProto.FLOAT16) for given in (x, x)]
    in_vectors = net.op("Cast", halves[0], to=TensorProto.FLOAT)
    rows = net.op("Cast", halves[1], to=TensorProto.FLOAT)
    one_by_one = net.op("Where", net.op("Less", np.zeros(x.shape, np.int16), Const(1, np.int16)), rows, x)
    results, _ = kernels.run(engine_for(profile), net, in_vectors, one_by_one)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(results, [x.astype(np.float16)] * 2)


@pytest.mark.parametrize("profile", ["cpu", "desktop"])
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.float64])
def test_a_cast_to_floats_and_back_rounds(profile, dtype):
    engine, net = engine_for(profile), Net()
    if np.dtype(dtype) in engine.lacking:
        pytest.skip("the device lacks the type")
    x = np.random.default_rng(8).integers(0 if dtype == np.uint32 else -(2**30), 2**30, (5, 32)).astype(dtype)
    net.op("Cast", net.op("Cast", x, to=TensorProto.FLOAT), to=helper.np_dtype_to_tensor_dtype(x.dtype))
    np.testing.assert_array_equal(kernels.run(engine, net)[0][0], x.astype(np.float32).astype(dtype))
