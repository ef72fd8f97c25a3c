"""Reads cells as numbers, or as the strings that a model knows."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal

import numpy as np

from clinfer.ir.tensor import Array, DType

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-"}
_TRUTHS = {"true": "1", "false": "0"}
_SPACES = "[ '’\xa0\u2009\u202f]"  # between thousands
_TO_ASCII = str.maketrans("−－．，０１２３４５６７８９", "--.,0123456789")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def _pattern(decimal: str, other: str) -> re.Pattern[str]:
    whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:(?:[{other}]|{_SPACES})\d{{3}})+)"
    return re.compile(rf"[+-]?(?=[{decimal}]?\d){whole}(?:[{decimal}]\d*)?(?:e[+-]?\d{{1,4}})?")


_NUMBERS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


class CellError(Exception):
    def __init__(self, index: int, reason: str) -> None:
        self.index, self.reason = index, reason


def _tidied(cell: str) -> str:
    return cell.strip().lower().translate(_TO_ASCII)


def is_number(cell: str) -> bool:
    """In any spelling, or one that is missing."""
    text = _tidied(cell)
    return text in _MISSING or text in _TRUTHS or any(x.fullmatch(text) for x in _NUMBERS.values())


def decimal_mark(cells: Iterable[str]) -> str | None:
    """That of the first cell that can be read in only one way."""
    for text in map(_tidied, cells):
        if len(marks := [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text)]) == 1:
            return marks[0]
    return None


class Numbers:
    def __init__(self, decimal: str | None) -> None:
        """With no `decimal` mark it is the point, and 1,234 is refused."""
        self._decimal = decimal
        self.missing = 0

    def _plain(self, cell: str, index: int) -> str:
        text, mark = _tidied(cell), self._decimal or "."
        if text in _MISSING or text in _TRUTHS:
            return _TRUTHS.get(text, "nan")
        if self._decimal is None and "," in text and _AMBIGUOUS.fullmatch(text):
            raise CellError(index, "may have a decimal comma or thousands; say which with --decimal , or .")
        if not _NUMBERS[mark].fullmatch(text):
            other = "," if mark == "." else "."
            hint = (
                f" with the decimal mark '{mark}'; see --decimal" if _NUMBERS[other].fullmatch(text) else ""
            )
            raise CellError(index, f"is not a number{hint}")
        return re.sub(rf"[^\de+\-{mark}]", "", text).replace(",", ".")

    def _floats(self, cells: Sequence[str]) -> Array:
        if self._decimal != ",":
            with suppress(ValueError):
                if "_" not in "".join(cells):  # which Python alone allows between digits
                    return np.array([*map(float, cells)])
        return np.array([float(self._plain(cell, index)) for index, cell in enumerate(cells)])

    def _integers(self, cells: Sequence[str], dtype: DType) -> Array:
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        with suppress(ValueError):
            found = [*map(int, cells)]
            if least <= min(found) and max(found) <= most and "_" not in "".join(cells):
                return np.array(found, dtype)
        exact = [Decimal(self._plain(cell, index)) for index, cell in enumerate(cells)]
        for index, value in enumerate(exact):
            if value.is_nan() or not least <= value <= most or value % 1:
                raise CellError(index, f"is no whole number that fits the model's {dtype}")
        return np.array([*map(int, exact)], dtype)

    def read(self, cells: Sequence[str], dtype: DType, missing: float | None) -> Array:
        """`missing` takes the place of an empty cell; with None, that is refused."""
        if dtype.kind in "biu":
            return self._integers(cells if missing is None else [x.strip() or "0" for x in cells], dtype)
        values = self._floats(cells)
        if (gaps := np.isnan(values)).any():
            if missing is None:
                raise CellError(int(gaps.argmax()), "is a missing value, for which the model has no rule")
            values[gaps] = missing
            self.missing += int(gaps.sum()) if math.isnan(missing) else 0
        with np.errstate(over="ignore"):
            narrowed = values.astype(dtype)
        if (endless := np.isinf(narrowed)).any():
            raise CellError(int(endless.argmax()), f"is too large for the model's {dtype}")
        return narrowed


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


class Categories:
    """A cell that differs from just one known string in case, accents' form or spaces stands for that one."""

    def __init__(self, known: Collection[str]) -> None:
        self.known = frozenset(known)
        counts = Counter(keys := [_composed(text).casefold() for text in known])
        self._alike = {key: text for key, text in zip(keys, known) if counts[key] == 1}

    def _spelled(self, cell: str) -> str:
        return self._alike.get((text := _composed(cell)).casefold(), text)

    def read(self, cells: Sequence[str]) -> Array:
        return np.array([cell if cell in self.known else self._spelled(cell) for cell in cells], object)
