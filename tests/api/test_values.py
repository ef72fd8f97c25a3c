"""Values that stay on the device, bindings, and runs that overlap."""

import queue
import threading
from dataclasses import replace

import numpy as np
import pytest
from onnx.parser import parse_model

import clinfer
from clinfer import OrtValue
from clinfer.errors import ClinferError, InputError
from clinfer.runtime import transfer
from clinfer.runtime.executable import Executable

MODEL = parse_model("""<ir_version: 10, opset_import: ["": 21]>
m (float[n, 3] x, int64[k] rows) => (float[n, 3] y, float[k, 3] picked, float[n, 3] same) {
    y = Add(x, x)  picked = Gather(y, rows)  same = Identity(x)
}""").SerializeToString()
X, ROWS = np.random.default_rng(0).standard_normal((5, 3), np.float32), np.array([4, 0])


@pytest.fixture
def session():
    with clinfer.InferenceSession(MODEL) as opened:
        yield opened


def on_device(array):
    return OrtValue.ortvalue_from_numpy(array, "opencl")


@pytest.mark.parametrize(
    "array", [X, X.T, X[:0], X[0, 0, ...], X > 0, ROWS.astype(">i4"), X.astype(np.float16)]
)
def test_a_value_holds_a_copy_of_its_array(array):
    value = on_device(array)
    np.testing.assert_array_equal(value.numpy(), array)
    assert (value.shape(), value.device_name(), value.is_tensor()) == (list(array.shape), "opencl", True)
    assert not np.shares_memory(value.numpy(), array)


def test_updating_in_place():
    value = OrtValue.ortvalue_from_shape_and_type([5, 3], np.float32, "opencl")
    assert (value.data_type(), value.element_type(), value.numpy().any()) == ("tensor(float)", 1, False)
    value.update_inplace(X)
    np.testing.assert_array_equal(value.numpy(), X)
    value.update_inplace(on_device(-X))
    np.testing.assert_array_equal(value.numpy(), -X)
    for wrong in (X[1:], X.astype(np.float64)):
        with pytest.raises(InputError, match=r"holds float32 \[5, 3\], and cannot take"):
            value.update_inplace(wrong)
    with pytest.raises(ClinferError, match="'opencl', not 'cuda'"):
        OrtValue.ortvalue_from_numpy(X, "cuda")


def test_outputs_feed_another_session_with_no_transfer(session, monkeypatch):
    other, x, rows = clinfer.InferenceSession(MODEL), on_device(X), on_device(ROWS)
    with monkeypatch.context() as patch:
        for way in ("upload", "download"):
            patch.setattr(transfer.Transfers, way, None)
        for turn in (session, other, session):
            (x,) = turn.run_with_ort_values(["y"], {"x": x, "rows": rows})
    np.testing.assert_array_equal(x.numpy(), 8 * X)
    np.testing.assert_array_equal(other.run(["picked"], {"x": x, "rows": ROWS})[0], 16 * X[ROWS])


def test_each_output_has_memory_of_its_own(session):
    x = on_device(X)
    y, again, same = session.run_with_ort_values(["y", "y", "same"], {"x": x, "rows": ROWS})
    for value in (y, x):
        value.update_inplace(np.ones_like(X))
    session.run(None, {"x": -X, "rows": ROWS})
    np.testing.assert_array_equal([again.numpy(), same.numpy()], [2 * X, X])


def test_a_value_that_cannot_serve_is_named(session):
    with clinfer.InferenceSession(MODEL) as other:
        (y,) = other.run_with_ort_values(["y"], {"x": X, "rows": ROWS})
    for use in (y.numpy, lambda: session.run(None, {"x": y, "rows": ROWS}), lambda: y.update_inplace(X)):
        with pytest.raises(ClinferError, match="session that computed it is closed"):
            use()
    foreign = on_device(X)
    foreign._ortvalue.device = replace(foreign._ortvalue.device, index=7)
    with pytest.raises(InputError, match="input 'x' is a value on device 7"):
        session.run_with_ort_values(None, {"x": foreign, "rows": ROWS})
    with pytest.raises(InputError, match=r"has shape \[3, 5\]"):
        session.run_with_ort_values(None, {"x": on_device(X.T), "rows": ROWS})
    with pytest.raises(InputError, match="out of range"):
        session.run_with_ort_values(None, {"x": X, "rows": ROWS + 9})


