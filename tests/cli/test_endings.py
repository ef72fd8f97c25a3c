"""However a command is cut short, it ends soon, with a status and a message that say why."""

import os
import random
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest

from tests.support.commands import DIGIT, DIGITS, save_model
from tests.support.decoders import decoder_folder, decoder_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and limits")

# What pip writes for the command, and then a sign that Python's own start, which nobody can guard, is over.
SCRIPT = "import os; from clinfer.__main__ import main; {prelude}; os.write(1, b'.'); main()"


def launch(arguments, folder, cache, prelude="pass"):
    """In a group of its own, as a shell would."""
    (scratch := folder / "scratch").mkdir(exist_ok=True)
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT.format(prelude=prelude), *map(str, arguments)],
        env={**os.environ, "CLINFER_CACHE_DIR": str(folder / cache), "TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=0,
    )


def ending(process):
    try:
        said = process.communicate(timeout=60)[1].decode(errors="replace")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, said


def long_command(name, folder):
    """It works for about as long as it takes to start, and prints only at its end."""
    if name == "generate":
        with mock.patch("tests.support.decoders.CONTEXT", 4096):
            decoder = decoder_folder(folder / "tiny", decoder_model())
        return ["generate", decoder, "Once upon", "--raw", "--max-tokens", 2000, "--json"]
    weights = {f"w{i}": np.eye(1024, dtype=np.float32) * (1 + i / 64) for i in range(12)}
    nodes = [("MatMul", [f"t{i}", f"w{i % 12}"], f"t{i + 1}") for i in range(36)]
    port = (np.float32, [1024, 1024])
    return ["run", save_model(folder / "long.onnx", nodes, {"t0": port}, {"t36": port}, **weights)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "generate"])
def test_fifty_ctrl_cs_at_random_moments(name, tmp_path):
    arguments = long_command(name, tmp_path)
    seconds, rng, endings = {}, random.Random(0), []
    for state in ("cold", "warm"):
        start = time.monotonic()
        assert ending(launch(arguments, tmp_path, "warm"))[0] == 0
        seconds[state] = time.monotonic() - start
    for trial in range(150):
        state = rng.choice(["cold", "warm"])
        process = launch(arguments, tmp_path, f"cold-{trial}" if state == "cold" else state)
        os.read(process.stdout.fileno(), 1)
        moment = 0.005 + rng.random() * seconds[state]
        if select.select([process.stdout], [], [], moment)[0]:  # it has answered, sooner than the first did
            seconds[state] = moment
            assert ending(process)[0] == 0
            continue
        for _ in range(rng.choice([1, 1, 2, 9])):
            os.killpg(process.pid, signal.SIGINT)
            time.sleep(rng.random() ** 4 * 0.02)
        endings.append((*ending(process), state, moment))
        if len(endings) == 50:
            break
    wrong = [x for x in endings if x[0] != 130 or any(w in x[1] for w in ("Traceback", "rror:", "ignored"))]
    assert len(endings) == 50 and wrong == []


def capped(kind, mebibytes):
    return f"import resource; resource.setrlimit(resource.RLIMIT_{kind}, ({mebibytes << 20},) * 2)"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["AS", "DATA"])
@pytest.mark.parametrize("name", ["run", "generate"])
def test_under_any_memory_cap_a_command_ends_with_a_message(name, kind, tmp_path):
    arguments = ["run", DIGITS, DIGIT]
    if name == "generate":
        arguments = ["generate", decoder_folder(tmp_path / "tiny", decoder_model()), "Hi", "--max-tokens", 3]
    assert ending(launch(arguments, tmp_path, "warm"))[0] == 0
    wrong = []
    for state in ("cold", "warm"):
        cap, status = 20, None
        while status != 0:
            cache = f"cold-{cap}" if state == "cold" else state
            status, said = ending(launch(arguments, tmp_path, cache, capped(kind, cap)))
            if status and not (0 < status < 128 and "error" in said.lower()):
                wrong.append((state, cap, status, said))
            cap += 2 + cap // 16
            assert cap < 64 << 10, said
    assert wrong == []


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("os.abort()", "crashed (Aborted)"),
        ("threading.Event().wait()", "stuck"),
        ("bytes(1 << 40)", "MemoryError"),
    ],
)
def test_a_fault_under_a_cap_becomes_a_message(fault, words, tmp_path):
    prelude = (
        f"import threading, clinfer.cli, clinfer.memory_cap as cap; {capped('DATA', 120)}; "
        f"resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); cap._PATIENCE = 1; "
        f"clinfer.cli.main = lambda: {fault}"
    )
    status, said = ending(launch([], tmp_path, "cache", prelude))
    assert status == 3 and words in said and "120 MiB" in said and "Traceback" not in said


@pytest.mark.parametrize("cap", ["pass", capped("AS", 8192)], ids=["free", "capped"])
@pytest.mark.parametrize("command", ["__import__('pressing')", "__import__('finalising').Thing() and None"])
def test_ctrl_c_is_not_lost_in_an_import_or_a_finaliser(command, cap, tmp_path):
    press = "os.killpg(0, signal.SIGINT); time.sleep(0.1)"
    (tmp_path / "pressing.py").write_text(
        f"import os, signal, time\ntry: {press}\nexcept BaseException: pass"
    )
    (tmp_path / "finalising.py").write_text(
        f"import os, signal, time\nclass Thing:\n def __del__(_): {press}"
    )
    prelude = (
        f"{cap}; import sys, time, clinfer.cli as cli; sys.path.append({str(tmp_path)!r}); "
        f"cli.main = lambda: cli.leave(cli.exit_status(lambda: [{command}, time.sleep(99)]))"
    )
    assert ending(launch([], tmp_path, "cache", prelude)) == (130, "")
