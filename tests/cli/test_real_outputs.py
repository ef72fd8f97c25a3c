"""Pictures, probabilities and tables as results, and jobs of several named files."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from PIL import Image

from tests.support.commands import (
    DIGIT,
    DIGITS,
    assert_digit_results,
    assert_near,
    assert_refused,
    clinfer,
    digit_folder,
    save_model,
    succeed,
)

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (6, 9, 4), np.uint8)


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def identity(shape, dtype="f4"):
    return save_model(
        Path("m.onnx"), [("Identity", ["x"], "y")], {"x": (dtype, shape)}, {"y": (dtype, shape)}
    )


def pixels_of(path, mode=None):
    with Image.open(path) as picture:
        return np.asarray(picture.convert(mode))


def drawn(array, *options):
    np.save("x.npy", array)
    said = succeed("run", identity(array.shape, array.dtype), "x.npy", "-o", "out.png", *options).err
    return pixels_of("out.png"), said


@pytest.mark.parametrize(
    ("shape", "dtype", "channels", "options"),
    [
        ([1, 3, "h", "w"], "f4", slice(3), []),
        (
            [1, 3, 6, 9],
            "f4",
            slice(3),
            ["--mean", "120,110,100", "--std", "58", "--scale", 255, "--channel-order", "bgr"],
        ),
        (["n", "h", "w", 4], "f2", slice(4), []),
        ([1, 1, "h", "w"], "f4", 0, []),
        ([6, 9, 3], "u1", slice(3), []),
    ],
)
def test_an_identity_model_gives_the_picture_back(shape, dtype, channels, options):
    Image.fromarray(PIXELS[..., channels]).save("a.png")
    assert (
        "drawn as a picture" in succeed("run", identity(shape, dtype), "a.png", "-o", "out.PNG", *options).err
    )
    np.testing.assert_array_equal(pixels_of("out.PNG"), PIXELS[..., channels])


def test_a_depth_map_is_stretched():
    depth = RNG.uniform(3, 40, (1, 6, 9)).astype("f")
    pixels, said = drawn(depth)
    np.testing.assert_allclose(pixels, (depth[0] - depth.min()) / np.ptp(depth) * 255, atol=0.51)
    assert "depth map" in said and f"{depth.max():.4g}" in said


@pytest.mark.parametrize(("classes", "options"), [(21, []), (3, ["--draw", "mask"])])
def test_each_class_has_a_colour_of_its_own(classes, options):
    scores = RNG.standard_normal((1, classes, 12, 9), np.float32)
    (pixels, said), best = drawn(scores, *options), scores[0].argmax(0)
    colours = [tuple(colour) for colour in pixels.reshape(-1, 3)]
    assert len(set(zip(colours, best.flat))) == len(set(colours)) == len(np.unique(best))
    assert "class mask" in said
    np.testing.assert_array_equal(drawn(best)[0], pixels)


def test_clipping_and_nan_are_told():
    values = np.float32(PIXELS.transpose(2, 0, 1)[:3])
    values[0, 0, 0] = np.nan
    said = drawn(values)[1]
    assert "were clipped" in said and "1 values are NaN" in said


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((1, 10), [], "no output is one picture"),
        ((2, 3, 6, 9), [], "no output is one picture"),
        ((1, 3, 0, 9), [], "no output is one picture"),
        ((1, 3, 6, 9), ["--draw", "depth"], "one channel"),
        ((1, 3, 20, 9), [], "CLINFER_MAX_PICTURE_PIXELS"),
    ],
)
def test_what_cannot_be_drawn_leaves_the_earlier_picture(shape, options, words, monkeypatch):
    monkeypatch.setenv("CLINFER_MAX_PICTURE_PIXELS", "100")
    np.save("x.npy", RNG.random(shape, np.float32))
    Path("out.png").write_bytes(b"earlier")
    assert_refused(clinfer("run", identity(shape), "x.npy", "-o", "out.png", *options), words)
    assert Path("out.png").read_bytes() == b"earlier"


def test_a_job_draws_and_resumes():
    Path("in").mkdir()
    for index in range(3):
        Image.fromarray(PIXELS[..., :3] + index).save(f"in/{index}.png")
    job = "run", identity(["n", 3, "h", "w"]), "in", "-o", "out", "--draw", "auto"
    assert succeed(*job).err.count("drawn as a picture") == 1
    Path("out/1.png.png").write_bytes(Path("out/1.png.png").read_bytes()[:-20])
    assert "1 done, 2 up to date" in succeed(*job).err
    for index in range(3):
        np.testing.assert_array_equal(pixels_of(f"out/{index}.png.png"), PIXELS[..., :3] + index)
    assert_refused(clinfer("run", "m.onnx", "in/0.png", "-o", "in/0.png"), "would overwrite")


def test_softmax():
    np.save("x.npy", logits := 1000 + RNG.standard_normal((2, 7), np.float32))
    assert "not probabilities" in succeed("run", identity([2, 7]), "x.npy", "--top", 1).err
    report = json.loads(
        succeed("run", "m.onnx", "x.npy", "--softmax", "--top", 1, "-o", "y.npy", "--json").out
    )
    chances = np.exp(logits - 1000) / np.exp(logits - 1000).sum(1, keepdims=True)
    assert_near(np.load("y.npy"), chances)
    assert report["outputs"][0]["top"][1][0]["score"] == pytest.approx(chances[1].max(), 1e-4)
    twice = succeed("run", DIGITS, DIGIT, "--softmax")
    assert twice.out == succeed("run", DIGITS, DIGIT).out and "already" in twice.err
    np.save("x.npy", [1, 2])
    assert_refused(clinfer("run", identity([2], "i8"), "x.npy", "--softmax"), "output of floats")


def test_several_files_are_a_job():
    expected = digit_folder(Path("in"), 4)
    del expected["3.npy"]
    succeed("run", DIGITS, *(f"in/{name}" for name in expected), "in/0.npy", "-o", "out")
    assert_digit_results(Path("out"), expected)
    succeed("run", DIGITS, "in/0.npy", "-o", "one/")
    assert_digit_results(Path("one"), {"0.npy": expected["0.npy"]})
    lines = succeed("run", DIGITS, "in/1.npy", "in/2.npy", "--top", 1).out.splitlines()
    assert sorted(lines)[0].startswith(f"1.npy: class {expected['1.npy'].argmax()}")


def test_files_of_one_name_in_two_folders_keep_apart():
    first = digit_folder(Path("a"), 2)
    Path("b").mkdir()
    Path("b/0.npy").write_bytes(Path("a/1.npy").read_bytes())
    assert_refused(clinfer("run", DIGITS, "a/0.npy", "b/../b/0.npy", "a/gone.npy", "-o", "out/"), "2 done")
    for folder, name in ("a", "0.npy"), ("b", "1.npy"):
        assert_near(np.load(f"out/{folder}/0.npy.npz")["probabilities"], first[name])


def test_a_table_has_no_formula_and_needs_no_results():
    expected = digit_folder(Path("in"), 3)
    names = ["+1,é.npy", "=SUM(1).npy", "plain.npy"]
    for old, new in zip(expected, names):
        Path("in", old).rename(Path("in", new))
    labels = [f'{start}cmd|"{index}";' for index, start in enumerate("=+-@=+-@=+")]
    Path("labels.csv").write_text("\n".join(labels))
    job = "run", DIGITS, "in", "--labels", "labels.csv", "--top", 2, "--table"
    succeed(*job, "top.csv")
    rows = list(csv.DictReader(Path("top.csv").read_text("utf-8").splitlines()))
    assert [row["file"] for row in rows] == [f"'{names[0]}", f"'{names[1]}", names[2]]
    for row, (scores,) in zip(rows, expected.values()):
        assert [int(row[f"class_{rank}"]) for rank in (1, 2)] == np.argsort(-scores)[:2].tolist()
        assert row["label_1"] == f"'{labels[scores.argmax()]}"
        assert float(row["score_1"]) == pytest.approx(scores.max(), 1e-4)
    assert sorted(path.name for path in Path().iterdir()) == ["in", "labels.csv", "top.csv"]
    assert_refused(clinfer(*job, "labels.csv"), "would overwrite")
    assert_refused(clinfer(*job, "absent/top.csv"), "folder that exists")
    earlier = Path("top.csv").read_bytes()
    for name, length in zip(names, (0, 40, -9)):
        Path("in", name).write_bytes(DIGIT.read_bytes()[:length])
    assert_refused(clinfer(*job, "top.csv"), "3 failed")
    assert Path("top.csv").read_bytes() == earlier


@pytest.mark.parametrize("classes", [{"strings": ["cat", "=dog", "émeu"]}, {"int64s": [7, 3, 5]}])
def test_a_job_names_the_classes_of_a_zip_map(classes):
    ((kind, names),) = classes.items()
    node = helper.make_node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", **{f"classlabels_{kind}": names})
    x, y = helper.make_tensor_value_info("x", 1, ["n", 3]), helper.make_empty_tensor_value_info("y")
    Path("m.onnx").write_bytes(
        helper.make_model(helper.make_graph([node], "g", [x], [y])).SerializeToString()
    )
    Path("in").mkdir()
    np.save("in/a.npy", np.float32([[0.2, 0.1, 0.7]]))
    assert "1 done" in succeed("run", "m.onnx", "in", "-o", "out", "--table", "top.csv").err
    (row,) = csv.DictReader(Path("top.csv").read_text("utf-8").splitlines())
    assert [row[f"label_{rank}"].lstrip("'") for rank in (1, 2, 3)] == [str(names[at]) for at in (2, 0, 1)]
    resumed = succeed("run", "m.onnx", "in", "-o", "out", "--top", 1)
    assert "1 up to date" in resumed.err and f"class 2 ({names[2]})" in resumed.out