def test_a_binding_runs_again_and_may_write_over_its_input(session):
    binding, state, rows, host = session.io_binding(), on_device(X), ROWS.copy(), np.zeros_like(X)
    binding.bind_ortvalue_input("x", state)
    binding.bind_cpu_input("rows", rows)
    binding.bind_output("picked", "opencl")
    binding.bind_ortvalue_output("y", state)
    binding.bind_ortvalue_output("same", OrtValue.ortvalue_from_numpy(host))
    session.run_with_iobinding(binding)
    rows[:] = [1, 2]
    session.run_with_iobinding(binding)
    assert [value.device_name() for value in binding.get_outputs()] == ["opencl", "opencl", "cpu"]
    for got, wanted in zip([*binding.copy_outputs_to_cpu(), host], [4 * X[1:3], 4 * X, 2 * X, 2 * X]):
        np.testing.assert_array_equal(got, wanted)


def test_a_bound_output_that_does_not_fit_overwrites_nothing(session):
    binding, kept = session.io_binding(), on_device(X)
    binding.bind_cpu_input("x", X)
    binding.bind_cpu_input("rows", ROWS)
    binding.bind_ortvalue_output("y", kept)
    binding.bind_ortvalue_output("picked", on_device(X))
    with pytest.raises(InputError, match=r"'picked' has shape \[2, 3\], and is bound to \[5, 3\]"):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(kept.numpy(), X)
    binding.bind_output("picked", element_type=np.int32)
    with pytest.raises(InputError, match="has type float32, and is bound to int32"):
        session.run_with_iobinding(binding)
    with pytest.raises(ClinferError, match="no output 'z'"):
        binding.bind_output("z")
    with pytest.raises(ClinferError, match="this session's"):
        clinfer.InferenceSession(MODEL).run_with_iobinding(binding)


def test_asynchronous_runs_each_call_back_before_the_session_closes(session):
    answers = queue.SimpleQueue()
    for size in range(1, 41):
        feeds = {"x": np.full((size, 3), size, np.float32), "rows": np.array([2])}
        session.run_async(["picked"], feeds, lambda *given: answers.put(given), size)
    with pytest.raises(InputError, match="no value was given"):
        session.run_async(None, {}, print, None)
    session.close()
    for outputs, size, error in (answers.get_nowait() for _ in range(40)):
        assert (
            ("out of range" in error and not outputs)
            if size < 3
            else (outputs[0] == 2 * size).all() and not error
        )
    with pytest.raises(ClinferError, match="closed"):
        session.run_async(None, feeds, print, None)


def test_a_callback_may_close_its_session(session):
    done = threading.Event()
    session.run_async(None, {"x": X, "rows": ROWS}, lambda *_: (session.close(), done.set()), None)
    assert done.wait(120)


def test_two_runs_are_in_flight_at_once_on_queues_of_their_own(session, monkeypatch):
    session.run(None, {"x": X, "rows": ROWS})
    start, meeting, queues, answers = (
        Executable.start,
        threading.Barrier(2, timeout=60),
        set(),
        queue.SimpleQueue(),
    )

    def meet_and_start(executable):
        queues.add(executable.stream.queue)
        meeting.wait()
        return start(executable)

    monkeypatch.setattr(Executable, "start", meet_and_start)
    for sign in (1, -1):
        session.run_async(None, {"x": sign * X, "rows": ROWS}, lambda *given: answers.put(given), sign)
    for outputs, sign, _ in (answers.get(timeout=120) for _ in range(2)):
        np.testing.assert_array_equal(outputs[0], 2 * sign * X)
    assert len(queues) == 2
