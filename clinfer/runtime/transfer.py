"""Moves bytes between host arrays and device buffers.

On a discrete GPU they pass through pinned memory. That is several times faster, and with ordinary memory
NVIDIA's driver spins until the run has ended. Only some uploads to an idle queue are quicker without it.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from clinfer.runtime.copiers import copy_shared, split
from clinfer.runtime.drivers.after_fork import KeptInChild
from clinfer.runtime.drivers.private_calls import read_buffer, write_buffer
from clinfer.runtime.in_use import is_pending
from clinfer.runtime.memory import Array, Memory, SplitMemory, size_class
from clinfer.runtime.pinned import Lender, PinnedBlock

Drain = Callable[[], None]  # waits for every transfer so far, and then calls `deliver`
_TINY = 64 << 10  # bytes; from ordinary memory, 600 kB took up to half as long again as staged
_SHORT = 1 << 20  # bytes that one thread copies before others have woken
_MIDDLING = 3 << 20  # bytes that are too many for one thread's cache, and too few for many threads
_LEAST_STAGING, _MOST_STAGING = 256 << 10, 256 << 20  # a larger tensor passes through in pieces
_STAGING_ALIGNMENT = 256
_CLEARED_IN_A_SECOND = 10e9  # bytes of new pages, by all threads
_LEAST_LENT = 128 << 10


class _Arrival(NamedTuple):
    target: Array
    staged: Array
    read: cl.Event


def _receive(landings: list[float], arrivals: Sequence[_Arrival]) -> None:
    for target, _, read in arrivals:
        if is_pending(read):
            target.fill(0)  # so that its page faults fall within the wait
    for target, staged, read in arrivals:
        cl.wait_for_events([read])
        landings.append(time.perf_counter())
        target[:] = staged


class _Staging:
    """Pinned memory, dealt out until the next wait."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._bytes, self.used = queue, np.empty(0, np.uint8), 0

    def take(self, nbytes: int, drain: Drain) -> Array:
        if (wanted := self.used + nbytes) > len(self._bytes):
            drain()
            room = min(size_class(max(wanted, 3 * len(self._bytes) // 2, _LEAST_STAGING)), _MOST_STAGING)
            if room > len(self._bytes):
                self._block = PinnedBlock(self._queue, room)
                self._bytes = self._block.bytes
        start = self.used
        self.used += nbytes + -nbytes % _STAGING_ALIGNMENT
        return self._bytes[start : start + nbytes]


class Transfers(KeptInChild):
    """Those of one queue. pyopencl waits for a transfer when its event is dropped, so they are kept."""

    def __init__(self, queue: cl.CommandQueue, pinned: bool, lends: bool = False) -> None:
        self._queue, self._lender = queue, Lender(queue) if lends else None
        self._staging = (_Staging(queue), _Staging(queue)) if pinned else None
        self._arrivals: list[_Arrival] = []
        self.uploads: list[cl.Event] = []
        self.downloads: list[cl.Event] = []
        self.last: cl.Event | None = None  # of any command on the queue, until it has been waited for

    def _write(self, memory: Memory, data: Array, offset: int) -> None:
        for buffer, start, part in memory.spans(offset, len(data)):
            self.last = write_buffer(self._queue, buffer, data[part], start)
            self.uploads.append(self.last)

    def _read(self, memory: Memory, data: Array, offset: int) -> None:
        for buffer, start, part in memory.spans(offset, len(data)):
            self.last = read_buffer(self._queue, buffer, data[part], start)
            self.downloads.append(self.last)

    def upload(self, array: Array, memory: Memory, drain: Drain, offset: int = 0) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        is_idle = self.last is None or self.last in self.uploads[:1]
        if self._staging is None or (is_idle and (len(data) <= _TINY or _SHORT < len(data) <= _MIDDLING)):
            self._write(memory, data, offset)
            return
        for start in range(0, len(data), _MOST_STAGING):
            piece = data[start : start + _MOST_STAGING]
            self._stage(piece, self._staging[0].take(len(piece), drain), memory, offset + start)

    def _stage(self, data: Array, staged: Array, memory: Memory, offset: int) -> None:
        if len(data) <= _SHORT or isinstance(memory, SplitMemory):
            staged[:] = data
            self._write(memory, staged, offset)
            return
        earlier, first_write = len(self.uploads), threading.Lock()

        def send(parts: Sequence[slice]) -> None:
            for part in parts:
                staged[part] = data[part]
                start = offset + part.start
                # PoCL allocates a buffer at its first use, and crashes if two threads do that at once.
                with first_write if len(self.uploads) == earlier else nullcontext():
                    self.uploads.append(write_buffer(self._queue, memory.handle, staged[part], start))
                self._queue.flush()

        try:
            copy_shared("upload", len(data), split(len(data)), send)
        finally:  # the threads' events are in no order
            self.last = cl.enqueue_marker(self._queue)

    def _borrow(self, nbytes: int, drain: Drain) -> Array | None:
        if (lender := self._lender) is None or nbytes < _LEAST_LENT:
            return None
        if (lent := lender.lend(nbytes)) is None and lender.make_room(nbytes):
            drain()
            lender.add(nbytes)
            return lender.lend(nbytes)
        return lent

    def download(
        self, memory: Memory, shape: tuple[int, ...], dtype: np.dtype[np.generic], drain: Drain
    ) -> Array:
        """A new array, which is whole after `deliver`."""
        if (lent := self._borrow(prod(shape) * dtype.itemsize, drain)) is not None:
            self._read(memory, lent, 0)
            return lent.view(dtype).reshape(shape)
        if (array := np.empty(shape, dtype)).size:
            self._fill(memory, array.reshape(-1).view(np.uint8), drain)
        return array

    def _fill(self, memory: Memory, data: Array, drain: Drain) -> None:
        if self._staging is None:
            self._read(memory, data, 0)
            return
        for start in range(0, len(data), _MOST_STAGING):
            piece = data[start : start + _MOST_STAGING]
            staged = self._staging[1].take(len(piece), drain)
            for part in split(len(piece)) if len(piece) > _SHORT else [slice(0, None)]:
                self._read(memory, staged[part], start + part.start)
                self._arrivals.append(_Arrival(piece[part], staged[part], self.downloads[-1]))

    def receive_early(self) -> float | None:
        """Copies each part as it lands, by threads that wake while the kernels still run.

        Returns the time by which they should have begun, to be ready for the first.
        """
        if (nbytes := sum(len(arrival.target) for arrival in self._arrivals)) <= _SHORT:
            return None
        landings: list[float] = []
        copy_shared("download", nbytes, self._arrivals, partial(_receive, landings))
        self._arrivals = []
        return min(landings) - nbytes / _CLEARED_IN_A_SECOND

    def deliver(self) -> None:
        """Call it once the events are complete."""
        for target, staged, _ in self._arrivals:
            target[:] = staged
        self.forget()

    def forget(self) -> None:
        self._arrivals, self.uploads, self.downloads, self.last = [], [], [], None
        for staging in self._staging or ():
            staging.used = 0
