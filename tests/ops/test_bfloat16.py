"""bfloat16 against float32 in ONNX Runtime, ml_dtypes' rounding, and the specification's types."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.parser import parse_model

import clinfer
from clinfer.errors import ModelError
from clinfer.ir.layers import Conv, MatMul
from clinfer.loader import load_graph
from clinfer.ops import widening
from clinfer.ops.lowering import lower
from clinfer.ops.registry import OPERATORS, find_version
from clinfer.passes import optimise
from tests.support.graphs import STORAGES, Const, Net, microsoft, single
from tests.support.numpy_target import on_numpy

BF16 = np.dtype(ml_dtypes.bfloat16)
RNG = np.random.default_rng(0)


def drawn(*shape):
    return RNG.standard_normal(shape).astype(BF16)


def wide(x):
    if isinstance(x, Const):
        return Const(wide(x.array))
    return x.astype(np.float32) if isinstance(x, np.ndarray) and x.dtype == BF16 else x


def assert_same(actual, expected):
    """Exactly, the sign of a zero included."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        actual, expected = wide(actual), wide(expected)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[actual == 0].all()


def assert_rounded(actual, exact):
    assert (actual.dtype, actual.shape) == (BF16, exact.shape)
    np.testing.assert_allclose(wide(actual), exact, 2**-8 + 1e-4, 1e-5)


def run(net, *outputs):
    return on_numpy(net.model(*outputs), passes=True)[1](net.feeds)


def parsed(text):
    return parse_model('<ir_version: 10, opset_import: ["": 22]>' + text).SerializeToString()


def layers_of(net):
    graph = load_graph(net.model())
    specs = {name: (x.shape, x.dtype) for name, x in net.feeds.items()}
    return optimise(lower(graph, specs, [port.name for port in graph.outputs])).layers


X, IMAGE, HEADS = drawn(3, 5), drawn(1, 3, 6, 7), drawn(1, 2, 4, 8)
INDICES = np.array([[2, 0], [-1, 1]])
OPERATIONS = [
    ("Add", [X, drawn(5)], {}),
    ("Mul", [X, Const(drawn(1))], {}),
    ("Pow", [abs(X), wide(X)], {}),
    ("Clip", [X, Const(-0.5, BF16)], {}),
    ("Where", [X > 0, X, Const(drawn(3, 1))], {}),
    ("Gelu", [X], {}),
    ("Softmax", [X], {}),
    ("ReduceMean", [X, [1]], {}),
    ("CumSum", [X, Const(1, np.int64)], {}),
    ("MatMul", [X, drawn(5, 4)], {}),
    ("Gemm", [X, Const(drawn(4, 5)), Const(drawn(4))], {"transB": 1}),
    ("Einsum", [X, X], {"equation": "ij,kj->ik"}),
    ("Conv", [IMAGE, Const(drawn(5, 3, 3, 3)), Const(drawn(5))], {}),
    ("ConvTranspose", [IMAGE, Const(drawn(3, 2, 2, 2))], {"strides": [2, 2]}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 2]}),
    ("Resize", [IMAGE, None, Const([1, 1, 2, 2], np.float32)], {"mode": "linear"}),
    ("Pad", [X, [1, 0, 0, 2], Const(1.5, BF16)], {}),
    ("Transpose", [X], {}),
    ("Concat", [X, Const(drawn(2, 5))], {"axis": 0}),
    ("Gather", [X, INDICES], {}),
    ("Gather", [Const(X), INDICES], {"axis": 1}),
    ("Gather", [Const(X), [2, 0, 1]], {}),
    ("ScatterElements", [X, INDICES, drawn(2, 2)], {}),
    ("TopK", [X, [2]], {}),
    ("Compress", [X, np.array([True, False, True])], {"axis": 0}),
    ("RMSNormalization", [X, Const(drawn(5))], {}),
    ("Attention", [HEADS, drawn(1, 2, 4, 8), drawn(1, 2, 4, 8)], {"is_causal": 1}),
    ("GRU", [drawn(3, 2, 4), Const(drawn(1, 9, 4)), Const(drawn(1, 9, 3))], {"hidden_size": 3}),
    ("DequantizeLinear", [Const(INDICES, np.int8), Const(0.3, BF16)], {}),
    ("Range", [np.array(n, BF16) for n in (1, 300, 7)], {}),
]


@pytest.mark.parametrize("mem", [None, *(pytest.param(mem, marks=pytest.mark.slow) for mem in STORAGES)])
@pytest.mark.parametrize(("op", "operands", "attributes"), OPERATIONS, ids=[case[0] for case in OPERATIONS])
def test_an_operator_gives_the_rounded_result_of_float32(op, operands, attributes, mem):
    settings = {"opset": 23, "outputs": 1 + (op == "TopK"), **attributes}
    exact = single(op, *map(wide, operands), **settings).run_onnxruntime()[0]
    net = single(op, *operands, **settings)
    assert_rounded((net.run_device(mem=mem) if mem else run(net))[0], exact)


