"""Operators on strings, and counting n-grams. All are the host's kind of work."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, repeat
from typing import Any

import numpy as np

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, check_size
from clinfer.ir.graph import ENGINE_DOMAIN
from clinfer.ir.tensor import Array, Tensor, constant
from clinfer.ops.operands import INTEGERS, require, require_choice, require_kind
from clinfer.ops.registry import find_version, operator
from clinfer.ops.strings import padded, plain_pattern, re2_pattern, strings, texts_of


@operator("MoveStrings", domain=ENGINE_DOMAIN, role="host")
def move_strings(
    g: Builder,
    *inputs: Tensor | None,
    op: str,
    domain: str,
    opset: int,
    names: Sequence[str],
    values: Sequence[Any],
) -> list[Tensor]:
    """The operator `op`, whose attributes have these `names`, moves numbers that then pick the strings."""
    pool: list[str] = []
    operands: list[Tensor | None] = []
    for x in inputs:
        if x is not None and x.dtype.hasobject:
            operands.append(constant(np.arange(len(pool), len(pool) + x.size).reshape(x.shape), np.int64))
            pool += texts_of(g, x)
        else:
            operands.append(x and constant(g.value(x)))
    inner, mover = Builder(), find_version(domain, op, opset)
    assert mover is not None
    inner.opset, inner.wanted = opset, g.wanted
    moved = mover.function(inner, *operands, **dict(zip(names, values)))
    results = moved if isinstance(moved, list | tuple) else [moved]
    return [constant(np.array(pool, object)[inner.value(x)], object) for x in results]


def _paired(g: Builder, a: Tensor, b: Tensor) -> list[Array]:
    check_size(np.broadcast_shapes(a.shape, b.shape), a.dtype)
    return [np.array(texts_of(g, x), object).reshape(x.shape) for x in (a, b)]


@operator("EqualStrings", domain=ENGINE_DOMAIN, role="host")
def equal_strings(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return constant(np.equal(*_paired(g, a, b)), bool)


@operator("StringConcat", 20, role="host")
def string_concat(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return constant(np.add(*_paired(g, a, b)), object)


@operator("StringSplit", 20, role="host")
def string_split(g: Builder, x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> list[Tensor]:
    def parts(text: str) -> list[str]:
        if delimiter:
            return text.split(delimiter, maxsplit) if text else []
        return text.strip().split(None, maxsplit)

    rows = [*map(parts, texts_of(g, x))]
    return [padded(rows, x.shape, ""), constant(np.reshape([*map(len, rows)], x.shape), np.int64)]


@operator("RegexFullMatch", 20, role="host")
def regex_full_match(g: Builder, x: Tensor, *, pattern: str) -> Tensor:
    texts = texts_of(g, x)
    plain = plain_pattern(pattern)
    found = (
        map(plain.fullmatch, texts) if plain else map(re2_pattern(pattern).fullmatch, map(str.encode, texts))
    )
    return constant(np.reshape([match is not None for match in found], x.shape), bool)


def _case_changer(change: Callable[[str], str], locale: str) -> Callable[[str], str]:
    """A letter at a time and for one letter, as the C library does it, so ß stays."""
    special = {"İ": "i"} if change is str.lower else {}
    if is_turkic := locale[:2] in ("tr", "az"):
        special |= {"I": "ı"} if change is str.lower else {"i": "İ"}

    @lru_cache(maxsize=4096)
    def letter(old: str) -> str:
        if locale in ("C", "POSIX") and not old.isascii():
            return old
        return special.get(old) or (new if len(new := change(old)) == 1 else old)

    return lambda text: change(text) if text.isascii() and not is_turkic else "".join(map(letter, text))


@operator("StringNormalizer", 10, role="host")
def string_normalizer(
    g: Builder,
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Tensor:
    require_choice("case_change_action", case_change_action, "LOWER", "UPPER", "NONE")
    require(x.rank == 1 or (x.rank == 2 and x.shape[0] == 1), f"it takes one row, not shape {list(x.shape)}")
    texts = texts_of(g, x)
    if stopwords:
        compared = str if is_case_sensitive else _case_changer(str.lower, locale)
        dropped = {*map(compared, stopwords)}
        texts = [text for text in texts if compared(text) not in dropped] or [""]
    if case_change_action != "NONE":
        texts = [
            *map(_case_changer(str.lower if case_change_action == "LOWER" else str.upper, locale), texts)
        ]
    return strings(texts, (*x.shape[:-1], len(texts)))


class _Grams:
    """The n-grams of one length, as a trie that NumPy walks: each level's edges are sorted keys."""

    def __init__(self, grams: Array, first: int, tokens: int) -> None:
        self._tokens, self._levels, nodes = tokens, [], np.zeros(len(grams), np.int64)
        for codes in grams.T:
            keys, nodes = np.unique(nodes * tokens + codes, return_inverse=True)
            self._levels.append(keys)
        self._numbers = np.zeros(len(self._levels[-1]), np.int64)
        self._numbers[nodes] = first + np.arange(len(grams))

    def find(self, codes: Array, step: int) -> tuple[Array, Array]:
        """The row, and the number in the pool, of each one in `codes`, where -1 is an unknown token."""
        rows, starts = np.nonzero(codes[:, : max(codes.shape[1] - (len(self._levels) - 1) * step, 0)] >= 0)
        nodes = np.zeros(len(rows), np.int64)
        for depth, keys in enumerate(self._levels):
            following = codes[rows, starts + depth * step]
            wanted = nodes * self._tokens + following
            nodes = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
            found = (keys[nodes] == wanted) & (following >= 0)
            rows, starts, nodes = rows[found], starts[found], nodes[found]
        return rows, self._numbers[nodes]


