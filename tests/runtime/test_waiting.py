"""Power modes and Ctrl-C. A made-up clock stands in for a GPU, so that nothing here is timed."""

import functools
import signal
import sys
import threading
from contextvars import copy_context
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

from clinfer.engine.model import Model
from clinfer.runtime import in_use, waiting
from clinfer.runtime.executable import Executable
from clinfer.runtime.process import spares_cores
from clinfer.runtime.transfer import Transfers
from tests.support.cached import warm_site
from tests.support.graphs import Const, Net


class SpinningDriver:
    """Is the clock, the queue and the event at once."""

    def __init__(self, monkeypatch, power, on_cpu=False, may_poll=False):
        self.now = self.end = 0.0
        monkeypatch.setattr(waiting, "time", SimpleNamespace(perf_counter=lambda: self.now, sleep=self.sleep))
        monkeypatch.setattr(waiting, "cl", self)
        monkeypatch.setattr(waiting, "wait_for_event", lambda event: self.wait_for_events([event]))
        self.waiter = waiting.Waiter(self, power, on_cpu, may_poll)

    def flush(self):
        self.flushed = True

    def sleep(self, seconds):
        assert self.flushed and seconds > 0
        self.now += seconds + 1e-9
        self.naps += 1

    def get_info(self, _):
        return int(self.now < self.end)

    def wait_for_events(self, _):
        self.spun = max(self.end - self.now, 0)
        self.now += self.spun

    def run(self, seconds):
        """Returns the time that waiting added."""
        self.end, self.naps, self.flushed = self.now + seconds, 0, False
        self.waiter.wait([self])
        return self.now - self.end


@pytest.mark.parametrize("seconds", [0.05, 0.0731, 0.4, 3])
def test_low_power_never_spins_and_adds_little(monkeypatch, seconds):
    driver = SpinningDriver(monkeypatch, "low")
    for _ in range(4):
        assert driver.run(seconds) < 0.035 * seconds and driver.spun == 0
    assert driver.naps <= 700 * seconds


@pytest.mark.parametrize("power", ["normal", "high"])
def test_short_runs_lose_nothing(monkeypatch, power):
    driver = SpinningDriver(monkeypatch, power)
    driver.run(0.0003)
    assert driver.run(0.0003) == 0 and driver.naps == 0 and not driver.flushed


def test_copying_a_large_output_does_not_delay_the_next_wake(monkeypatch):
    driver, leads = SpinningDriver(monkeypatch, "normal"), []

    def copy():
        leads.append(driver.end - driver.now)
        driver.now = max(driver.now, driver.end) + 0.01
        return driver.end

    for _ in range(3):
        driver.end, driver.naps = driver.now + 0.02, 0
        driver.waiter.wait([driver], copy)
    assert leads[1:] == pytest.approx([0.002] * 2, abs=1e-6)


@pytest.mark.parametrize(("power", "longest_spin"), [("normal", 0.0021), ("high", 0.101)])
@pytest.mark.parametrize("seconds", [0.004, 0.05, 2])
def test_long_runs_spin_only_at_their_end(monkeypatch, power, longest_spin, seconds):
    driver = SpinningDriver(monkeypatch, power)
    driver.run(10 * seconds)  # a first run is often slow
    assert driver.spun == 0
    driver.run(seconds)
    driver.run(seconds)
    assert driver.run(seconds) == pytest.approx(0, abs=1e-9) and 0 < driver.spun < longest_spin


@pytest.mark.parametrize(("power", "spins"), [("normal", False), ("high", True)])
def test_a_thread_that_spares_cores_spins_only_at_high_power(monkeypatch, power, spins):
    driver, context = SpinningDriver(monkeypatch, power), copy_context()
    context.run(spares_cores.set, True)
    for _ in range(3):
        context.run(driver.run, 0.001)
    assert (driver.spun > 0) == spins


