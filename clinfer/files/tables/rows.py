"""Splits a table's text into rows of cells, whatever its separator."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from clinfer import limits
from clinfer.errors import InputError
from clinfer.files.text_files import TextFile

_SEPARATORS = "\t;|,"  # the first wins a tie: commas are the likeliest to be part of a cell
_HEAD_LINES, _HEAD_CHARACTERS = 1000, 1 << 21


class Row(NamedTuple):
    number: int  # as a spreadsheet shows it
    cells: list[str]


def filled_width(cells: list[str]) -> int:
    """Without the empty cells at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


class Rows:
    """The file's first lines are held, so that they can be read in several ways."""

    def __init__(self, file: TextFile) -> None:
        self.path, self._lines, self._head, size = file.path, iter(file), list[str](), 0
        csv.field_size_limit(min(limits.LINE_LENGTH.value, 2**31 - 1))
        for line in self._lines:
            self._head.append(line)
            size += len(line)
            if len(self._head) >= _HEAD_LINES or (size >= _HEAD_CHARACTERS and len(self._head) > 8):
                break
        hint = re.fullmatch(r'"?sep=(.)"?\s*', self._head[0], re.IGNORECASE) if self._head else None
        self._stated = hint and hint[1]  # for Excel
        self._head[:1] = ["\n"] if hint else self._head[:1]
        self.empty = 0  # rows among the data

    def head(self, separator: str) -> list[Row]:
        """The first rows that are not empty."""
        try:
            parsed = enumerate(csv.reader(self._head, delimiter=separator, skipinitialspace=True), 1)
            return [Row(number, cells) for number, cells in parsed if filled_width(cells)]
        except csv.Error:
            return []

    def separators(self, may_be_spaces: bool) -> list[str]:
        """The likeliest first: that which splits the most rows alike."""

        def agreement(separator: str) -> int:
            counts = Counter(len(row.cells) for row in self.head(separator))
            rows, width = max(((rows, width) for width, rows in counts.items()), default=(0, 0))
            return rows if width > 1 else 0

        if self._stated:
            return [self._stated]
        scores = {separator: agreement(separator) for separator in _SEPARATORS}
        found = sorted(filter(scores.__getitem__, scores), key=scores.__getitem__, reverse=True)
        return [*(found or ([" "] if may_be_spaces else [])), ","]

    def after(self, separator: str, skipped: int) -> Iterator[Row]:
        """The rows that are not empty, after the first `skipped` of any kind. It can be called once."""
        lines: Iterable[str] = chain(self._head, self._lines)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        number = last = 0
        try:
            for number, cells in enumerate(reader, 1):
                if number > skipped and "".join(cells).strip(" \t\r\n\xa0\x1a`"):
                    self.empty += number - last - 1 if last else 0
                    last = number
                    yield Row(number, cells)
        except csv.Error as error:
            fault = "a cell is too long, or its quote" if "limit" in str(error) else "a cell's quote"
            raise InputError(f"{self.path}, row {number + 1}: {fault} is not closed at its end") from None
