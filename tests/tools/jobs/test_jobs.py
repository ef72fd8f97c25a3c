"""Folder jobs on this machine: results, bad files, batching, resuming and being killed."""

import errno
import json
import os
import shutil
import signal
import subprocess
import zipfile

import numpy as np
import onnx
import pytest
from PIL import Image

from clinfer.engine.model import Model
from clinfer.files import load_arrays, saving
from clinfer.runtime.devices import choose_device
from clinfer.tools.jobs.job import Job
from clinfer.tools.jobs.local import run_locally
from tests.support.commands import (
    BLOWS,
    DIGIT,
    DIGITS,
    assert_digit_results,
    assert_near,
    assert_refused,
    clinfer,
    command,
    digit_folder,
    digit_pictures,
    digit_scores,
    save_model,
    succeed,
    wait_until,
)

ROWS = (np.float32, ["n", 4])


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")


@pytest.fixture
def run_sizes(monkeypatch):
    """The rows in each run of a session."""
    sizes, run = [], Model.run

    def spy(session, names, feeds):
        sizes.append(len(next(iter(feeds.values()))))
        return run(session, names, feeds)

    monkeypatch.setattr(Model, "run", spy)
    return sizes


def job(*options, model=DIGITS):
    return json.loads(succeed("run", model, "in", "-o", "out", "--json", *options).out)


def test_every_kind_of_file_gets_its_result_at_its_own_path(tmp_path):
    grey = np.random.default_rng(1).integers(0, 256, (8, 8), np.uint8)
    picture, many = np.float32(grey / 255)[None, None], digit_pictures(8)
    os.makedirs("in/a b/test_data_set_0")
    Image.fromarray(grey).save("in/a b/ü.PNG")
    onnx.save_tensor(onnx.numpy_helper.from_array(picture), "in/a b/test_data_set_0/input_0.pb")
    np.save("in/x.npy", picture[0].astype(">f8"))
    np.savez("in/x.npz", image=many)
    for junk in ("in/notes.txt", "in/._x.npy"):
        (tmp_path / junk).write_text("junk")
    os.symlink("..", "in/a b/loop")
    for _ in ("first", "again, with results among the inputs"):
        result = succeed("run", DIGITS, "in", "-o", "in/results")
    assert "4 up to date, 0 failed; 1 of other kinds ignored" in result.err
    expected = {"a b/ü.PNG": picture, "a b/test_data_set_0": picture, "x.npy": picture, "x.npz": many}
    for name, pictures in expected.items():
        assert_near(load_arrays(f"in/results/{name}.npz")["probabilities"], digit_scores(pictures))
    assert sum(path.is_file() for path in (tmp_path / "in/results").rglob("*")) == 4


def test_files_run_in_batches_and_the_last_is_padded(tmp_path, run_sizes):
    expected = digit_folder(tmp_path / "in", 30)
    assert job("--batch", 8)["files"]["done"] == 30
    assert run_sizes == [1, 1, 8, 8, 8, 8]  # two lone runs witness the first batch
    assert_digit_results(tmp_path / "out", expected)


@pytest.mark.posix
def test_bad_files_are_named_and_the_rest_finished(tmp_path):
    expected = digit_folder(tmp_path / "in", 20)
    (tmp_path / "in/empty.jpg").touch()
    (tmp_path / "in/esc\x1b[2J.npy").write_bytes(DIGIT.read_bytes()[:-1])
    np.save("in/shape.npy", np.zeros(5, np.float32))
    shutil.copy(DIGIT, f"in/{'long' * 62}.npy")  # whose result's name would be too long
    os.symlink("nowhere", "in/dangling.npy")
    os.mkfifo("in/pipe.npy")
    result = clinfer("run", DIGITS, "in", "-o", "out")
    names = ["empty.jpg", r"esc\x1b[2J.npy", "shape.npy", "longlong", "dangling.npy", "pipe.npy"]
    assert_refused(result, *(f"error: in/{name}" for name in names), "20 done, 0 up to date, 6 failed")
    assert_digit_results(tmp_path / "out", expected)


