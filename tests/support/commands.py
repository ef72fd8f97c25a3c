"""Runs the command line, in this process or a capped child, and makes the small models that its tests use."""

import contextlib
import io
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper

from clinfer.cli import app
from clinfer.cli.failures import exit_status
from tests.support.graphs import run_onnxruntime, type_code

ROOT = Path(__file__).resolve().parents[2]
DIGITS, DIGIT = ROOT / "models" / "digits.onnx", ROOT / "models" / "digit.npy"
MEMORY_CAP, TIME_CAP = 3 << 30, 120
# Each way to stop a process, with the status that it then has.
BLOWS = [
    (signal.SIGTERM, 1) if sys.platform == "win32" else (signal.SIGKILL, -signal.SIGKILL),
    pytest.param(signal.SIGINT, 130, marks=pytest.mark.posix),
]


@dataclass
class Result:
    status: int
    out: str
    err: str


def clinfer(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = exit_status(lambda: app(list(map(str, arguments)), prog_name="clinfer"))
    return Result(status or 0, out.getvalue(), err.getvalue())


def succeed(*arguments):
    result = clinfer(*arguments)
    assert result.status == 0, result.err
    return result


def command(*arguments, prelude="pass"):
    return [sys.executable, "-c", f"{prelude}\nfrom clinfer.cli import main; main()", *map(str, arguments)]


def capped(*arguments):
    prelude = f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_CAP}, {MEMORY_CAP}))"
    prelude = "pass" if sys.platform == "win32" else prelude
    done = subprocess.run(
        command(*arguments, prelude=prelude), capture_output=True, text=True, timeout=TIME_CAP
    )
    return Result(done.returncode, done.stdout, done.stderr)


def assert_refused(result, *words, status=2):
    assert result.status == status, result.err
    assert "Traceback" not in result.err and "error: " in result.err
    for word in words:
        assert word in result.err


def save_model(path, nodes, inputs, outputs, **weights):
    """A node is (operator, inputs, output[, attributes]), and a port is (type, shape)."""
    made = [helper.make_node(op, reads, [result], **dict(*rest)) for op, reads, result, *rest in nodes]
    ports = [
        [
            helper.make_tensor_value_info(name, type_code(dtype), shape)
            for name, (dtype, shape) in side.items()
        ]
        for side in (inputs, outputs)
    ]
    constants = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(made, "test", *ports, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    path.write_bytes(model.SerializeToString())
    return path


def digit_pictures(count, seed=0):
    return np.random.default_rng(seed).random((count, 1, 8, 8), np.float32)


def digit_scores(pictures):
    return run_onnxruntime(DIGITS.read_bytes(), {"image": pictures})[0]


def assert_near(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def digit_folder(folder, count):
    """Fills the folder with .npy files, and gives onnxruntime's result for each by name."""
    folder.mkdir(exist_ok=True)
    pictures = digit_pictures(count)
    for index, picture in enumerate(pictures):
        np.save(folder / f"{index}.npy", picture[None])
    return {f"{index}.npy": scores[None] for index, scores in enumerate(digit_scores(pictures))}


def assert_digit_results(folder, expected):
    """The folder holds these results and nothing else."""
    assert sorted(path.name for path in folder.iterdir()) == sorted(f"{name}.npz" for name in expected)
    for name, scores in expected.items():
        with np.load(folder / f"{name}.npz") as result:
            assert_near(result["probabilities"], scores)


def wait_until(condition):
    deadline = time.monotonic() + TIME_CAP
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
