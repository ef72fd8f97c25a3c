"""Device memory that outlives a plan: scratch arenas, and pooled buffers for tensors."""

import itertools
from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache
from math import inf, prod
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clinfer.plan.plan import ALIGNMENT, Allocation, count_parts, part_bytes
from clinfer.runtime.devices import Device, driver_errors
from clinfer.runtime.drivers.after_fork import KeptInChild

Array = NDArray[Any]
Span = tuple[cl.Buffer | cl.Image, int, slice]  # a buffer, an offset in it, and which bytes of a transfer
LEAST_SHARED = 16 << 20  # bytes of an output that is lent and not copied, on a device with `zero_copy`
_MOST_IDLE_BYTES = 32 << 20
_MOST_IDLE_BUFFERS = 8192  # of one size
_ROOMY_SIZES = (16 << 10, 64 << 10, 256 << 10)
_serials = itertools.count()


class Memory(KeptInChild):
    """A buffer or an image. Kernels remember its serial number, which does not keep it alive."""

    __slots__ = ("address", "capacity", "handle", "host", "serial")

    def __init__(self, handle: cl.Buffer | cl.Image, capacity: int) -> None:
        self.handle, self.capacity, self.serial = handle, capacity, next(_serials)
        self.host: memoryview | None = None  # its bytes and their address, once `host_bytes` has found them
        self.address = 0

    def spans(self, offset: int, nbytes: int) -> Iterable[Span]:
        return ((self.handle, offset, slice(0, nbytes)),)


class SplitMemory(Memory):
    """Several buffers, for a tensor that exceeds one allocation. Its own handle is the first's."""

    __slots__ = ("_step", "parts")

    def __init__(self, device: Device, nbytes: int) -> None:
        self._step = step = part_bytes(device.info.max_allocation)
        starts = range(0, count_parts(nbytes - ALIGNMENT, step) * step, step)
        self.parts = [new_buffer(device, min(nbytes - start, step + ALIGNMENT), 0) for start in starts]
        super().__init__(self.parts[0].handle, nbytes)

    def spans(self, offset: int, nbytes: int) -> Iterable[Span]:
        for index, part in enumerate(self.parts):
            start = index * self._step - offset
            end = nbytes if part is self.parts[-1] else min(start + self._step, nbytes)
            if max(start, 0) < end:
                yield part.handle, max(-start, 0), slice(max(start, 0), end)


