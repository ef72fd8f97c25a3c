"""Folder jobs with helper processes, which the tests force on whatever device there is."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from PIL import Image

from clinfer.engine.model import Model
from clinfer.files import load_arrays
from clinfer.runtime import helpers
from clinfer.runtime.devices import choose_device
from clinfer.runtime.helpers import python_command
from clinfer.runtime.process import spares_cores
from clinfer.tools.jobs import local, slots
from clinfer.tools.jobs.job import Job
from clinfer.tools.jobs.job_files import JobFiles
from tests.support.commands import (
    BLOWS,
    DIGITS,
    TIME_CAP,
    assert_digit_results,
    assert_near,
    assert_refused,
    clinfer,
    command,
    digit_folder,
    digit_pictures,
    save_model,
    succeed,
    wait_until,
)

helper_count = local.helper_count
JOB = ("run", DIGITS, "in", "-o", "out", "--batch", 8)


@pytest.fixture(autouse=True)
def _two_helpers_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    monkeypatch.setattr(local, "helper_count", lambda *_: 2)


def program(prelude):
    """A helper's command, with `prelude` run before it serves."""
    command = python_command()
    return [*command[:2], command[2].replace("; serve()", f"\n{prelude}\nserve()"), *command[3:]]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*.npz")}


# Ends the helper if it has loaded what only the main process needs.
LIGHT = """
import clinfer.tools.jobs.helper as process
answer = process._answer
def checked(*given):
    reply = answer(*given)
    assert not {"onnx", "pyopencl"} & sys.modules.keys()
    return reply
process._answer = checked
"""


def test_helpers_give_the_bytes_and_messages_that_threads_give(tmp_path, monkeypatch):
    digit_folder(tmp_path / "in", 100)
    rng = np.random.default_rng(2)
    for index, picture in enumerate(digit_pictures(12, seed=3)):
        os.makedirs(f"in/{index}/set")
        Image.fromarray(rng.integers(0, 256, (9, 12, 3), np.uint8)).save(f"in/{index}/a.jpg")
        for name in ("b.pb", "set/input_0.pb"):
            onnx.save_tensor(onnx.numpy_helper.from_array(picture[None]), f"in/{index}/{name}")
        np.save(f"in/{index}/wide.npy", picture.astype(">f8"))
        np.save(f"in/{index}/raw.npy", picture[None].view("V4"))
        np.savez(f"in/{index}/rows.npz", image=digit_pictures(8, seed=index))
        Path(f"in/{index}/empty.png").touch()
        np.save(f"in/{index}/{'long' * 62}.npy", picture[None])
    monkeypatch.setattr(helpers, "python_command", lambda *_: program(LIGHT))
    helped = clinfer(*JOB)
    assert_refused(helped, "160 done, 0 up to date, 36 failed")
    assert_refused(clinfer(*JOB), "0 done, 160 up to date, 36 failed")
    os.rename("out", "helped")
    monkeypatch.setattr(local, "helper_count", lambda *_: 0)
    assert sorted(clinfer(*JOB).err.splitlines()[:-1]) == sorted(helped.err.splitlines()[:-1])
    assert contents("helped") == contents("out")


def test_batches_run_side_by_side_from_shared_memory(tmp_path, monkeypatch):
    expected, own_reads, copied = digit_folder(tmp_path / "in", 192), [], []
    run, read, meeting = Model.run, JobFiles.read, threading.Barrier(2, timeout=TIME_CAP)

    def spy(session, names, feeds):
        if threading.current_thread() is not threading.main_thread():
            assert spares_cores.get()
            copied.append(feeds["image"].flags.owndata)
            if len(copied) <= 2:
                meeting.wait()
        return run(session, names, feeds)

    monkeypatch.setattr(Model, "run", spy)
    monkeypatch.setattr(JobFiles, "read", lambda files, name: own_reads.append(name) or read(files, name))
    succeed(*JOB)
    assert len(own_reads) == 32 and len(copied) > 8 and sum(copied) <= 3
    assert_digit_results(tmp_path / "out", expected)


def test_files_of_many_shapes_and_some_too_large_for_a_slot(tmp_path, monkeypatch):
    ragged = (np.float32, ["n", "length"])
    nodes = [("Concat", ["x", "x"], "y", {"axis": 1})]
    model = save_model(tmp_path / "m.onnx", nodes, {"x": ragged}, {"y": ragged})
    monkeypatch.setattr(slots, "SLOT_BYTES", 4096)
    monkeypatch.setattr(
        helpers,
        "python_command",
        lambda *_: program("from clinfer.tools.jobs import slots; slots.SLOT_BYTES = 4096"),
    )
    rng = np.random.default_rng(0)
    lengths = rng.choice([20, 24, 28, 600, 1200], 300, p=[0.6, 0.3, 0.04, 0.03, 0.03])
    arrays = [rng.standard_normal((1, length), np.float32) for length in lengths]
    for index, array in enumerate(arrays):
        np.save(f"in/{index}.npy", array)
    succeed("run", model, "in", "-o", "out", "--batch", 5)
    for index, array in enumerate(arrays):
        assert_near(load_arrays(f"out/{index}.npy.npz")["y"], np.tile(array, 2))


