"""Numbers, shapes and sentences for the instruments: plain text that fits 80 columns and a pipe."""

import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from itertools import groupby

from clinfer.cli.terminal import plain, tell

_LONG_RUN = 5


def width() -> int:
    return max(shutil.get_terminal_size().columns, 60) if sys.stdout.isatty() else 80


def number(value: float | None) -> str:
    """Three significant digits, and no exponent for a size that a time or a rate can have."""
    if value is None:
        return "-"
    decimals = 0 if value >= 99.95 else 1 if value >= 9.995 else 2 if value >= 1 else 3
    return f"{value:.{decimals}f}"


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
    wrapper = textwrap.TextWrapper(width(), first, rest, break_long_words=False, break_on_hyphens=False)
    print(wrapper.fill(plain(text)))


def tell_notes(notes: Sequence[str]) -> None:
    for note in notes:
        tell(f"note: {note}")