@lru_cache(1024)
def size_class(nbytes: int) -> int:
    """With room to grow: up to a half more for a small buffer, and an eighth for a large one."""
    step = 1 << max(nbytes.bit_length() - (2 if nbytes < 16 << 20 else 4), 8)
    return -(-nbytes // step) * step


def new_buffer(device: Device, needed: int, wanted: int, is_mappable: bool = False) -> Memory:
    nbytes = max(min(wanted, device.info.max_allocation), needed)
    at_once = cl.mem_flags.ALLOC_HOST_PTR if is_mappable or device.info.quirks.runs_on_host_threads else 0
    with driver_errors("allocating memory"):
        return Memory(cl.Buffer(device.context, cl.mem_flags.READ_WRITE | at_once, nbytes), nbytes)


class Arena:
    """The scratch memory of one run in flight. Every plan uses it, so it grows to the largest need."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.slots: dict[object, Memory] = {}

    def take(self, slot: object, allocation: Allocation, nbytes: int) -> Memory:
        """A first allocation is exact, since most programs repeat their shapes."""
        if (memory := self.slots.get(slot)) is None or memory.capacity < nbytes:
            wanted = nbytes if memory is None else size_class(nbytes)
            del memory  # so that the old and the new are not held together
            self.slots.pop(slot, None)
            memory = self.slots[slot] = self._allocate(allocation, nbytes, wanted)
        return memory

    def _allocate(self, allocation: Allocation, needed: int, wanted: int) -> Memory:
        device, access = self._device, cl.mem_flags.READ_WRITE
        if allocation.role == "activations":
            return new_buffer(device, needed, wanted)
        with driver_errors("allocating memory"):
            if allocation.role == "flags":
                zeros = bytes(wanted)
                return Memory(
                    cl.Buffer(device.context, access | cl.mem_flags.COPY_HOST_PTR, hostbuf=zeros), wanted
                )
            channel = cl.channel_type.HALF_FLOAT if allocation.itemsize == 2 else cl.channel_type.FLOAT
            texel = cl.ImageFormat(cl.channel_order.RGBA, channel)
            row = 4 * allocation.width * allocation.itemsize
            height = max(min(wanted // row, device.info.image_height), needed // row)
            return Memory(
                cl.create_image(device.context, access, texel, (allocation.width, height)), height * row
            )


class Lease:
    """A pool's buffer, which goes back when the last tensor in it is dropped."""

    __slots__ = ("_idle", "memory")

    def __init__(self, memory: Memory, idle: list[Memory]) -> None:
        self.memory, self._idle = memory, idle

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self._idle.append(self.memory)
        except AttributeError:  # Ctrl-C came before `__init__`
            pass


class Pool:
    """Serves one queue, whose order makes it safe to reuse a buffer that earlier commands still read."""

    def __init__(self, device: Device, zero_copy: bool = False) -> None:
        self._device = device
        self.is_hosted = zero_copy and device.info.quirks.runs_on_host_threads
        self.least_shared = LEAST_SHARED if zero_copy else inf
        self._idle: dict[int, list[Memory]] = {}
        self._used: set[int] = set()
        self._has_grown = False

    def _size_for(self, nbytes: int) -> int:
        """A cache that is fed back outgrows many buffers at once, and the host's unused pages are free."""
        if self.is_hosted and _ROOMY_SIZES[0] // 4 < nbytes <= _ROOMY_SIZES[-1]:
            return _ROOMY_SIZES[bisect_left(_ROOMY_SIZES, nbytes)]
        return size_class(nbytes)

    def take(self, nbytes: int) -> Lease:
        if nbytes > self._device.info.max_allocation:
            return Lease(SplitMemory(self._device, nbytes), [])
        size = self._size_for(nbytes)
        idle = self._idle.setdefault(size, [])
        self._used.add(size)
        if idle and idle[-1].capacity >= nbytes:
            return Lease(idle.pop(), idle)
        self._has_grown = True
        return Lease(new_buffer(self._device, nbytes, size, size >= self.least_shared), idle)

    def trim(self) -> None:
        """After a run that allocated, free the sizes that it had no use for."""
        if self._has_grown:
            unused = self._idle.keys() - self._used
            if sum(size * len(self._idle[size]) for size in unused) > _MOST_IDLE_BYTES:
                for size in unused:
                    self._idle.pop(size).clear()
            for idle in self._idle.values():
                del idle[_MOST_IDLE_BUFFERS:]
        self._used, self._has_grown = set(), False

    def clear(self) -> None:
        for idle in self._idle.values():
            idle.clear()
        self._idle.clear()


class RunTensor:
    """A dense tensor of a run in progress: on the host, on the device, or both. Nothing writes to it."""

    __slots__ = ("dtype", "host", "is_private", "lease", "nbytes", "origin", "shape")

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        host: Array | None = None,
        lease: Lease | None = None,
        origin: object = None,
    ) -> None:
        self.shape, self.dtype, self.host, self.lease = shape, dtype, host, lease
        self.nbytes = prod(shape) * dtype.itemsize
        self.origin = origin  # what planning may know of it
        self.is_private = False  # `host` was downloaded for it, and nobody else has that array

    def reshaped(self, shape: tuple[int, ...], origin: object = None) -> "RunTensor":
        return RunTensor(
            shape, self.dtype, None if self.host is None else self.host.reshape(shape), self.lease, origin
        )
