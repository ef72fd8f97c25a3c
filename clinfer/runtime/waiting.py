"""Waits for a device without keeping a core busy, and without making Ctrl-C wait too.

A driver's own wait has the least latency, but cannot be interrupted, and on some GPUs it spins. So a wait
sleeps until shortly before the time that the last one took, and only then enters the driver.

Intel's CPU runtime leaves one core to the thread that waits in it. So on a CPU another thread stays in the
driver during a long wait. On PoCL the shortest waits poll, since waking a core takes as long as they do.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

import pyopencl as cl

from clinfer.runtime.devices import Device
from clinfer.runtime.drivers.direct import wait_for_event
from clinfer.runtime.in_use import is_pending
from clinfer.runtime.process import spares_cores

# Seconds that a wait may expect to spend in the driver. A CPU driver sleeps there, whatever the mode.
_IN_DRIVER = {"low": 0.0, "normal": 0.002, "high": 0.1}
_SHORTEST_NAP, _LONGEST_NAP = 0.0001, 0.002
_LONGEST_JOIN = 0.05  # on Windows, Ctrl-C does not end a join
_LONGEST_POLL = 0.001
_NAP_SHARE = 0.03  # of the whole wait; on average, half of one nap is lost

_HINTS = {"cl_khr_priority_hints": 0x1096, "cl_khr_throttle_hints": 0x1097}
_HINT_LEVELS = {"high": 1, "low": 4}

Check = Callable[[], None]  # raises if the run is no longer wanted


def _nothing() -> None:
    pass


def queue_hints(extensions: str, power: str) -> list[int]:
    """Queue properties, as names and values in turn."""
    offered = [name for extension, name in _HINTS.items() if extension in extensions.split()]
    return [word for name in offered for word in (name, _HINT_LEVELS[power])] if power in _HINT_LEVELS else []


def open_queue(device: Device, power: str, profiling: bool) -> cl.CommandQueue:
    flags = cl.command_queue_properties.PROFILING_ENABLE * profiling
    if hints := queue_hints(device.handle.extensions, power):
        with suppress(cl.Error):  # hints promise nothing, and need an OpenCL 2 platform
            listed = [int(cl.queue_properties.PROPERTIES), flags, *hints]
            return cl.CommandQueue(device.context, properties=cast(Any, listed))
    return cl.CommandQueue(device.context, properties=cast(Any, flags))


def _wait_by_proxy(event: cl.Event, check: Check = _nothing) -> None:
    proxy = threading.Thread(target=wait_for_event, args=[event], name="clinfer-wait")
    with suppress(RuntimeError):  # no thread starts during exit; the caller then waits in the driver
        proxy.start()
    while proxy.is_alive():
        check()
        proxy.join(_LONGEST_JOIN)


class Waiter:
    """Serves one plan, whose runs all take about as long."""

    def __init__(self, queue: cl.CommandQueue, power: str, on_cpu: bool, may_poll: bool = False) -> None:
        self._queue, self._on_cpu = queue, on_cpu
        self._power = "high" if on_cpu else power
        self._polled = _LONGEST_POLL if may_poll and power != "low" and sys.platform != "win32" else 0.0
        self._expected = math.inf

    def wait(self, events: Sequence[cl.Event], near_end: Callable[[], float | None] = _nothing) -> None:
        """`events` are in the order of the queue.

        `near_end` may itself wait in the driver. It then returns the time that counts as the end.
        """
        start = time.perf_counter()
        in_driver = _IN_DRIVER["low" if self._power == "normal" and spares_cores.get() else self._power]
        if self._expected > in_driver and events:
            if self._on_cpu:
                _wait_by_proxy(events[-1])
            else:
                self._sleep(events[-1], start, in_driver)
        elif self._expected < self._polled and events:
            self._poll(events[-1], start + self._polled)
        end = near_end()
        cl.wait_for_events(events)  # which also reports a failure
        self._expected = max((end or time.perf_counter()) - start, 0.0)

    def watch(self, event: cl.Event, check: Check) -> None:
        """Waits outside the driver, however long it may take. A failure is left to `wait`."""
        check()
        start = time.perf_counter()
        if self._power != "low" and sys.platform != "win32" and (self._polled or not self._on_cpu):
            self._poll(event, start + _LONGEST_POLL)
        if not self._on_cpu:
            self._sleep(event, start, 0.0, check)
        elif is_pending(event):
            _wait_by_proxy(event, check)

    def _poll(self, event: cl.Event, end: float) -> None:
        self._queue.flush()
        while is_pending(event) and time.perf_counter() < end:
            os.sched_yield()  # the driver's threads need this core too

    def _sleep(self, event: cl.Event, start: float, in_driver: float, check: Check = _nothing) -> None:
        self._queue.flush()
        known = self._expected if self._expected < math.inf else 0.0
        wake = self._expected - in_driver if in_driver else math.inf
        while is_pending(event) and (waited := time.perf_counter() - start) < wake:
            check()
            nap = min(max(_NAP_SHARE * max(known, waited), _SHORTEST_NAP), _LONGEST_NAP)
            time.sleep(min(nap, wake - waited))
