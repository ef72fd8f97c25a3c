"""What processes that share a cache must respect: files that one has mapped, and folders that one uses."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MARKER = "in-use"  # on Windows, where a file that is open cannot be deleted
_IN_USE = PermissionError if sys.platform == "win32" else BlockingIOError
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
            _held[folder] = os.open(folder / _MARKER, os.O_CREAT | os.O_RDONLY)
        else:
            import fcntl

            _held[folder] = os.open(folder, os.O_RDONLY)
            fcntl.flock(_held[folder], fcntl.LOCK_SH)


def release(folder: Path) -> bool:
    """Whether this process held it."""
    if (descriptor := _held.pop(folder, None)) is not None:
        os.close(descriptor)
    return descriptor is not None


@contextmanager
def alone_in(folder: Path, *, if_unknown: bool = True) -> Iterator[bool]:
    """Whether no other process holds the folder. Except on Windows, none can begin to meanwhile."""
    was_held, descriptor, is_alone = release(folder), None, True
    try:
        if sys.platform == "win32":
            (folder / _MARKER).unlink(missing_ok=True)
        else:
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except _IN_USE:
        is_alone = False
    except OSError:
        is_alone = if_unknown
    try:
        yield is_alone
    finally:
        if descriptor is not None:
            os.close(descriptor)
        if was_held:
            hold(folder)
