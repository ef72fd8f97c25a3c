"""The small graphs in `../shared/cases`, each of which another runtime once got wrong."""

from pathlib import Path

import numpy as np
import pytest

import clinfer
from tests.support.graphs import STORAGES

FOLDERS = sorted(
    path.parent for path in Path(__file__).resolve().parents[3].glob("shared/cases/*/model.onnx")
)
LIMITS = {"fp32": 1e-4, "fp16": 1e-2}


def assert_within(actual, expected, precision):
    """Integers are exact, and floats are within a relative L2 error."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        wide = expected.astype(np.float64)
        assert np.linalg.norm(actual - wide) <= LIMITS[precision] * np.linalg.norm(wide)
    else:
        np.testing.assert_array_equal(actual, expected)


# With no such folder there are no parameters, and pytest skips the test.
@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("mem", STORAGES)
@pytest.mark.parametrize("folder", FOLDERS, ids=[folder.name for folder in FOLDERS])
def test_cold_and_warm(folder, mem, precision, tmp_path):
    feeds, expected = (dict(np.load(folder / name)) for name in ("inputs.npz", "expected.npz"))
    options = {"mem": mem, "precision": precision, "cache_dir": tmp_path, "no_host": True}
    for is_warm in (False, True):
        with clinfer.InferenceSession(folder / "model.onnx", require_cache=is_warm, **options) as session:
            for actual, wanted in zip(session.run(list(expected), feeds), expected.values()):
                assert_within(actual, wanted, precision)
