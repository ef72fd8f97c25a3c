"""Turns a table's rows into a model's inputs."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import isclose, nan, prod

import numpy as np

from clinfer.errors import InputError
from clinfer.files.tables.cells import Categories, CellError, Numbers, decimal_mark
from clinfer.files.tables.layout import TableOptions, find_layout, listed
from clinfer.files.tables.rows import Row, Rows, filled_width
from clinfer.files.text_files import TextFile
from clinfer.ir.graph import Port
from clinfer.ir.tensor import Array

_BLOCK_CELLS, _BLOCK_CHARACTERS = 1 << 18, 1 << 23  # the second is the rows times the longest
_TOTAL = re.compile(r"(grand )?(totals?|sum)\b.{0,20}", re.IGNORECASE)
_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True)
class Expectations:
    """What a model's nodes say about its inputs."""

    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by the input
    take_gaps: Collection[str] = ()  # the inputs for whose NaN it has a rule


@dataclass(frozen=True)
class Block:
    rows: list[Row]
    feeds: dict[str, Array]


class TableReader:
    def __init__(
        self, file: TextFile, ports: Sequence[Port], options: TableOptions, expected: Expectations
    ) -> None:
        self._rows, self._ports, self._expected = Rows(file), ports, expected
        self._categories = {port.name: Categories(expected.categories.get(port.name, ())) for port in ports}
        known = {text for own in expected.categories.values() for text in own}
        self._layout = layout = find_layout(self._rows, ports, options, known)
        numeric = {place for port in ports if not _has_strings(port) for place in layout.places[port.name]}
        head = (row.cells for row in self._rows.head(layout.separator) if row.number > layout.skipped)
        cells = (cell for row in head for place, cell in enumerate(row) if place in numeric)
        self._numbers = Numbers(options.decimal or decimal_mark(cells))
        self._sums = dict.fromkeys(numeric, 0.0)
        self._later: list[str] = []
        self.notes = [*file.notes, *(f"{file.path}: {note}" for note in layout.notes)]
        for port in (port for port in ports if port.is_map):
            if absent := [
                str(key) for key, place in zip(port.keys, layout.places[port.name]) if place is None
            ]:
                self.notes.append(f"{file.path}: with no column, these count as 0: {listed(absent)}")

    @property
    def final_notes(self) -> list[str]:
        counts = {
            "empty rows left out": self._rows.empty,
            "missing values read as NaN": self._numbers.missing,
        }
        found = [f"{what}: {count:,}" for what, count in counts.items() if count]
        return [f"{self._rows.path}: {note}" for note in (*found, *self._later)]

    def where(self, row: Row, place: int | None = None) -> str:
        text = f"{self._rows.path}, row {row.number}"
        name = self._layout.names[place] if place is not None and place < len(self._layout.names) else ""
        return text if place is None else f"{text}, column {place + 1}{f' ({name:.40})' if name else ''}"

    def where_unknown(self, row: Row) -> str:
        """With the column, if just one holds a string that the model does not know."""
        unknown = [
            place
            for name, categories in self._categories.items()
            for place in self._layout.places[name]
            if place is not None and categories.known
            if categories.read([row.cells[place]])[0] not in categories.known
        ]
        return (
            f"{self.where(row, unknown[0])}, {row.cells[unknown[0]]!r:.60}"
            if len(unknown) == 1
            else self.where(row)
        )

    def _check_width(self, row: Row) -> None:
        width, count = (
            len(self._layout.names),
            max(filled_width(row.cells), min(len(row.cells), len(self._layout.names))),
        )
        if count != width:
            whose = "the header has" if any(self._layout.names) else "the model takes"
            fix = "; a cell that holds the separator needs quotes" if count > width else ""
            where = self.where(row, min(count, width))
            raise InputError(
                f"{where}: the row has {count} cell{'' if count == 1 else 's'}, and {whose} {width}{fix}"
            )

    def _column(self, port: Port, rows: list[Row], cells: Sequence[str], place: int) -> Array:
        if _has_strings(port):
            return self._categories[port.name].read(cells)
        missing = 0 if port.is_map else nan if port.name in self._expected.take_gaps else None
        dtype = port.dtype or _FLOAT
        try:
            values = self._numbers.read(
                cells, dtype, None if dtype.kind in "biu" and not port.is_map else missing
            )
        except CellError as error:
            row, cell = rows[error.index], cells[error.index]
            is_first = not any(self._layout.names) and row.number == self._layout.skipped + 1
            hint = "; if this row is the header, give --header" if is_first else ""
            shown = f"{cell!r:.60}" if cell.strip() else "an empty cell"
            raise InputError(f"{self.where(row, place)}: {shown} {error.reason}{hint}") from None
        self._sums[place] += float(np.nansum(values, dtype=np.float64))
        return values

    def _one_hot(self, port: Port, cells: Sequence[str], own: Sequence[int], matrix: Array) -> None:
        """For the keys NAME=VALUE at the places `own`, from the column NAME."""
        values = {str(port.keys[at]).partition("=")[2]: at for at in own}
        for row, value in zip(matrix, Categories(values).read(cells)):
            if value in values:
                row[values[value]] = 1

    def _feed(self, port: Port, rows: list[Row], columns: list[tuple[str, ...]]) -> Array:
        places = self._layout.places[port.name]
        matrix = np.full((len(rows), len(places)), "" if _has_strings(port) else 0, port.dtype or _FLOAT)
        sharing: dict[int, list[int]] = {}
        for at, place in enumerate(places):
            if place is None:
                continue
            if port.is_map and "=" in str(port.keys[at]) and "=" not in self._layout.names[place]:
                sharing.setdefault(place, []).append(at)
            else:
                matrix[:, at] = self._column(port, rows, columns[place], place)
        for place, own in sharing.items():
            self._one_hot(port, columns[place], own, matrix)
        if port.shape is None:
            return matrix
        free = [at for at, size in enumerate(port.shape[1:]) if not isinstance(size, int)]
        sizes = [size if isinstance(size, int) else 1 for size in port.shape[1:]]
        if len(free) > 1 or len(places) % prod(sizes):
            raise InputError(f"rows of {len(places)} columns do not say what shape input {port.name!r} has")
        return matrix.reshape(len(rows), *(-1 if at in free else size for at, size in enumerate(sizes)))

    def _block(self, rows: list[Row]) -> Block:
        width = len(self._layout.names)
        for row in rows:
            if len(row.cells) != width:
                self._check_width(row)
        columns = list(zip(*(row.cells for row in rows)))
        return Block(rows, {port.name: self._feed(port, rows, columns) for port in self._ports})

    def _adds_up(self, row: Row) -> bool:
        """Whether any of its numbers is the sum of those above it."""
        for place, total in self._sums.items():
            with suppress(CellError, IndexError):
                if place is not None and total:
                    (value,) = self._numbers.read([row.cells[place]], np.dtype(np.float64), None)
                    if isclose(value, total, rel_tol=1e-3):
                        return True
        return False

    def blocks(self, most: int) -> Iterator[Block]:
        """Of at most so many rows. A spreadsheet's last row of totals is left out."""
        most = max(min(most, _BLOCK_CELLS // len(self._layout.names)), 1)
        held: list[Row] = []
        longest = done = 0
        for row in self._rows.after(self._layout.separator, self._layout.skipped):
            length = sum(map(len, row.cells))
            if len(held) == most or (held and (len(held) + 1) * max(longest, length) > _BLOCK_CHARACTERS):
                yield self._block(held)
                held, longest, done = [], 0, done + len(held)
            held.append(row)
            longest = max(longest, length)
        if not held:
            raise InputError(f"{self._rows.path} has no rows of data")
        label = next(filter(None, map(str.strip, held[-1].cells)), "")
        if done + len(held) > 2 and _TOTAL.fullmatch(label):
            *earlier, last = held
            yield from [self._block(earlier)] if earlier else []
            if self._adds_up(last):
                self._later.append(f"row {last.number} holds totals, and is left out")
                return
            held = [last]
        yield self._block(held)


def _has_strings(port: Port) -> bool:
    return port.dtype is not None and port.dtype.hasobject
