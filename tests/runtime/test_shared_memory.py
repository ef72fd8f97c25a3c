"""Outputs that are lent in their buffers, and launches that are replayed from a command buffer."""

import gc
import os
from dataclasses import replace

import numpy as np
import onnx
import pyopencl as cl
import pytest

import clinfer
from clinfer.runtime import devices, memory, recording, replay, shared
from clinfer.runtime.devices import choose_device
from clinfer.runtime.drivers import command_buffers
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.stream import Stream
from tests.support.graphs import Const, Net, assert_matches
from tests.support.kernels import normal


@pytest.fixture(autouse=True)
def small_outputs_are_lent(monkeypatch):
    monkeypatch.setattr(memory, "LEAST_SHARED", 4096)
    monkeypatch.setattr(shared, "maps_in_place", lambda device: True)  # which is a matter of timing
    gc.collect()


def described(monkeypatch, **changes):
    real = devices.choose_device()
    other = replace(real, info=replace(real.info, **changes))
    vars(other)["context"] = real.context
    monkeypatch.setattr(devices, "choose_device", lambda wanted=None: other)


def negation(**options):
    """Its second output is a view of the first, and its third is its input."""
    net = Net()
    y = net.op("Neg", x := net.name(np.zeros(6000, np.float32)))
    outputs = y, net.op("Reshape", y, [2, 3000]), net.op("Identity", x)
    return clinfer.InferenceSession(net.model(*outputs), **options)


def is_lent(array):
    return array.ctypes.data in shared._on_loan


INTEGRATED = {"kind": "gpu", "vendor": "ARM", "name": "Mali", "unified_memory": True, "max_work_group": 256}


@pytest.mark.parametrize("changes", [{"unified_memory": True}, INTEGRATED], ids=["as it is", "integrated"])
def test_lent_outputs_are_the_callers_own(monkeypatch, changes):
    described(monkeypatch, **changes)
    feeds = normal(np.random.default_rng(0), 6, 6000)
    with negation() as session:
        kept = [session.run(None, {"x0": x}) for x in feeds]
        assert all([*map(is_lent, outputs)] == [True, False, False] for outputs in kept)
        kept[0][0][:] = 7
        del kept[3:]  # their buffers serve again
        np.testing.assert_array_equal(session.run(None, {"x0": feeds[5]})[0], -feeds[5])
        assert len(shared._on_loan) == 3
    gc.collect()
    assert (kept[0][0] == 7).all()
    np.testing.assert_array_equal([outputs[0] for outputs in kept[1:]], -feeds[1:3])
    np.testing.assert_array_equal([outputs[1].ravel() for outputs in kept], -feeds[:3])
    del kept
    assert not shared._on_loan


@pytest.mark.parametrize("reason", ["disabled", "discrete", "mapping copies"])
def test_outputs_are_copies_without_zero_copy(monkeypatch, reason):
    described(monkeypatch, **INTEGRATED | {"unified_memory": reason != "discrete"})
    monkeypatch.setattr(shared, "maps_in_place", lambda device: reason != "mapping copies")
    x = normal(np.random.default_rng(0), 6000)
    y, *_ = negation(disable=["zero-copy"] if reason == "disabled" else []).run(None, {"x0": x})
    assert not is_lent(y) and (y == -x).all()


def test_callers_cannot_hold_all_of_the_devices_memory(monkeypatch):
    described(monkeypatch, unified_memory=True, global_memory=4 * 50_000)
    session = negation()
    kept = [session.run(None, {"x0": np.full(6000, n, np.float32)})[0] for n in range(4)]
    assert [*map(is_lent, kept)] == [True, True, False, False] and [y[-1] for y in kept] == [0, -1, -2, -3]


def test_a_device_value_is_never_lent(monkeypatch):
    described(monkeypatch, unified_memory=True)
    session, x = negation(), normal(np.random.default_rng(0), 6000)
    binding = session.io_binding()
    binding.bind_cpu_input("x0", x)
    binding.bind_output(session.get_outputs()[0].name, "opencl")
    session.run_with_iobinding(binding)
    (value,) = binding.get_outputs()
    again, _, passed = session.run(None, {"x0": value})
    passed[:] = 0
    assert is_lent(again) and (again == x).all() and (value.numpy() == -x).all()


@pytest.mark.posix
def test_a_forked_child_has_its_own_copy(monkeypatch):
    described(monkeypatch, **INTEGRATED)
    y, *_ = negation().run(None, {"x0": np.ones(6000, np.float32)})
    if not (child := os.fork()):
        was_right, y[:] = (y == -1).all(), 5
        del y
        os._exit(int(not was_right))
    assert os.waitpid(child, 0)[1] == 0 and is_lent(y) and (y == -1).all()


def growing_caches():
    """Each of its four outputs is an input, doubled, with one more row."""
    net, row = Net(), Const(np.ones((1, 256), np.float32))
    pasts = [net.name(np.zeros((1, 256), np.float32)) for _ in range(4)]
    presents = [net.op("Concat", net.op("Add", x, x), row, axis=0) for x in pasts]
    model = onnx.load_from_string(net.model(*presents))
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.ClearField("shape")
    return clinfer.InferenceSession(model.SerializeToString()), pasts


def on_host_threads(monkeypatch):
    monkeypatch.setattr(memory, "LEAST_SHARED", 1 << 30)
    if not choose_device().info.quirks.runs_on_host_threads:
        pytest.skip("needs PoCL")


FED_BACK = {
    "as it is": (lambda x: x, True),
    "through another library": (lambda x: np.asarray(memoryview(x)), True),
    "overwritten": (lambda x: np.negative(x, out=x), True),
    "its first rows": (lambda x: x[:-2], True),
    "its last rows": (lambda x: x[1:], False),
    "transposed": (lambda x: x.reshape(256, -1).T, False),
    "a copy": (np.copy, False),
}


