"""Times kernels on a GPU whose timestamps take as long as a small kernel.

A kernel that only counts holds the queue until the host has enqueued the whole run, which then goes
without gaps. With an event for each launch that gives the kernels' shares, and with one event their total.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyopencl as cl

from clinfer.ir.tensor import Array
from clinfer.runtime.devices import Device, driver_errors
from clinfer.runtime.drivers.kernel_objects import make_kernel
from clinfer.runtime.drivers.private_calls import Program
from clinfer.runtime.programs import compile_source
from clinfer.runtime.replay import Replay
from clinfer.schedule.codegen.kernel_builder import kernel_file

_HOLD_MS_A_LAUNCH = 0.025  # twice what a slow host takes to enqueue one
_LONGEST_HOLD_MS = 25.0  # a driver's queue is full by then
_TRIAL_ROUNDS = 20_000


@dataclass(frozen=True)
class KernelTimes:
    launch_ms: Array
    idle_ms: float  # between one kernel's end and the next one's start
    enqueue_ms: float  # that the host spends launching


def without_stamps(stamped_ms: Array, total_ms: float) -> Array:
    """Each launch's time, less an equal share of what timestamps added to `total_ms`."""
    stamp_ms = max(stamped_ms.sum() - total_ms, 0) / len(stamped_ms)
    # A stall during the stamped run overstates that share, and must not make a time negative.
    own = np.maximum(stamped_ms - stamp_ms, stamped_ms / 10 + 1e-9)
    return np.asarray(own * (total_ms / own.sum()))


@cache
def _program(device: Device) -> Program:
    return compile_source(device, kernel_file("hold"))


class HeldRuns:
    """Serves the executables on one profiling queue."""

    def __init__(self, device: Device, queue: cl.CommandQueue) -> None:
        self._queue = queue
        with driver_errors("preparing to time kernels"):
            self._kernel = make_kernel(_program(device), "hold")
            self._result = cl.Buffer(device.context, cl.mem_flags.WRITE_ONLY, 4)
            self._kernel.set_arg(0, self._result)
            trials = [self._hold(_TRIAL_ROUNDS) for _ in range(3)]
            queue.finish()
            shortest = min(event.profile.end - event.profile.start for event in trials)
        self._rounds_a_ms = _TRIAL_ROUNDS / max(shortest / 1e6, 0.01)

    def _hold(self, rounds: int) -> cl.Event:
        self._kernel.set_arg(1, np.uint32(rounds))
        return cl.enqueue_nd_range_kernel(self._queue, self._kernel, (1,), (1,))

    def _run(
        self,
        executable: Replay,
        feeds: Mapping[str, Array],
        launch: Callable[[], list[cl.Event]],
        is_held: bool,
    ) -> tuple[Array, float]:
        """The milliseconds from each event's end to the next one's, and those that `launch` took."""
        hold_ms = min(_HOLD_MS_A_LAUNCH * len(executable.steps), _LONGEST_HOLD_MS) if is_held else 0
        executable.upload(feeds)
        with driver_errors("timing kernels"):
            origin = self._hold(int(hold_ms * self._rounds_a_ms))
            start = time.perf_counter()
            events = launch()
            enqueue_ms = (time.perf_counter() - start) * 1e3
            executable.download(events)
            return np.diff([event.profile.end for event in (origin, *events)]) / 1e6, enqueue_ms

    def stamped_ms(self, executable: Replay, feeds: Mapping[str, Array]) -> Array:
        """Each launch's time, its timestamps included."""
        return self._run(executable, feeds, executable.enqueue, is_held=True)[0]

    def kernel_times(self, executable: Replay, feeds: Mapping[str, Array]) -> KernelTimes:
        """An executable's first times are too long, since its first start makes every event."""
        if not len(stamped := self.stamped_ms(executable, feeds)):
            return KernelTimes(stamped, 0, 0)
        total_ms = float(self._run(executable, feeds, executable.start, is_held=True)[0].sum())
        unheld, enqueue_ms = self._run(executable, feeds, executable.start, is_held=False)
        idle_ms = max(float(unheld.sum()) - total_ms, 0)
        return KernelTimes(without_stamps(stamped, total_ms), idle_ms, enqueue_ms)
