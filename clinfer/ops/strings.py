"""What the operators on strings share. A tensor of strings is an array of objects on the host."""

import re
from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from clinfer.errors import InputError, ModelError, UnsupportedError
from clinfer.ir.builder import Builder, check_size
from clinfer.ir.tensor import Shape, Tensor, constant

_ESCAPE = r"\\[dDwWtnr!-/:-@\[-`{-~ ]"
_ATOM = rf"(?:{_ESCAPE}|\\[sS]|\[\^?(?:{_ESCAPE}|(?!--|&&|~~|\|\|)[^\[\]\\])+\]|[^\\\[\]()|?*+{{}}^$])"
_PLAIN = re.compile(rf"(?:\\b)?{_ATOM}+(?:\+|\{{[1-9]\d?,\}})?(?:\\b)?")
_SPACES = {r"\s": r"[\t\n\f\r ]", r"\S": r"[^\t\n\f\r ]"}  # RE2's have no vertical tab


def texts_of(g: Builder, x: Tensor) -> list[str]:
    if not x.dtype.hasobject:
        raise ModelError(f"it needs strings, not {x.dtype}")
    try:
        return [
            text.decode() if isinstance(text, bytes) else str(text) for text in g.value(x).ravel().tolist()
        ]
    except UnicodeDecodeError:
        raise InputError("a string is not UTF-8") from None


def strings(texts: Sequence[str], shape: Shape) -> Tensor:
    return constant(np.array(texts, object).reshape(shape), object)


def padded(rows: Sequence[Sequence[str]], shape: Shape, padding: str) -> Tensor:
    """With a further axis, as long as the longest row."""
    width = max(map(len, rows), default=0)
    check_size((len(rows), width), np.dtype(object))
    whole = np.full((len(rows), width), padding, object)
    whole[np.arange(width) < np.array([*map(len, rows)], int)[:, None]] = np.array(
        [part for row in rows for part in row], object
    )
    return constant(whole.reshape(*shape, width), object)


@lru_cache(maxsize=256)
def plain_pattern(pattern: str) -> re.Pattern[str] | None:
    """For Python's engine, if that agrees with RE2: single characters, of which only the last repeats."""
    if not _PLAIN.fullmatch(pattern):
        return None
    try:
        return re.compile(re.sub(r"\\.", lambda found: _SPACES.get(found[0], found[0]), pattern), re.ASCII)
    except re.error:
        return None


@lru_cache(maxsize=256)
def re2_pattern(pattern: str) -> Any:
    """For bytes of UTF-8. It takes the longest match, in linear time."""
    if not find_spec("re2"):
        raise UnsupportedError(f"the pattern {pattern!r} needs RE2: pip install 'clinfer[regex]'")
    import re2  # type: ignore[import-untyped, import-not-found, unused-ignore]

    options = re2.Options()
    options.longest_match, options.log_errors = True, False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ModelError(f"the pattern {pattern!r} is not valid: {error}") from None