@pytest.mark.parametrize("form", FED_BACK)
def test_a_cache_that_is_fed_back_is_not_copied(monkeypatch, form):
    on_host_threads(monkeypatch)
    change, is_in_place = FED_BACK[form]
    found, holding = [], shared.holding
    monkeypatch.setattr(shared, "holding", lambda *given: found.append(holding(*given)) or found[-1])
    (first, names), (second, _) = growing_caches(), growing_caches()
    for rows, session in (20, first), (30, second):
        caches = first.run(None, dict(zip(names, normal(np.random.default_rng(0), 4, rows, 256))))
        assert all(map(is_lent, caches))
        fed = [*map(change, caches)]
        before = [*map(np.copy, fed)]
        caches = session.run(None, dict(zip(names, fed)))
        assert [x is not None for x in found[-4:]] == [is_in_place] * 4
        np.testing.assert_array_equal(fed, before)
        np.testing.assert_array_equal(caches, [np.vstack([2 * x, np.ones((1, 256))]) for x in before])


def test_small_outputs_are_copies_if_shapes_repeat_or_the_caller_keeps_them_all(monkeypatch):
    on_host_threads(monkeypatch)
    monkeypatch.setattr(shared, "_MOST_LOANS", 12)
    session, names = growing_caches()
    kept = [session.run(None, dict.fromkeys(names, np.full((n, 256), n, "f"))) for n in (19, 20, 20, 21, 22)]
    assert [is_lent(outputs[0]) for outputs in kept] == [True, True, False, True, False]
    session.close()
    assert [outputs[3][0, 0] for outputs in kept] == [38, 40, 40, 42, 44]


class FakeBuffer:
    """Stands in for the driver's, on any device."""

    is_whole, skipped, enqueued = True, 0, 0

    def __init__(self, queue, steps):
        self.queue, self.steps = queue, steps

    def enqueue(self):
        type(self).enqueued += 1
        steps = self.steps[: len(self.steps) - self.skipped]
        return [recording.cl.enqueue_nd_range_kernel(self.queue, *step) for step in steps][-1]


def repeat_a_model(runs):
    net, rng = Net(), np.random.default_rng(0)
    net.op("Softmax", net.op("MatMul", net.op("Softmax", normal(rng, 3, 20)), Const(normal(rng, 20, 20))))
    with clinfer.InferenceSession(net.model(), disable=["megakernel"]) as session:
        for turn in range(runs):
            net.feeds["x0"] = normal(rng, 3, 20) if turn % 2 else net.feeds["x0"]
            assert_matches(session.run(None, net.feeds), net.run_numpy())


@pytest.mark.parametrize(("gain", "skipped", "enqueued"), [(1e9, 0, 23), (0, 0, 3), (1e9, 1, 1)])
def test_a_command_buffer_is_kept_if_it_is_right_and_wins(monkeypatch, gain, skipped, enqueued):
    fake = type("Fake", (FakeBuffer,), {"skipped": skipped})
    monkeypatch.setattr(recording, "CommandBuffer", fake)
    monkeypatch.setattr(recording, "_LEAST_GAIN", gain)
    monkeypatch.setattr(recording, "_LONGEST", np.inf)
    monkeypatch.setattr(replay, "_COMMAND_BUFFERS", "")
    repeat_a_model(6 + 2 * recording.TURNS + 10)
    assert fake.enqueued == enqueued


def test_the_drivers_command_buffer_runs_a_plan(monkeypatch):
    if command_buffers.revision(devices.choose_device().handle) is None:
        pytest.skip("needs cl_khr_command_buffer, as `make test-pocl7` has")
    races, end = [], recording.Race._end
    monkeypatch.setattr(
        recording.Race, "_end", lambda race, has_won: [races.append(has_won), end(race, has_won)]
    )
    monkeypatch.setattr(recording, "_LEAST_GAIN", 1e9)
    monkeypatch.setattr(recording, "_LONGEST", np.inf)
    repeat_a_model(60)
    assert races == [True]


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_an_input_is_not_written_under_a_command_that_still_uses_its_buffer(is_abandoned):
    device, numbers = choose_device(), np.arange(64, dtype=np.int32)
    stream, gate = (
        Stream(device, cl.CommandQueue(device.context), zero_copy=True),
        cl.UserEvent(device.context),
    )
    memory = stream.on_device(RunTensor(numbers.shape, numbers.dtype, -numbers)).memory
    stream.transfers.last = cl.enqueue_fill_buffer(stream.queue, memory.handle, np.int32(7), 0, 256, [gate])
    if is_abandoned:
        stream.abandon(KeyboardInterrupt())
    lease = stream.on_device(RunTensor(numbers.shape, numbers.dtype, numbers))
    gate.set_status(cl.command_execution_status.COMPLETE)
    stream.drain()
    stream.fetch([result := RunTensor(numbers.shape, numbers.dtype, lease=lease)])
    assert lease.memory is memory and result.host.tolist() == numbers.tolist()


def test_a_growing_tensor_seldom_needs_a_new_buffer_on_the_hosts_threads():
    device = choose_device()
    if not device.info.quirks.runs_on_host_threads:
        pytest.skip("its memory is not the host's")
    pool, sizes = memory.Pool(device, zero_copy=True), range(5000, 260_000, 768)
    taken = [pool.take(nbytes).memory for nbytes in sizes]
    assert all(nbytes <= x.capacity <= 4 * nbytes for nbytes, x in zip(sizes, taken))
    assert len(set(taken)) == 3
