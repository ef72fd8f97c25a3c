"""Finds out whether a bound plan runs sooner from a command buffer than launch by launch."""

import time
from collections.abc import Callable, Sequence
from statistics import median

import numpy as np
import pyopencl as cl

from clinfer.runtime.devices import driver_errors
from clinfer.runtime.drivers.command_buffers import CommandBuffer
from clinfer.runtime.executable import Executable
from clinfer.runtime.memory import Array, Memory

Start = Callable[[], Sequence[cl.Event]]
Run = Callable[[Start], list[Array]]  # a whole one, whose launches that enqueues

_STALE = np.array([0xA5], np.uint8)
TURNS = 12  # for each way
_LEAST_GAIN = 0.97
_LONGEST = 0.1  # seconds; a longer run gains nothing, and a watchdog may take a buffer for one launch


class Race:
    """The two ways take turns at the caller's own runs, which give the same bits either way."""

    def __init__(self, executable: Executable, outputs: Sequence[Memory]) -> None:
        self._executable, self._outputs = executable, outputs
        self._buffer: CommandBuffer | None = None
        self._seconds: tuple[list[float], list[float]] = [], []  # launch by launch, and recorded
        self.has_won: bool | None = None  # the command buffer

    def _start_recorded(self) -> Sequence[cl.Event]:
        executable = self._executable
        if self._buffer and not executable.stream.check:  # which needs the launches one by one
            executable.stream.in_use.hold((executable.needs, self._buffer))
            if event := self._buffer.enqueue():
                return [event]
        return executable.start()

    def _record(self, run: Run, expected: list[Array]) -> bool:
        """A driver's recording is trusted only once it has given the same outputs."""
        queue = self._executable.stream.queue
        if not (buffer := CommandBuffer(queue, self._executable.steps)).is_whole:
            return False
        self._buffer = buffer
        with driver_errors("trying a command buffer"):
            for memory in self._outputs:
                for part, offset, span in memory.spans(0, memory.capacity):
                    cl.enqueue_fill_buffer(queue, part, _STALE, offset, span.stop - span.start)
        return all(x.tobytes() == y.tobytes() for x, y in zip(run(self._start_recorded), expected))

    def turn(self, run: Run) -> list[Array]:
        if self.has_won is not None or self._executable.stream.check:
            return run(self._start_recorded)
        plain, recorded = self._seconds
        is_recorded, start = len(recorded) < len(plain), time.perf_counter()
        outputs = run(self._start_recorded if is_recorded else self._executable.start)
        seconds = time.perf_counter() - start
        if not plain and (seconds > _LONGEST or not self._record(run, outputs)):
            self._end(has_won=False)
        self._seconds[is_recorded].append(seconds)
        is_far_behind = len(recorded) > 1 and min(recorded) > 2 * _LEAST_GAIN * median(plain)
        if is_far_behind or len(recorded) == TURNS:
            self._end(has_won=median(recorded) < _LEAST_GAIN * median(plain))
        return outputs

    def _end(self, has_won: bool) -> None:
        self.has_won, self._buffer = has_won, self._buffer if has_won else None
