"""The file formats, the size limit and archives. None of it needs a device."""

import json
import os
import zipfile

import ml_dtypes
import numpy as np
import pytest

import clinfer.ir.graph
from clinfer.cache import digests
from clinfer.cache.archive import export_cache, import_cache
from clinfer.cache.digests import key_of
from clinfer.cache.settings import size_limit
from clinfer.cache.store import Store
from clinfer.engine import serial
from clinfer.errors import ClinferError, InputError
from clinfer.ir.graph import Graph, Node, Port
from clinfer.runtime.programs import split_programs

TUNINGS = "some-gpu-0123456789ab.json"
KEY = key_of("an entry")


def payload(seed, size=10_000):
    return np.random.default_rng(seed).bytes(size)


def write_tunings(store, **records):
    store.tunings.mkdir(parents=True, exist_ok=True)
    (store.tunings / TUNINGS).write_text(json.dumps({"version": 1, "records": records}))


def tree(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_graph_survives_the_file_format(tmp_path):
    rng = np.random.default_rng(0)
    types = [
        "f2",
        "f4",
        "f8",
        "i1",
        "u8",
        "?",
        "c8",
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e5m2,
        ml_dtypes.int4,
    ]
    arrays = {str(np.dtype(dtype)): (4 * rng.random((3, 5))).astype(dtype) for dtype in types}
    arrays |= {
        "strided": rng.random((4, 6)).T[::2],
        "scalar": np.array(3, np.int64),
        "empty": np.zeros((2, 0), np.float32),
        "text": np.array([["é", ""], ["\0", "\udc80"]], object),
    }
    port = Port("x", np.dtype(ml_dtypes.bfloat16), (1, "n", None))
    attributes = {
        "body": Graph((Node("Neg", "inner", ("x",), ("y",), 13),), (), (Port("y", None, None),), {}, 13),
        "value": arrays["float32"],
        "mixed": (1, 1.0, True, float("-inf"), float("nan"), -0.0, b"\xff", [()], {1: None}, np.float32(0.1)),
    }
    graph = Graph((Node("If", "outer", ("x", ""), ("z",), 21, attributes),), (port,), (), arrays, 21)
    Store(tmp_path).write("graphs", KEY, *serial.encode(graph))
    found = Store(tmp_path).read("graphs", KEY)
    decoded = serial.decode(found.header, found.payload, clinfer.ir.graph)
    assert repr(decoded) == repr(graph)
    for name, array in arrays.items():
        assert decoded.initializers[name].tolist() == array.tolist()
        assert decoded.initializers[name].flags.aligned


def test_any_flipped_byte_or_other_length_is_a_miss(tmp_path):
    store = Store(tmp_path)
    store.write("weights", KEY, {"a": 1}, [payload(0, 100), payload(1, 50)])
    found, path = store.read("weights", KEY), store.path("weights", KEY)
    assert bytes(found.payload) == payload(0, 100) + payload(1, 50)
    assert np.frombuffer(found.payload, np.uint8).ctypes.data % 4096 == 0
    del found  # Windows cannot shorten a file that is mapped
    whole = path.read_bytes()
    places = [*range(200), *range(200, 4096, 97), *range(4096, len(whole))]
    variants = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in places]
    for content in [*variants, *(whole[:at] for at in places), whole + b"\0"]:
        path.write_bytes(content)
        assert store.read("weights", KEY) is None


def test_an_entry_under_another_name_is_a_miss(tmp_path):
    store = Store(tmp_path)
    store.write("notes", KEY, "mine")
    store.path("notes", KEY).rename(store.path("notes", key_of("another")))
    assert store.read("notes", key_of("another")) is None


def test_digests_cover_every_part_of_large_data(monkeypatch):
    monkeypatch.setattr(digests, "_PART", 16)
    data = payload(0, 100)
    variants = [data, *(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(100))]
    assert len({digests.content_key(variant) for variant in variants}) == 101
    assert len({tuple(digests.checksums(memoryview(variant))) for variant in variants}) == 101


def test_the_least_recently_used_go_first_and_tunings_never(tmp_path, monkeypatch):
    monkeypatch.setenv("CLINFER_CACHE_LIMIT", "44K")
    store = Store(tmp_path)
    write_tunings(store, problem={"tile": 1})
    os.utime(store.tunings / TUNINGS, (0, 0))
    for age in range(3):
        store.write("weights", key_of(age), None, [payload(age)])
        os.utime(store.path("weights", key_of(age)), (age + 1, age + 1))
    assert store.read("weights", key_of(0))
    store.write("weights", key_of(3), None, [payload(3)])
    assert [age for age in range(4) if store.peek("weights", key_of(age))] == [0, 2, 3]
    for more in range(4, 40):
        store.write("weights", key_of(more), None, [payload(more, 100 * more)])
        assert sum(file.size for file in store.files()) <= 44 << 10
    assert (store.tunings / TUNINGS).exists()


