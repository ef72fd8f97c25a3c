"""Arrays as people save them give the clean file's result; bad ones get a message, within caps."""

import io
import os
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from PIL import Image

from clinfer.errors import ClinferError, InputError
from clinfer.files import load_arrays, load_feeds
from clinfer.files.adapt import adapt
from clinfer.files.saving import save_outputs
from clinfer.ir.graph import Port
from tests.support.commands import (
    DIGITS,
    assert_near,
    assert_refused,
    capped,
    digit_pictures,
    digit_scores,
    succeed,
)

CLEAN = digit_pictures(1)


def port(dtype, *shape):
    return Port("x", np.dtype(dtype), shape)


def npy(array, **options):
    np.lib.format.write_array(file := io.BytesIO(), np.asanyarray(array), **options)
    return file.getvalue()


def npz(*arrays, save=np.savez, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def pb(array, name=""):
    return numpy_helper.from_array(array, name).SerializeToString()


def picture(kind, size=(8, 8), mode="L"):
    noise = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    Image.fromarray(noise).convert(mode).save(file := io.BytesIO(), kind)
    return file.getvalue()


def header(shape):
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), fields)
    return file.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


VARIANTS = {
    "float64.npy": (npy(CLEAN.astype(np.float64)), "converted float64 to float32"),
    "big-endian.npy": (npy(CLEAN.astype(">f4")), "byte order"),
    "fortran.npy": (npy(np.asfortranarray(CLEAN)), "Fortran order"),
    "unbatched.npy": (npy(CLEAN[0]), "added a batch axis"),
    "plane.npy": (npy(CLEAN[0, 0]), "added batch and channel axes"),
    "last.npy": (npy(CLEAN.transpose(0, 2, 3, 1)), "moved the channels first"),
    "all.npy": (npy(np.asfortranarray(CLEAN[0].transpose(1, 2, 0), ">f8")), "batch axis, moved the channels"),
    "version2.npy": (npy(CLEAN, version=(2, 0)), ""),
    "version3.npy": (npy(CLEAN, version=(3, 0)), ""),
    "named.npz": (npz(image=CLEAN), ""),
    "nameless.npz": (npz(CLEAN, save=np.savez_compressed), ""),
    "named.pb": (pb(CLEAN, "image"), ""),
    "UPPER.PB": (pb(CLEAN), ""),
    "größe 画像.NPY": (npy(CLEAN), ""),
    "no extension": (npy(CLEAN), ""),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_result(name, tmp_path):
    content, note = VARIANTS[name]
    (tmp_path / name).write_bytes(content)
    result = succeed("run", DIGITS, tmp_path / name, "-o", tmp_path / "out.npy")
    assert_near(np.load(tmp_path / "out.npy"), digit_scores(CLEAN))
    assert note in result.err and bool(note) == bool(result.err)


def test_a_test_data_set_is_read_in_numeric_order(tmp_path):
    for number in range(12):
        (tmp_path / f"input_{number}.pb").write_bytes(pb(np.int64([number])))
    (tmp_path / "output_0.pb").write_bytes(pb(np.int64([7]), "y"))
    feeds, _ = load_feeds([Port(f"x{n}", np.dtype(np.int64), (1,)) for n in range(12)], [tmp_path])
    assert [array.item() for array in feeds.values()] == list(range(12))
    assert load_arrays(tmp_path) == {"y": 7}
    (tmp_path / "input_3.pb").unlink()
    with pytest.raises(InputError, match=r"input_3\.pb is missing"):
        load_arrays(tmp_path, "input")


def test_a_test_data_set_is_one_input_and_no_job(tmp_path):
    (tmp_path / "test_data_set_0").mkdir()
    (tmp_path / "test_data_set_0" / "input_0.pb").write_bytes(pb(CLEAN))
    succeed("run", DIGITS, tmp_path / "test_data_set_0", "-o", tmp_path / "out.npy")
    assert_near(np.load(tmp_path / "out.npy"), digit_scores(CLEAN))


@pytest.mark.posix
def test_an_array_may_come_from_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, npy(CLEAN))
    os.close(writer)
    feeds, _ = load_feeds([port("f4", 1, 1, 8, 8)], [f"/dev/fd/{reader}"])
    os.close(reader)
    np.testing.assert_array_equal(feeds["x"], CLEAN)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4])
