"""Keeps files that are mapped, and read only in passing, from staying in the process's memory.

A page that is dropped comes back from its file when it is next read, so dropping is safe at any moment.
"""

import mmap
import weakref
from contextlib import suppress

LARGE = 64 << 20  # bytes of weights that are not worth any of this trouble

_watched: list[weakref.ref[mmap.mmap]] = []
_read = 0  # bytes, since their pages were last dropped


def _mapping_of(content: object) -> mmap.mmap | None:
    while content is not None and not isinstance(content, mmap.mmap):
        content = content.obj if isinstance(content, memoryview) else getattr(content, "base", None)
    return content


def drop_pages(content: object) -> None:
    """Of all the mapping beneath an array or a view, if there is one. Nothing may have been written to it."""
    if (mapping := _mapping_of(content)) is not None and hasattr(
        mmap, "MADV_DONTNEED"
    ):  # Windows trims itself
        with suppress(ValueError, OSError):  # it is closed, or locked in memory
            mapping.madvise(mmap.MADV_DONTNEED)


def watch(content: object) -> None:
    """From now on, `before_reading` drops the pages of the mapping beneath it."""
    global _watched
    if (mapping := _mapping_of(content)) is not None and len(mapping) >= LARGE:
        _watched = [*(known for known in _watched if known() is not None), weakref.ref(mapping)]


def drop_watched() -> None:
    for known in _watched:
        drop_pages(known())


def before_reading(nbytes: int) -> None:
    """Call it for what may lie in a watched file. It makes room, once enough has been read."""
    global _read
    _read += nbytes
    if _read > LARGE:
        _read = nbytes
        drop_watched()