def test_a_bad_value_in_a_batch_fails_only_its_file(tmp_path):
    table = np.arange(40, dtype=np.float32).reshape(10, 4)
    ports = {"ids": (np.int64, ["n"])}, {"y": ROWS}
    model = save_model(tmp_path / "m.onnx", [("Gather", ["table", "ids"], "y")], *ports, table=table)
    for index in range(11):
        np.save(f"in/{index}.npy", [index])
    assert_refused(clinfer("run", model, "in", "-o", "out", "--batch", 11), "10.npy", "1 failed")
    assert_refused(clinfer("run", model, "in", "-o", "by2", "--batch", 2), "10.npy", "1 failed")
    for folder in ("out", "by2"):
        assert [load_arrays(f"{folder}/{i}.npy.npz")["y"][0, 0] for i in range(10)] == table[:, 0].tolist()


@pytest.mark.parametrize(
    ("node", "alone"),
    [
        (("Softmax", ["x"], "y", {"axis": 0}), np.ones_like),
        (("ReduceSum", ["x", "zero"], "y"), lambda x: x),
    ],
)
def test_a_first_axis_that_is_no_batch_axis_is_not_batched(node, alone, tmp_path):
    model = save_model(tmp_path / "m.onnx", [node], {"x": ROWS}, {"y": ROWS}, zero=np.int64([0]))
    rows = np.random.default_rng(0).standard_normal((9, 1, 4), np.float32)
    for index, row in enumerate(rows):
        np.save(f"in/{index}.npy", row)
    with pytest.warns(UserWarning, match="one at a time"):
        assert job("--batch", 4, model=model)["batch"] == 1
    for index, row in enumerate(rows):
        assert_near(load_arrays(f"out/{index}.npy.npz")["y"], alone(row))


def scaled_by_the_largest(tmp_path):
    nodes = [("ReduceMax", ["x"], "most"), ("Div", ["x", "most"], "y")]
    for name, most in zip("abcd", (16, 4, 8, 16)):  # the first and the last agree with lone runs
        np.save(f"in/{name}.npy", np.float32([[1, 2, 3, most]]))
    return save_model(tmp_path / "m.onnx", nodes, {"x": ROWS}, {"y": ROWS})


def test_files_that_agree_by_chance_prove_nothing(tmp_path):
    os.mkdir("out")
    work = Job(str(scaled_by_the_largest(tmp_path)), tmp_path / "in", tmp_path / "out", batch=4)
    with pytest.warns(UserWarning, match="may mix the files"):
        list(run_locally(work, [f"{name}.npy" for name in "abcd"], [None], {}))
    assert [load_arrays(f"out/{name}.npy.npz")["y"][0, 3] for name in "abcd"] == [1, 1, 1, 1]


@pytest.mark.parametrize("mixes", [False, True])
def test_results_of_version_1_are_redone_only_if_they_may_be_mixed(tmp_path, mixes):
    model = scaled_by_the_largest(tmp_path) if mixes else digit_folder(tmp_path / "in", 4) and DIGITS
    job("--batch", 1, model=model)
    for result in (tmp_path / "out").iterdir():
        with zipfile.ZipFile(result, "a") as archive:
            archive.comment = archive.comment.replace(b'{"version": 3, "job"', b'{"version": 1, "job"')
    assert job("--batch", 1, model=model)["files"]["done"] == 4 * mixes
    assert job(model=model)["files"]["up_to_date"] == 4


