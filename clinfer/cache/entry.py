"""The format of one file: a prefix, a JSON header, then a payload that starts on a page."""

import json
import mmap
import os
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clinfer.cache.digests import checksums
from clinfer.cache.sharing import open_movable

FORMAT_VERSION = 1
_MAGIC = b"clinfer\0"
_PREFIX = struct.Struct("<8sIIQ")  # magic, version, the header's checksum and its length
_PAGE = 4096

Piece = bytes | memoryview


class DamagedEntryError(Exception):
    """The file is not what was written under that name."""


@dataclass(frozen=True)
class Entry:
    """The header has been checked. The payload has not, since that reads all of it."""

    header: Any
    payload: memoryview
    sums: list[tuple[int, list[int]]]  # each piece's length and checksums

    def is_intact(self) -> bool:
        start = 0
        for length, expected in self.sums:
            if checksums(self.payload[start : start + length]) != expected:
                return False
            start += length
        return True


def encode(name: str, header: Any, pieces: Sequence[Piece]) -> list[Piece]:
    """The file's content. `name` is kept in it, so that a file in the wrong place counts as damaged."""
    sums = [(len(piece), checksums(memoryview(piece))) for piece in pieces]
    text = json.dumps([name, sums, header], separators=(",", ":")).encode()
    if pieces:
        text += b" " * (-(_PREFIX.size + len(text)) % _PAGE)
    return [_PREFIX.pack(_MAGIC, FORMAT_VERSION, zlib.crc32(text), len(text)), text, *pieces]


def is_trusted(status: os.stat_result) -> bool:
    """Entries hold executable code, so only the user or root may have been able to write them."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


def read(path: Path, name: str) -> Entry:
    with open(path, "rb", opener=open_movable) as file:
        status = os.fstat(file.fileno())
        if not is_trusted(status):
            raise PermissionError("another user can write to its files")
        if status.st_size < _PREFIX.size:
            raise DamagedEntryError
        magic, version, checksum, length = _PREFIX.unpack(file.read(_PREFIX.size))
        start = _PREFIX.size + length
        if (magic, version) != (_MAGIC, FORMAT_VERSION) or start > status.st_size:
            raise DamagedEntryError
        text = file.read(length)
        try:
            stored_name, sums, header = json.loads(text)
            end = start + sum(size for size, _ in sums)
        except (ValueError, TypeError, RecursionError):
            raise DamagedEntryError from None
        if (zlib.crc32(text), stored_name, end) != (checksum, name, status.st_size):
            raise DamagedEntryError
        # A private mapping: a driver that writes back to the memory it was lent cannot reach the file.
        whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if end > start else b""
    return Entry(header, memoryview(whole)[start:], sums)
