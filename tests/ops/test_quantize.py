"""Quantised operators one by one, and small models from ONNX Runtime's quantiser."""

from itertools import product

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import clinfer
from clinfer.errors import ModelError, UnsupportedError
from clinfer.loader import load_graph
from clinfer.ops.lowering import lower
from clinfer.ops.onnx.gguf_blocks import FORMATS
from tests.support.graphs import (
    STORAGES,
    Const,
    Net,
    assert_matches,
    check,
    check_device,
    random_array,
    run_numpy,
    run_onnxruntime,
    single,
    type_code,
)
from tests.support.kernels import PROFILES, convolve, engine_for, run

BYTES = [np.uint8, np.int8]
FORMS = ["QDQ", "QOperator", "dynamic"]


def scales(rng, shape=()):
    return np.asarray(rng.uniform(0.01, 0.05, shape), np.float32)


def granularity(rng, seed):
    """The shape of the scale for a [3, 7, 5] tensor, with its attributes."""
    axis = int(rng.integers(-3, 3))
    blocks = [3, 7, 5]
    blocks[axis] = (blocks[axis] + 1) // 2
    per_axis = ([3, 7, 5][axis],), {"axis": axis}
    return [((), {}), per_axis, (tuple(blocks), {"axis": axis, "block_size": 2})][seed % 3]


@pytest.mark.parametrize("dtype", [*BYTES, np.uint16, np.int16])
def test_quantize_and_dequantize(dtype):
    for seed in range(18):
        rng = np.random.default_rng(seed)
        shape, settings = granularity(rng, seed)
        given = scales(rng, shape), random_array(rng, shape, dtype)
        check(single("QuantizeLinear", random_array(rng, (3, 7, 5)) * 4, *given, **settings))
        check(single("DequantizeLinear", random_array(rng, (3, 7, 5), dtype), *given, **settings))


@pytest.mark.parametrize("scale", [2, 3, 0.375])
def test_ties_round_to_even_before_the_zero_point_is_added(scale):
    steps = np.float32([*np.arange(-140, 140, 0.5), -np.inf, np.inf, 1e30])
    net = single("QuantizeLinear", steps * np.float32(scale), Const(scale, np.float32), Const(3, np.int8))
    check_device(net, expected=[np.clip(np.rint(steps) + 3, -128, 127).astype(np.int8)])


@pytest.mark.parametrize("name", ["INT4", "UINT4", "INT2", "FLOAT8E4M3FN", "FLOAT8E5M2", "FLOAT4E2M1"])
def test_narrow_weights(name):
    rng = np.random.default_rng(0)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, name))
    weights, scale = (
        (random_array(rng, (40, 64)) * 3).astype(np.int8 if "INT" in name else float),
        scales(rng, (40, 4)),
    )
    net = single("DequantizeLinear", Const(weights.astype(dtype)), Const(scale), block_size=16, opset=25)
    expected = [weights.astype(dtype).astype(np.float32) * scale.repeat(16, axis=1)]
    assert_matches(net.run_device() if name in ("INT4", "FLOAT8E5M2") else net.run_numpy(), expected)


@pytest.mark.parametrize("shift", [0, 9, -9])
def test_dynamic_quantization(shift):
    x = random_array(np.random.default_rng(0), (2, 30, 41)) + shift
    check_device(single("DynamicQuantizeLinear", x, outputs=3))
    check(single("DynamicQuantizeLinear", x[0, 0] * abs(shift), outputs=3))


@pytest.mark.parametrize("name", FORMATS)
def test_packed_weights(name):
    elements, size, _ = FORMATS[name]
    payload = random_array(np.random.default_rng(size), 12 * size, np.uint8)
    net = single("DequantizePacked", payload, format=name, shape=[6, 2 * elements], opset=29)
    assert_matches(
        net.run_device() if name == "gguf:q5_k" else net.run_numpy(), net.run_onnx_reference(), 1e-3
    )


