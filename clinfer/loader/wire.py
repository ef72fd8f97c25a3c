"""Takes large tensors' bytes out of a serialised model, since the parser would copy all of them at once."""

import os
from collections.abc import Iterator

_LEAST_TAKEN = 64 << 10
_DEEPEST = 64
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # wire types
# By field number, the messages of onnx.proto that lead to a tensor's `raw_data`.
_INNER = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {9: "raw"},
}

Taken = dict[bytes, memoryview]  # by the token that stands in each one's place


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for shift in range(0, 70, 7):
        number, at = number | (data[at] & 0x7F) << shift, at + 1
        if data[at - 1] < 0x80:
            return number, at
    raise IndexError


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)


def _large_fields(data: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each one's number, and where its length starts, its content starts and its content ends."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 == _DELIMITED:
            length, start = _varint(data, at)
            if start + length > len(data):
                raise IndexError
            if length >= _LEAST_TAKEN:
                yield tag >> 3, at, start, start + length
            at = start + length
        else:
            at = _varint(data, at)[1] if tag & 7 == _VARINT else at + _FIXED_BYTES[tag & 7]


def _thinned(data: memoryview, kind: str, taken: Taken, depth: int) -> bytes:
    if kind == "raw":
        taken[token := os.urandom(16)] = data
        return token
    pieces: list[bytes | memoryview] = []
    done = 0
    for number, at, start, end in _large_fields(data):
        if (inner := _INNER[kind].get(number)) and depth < _DEEPEST:
            content = _thinned(data[start:end], inner, taken, depth + 1)
            pieces += [data[done:at], _encoded(len(content)), content]
            done = end
    return b"".join([*pieces, data[done:]])


def without_weights(model: memoryview) -> tuple[bytes | memoryview, Taken]:
    """A damaged model comes back as it is, for the parser to judge."""
    taken: Taken = {}
    try:
        return _thinned(model, "model", taken, 0), taken
    except LookupError:
        return model, {}
