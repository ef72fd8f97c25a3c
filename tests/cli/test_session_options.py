"""The session's options, which one declaration gives to every command and to Python."""

import inspect
import json
from dataclasses import dataclass

import pytest

import clinfer as package
from clinfer.engine.model import Model
from clinfer.plan.options import CAPABILITIES, SessionConfig, option
from tests.support.commands import DIGIT, DIGITS, assert_refused, clinfer, digit_folder, succeed

COMMANDS = ["run", "bench", "verify", "inspect", "tune", "exec", "cache warm"]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("by_variable", [False, True])
def test_an_unknown_capability_is_refused_with_the_known_ones(command, by_variable, monkeypatch):
    monkeypatch.setattr("os.execvp", lambda *_: pytest.fail("the program was started"))
    monkeypatch.setenv("CLINFER_DISABLE", "matrix,warp" if by_variable else "")
    flags = [] if by_variable else ["--disable", "matrix,warp"]
    assert_refused(clinfer(*command.split(), *flags, DIGITS), "'warp'", *CAPABILITIES)


def test_flags_add_up_and_take_the_place_of_the_variable(monkeypatch):
    opened = []
    monkeypatch.setattr(Model, "__exit__", lambda model, *_: opened.append(model.engine.options))
    monkeypatch.setenv("CLINFER_DISABLE", "half")
    succeed("run", DIGITS, DIGIT, "--disable", "megakernel,matrix", "--disable", "dot4", "--no-tensor-cores")
    assert opened[0].changed == {"disable": ("dot4", "matrix", "megakernel"), "tensor_cores": False}
    assert SessionConfig.of().disable == ("half",) and SessionConfig.of(disable=[]).disable == ()


def test_a_switch_is_read_from_its_variable(monkeypatch):
    @dataclass(frozen=True)
    class Further(SessionConfig):
        switch: bool = option(True, "--no-switch", "", variable="CLINFER_SWITCH")

    monkeypatch.setenv("CLINFER_SWITCH", "0")
    assert (Further.of().switch, Further.of(switch=True).switch) == (False, True)


def test_what_is_disabled_shapes_a_jobs_results(tmp_path, monkeypatch):
    def done(*flags):
        line = "run", DIGITS, tmp_path / "in", "-o", tmp_path / "out", "--batch", 1, "--json"
        return json.loads(succeed(*line, *flags).out)["files"]["done"]

    monkeypatch.delenv("CLINFER_DISABLE", raising=False)
    digit_folder(tmp_path / "in", 1)
    assert [done(), done("--disable", "dot4")] == [1, 1]
    monkeypatch.setenv("CLINFER_DISABLE", "dot4")
    assert done() == 0


def test_the_sessions_signature_spells_its_options_out():
    parameters = inspect.signature(package.InferenceSession).parameters
    assert list(parameters)[:5] == ["path_or_bytes", "device", "mem", "precision", "cache_dir"]
    assert parameters["tensor_cores"].default is True and "disable" in parameters
    with pytest.raises(TypeError, match="no option 'threads'"):
        package.InferenceSession(DIGITS, threads=1)
