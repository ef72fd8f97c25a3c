"""Memory that a job shares with a helper process.

It is in no file system, so the size of /dev/shm is no limit, and it goes with the last process that maps it.
"""

import mmap
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from clinfer.tools.jobs.batching import Arrays

SLOT_BYTES = 32 << 20  # only the pages in use take memory
SLOTS = 2  # a helper fills one while the device takes the other
_ALIGNMENT = 16

Handle = int | str  # a descriptor to inherit, or on Windows a name
Layout = dict[str, tuple[tuple[int, ...], type[np.generic], int]]  # each array's shape, type and offset


@contextmanager
def new_memory() -> Iterator[Handle]:
    """Map it, and start the process that shares it, within the block."""
    if sys.platform == "win32":
        yield f"clinfer-{os.urandom(16).hex()}"
        return
    create = getattr(os, "memfd_create", None)
    with open(create("clinfer-job"), "r+b") if create else tempfile.TemporaryFile() as file:
        file.truncate(SLOTS * SLOT_BYTES)
        yield file.fileno()


class Slot:
    """Belongs to one process at a time, and changes hands with a message."""

    def __init__(self, memory: mmap.mmap, index: int) -> None:
        self._memory, self.index = memory, index
        self.clear()

    def clear(self) -> None:
        self._next = self.index * SLOT_BYTES

    def put(self, arrays: Arrays) -> Layout | None:
        """None if they do not fit, or are not plain numbers."""
        layout: Layout = {}
        end = self._next
        for name, array in arrays.items():
            if array.dtype.hasobject or np.dtype(array.dtype.type) != array.dtype:
                return None
            layout[name] = array.shape, array.dtype.type, end
            end += array.nbytes + -array.nbytes % _ALIGNMENT
        if end > (self.index + 1) * SLOT_BYTES:
            return None
        self._next = end
        for name, place in self.get(layout).items():
            place[...] = arrays[name]
        return layout

    def get(self, layout: Layout) -> Arrays:
        """Views, which hold until the slot is filled again."""
        return {name: np.ndarray(shape, kind, self._memory, at) for name, (shape, kind, at) in layout.items()}


def map_slots(handle: Handle) -> list[Slot]:
    if sys.platform == "win32":
        memory = mmap.mmap(-1, SLOTS * SLOT_BYTES, str(handle))
    else:
        memory = mmap.mmap(int(handle), SLOTS * SLOT_BYTES)
    return [Slot(memory, index) for index in range(SLOTS)]
