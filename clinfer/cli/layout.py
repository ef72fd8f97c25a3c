"""Tables, sentences and progress for the instruments: plain text that fits 80 columns and a pipe."""

import math
import shutil
import sys
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from clinfer.cli.terminal import plain, show, tell

_SECONDS_BETWEEN_LOG_LINES = 5.0
_NARROWEST_NAME = 12
_LONG_RUN = 5


def width() -> int:
    return max(shutil.get_terminal_size().columns, 60) if sys.stdout.isatty() else 80


def number(value: float | None) -> str:
    """Three significant digits, and no exponent for a size that a time or a rate can have."""
    if value is None:
        return "-"
    return (
        f"{value:.0f}"
        if value >= 99.95
        else f"{value:.1f}"
        if value >= 9.995
        else f"{value:.{2 + (value < 1)}f}"
    )


def size(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f} MB" if nbytes >= 1e5 else f"{nbytes / 1e3:.1f} kB"


def dimensions(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "any shape"
    sizes = ["?" if size is None else str(size) for size in shape]
    return "x".join(sizes) or "scalar" if all(map(str.isdigit, sizes)) else f"[{', '.join(sizes)}]"


def shapes_line(shapes: Mapping[str, Sequence[int]]) -> str:
    """A long run of inputs of one shape, as a decoder's cache is, takes one entry."""
    entries = []
    for text, group in groupby(shapes, lambda name: dimensions(shapes[name])):
        first, *others = group
        if len(others) < _LONG_RUN:
            entries += [f"{name} {text}" for name in (first, *others)]
        else:
            entries.append(f"{first} and {len(others)} more {text}")
    return ", ".join(entries) or "no inputs"


def say(text: str, indent: int = 0) -> None:
    """Wrapped, but never within a name."""
    first, rest = " " * indent, " " * (indent + 2)
    lines = textwrap.wrap(
        plain(text),
        width(),
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    print("\n".join(lines))


def table_lines(rows: Sequence[Sequence[str]], align: str, elastic: int = 0) -> list[str]:
    """`align` has < or > for each column. Cells of the `elastic` one lose their start if space is short."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in cells) for column in range(len(align))]
    excess = sum(widths) + 2 * (len(widths) - 1) - width()
    if excess > 0:
        room = widths[elastic] = max(widths[elastic] - excess, min(widths[elastic], _NARROWEST_NAME))
        for row in cells:
            row[elastic] = row[elastic] if len(row[elastic]) <= room else ".." + row[elastic][2 - room :]
    return ["  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, align, widths)).rstrip() for row in cells]


def show_table(rows: Sequence[Sequence[str]], align: str, elastic: int = 0) -> None:
    for line in table_lines(rows, align, elastic):
        show(line)


def jsonable(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become strings."""
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


class Status:
    """Call it with what is going on. A terminal gets one redrawn line, and a log a line now and then."""

    def __init__(self) -> None:
        self._live, self._shown, self._width = sys.stderr.isatty(), time.monotonic(), 0

    def __call__(self, message: str) -> None:
        if self._live:
            line = plain(message)[-(shutil.get_terminal_size().columns - 1) :]
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(line)
        elif time.monotonic() - self._shown >= _SECONDS_BETWEEN_LOG_LINES:
            self._shown = time.monotonic()
            tell(message)

    def clear(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)


@contextmanager
def status() -> Iterator[Status]:
    line = Status()
    try:
        yield line
    finally:
        line.clear()


def tell_notes(notes: Sequence[str]) -> None:
    for note in notes:
        tell(f"note: {note}")
