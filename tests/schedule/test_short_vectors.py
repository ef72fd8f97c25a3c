"""The CPU's tiles for vectors of 128 bits, beside ONNX Runtime. `make test-arm` runs NEON's on aarch64."""

import numpy as np
import onnxruntime
import pytest

from tests.support.kernels import engine_for, poison
from tests.support.short_vectors import MODELS, PROCESSORS, sample_of

QUICK = {("sse", "attention"), ("sse", "one query"), ("neon", "convolution"), ("sse", "first convolution")}
CASES = [
    pytest.param(processor, model, marks=() if (processor, model) in QUICK else pytest.mark.slow)
    for processor in PROCESSORS
    for model in MODELS
]


@pytest.mark.parametrize(("processor", "model"), CASES)
def test_every_element_is_right(processor, model):
    sample, engine = sample_of(model), engine_for("cpu", PROCESSORS[processor] | {"compute_units": 2})
    poison(executable := engine.replay(engine.compile(sample.network())))
    wanted = onnxruntime.InferenceSession(sample.serialise()).run(None, sample.feeds)
    for result, expected in zip(executable.run(sample.feeds).values(), wanted, strict=True):
        np.testing.assert_allclose(
            result, expected, 0, 1e-5 * np.abs(expected).max() * (result.dtype.kind == "f")
        )
