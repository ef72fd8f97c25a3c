"""A forked child is refused, ends with its own status, and leaves its parent's sessions alone."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.cached import warm_site

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
import gc, os, signal, sys, numpy, clinfer
def attempt(action, leave=sys.exit):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            action()
            print("ran")
        except clinfer.ClinferError as error:
            print(error)
        leave(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
def start():
    return clinfer.InferenceSession("model.onnx", cache_dir="cache")
feeds = {"x": numpy.load("x.npy")}
"""


def lines_of(script, site):
    command = [sys.executable, "-u", "-W", "ignore", "-c", PRELUDE + script]
    done = subprocess.run(command, cwd=site.folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return done.stdout.splitlines()


def test_use_after_a_fork_is_a_clear_error(tmp_path):
    script = """
attempt(lambda: start().run(None, feeds))
session = start()
(first,) = session.run(None, feeds)
value = clinfer.OrtValue.ortvalue_from_numpy(first, "opencl")
def drop():
    global session, value
    del session, value
    gc.collect()
for scale, (action, leave) in enumerate([
    (int, sys.exit), (int, os._exit), (session.close, sys.exit), (drop, sys.exit),
    (lambda: session.run(None, feeds), sys.exit), (start, sys.exit), (value.numpy, sys.exit),
], 1):
    attempt(action, leave)
    assert (session.run(None, {"x": feeds["x"] * 2**scale})[0] == first * 2**scale).all()
assert (start().run(None, feeds)[0] == first).all() and (value.numpy() == first).all()
"""
    lines = lines_of(script, warm_site(tmp_path))
    assert lines[:5] == ["ran"] * 5 and len(lines) == 8 and all("after a fork" in line for line in lines[5:])


def test_a_child_has_its_own_copy_of_an_output_in_pinned_memory(tmp_path):
    script = """
from clinfer.runtime import transfer
transfer._LEAST_LENT = 1
session = start()
stream = session._sess.model.engine.streams[0]
stream.transfers, stream.pool.is_hosted = transfer.Transfers(stream.queue, pinned=True, lends=True), False
(kept,) = session.run(None, feeds)
assert not kept.flags.owndata
expected, (listening, telling) = kept.copy(), os.pipe()
if (child := os.fork()) == 0:
    os.read(listening, 1)
    print((kept == expected).all())
    kept[...] = 5
    sys.exit()
kept[...] = 3
os.write(telling, b"!")
os.waitpid(child, 0)
print((kept == 3).all(), (session.run(None, feeds)[0] == expected).all())
"""
    assert lines_of(script, warm_site(tmp_path)) == ["True", "True True"]


def test_a_child_releases_no_object_of_the_driver(tmp_path):
    script = """
import pyopencl
from clinfer.runtime.devices import choose_device
from clinfer.runtime.memory import Memory
buffer = pyopencl.Buffer(choose_device().context, pyopencl.mem_flags.READ_WRITE, 64)
copies = [Memory(pyopencl.Buffer.from_int_ptr(buffer.int_ptr), 64) for _ in range(3)]
def drop():
    copies.pop()
    print(buffer.reference_count)
attempt(drop)
drop()
"""
    assert lines_of(script, warm_site(tmp_path)) == ["4", "ran", "3"]


@pytest.mark.parametrize("opening", ["start()", "replaced()"])
def test_a_session_that_has_not_run_serves_the_children_and_then_the_parent(tmp_path, opening):
    script = f"""
import multiprocessing
def replaced():
    clinfer.replace_onnxruntime(cache_dir="cache")
    import onnxruntime
    return onnxruntime.InferenceSession("model.onnx")
session = {opening}
binding = session.io_binding()
binding.bind_output(session.get_outputs()[0].name)
binding.bind_ortvalue_input("x", clinfer.OrtValue.ortvalue_from_numpy(feeds["x"]))
os.chdir("/")
def answer(scale):
    return session.run(None, {{"x": feeds["x"] * scale}})[0] / scale
with multiprocessing.get_context("fork").Pool(2) as pool:
    answers = pool.map(answer, [1, 2, 4, 8])
session.run_with_iobinding(binding)
numpy.save({str(tmp_path / "y.npy")!r}, answers + binding.copy_outputs_to_cpu())
"""
    site = warm_site(tmp_path)
    assert lines_of(script, site) == []
    for output in np.load(tmp_path / "y.npy"):
        site.check(output)


def test_a_missing_device_is_an_error_at_opening_that_starts_no_driver(tmp_path):
    script = """
try:
    clinfer.InferenceSession("model.onnx", "no such device", cache_dir="cache")
except clinfer.ClinferError as error:
    print(error)
session = start()
attempt(lambda: session.run(None, feeds))
"""
    refusal, child = lines_of(script, warm_site(tmp_path))
    assert refusal.startswith("no device matches 'no such device'") and child == "ran"