@lru_cache(maxsize=16)
def _dictionary(
    pool: tuple[int | str, ...], starts: tuple[int, ...], count: int
) -> tuple[dict[int | str, int], dict[int, _Grams]]:
    """Each token's code, and the n-grams by their length."""
    known: dict[int | str, int] = {}
    codes = np.array([known.setdefault(token, len(known)) for token in pool], np.int64)
    spans = enumerate(zip(starts, [*starts[1:], len(pool)]), 1)
    listed = [codes[max(first, 0) : end].reshape(-1, length) for length, (first, end) in spans]
    *firsts, total = accumulate(map(len, listed), initial=0)
    require(total == count, "it needs an output index for each n-gram")
    return known, {x.shape[1]: _Grams(x, first, len(known)) for x, first in zip(listed, firsts) if len(x)}


@operator("TfIdfVectorizer", 9, role="host")
def tf_idf_vectorizer(
    g: Builder,
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] | None = None,
) -> Tensor:
    require_choice("mode", mode, "TF", "IDF", "TFIDF")
    if x.rank not in (1, 2) or bool(pool_int64s) == bool(pool_strings):
        raise ModelError("it needs one or two axes, and one pool of n-grams")
    if pool_int64s:
        require_kind(INTEGERS, x)
    tokens = texts_of(g, x) if pool_strings else g.value(x).ravel().tolist()
    known, grams = _dictionary(tuple(pool_strings or pool_int64s), tuple(ngram_counts), len(ngram_indexes))
    columns = np.array(ngram_indexes, np.int64)
    factors = np.array(weights if weights and mode != "TF" else np.ones(len(columns)), np.float32)
    require(
        len(factors) == len(columns) and columns.min() >= 0, "each n-gram needs a weight and an output index"
    )
    shape = (*x.shape[:-1], width := int(columns.max()) + 1)
    check_size(shape, ex.FLOAT32)
    codes = np.atleast_2d(np.fromiter(map(known.get, tokens, repeat(-1)), np.int64).reshape(x.shape))
    counts = np.zeros((len(codes), width), np.float32)
    for length in (length for length in grams if min_gram_length <= length <= max_gram_length):
        for step in range(1, min(max_skip_count + 1, codes.shape[1]) + 1) if length > 1 else [1]:
            rows, found = grams[length].find(codes, step)
            if mode == "IDF":
                counts[rows, columns[found]] = factors[found]
            else:
                np.add.at(counts, (rows, columns[found]), factors[found])
    return constant(counts.reshape(shape))
