"""Keeps a driver from the failures that it answers with a crash or a hang."""

import ctypes
import mmap
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from clinfer.errors import DeviceError


def require_memory(mebibytes: int, doing: str) -> None:
    """Drivers do not check their allocations. This one touches no page, and meets the same limits."""
    try:
        mmap.mmap(-1, mebibytes << 20, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise DeviceError(f"out of host memory: {doing} needs another {mebibytes} MiB") from None


@contextmanager
def keeping_ctrl_c() -> Iterator[None]:
    """PoCL's LLVM takes the signal as it starts. One press would spoil a compile, and two would kill."""
    if sys.platform == "win32":
        yield
        return
    sigaction, handler = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(256)
    sigaction(signal.SIGINT, None, handler)
    try:
        yield
    finally:
        sigaction(signal.SIGINT, handler, None)


@contextmanager
def children_deaf_to_ctrl_c() -> Iterator[None]:
    """A terminal's Ctrl-C also reaches the linker that PoCL starts, and PoCL aborts if that fails."""
    if sys.platform == "win32":
        yield
        return
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
