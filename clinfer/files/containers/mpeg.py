"""MP3: a run of frames. Only an optional Xing frame states their number, so they are counted here."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from mmap import mmap

from clinfer.errors import InputError
from clinfer.files.containers.stream import Stream, damaged, truncated
from clinfer.files.containers.tags import after_tags
from clinfer.limits import TENSOR_BYTES

_SYNC = re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff][\x10-\xef].", re.S)
# By whether it is MPEG-1, and by the layer
_KILOBITS = {
    (True, 1): tuple(range(32, 449, 32)),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_CONVINCING_FRAMES = 3  # in a row; other data often looks like one


@dataclass(frozen=True)
class Frame:
    size: int
    samples: int
    rate: int
    channels: int
    side_info: range  # where it lies in a frame of layer 3

    @property
    def format(self) -> tuple[int, int, int]:
        return self.samples, self.rate, self.channels


@lru_cache(maxsize=4096)
def _frame(header: bytes) -> Frame | None:
    if not _SYNC.match(header) or (rate_index := header[2] >> 2 & 3) == 3:
        return None
    halvings, layer = (2, 0, 1, 0)[header[1] >> 3 & 3], 4 - (header[1] >> 1 & 3)
    rate, channels = (44100, 48000, 32000)[rate_index] >> halvings, 1 if header[3] >> 6 == 3 else 2
    samples, slot = (384, 4) if layer == 1 else (576 if halvings and layer == 3 else 1152, 1)
    kilobits = _KILOBITS[not halvings, min(layer, 2) if halvings else layer][(header[2] >> 4) - 1]
    size = (125 * samples * kilobits // (rate * slot) + (header[2] >> 1 & 1)) * slot
    side_start, side_size = 4 if header[1] & 1 else 6, ((17, 32), (9, 17))[bool(halvings)][channels - 1]
    return Frame(size, samples, rate, channels, range(side_start, side_start + side_size))


def frame_at(data: mmap, at: int) -> Frame | None:
    return _frame(data[at : at + 4])


def _stated_frames(data: mmap, at: int, frame: Frame) -> int | None:
    """None unless this is a Xing frame, and 0 if that leaves the number open."""
    tag = data[(start := at + 4 + len(frame.side_info)) : start + 12]
    if len(tag) < 12 or not tag.startswith((b"Xing", b"Info")):
        return None
    return int.from_bytes(tag[8:]) * (tag[7] & 1)


def _next_frames(data: mmap, start: int, end: int) -> int:
    for match in _SYNC.finditer(data, start, end):
        at = match.start()
        formats: list[tuple[int, int, int]] = []
        while len(formats) < _CONVINCING_FRAMES and (frame := frame_at(data, at)):
            at += frame.size
            formats.append(frame.format)
        if (len(formats) == _CONVINCING_FRAMES or at == end) and len(set(formats)) == 1:
            return match.start()
    return end


@dataclass
class _Recording:
    """What one run of an encoder wrote."""

    first: Frame
    xing: bytes = b""
    stated: int = 0
    frames: list[bytes] = field(default_factory=list)
    gap: int = 0  # where something other than frames lay between them

    def stream(self) -> Stream:
        count, content = len(self.frames), b"".join(self.frames)
        if self.gap and count != self.stated:
            raise damaged(self.gap)
        if count < self.stated:
            raise truncated()
        if count == self.stated:  # the Xing frame also says how much silence the encoder added
            return Stream(self.xing + content)
        # The decoder stops at the length that the first frame's size suggests. It never reaches the filling.
        filled = content.ljust((count + 1) * (len(self.frames[0]) + 4), b"\0")
        return Stream(filled, samples=count * self.first.samples)


def _recordings(data: mmap, at: int, end: int) -> Iterator[_Recording]:
    current, gap, decoded = None, 0, 0
    while at < end:
        if not (frame := frame_at(data, at)):
            if (later := after_tags(data, at)) == at:
                gap, later = at, _next_frames(data, at, end)
            at = later
            continue
        if at + frame.size > end:
            raise truncated()
        stated, content = _stated_frames(data, at, frame), data[at : at + frame.size]
        stands_alone = not content[frame.side_info.start]  # it borrows no bytes from earlier frames
        if (
            current is None
            or stated is not None
            or frame.format != current.first.format
            or (stands_alone and len(current.frames) == current.stated > 0)
        ):
            if current:
                yield current
            current = _Recording(frame) if stated is None else _Recording(frame, content, stated)
        else:
            current.gap = current.gap or gap
        if stated is None:
            current.frames.append(content)
        at, gap, decoded = at + frame.size, 0, decoded + 4 * frame.samples * frame.channels
        if not len(current.frames) % 1024:
            TENSOR_BYTES.check(decoded, "decoding its start alone", InputError)
    if current:
        yield current


def streams(data: mmap, start: int, end: int) -> Iterator[Stream]:
    return (each.stream() for each in _recordings(data, start, end) if each.frames or each.stated)
