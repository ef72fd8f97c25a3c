"""On a device that shares the host's memory, gives callers a large output in the buffer that kernels wrote.

The driver allocates that buffer (`ALLOC_HOST_PTR`), as Intel and Arm both advise. The host's own memory
(`USE_HOST_PTR`) is copied by Mali's driver, and by Intel's unless it starts on a page.
"""

import ctypes
import math
import mmap
import time
from contextlib import suppress
from functools import cache
from typing import Any, cast

import numpy as np
import pyopencl as cl

from clinfer.runtime.devices import Device, driver_errors
from clinfer.runtime.drivers.after_fork import KeptInChild, private_in_children
from clinfer.runtime.memory import Array, Lease, Memory
from clinfer.runtime.process import is_forked

_TRIED_BYTES, _TRIES = 8 << 20, 4
_SHARE_OF_MEMORY = 4  # callers may hold this part of the device's; further outputs are copies
_on_loan: dict[int, int] = {}  # bytes, by address


@cache
def _idle_queue(device: Device) -> cl.CommandQueue:
    """Mapping waits for its queue, and an array may be dropped during any run."""
    return cl.CommandQueue(device.context)


def _map(queue: cl.CommandQueue, buffer: Any, nbytes: int) -> Array:
    access = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
    mapped: Array = cl.enqueue_map_buffer(queue, buffer, access, 0, (nbytes,), np.dtype(np.uint8))[0]
    return mapped


def _unmap(queue: cl.CommandQueue, mapped: Array) -> None:
    cast(Any, mapped.base).release(queue).wait()


@cache
def maps_in_place(device: Device) -> bool:
    """No query tells. So a mapping must be right, much quicker than a copy, and not slow to read."""
    if device.info.quirks.runs_on_host_threads:
        return True
    queue, copy, best = _idle_queue(device), np.ones(_TRIED_BYTES, np.uint8), np.full(3, math.inf)
    with driver_errors("trying shared memory"):
        buffer = cl.Buffer(device.context, cl.mem_flags.ALLOC_HOST_PTR, _TRIED_BYTES)
        for turn in range(_TRIES):
            cl.enqueue_fill_buffer(queue, buffer, np.array([turn + 2], np.uint8), 0, _TRIED_BYTES).wait()
            times = [time.perf_counter()]
            mapped = _map(queue, buffer, _TRIED_BYTES)
            times.append(time.perf_counter())
            is_right = mapped.min() == mapped.max() == turn + 2
            times.append(time.perf_counter())
            _unmap(queue, mapped)
            if not is_right:
                return False
            start = time.perf_counter()
            cl.enqueue_copy(queue, copy, buffer)
            best = np.minimum(best, [*np.diff(times), time.perf_counter() - start])
    mapping, reading_twice, copying = best
    return bool(mapping < copying / 2 and reading_twice < 8 * copying)


def host_bytes(device: Device, memory: Memory) -> memoryview:
    """Where a driver that runs on the host's threads keeps a buffer, for as long as that lives."""
    with driver_errors("mapping memory"):
        mapped = _map(queue := _idle_queue(device), memory.handle, 1)
        content = (ctypes.c_char * memory.capacity).from_address(mapped.ctypes.data)
        _unmap(queue, mapped)
    return memoryview(content)


def may_lend(device: Device, nbytes: int) -> bool:
    has_room = sum(_on_loan.copy().values()) + nbytes <= device.info.global_memory // _SHARE_OF_MEMORY
    return has_room and maps_in_place(device)


class _Loan(KeptInChild):
    """The base of a lent array and of all its views. The buffer goes back to its pool after them."""

    def __init__(self, device: Device, lease: Lease, nbytes: int) -> None:
        self._queue, self._lease, self._lists = _idle_queue(device), lease, (_on_loan, private_in_children)
        self._mapped = mapped = _map(self._queue, lease.memory.handle, nbytes)
        self.__array_interface__ = mapped.__array_interface__
        _on_loan[address := mapped.ctypes.data] = nbytes
        # What starts within a page lies on the heap, which a forked child gets a copy of anyway.
        if not device.info.is_cpu and address % mmap.PAGESIZE == 0:
            private_in_children[address] = mapped.data

    def __del__(self) -> None:  # type: ignore[override]
        with suppress(AttributeError, TypeError, cl.Error):  # it was never mapped, or Python is ending
            if is_forked():
                super().__del__()
                return
            for listed in self._lists:
                listed.pop(self._mapped.ctypes.data, None)
            _unmap(self._queue, self._mapped)


def lend(device: Device, lease: Lease, nbytes: int) -> Array:
    """Its bytes, which are the caller's own. Every command that uses the buffer must have ended."""
    with driver_errors("mapping an output"):
        return np.asarray(_Loan(device, lease, nbytes))