def test_on_a_cpu_a_thread_is_in_the_driver_for_all_of_a_long_wait(monkeypatch):
    driver, waits = SpinningDriver(monkeypatch, "low", on_cpu=True), []
    wait = driver.wait_for_events

    def noted(events):
        wait(events)
        waits.append((threading.current_thread() is threading.main_thread(), driver.spun))

    driver.wait_for_events = noted
    driver.Error = cl.Error
    for seconds in (2, 2, 0.0625, 0.0625):
        assert driver.run(seconds) == 0 and driver.naps == 0
    assert waits[2:4] == [(False, 2), (True, 0)] and waits[6:] == [(True, 0.0625)]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no sched_yield")
@pytest.mark.parametrize("power", ["low", "normal", "high"])
def test_pocl_polls_only_for_short_runs_and_never_for_long(monkeypatch, power):
    driver = SpinningDriver(monkeypatch, power, on_cpu=True, may_poll=True)
    driver.Error = cl.Error
    monkeypatch.setattr(waiting, "os", SimpleNamespace(sched_yield=lambda: driver.sleep(1e-5)))
    polls = []
    for seconds in (0.0002, 0.0002, 0.05, 0.05, 0.0002, 0.0002):
        assert driver.run(seconds) < 2e-5
        polls.append(driver.naps)
    assert polls == ([0] * 6 if power == "low" else [0, 20, 100, 0, 0, 20])


def test_hints_are_set_only_where_the_driver_has_them():
    both = "cl_khr_fp16 cl_khr_priority_hints cl_khr_throttle_hints"
    assert waiting.queue_hints(both, "low") == [0x1096, 1 << 2, 0x1097, 1 << 2]
    assert waiting.queue_hints("cl_khr_throttle_hints", "high") == [0x1097, 1 << 0]
    assert waiting.queue_hints(both, "normal") == waiting.queue_hints("cl_khr_fp16", "low") == []


@pytest.mark.parametrize("power", ["low", "normal", "high"])
def test_ctrl_c_ends_a_wait_and_the_session_goes_on(monkeypatch, power):
    table, net = np.array([1.5, -2, 7], np.float32), Net()
    net.op("Gather", Const(table), np.array([2, 0]))
    session = Model(net.model(), power=power)
    session.engine.streams[0].transfers = Transfers(session.engine.queue, pinned=True)  # as on a discrete GPU
    session.engine.streams[0].pool.is_hosted = False
    gate, enqueue = cl.UserEvent(session.engine.queue.context), Executable.enqueue

    def enqueue_behind_the_gate(executable):
        cl.enqueue_barrier(executable.stream.queue, [gate])
        threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        return enqueue(executable)

    open_gate = functools.cache(lambda: gate.set_status(cl.command_execution_status.COMPLETE))
    (rescue := threading.Timer(60, open_gate)).start()  # a deaf wait then fails the test, and does not hang
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Executable, "enqueue", enqueue_behind_the_gate)
            session.run(None, {"x0": np.array([2, 9])})  # fails its check, which must not linger
        assert in_use.release_finished()
    finally:
        rescue.cancel()
        open_gate()
    np.testing.assert_array_equal(session.run(None, net.feeds)[0], table[[2, 0]])
    assert not in_use.release_finished()


NEVER_FINISH = """
import pyopencl as cl
from clinfer.runtime.executable import Executable
enqueue = Executable.enqueue
def stuck(self):
    global gate
    gate = cl.UserEvent(self.stream.queue.context)
    cl.enqueue_barrier(self.stream.queue, [gate])
    events = enqueue(self)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    return events
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
Executable.enqueue = stuck
"""


def test_ctrl_c_ends_the_command_while_the_device_is_busy(tmp_path):
    site = warm_site(tmp_path)
    done = site.command("run", site.model, site.input, prelude=NEVER_FINISH, env={"TMPDIR": str(tmp_path)})
    assert done.returncode == 130 and "Traceback" not in done.stderr
    assert list(tmp_path.glob("clinfer-scratch-*")) == []
