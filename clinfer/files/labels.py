"""Reads class names: one a line, or JSON."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from clinfer.errors import InputError
from clinfer.files.arrays import reading, refuse_impostors

_MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class Labels:
    path: Path
    lines: list[str]

    def names(self, classes: int) -> list[str] | None:
        """None unless the count is exact, since one line too many shifts every name."""
        if len(self.lines) == classes:
            return self.lines  # a blank line is then a class with no name
        names = [line for line in self.lines if line]
        return names if len(names) == classes else None


def _decode(data: bytes) -> tuple[str, list[str]]:
    from bs4 import UnicodeDammit  # slow to import

    # After a byte-order mark, the first that fits. The last fits any bytes, so nothing is left to a guess.
    found = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"])
    text, encoding = found.unicode_markup or "", str(found.original_encoding)
    if "\0" in text:
        raise InputError("this is not text in UTF-8, nor in UTF-16 with a byte-order mark")
    return text, [] if encoding.startswith("utf") else [f"not UTF-8, so read as {encoding.title()}"]


def _name(entry: object) -> str:
    entry = entry[-1] if isinstance(entry, list) and entry else entry
    if isinstance(entry, list | dict):
        raise InputError(f"{json.dumps(entry)[:60]} is no class name")
    return "" if entry is None else entry if isinstance(entry, str) else json.dumps(entry)


def _from_json(text: str, must_be: bool) -> list[str] | None:
    """A list of names, or names by number, as in a Hugging Face config or Keras's class index."""
    try:
        table = json.loads(text)
    except ValueError as error:
        if must_be:
            raise InputError(f"this is not valid JSON: {error}") from None
        return None
    if isinstance(table, dict):
        table = table.get("id2label", table)
        if not isinstance(table, dict) or set(table) != set(map(str, range(len(table)))):
            raise InputError("JSON labels must be a list, or be keyed by every class number from 0")
        table = [table[str(number)] for number in range(len(table))]
    if not isinstance(table, list):
        if must_be:
            raise InputError("JSON labels must be a list, or be keyed by every class number from 0")
        return None
    return [_name(entry) for entry in table]


def load_labels(path: Path) -> tuple[Labels, list[str]]:
    """The labels, and lines for the user that say what was assumed."""
    with reading(path), path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
        refuse_impostors(data[:32])
        if len(data) > _MOST_BYTES:
            raise InputError("it is too large to be a list of labels")
        text, notes = _decode(data)
        # Not `splitlines`, which also breaks at characters that a name may hold.
        plain_lines = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a").rstrip().split("\n")
        is_json = path.suffix.lower() == ".json" or bool(re.match(r'\s*[\[{]\s*"', text))
        if (lines := _from_json(text, is_json)) is None:
            lines = [line.strip().lstrip("\ufeff") for line in plain_lines]
    return Labels(path, lines), [f"{path}: {note}" for note in notes]