@pytest.mark.parametrize(
    ("text", "size"), [("", 10 << 30), ("123", 123), ("1.5g", 3 << 29), ("20 MiB", 20 << 20)]
)
def test_size_limits(monkeypatch, text, size):
    monkeypatch.setenv("CLINFER_CACHE_LIMIT", text)
    assert size_limit() == size


@pytest.mark.parametrize("text", ["-1", "much", "5X"])
def test_a_bad_size_limit_is_named(monkeypatch, text):
    monkeypatch.setenv("CLINFER_CACHE_LIMIT", text)
    with pytest.raises(ClinferError, match="CLINFER_CACHE_LIMIT"):
        size_limit()


def test_clear_removes_only_what_clinfer_wrote(tmp_path):
    store = Store(tmp_path)
    store.write("plans", KEY, None)
    store.make_folder(store.drivers / "nvidia")
    (store.drivers / "nvidia" / "index").write_text("the driver's")
    write_tunings(store)
    theirs = {tmp_path / KEY, store.folder / "plans" / "thesis.txt", store.tunings / "piano.json"}
    for path in theirs:
        path.write_text("the user's")
    assert store.clear() > 0
    assert set(tree(tmp_path)) == theirs | {store.tunings / TUNINGS}
    store.clear(tunings=True)
    assert set(tree(tmp_path)) == theirs


def test_an_archive_carries_whole_entries_drivers_and_tunings(tmp_path):
    here, there = Store(tmp_path / "here"), Store(tmp_path / "there")
    here.write("weights", KEY, "header", [payload(0)])
    here.write("weights", key_of("damaged"), None, [payload(1)])
    os.truncate(here.path("weights", key_of("damaged")), 5000)
    here.make_folder(here.drivers / "nvidia" / "a")
    (here.drivers / "nvidia" / "a" / "0f").write_bytes(payload(2))
    write_tunings(here, both={"tile": 1}, theirs={"tile": 2})
    write_tunings(there, both={"tile": 3})
    assert export_cache(here, tmp_path / "cache.zip") == import_cache(there, tmp_path / "cache.zip") == 3
    assert bytes(there.read("weights", KEY).payload) == payload(0)
    assert (there.drivers / "nvidia" / "a" / "0f").read_bytes() == payload(2)
    assert json.loads((there.tunings / TUNINGS).read_text())["records"] == {
        "both": {"tile": 3},
        "theirs": {"tile": 2},
    }


@pytest.fixture
def archive(tmp_path):
    store = Store(tmp_path / "here")
    store.write("weights", KEY, None, [payload(0)])
    export_cache(store, tmp_path / "cache.zip")
    return tmp_path / "cache.zip"


def assert_refused(archive, message):
    before = tree(archive.parent)
    with pytest.raises(InputError, match=message):
        import_cache(Store(archive.parent / "deep" / "there"), archive)
    assert tree(archive.parent) == before


@pytest.mark.parametrize(
    "name",
    [
        "../outside",
        "{folder}/outside",
        "weights/../../../outside",
        "drivers/nvidia/../../../../outside",
        "tunings/../../outside-0123456789ab.json",
        "drivers\\nvidia\\..\\outside",
        f"weights/{KEY}\n",
        "weights/",
    ],
)
def test_import_refuses_a_foreign_name(archive, name):
    with zipfile.ZipFile(archive, "a") as packed:
        packed.writestr(name.format(folder=archive.parent), b"x")
    assert_refused(archive, "no part of a cache")


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        (f"plans/{KEY}", zipfile.ZIP_DEFLATED, "compressed"),
        (f"plans/{KEY}", zipfile.ZIP_STORED, "damaged"),
        (f"tunings/{TUNINGS}", zipfile.ZIP_STORED, "damaged"),
    ],
)
def test_import_refuses_bad_content(archive, name, method, message):
    with zipfile.ZipFile(archive, "a") as packed:
        packed.writestr(name, bytes(5000), method)
    assert_refused(archive, message)


def test_import_refuses_more_than_the_limit(archive, monkeypatch):
    monkeypatch.setenv("CLINFER_CACHE_LIMIT", "1K")
    assert_refused(archive, "over CLINFER_CACHE_LIMIT")


def test_import_refuses_what_is_no_archive(archive):
    whole = archive.read_bytes()
    for content in (b"", whole[: len(whole) // 2], whole[:9000] + bytes(100) + whole[9100:]):
        archive.write_bytes(content)
        assert_refused(archive, "cannot import")
    zipfile.ZipFile(archive, "w").close()
    assert_refused(archive, "not made by")
    archive.unlink()
    assert_refused(archive, "no such")


@pytest.mark.parametrize(("kernels", "most", "programs"), [(1, 2, 1), (5, 2, 3), (16, 16, 1), (40, 16, 3)])
def test_only_large_builds_are_split(kernels, most, programs):
    sources = {f"k{index}": "x" * index for index in range(kernels)}
    groups = split_programs(sources, most)
    assert len(groups) == programs and sorted(name for group in groups for name in group) == sorted(sources)
