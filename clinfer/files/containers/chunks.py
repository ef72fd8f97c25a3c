"""WAV, AIFF, CAF and AU: a header states the samples' size, unless its writer could not go back to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from mmap import mmap
from typing import Literal

from clinfer.errors import InputError
from clinfer.files.containers import mpeg
from clinfer.files.containers.stream import Stream, truncated
from clinfer.files.containers.tags import before_tags


@dataclass(frozen=True)
class _Layout:
    order: Literal["little", "big"]
    samples: bytes = b"data"  # the name of their chunk
    first: int = 12  # where the chunks start
    name_width: int = 4
    size_width: int = 4
    alignment: int = 2
    counted: int = 0  # bytes that a chunk's size covers before its content
    skipped: int = 0  # bytes of the chunk's content before the samples


LAYOUTS = {
    b"RIFF": _Layout("little"),
    b"RIFX": _Layout("big"),
    b"RF64": _Layout("little"),
    b"riff": _Layout("little", first=40, name_width=16, size_width=8, alignment=8, counted=24),
    b"FORM": _Layout("big", b"SSND", skipped=8),
    b"caff": _Layout("big", first=8, size_width=8, alignment=1, skipped=4),
    b".snd": _Layout("big", first=24),
}
_MPEG_FORMATS = (b"\x50\0", b"\x55\0")
# Sizes near these stand for "unknown". Each writer has its own, and rounds it to whole frames.
_OPEN_SIZES, _NEAR = (0x7F000000, 2**31, 2**32, 2**63, 2**64), 2**16 + 64


def _size_field(data: mmap, start: int, layout: _Layout) -> tuple[slice, int, bool]:
    """Where the samples' size is stated, where what it measures starts, and whether that is MPEG."""
    if (magic := data[start : start + 4]) == b".snd":
        offset = max(int.from_bytes(data[start + 4 : start + 8]), layout.first)
        return slice(start + 8, start + 12), start + offset, False
    at, is_mpeg = start + layout.first, False
    while (content := at + layout.name_width + layout.size_width) <= len(data):
        name, field = data[at : at + 4], slice(at + layout.name_width, content)
        if name == layout.samples:
            return slice(start + 28, start + 36) if magic == b"RF64" else field, content, is_mpeg
        if not any(name):
            break
        is_mpeg |= name == b"fmt " and data[content : content + 2] in _MPEG_FORMATS
        size = max(int.from_bytes(data[field], layout.order) - layout.counted, 0)
        at = content + size + -size % layout.alignment
    raise LookupError


def streams(data: mmap, start: int) -> Iterator[Stream]:
    magic = data[start : start + 4]
    layout = LAYOUTS[magic]
    while start >= 0:
        try:
            field, content, is_mpeg = _size_field(data, start, layout)
        except LookupError:  # the decoder copes with some faulty chunks, and names the fault of others
            yield Stream(body=range(start, len(data)))
            return
        stated, first = int.from_bytes(data[field], layout.order), content + layout.skipped
        end = content + stated - layout.counted
        if data[first : first + 4] == magic:  # into a pipe, libsndfile writes its header again
            start = first
            continue
        whole = 8 + int.from_bytes(data[start + 4 : start + 8], layout.order)
        is_unfinished = end <= first and start + whole != len(data)
        if is_unfinished or any(abs(stated - size) < _NEAR for size in _OPEN_SIZES):
            end = before_tags(data, len(data))
            if (again := end - (first - start)) >= first and data[again : again + 4] == magic:
                end = again
            stated, width = max(end - content, 0) + layout.counted, field.stop - field.start
            if stated >= 256**width:
                raise InputError("it has over 4 GiB of samples, which its format cannot hold")
            head = data[start : field.start] + stated.to_bytes(width, layout.order)
            stream, start = Stream(head, range(field.stop, end)), -1
        elif end > len(data):
            raise truncated()
        else:
            following = max(end, start + whole) if magic in (b"RIFF", b"RIFX", b"FORM") else end
            is_last = data[following : following + 4] != magic
            stream = Stream(body=range(start, len(data) if is_last else following))
            start = -1 if is_last else following
        yield from mpeg.streams(data, content, end) if is_mpeg else [stream]
