"""Bad models get a message that names the cause; unusual good ones load."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.parser import parse_model

from clinfer.errors import ClinferError, ModelError, UnsupportedError
from clinfer.loader import LATEST_OPSET, load_graph
from clinfer.ops.lowering import has_lowering, lower, unsupported
from tests.support.graphs import Const, assert_matches, run_numpy, run_onnxruntime, single
from tests.support.numpy_target import on_numpy

X = np.random.default_rng(0).standard_normal((2, 3)).astype(np.float32)
HEAD = '<ir_version: 10, opset_import: ["": 21, "local": 1]>'
LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def parsed(text, head=HEAD):
    return parse_model(head + text).SerializeToString()


def main(body, rest=""):
    return parsed(f"main (float[2, 3] x) => (float[] y) {{ {body} }} {rest}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(50), "zip archive"),
        (b"<!DOCTYPE html>", "web page"),
        (b"GGUF\x03\0\0\0" + bytes(50), "(?s)a GGUF file.*optimum-cli export onnx"),
        (b"just some words\n", "not an ONNX model"),
        (numpy_helper.from_array(X).SerializeToString(), "truncated or damaged|not an ONNX model"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    for source in (tmp_path / "m.onnx", content):
        with pytest.raises(ModelError, match=message):
            load_graph(source)


def test_a_path_that_is_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in (("absent", "does not exist"), (".", "is a folder"), ("pipe", "not a regular file")):
        with pytest.raises(ModelError, match=message):
            load_graph(tmp_path / name)


def test_every_truncation_is_noticed():
    whole = single("Add", X, Const(X)).model()
    for length in range(1, len(whole)):
        with pytest.raises(ModelError, match=r"truncated|opset"):
            load_graph(whole[:length])


def with_external(folder, location="w.bin", **fields):
    model = onnx.load_from_string(single("Add", X, Const(2 * X)).model())
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **fields}.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_external_data(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/w.bin").write_bytes(bytes(5) + (2 * X).tobytes() + bytes(3))
    graph = load_graph(with_external(tmp_path, "sub/w.bin", offset=5, length=24))
    np.testing.assert_array_equal(graph.initializers["c0"], 2 * X)
    assert graph.external_files == ("sub/w.bin",)


def test_a_model_and_its_data_may_both_be_links_into_one_folder(tmp_path):
    blob = with_external(tmp_path / "blobs")
    (tmp_path / "blobs/0a1b").write_bytes((2 * X).tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/m.onnx").symlink_to(blob)
    (tmp_path / "snapshot/w.bin").symlink_to(tmp_path / "blobs/0a1b")
    np.testing.assert_array_equal(load_graph(tmp_path / "snapshot/m.onnx").initializers["c0"], 2 * X)


def test_bad_external_data(tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "outside.bin"
    folder.mkdir()
    outside.write_bytes(X.tobytes())
    (folder / "short.bin").write_bytes(X.tobytes()[:-1])
    (folder / "link.bin").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    for location, fields, message in [
        ("absent.bin", {}, "'absent.bin' is missing"),
        ("short.bin", {}, "truncated: it has 23 bytes"),
        ("short.bin", {"offset": 10**30}, "truncated"),
        ("short.bin", {"length": 8}, "does not fit its shape"),
        ("short.bin", {"offset": -4}, "does not fit its shape"),
        ("short.bin", {"offset": "x"}, "does not fit its shape"),
        ("pipe", {}, "not a regular file"),
        ("", {}, "names no file"),
        *(
            (way, {}, "outside the model's folder")
            for way in ("../outside.bin", outside, "link.bin", "up/outside.bin")
        ),
    ]:
        with pytest.raises(ModelError, match=message):
            load_graph(with_external(folder, location, **fields))
    with pytest.raises(ModelError, match="pass the model's path"):
        load_graph(with_external(folder).read_bytes())


def test_nodes_in_any_order():
    branch = "g () => (float[] r) { r = Neg(b) }"
    nodes = [
        "a = Relu(x)",
        "b = Add(a, x)",
        "c = Constant<value = bool {1}>()",
        f"d = If(c) <then_branch = {branch}, else_branch = {branch}>",
        "y = Mul(d, a)",
    ]
    for seed in range(8):
        model = main("\n".join(np.random.default_rng(seed).permutation(nodes)))
        assert_matches(run_numpy(model, {"x": X}), [-(np.maximum(X, 0) + X) * np.maximum(X, 0)])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y)  y = Relu(a)", "cycle"),
        ("y = Add(x, y)", "cycle"),
        ("y = Add(x, ghost)", "reads 'ghost', which nothing defines"),
        ("a = Relu(x)", "returns 'y', which nothing defines"),
        ("y = Relu(x)  y = Neg(x)", "'y' is defined twice"),
        ('y = Softmax<axis = "last">(x)', "attribute 'axis' has type string, and must be int"),
        ("y = LeakyRelu<alpha = [1.0]>(x)", "attribute 'alpha' has type floats, and must be float"),
        ("y = Concat(x, x)", "lacks the attribute 'axis'"),
        ("y = Add(x)", "lacks the input 'B'"),
        ("y = Relu(x, x)", "cannot take 2 inputs"),
    ],
)
def test_a_broken_graph(body, message):
    with pytest.raises(ModelError, match=message):
        load_graph(main(body))


def test_opsets_outside_the_range():
    for op, opset in (("Add", 6), ("Relu", 5), ("Add", LATEST_OPSET + 1)):
        with pytest.raises(UnsupportedError, match=f"uses opset {opset}, and clinfer runs opsets 7 to"):
            load_graph(single(op, *[X] * (1 + (op == "Add")), opset=opset).model())
    assert_matches(single("Relu", X, opset=6).run_numpy(), [np.maximum(X, 0)])  # the same in opset 7


def test_all_unsupported_operators_are_named_at_once_unless_unused():
    model = main("a = local.First(x)  unused = local.Idle(x)  b = Relu<odd = 1>(a)  y = local.Second(b)")
    assert unsupported(load_graph(model)) == [
        "attribute 'odd' of Relu",
        "local.First (opset 1)",
        "local.Second (opset 1)",
    ]


def test_a_node_that_no_wanted_output_needs_is_not_lowered():
    model = parsed("m (float[2, 3] x) => (float[] y, float[] z) { y = Neg(x)  z = MatMul(x, x) }")
    assert len(lower(load_graph(model), {"x": (X.shape, X.dtype)}, ["y"]).layers) == 1


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    def model(places):
        result = onnx.load_from_string(main("y = Add(x, w)"))
        parts = numpy_helper.from_array(np.float32([3, 4]), "w"), numpy_helper.from_array(np.int64(places))
        result.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
        return result.SerializeToString()

    assert_matches(run_numpy(model(indices), {"x": X}), [X + np.float32([[0, 3, 0], [0, 0, 4]])])
    with pytest.raises(ModelError, match="lies outside its shape"):
        load_graph(model(np.add(indices, 1)))


def test_local_functions():
    model = main(
        "a = local.Outer<slope = 0.5>(x)  b = local.Outer(a)  t = local.Bounded(b)  y = Add(t, a)",
        f"""{LOCAL} Outer <slope: float = 0.25> (p) => (q) {{ t = local.Inner<k = @slope>(p)  q = Sub(t, p) }}
        {LOCAL} Inner <k> (t) => (a) {{ x = LeakyRelu<alpha = @k>(t)  a = Mul(x, x) }}
        {LOCAL} Bounded (v, low) => (w) {{ high = Constant<value = float {{0.5}}>()
            w = Clip(v, low, high) }}""",
    )

    def outer(p, slope):
        return np.where(p < 0, p * np.float32(slope), p) ** 2 - p

    assert_matches(run_numpy(model, {"x": X}), [np.minimum(outer(outer(X, 0.5), 0.25), 0.5) + outer(X, 0.5)])


def test_a_function_that_calls_itself():
    with pytest.raises(ModelError, match="'F' calls itself"):
        load_graph(main("y = local.F(x)", f"{LOCAL} F (p) => (q) {{ q = local.F(p) }}"))


@pytest.mark.parametrize(
    "net",
    [
        single("Selu", X, alpha=2.0),  # a fixed body, with a default attribute
        single("LayerNormalization", X, Const(X[0]), epsilon=0.1),  # a body that depends on types
    ],
)
def test_an_operator_without_a_lowering_becomes_its_body(net):
    op = net.nodes[0].op_type
    graph = load_graph(net.model(), lambda *key: key[1] != op and has_lowering(*key))
    assert op not in {node.op for node in graph.nodes}
    assert_matches(on_numpy(graph)[1](net.feeds), run_onnxruntime(net.model(), net.feeds))


def test_lowering_again_reuses_weights_and_what_was_folded_from_them():
    weight = np.random.default_rng(1).standard_normal((32, 32)).astype(np.float32)
    model = parse_model(
        HEAD + "m (float[n, 32] x) => (float[] y) { v = Neg(w)  a = MatMul(x, v)  y = MatMul(a, w) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    graph = load_graph(model.SerializeToString())
    first, second = (lower(graph, {"x": ((n, 32), X.dtype)}, ["y"]).layers for n in (2, 5))
    assert [a.b.value is b.b.value for a, b in zip(first, second)] == [True, True]
    assert [layer.b.value.label for layer in first] == ["folded:v", "weight:w"]


def refused_in_little_memory(model, variable):
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=f"over the limit of .*; set {variable}"):
            run_numpy(model, {"x": X})
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "body",
    [
        "s = Constant<value_ints = [40000, 40000]>()  y = ConstantOfShape(s)",
        "s = Constant<value_ints = [40000, 1]>()  c = ConstantOfShape(s)  r = Transpose(c)  y = Add(c, r)",
        "s = Constant<value_ints = [40000, 1]>()  c = ConstantOfShape(s)  r = Transpose(c)  y = MatMul(c, r)",
        "s = Constant<value_ints = [600000000]>()  c = ConstantOfShape(s)  y = Concat<axis = 0>(c, c, c)",
        "a = Constant<value_int = 1>()  b = Constant<value_int = 2000000000>()  y = Range(a, b, a)",
        "s = Constant<value_ints = [15000, 15000]>()  y = Tile(x, s)",
        's = Constant<value_ints = [2, 1000000000]>()  y = Resize<mode = "cubic">(x, "", "", s)',
        "n = Constant<value_int = 2000000000>()  y = HannWindow(n)",
        "a = Constant<value_ints = [0, 1]>()  p = Unsqueeze(x, a)"
        "  y = AveragePool<kernel_shape = [1, 1], pads = [0, 0, 40000, 40000]>(p)",
    ],
)
def test_the_limit_on_tensor_size(body):
    refused_in_little_memory(main(body), "CLINFER_MAX_TENSOR_BYTES")


def test_the_limit_on_a_sparse_tensor():
    model = onnx.load_from_string(main("y = Add(x, w)"))
    parts = numpy_helper.from_array(np.float32([3]), "w"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2**20, 2**20]))
    refused_in_little_memory(model.SerializeToString(), "CLINFER_MAX_TENSOR_BYTES")


def function_chain(depth, calls):
    body = "".join(f"v{call + 1} = local.F{{0}}(v{call}) " for call in range(calls))
    chain = [f"{LOCAL} F{level} (v0) => (v{calls}) {{ {body.format(level + 1)} }}" for level in range(depth)]
    return main("y = local.F0(x)", "".join(chain) + f"{LOCAL} F{depth} (p) => (q) {{ q = Neg(p) }}")


def test_the_limits_on_nodes_and_nesting_can_be_changed(monkeypatch):
    refused_in_little_memory(function_chain(12, 10), "CLINFER_MAX_NODES")
    refused_in_little_memory(function_chain(30, 1), "CLINFER_MAX_NESTING")
    monkeypatch.setenv("CLINFER_MAX_NESTING", "40")
    assert_matches(run_numpy(function_chain(30, 1), {"x": X}), [-X])
    monkeypatch.setenv("CLINFER_MAX_NODES", "10")
    refused_in_little_memory(function_chain(30, 1), "CLINFER_MAX_NODES")
    monkeypatch.setenv("CLINFER_MAX_NODES", "many")
    with pytest.raises(ClinferError, match="must be a positive whole number"):
        load_graph(main("y = Neg(x)"))