@pytest.mark.parametrize(
    "way",
    [
        "nested",
        "shared input",
        *(pytest.param(x, marks=pytest.mark.posix) for x in ("linked input", "linked folder", "loop")),
    ],
)
def test_no_result_lands_on_what_the_job_reads(tmp_path, way):
    ports = {"x": ROWS, "gain": ROWS}, {"y": ROWS}
    model = save_model(tmp_path / "m.onnx", [("Mul", ["x", "gain"], "y")], *ports)
    os.makedirs("in/in")
    os.mkdir("out")
    for name in ("in/in/a.npy", "gain.npy"):
        np.save(name, np.ones((1, 4), np.float32))
    if way in ("linked input", "shared input"):
        os.mkdir("out/in")
    victim = tmp_path / ("out/in/a.npy.npz" if os.path.isdir("out/in") else "in/a.npy.npz")
    np.savez(victim, np.full((1, 4), 3, np.float32))
    links = {"linked input": (victim, "in/b.npz"), "linked folder": ("../in", "out/in"), "loop": ("o", "o")}
    if way in links:
        os.symlink(*links[way])
    before, gain = victim.read_bytes(), victim if way == "shared input" else "gain.npy"
    output = {"nested": ".", "loop": "o"}.get(way, "out")
    assert_refused(clinfer("run", model, "in", "-i", f"gain={gain}", "-o", output), "-o: ")
    assert victim.read_bytes() == before


def test_files_of_several_shapes_with_a_shared_input(tmp_path):
    ragged = (np.float32, ["n", "length"])
    ports = {"x": ragged, "gain": (np.float32, [])}, {"y": ragged}
    model = save_model(tmp_path / "m.onnx", [("Mul", ["x", "gain"], "y")], *ports)
    arrays = [np.full((1, 3 + index % 3), index + 1, np.float32) for index in range(13)]
    for index, array in enumerate(arrays):
        np.save(f"in/{index}.npy", array)
    for gain in (2, 3):  # a changed shared input outdates every result
        np.save("gain.npy", np.float32(gain))
        assert job("-i", "gain=gain.npy", "--batch", 2, model=model)["files"]["done"] == 13
        for index, array in enumerate(arrays):
            assert_near(load_arrays(f"out/{index}.npy.npz")["y"], gain * array)


def test_a_rerun_redoes_only_what_is_outdated(tmp_path):
    expected = digit_folder(tmp_path / "in", 6)
    assert job()["files"]["done"] == 6
    os.utime("in/0.npy", (1, 1))
    assert job("--batch", 3, "--power", "low")["files"]["up_to_date"] == 6

    before = os.stat("in/1.npy")
    np.save("in/1.npy", changed := digit_pictures(1, seed=5))
    os.utime("in/1.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    expected["1.npy"] = digit_scores(changed)
    os.remove("out/2.npy.npz")
    os.truncate("out/3.npy.npz", 100)
    with open("out/4.npy.npz", "r+b") as hollowed:
        hollowed.seek(200)
        hollowed.write(bytes(16))
    assert job()["files"]["done"] == 4
    assert_digit_results(tmp_path / "out", expected)

    assert job("--mean", "0.5")["files"]["done"] == 6
    assert job("--mean", "0.5", "--conv", "im2col")["files"]["done"] == 6


def test_changed_external_weights_outdate_the_results(tmp_path):
    ports = {"x": ROWS}, {"y": ROWS}
    model = save_model(tmp_path / "m.onnx", [("Mul", ["x", "w"], "y")], *ports, w=np.float32([2] * 4))
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="w.bin", size_threshold=0)
    np.save("in/x.npy", np.ones((1, 4), np.float32))
    job(model=model)
    np.float32([3] * 4).tofile("w.bin")
    job(model=model)
    assert load_arrays("out/x.npy.npz")["y"].tolist() == [[3] * 4]


def test_top_prints_a_line_for_each_file_even_when_resuming(tmp_path):
    shutil.copy(DIGIT, "in/d.npy")
    (tmp_path / "labels.txt").write_text("\n".join("abcdefghij"))
    for _ in range(2):
        out = succeed("run", DIGITS, "in", "-o", "out", "--labels", "labels.txt", "--top", 1).out
        assert out == "d.npy: class 2 (c): 1\n"


