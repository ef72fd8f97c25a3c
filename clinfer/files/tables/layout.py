"""Finds a table's header, and the columns that each of a model's inputs takes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from math import prod
from pathlib import Path

from clinfer.errors import ClinferError, InputError
from clinfer.files.tables.cells import is_number
from clinfer.files.tables.rows import Row, Rows, filled_width
from clinfer.ir.graph import Port

_MOST_ROWS_ABOVE = 50  # the header
_MOST_LISTED = 12
_NO_SEPARATOR = "\x1f"
Places = dict[str, list[int | None]]  # for each input, the column of each element of a row


@dataclass(frozen=True)
class TableOptions:
    columns: Sequence[str] = ()  # the names of those to use, in order
    has_header: bool | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ClinferError(f"--decimal takes . or , and not {self.decimal!r}")
        if self.columns and self.has_header is False:
            raise ClinferError("--columns takes the names in a header, so it cannot go with --no-header")


@dataclass(frozen=True)
class Layout:
    separator: str
    skipped: int  # rows, up to the header
    names: list[str]  # one for each column; empty strings where there is no header
    places: Places
    notes: list[str]


def row_width(port: Port) -> int | None:
    sizes = [size for size in (port.shape or ())[1:] if isinstance(size, int)]
    return prod(sizes) if port.shape is not None and len(sizes) == len(port.shape[1:]) else None


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(f"{name!r:.40}" for name in names[:_MOST_LISTED]) + more


def _loosely(name: str) -> str:
    """Exporters put _ for whatever is no letter or digit."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


class _Header:
    def __init__(self, path: Path, row: Row) -> None:
        self._where = f"{path}, row {row.number}"
        self.names = [cell.strip() for cell in row.cells[: filled_width(row.cells)]]
        self._exact, self._loose = dict[str, list[int]](), dict[str, list[int]]()
        for place, name in enumerate(self.names):
            self._exact.setdefault(name, []).append(place)
            self._loose.setdefault(_loosely(name), []).append(place)

    def find(self, name: str, is_taken: Collection[str] = ()) -> int | None:
        """A column that is spelled just as another name, which `is_taken` holds, is not this one's."""
        alike = self._loose.get(_loosely(name), []) if _loosely(name) else []
        found = self._exact.get(name.strip()) or [at for at in alike if self.names[at] not in is_taken]
        if len(found) > 1:
            raise InputError(f"{self._where}: columns {found[0] + 1} and {found[1] + 1} are both {name!r}")
        return found[0] if found else None

    def _of_keys(self, keys: Sequence[str]) -> list[int | None] | None:
        """A DictVectorizer's key NAME=VALUE is 1 where the column NAME holds VALUE."""
        taken, places = {*keys}, []
        for key in keys:
            own = self.find(key, taken)
            places.append(self.find(key.partition("=")[0], taken) if own is None and "=" in key else own)
        return places if any(place is not None for place in places) else None

    def of_inputs(self, ports: Sequence[Port]) -> Places:
        """Those that are named here. A matrix's columns may be named NAME_0, NAME_1 and so on."""
        places, taken = Places(), {port.name for port in ports}
        for port in ports:
            width, found = row_width(port), None
            is_column = width == 1 or (width is None and len(ports) > 1)
            if port.is_map:
                found = self._of_keys([*map(str, port.keys)])
            elif is_column and (place := self.find(port.name, taken)) is not None:
                found = [place]
            elif width and width <= len(self.names):
                parts = [self.find(f"{port.name}_{index}") for index in range(width)]
                found = None if None in parts else parts
            if found:
                places[port.name] = found
        return places


