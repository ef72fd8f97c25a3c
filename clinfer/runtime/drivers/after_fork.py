"""Keeps a forked child out of the driver.

The child shares the parent's connection to the device. Were it to release what it inherited, or to run the
driver's exit code, it would free what the parent still uses: NVIDIA's driver then gives wrong answers.
"""

import ctypes
import mmap
import os
import threading
from functools import cache

_kept: list[object] = []  # empty except in a child
# The driver's memory that users hold as arrays, by address. A child would share it with its parent.
private_in_children: dict[int, memoryview] = {}
_snapshots: dict[int, dict[int, bytes]] = {}  # of that memory, for each thread that is forking
_MAP_FIXED = 0x10


class KeptInChild:
    """For whatever owns objects of the driver. In a child it never dies, and so never releases them."""

    __slots__ = ()

    def __del__(self, kept: list[object] = _kept) -> None:  # the module's names may be gone by then
        if kept:
            kept.append(self)


def _skip_exit_handlers() -> None:
    """C's handlers run last to first, after Python has finished: flush, and leave with the given status."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's, which NVIDIA's driver needs anyway
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


@cache  # a grandchild inherits both changes
def _shield() -> None:
    _kept.append(None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))
    _skip_exit_handlers()


def _take_snapshots() -> None:
    regions = private_in_children.copy().items()
    _snapshots[threading.get_ident()] = {address: bytes(content) for address, content in regions}


def _drop_snapshots() -> dict[int, bytes]:
    return _snapshots.pop(threading.get_ident(), {})


def _make_private() -> None:
    """Put ordinary memory in the place of the driver's."""
    remap = ctypes.CDLL(None).mmap
    remap.restype = ctypes.c_void_p
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for address, content in _drop_snapshots().items():
        place = ctypes.c_void_p(address)
        if remap(place, ctypes.c_size_t(len(content)), access, flags, -1, ctypes.c_long(0)) != address:
            os.write(2, b"clinfer: no memory for the outputs that this process inherited\n")
            os.abort()
        ctypes.memmove(place, content, len(content))
    private_in_children.clear()


@cache
def shield_children() -> None:
    """Call it when the drivers start."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_shield)
        os.register_at_fork(
            before=_take_snapshots, after_in_parent=_drop_snapshots, after_in_child=_make_private
        )
