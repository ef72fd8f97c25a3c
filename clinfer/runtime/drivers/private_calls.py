"""pyopencl's private calls, which are quicker. Where one is gone, its public counterpart serves."""

import ctypes
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import pyopencl as cl

Program = Any  # `pyopencl.Program`, or the class beneath it
_private = vars(getattr(cl, "_cl", cl))


class RefusedError(Exception):
    """The compiler's error, with its log."""


def _build(context: cl.Context, options: bytes, *content: Any) -> Program:
    """`pyopencl.Program` has a cache of its own, and takes further options from the environment."""
    bare = _private.get("_Program")
    if bare is None or not hasattr(bare, "_build"):
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return cl.Program(context, *content).build(options.decode())
    program = bare(context, *content)
    try:
        program._build(options)
    except cl.Error as error:
        log = program.get_build_info(context.devices[0], cl.program_build_info.LOG)
        raise RefusedError(f"{error}\n{log}") from None
    except MemoryError:  # it passed through the driver and left the program locked, so releasing would hang
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(program))
        raise
    return program


def build_program(context: cl.Context, options: bytes, content: str | bytes) -> Program:
    """From source text, or from a binary."""
    try:
        return _build(
            context, options, *([content] if isinstance(content, str) else [context.devices, [content]])
        )
    except cl.Error as error:
        raise RefusedError(str(error)) from None


def write_buffer(queue: cl.CommandQueue, buffer: Any, data: Any, offset: int) -> cl.Event:
    if call := _private.get("_enqueue_write_buffer"):
        return cast(cl.Event, call(queue, buffer, data, offset, None, False))
    return cl.enqueue_copy(queue, buffer, data, dst_offset=offset, is_blocking=False)


def read_buffer(queue: cl.CommandQueue, buffer: Any, data: Any, offset: int) -> cl.Event:
    if call := _private.get("_enqueue_read_buffer"):
        return cast(cl.Event, call(queue, buffer, data, offset, None, False))
    return cl.enqueue_copy(queue, data, buffer, src_offset=offset, is_blocking=False)


def copy_buffer(
    queue: cl.CommandQueue, source: Any, target: Any, nbytes: int, skip: int, offset: int
) -> cl.Event:
    if call := _private.get("_enqueue_copy_buffer"):
        return cast(cl.Event, call(queue, source, target, nbytes, skip, offset))
    return cl.enqueue_copy(queue, target, source, byte_count=nbytes, src_offset=skip, dst_offset=offset)


def scalar_setter(kernel: cl.Kernel, index: int, content: memoryview) -> Callable[[], None]:
    """`Kernel.set_arg` first tries every other kind of argument, each by a C++ exception."""
    return partial(getattr(kernel, "_set_arg_buf", kernel.set_arg), index, content)
