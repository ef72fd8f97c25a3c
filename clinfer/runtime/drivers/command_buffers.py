"""Launches that are recorded once and then enqueued in one call, through `cl_khr_command_buffer`."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any

import pyopencl as cl

from clinfer.runtime.drivers.after_fork import KeptInChild
from clinfer.runtime.drivers.direct import entry_point
from clinfer.runtime.drivers.eventless import Step
from clinfer.runtime.process import is_forked

EXTENSION = "cl_khr_command_buffer"
# Its provisional revisions changed the calls that record transfers, but not these five.
_OLDEST, _NEWEST = (0, 9, 0), (1, 0, 0)
_SIGNATURES = {
    "clCreateCommandBufferKHR": (c_void_p, c_uint32, *[c_void_p] * 3),
    "clCommandNDRangeKernelKHR": (
        c_int32,
        *[c_void_p] * 4,
        c_uint32,
        *[c_void_p] * 3,
        c_uint32,
        *[c_void_p] * 3,
    ),
    "clFinalizeCommandBufferKHR": (c_int32, c_void_p),
    "clEnqueueCommandBufferKHR": (c_int32, c_uint32, c_void_p, c_void_p, c_uint32, c_void_p, c_void_p),
    "clReleaseCommandBufferKHR": (c_int32, c_void_p),
}


def revision(device: cl.Device) -> tuple[int, int, int] | None:
    """None if the driver lacks the extension, or does not say."""
    if EXTENSION not in device.extensions.split():
        return None
    try:
        packed = next((x.version for x in device.extensions_with_version if x.name == EXTENSION), None)
    except (cl.Error, AttributeError):  # before OpenCL 3
        return None
    return None if packed is None else (packed >> 22, packed >> 12 & 0x3FF, packed & 0xFFF)


def _functions(device: cl.Device) -> list[Any]:
    """In the order of `_SIGNATURES`; none unless all can be called."""
    find, found = entry_point("clGetExtensionFunctionAddressForPlatform"), revision(device)
    if find is None or found is None or not _OLDEST <= found <= _NEWEST:
        return []
    find.restype = c_void_p
    addresses = [find(c_void_p(device.platform.int_ptr), name.encode()) for name in _SIGNATURES]
    typed = (ctypes.CFUNCTYPE(*types)(at) for at, types in zip(addresses, _SIGNATURES.values()))
    return list(typed) if all(addresses) else []


class CommandBuffer(KeptInChild):
    """It keeps the arguments that its kernels had when they were recorded."""

    def __init__(self, queue: cl.CommandQueue, steps: Sequence[Step]) -> None:
        self.is_whole, self._owners = False, (queue, list(steps))
        if not (functions := _functions(queue.device)):
            return
        create, record, finalize, self._enqueue, release = functions
        self._handle = handle = create(1, byref(c_void_p(queue.int_ptr)), None, byref(c_int32()))
        if not handle:
            return
        weakref.finalize(self, lambda: is_forked() or release(handle)).atexit = False
        earlier = None  # in early revisions, only sync points keep commands in order
        for kernel, grid, group in steps:
            sizes, point = [(c_size_t * len(grid))(*x) for x in (grid, group)], c_uint32()
            waits = (0, None) if earlier is None else (1, byref(earlier))
            if record(
                handle, None, None, kernel.int_ptr, len(grid), None, *sizes, *waits, byref(point), None
            ):
                return
            earlier = point
        self.is_whole = not finalize(handle)

    def enqueue(self) -> cl.Event | None:
        """None if the driver refuses, as it may while it still counts the last run as pending."""
        event = c_void_p()
        if self._enqueue(0, None, self._handle, 0, None, byref(event)) or not event.value:
            return None
        return cl.Event.from_int_ptr(event.value, retain=False)
