"""Keeps a forked child out of the driver.

The child shares the parent's connection to the device. Were it to release what it inherited, or to run the
driver's exit code, it would free what the parent still uses: NVIDIA's driver then gives wrong answers.
"""

import ctypes
import os
from functools import cache

from pyopencl import _cl

_DEALLOCATOR = 52  # Py_tp_dealloc
_WORDS_SEARCHED = 16  # of a type object


def _keep_opencl_objects() -> None:
    """Swaps the deallocator of pyopencl's classes for a function that revives the object."""
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
        ("PyType_GetSlot", ctypes.pythonapi)
    )
    revive = ctypes.cast(ctypes.pythonapi.Py_IncRef, ctypes.c_void_p).value
    for wrapper in vars(_cl).values():
        if type(wrapper) is type(_cl.Context):
            words = (ctypes.c_void_p * _WORDS_SEARCHED).from_address(id(wrapper))
            words[list(words).index(get_slot(wrapper, _DEALLOCATOR))] = revive


def _skip_exit_handlers() -> None:
    """C's handlers run last to first, after Python has finished: flush, and leave with the given status."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's, which NVIDIA's driver needs anyway
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


@cache  # a grandchild inherits both changes
def _shield() -> None:
    _keep_opencl_objects()
    _skip_exit_handlers()


@cache
def shield_children() -> None:
    """Call it when the drivers start."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_shield)
