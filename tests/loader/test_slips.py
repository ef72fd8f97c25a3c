"""Files that break the specification harmlessly, and that ONNX Runtime runs."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.parser import parse_model

from clinfer.errors import ModelError
from clinfer.loader import load_graph
from clinfer.ops.lowering import has_lowering, unsupported
from tests.support.graphs import Const, assert_matches, run_numpy, run_onnxruntime, single
from tests.support.numpy_target import on_numpy

X = np.random.default_rng(0).standard_normal((2, 3)).astype(np.float32)
QUANTIZED = """s = Constant<value = float {0.02}>()  z = Constant<value = uint8 {120}>()
    q = QuantizeLinear(x, s, z)  r = com.microsoft.QLinearLeakyRelu<alpha = 0.2>(q, s, z, s, z)
    y = DequantizeLinear(r, s, z)"""


def importing(domain, version, body):
    head = f'<ir_version: 10, opset_import: ["{domain}": {version}]>'
    return parse_model(f"{head} main (float[2, 3] x) => (float[2, 3] y) {{ {body} }}").SerializeToString()


@pytest.mark.parametrize(
    "model",
    [
        importing("", 13, QUANTIZED),
        importing("", 13, "y = ai.onnx.ml.Scaler<offset = [0.5], scale = [3.0]>(x)"),
        importing("com.microsoft", 1, "y = Softmax<axis = 0>(x)"),
    ],
    ids=["com.microsoft", "ai.onnx.ml", "ai.onnx"],
)
def test_a_domain_that_is_not_imported(model):
    assert_matches(run_numpy(model, {"x": X}), run_onnxruntime(model, {"x": X}))


def test_types_are_inferred_past_a_domain_that_is_not_imported():
    model = importing("", 17, "a = ai.onnx.ml.Binarizer(x)  y = LayerNormalization<axis = 0>(x, a)")
    graph = load_graph(model, lambda *key: key[1] != "LayerNormalization" and has_lowering(*key))
    assert "LayerNormalization" not in {node.op for node in graph.nodes}
    assert_matches(on_numpy(graph)[1]({"x": X}), run_onnxruntime(model, {"x": X}))


def test_an_unknown_domain_is_named():
    assert unsupported(load_graph(importing("", 13, "y = other.Thing(x)"))) == ["other.Thing (opset 1)"]


def stored_twice(first, second):
    model = onnx.load_from_string(single("Add", X, Const(first)).model())
    model.graph.initializer.append(second)
    return model.SerializeToString()


def test_an_equal_initializer_stored_twice():
    weight = np.array([1.5, np.nan, -2], np.float32)
    unpacked = helper.make_tensor("c0", onnx.TensorProto.FLOAT, [3], weight)
    for second in (numpy_helper.from_array(weight, "c0"), unpacked):
        assert_matches(run_numpy(stored_twice(weight, second), {"x0": X}), [X + weight])


@pytest.mark.parametrize("second", [X[1], X[:1], X[0].view(np.int32)], ids=["values", "shape", "type"])
def test_unequal_initializers_of_one_name(second):
    with pytest.raises(ModelError, match="'c0' is stored twice, with different contents"):
        load_graph(stored_twice(X[0], numpy_helper.from_array(second, "c0")))


def test_a_file_in_onnxruntimes_own_format_is_named(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    onnxruntime.InferenceSession(single("Relu", X).model(), options, ["CPUExecutionProvider"])
    with pytest.raises(ModelError, match=r"\.ort format: use the \.onnx file"):
        load_graph(tmp_path / "m.ort")
