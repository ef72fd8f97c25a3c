"""The nine classic networks in the onnx package, whose weights are constants until these tests draw them."""

from math import prod
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test
import pytest
from onnx import helper, numpy_helper

import clinfer
from tests.support.graphs import assert_within, run_onnxruntime

FOLDER = Path(onnx.backend.test.__file__).parent / "data" / "light"
LARGE = (
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "vgg19",
    "zfnet512",
)
NAMES = ["squeezenet", *(pytest.param(name, marks=pytest.mark.slow) for name in LARGE)]


def with_random_weights(model, rng):
    """Each ConstantOfShape becomes an initializer, scaled so that activations stay in range."""
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]].tolist()
        if len(shape) == 1:  # also variances, which must be positive
            weight = rng.uniform(0.3, 0.6, shape).astype(np.float32)
        else:
            weight = rng.standard_normal(shape, np.float32) / np.float32(prod(shape[1:]) ** 0.5)
        graph.initializer.append(numpy_helper.from_array(weight, node.output[0]))
        graph.node.remove(node)
    # Softmax could hide an error by saturating, so its input is compared too.
    scores = [node.input[0] for node in graph.node if node.op_type == "Softmax"]
    graph.output.extend(map(helper.make_empty_tensor_value_info, scores))
    model.ir_version = 4  # from which an initializer need not be an input
    return model.SerializeToString()


@pytest.mark.parametrize("name", NAMES)
def test_matches_onnxruntime_with_random_weights(name):
    rng = np.random.default_rng(0)
    model = with_random_weights(onnx.load(FOLDER / f"light_{name}.onnx"), rng)
    with clinfer.InferenceSession(model, use_cache=False, no_host=True) as session:
        feeds = {port.name: rng.standard_normal(port.shape, np.float32) for port in session.get_inputs()}
        for actual, expected in zip(session.run(None, feeds), run_onnxruntime(model, feeds), strict=True):
            assert np.isfinite(expected).all() and expected.std() > 0
            assert_within(actual, expected, "fp32")


@pytest.mark.parametrize("name", NAMES)
def test_gives_its_stored_output(name):
    with clinfer.InferenceSession(FOLDER / f"light_{name}.onnx", use_cache=False) as session:
        (port,) = session.get_inputs()
        ramp = (np.arange(prod(port.shape)) / prod(port.shape)).astype(np.float32).reshape(port.shape)
        (actual,) = session.run(None, {port.name: ramp})
    expected = numpy_helper.to_array(onnx.load_tensor(FOLDER / f"light_{name}_output_0.pb"))
    np.testing.assert_allclose(actual, expected, rtol=2e-3)
