"""What must hold for the process before and after a driver starts in it."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from clinfer.cache import drivers
from clinfer.cache.store import Store
from clinfer.errors import DeviceError

_driver_process: int | None = None
_forked = False
_YOUNG_OBJECTS = 50_000
# Set on a thread whose runs overlap others, while other work fills the cores. It then copies alone, and does
# not spin: both would cost that work a core, to save a latency that the overlap hides.
spares_cores = ContextVar("spares_cores", default=False)


def before_drivers_start() -> None:
    global _driver_process
    if not drivers.is_settled():
        # No session has said which cache it uses. Listing devices is no reason to create one.
        store = Store()
        drivers.settle(store if os.path.isdir(store.drivers) else None)
    _driver_process = os.getpid()


def _note_fork() -> None:
    global _forked
    _forked = _driver_process is not None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Loading and planning make many objects and little garbage, and a collection stops every thread."""
    usual = gc.get_threshold()[0]
    is_ours = 0 < usual < _YOUNG_OBJECTS  # or another thread has raised it, and will lower it
    try:
        if is_ours:
            gc.set_threshold(_YOUNG_OBJECTS)
        yield
    finally:
        if is_ours:
            gc.set_threshold(usual)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def can_start_python() -> bool:
    """In a program that embeds Python, `sys.executable` may be that program."""
    return os.path.basename(sys.executable or "").lower().startswith("python")


def may_still_fork() -> bool:
    """Whether a child that was forked now could use OpenCL."""
    return hasattr(os, "fork") and _driver_process is None


def is_forked() -> bool:
    return _forked


def require_unforked() -> None:
    """A driver's threads do not survive a fork, so a call in the child would wait for ever."""
    if _forked:
        raise DeviceError(
            "OpenCL cannot be used after a fork from a process that had started it: fork before any "
            "session's first run, or start children with multiprocessing's 'spawn' method"
        )