def _count(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_comment(cells: list[str], separator: str) -> bool:
    return (_count(cells) == 1 or separator == " ") and " ".join(cells[:2]).startswith(("# ", "```"))


def _is_set_apart(head: list[Row], place: int) -> bool:
    """Whether empty rows lie above this one, and none below it."""
    numbers = [row.number for row in head[max(place - 1, 0) : place + 2]]
    return len(numbers) == 3 and numbers[0] + 1 < numbers[1] == numbers[2] - 1


class _Search:
    def __init__(
        self, rows: Rows, ports: Sequence[Port], options: TableOptions, known: Collection[str]
    ) -> None:
        self._rows, self._ports, self._options, self._known = rows, ports, options, known
        self._is_numeric = not any(port.dtype is not None and port.dtype.hasobject for port in ports)

    def _head(self, separator: str) -> list[Row]:
        """Without the comments, or the fence from Markdown, above it."""
        head = self._rows.head(separator)
        if self._options.has_header is False:
            return head
        return [*dropwhile(lambda row: _is_comment(row.cells, separator), head)]

    def _named(self, head: list[Row]) -> tuple[int, int]:
        """How many of the wanted names the best row has, and its place."""
        counts = []
        for row in head[:_MOST_ROWS_ABOVE]:
            header = _Header(self._rows.path, row)
            try:
                chosen = [header.find(name) for name in self._options.columns]
                found = [chosen] if chosen else header.of_inputs(self._ports).values()
                counts.append(len({place for places in found for place in places} - {None}))
            except InputError:
                counts.append(1 if not any(counts) else 0)  # if this is the header, the fault shows again
            if counts[-1] > max(_count(row.cells) // 2, 1):
                break
        return max(counts, default=0), counts.index(max(counts)) if counts else 0

    def _first_row(self, head: list[Row]) -> int:
        """The place of the header or the first data, which comes after any title."""
        usual = Counter(_count(row.cells) for row in reversed(head[-20:])).most_common(1)[0][0]
        # In one column, only a gap tells a title from a header.
        if (
            usual == _count(head[0].cells) == 1
            and _is_set_apart(head, 1)
            and self._options.has_header is None
        ):
            if not self._is_numeric:
                raise InputError(
                    f"{self._rows.path}, row {head[0].number}, column 1: this may be a title or the header; "
                    "remove a title, or give --header"
                )
            return 0 if any(is_number(row.cells[0]) for row in head[:2]) else 1
        for place, (_, cells) in enumerate(head[:_MOST_ROWS_ABOVE]):
            is_data = self._is_numeric and is_number(next(cell for cell in cells if cell.strip()))
            if is_data or _count(cells) + (not cells[0].strip()) >= usual:  # pandas's index has no name
                return place
        return 0

    def _is_header(self, row: Row) -> bool:
        cells = [cell.strip() for cell in row.cells if cell.strip()]
        if self._options.has_header is not None:
            return self._options.has_header
        if cells == [*map(str, range(len(cells)))] and len(cells) > 1:
            if not row.cells[0].strip():  # above pandas's index
                return True
            raise InputError(
                f"{self._rows.path}, row {row.number}: 0, 1 and so on may be data or the columns' names; "
                "say which with --no-header or --header"
            )
        return not any(is_number(cell) or cell in self._known for cell in cells)

    def layout(self) -> Layout:
        path, ports = self._rows.path, self._ports
        may_be_spaces = self._is_numeric and len(ports) == 1 and (row_width(ports[0]) or 1) > 1
        heads = {separator: self._head(separator) for separator in self._rows.separators(may_be_spaces)}
        scores = {x: self._named(head) for x, head in heads.items() if self._options.has_header is not False}
        separator = max(heads, key=lambda x: scores.get(x, (0,))[0])
        if not (head := heads[separator]):
            raise InputError(f"{path} has no rows")
        count, place = scores.get(separator, (0, 0))
        is_named = count > 1 or (count == 1 and self._is_lone_header(head, place))
        start = place if is_named else self._first_row(head)
        first = head[start]
        if not is_named and not self._is_header(first):
            return self._without_header(separator, head, start)
        header, notes = (
            _Header(path, first),
            [f"the header is row {first.number}"] if first.number > 1 else [],
        )
        if not is_named and not self._is_numeric and self._options.has_header is None:
            notes = [f"row {first.number} is taken for the header; --no-header reads it as data"]
        places = self._places(header)
        used = {place for own in places.values() for place in own}
        if unused := [name for place, name in enumerate(header.names) if place not in used and name]:
            notes.append(f"the model does not read {listed(unused)}")
        if len(first.cells) == 1 and not self._is_numeric:
            separator = _NO_SEPARATOR  # a spreadsheet quotes only the texts that hold its own
        return Layout(separator, first.number, header.names, places, notes)

    def _is_lone_header(self, head: list[Row], place: int) -> bool:
        """One name alone may as well be a word in a title, or in the data."""
        cells = head[place].cells
        if any(cell in self._known for cell in cells) and not self._options.has_header:
            return False
        if len(cells) == 1 == len(head[-1].cells):
            return place < 2 or (place < 6 and _is_set_apart(head, place))
        return place == self._first_row(head)

    def _without_header(self, separator: str, head: list[Row], start: int) -> Layout:
        path, ports = self._rows.path, self._ports
        if len(ports) > 1 or ports[0].is_map or self._options.columns:
            wanted = self._options.columns or [*map(str, ports[0].keys)] or [port.name for port in ports]
            raise InputError(f"{path}, row {head[start].number}: this is no header with {listed(wanted)}")
        start = next((place for place in range(start) if _count(head[place].cells) > 1), start)
        width = max(filled_width(row.cells) for row in head[start:]) if row_width(ports[0]) is None else 0
        names = [""] * (width or row_width(ports[0]) or 0)
        notes = [f"the data start in row {head[start].number}"] if head[start].number > 1 else []
        return Layout(separator, head[start].number - 1, names, {ports[0].name: [*range(len(names))]}, notes)

    def _places(self, header: _Header) -> Places:
        path, ports, chosen = self._rows.path, self._ports, self._options.columns
        have = f"its columns are {listed([name for name in header.names if name])}"
        rest = [header.find(name) for name in chosen]
        if None in rest:
            raise InputError(f"{path} has no column {chosen[rest.index(None)]!r}; {have}")
        places = {} if chosen and len(ports) == 1 and not ports[0].is_map else header.of_inputs(ports)
        if not (waiting := [port for port in ports if port.name not in places]):
            if chosen:
                raise InputError("--columns is for an input that takes columns in order, and all go by name")
            return places
        port, width = waiting[0], row_width(waiting[0])
        if len(waiting) > 1 or port.is_map or (width == 1 and len(ports) > 1 and not chosen):
            wanted = [*map(str, port.keys)] or [port.name for port in waiting]
            raise InputError(f"{path} has no column {listed(wanted)}; {have}")
        used = {place for own in places.values() for place in own}
        if not chosen:
            rest = [place for place in range(len(header.names)) if place not in used]
            if not header.names[0] and len(rest) != width:  # pandas writes its index with no name
                rest = rest[1:]
        if width not in (None, len(rest)) or not rest:
            fix = "; choose with --columns NAME,NAME" if not chosen and len(rest) > (width or 0) else ""
            raise InputError(
                f"input {port.name!r} takes {width} column{'' if width == 1 else 's'}, and {path} gives it "
                f"{len(rest)}: {listed([header.names[place or 0] for place in rest])}{fix}"
            )
        return places | {port.name: rest}


def find_layout(rows: Rows, ports: Sequence[Port], options: TableOptions, known: Collection[str]) -> Layout:
    """`known` holds the model's categories, which no header has."""
    return _Search(rows, ports, options, known).layout()
