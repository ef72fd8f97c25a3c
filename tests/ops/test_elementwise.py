import numpy as np
import pytest

from clinfer.errors import ModelError, UnsupportedError
from tests.support.graphs import (
    ALL_TYPES,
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
    type_code,
)

MATHS = [
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "IsNaN"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "IsInf"),
]
ACTIVATIONS = [
    *((op, {}) for op in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "Mish", "HardSwish", "Gelu")),
    *((op, {}) for op in ("Elu", "Selu", "Celu", "LeakyRelu", "HardSigmoid", "ThresholdedRelu", "Shrink")),
    *((op, {"alpha": 0.7}) for op in ("Elu", "Celu", "LeakyRelu", "ThresholdedRelu")),
    ("Gelu", {"approximate": "tanh"}),
    ("Selu", {"alpha": 1.2, "gamma": 0.4}),
    ("HardSigmoid", {"alpha": 0.4, "beta": 0.3}),
    ("Shrink", {"bias": 0.3, "lambd": 1.1}),
]
SPECIAL = np.float32([0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1, -1, np.inf, -np.inf, np.nan])
FAR = np.float32([sign * size for sign in (1, -1) for size in (12, 20, 45, 89, 105, 1e3, 6e4)])


def broadcastable(rng, shape):
    return tuple(1 if rng.random() < 0.3 else size for size in shape)[rng.integers(len(shape) + 1) :]


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.min + 1, 0, 1, 7, limits.max - 1, limits.max], dtype)


def wrapped(numbers, dtype):
    """Python integers, reduced to a type's width."""
    return (np.array(numbers, object) % 2**64).astype(np.uint64).astype(dtype)


@pytest.mark.parametrize("op", MATHS)
def test_maths(op):
    x = random_array(np.random.default_rng(0), 50) * 2
    check(single(op, np.concatenate([x, SPECIAL])))


@pytest.mark.parametrize("op", ["Expm1", "Log1p"])
def test_functions_that_are_accurate_near_zero(op):
    x = np.float32([1e-12, -1e-9, 0.3])
    assert_matches(single(op, x, opset=29).run_numpy(), [getattr(np, op.lower())(x)], atol=0)


@pytest.mark.parametrize(("op", "attributes"), ACTIVATIONS)
def test_activations(op, attributes):
    x = np.concatenate([random_array(np.random.default_rng(1), 50) * 3, FAR])
    check(single(op, x, **attributes))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [("Swish", 1, {"alpha": 0.6}), ("SwiGLU", 2, {"alpha": 1.4}), ("GeGLU", 2, {"approximate": "tanh"})],
)
def test_gated_activations(op, inputs, attributes):
    net = single(op, *random_array(np.random.default_rng(2), (inputs, 3, 7)), opset=29, **attributes)
    assert_matches(net.run_numpy(), net.run_onnx_reference())