def test_a_list_of_devices_shares_the_files(tmp_path, monkeypatch):
    sessions, run = set(), Model.run
    monkeypatch.setattr(Model, "run", lambda s, *given: sessions.add(s) or run(s, *given))
    expected, index = digit_folder(tmp_path / "in", 200), choose_device().index
    report = job("--device", f"{index},{index}", "--batch", 8)
    assert len(report["devices"]) == len(sessions) == 2 and report["files"]["done"] == 200
    assert_digit_results(tmp_path / "out", expected)
    assert_refused(clinfer("run", DIGITS, "in", "-o", "out", "--device", f"{index},abacus"), "abacus")


@pytest.mark.parametrize("devices", [1, 2])
def test_a_full_disk_ends_the_job(devices, tmp_path, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(saving, "_write_npy", fill)
    digit_folder(tmp_path / "in", 60)
    listed = ",".join([str(choose_device().index)] * devices)
    assert_refused(clinfer("run", DIGITS, "in", "-o", "out", "--device", listed), "No space", status=3)
    assert not os.listdir("out")


def test_files_are_read_only_a_little_ahead_of_their_results(tmp_path):
    names, taken, lead = list(digit_folder(tmp_path / "in", 400)), [], 0
    os.mkdir("out")
    stream = (taken.append(name) or name for name in names)
    work = Job(str(DIGITS), tmp_path / "in", tmp_path / "out", batch=8)
    for finished, _ in enumerate(run_locally(work, stream, [None], {})):
        lead = max(lead, len(taken) - finished)
    assert finished == 399 and 8 < lead <= 64


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["in"], "needs -o"),
        (["in", "-o", "in/"], "must not be the input folder"),
        (["in", "-o", "in/0.npy"], "is a file"),
        (["in", "in", "-o", "out"], "only INPUT"),
        (["empty", "-o", "out"], "holds no"),
        (["in", "-o", "out", "--dim", "batch=4"], "--batch"),
        (["in", "-o", "out", "-i", "image=in/0.npy"], "no input left"),
        (["in", "-o", "out", "--scheduler", "tcp://127.0.0.1:0", "--device", "0,1"], "each worker"),
    ],
)
def test_a_bad_call_is_refused(arguments, words, tmp_path):
    digit_folder(tmp_path / "in", 1)
    os.mkdir("empty")
    assert_refused(clinfer("run", DIGITS, *arguments), words)


# Stalls in the middle of writing the fortieth result, until the file `stalled` is removed.
STALL = """
import itertools, pathlib, signal, time
from clinfer.files import saving
signal.signal(signal.SIGINT, signal.default_int_handler)
write, count = saving._write_npy, itertools.count(1)
def stall(file, array):
    if next(count) == 40:
        pathlib.Path("stalled").touch()
        while pathlib.Path("stalled").exists():
            time.sleep(0.01)
    write(file, array)
saving._write_npy = stall
"""


@pytest.mark.parametrize(("blow", "status"), BLOWS)
def test_a_job_killed_midway_is_finished_by_a_rerun(blow, status, tmp_path):
    expected = digit_folder(tmp_path / "in", 120)
    arguments = command("run", DIGITS, "in", "-o", "out", "--batch", 8, prelude=STALL)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as child:
        try:
            wait_until(lambda: os.path.exists("stalled") or child.poll() is not None)
        finally:
            child.send_signal(blow)
        if blow == signal.SIGINT:
            os.remove("stalled")
        assert "Traceback" not in child.communicate()[1] and child.returncode == status
    finished = len(list((tmp_path / "out").glob("*.npz")))
    assert 39 <= finished < 120
    files = job("--batch", 8)["files"]
    assert (files["up_to_date"], files["done"]) == (finished, 120 - finished)
    assert_digit_results(tmp_path / "out", expected)