@pytest.mark.parametrize(
    ("net", "types"),
    [
        (single("CastLike", wide(X), X), "b"),
        (single("CastLike", X, Const(wide(X))), "f"),
        (single("CastLike", INDICES, Const(X)), "b"),
        (single("Pow", abs(wide(X)), X), "f"),
        (single("EyeLike", X), "b"),
        (single("EyeLike", X, dtype=1), "f"),
        (single("EyeLike", INDICES, dtype=16), "b"),
        (single("ConstantOfShape", np.array([2, 3]), value=drawn(1)), "b"),
        (single("Constant", value=X), "b"),
        (single("RandomNormal", shape=[2], dtype=16), "b"),
        (single("RandomUniformLike", X), "b"),
        (single("RandomUniformLike", X, dtype=1), "f"),
        (single("Bernoulli", abs(X)), "b"),
        (single("HannWindow", Const(8, np.int64), output_datatype=16), "b"),
        (single("MelWeightMatrix", *map(Const, (4, 16, 8000)), Const(0, BF16), Const(2048, BF16)), "f"),
        (single("OneHot", abs(X), Const(3), Const([0, 1], np.float32)), "f"),
        (single("OneHot", wide(abs(X)), Const(3), Const([0, 1], BF16)), "b"),
        (single("DequantizeLinear", INDICES.astype(np.int8), Const(0.5, BF16), output_dtype=1), "f"),
        (single("LayerNormalization", X, X[0], outputs=3), "bff"),
        (single("LayerNormalization", wide(X), wide(X[0]), outputs=3, stash_type=16), "fbb"),
        (microsoft("SkipLayerNormalization", X, X, X[0], outputs=4), "bffb"),
        (single("RMSNormalization", X, wide(X[0]), opset=23), "f"),
        (single("BatchNormalization", IMAGE, *[abs(wide(drawn(3)))] * 4), "b"),
    ],
    ids=lambda case: case if isinstance(case, str) else case.nodes[0].op_type,
)
def test_the_types_of_results(net, types):
    assert "".join(y.dtype.name[0] for y in run(net)) == types


def test_the_rules_for_types_are_the_specifications():
    """So an operator that is added cannot give a result of the wrong type."""
    for domain, op in OPERATORS:
        if domain or not onnx.defs.has(op) or op in ("BitCast", "Cast", "If", "Loop", "Scan"):
            continue
        schema, operator = onnx.defs.get_schema(op), find_version("", op, 99)
        allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
        inputs, outputs = (
            {
                place: port.type_str
                for place, port in enumerate(ports)
                if {"tensor(float)", "tensor(bfloat16)"} & {*allowed.get(port.type_str, [port.type_str])}
            }
            for ports in (schema.inputs, schema.outputs)
        )
        takes_narrow = any("float16" in name for kind in inputs.values() for name in allowed.get(kind, ()))
        if operator.role == "sequence" or not takes_narrow:
            continue
        assert len(set(inputs.values())) == 1 or op in widening.MIXING, op
        if operator.attributes.isdisjoint(widening.RESULT_TYPES):
            sources = widening.TYPED_BY.get(op, (min(inputs),))
            for place, kind in outputs.items():
                source = sources[min(place, len(sources) - 1)]
                assert source in schema.attributes or inputs[source] == kind, op


def test_operands_of_both_types_are_refused():
    with pytest.raises(ModelError, match="different types, bfloat16 and float32"):
        run(single("Add", X, wide(X)))


@pytest.mark.parametrize("operand", [np.asarray, Const])
def test_bit_cast(operand):
    for source, code, target in ((X, 5, np.int16), (X, 10, np.float16), (X.view(np.uint16), 16, BF16)):
        assert_same(run(single("BitCast", operand(source), to=code, opset=26))[0], source.view(target))
    with pytest.raises(ModelError, match="widths"):
        run(single("BitCast", operand(X), to=1, opset=26))


def test_casts_and_comparisons_see_rounded_values():
    net, y = Net(), drawn(3, 5)
    product = net.op("Mul", X, y)
    there_and_back = net.op("Cast", net.op("Cast", wide(X) * wide(y), to=16), to=1)
    outputs = run(net, net.op("Cast", product, to=1), there_and_back, net.op("Equal", product, X * y))
    assert (wide(X * y) != wide(X) * wide(y)).any()
    for actual, expected in zip(outputs, (wide(X * y), wide(X * y), np.ones(X.shape, bool))):
        assert_same(actual, expected)


