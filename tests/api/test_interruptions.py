"""Runs that are cut short, by Ctrl-C or by `terminate`, free nothing in use and leave the session whole."""

import gc
import itertools
import queue
import subprocess
import sys
import threading
import weakref

import numpy as np
import pyopencl as cl
import pytest
from onnx import parser

import clinfer
from clinfer.runtime import in_use
from clinfer.runtime.executable import Executable
from tests.support.cached import warm_site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return warm_site(tmp_path_factory.mktemp("site"))


def interrupt_at(event_number, action):
    """Raises where Python would hear a signal: as a function begins, or as a compiled one returns."""
    events = itertools.count()

    def profile(frame, event, _):
        is_own = "clinfer" in frame.f_globals["__name__"] and frame.f_code.co_name != "__del__"
        if is_own and event in ("call", "c_return") and next(events) == event_number:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("batches", [(2, 2), (2, 3)], ids=["repeated", "changing"])
def test_a_session_outlives_ctrl_c_at_every_point_of_a_run(site, batches):
    rng, session = np.random.default_rng(0), site.session()
    xs = [rng.standard_normal((batch, 24), np.float32) for batch in batches]
    for point in itertools.count():
        for x in xs * 2:
            site.check(session.run(None, {"x": x})[0], x)
        if not interrupt_at(point, lambda: session.run(None, {"x": -xs[0]})):
            break
    assert point > 20 and len(session.engine.streams) == 1
    (
        closing := threading.Thread(target=session.close, daemon=True)
    ).start()  # it would wait for a lost stream
    closing.join(60)
    assert not closing.is_alive()


@pytest.mark.parametrize("ending", ["close", "drop", "second ctrl-c"])
def test_weights_outlive_the_launches_that_read_them(site, monkeypatch, ending):
    session = site.session()
    session.run(None, {"x": site.x})
    blocks = [weakref.ref(block) for block in session.engine.weights.values()]
    command_queue, start = session.engine.queue, Executable.start
    gate = cl.UserEvent(command_queue.context)

    def interrupted_behind_the_gate(executable):
        cl.enqueue_barrier(command_queue, [gate])
        start(executable)
        raise KeyboardInterrupt

    def interrupted_again(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Executable, "start", interrupted_behind_the_gate)
    if ending == "second ctrl-c":
        monkeypatch.setattr("clinfer.runtime.stream.Stream.abandon", interrupted_again)
    try:
        with pytest.raises(KeyboardInterrupt):
            session.run(None, {"x": site.x})
        if ending != "drop":
            session.close()
        del session
        gc.collect()
        assert in_use.release_finished() and blocks and all(block() for block in blocks)
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    command_queue.finish()
    assert not in_use.release_finished()
    gc.collect()
    assert not any(block() for block in blocks)


HEADER = '<ir_version: 10, opset_import: ["": 21]>'
LOOP = f"""{HEADER} g (int64 n, float[8] x) => (float[8] y) {{
    y = Loop(n, , x) <body = b (int64 i, bool c, float[8] v) => (bool d, float[8] w) {{
        d = Identity(c)  w = Neg(v)
    }}>
}}"""
LAYERS = 40
PLAIN = f"""{HEADER} g (float[256, 256] t0, float[256, 256] w) => (float[256, 256] t{LAYERS}) {{
    {" ".join(f"t{i + 1} = MatMul(t{i}, w)" for i in range(LAYERS))}
}}"""


@pytest.mark.parametrize("is_loop", [True, False])
def test_terminate_stops_a_run_in_progress(monkeypatch, is_loop):
    x = np.random.default_rng(0).integers(-9, 9, 8 if is_loop else (256, 256)).astype(np.float32)
    feeds = {"n": np.array(LAYERS), "x": x} if is_loop else {"t0": x, "w": -np.eye(256, dtype=np.float32)}
    session = clinfer.InferenceSession(parser.parse_model(LOOP if is_loop else PLAIN).SerializeToString())
    options, launches, launch = clinfer.RunOptions(), itertools.count(1), cl.enqueue_nd_range_kernel

    def counted(*arguments):
        options.terminate = next(launches) >= 10
        return launch(*arguments)

    with monkeypatch.context() as patch, pytest.raises(clinfer.ClinferError, match="terminate flag"):
        patch.setattr(cl, "enqueue_nd_range_kernel", counted)
        session.run(None, feeds, options)
    assert next(launches) < 16
    answers = queue.Queue()
    session.run_async(None, feeds, lambda *answer: answers.put(answer), 7, options)
    assert answers.get(timeout=60) == ([], 7, "Exiting due to terminate flag being set to true.")
    options.terminate = False
    for given in (options, None):
        np.testing.assert_array_equal(session.run(None, feeds, given)[0], x)


def test_terminate_ends_the_wait_for_a_busy_device(site):
    session, options = clinfer.InferenceSession(site.model, cache_dir=site.cache), clinfer.RunOptions()
    for _ in range(8):  # until it takes the shortcut
        session.run(None, {"x": site.x})
    command_queue = session._sess.model.engine.queue
    cl.enqueue_barrier(command_queue, [gate := cl.UserEvent(command_queue.context)])
    answers = queue.Queue()
    try:
        for _ in range(2):  # the second binds its memory anew
            options.terminate = False
            session.run_async(None, {"x": site.x}, lambda *answer: answers.put(answer), None, options)
            threading.Timer(0.1, setattr, (options, "terminate", True)).start()
            assert "terminate flag" in answers.get(timeout=60)[2]
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    site.check(session.run(None, {"x": site.x})[0])


def test_python_may_end_while_daemon_threads_run(site):
    script = """
import atexit, threading, numpy, clinfer
feeds, has_run = {"x": numpy.ones((20000, 24), "f")}, threading.Semaphore(0)
def await_new_run():
    while has_run.acquire(blocking=False):
        pass
    print(has_run.acquire(timeout=60))
atexit.register(await_new_run)
session = clinfer.InferenceSession("model.onnx", cache_dir="cache")
def serve():
    while session.run(None, feeds):
        has_run.release()
for _ in range(3):
    threading.Thread(target=serve, daemon=True).start()
has_run.acquire()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=site.folder, capture_output=True, timeout=120)
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, [b"True"], b"")