def test_a_type_that_numpy_cannot_name_survives_saving(dtype, tmp_path):
    save_outputs(tmp_path / "y.npy", {"y": np.array([1, -2, 3], dtype)})
    feeds, _ = load_feeds([port(dtype, 3)], [tmp_path / "y.npy"])
    assert feeds["x"].dtype == dtype and feeds["x"].astype(float).tolist() == [1, -2, 3]


INTEGERS = [np.bool_, np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64]


@pytest.mark.parametrize("wanted", INTEGERS)
def test_integers_are_converted_exactly_when_they_fit(wanted):
    def bounds(dtype):
        return (0, 1) if dtype is np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)

    for stored in INTEGERS:
        for value in (*bounds(stored), 1):
            if bounds(wanted)[0] <= value <= bounds(wanted)[1]:
                array, _ = adapt(port(wanted, 1), np.array([value], stored))
                assert (array.dtype, array.tolist()) == (wanted, [value])
            else:
                with pytest.raises(InputError, match=f"cannot hold the value {value}"):
                    adapt(port(wanted, 1), np.array([value], stored))


def test_channels_move_to_where_the_model_has_them():
    first = np.random.default_rng(0).random((2, 3, 5, 7), np.float32)
    last = first.transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(adapt(port("f4", "n", 3, "h", "w"), last)[0], first)
    np.testing.assert_array_equal(adapt(port("f4", 1, 3, 5, 7), last[1])[0], first[1:])
    np.testing.assert_array_equal(adapt(port("f4", "n", 5, 7, 3), first)[0], last)


@pytest.mark.parametrize(
    ("wanted", "array", "words"),
    [
        (port("f4", "n", 3, "h", "w"), np.ones((3, 5, 3), "f4"), "ambiguous"),
        (port("f4", "n", 3, 8, 8), np.ones((1, 8, 3, 8), "f4"), r"shape \[1, 8, 3, 8\]"),
        (port("f4", "n", 4, 6), np.ones((1, 6, 4), "f4"), r"takes \[n, 4, 6\]"),
        (port("f4", 2, 3), np.ones(3, "f4"), r"takes \[2, 3\]"),
        (port("f4", 1), np.array([1e300]), r"cannot hold the value 1e\+300"),
        (port("f2", 1), np.float32([70000]), "cannot hold the value 70000"),
        (port("f4", 1), np.uint8([200]), "scaling"),
        (port("i8", 1), np.array([1.5]), "type float64, and the model takes int64"),
        (port("f4", 1), np.array([1j]), "complex128"),
        (port("f4", 1), np.array(["1"]), "takes float32"),
    ],
)
def test_what_is_ambiguous_or_lossy_is_refused(wanted, array, words):
    with pytest.raises(InputError, match=words):
        adapt(wanted, array)


