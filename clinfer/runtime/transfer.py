"""Moves inputs and outputs between host arrays and the device."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import prod
from typing import Any, cast

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl._cl import _enqueue_read_buffer, _enqueue_write_buffer

from clinfer.plan.plan import Binding
from clinfer.runtime.devices import driver_errors

Array = NDArray[Any]
_CHUNK = 2 << 20  # large enough to hide a thread's wake-up, small enough to overlap with the bus
_MOST_STAGING = 256 << 20  # a larger tensor passes through in pieces


@cache
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(4, "clinfer-copy")


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _chunks(nbytes: int) -> list[slice]:
    return [slice(start, min(start + _CHUNK, nbytes)) for start in range(0, nbytes, _CHUNK)]


class Transfer:
    """One input or output. On a discrete GPU it passes through pinned memory.

    That is several times faster, and with ordinary memory NVIDIA's driver spins until the run has ended.
    """

    def __init__(
        self, queue: cl.CommandQueue, binding: Binding, memories: Sequence[cl.MemoryObject], pinned: bool
    ) -> None:
        self.queue, self.binding = queue, binding
        self.nbytes = prod(binding.shape) * np.dtype(binding.dtype).itemsize if binding.place else 0
        self.memory = memories[binding.place.allocation] if binding.place else None
        self.offset = binding.place.offset if binding.place else 0
        self.staging: Array | None = None
        if pinned and self.nbytes:
            room = min(self.nbytes, _MOST_STAGING)
            self._pinned = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, room)
            access = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
            self.staging = cl.enqueue_map_buffer(queue, self._pinned, access, 0, (room,), np.dtype("u1"))[0]

    def upload(self, array: Array) -> list[cl.Event]:
        """Start sending `array`. pyopencl waits for a transfer when its event is dropped, so keep them."""
        if self.memory is None:
            return []
        data, staging = _bytes_of(np.ascontiguousarray(array)), self.staging
        if staging is None:
            return [_enqueue_write_buffer(self.queue, self.memory, data, self.offset, None, False)]
        if self.nbytes <= _CHUNK:
            staging[:] = data
            return [_enqueue_write_buffer(self.queue, self.memory, staging, self.offset, None, False)]
        events: list[cl.Event] = []
        for start in range(0, self.nbytes, len(staging)):
            if events:
                events[-1].wait()
            piece = data[start : start + len(staging)]
            copies = [(p, _copiers().submit(np.copyto, staging[p], piece[p])) for p in _chunks(len(piece))]
            for part, copied in copies:
                copied.result()
                at = self.offset + start + part.start
                events.append(_enqueue_write_buffer(self.queue, self.memory, staging[part], at, None, False))
                self.queue.flush()
        return events

    def download(self) -> tuple[Array, list[cl.Event]]:
        """Start fetching into a new array. Once the events are complete, `deliver` it."""
        array = np.empty(self.binding.shape, self.binding.dtype)
        if self.memory is None:
            return array, []
        target = _bytes_of(array) if self.staging is None else self.staging
        return array, [_enqueue_read_buffer(self.queue, self.memory, target, self.offset, None, False)]

    def deliver(self, array: Array) -> Array:
        data, staging = _bytes_of(array), self.staging
        if staging is None or self.memory is None:
            return array
        if self.nbytes <= _CHUNK:
            data[:] = staging
            return array
        for start in range(0, self.nbytes, len(staging)):
            piece = data[start : start + len(staging)]
            if start:
                with driver_errors("downloading the outputs"):
                    _enqueue_read_buffer(self.queue, self.memory, staging[: len(piece)], self.offset + start)
            for copied in [_copiers().submit(np.copyto, piece[p], staging[p]) for p in _chunks(len(piece))]:
                copied.result()
        return array
