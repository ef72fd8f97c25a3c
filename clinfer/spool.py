"""Moves large arrays that are seldom read, such as a model's raw weights, to unnamed temporary files.

The model's own file cannot serve: its owner may rewrite it while a session is open.
"""

import errno
import mmap
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clinfer import paging

_ON_DISK = "/var/tmp"  # many systems keep /tmp in memory
_LEAST_SPOOLED = 64 << 10
_LARGEST_GROWTH = 1 << 30


def _folder() -> str:
    is_preferred = "TMPDIR" not in os.environ and os.access(_ON_DISK, os.W_OK)
    return _ON_DISK if is_preferred else tempfile.gettempdir()


def _has_room(folder: str, nbytes: int) -> bool:
    """With as much again to spare. Passing `ulimit -f` would raise a signal, which compilers catch."""
    if sys.platform != "win32":
        import resource

        if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < nbytes:
            return False
    return shutil.disk_usage(folder).free >= 2 * nbytes


class SpoolFile:
    """Zeros, until arrays are put in. It lasts as long as any view of it, and takes two file descriptors."""

    def __init__(self, nbytes: int) -> None:
        if not _has_room(folder := _folder(), nbytes):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._file = tempfile.TemporaryFile(prefix="clinfer-", dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(nbytes)
        self.base = mmap.mmap(self._file.fileno(), nbytes)
        self.size, self.used = nbytes, 0
        address = np.frombuffer(self.base, np.uint8).ctypes.data
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (nbytes,),
            "typestr": "|u1",
        }

    def put(self, start: int, content: NDArray[np.uint8]) -> None:
        """Not through the mapping, where a full disk would end the process."""
        self._file.seek(start)
        for at in range(0, len(content), paging.LARGE):
            paging.before_reading(len(part := content[at : at + paging.LARGE]))
            self._file.write(part.data)
        self._file.flush()

    def add(self, array: NDArray[Any]) -> NDArray[Any]:
        content, start = np.ascontiguousarray(array).reshape(-1).view(np.uint8), self.used
        self.used += len(content) + -len(content) % mmap.PAGESIZE
        self.put(start, content)
        return np.asarray(self)[start : start + len(content)].view(array.dtype).reshape(array.shape)


class _Spool:
    def __init__(self) -> None:
        self._in_memory: dict[int, int] = {}  # the bytes of each array that was left there
        self._start_anew()
        if hasattr(os, "register_at_fork"):  # or parent and child would write to one place
            os.register_at_fork(after_in_child=self._start_anew)

    def _start_anew(self) -> None:
        self._lock = threading.Lock()
        self._latest: Callable[[], SpoolFile | None] = lambda: None

    def _file_for(self, nbytes: int) -> SpoolFile:
        if (file := self._latest()) is None or file.used + nbytes > file.size:
            file = SpoolFile(max(nbytes, min(2 * file.size, _LARGEST_GROWTH) if file else paging.LARGE))
            self._latest = weakref.ref(file)
            paging.watch(file.base)
        return file

    def take(self, array: NDArray[Any], is_borrowed: bool) -> NDArray[Any]:
        if sum(self._in_memory.copy().values()) + array.nbytes > paging.LARGE:
            with self._lock, suppress(OSError):
                return self._file_for(array.nbytes).add(array)
        owner = array = array.copy() if is_borrowed else array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        self._in_memory[id(owner)] = owner.nbytes
        weakref.finalize(owner, self._in_memory.pop, id(owner), None)
        return array


_spool = _Spool()


def spooled(array: NDArray[Any], is_borrowed: bool = False) -> NDArray[Any]:
    """An equal array, not to be written. The first few stay in memory, as do all if the disk has no room.

    One that `is_borrowed` is copied in any case.
    """
    if array.nbytes < _LEAST_SPOOLED or array.dtype.hasobject:
        return array.copy() if is_borrowed else array
    return _spool.take(array, is_borrowed)