@pytest.mark.parametrize("has_memfd", [True, False])
def test_a_slot_holds_numbers_of_any_type_and_refuses_strings(has_memfd, monkeypatch):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    with slots.new_memory() as handle:
        ours, theirs = slots.map_slots(handle), slots.map_slots(handle)
    values = np.random.default_rng(0).random((3, 5)) * 9
    arrays = {kind.__name__: values.astype(kind) for kind in (np.int8, np.float64, ml_dtypes.bfloat16)}
    arrays |= {"scalar": np.array(True), "empty": np.ones((0, 2)), "turned": values.T}
    layout = ours[0].put(arrays)
    assert ours[1].put({"other": np.ones(999)})
    for name, array in theirs[0].get(layout).items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)
    assert [ours[0].put({"x": np.array(["text"], kind)}) for kind in (object, str)] == [None, None]


def test_a_warning_in_a_helper_is_shown(tmp_path, monkeypatch):
    prelude = """
import warnings, clinfer.tools.jobs.job_files as files
stamp = files.stamp
files.stamp = lambda *given: warnings.warn("odd EXIF data") or stamp(*given)
"""
    monkeypatch.setattr(helpers, "python_command", lambda *_: program(prelude))
    digit_folder(tmp_path / "in", 40)
    with pytest.warns(UserWarning, match="odd EXIF data"):
        succeed(*JOB)


def test_two_devices_have_a_helper_each_and_read_only_a_little_ahead(tmp_path):
    expected, taken, lead = digit_folder(tmp_path / "in", 700), [], 0
    os.mkdir("out")
    stream = (taken.append(name) or name for name in expected)
    work, devices = (
        Job(str(DIGITS), tmp_path / "in", tmp_path / "out", batch=8),
        [str(choose_device().index)] * 2,
    )
    for finished, _ in enumerate(local.run_locally(work, stream, devices, {})):
        lead = max(lead, len(taken) - finished)
    assert 64 < lead <= 500
    assert_digit_results(tmp_path / "out", expected)


def test_a_job_goes_on_if_no_process_can_start(tmp_path, monkeypatch):
    expected = digit_folder(tmp_path / "in", 40)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    succeed(*JOB)
    assert_digit_results(tmp_path / "out", expected)


@pytest.mark.parametrize(
    ("total", "is_cpu", "cores", "count"),
    [(511, False, 16, 0), (512, False, 16, 4), (9999, True, 16, 0), (9999, False, 1, 0), (9999, False, 6, 6)],
)
def test_helpers_are_for_large_jobs_on_a_gpu(total, is_cpu, cores, count, monkeypatch):
    monkeypatch.setattr(local, "usable_cores", lambda: cores)
    assert helper_count(total, is_cpu) == count


# In the middle of its twentieth result a helper names itself, and does what the test puts here.
MIDWAY = """
import errno, itertools, os, pathlib, time
from clinfer.files import saving
write, count = saving._write_npy, itertools.count(1)
def interrupted(file, array):
    if next(count) == 20:
        pathlib.Path(f"{os.getpid()}.pid").touch()
        %s
    write(file, array)
saving._write_npy = interrupted
"""
STALLING = f"""
import signal
from clinfer.runtime import helpers
from clinfer.tools.jobs import local
signal.signal(signal.SIGINT, signal.default_int_handler)
local.helper_count, helpers.python_command = lambda *_: 2, lambda *_: {program(MIDWAY % "time.sleep(600)")!r}
"""


def assert_a_rerun_does_the_rest(expected, monkeypatch):
    monkeypatch.setattr(local, "helper_count", lambda *_: 0)
    finished = len(list(Path("out").glob("*.npz")))
    assert 32 + 19 <= finished < len(expected)
    files = json.loads(succeed(*JOB, "--json").out)["files"]
    assert (files["up_to_date"], files["done"]) == (finished, len(expected) - finished)
    assert_digit_results(Path("out"), expected)


@pytest.mark.parametrize(("blow", "status"), BLOWS)
def test_even_stalled_helpers_end_with_a_killed_job(blow, status, tmp_path, monkeypatch):
    expected = digit_folder(tmp_path / "in", 170)
    arguments = command(*JOB, prelude=STALLING)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as child:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2 or child.poll() is not None)
            child.send_signal(blow)
            errors = child.communicate(timeout=TIME_CAP)[1]  # a helper that lived would hold the pipe open
        finally:
            child.kill()
    assert child.returncode == status and "Traceback" not in errors
    assert blow != signal.SIGINT or not list(tmp_path.glob("out/.*"))
    assert_a_rerun_does_the_rest(expected, monkeypatch)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (
            "if os.getpid() == int(min(pathlib.Path().glob('*.pid')).stem): os.kill(os.getpid(), 9)",
            "signal 9",
        ),
        ("raise OSError(errno.ENOSPC, 'No space left on device')", ".npy.npz: No space left"),
    ],
    ids=["killed", "full disk"],
)
@pytest.mark.posix
def test_a_failed_helper_ends_the_job_and_the_others(fault, words, tmp_path, monkeypatch):
    expected = digit_folder(tmp_path / "in", 170)
    monkeypatch.setattr(helpers, "python_command", lambda *_: program(MIDWAY % fault))
    assert_refused(clinfer(*JOB), words, status=3)
    assert not list(tmp_path.glob("out/.*"))
    for named in tmp_path.glob("*.pid"):
        with pytest.raises(ProcessLookupError):
            os.kill(int(named.stem), 0)
    assert_a_rerun_does_the_rest(expected, monkeypatch)
