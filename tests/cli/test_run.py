"""`clinfer run` on single inputs: options, saved files and the ways it can end."""

import errno
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from typer.main import get_command

from clinfer import limits
from clinfer.cli import app
from clinfer.engine.model import Model
from clinfer.files import load_arrays, saving
from clinfer.tools.inputs import shapes
from clinfer.tools.run import summary
from tests.support.commands import (
    DIGIT,
    DIGITS,
    ROOT,
    assert_near,
    assert_refused,
    clinfer,
    command,
    digit_pictures,
    digit_scores,
    save_model,
    succeed,
)

VECTOR = (np.float32, [3])
NAMES = ["zero", "one", "två", "[bold]three[/bold]", "four, 4", "5", "六", "seven", "eight", "nine"]


@pytest.fixture
def difference(tmp_path):
    """A model of two inputs whose names hold the characters that options use, and a file for each."""
    np.save(tmp_path / "a.npy", np.float32([5, 7, 11]))
    np.save(tmp_path / "b=2.npy", np.float32([1, 2, 3]))
    nodes = [("Sub", ["a:0", "a:0=b"], "y")]
    return save_model(tmp_path / "m.onnx", nodes, {"a:0": VECTOR, "a:0=b": VECTOR}, {"y": VECTOR})


def test_the_sample_is_shown_as_a_two():
    lines = succeed("run", DIGITS, DIGIT, "--top", 3).out.splitlines()
    assert lines[0].startswith("probabilities  [1, 10]  float32")
    assert len(lines) == 4 and lines[1].startswith("  class 2: ")


@pytest.mark.parametrize(("mem", "precision"), [("buffer", "fp32"), ("image", "fp16")])
def test_json_is_one_object_that_reports_the_run(mem, precision):
    options = ["--mem", mem, "--precision", precision, "--conv", "im2col", "--keep-fp32", "Softmax"]
    report = json.loads(succeed("run", "digits", DIGIT, "--json", "--top", 1, "--no-host", *options).out)
    assert report.keys() >= {"version", "device", "timings_ms", "programs_compiled"}
    assert (report["mem"], report["precision"]) == (mem, precision) and not report["host_nodes"]
    (output,) = report["outputs"]
    assert (output["name"], output["shape"], output["dtype"]) == ("probabilities", [1, 10], "float32")
    assert output["top"][0][0]["index"] == 2
    np.testing.assert_allclose(output["values"], digit_scores(np.load(DIGIT))[0], atol=1e-3)


def test_summaries_stay_valid_json_whatever_the_values():
    arrays = {
        "odd": np.float32([1, np.nan, -np.inf, 3]),
        "none": np.zeros((0, 2)),
        "text": np.array(["a"], object),
    }
    odd, none, text = json.loads(json.dumps(summary.describe(arrays, top=1), allow_nan=False))
    assert (odd["values"], odd["mean"], odd["not_finite"]) == ([1, "nan", "-inf", 3], 2, 2)
    assert odd["top"] == [[{"index": 3, "score": 3}]]
    assert (none["values"], text["values"]) == ([], ["a"])


def test_without_a_file_the_input_is_random_and_guesses_are_told():
    result = succeed("run", DIGITS, "--json")
    assert "random" in result.err and "guessed batch=1" in result.err
    for flag in (["--dim", "batch=8"], ["--shape", "image=8x1x8x8"]):
        result = succeed("run", DIGITS, "--json", *flag)
        assert json.loads(result.out)["outputs"][0]["shape"] == [8, 10] and "guessed" not in result.err


def test_inputs_go_by_order_by_name_or_by_key(difference, tmp_path):
    a, b, both, out = (tmp_path / name for name in ("a.npy", "b=2.npy", "both.npz", "y.npy"))
    np.savez(both, **{"a:0=b": np.load(b), "a:0": np.load(a)})
    for given in ([a, b], ["-i", f"a:0=b={b}", "-i", f"a:0={a}"], [b, "-i", f"a:0={a}"], [both]):
        succeed("run", difference, *given, "-o", out)
        assert np.load(out).tolist() == [4, 5, 8]
        out.unlink()


def test_an_input_missing_unknown_or_given_twice_is_named(difference, tmp_path):
    a = tmp_path / "a.npy"
    assert_refused(clinfer("run", difference, a), "a:0=b")
    assert_refused(clinfer("run", difference, a, a, a), "one file too many")
    assert_refused(clinfer("run", difference, "-i", f"c={a}"), "no input 'c'", "a:0")
    assert_refused(clinfer("run", difference, "-i", a), "NAME=FILE")
    assert_refused(clinfer("run", difference, "-i", f"a:0={a}", "-i", f"a:0={a}"), "twice")