@pytest.mark.parametrize("scale", [0.1, 0.0437, 3.0])
@pytest.mark.parametrize("profile", ["cpu", "narrow cpu", "nvidia"])
def test_quantising_rounds_as_a_true_division_does_at_and_beside_every_tie(scale, profile):
    ties = (np.arange(-140, 140, dtype=np.float32) + 0.5) * np.float32(scale)
    beside = [(ties.view(np.int32) + step).view(np.float32) for step in range(-3, 4)]
    x = np.concatenate([*beside, np.array([np.inf, -np.inf, 3e38, -3e38, 1e-40, 0, -0.0, 1], np.float32)])
    with np.errstate(over="ignore"):
        expected = np.clip(np.rint(x / np.float32(scale)) + 3, -128, 127).astype(np.int8)
    net, settings = Net(), (Const(scale, np.float32), Const(3, np.int8))
    stored = net.op("QuantizeLinear", x, *settings)
    back, shifted = (
        net.op("DequantizeLinear", net.op("QuantizeLinear", x, *settings), settings[0], Const(zero, np.int8))
        for zero in (3, -7)
    )
    results, _ = run(engine_for(profile), net, stored, back, shifted)
    reals = [(expected.astype(np.float32) - zero) * np.float32(scale) for zero in (3, -7)]
    assert_matches(results, [expected, *reals], 0, 0)


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint8, 0.03), (np.int8, 0.7), (np.int8, -0.7)])
@pytest.mark.parametrize("profile", ["cpu", "desktop", "nvidia"])
def test_the_largest_of_dequantised_pixels_is_found_among_their_bytes(dtype, scale, profile):
    net, x = Net(), random_array(np.random.default_rng(0), (2, 7, 9, 13), dtype)
    real = net.op("DequantizeLinear", x, Const(scale, np.float32), Const(11, dtype))
    net.op("MaxPool", real, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    results, plan = run(engine_for(profile), net)
    for actual in (results, net.run_numpy()):
        assert_matches(actual, net.run_onnxruntime(), 0, 0)
    assert (plan.layers[0].place.dtype == np.dtype(dtype).name) == (scale > 0)


def test_products_that_meet_in_a_sum_are_stored_as_bytes():
    net, rng = Net(), np.random.default_rng(0)
    settings = Const(0.05, np.float32), Const(128, np.uint8)
    x = net.op("DequantizeLinear", random_array(rng, (1, 8, 5, 5), np.uint8), *settings)
    filters = [Const(random_array(rng, (12, 8, 1, 1), np.int8)) for _ in range(2)]
    products = [net.op("Conv", x, net.op("DequantizeLinear", w, Const(0.002, np.float32))) for w in filters]
    sides = [net.op("DequantizeLinear", net.op("QuantizeLinear", y, *settings), *settings) for y in products]
    net.op("QuantizeLinear", net.op("Add", *sides), *settings)
    results, plan = run(engine_for("desktop"), net)
    assert_matches(results, net.run_numpy())
    assert [layer.place.dtype for layer in plan.layers if layer.kind == "IntegerConv"] == ["uint8"] * 2


def weight_zero(rng, shape, dtype, symmetric):
    return np.full(shape, 128 * (dtype == np.uint8), dtype) if symmetric else random_array(rng, shape, dtype)


def random_integer_conv(seed, symmetric=False):
    """The sums are small enough for a float64 convolution to be exact."""
    rng = np.random.default_rng(seed)
    rank, group = [2, 2, 1, 3][seed % 4], int(rng.choice([1, 1, 1, 2]))
    depth, fanout = rng.choice([1, 3, 16, 37], 2).tolist()
    if seed % 8 < 2:  # depthwise, and groups of whole texels
        group, depth, fanout = [(5, 1, 1), (3, 8, 20)][seed % 8]
    x = random_array(rng, (2, group * depth, *rng.integers(5, 9, rank)), rng.choice(BYTES))
    w = random_array(rng, (group * fanout, depth, *rng.integers(1, 4, rank)), rng.choice(BYTES))
    x_zero, w_zero = (
        random_array(rng, (), x.dtype),
        weight_zero(rng, w.shape[: rng.integers(2)], w.dtype, symmetric),
    )
    settings = {name: rng.integers(1, 3, rank).tolist() for name in ("strides", "dilations")}
    settings |= {"pads": rng.integers(3, size=2 * rank).tolist(), "group": group}
    centred = x - x_zero.astype(float), (w.T - w_zero.astype(float)).T
    (expected,) = single("Conv", *centred, **settings).run_onnx_reference()
    wrap = Const if seed % 5 else np.asarray
    return single("ConvInteger", x, wrap(w), x_zero, wrap(w_zero), **settings), [expected.astype(np.int32)]


def random_integer_matmul(seed, symmetric=False):
    rng = np.random.default_rng(seed)
    rows, depth, cols = rng.choice([1, 5, 33, 70, 300], 3)
    a = random_array(rng, (*[2] * (seed % 2), rows, depth), rng.choice(BYTES))
    b = random_array(rng, (*[2] * (seed % 5 == 4), depth, cols), rng.choice(BYTES))
    a_zero = random_array(rng, (*a.shape[:-1], 1) if seed % 7 == 6 else (), a.dtype)
    b_zero = weight_zero(rng, (cols,) if seed % 3 else (), b.dtype, symmetric)
    expected = (a - a_zero.astype(np.int32)) @ (b - b_zero.astype(np.int32))
    return single("MatMulInteger", a, Const(b), a_zero, Const(b_zero)), [expected]


@pytest.mark.parametrize("make", [random_integer_conv, random_integer_matmul])
def test_integer_products(make):
    for seed in range(50):
        net, expected = make(seed)
        assert_matches(net.run_numpy(), expected)


@pytest.mark.parametrize(
    ("profile", "count"),
    [
        *product(["cpu", "narrow cpu", "desktop"], [2]),
        *(pytest.param(name, 40, marks=pytest.mark.slow) for name in PROFILES),
    ],
)
def test_integer_kernels(profile, count):
    engine = engine_for(profile)
    first = 3 * len(profile)
    for seed in range(first, first + count):
        for net, expected in (random_integer_conv(seed), random_integer_matmul(seed)):
            assert_matches(run(engine, net)[0], expected)


@pytest.mark.parametrize(
    ("profile", "first"),
    [
        ("cpu", 0),
        *product(["nvidia"], [0, 8, 16]),
        *(pytest.param("cpu", n, marks=pytest.mark.slow) for n in (8, 16)),
    ],
)
def test_bytes_by_their_own_instructions(profile, first):
    engine, kernels = engine_for(profile), []
    if profile == "cpu" and not engine.info.has_vnni:
        pytest.skip("needs AVX-512 VNNI")
    for seed in range(first, first + 8):
        for net, expected in (random_integer_conv(seed, True), random_integer_matmul(seed, True)):
            results, plan = run(engine, net)
            assert_matches(results, expected)
            kernels += [layer.kernel for layer in plan.layers]
    assert sum("of bytes" in kernel for kernel in kernels) >= 6


def check_winograd(x, weight, x_zero, weight_zero, pads):
    engine = engine_for("narrow cpu", {"has_vnni": False})
    if not engine.info.has_avx2:
        pytest.skip("needs AVX2")
    net = single("ConvInteger", x, Const(weight), x_zero, Const(weight_zero), pads=pads)
    results, plan = run(engine, net)
    centred = x - x_zero.astype(float), (weight.T - weight_zero.astype(float)).T
    assert_matches(results, [convolve(*centred, pads=pads).astype(np.int32)])
    assert any(layer.kernel.startswith("winograd") for layer in plan.layers)


@pytest.mark.parametrize(
    ("shape", "filters", "dtype"), [((3, 25, 12, 9), 37, np.int8), ((1, 291, 21, 16), 16, np.uint8)]
)
def test_winograd_of_bytes_is_exact(shape, filters, dtype):
    rng = np.random.default_rng(0)
    shapes = shape, (filters, shape[1], 3, 3), (), (filters,)
    check_winograd(*(random_array(rng, each, dtype) for each in shapes), pads=[1, 0, 2, 1])


def test_winograd_of_bytes_holds_the_largest_sums():
    """Each pixel and tap is 0 or 255 in all channels, so that their products add up."""
    rng = np.random.default_rng(0)
    x, weight = (
        255 * rng.integers(2, size=(count, 1, n, n), dtype=np.uint8) for count, n in ((2, 9), (16, 3))
    )
    x[0], weight[0], weight[1] = 255, 255, 0
    zeros = np.array(0, np.uint8), np.uint8([0, 255] * 8)
    check_winograd(x.repeat(512, axis=1), weight.repeat(512, axis=1), *zeros, pads=[1] * 4)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_bytes_in_warpgroups(dtype):
    rng = np.random.default_rng(0)
    x, weight = random_array(rng, (16, 256, 28, 27), dtype), random_array(rng, (248, 256, 3, 3), np.int8)
    engine, net = engine_for("hopper"), single("ConvInteger", x, Const(weight), Const(5, dtype), pads=[1] * 4)
    results, plan = run(engine, net)
    assert_matches(results, [convolve(x.astype(np.float64) - 5, weight, pads=[1] * 4).astype(np.int32)])
    assert any("warpgroup" in layer.kernel for layer in plan.layers)


def test_deep_sums_of_bytes_on_tensor_cores_are_split_and_exact():
    rng = np.random.default_rng(0)
    a, b = rng.integers(250, 256, (9, 20000), np.uint8), rng.integers(-128, -120, (20000, 21), np.int8)
    results, plan = run(engine_for("nvidia"), single("MatMulInteger", a, Const(b), Const(3, np.uint8)))
    assert_matches(results, [(a.astype(np.int32) - 3) @ b.astype(np.int32)])
    assert "splits" in plan.layers[-1].kernel


@pytest.mark.parametrize(
    ("profile", "wrap"), [("cpu", Const), ("narrow cpu", Const), ("desktop", Const), ("desktop", np.asarray)]
)
def test_sums_beyond_what_float32_holds_are_exact(profile, wrap):
    rng = np.random.default_rng(0)
    a, b = rng.integers(250, 256, (9, 5001), np.uint8), rng.integers(122, 128, (5001, 21), np.int8)
    net = single("MatMulInteger", a, wrap(b), None, Const(-128, np.int8))
    assert_matches(
        run(engine_for(profile, precision="fp16"), net)[0], [a.astype(np.int32) @ (b.astype(np.int32) + 128)]
    )


def calibrated(tmp_path, net, form, **options):
    """The model as the quantiser writes it."""
    source, target = tmp_path / "float.onnx", tmp_path / "quantised.onnx"
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(net.model()))
    onnx.save(model, source)

    class Samples(quantization.CalibrationDataReader):
        waiting = iter([net.feeds])

        def get_next(self):
            return next(self.waiting, None)

    if form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8, **options)
    else:
        unsigned = quantization.QuantType.QUInt8
        options |= {"quant_format": quantization.QuantFormat[form], "activation_type": unsigned}
        # Without reduce_range, onnxruntime's own sums saturate on CPUs that lack VNNI.
        quantization.quantize_static(source, target, Samples(), reduce_range=True, **options)
    return target.read_bytes()


