"""Inputs and outputs through pinned memory, as on a discrete GPU."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import numpy as np
import pyopencl as cl
import pytest

from clinfer.runtime import copiers, pinned, transfer
from clinfer.runtime.devices import choose_device
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.process import spares_cores, usable_cores
from clinfer.runtime.stream import Stream


def staging_stream(lends=False):
    device = choose_device()
    stream = Stream(device, cl.CommandQueue(device.context))
    stream.transfers = transfer.Transfers(stream.queue, pinned=True, lends=lends)
    return stream


@pytest.mark.parametrize("count", [1, 250, 251, 750, 751, 2309])
def test_bytes_survive_chunks_and_a_staging_area_smaller_than_the_tensor(count, monkeypatch):
    monkeypatch.setattr(transfer, "_TINY", 100)
    monkeypatch.setattr(transfer, "_SHORT", 1000)
    monkeypatch.setattr(transfer, "_MIDDLING", 1500)
    monkeypatch.setattr(copiers, "_PAGE", 64)
    monkeypatch.setattr(copiers, "_COPIED_IN_A_WAKE", 100)
    monkeypatch.setattr(copiers, "_LARGEST_PART", 300)
    monkeypatch.setattr(transfer, "_MOST_STAGING", 3000)
    stream = staging_stream()
    arrays = [np.random.default_rng(seed).standard_normal(count, np.float32) for seed in range(5)]
    leases = [stream.on_device(RunTensor(x.shape, x.dtype, x)) for x in arrays]
    seen = np.empty(count, np.float32)
    cl.enqueue_copy(stream.queue, seen, leases[0].memory.handle)
    np.testing.assert_array_equal(seen, arrays[0])
    stream.fetch(back := [RunTensor(seen.shape, seen.dtype, None, lease) for lease in leases])
    np.testing.assert_array_equal([tensor.host for tensor in back], arrays)


two_cores = pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")


@two_cores
def test_a_failure_in_a_copying_thread_reaches_the_caller():
    def fail(_):
        if threading.current_thread() is not threading.main_thread():
            raise OSError("no room")

    with pytest.raises(OSError, match="no room"):
        copiers.copy_shared("upload", 1 << 24, range(9), fail)
    copiers.copy_shared("upload", 1 << 24, range(9), (copied := []).extend)
    assert sorted(copied) == list(range(9))


@two_cores
def test_a_thread_that_spares_cores_copies_alone():
    def copying_threads(spares):
        spares_cores.set(spares)
        threads = set()
        copiers.copy_shared("upload", 1 << 24, range(9), lambda _: threads.add(threading.get_ident()))
        return len(threads)

    assert copy_context().run(copying_threads, True) == 1 < copy_context().run(copying_threads, False)


@two_cores
def test_no_thread_writes_to_a_new_buffer_during_its_first_write(monkeypatch):
    stream, write, order = staging_stream(), transfer.write_buffer, []

    def slow_write(*arguments):
        order.append("begins")
        time.sleep(0.05)
        order.append("ends")
        return write(*arguments)

    monkeypatch.setattr(transfer, "write_buffer", slow_write)
    x = np.random.default_rng(0).standard_normal(900_001, np.float32)
    stream.fetch(
        [back := RunTensor(x.shape, x.dtype, None, stream.on_device(RunTensor(x.shape, x.dtype, x)))]
    )
    assert order[:3] == ["begins", "ends", "begins"]
    np.testing.assert_array_equal(back.host, x)


@two_cores
def test_threads_that_await_a_download_copy_what_lands_and_hold_up_no_upload(monkeypatch):
    late, other, receive, waiting = (
        staging_stream(),
        staging_stream(),
        transfer._receive,
        threading.Semaphore(0),
    )
    x, y = np.random.default_rng(0).standard_normal((2, 900_001), np.float32)
    on_device = late.on_device(RunTensor(x.shape, x.dtype, x))
    late.fetch([RunTensor(x.shape, x.dtype, None, on_device)])  # which makes the staging area
    source = late.on_device(RunTensor(y.shape, y.dtype, y))
    cl.enqueue_barrier(late.queue, [gate := cl.UserEvent(late.queue.context)])
    late.copy(RunTensor(y.shape, y.dtype, None, source), on_device.memory)
    back = late.download(on_device.memory, y.shape, y.dtype)
    monkeypatch.setattr(transfer, "_receive", lambda *given: waiting.release() or receive(*given))
    with ThreadPoolExecutor(2) as pool:
        received = pool.submit(late.transfers.receive_early)
        try:
            assert waiting.acquire(timeout=60) and waiting.acquire(timeout=60)
            pool.submit(other.on_device, RunTensor(x.shape, x.dtype, x)).result(60)
            assert not received.done()
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
        received.result()
    np.testing.assert_array_equal(back, y)
    late.finish()
    other.finish()


@pytest.fixture
def round_trip(monkeypatch):
    monkeypatch.setattr(transfer, "_LEAST_LENT", 1)
    stream = staging_stream(lends=True)

    def there_and_back(x):
        back = RunTensor(x.shape, x.dtype, None, stream.on_device(RunTensor(x.shape, x.dtype, x)))
        stream.fetch([back])
        return back.host

    there_and_back.stream = stream
    return there_and_back


def test_a_lent_output_is_reused_only_when_its_last_view_is_gone(round_trip):
    first, second, third = np.random.default_rng(0).standard_normal((3, 20, 50), np.float32)
    view = round_trip(first)[3:].T
    address = view.ctypes.data - first[:3].nbytes
    other = round_trip(second)
    np.testing.assert_array_equal(view, first[3:].T)
    del view
    again = round_trip(third)
    assert again.ctypes.data == address and again.flags.writeable
    np.testing.assert_array_equal([other, again], [second, third])


def test_kept_outputs_pin_only_so_much_and_outlive_their_stream(round_trip, monkeypatch):
    monkeypatch.setattr(pinned, "_MOST_BYTES", 1 << 16)
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(count, np.float32) for count in rng.integers(1, 5000, 200)]
    kept = {}
    for index, array in enumerate(arrays):
        kept[index] = round_trip(array)
        kept.pop(index - rng.integers(1, 4), None)
    lent = [array.nbytes for array in kept.values() if not array.flags.owndata]
    assert 0 < sum(lent) <= 1 << 16 and len(lent) < len(kept)
    round_trip.stream.release()
    gc.collect()
    round_trip.stream.queue.finish()
    for index, array in kept.items():
        np.testing.assert_array_equal(array, arrays[index])