def test_an_npz_is_keyed_by_exact_output_names(tmp_path):
    names = ["file", "allow_pickle", "../up", "/root", "a/b:0", "c\\d", "y", "y.npy", "出力", "\x1b[2Jx\n"]
    nodes = [("Mul", ["x", f"w{index}"], name) for index, name in enumerate(names)]
    factors = {f"w{index}": np.float32(index + 2) for index in range(len(names))}
    model = save_model(tmp_path / "m.onnx", nodes, {"x": VECTOR}, dict.fromkeys(names, VECTOR), **factors)
    np.save(tmp_path / "x.npy", np.float32([1, 2, 3]))
    result = succeed("run", model, tmp_path / "x.npy", "-o", tmp_path / "out.NPZ")
    saved = load_arrays(tmp_path / "out.NPZ")
    assert {name: array[0] for name, array in saved.items()} == {n: i + 2 for i, n in enumerate(names)}
    with np.load(tmp_path / "out.NPZ") as by_numpy:
        assert len(by_numpy.files) == len(names) and by_numpy["file"].tolist() == [2, 4, 6]
    assert "\x1b" not in result.out and len(result.out.splitlines()) == len(names)
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "out.NPZ", "x.npy"]
    assert_refused(clinfer("run", model, tmp_path / "x.npy", "-o", tmp_path / "out.npy"), "use .npz")


def test_strings_and_sequences_are_saved_without_pickle(tmp_path):
    outputs = {"words": np.array(["a", "bé"], object), "parts": [np.ones(2), np.zeros(3)], "absent": None}
    saving.save_outputs(tmp_path / "out.npz", saving.flatten(outputs))
    with np.load(tmp_path / "out.npz", allow_pickle=False) as saved:
        found = {name: saved[name].tolist() for name in saved}
    assert found == {"words": ["a", "bé"], "parts/0": [1, 1], "parts/1": [0, 0, 0]}


