"""bfloat16 inputs and outputs, through device values, files and the commands."""

import json
import subprocess

import ml_dtypes
import numpy as np
import pytest
from onnx.parser import parse_model

from clinfer import InferenceSession, OrtValue
from clinfer.files import load_arrays
from tests.support.commands import clinfer, command, succeed

BF16 = np.dtype(ml_dtypes.bfloat16)
X = np.random.default_rng(0).standard_normal((2, 4)).astype(BF16)


def saved(path, text):
    path.write_bytes(parse_model('<ir_version: 10, opset_import: ["": 21]>' + text).SerializeToString())
    return path


@pytest.fixture
def square(tmp_path):
    return saved(tmp_path / "m.onnx", "main (bfloat16[n, 4] x) => (bfloat16[n, 4] y) { y = Mul(x, x) }")


def test_device_values(square):
    session, x = InferenceSession(square), OrtValue.ortvalue_from_shape_and_type([2, 4], 16, "opencl")
    x.update_inplace(X)
    (y,) = session.run_with_ort_values(None, {"x": x})
    assert (
        (y.element_type(), y.data_type()) == (16, session.get_outputs()[0].type) == (16, "tensor(bfloat16)")
    )
    assert y.numpy().dtype == BF16 and (y.numpy() == X * X).all()
    assert (OrtValue.ortvalue_from_numpy(X, "opencl").numpy() == X).all()


@pytest.mark.parametrize("stored", [BF16, np.float32])
def test_run_reads_describes_and_saves_it(square, tmp_path, stored):
    np.save(tmp_path / "x.npy", X.astype(stored))
    (y,) = json.loads(succeed("run", square, tmp_path / "x.npy", "-o", tmp_path / "y.npz", "--json").out)[
        "outputs"
    ]
    assert (y["dtype"], y["values"]) == ("bfloat16", (X * X).astype(float).ravel().tolist())
    assert load_arrays(tmp_path / "y.npz")["y"].dtype == BF16
    assert (np.load(tmp_path / "y.npz")["y"].view(BF16) == X * X).all()


def test_verify(square, tmp_path):
    succeed("verify", square, "--dim", "n=2")  # with made-up inputs
    for name, array in {"x": X, "right": X * X, "wrong": X}.items():
        np.save(tmp_path / f"{name}.npy", array)
    succeed("verify", square, tmp_path / "x.npy", "--expect", tmp_path / "right.npy")
    result = clinfer("verify", square, tmp_path / "x.npy", "--expect", tmp_path / "wrong.npy")
    assert result.status == 1 and "MISMATCH" in result.out


def test_a_job_batches_and_ranks_it(square, tmp_path):
    (tmp_path / "in").mkdir()
    for n in range(2):
        np.save(tmp_path / f"in/{n}.npy", X[n : n + 1])
    result = succeed("run", square, tmp_path / "in", "-o", tmp_path / "out", "--batch", 2, "--top", 1)
    assert "one at a time" not in result.err
    for n in range(2):
        assert f"{n}.npy: class {abs(X[n]).argmax()}" in result.out


def test_a_cached_plan_names_a_type_that_the_graph_does_not(tmp_path):
    model = saved(tmp_path / "m.onnx", "main (float[4] x) => (y) { y = Cast<to = 16>(x) }")
    succeed("run", model)
    warm = subprocess.run(
        command("run", model, "--require-cache"), capture_output=True, text=True, check=True
    )
    assert "bfloat16" in warm.stdout
