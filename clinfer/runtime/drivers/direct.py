"""Calls into the OpenCL loader beneath pyopencl, for slow ones during which it would stop other threads."""

import ctypes
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import pyopencl as cl

from clinfer.runtime.drivers.private_calls import Program


def loader_path() -> str:
    """Except on Windows, pyopencl's module also offers the symbols of the loader that it links."""
    module = Path(str(sys.modules[cl.Context.__module__].__file__))
    if sys.platform == "win32":  # its wheel has a loader under a name of its own
        return str(next(module.parent.with_name("pyopencl.libs").glob("opencl*.dll"), "OpenCL.dll"))
    return str(module)


@cache
def entry_point(name: str) -> Any:
    """The function in the loader that pyopencl is linked to; None where the platform cannot find it."""
    try:
        return getattr(ctypes.CDLL(loader_path()), name)
    except (OSError, AttributeError):
        return None


def device_fact(device: cl.Device, name: int) -> bytes:
    """For a vendor's query that pyopencl does not know. Empty if there is no answer."""
    answer, size = ctypes.create_string_buffer(256), ctypes.c_size_t()
    ask, address = entry_point("clGetDeviceInfo"), getattr(device, "int_ptr", None)
    if (
        ask
        and address
        and not ask(ctypes.c_void_p(address), name, ctypes.c_size_t(256), answer, ctypes.byref(size))
    ):
        return answer.raw[: size.value]
    return b""


def start_drivers() -> None:
    """Listing the platforms loads their drivers. pyopencl then asks again, and reports any failure."""
    if list_platforms := entry_point("clGetPlatformIDs"):
        list_platforms(0, None, ctypes.byref(ctypes.c_uint32()))


def open_context(device: cl.Device) -> cl.Context:
    create = entry_point("clCreateContext")
    if create and (address := getattr(device, "int_ptr", None)):
        create.restype = ctypes.c_void_p
        if context := create(None, 1, ctypes.byref(ctypes.c_void_p(address)), None, None, None):
            return cl.Context.from_int_ptr(context, retain=False)
    return cl.Context([device])  # which also reports a failure properly


def wait_for_event(event: cl.Event) -> None:
    """For a thread that Python's exit may kill: inside pyopencl, that aborts the process. Reports nothing."""
    if wait := entry_point("clWaitForEvents"):
        wait(1, ctypes.byref(ctypes.c_void_p(event.int_ptr)))
    else:
        with suppress(cl.Error):
            event.wait()


def generate_code(program: Program) -> None:
    """PoCL makes machine code when asked for a binary's size. Through ctypes, other threads go on running."""
    if ask := entry_point("clGetProgramInfo"):  # otherwise the code is made on first need
        size = ctypes.c_size_t()
        room = ctypes.c_size_t(ctypes.sizeof(size))
        ask(
            ctypes.c_void_p(program.int_ptr),
            int(cl.program_info.BINARY_SIZES),
            room,
            ctypes.byref(size),
            None,
        )
