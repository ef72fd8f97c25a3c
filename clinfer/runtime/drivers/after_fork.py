"""Keeps a forked child out of the driver.

The child shares the parent's connection to the device. Were it to release what it inherited, or to run the
driver's exit code, it would free what the parent still uses: NVIDIA's driver then gives wrong answers.
"""

import ctypes
import os
from functools import cache

_kept: list[object] = []  # empty except in a child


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


@cache
def shield_children() -> None:
    """Call it when the drivers start."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_shield)