@pytest.mark.posix
def test_saving_keeps_a_link_and_the_permissions(tmp_path):
    (tmp_path / "real.npy").touch(0o600)
    (tmp_path / "link.npy").symlink_to("real.npy")
    np.save(tmp_path / "x.npy", pictures := digit_pictures(1))
    succeed("run", DIGITS, tmp_path / "x.npy", "-o", tmp_path / "link.npy")
    assert_near(np.load(tmp_path / "real.npy"), digit_scores(pictures))
    assert (tmp_path / "real.npy").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-o", "out.txt"], ".npz or .npy"),
        (["-o", "nowhere/out.npz"], "does not exist"),
        (["-o", "."], "is a folder"),
        (["--mem", "texture"], "auto, image, buffer"),
        (["--device", "abacus"], "no device matches"),
        (["--keep-fp32", "Nothing"], "Nothing"),
        (["--dim", "batch=4"], "batch"),
        (["--batch", "4"], "folder"),
        (["--preset", "imagenet"], "no input is a picture"),
        (["--std", "0"], "zero"),
        (["--mean", "a,b"], "--mean"),
        (["--resize", "0"], "--resize"),
        (["--labels", "absent.txt"], "absent.txt"),
    ],
)
def test_a_bad_option_is_refused(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_refused(clinfer("run", DIGITS, DIGIT, *arguments), words)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), 3, "out.npz: No space left"),
        (MemoryError(), 3, "out of host memory"),
        (ZeroDivisionError("oops"), 3, "CLINFER_DEBUG"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_failure_while_saving_leaves_the_old_file(error, status, words, tmp_path, monkeypatch):
    def write_half(file, _):
        file.write(b"half")
        raise error

    monkeypatch.setattr(saving, "_write_npy", write_half)
    (tmp_path / "out.npz").write_bytes(b"earlier")
    result = clinfer("run", DIGITS, DIGIT, "-o", tmp_path / "out.npz")
    assert result.status == status and words in result.err and "Traceback" not in result.err
    assert os.listdir(tmp_path) == ["out.npz"] and (tmp_path / "out.npz").read_bytes() == b"earlier"


def test_a_failed_run_leaves_the_old_file(tmp_path, monkeypatch):
    def exhaust(*_):
        raise MemoryError

    monkeypatch.setattr(Model, "run", exhaust)
    (tmp_path / "out.npy").write_bytes(b"earlier")
    assert_refused(clinfer("run", DIGITS, DIGIT, "-o", tmp_path / "out.npy"), "memory", status=3)
    assert (tmp_path / "out.npy").read_bytes() == b"earlier"


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_has_gone_ends_the_command_quietly(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    environment = {**os.environ, "PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run(command("--version"), stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_warm_run_on_an_array_imports_nothing_heavy():
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    for _ in ("cold", "warm"):
        done = subprocess.run(command("run", DIGITS, DIGIT, prelude=report), capture_output=True, text=True)
    loaded = set(done.stderr.split())
    assert done.returncode == 0 and "pyopencl" in loaded
    assert not loaded & {"rich", "onnx", "PIL", "dask", "distributed"}


LABEL_FILES = {
    "plain": "\n".join(NAMES).encode(),
    "BOM, CRLF and blank lines": ("\r\n".join(NAMES) + "\r\n\r\n \r\n").encode("utf-8-sig"),
    "CR": "\r".join(NAMES).encode(),
    "UTF-16": "\r\n".join(NAMES).encode("utf-16"),
    "padded and double-spaced": "".join(f"\n {name}\t\n" for name in NAMES).encode(),
    "JSON list": json.dumps(NAMES).encode(),
    "JSON config": json.dumps({"id2label": dict(reversed(list(enumerate(NAMES))))}).encode(),
}


@pytest.mark.parametrize("kind", LABEL_FILES)
def test_labels_name_the_classes(kind, tmp_path):
    (tmp_path / "labels").write_bytes(LABEL_FILES[kind])
    out = succeed("run", DIGITS, DIGIT, "--labels", tmp_path / "labels", "--top", 99).out
    assert out.splitlines()[1].startswith("  class 2 (två): ")
    assert all(f"class {index} ({name}): " in out for index, name in enumerate(NAMES))


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.json", '["a",\n"b",\n]'), ("a.txt", '{"0": "a",}'), ("a.json", "[{}]"), ("a.json", "7")],
)
def test_damaged_json_labels_are_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    result = clinfer("run", DIGITS, DIGIT, "--labels", tmp_path / name)
    assert_refused(result, name, "class name" if "{}" in text else "JSON")


def test_a_null_label_is_a_class_without_a_name(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([*"ab", None, *"defghij"]))
    out = succeed("run", DIGITS, DIGIT, "--labels", tmp_path / "a.json", "--top", 1).out
    assert "class 2" in out and "None" not in out and "null" not in out


@pytest.mark.parametrize(
    "way", ["same", "named", pytest.param("link", marks=pytest.mark.posix), "hard link", "model", "trace"]
)
def test_no_output_replaces_what_is_read(tmp_path, way):
    model, x, output = tmp_path / "m.npz", tmp_path / "x.npy", tmp_path / "y.npy"
    model.write_bytes(DIGITS.read_bytes())
    x.write_bytes(DIGIT.read_bytes())
    (os.symlink if way == "link" else os.link)(x, output)
    output = model if way == "model" else output if "link" in way else x
    given = ["-i", f"image={x}"] if way == "named" else [x]
    verb, flag = ("bench", "--trace") if way == "trace" else ("run", "-o")
    assert_refused(clinfer(verb, model, *given, flag, output), "would overwrite")
    assert (model.read_bytes(), x.read_bytes()) == (DIGITS.read_bytes(), DIGIT.read_bytes())


def test_made_up_inputs_meet_the_limit_before_they_are_made(tmp_path, monkeypatch):
    ports = {"x": (np.float32, ["N"])}, {"y": (np.float32, ["N"])}
    model = save_model(tmp_path / "m.onnx", [("Relu", ["x"], "y")], *ports)
    monkeypatch.setenv("CLINFER_MAX_TENSOR_BYTES", "1000000")
    monkeypatch.setattr(shapes, "_random", None)
    assert_refused(clinfer("run", model, "--dim", "N=250000000"), "CLINFER_MAX_TENSOR_BYTES")


@pytest.mark.posix
def test_a_loop_of_links_is_named(tmp_path):
    os.symlink("y.npy", tmp_path / "y.npy")
    assert_refused(clinfer("run", DIGITS, DIGIT, "-o", tmp_path / "y.npy"), "y.npy is a loop of links")


@pytest.mark.posix
def test_a_write_that_is_cut_short_names_the_file_and_the_cause(tmp_path):
    script = """import resource, sys, numpy, pathlib
from clinfer.cli.failures import exit_status
from clinfer.files.saving import save_outputs
resource.setrlimit(resource.RLIMIT_FSIZE, (100000, 100000))
sys.exit(exit_status(lambda: save_outputs(pathlib.Path("y.npy"), {"y": numpy.ones(50000)})))"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 3 and "y.npy: File too large" in done.stderr and not list(tmp_path.iterdir())


def test_labels_of_another_count_are_refused_before_saving(tmp_path):
    (tmp_path / "labels").write_text("\n".join(["background", *NAMES]), encoding="utf-8")
    result = clinfer("run", DIGITS, DIGIT, "--labels", tmp_path / "labels", "-o", tmp_path / "out.npy")
    assert_refused(result, "11 labels", "10 classes")
    assert not (tmp_path / "out.npy").exists()


def test_a_label_cannot_steer_the_terminal(tmp_path):
    (tmp_path / "labels").write_text("\x1b]0;title\x07\u202e\n" * 10, encoding="utf-8")
    out = succeed("run", DIGITS, DIGIT, "--labels", tmp_path / "labels").out
    assert out.count(r"(\x1b]0;title\x07\u202e)") == 5


def test_the_docs_name_every_option_and_limit():
    pages = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md"))
    commands = get_command(app).commands
    for option in (*commands["run"].params, *commands["generate"].params):
        assert not option.opts[0].startswith("-") or any(f"`{name}" in pages for name in option.opts)
    for limit in vars(limits).values():
        assert not isinstance(limit, limits.Limit) or f"`{limit.variable}` | {limit.default:,} |" in pages