class Trap:
    """Unpickling it makes a folder."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


BAD_FILES = {
    "absent.npy": (None, "No such file"),
    "empty.npy": (b"", "is empty"),
    "cut.npy": (npy(CLEAN)[:-9], "truncated"),
    "cut-header.npy": (npy(CLEAN)[:40], "truncated"),
    "cut.npz": (npz(image=CLEAN)[:-30], "truncated"),
    "cut.pb": (pb(CLEAN)[:-9], "truncated"),
    "cut.png": (picture("PNG", (64, 64))[:2000], "truncated"),
    "cut.jpg": (picture("JPEG", (64, 64))[:1500], "truncated"),
    "appended.npy": (npy(CLEAN) * 2, "one array in each"),
    "pointer.npy": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
    "text.npy": (b"1,2,3\n", "no .npy file"),
    "text.jpg": (b"<html>Not found</html>", "no picture"),
    "objects.npy": (npy(np.array([Trap()])), "pickled"),
    "objects.npz": (npz(image=np.array([Trap()])), "pickled"),
    "pickle.npy": (pickle.dumps(Trap()), "pickle"),
    "tensor.pt": (zipped("tensor/data.pkl", pickle.dumps(Trap())), "PyTorch"),
    "wrong-key.npz": (npz(pixels=CLEAN), "no input 'pixels'"),
    "claims-4GB.npy": (header((2**30,)), "truncated"),
    "claims-4TB.npy": (header((2**40,)), "CLINFER_MAX_TENSOR_BYTES"),
    "claims-4GB.npz": (zipped("image.npy", header((2**30,))), "truncated"),
    "claims-4TB.pb": (TensorProto(dims=[2**40], data_type=1).SerializeToString(), "CLINFER_MAX_TENSOR_BYTES"),
    "external.pb": (TensorProto(dims=[1], data_type=1, data_location=1).SerializeToString(), "another file"),
    "claims-40Gpx.pgm": (b"P5 200000 200000 255\n\0", "CLINFER_MAX_PICTURE_PIXELS"),
    "floats.tif": (picture("TIFF", mode="F"), "range is unknown"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_one_line_and_harms_nothing(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content, words = BAD_FILES[name]
    if content is not None:
        (tmp_path / name).write_bytes(content)
    (tmp_path / "out.npz").write_bytes(b"earlier")
    result = capped("run", DIGITS, name, "-o", "out.npz")
    assert_refused(result, name, words)
    assert result.err.count("\n") == 1 and not result.out
    assert set(os.listdir()) <= {name, "out.npz"} and (tmp_path / "out.npz").read_bytes() == b"earlier"


def test_the_limits_can_be_changed(tmp_path, monkeypatch):
    (tmp_path / "x.npz").write_bytes(npz(np.zeros((1, 1, 8, 8)), save=np.savez_compressed))
    (tmp_path / "x.png").write_bytes(picture("PNG"))
    for name, variable in (("x.npz", "CLINFER_MAX_TENSOR_BYTES"), ("x.png", "CLINFER_MAX_PICTURE_PIXELS")):
        assert load_feeds([port("f4", 1, 1, 8, 8)], [tmp_path / name])[0]["x"].shape == (1, 1, 8, 8)
        monkeypatch.setenv(variable, "63")
        with pytest.raises(InputError, match=variable):
            load_feeds([port("f4", 1, 1, 8, 8)], [tmp_path / name])


SEEDS = {
    "x.npy": npy(CLEAN),
    "x.npz": npz(x=CLEAN, save=np.savez_compressed),
    "x.pb": pb(CLEAN),
    **{f"x.{kind}": picture(kind) for kind in ("png", "jpeg", "gif", "bmp", "tiff", "webp")},
}


@pytest.mark.filterwarnings("ignore")  # Pillow remarks on damaged metadata
@pytest.mark.parametrize("name", SEEDS)
def test_a_mutated_file_gives_an_array_or_a_clinfer_error(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CLINFER_MAX_PICTURE_PIXELS", "1000000")
    rng, refused, tries = np.random.default_rng(7), 0, 300
    for _ in range(tries):
        data = bytearray(SEEDS[name])
        for _ in range(rng.integers(1, 4)):
            at, lost, added = rng.integers(len(data)), *[(1, 1), (1, 1), (0, 2), (3, 0)][rng.integers(4)]
            data[at : at + lost] = rng.bytes(added)
        (tmp_path / name).write_bytes(data)
        try:
            feeds, _ = load_feeds([port("f4", 1, 1, 8, 8)], [tmp_path / name])
        except ClinferError:
            refused += 1
        else:
            assert (feeds["x"].shape, feeds["x"].dtype) == ((1, 1, 8, 8), np.float32)
    assert 0 < refused < tries