def test_weights_are_constants_and_inner_values_float32():
    net = Net()
    features = net.op("Relu", net.op("Conv", IMAGE, Const(drawn(4, 3, 3, 3))))
    net.op("MatMul", features, net.op("Transpose", Const(drawn(6, 5))))
    layers = layers_of(net)
    (conv,), (product,) = ([x for x in layers if isinstance(x, kind)] for kind in (Conv, MatMul))
    assert conv.weight.is_constant and product.b.is_constant
    assert [layer.output.dtype == BF16 for layer in layers] == [False] * (len(layers) - 1) + [True]


@pytest.mark.parametrize("operand", [np.asarray, Const])
def test_a_table_is_never_widened(operand):
    (layer,) = layers_of(single("Gather", operand(drawn(100, 8)), INDICES))
    assert layer.output.size == 32
    assert {value.dtype for value in layer.sources()} == {BF16, INDICES.dtype}


def test_a_table_of_four_bits_stays_packed():
    net, codes, scales = Net(), RNG.integers(-8, 8, (100, 32)), drawn(100, 2)
    table = net.op("DequantizeLinear", Const(codes, ml_dtypes.int4), Const(scales), block_size=16)
    net.op("Gather", table, INDICES)
    assert [layer.output.size for layer in layers_of(net)] == [128]
    assert_rounded(run(net)[0], (codes * wide(scales).repeat(16, axis=1))[INDICES])


def test_free_sizes():
    runner, call = on_numpy(
        parsed("""main (bfloat16[n] x) => (bfloat16[n] y, bfloat16[n] ones, float[1] count) {
            size = Shape(x)  narrow = Cast<to = 16>(size)  y = Mul(x, narrow)  count = Cast<to = 1>(narrow)
            ones = ConstantOfShape<value = bfloat16[1] {16256}>(size) }""")
    )
    for n in (5, 257, 259):
        x, count = drawn(n), np.array([n], BF16)
        for actual, expected in zip(call({"x": x}), (x * count, np.ones(n, BF16), wide(count)), strict=True):
            assert_same(actual, expected)
    assert runner.planned == 1


CONTROL = """main (bfloat16[3, 5] x, int64 trips, bool which) => (joined, rows, all) {
    none = SequenceEmpty<dtype = 16>()
    last, all, rows = Loop(trips, "", x, none) <body = body (int64 i, bool go, a, s) => (go, b, t, b) {
        b = Mul(a, x)  t = SequenceInsert(s, b) }>
    chosen = If(which) <then_branch = yes () => (bfloat16[] p) { p = Neg(last) },
        else_branch = no () => (bfloat16[] q) { q = Identity(last) }>
    more = SequenceInsert(all, chosen)
    joined = ConcatFromSequence<axis = 0>(more) }"""


@pytest.mark.parametrize("on_device", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_subgraphs_and_sequences(on_device):
    model, feeds = parsed(CONTROL), {"x": X, "trips": np.array(2), "which": np.array(True)}
    joined, rows, items = (
        clinfer.InferenceSession(model).run(None, feeds) if on_device else on_numpy(model)[1](feeds)
    )
    powers = [X * X, X * X * X]
    assert_same(joined, np.concatenate([*powers, -powers[1]]))
    assert_same(rows, np.stack(powers))
    assert_same(np.stack(items), np.stack(powers))


def test_the_device_rounds_every_kind_of_float():
    """Each bfloat16, and what lies just above, halfway above, and to either side of halfway."""
    high = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    floats = (high | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    every = np.arange(1 << 16, dtype=np.uint16).view(BF16)
    net = Net()
    narrow, widened = net.run_device(net.op("Cast", floats, to=16), net.op("Cast", every, to=1))
    with np.errstate(all="ignore"):
        assert_same(narrow, floats.astype(BF16))
    assert_same(widened, high.view(np.float32)[:, 0])


@pytest.mark.parametrize(
    ("mem", "precision"), [("buffer", "fp32"), pytest.param("image", "fp16", marks=pytest.mark.slow)]
)
def test_a_small_model_on_the_device(mem, precision):
    def model(kept):
        net = Net()
        rows = net.op("Add", net.op("Gather", Const(kept(table)), INDICES), kept(shift))
        net.op("Tanh", net.op("MatMul", rows, Const(kept(weight))))
        return net

    table, shift, weight = drawn(40, 16), drawn(16), drawn(16, 6)
    (y,), (exact,) = model(np.asarray).run_device(mem=mem, precision=precision), model(wide).run_onnxruntime()
    assert y.dtype == BF16
    np.testing.assert_allclose(wide(y), exact, 2**-8, 1e-5 if precision == "fp32" else 1e-2)


def test_fp16_keeps_the_range_of_an_input():
    net, huge = Net(), (wide(drawn(4, 4)) * 1e20).astype(BF16)
    x = net.op("Cast", huge, to=1)
    net.op("Add", x, net.op("Transpose", x))
    assert_same(net.run_device(precision="fp16")[0], wide(huge) + wide(huge).T)
