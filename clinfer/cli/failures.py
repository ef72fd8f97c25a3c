"""Turns whatever ends a command into a short message and an exit status."""

import errno
import os
import re
import sys
from collections.abc import Callable

from clinfer.cli.lifetime import INTERRUPTED
from clinfer.cli.terminal import tell
from clinfer.errors import ClinferError, DeviceError

_BROKEN_PIPE = 141  # what a shell reports for SIGPIPE


def _explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, ClinferError):
        return str(error), error.exit_status
    if isinstance(error, MemoryError):
        message = f"out of host memory: {error}" if str(error) else "out of host memory"
    elif isinstance(error, ImportError) and re.search(
        "failed to map segment|cannot map zero-fill", str(error)
    ):
        message = f"out of host memory: {str(error).strip().splitlines()[-1]}"
    elif isinstance(error, RuntimeError) and str(error) == "can't start new thread":
        message = "the system allows no further thread, for lack of memory or by a limit on processes"
    elif isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    else:
        message = f"a fault in clinfer ({type(error).__name__}: {error}); CLINFER_DEBUG=1 shows where"
    return message, DeviceError.exit_status


def _follows_ctrl_c(error: BaseException | None) -> bool:
    """Interrupted code may fail as it unwinds, as when it releases a lock that it had yet to take."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _drop_output() -> None:
    """Otherwise Python tries to flush it again at exit, and complains."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _flush() -> None:
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        _drop_output()
        raise


def exit_status(command: Callable[[], object]) -> int | str | None:
    try:
        try:
            command()
        finally:
            _flush()
    except SystemExit as end:
        # Typer ends with 1 when the reader has gone, and here 1 means a mismatch.
        return _BROKEN_PIPE if isinstance(end.__context__, BrokenPipeError) else end.code
    except BrokenPipeError:
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if _follows_ctrl_c(error):
            return INTERRUPTED
        if (
            sys.platform == "win32"
            and getattr(error, "errno", 0) == errno.EINVAL
            and not getattr(error, "filename", "")
        ):
            _drop_output()  # its word for a broken pipe
            return _BROKEN_PIPE
        if os.environ.get("CLINFER_DEBUG"):
            raise
        message, status = _explain(error)
        for line in f"error: {message}".split("\n"):
            tell(line)
        return status
    return 0