def weights(rng, *shape):
    return Const(random_array(rng, shape) / np.sqrt(max(shape[1:], default=1), dtype=np.float32))


def picture_model():
    rng, net = np.random.default_rng(0), Net(opset=17)
    x = random_array(rng, (2, 3, 12, 12))
    stem = net.op("Relu", net.op("Conv", x, weights(rng, 24, 3, 3, 3), weights(rng, 24), pads=[1] * 4))
    stem = net.op("MaxPool", stem, kernel_shape=[2, 2], strides=[2, 2])
    y = net.op("Conv", stem, weights(rng, 24, 1, 3, 3), group=24, pads=[1] * 4)
    y = net.op("Conv", net.op("LeakyRelu", y, alpha=0.1), weights(rng, 24, 24, 3, 3), pads=[1] * 4)
    y = net.op("Concat", net.op("Add", y, stem), net.op("Mul", y, net.op("Sigmoid", y)), axis=1)
    y = net.op("GlobalAveragePool", net.op("AveragePool", y, kernel_shape=[3, 3], pads=[1] * 4))
    net.op("Gemm", net.op("Flatten", y), weights(rng, 30, 48), weights(rng, 30), transB=1)
    return net


def sequence_model():
    rng, net = np.random.default_rng(1), Net(opset=17)
    x = net.op("Gather", weights(rng, 50, 32), rng.integers(50, size=(7, 2)))
    y = net.op("LSTM", x, weights(rng, 1, 128, 32), weights(rng, 1, 128, 32), hidden_size=32)
    y = net.op("Add", net.op("MatMul", net.op("Squeeze", y, [1]), weights(rng, 32, 40)), weights(rng, 1, 40))
    scores = net.op("Softmax", net.op("MatMul", y, net.op("Transpose", y, perm=[0, 2, 1])))
    net.op("MatMul", scores, y)
    return net


