"""Weights that pass through files on their way to the device. The thresholds are lowered."""

import mmap
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import clinfer
from clinfer import paging, spool
from clinfer.errors import ModelError
from clinfer.loader import load_graph
from clinfer.loader.file import read_model_apart
from tests.support.graphs import Const, Net, assert_matches
from tests.support.kernels import normal


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    monkeypatch.setattr(paging, "LARGE", 4 * mmap.ALLOCATIONGRANULARITY)
    for module in ("engine.device", "runtime"):
        monkeypatch.setattr(f"clinfer.{module}.weights.LEAST_PAGED", 1 << 16)


def mapping_of(array):
    while array is not None and not isinstance(array, mmap.mmap):
        array = array.obj if isinstance(array, memoryview) else array.base
    return array


def two_products():
    net, rng = Net(), np.random.default_rng(0)
    y = net.op("MatMul", normal(rng, 3, 300), Const(normal(rng, 300, 310) / 16))
    net.op("MatMul", y, net.op("Constant", value=normal(rng, 310, 320) / 16))
    return net


def test_large_tensors_are_found_wherever_they_lie():
    net, branch = two_products(), np.arange(70_000, dtype=np.float32)
    body = helper.make_graph(
        [], "branch", [], [helper.make_empty_tensor_value_info("b")], [numpy_helper.from_array(branch, "b")]
    )
    net.op("If", np.array(True), then_branch=body, else_branch=body)
    model, taken = read_model_apart(content := net.model())
    assert len(taken) == 4 and model.ByteSize() < 1000
    graph = load_graph(content)
    np.testing.assert_array_equal(graph.initializers["c0"], numpy_helper.to_array(net.initializers[0]))
    np.testing.assert_array_equal(graph.initializers["b"], branch)
    assert all(array.flags.aligned for array in graph.initializers.values())


def test_a_truncated_model_with_large_tensors_is_refused():
    content = two_products().model()
    for end in np.random.default_rng(0).integers(1, len(content), 40):
        with pytest.raises(ModelError, match="truncated"):
            load_graph(content[:end])


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"disable": ["zero-copy"]}], ids=str)
def test_a_session_outlives_its_files(tmp_path, is_external, options):
    net, path = two_products(), tmp_path / "m.onnx"
    onnx.save(onnx.load_from_string(net.model()), path, save_as_external_data=is_external, location="data")
    sessions = [clinfer.InferenceSession(path, **options) for _ in ("cold", "warm")]
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    for session in sessions:
        assert_matches(session.run(None, net.feeds), net.run_onnxruntime())


def test_with_no_room_on_the_disk_weights_stay_in_memory(monkeypatch):
    net = two_products()
    assert mapping_of(load_graph(net.model()).initializers["c0"]) is not None
    monkeypatch.setattr(spool, "_has_room", lambda *_: False)
    monkeypatch.setattr(spool, "_spool", spool._Spool())
    assert mapping_of(load_graph(net.model()).initializers["c0"]) is None
    assert_matches(net.run_device(use_cache=False), net.run_onnxruntime())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_spooled_arrays_share_few_files_and_leave_memory():
    def resident_pages(array):
        with Path("/proc/self/pagemap").open("rb", buffering=0) as pages:
            pages.seek(array.ctypes.data // mmap.PAGESIZE * 8)
            return sum(np.frombuffer(pages.read(array.nbytes // mmap.PAGESIZE * 8), np.int64) < 0)

    files = len(os.listdir("/proc/self/fd"))
    arrays = [spool.spooled(np.full(1 << 17, number, np.int32)) for number in range(60)]
    assert len(os.listdir("/proc/self/fd")) - files <= 14
    assert all((array == number).all() for number, array in enumerate(arrays))
    assert resident_pages(arrays[0]) > 0
    paging.before_reading(paging.LARGE + 1)
    assert sum(map(resident_pages, arrays)) == 0
    del arrays
    assert len(os.listdir("/proc/self/fd")) <= files
