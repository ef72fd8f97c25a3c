"""`clinfer.backend`, and a seeded sample of onnx's node cases through onnx's own runner."""

import unittest
import warnings
import zlib
from functools import cache

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper

from clinfer import backend
from clinfer.errors import InputError, UnsupportedError
from tests.checks.conformance import load_cases, reason
from tests.support.graphs import single

SAMPLE, SEED = 32, 1
X = np.random.default_rng(0).standard_normal((2, 3)).astype(np.float32)


@cache
def sample():
    """Chosen by a hash of the name, so that a new release of onnx changes few of them."""
    names = [case.name for case in load_cases() if case.is_counted and not reason(case.name)]
    chosen = sorted(names, key=lambda name: zlib.crc32(name.encode(), SEED))[:SAMPLE]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {name: {"use_cache": False} for name in chosen}
        tests = onnx.backend.test.BackendTest(backend, __name__, options).test_cases
    return [tests["OnnxBackendNodeModelTest"](f"{name}_cpu") for name in chosen]


@pytest.mark.parametrize("place", range(SAMPLE))
def test_node_case(place):
    try:
        sample()[place].debug()
    except unittest.SkipTest as skip:
        pytest.fail(f"the runner skipped a case: {skip}")


def test_inputs_and_outputs_by_place_or_by_name():
    prepared = backend.prepare(onnx.load_from_string(single("Sub", X, X).model()), use_cache=False)
    np.testing.assert_array_equal(prepared.run([X, 2 * X])[0], -X)
    np.testing.assert_array_equal(prepared.run({"x1": X, "x0": 2 * X})["sub0_0"], X)
    with pytest.raises(InputError, match="3 inputs were given"):
        prepared.run([X, X, X])


def test_run_node():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    (y,) = backend.run_node(node, [X, np.float32(0.25)], use_cache=False)
    np.testing.assert_array_equal(y, np.minimum(X, 0.25))


def test_compatibility():
    known, unknown = (onnx.load_from_string(single(op, X).model()) for op in ("Relu", "Unheard"))
    assert backend.is_compatible(known) and not backend.is_compatible(unknown)
    assert backend.supports_device("CPU") and not backend.supports_device("no such device")
    with pytest.raises(UnsupportedError, match="Unheard"):
        backend.prepare(unknown, use_cache=False)
