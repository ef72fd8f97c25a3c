"""`clinfer exec` and `replace_onnxruntime`, in processes of their own."""

import json
import os
import subprocess
import sys
import venv
import zipapp

import pytest

import clinfer
from tests.support.commands import DIGIT, DIGITS, assert_refused, command
from tests.support.commands import clinfer as in_process

ANSWER = f"""
import json, sys, numpy
def answer(_=None):
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
    session = onnxruntime.InferenceSession({str(DIGITS)!r}, providers=["CUDAExecutionProvider"])
    (scores,) = session.run(None, {{"image": numpy.load({str(DIGIT)!r})}})
    assert "clinfer" in sys.modules["onnxruntime.capi.onnxruntime_pybind11_state"].__file__
    return [int(scores.argmax()), session.get_provider_options()["OpenCLExecutionProvider"]["precision"]]
"""


def finish(line, folder, **how):
    return subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=300, **how)


@pytest.mark.parametrize("program", [["tool.py"], ["-m", "tool"]])
def test_the_program_has_its_arguments_its_status_and_its_children(program, tmp_path):
    (tmp_path / "neighbour.py").write_text(ANSWER)
    (tmp_path / "tool.py").write_text("""
import multiprocessing, site, subprocess
from neighbour import *
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        spawned = pool.apply(answer)
    code = "from neighbour import *; print(json.dumps(answer()))"
    child = subprocess.check_output([sys.executable, "-c", code])
    sys.path[:0] = site.getsitepackages()
    print(json.dumps([sys.argv[1:], answer(), spawned, json.loads(child)]))
    sys.exit(7)
""")
    arguments = ["--precision", "x", "--help", "-m", "--", "a b"]
    done = finish(command("exec", "--precision", "fp16", *program, *arguments), tmp_path)
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout) == [arguments, *[[2, "fp16"]] * 3]


SURROUNDINGS = """
import atexit, os, pickle, sys
class Kept: pass
atexit.register(lambda: print(len(pickle.dumps(Kept())), sorted(vars(sys.modules["__main__"]))))
print(globals().get("__file__"), __package__, __spec__ and __spec__.name, sys.orig_argv[1:], sys.argv)
print(sys.path[0], sys.flags, sys.modules["sitecustomize"].is_the_users)
raise KeyboardInterrupt if sys.argv[1] == "interrupt" else ValueError(sys.stdin.read())
"""


@pytest.mark.posix
@pytest.mark.parametrize(
    "program",
    [["app/__main__.py"], ["app"], ["app.pyz"], ["-m", "app"], ["-"], ["-c", SURROUNDINGS, "interrupt"]],
    ids=["script", "folder", "archive", "module", "stdin", "text"],
)
def test_a_program_starts_and_ends_as_under_python(program, tmp_path):
    for folder, name, text in [
        ("app", "__main__", SURROUNDINGS),
        ("own", "sitecustomize", "is_the_users = 1"),
    ]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{name}.py").write_text(text)
    zipapp.create_archive(tmp_path / "app")
    paths = os.pathsep.join([str(tmp_path / "own"), *filter(None, [os.environ.get("PYTHONPATH")])])
    how = {"input": SURROUNDINGS, "env": {**os.environ, "PYTHONPATH": paths}}
    plain, ours = (
        finish([*start, *program, "-h"], tmp_path, **how) for start in ([sys.executable], command("exec"))
    )
    assert len(plain.stdout.splitlines()) == 3 and "Traceback" in plain.stderr
    assert (ours.returncode, ours.stdout, ours.stderr) == (plain.returncode, plain.stdout, plain.stderr)


@pytest.mark.posix
@pytest.mark.parametrize(
    "header", ["#!{} -E", "#!/usr/bin/env python3", "#!/bin/sh\n'''exec' '{}' \"$0\" \"$@\"\n' '''"]
)
def test_an_installed_command_runs_in_its_own_environment(header, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    tool = tmp_path / "env" / "bin" / "tool"
    body = (
        "import sys, onnxruntime; print(onnxruntime.get_build_info()[:7], sys.prefix, *sys.argv); sys.exit(7)"
    )
    tool.write_text(f"{header.format(tool.with_name('python'))}\n{body}")
    tool.chmod(0o700)
    (tmp_path / "tool").mkdir()  # its results, say
    env = {**os.environ, "PATH": f"{tool.parent}:{os.environ['PATH']}"}
    done = finish(command("exec", "tool", "--help"), tmp_path, env=env)
    assert (done.returncode, done.stdout) == (7, f"clinfer {tmp_path / 'env'} {tool} --help\n"), done.stderr


@pytest.mark.posix
def test_a_compiled_program_is_refused():
    assert_refused(in_process("exec", "sh"), "no Python command")


def test_it_needs_no_onnx_runtime(tmp_path):
    script = f"""
import clinfer, importlib.metadata, importlib.util, logging
from importlib.machinery import PathFinder
find = PathFinder.find_spec
def find_all_but_the_real(name, path=None, *others):
    spec = find(name, path, *others)
    return None if name == "onnxruntime" and spec and "import_path" not in spec.origin else spec
PathFinder.find_spec = find_all_but_the_real
clinfer.replace_onnxruntime(precision="fp16", use_cache=False)
import os; del os.environ["CLINFER_PROGRESS"]
from clinfer.engine import timings
timings._PATIENCE = 0
{ANSWER}
assert answer() == [2, "fp16"]
import onnxruntime, onnxruntime.backend
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert TypeHelper.ort_type_to_numpy_type("tensor(float)") is numpy.float32
assert not importlib.util.find_spec("onnxruntime.quantization")
assert importlib.metadata.metadata("onnxruntime")["Summary"].startswith("clinfer")
assert onnxruntime.backend.run({str(DIGITS)!r}, numpy.load({str(DIGIT)!r}))[0].argmax() == 2
from clinfer.tools.verify.references import default_references
assert default_references() == ("onnx",)
import onnxruntime_genai
"""
    said = finish([sys.executable, "-c", script], tmp_path).stderr
    assert "onnxruntime_genai cannot run on clinfer" in said.splitlines()[-1], said
    assert f"preparing {str(DIGITS)!r}: " in said


def test_the_real_tools_open_their_sessions_here(tmp_path):
    script = f"""
import clinfer
clinfer.replace_onnxruntime()
from onnxruntime.quantization import create_calibrator, quantize_dynamic
quantize_dynamic({str(DIGITS)!r}, "small.onnx")
print(create_calibrator.__globals__["onnxruntime"].get_build_info())
"""
    done = finish([sys.executable, "-c", script], tmp_path)
    assert done.stdout.startswith("clinfer") and (tmp_path / "small.onnx").exists(), done.stderr


def test_it_is_refused_once_the_real_one_is_loaded():
    assert "onnxruntime" in sys.modules
    with pytest.raises(clinfer.ClinferError, match="already imported"):
        clinfer.replace_onnxruntime()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.py"], "does not exist"),
        (["."], "no __main__.py"),
        (["-m"], "-m MODULE"),
        (["--fast", "a.py"], "--fast"),
        (["--mem", "x", "-m", "a"], "mem must"),
    ],
)
def test_bad_calls(arguments, words):
    assert_refused(in_process("exec", *arguments), words)
