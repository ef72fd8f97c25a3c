"""One stream of a sound file, and a file object that reads it."""

import io
from dataclasses import dataclass
from mmap import mmap
from typing import Any

from clinfer.errors import InputError


@dataclass(frozen=True)
class Stream:
    """`head`, and then the file's bytes at `body`."""

    head: bytes = b""
    body: range = range(0)
    samples: int | None = None  # of each channel, where the decoder would only estimate them


class StreamFile(io.RawIOBase):
    def __init__(self, data: mmap, stream: Stream) -> None:
        self._data, self._head, self._body, self._at = data, stream.head, stream.body, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        size = len(self._head) + len(self._body)
        self._at = min(max((0, self._at, size)[whence] + offset, 0), size)
        return self._at

    def readinto(self, buffer: Any) -> int:
        start, stop = self._at, self._at + len(buffer)
        rest = self._body[max(start - len(self._head), 0) : max(stop - len(self._head), 0)]
        content = self._head[start:stop] + self._data[rest.start : rest.stop]
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)


def truncated() -> InputError:
    return InputError("the file is truncated")


def damaged(at: int) -> InputError:
    return InputError(f"the file is damaged: sound is missing near byte {at:,}")
