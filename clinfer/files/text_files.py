"""Reads a text file of any length, line by line."""

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clinfer import limits
from clinfer.errors import InputError

_HEAD = 1 << 20  # bytes that decide the encoding
_UNDECODED = re.compile("[\0\udc80-\udcff]")


class TextFile:
    """Its lines keep their ends. The path - is standard input."""

    def __init__(self, path: Path, file: "io.BufferedReader[io.FileIO]") -> None:
        self.path = path
        self.notes: list[str] = []
        head = file.peek(_HEAD)
        self._encoding: str = json.detect_encoding(head)
        if self._encoding == "utf-8" and not head.isascii() and (file.seekable() or b"\n" in head):
            from bs4 import UnicodeDammit  # slow to import

            # As for labels. The last fits any bytes, so nothing is left to a guess.
            whole_lines = head if len(head) < _HEAD and file.seekable() else head.rpartition(b"\n")[0]
            found = UnicodeDammit(whole_lines, user_encodings=["utf-8", "windows-1252", "latin-1"])
            self._encoding = found.original_encoding or "utf-8"
        if not self._encoding.startswith("utf"):
            self.notes.append(f"{path}: not UTF-8, so read as {self._encoding.title()}")
        self._text = io.TextIOWrapper(file, self._encoding, "surrogateescape", newline="")
        self.line_number = 0

    def __iter__(self) -> Iterator[str]:
        longest = limits.LINE_LENGTH.value
        try:
            while line := self._text.readline(longest + 1):
                self.line_number += 1
                if len(line) > longest:
                    limits.LINE_LENGTH.check(len(line), f"{self.path}, line {self.line_number},", InputError)
                if ("\0" in line or not line.isascii()) and _UNDECODED.search(line):
                    raise self._undecoded(self.line_number, ", since it holds a NUL" if "\0" in line else "")
                yield line.lstrip("\ufeff")  # joined files have a mark each
        except UnicodeError:
            raise self._undecoded(self.line_number + 1) from None

    def _undecoded(self, line: int, reason: str = "") -> InputError:
        name = self._encoding.removesuffix("-sig").upper()
        return InputError(
            f"{self.path}, line {line}: this is not {name} text{reason}; save the file as UTF-8"
        )


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    is_input = str(path) == "-"
    try:
        raw = io.FileIO(sys.stdin.fileno() if is_input else path, closefd=not is_input)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    with io.BufferedReader(raw, _HEAD) as file:
        yield TextFile(path, file)
