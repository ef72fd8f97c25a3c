"""Makes Ctrl-C end a command at any moment, with status 130 and in silence."""

import _thread
import signal
import sys
import time
from types import FrameType, TracebackType
from typing import TYPE_CHECKING

from clinfer.cli.failures import exit_status
from clinfer.cli.lifetime import INTERRUPTED, leave

if TYPE_CHECKING:
    from sys import UnraisableHookArgs

_DELAY = 0.01
# Compiled modules swallow an exception that interrupts their import, or print it, or crash.
_DEAF_FUNCTIONS = ("_find_and_load", "_on_unraisable")
_earlier_hook = sys.excepthook
_was_pressed = False


def _press_again(main_thread: int) -> None:
    time.sleep(_DELAY)
    if sys.platform == "win32":
        _thread.interrupt_main()
    else:
        signal.pthread_kill(main_thread, signal.SIGINT)


def _postpone() -> None:
    _thread.start_new_thread(_press_again, (_thread.get_ident(),))


def _interrupt(_: int, frame: FrameType | None) -> None:
    global _was_pressed
    _was_pressed = True
    callers = set()
    while frame:
        callers.add(frame.f_code.co_name)
        frame = frame.f_back
    if exit_status.__name__ not in callers:  # the command has yet to begin, or is over
        leave(INTERRUPTED)
    if callers.isdisjoint(_DEAF_FUNCTIONS):
        raise KeyboardInterrupt
    _postpone()


def _on_unraisable(failure: "UnraisableHookArgs") -> None:
    """A finaliser cannot raise it."""
    if issubclass(failure.exc_type, KeyboardInterrupt):
        _postpone()
    elif not _was_pressed:  # after it, objects may be half made
        sys.__unraisablehook__(failure)


def _on_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if issubclass(kind, KeyboardInterrupt):
        leave(INTERRUPTED)
    _earlier_hook(kind, error, trace)


def raise_on_ctrl_c() -> None:
    """So that the command can tidy up, or keep what it has found."""
    sys.excepthook, sys.unraisablehook = _on_uncaught, _on_unraisable
    signal.signal(signal.SIGINT, _interrupt)
