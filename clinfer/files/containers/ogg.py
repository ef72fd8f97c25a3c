"""Ogg: streams follow one another in a chain, and pages of video or an index may lie between theirs."""

import struct
import zlib
from collections.abc import Iterator
from mmap import mmap

from clinfer.errors import InputError
from clinfer.files.containers import flac
from clinfer.files.containers.stream import Stream, damaged, truncated

MAGIC = b"OggS"
_HEADER = struct.Struct("<5xB8xIIIB")  # flags, stream, page number, checksum, segments
_FIRST, _LAST = 2, 4
_FLAC, _FLAC_PREFIX_SIZE = b"\x7fFLAC", 9
_CODECS = (b"\x01vorbis", b"OpusHead", _FLAC)
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def checksum(page: bytes) -> int:
    """zlib's CRC has the same polynomial, with the bits in the other order and inverted at both ends."""
    mirrored = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(mirrored.to_bytes(4, "little").translate(_MIRRORED))


def _native_flac(packets: bytes) -> bytes:
    head = flac.with_length(packets, _FLAC_PREFIX_SIZE, len(packets))
    return head + packets[_FLAC_PREFIX_SIZE + len(head) :]


def streams(data: mmap, at: int, stop: int) -> Iterator[Stream]:
    pages: list[bytes] = []  # of the stream that has begun and not ended
    following: dict[int, int] = {}  # each stream's next page number
    chosen, is_flac = None, False
    while (at := data.find(MAGIC, at, stop)) >= 0:
        if (table := at + _HEADER.size) > len(data):
            raise truncated()
        flags, serial, number, stated, segments = _HEADER.unpack_from(data, at)
        content = table + segments
        if (end := content + sum(data[table:content])) > len(data):
            raise truncated()
        if checksum(page := data[at:end]) != stated or not (
            flags & _FIRST or number == following.get(serial)
        ):
            raise damaged(at)
        following[serial] = number + 1
        if flags & _FIRST:
            if data[content:end].startswith(b"Speex"):
                raise InputError("it holds Speex, and only Vorbis, Opus and FLAC are decoded")
            if pages and serial == chosen:
                raise damaged(at)
            if not pages and data[content:end].startswith(_CODECS):
                chosen, is_flac = serial, data[content:end].startswith(_FLAC)
        if serial == chosen:
            pages.append(data[content:end] if is_flac else page)
            if flags & _LAST:
                yield Stream(_native_flac(b"".join(pages)) if is_flac else b"".join(pages))
                pages, chosen = [], None
        at = end
    if pages:
        raise truncated()
