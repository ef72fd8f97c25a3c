"""ID3 and APE tags, which taggers put around a sound of any format."""

import re
from mmap import mmap

_ID3V1_SIZE, _APE_HEADER_SIZE = 128, 32
_PADDING = re.compile(rb"\0*")


def after_tags(data: mmap, at: int) -> int:
    while len(header := data[at : at + _APE_HEADER_SIZE]) == _APE_HEADER_SIZE:
        if header.startswith(b"ID3"):
            has_footer = bool(header[5] & 0x10)
            at += 10 + sum(byte << 7 * place for place, byte in enumerate(header[9:5:-1])) + 10 * has_footer
        elif header.startswith(b"APETAGEX"):
            at += _APE_HEADER_SIZE + int.from_bytes(header[12:16], "little")
        elif header.startswith(b"TAG"):
            at += _ID3V1_SIZE
        else:
            break
        at = padding.end() if (padding := _PADDING.match(data, at)) else at
    return at


def before_tags(data: mmap, end: int) -> int:
    if end > _ID3V1_SIZE and data[end - _ID3V1_SIZE : end].startswith(b"TAG"):
        end -= _ID3V1_SIZE
    if (footer := data[max(end - _APE_HEADER_SIZE, 0) : end]).startswith(b"APETAGEX"):
        has_header = footer[23:24] >= b"\x80"
        end -= int.from_bytes(footer[12:16], "little") + _APE_HEADER_SIZE * has_header
    return max(end, 0)
