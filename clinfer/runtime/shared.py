"""On a device that shares the host's memory, gives callers an output in the buffer that kernels wrote.

Where kernels run on the host's threads, such an array is also read where it lies if it is fed back.

The driver allocates that buffer (`ALLOC_HOST_PTR`), as Intel and Arm both advise. The host's own memory
(`USE_HOST_PTR`) is copied by Mali's driver, and by Intel's unless it starts on a page.
"""

import ctypes
import math
import mmap
import time
from functools import cache
from typing import Any, cast

import numpy as np
import pyopencl as cl

from clinfer.plan.plan import footprint
from clinfer.runtime.devices import Device, driver_errors
from clinfer.runtime.drivers.after_fork import KeptInChild, private_in_children
from clinfer.runtime.memory import Array, Lease, Memory, RunTensor
from clinfer.runtime.process import is_forked

_TRIED_BYTES, _TRIES = 8 << 20, 4
_SHARE_OF_MEMORY = 4  # callers may hold this part of the device's; further outputs are copies
_MOST_LOANS = 1024  # a caller that keeps every output is better served by copies
_BYTES: dict[str, object] = {"typestr": "|u1", "version": 3}
_on_loan: dict[int, tuple[Device, Lease, int]] = {}  # with their bytes, by address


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
    if memory.host is None:
        with driver_errors("mapping memory"):
            mapped = _map(queue := _idle_queue(device), memory.handle, 1)
            memory.address = mapped.ctypes.data
            _unmap(queue, mapped)
        memory.host = memoryview((ctypes.c_char * memory.capacity).from_address(memory.address))
    return memory.host


def room_for_loans(device: Device) -> int:
    """In bytes."""
    if len(_on_loan) >= _MOST_LOANS or not maps_in_place(device):
        return 0
    return device.info.global_memory // _SHARE_OF_MEMORY - sum([x[2] for x in _on_loan.copy().values()])


class _Loan(KeptInChild):
    """The base of a lent array and of all its views. The buffer goes back to its pool after them."""

    def __init__(self, device: Device, lease: Lease, nbytes: int) -> None:
        self._lease, self._lists, self._queue = lease, (_on_loan, private_in_children), None
        if device.info.quirks.runs_on_host_threads:
            host_bytes(device, lease.memory)
            address = lease.memory.address
        else:
            with driver_errors("mapping an output"):
                self._queue = _idle_queue(device)
                self._mapped = _map(self._queue, lease.memory.handle, nbytes)
            address = self._mapped.ctypes.data
            # What starts within a page lies on the heap, which a forked child gets a copy of anyway.
            if not device.info.is_cpu and address % mmap.PAGESIZE == 0:
                private_in_children[address] = self._mapped.data
        self.__array_interface__ = _BYTES | {"data": (address, False), "shape": (nbytes,)}
        self._address, _on_loan[address] = address, (device, lease, nbytes)

    def __del__(self) -> None:  # type: ignore[override]
        try:
            if is_forked():
                super().__del__()
                return
            for listed in self._lists:
                listed.pop(self._address, None)
            if self._queue is not None:
                _unmap(self._queue, self._mapped)
        except (AttributeError, TypeError, cl.Error):  # it was never mapped, or Python is ending
            pass


def lend(device: Device, lease: Lease, tensor: RunTensor) -> Array:
    """The caller's own. Every command that uses the buffer must have ended."""
    return np.ndarray(tensor.shape, tensor.dtype, np.asarray(_Loan(device, lease, tensor.nbytes)))


def holding(device: Device, array: Array) -> Lease | None:
    """The lent buffer that starts with this array, if kernels can read it there."""
    if not (_on_loan and array.base is not None and array.flags.c_contiguous):
        return None
    lender, lease, _ = _on_loan.get(array.ctypes.data, (None, None, 0))
    if lease and lender is device and footprint(array.nbytes, array.itemsize) <= lease.memory.capacity:
        return lease
    return None