@pytest.mark.parametrize("dtype", [*SIGNED, *UNSIGNED, *FLOATS])
def test_binary_operators_broadcast_both_ways(dtype):
    rng = np.random.default_rng(3)
    functions = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum}
    functions |= {"Less": np.less, "Greater": np.greater, "Equal": np.equal, "Mod": np.mod}
    functions |= {"LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal}
    if dtype not in FLOATS:
        functions |= {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}
    for op, function in functions.items():
        for _ in range(4):
            shape = random_shape(rng, max_rank=8, max_size=3, min_size=int(rng.random() < 0.9))
            a, b = (random_array(rng, broadcastable(rng, shape), dtype) for _ in range(2))
            with np.errstate(all="ignore"):
                assert_matches(single(op, a, b, opset=28).run_numpy(), [function(a, b)])


def integer_graph(dtype):
    """Awkward integer arithmetic, and its results by Python's unbounded integers."""
    values, bits = extremes(dtype), 8 * np.dtype(dtype).itemsize
    others = np.array([0, 1, 3, bits - 1, bits, 100, *([-1, -3] if dtype in SIGNED else [])], dtype)
    net = Net(28)
    a, b = net.name(values[:, None]), net.name(others)

    def quotient(p, q):
        return abs(p) // abs(q) * (1 if (p < 0) == (q < 0) else -1) if q else 0

    rules = {
        net.op("Div", a, b): quotient,
        net.op("Mod", a, b): lambda p, q: p % q if q else 0,
        net.op("Mod", a, b, fmod=1): lambda p, q: p - quotient(p, q) * q if q else 0,
        net.op("BitShift", a, b, direction="LEFT"): lambda p, q: p << q if q >= 0 else 0,
        net.op("BitShift", a, b, direction="RIGHT"): lambda p, q: p >> (q if q >= 0 else bits),
        net.op("BitwiseNot", net.op("Add", net.op("Mul", a, b), a)): lambda p, q: ~(p * q + p),
    }
    tables = ([[rule(p, q) for q in others.tolist()] for p in values.tolist()] for rule in rules.values())
    return net, list(rules), [wrapped(table, dtype) for table in tables]


@pytest.mark.parametrize("dtype", [*SIGNED, *UNSIGNED])
def test_integers_are_exact(dtype):
    net, outputs, expected = integer_graph(dtype)
    assert_matches(net.run_numpy(*outputs), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
def test_integers_are_exact_on_the_device(dtype):
    net, outputs, expected = integer_graph(dtype)
    assert_matches(net.run_device(*outputs, precision="fp16"), expected)


@pytest.mark.parametrize("exponent_type", [np.int64, np.int8, np.float32])
def test_integer_powers_are_exact(exponent_type):
    pairs = [
        (3, 39),
        (-7, 21),
        (2, 62),
        (0, 0),
        (0, 64),
        (-1, 101),
        (-1, -3),
        (5, -1),
        (1, -8),
        (2**31 + 1, 2),
    ]
    bases, exponents = zip(*pairs)
    net = single("Pow", np.int64(bases), np.array(exponents, exponent_type))
    expected = [np.int64([int(base**exponent) for base, exponent in pairs])]
    assert_matches(net.run_numpy(), expected)
    assert_matches(net.run_device(), expected)


def test_powers_of_mixed_types():
    rng = np.random.default_rng(4)
    check(single("Pow", random_array(rng, (3, 4)), rng.integers(-3, 6, 4)))
    check(single("Pow", np.int32([2, 9, 30]), np.float32([0.5, 0.5, 1.5])))
    for exponent in (2, 3, 0.5, -1, 0):
        check(single("Pow", random_array(rng, 9), Const(exponent, np.float32)))


@pytest.mark.parametrize("op", ["Sum", "Mean", "Min", "Max"])
@pytest.mark.parametrize("count", [1, 2, 8, 9, 20])
def test_any_number_of_inputs(op, count):
    check(single(op, *random_array(np.random.default_rng(count), (count, 2, 3))))


@pytest.mark.parametrize("source", ALL_TYPES)
def test_casts(source):
    x = (np.random.default_rng(5).random(20) * 100 * np.arange(20).clip(0, 1)).astype(source)
    for target in ALL_TYPES:
        check(single("Cast", x, to=type_code(target)))
        assert_matches(single("CastLike", x, np.zeros(1, target)).run_numpy(), [x.astype(target)])
        if x.itemsize == np.dtype(target).itemsize and target != np.bool_:
            assert_matches(single("BitCast", x, to=type_code(target), opset=26).run_numpy(), [x.view(target)])


def test_selection_operators():
    rng = np.random.default_rng(6)
    x, low, high = np.append(random_array(rng, 12), SPECIAL[:-1]), np.float32(-0.3), np.float32(0.6)
    for bounds in [(low, high), (None, high), (low,), (high, low), ()]:
        check(single("Clip", x, *bounds))
    check(single("Clip", x, min=-0.2, opset=9))
    check(single("Clip", extremes(np.int64), np.int64(-(2**62) - 1), np.int64(2**62 + 1)))
    check(single("Where", rng.random((3, 1)) < 0.5, x, low))
    check(single("PRelu", random_array(rng, (2, 3, 4)), random_array(rng, (3, 1))))
    check(single("IsInf", SPECIAL, detect_negative=0))
    check(single("IsInf", SPECIAL, detect_positive=0))
    check(single("Dropout", x, Const(0.4, np.float32), outputs=2))
    for op in ("And", "Or", "Xor", "Equal"):
        check(single(op, np.array([[True], [False]]), np.array([True, False])))


def test_special_values_on_the_device():
    net = Net()
    x = net.name(np.concatenate([SPECIAL, random_array(np.random.default_rng(7), 9)]))
    outputs = [net.op(op, x) for op in ("Round", "Sign", "IsNaN", "IsInf", "Log", "Erf", "Atanh")]
    outputs += [net.op("Max", x, SPECIAL[:, None]), net.op("Mod", x, SPECIAL[:, None], fmod=1)]
    assert_matches(net.run_device(*outputs), net.run_onnxruntime(*outputs))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_activations_stay_finite_on_the_device(precision):
    net = Net()
    x = net.name(FAR)
    outputs = [net.op(op, x) for op in ("Sigmoid", "Tanh", "Softplus", "Mish", "Gelu", "Elu")]
    outputs.append(net.op("Gelu", x, approximate="tanh"))
    assert_matches(net.run_device(*outputs, precision=precision), net.run_onnxruntime(*outputs), rtol=2e-3)


def picture(net, rng, channels):
    """A convolution's result, which lies in texels with spare lanes."""
    return net.op("Conv", random_array(rng, (2, 2, 3, 5)), Const(random_array(rng, (channels, 2, 1, 1))))


@pytest.mark.parametrize("channels", [1, 3, 6])
def test_spare_lanes_never_reach_the_next_layer(channels):
    rng, net = np.random.default_rng(channels), Net()
    a, b = picture(net, rng, channels), picture(net, rng, channels)
    undefined_at_zero = net.op("Add", net.op("Div", a, b), net.op("Log", net.op("Abs", a)))
    net.op("Conv", undefined_at_zero, Const(random_array(rng, (5, channels, 3, 3))), pads=[1] * 4)
    check_device(net, rtol=1e-3)


@pytest.mark.parametrize("mem", STORAGES)
def test_one_channel_spreads_over_all_lanes(mem):
    rng, net = np.random.default_rng(8), Net()
    one, many = picture(net, rng, 1), picture(net, rng, 7)
    outputs = [net.op("Sub", one, many), net.op("Sub", many, one), many]
    assert_matches(net.run_device(*outputs, mem=mem), net.run_onnxruntime(*outputs))


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("net", "error", "words"),
    [
        (single("Add", X, X.T), ModelError, "do not broadcast"),
        (single("Add", X, X.astype(np.int32)), ModelError, "different types"),
        (single("Sqrt", X.astype(np.int32)), ModelError, "floating type"),
        (single("Not", X), ModelError, "bool"),
        (single("Where", X, X, X), ModelError, "bool"),
        (single("Clip", X, X), ModelError, "one value"),
        (single("Gelu", X, approximate="fast"), ModelError, "approximate"),
        (single("PRelu", X[0], X), ModelError, "broadcast"),
        (single("BitCast", X, to=7, opset=26), ModelError, "widths"),
        (single("Cast", X, to=23), UnsupportedError, "float4e2m1"),
    ],
)
def test_refusals(net, error, words):
    with pytest.raises(error, match=words):
        net.run_numpy()