def distance(got, wanted):
    return np.linalg.norm(got[0] - wanted[0]) / np.linalg.norm(wanted[0])


@pytest.mark.parametrize("make", [picture_model, sequence_model])
@pytest.mark.parametrize("form", FORMS)
def test_quantised_models(tmp_path, make, form):
    net = make()
    exact = net.run_onnxruntime()
    for per_channel in (False, True):
        model = calibrated(tmp_path, net, form, per_channel=per_channel)
        theirs = run_onnxruntime(model, net.feeds)
        assert distance(run_numpy(model, net.feeds), theirs) < distance(theirs, exact)


@pytest.mark.parametrize(
    ("make", "form", "mem"),
    [
        pytest.param(*case, marks=[] if case == (picture_model, "QOperator", "image") else pytest.mark.slow)
        for case in product([picture_model, sequence_model], FORMS, STORAGES)
    ],
)
def test_quantised_models_on_the_device(tmp_path, make, form, mem):
    net = make()
    exact, model = net.run_onnxruntime(), calibrated(tmp_path, net, form, per_channel=True)
    ours = clinfer.InferenceSession(model, mem=mem).run(None, net.feeds)
    assert distance(ours, exact) < 1.5 * distance(run_onnxruntime(model, net.feeds), exact)


@pytest.mark.parametrize("quantised_input", [False, True])
def test_weights_stay_at_eight_bits(quantised_input):
    rng, net = np.random.default_rng(0), Net()
    x = random_array(rng, (3, 64), np.uint8 if quantised_input else np.float32)
    x = net.op("DequantizeLinear", x, Const(scales(rng))) if quantised_input else x
    w = net.op("DequantizeLinear", Const(random_array(rng, (64, 80), np.int8)), Const(scales(rng, 80)))
    y = net.op("MatMul", x, w)
    network = lower(load_graph(net.model()), {n: (a.shape, a.dtype) for n, a in net.feeds.items()}, [y])
    stored = {value for layer in network.layers for value in layer.sources() if value.data is not None}
    assert sum(value.data.nbytes for value in stored) < 1.2 * 64 * 80
    check_device(net, atol=1e-3)


def test_bad_nodes_are_refused():
    x, one = np.ones((2, 3), np.float32), np.float32(1)
    with pytest.raises(ModelError, match="scale has shape"):
        single("QuantizeLinear", x, np.ones(2, np.float32)).run_numpy()
    with pytest.raises(ModelError, match="output_dtype"):
        single("QuantizeLinear", x, one, np.int8(0), output_dtype=type_code(np.uint8)).run_numpy()
    with pytest.raises(UnsupportedError, match="float4"):
        single("QuantizeLinear", x, one, output_dtype=onnx.TensorProto.FLOAT4E2M1).run_numpy()
    with pytest.raises(ModelError, match="int8 or uint8"):
        single("MatMulInteger", x.astype(np.int32), x.T.astype(np.int8)).run_numpy()
