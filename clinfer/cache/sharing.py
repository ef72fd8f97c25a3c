"""What processes that share a cache must respect: files that one has mapped, and folders that one uses."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MARKER = "in-use"  # on Windows, where a file that is open cannot be deleted
_held: dict[Path, int] = {}


def open_movable(path: str, flags: int) -> int:
    """An opener for reading. On Windows it lets others rename the file while it is mapped."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        share_all = 7
        handle = _winapi.CreateFile(
            os.fspath(path), _winapi.GENERIC_READ, share_all, 0, _winapi.OPEN_EXISTING, 0, 0
        )
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)
    return os.open(path, flags)


def hold(folder: Path) -> None:
    """Tell other processes that this one uses the folder, until it ends."""
    with suppress(OSError):  # some file systems have no locks
        if sys.platform == "win32":
            _held[folder] = os.open(folder / MARKER, os.O_CREAT | os.O_RDONLY)
        else:
            import fcntl

            _held[folder] = os.open(folder, os.O_RDONLY)
            fcntl.flock(_held[folder], fcntl.LOCK_SH)


@contextmanager
def alone_in(folder: Path) -> Iterator[bool]:
    """Whether no other process holds the folder. Except on Windows, none can begin to meanwhile."""
    own, descriptor, is_alone = _held.pop(folder, None), None, True
    if own is not None:
        os.close(own)
    try:
        if sys.platform == "win32":
            (folder / MARKER).unlink()
        else:
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        is_alone = not isinstance(error, PermissionError if sys.platform == "win32" else BlockingIOError)
    try:
        yield is_alone
    finally:
        if descriptor is not None:
            os.close(descriptor)
        if own is not None:
            hold(folder)
