"""Splitting and hashing strings on the host, for scikit-learn's vectorizers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from clinfer.ir.builder import Builder
from clinfer.ir.tensor import Array, Tensor, constant
from clinfer.ops.operands import NUMBERS, require, require_kind, require_rank
from clinfer.ops.registry import operator
from clinfer.ops.strings import padded, plain_pattern, re2_pattern, texts_of

_DOMAIN = "com.microsoft"
_START, _END = "\x02", "\x03"


def _after_character(text: bytes, place: int) -> int:
    place += 1
    while place < len(text) and text[place] & 0xC0 == 0x80:
        place += 1
    return place


def _matches(text: bytes, pattern: str, shortest: int) -> Iterator[str]:
    search, place = re2_pattern(pattern).search, 0
    while place <= len(text) and (found := search(text, place)):
        if len(token := found[0].decode()) >= shortest:
            yield token
        place = found.end() if len(token) >= shortest else _after_character(text, found.start())


def _between(text: str, separator: str) -> Iterator[str]:
    """An empty match costs the character after it, as in ONNX Runtime."""
    if plain := plain_pattern(separator):
        yield from plain.split(text)
        return
    search, encoded, place = re2_pattern(separator).search, text.encode(), 0
    while place <= len(encoded) and (found := search(encoded, place)):
        yield encoded[place : found.start()].decode()
        place = found.end() if found[0] else _after_character(encoded, found.start())
    yield encoded[place:].decode()


@operator("Tokenizer", domain=_DOMAIN, role="host")
def tokenizer(
    g: Builder,
    x: Tensor,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Tensor:
    require_rank(x, "the input", 1, 2)
    require(mincharnum > 0 and bool(separators or tokenexp), "it needs a pattern, and a mincharnum above 0")
    texts = texts_of(g, x)
    if tuple(separators) == ("",) or (not separators and tokenexp == "."):
        require(mincharnum == 1, "single characters cannot be mincharnum long")
        rows = [*map(list, texts)]
    elif separators:
        rows = [[text] for text in texts]
        for separator in separators:
            rows = [
                [x for part in row for x in _between(part, separator) if len(x) >= mincharnum] for row in rows
            ]
    elif mincharnum == 1 and (plain := plain_pattern(tokenexp)):
        rows = [*map(plain.findall, texts)]
    else:
        rows = [[*_matches(text.encode(), tokenexp, mincharnum)] for text in texts]
    return padded([[_START, *row, _END] for row in rows] if mark and any(rows) else rows, x.shape, pad_value)


def _rotated(words: Array, bits: int) -> Array:
    return words << bits | words >> 32 - bits


def _murmur(keys: Array, seed: int) -> Array:
    """The 32-bit hash of each row of bytes."""
    count, length = keys.shape
    words = np.pad(keys, [(0, 0), (0, -length % 4)]).view("<u4")
    mixed = _rotated(words * 0xCC9E2D51, 15) * 0x1B873593
    state: Array = np.full(count, seed % 2**32, np.uint32)
    for index, word in enumerate(mixed.T):
        state = _rotated(state ^ word, 13) * 5 + 0xE6546B64 if index < length // 4 else state ^ word
    state ^= length
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    state ^= state >> 16
    return np.asarray(state)


@operator("MurmurHash3", domain=_DOMAIN, role="host")
def murmur_hash(g: Builder, x: Tensor, *, positive: int = 1, seed: int = 0) -> Tensor:
    if x.dtype.hasobject:
        keys, places = [text.encode() for text in texts_of(g, x)], defaultdict(list)
        for place, key in enumerate(keys):
            places[len(key)].append(place)
        hashes = np.zeros(len(keys), np.uint32)
        for length, own in places.items():
            joined = np.frombuffer(b"".join(map(keys.__getitem__, own)), np.uint8)
            hashes[own] = _murmur(joined.reshape(len(own), length), seed)
    else:
        require_kind(NUMBERS, x)
        numbers = np.ascontiguousarray(g.value(x)).reshape(-1, 1)
        hashes = _murmur(numbers.view(np.uint8), seed)
    return constant(hashes.view(np.uint32 if positive else np.int32).reshape(x.shape))
