"""FLAC: the header lacks the length if it went into a pipe, but each frame states its place."""

import re
from collections.abc import Iterator
from mmap import mmap

from clinfer.files.containers.stream import Stream, damaged, truncated
from clinfer.files.containers.tags import before_tags

MAGIC = re.compile(rb"fLaC[\x00\x80]\x00\x00\x22")
_LENGTH_FIELD, _LENGTH_MASK = slice(21, 26), 2**36 - 1
_BLOCK_SIZES = (0, 192, *(576 << n for n in range(4)), 0, 0, *(256 << n for n in range(8)))
_LONGEST_HEADER = 16
_WIDEST_HOLE = 64  # frames
_MOST_TRIES = 4096  # a frame holds few bytes that look like the start of another


def _crc8(content: bytes) -> int:
    crc = 0
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    return crc


def _samples(header: bytes, usual_size: int) -> range | None:
    """Those that a frame holds, if this is the header of one."""
    header = header.ljust(_LONGEST_HEADER, b"\0")
    ones = 8 - (header[4] ^ 0xFF).bit_length()  # the number is coded as in UTF-8
    number, at = header[4] & 0x7F >> ones, 4 + max(ones, 1)
    for byte in header[5:at]:
        number = number << 6 | byte & 0x3F
    size_code, rate_code = divmod(header[2], 16)
    width = {6: 1, 7: 2}.get(size_code, 0)
    size = _BLOCK_SIZES[size_code] or int.from_bytes(header[at : at + width]) + 1
    if _crc8(header[: at + width + {12: 1, 13: 2, 14: 2}.get(rate_code, 0) + 1]):
        return None
    start = number if header[1] & 1 else number * usual_size
    return range(start, start + size)


def _last_sample(data: mmap | bytes, first_frame: int, end: int, usual_size: int) -> int:
    """A frame counts if the one before it ends where it starts, since a checksum of 8 bits proves little."""
    later: list[range] = []
    first, at = data[first_frame : first_frame + 4], end
    for _ in range(_MOST_TRIES):
        at = data.rfind(first[:2], first_frame, at)
        header = data[at : at + _LONGEST_HEADER]
        has_format = [byte & 15 for byte in header[2:4]] == [byte & 15 for byte in first[2:]]
        if has_format and (samples := _samples(header, usual_size)):
            if at == first_frame or any(each.start == samples.stop for each in later):
                # Frames beyond a hole count too, so that the decoder meets it.
                reach = range(samples.start, samples.stop + _WIDEST_HOLE * len(samples))
                return max(each.stop for each in (samples, *later) if each.start in reach)
            later.append(samples)
    raise damaged(end)


def with_length(data: mmap | bytes, start: int, end: int) -> bytes:
    """The start of the stream's header, up to the length, which is put right."""
    head, at, is_last = data[start : start + _LENGTH_FIELD.stop], start + 4, False
    while not is_last:
        if at + 4 > end:
            raise truncated()
        is_last, at = data[at] >= 0x80, at + 4 + int.from_bytes(data[at + 1 : at + 4])
    field, usual_size = int.from_bytes(head[_LENGTH_FIELD]), int.from_bytes(head[10:12])
    header = data[at : min(at + _LONGEST_HEADER, end)]
    first = _samples(header, usual_size) if header.startswith((b"\xff\xf8", b"\xff\xf9")) else None
    # A part that was copied out of a longer stream may have kept that one's length.
    if field & _LENGTH_MASK and not (first and first.start):
        return head
    if not first:
        raise damaged(at) if header else truncated()
    if not 0 < (length := _last_sample(data, at, end, usual_size) - first.start) <= _LENGTH_MASK:
        raise damaged(end)
    return head[: _LENGTH_FIELD.start] + (field & ~_LENGTH_MASK | length).to_bytes(5)


def streams(data: mmap, start: int) -> Iterator[Stream]:
    starts = [match.start() for match in MAGIC.finditer(data, start)]
    for first, following in zip(starts, [*starts[1:], len(data)]):
        head = with_length(data, first, end := before_tags(data, following))
        yield Stream(head, range(first + len(head), end))
