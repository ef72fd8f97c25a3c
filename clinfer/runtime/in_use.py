"""Keeps alive what queued commands read and write, whatever becomes of the code that enqueued them.

A CPU driver works on the host's own memory, and does not count its references. So a thing is held before the
first command that uses it, and let go only once the queue is known to have passed the last. An exception at
any moment can then delay its release, and never hasten it.
"""

import atexit
import ctypes
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import cast

import pyopencl as cl

from clinfer.cache.drivers import remove_scratch
from clinfer.runtime.process import is_forked

_NAP = 0.002
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
_unfinished: set["InUse"] = set()
before_exit: list[Callable[[], None]] = []  # these end what might enqueue more


def is_pending(event: cl.Event) -> bool:
    return cast(int, event.get_info(_STATUS)) > 0  # 0 is complete, and below it are errors


class InUse:
    """What some commands of one queue use. They count as abandoned when `owner` is gone."""

    def __init__(self, queue: cl.CommandQueue, owner: object) -> None:
        _guard_exit()
        self._queue, self._owner = queue, weakref.ref(owner)
        self._end: cl.Event | None = None
        self.held: dict[int, object] = {}

    def hold(self, thing: object) -> None:
        self.held[id(thing)] = thing
        _unfinished.add(self)

    def release(self) -> None:
        """Call it once the commands are complete."""
        _unfinished.discard(self)
        self.held, self._end = {}, None

    def abandon(self) -> None:
        """No more commands follow, and nobody will wait for them."""
        if self._end is None:
            with suppress(cl.Error):  # a queue that takes no marker may still be working, so all stays held
                self._end = cl.enqueue_marker(self._queue)
                self._queue.flush()

    def is_lingering(self) -> bool:
        """Whether abandoned commands are still under way. If they have ended, this releases."""
        if self._owner() is None:
            self.abandon()
        if (end := self._end) is None:
            return False
        with suppress(cl.Error):
            if is_pending(end):
                return True
        self.release()
        return False


def release_finished() -> bool:
    """Returns whether the device is still busy with an abandoned run."""
    return sum(in_use.is_lingering() for in_use in _unfinished.copy()) > 0


def abandon_all() -> bool:
    """For the end of the process. Returns whether the device is still busy."""
    for in_use in _unfinished.copy():
        in_use.abandon()
    return release_finished()


class _Farewell:
    """`atexit` drops it once every handler has run, since those may still use a session."""

    def __del__(self) -> None:
        if not is_forked():
            for stop in before_exit:
                stop()
            while abandon_all():
                time.sleep(_NAP)
            remove_scratch()


@cache
def _guard_exit() -> None:
    atexit.unregister(remove_scratch)  # a busy PoCL aborts if its files vanish
    atexit.register(id, _Farewell())
    # Ctrl-C may end that wait, and the interpreter then frees all that is not leaked.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_unfinished))
