"""`--table`: a job's top classes as one CSV file."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from clinfer.atomic_file import replacing
from clinfer.errors import ClinferError, InputError
from clinfer.files.saving import refuse_link_loop
from clinfer.files.tables.writing import as_text


class Table:
    def __init__(self, path: Path) -> None:
        refuse_link_loop("--table", path)
        if path.is_dir() or not path.absolute().parent.is_dir():
            raise ClinferError(f"--table: {path} must be a file in a folder that exists")
        self.path = path
        self._rows: list[tuple[str, int, Sequence[Mapping[str, Any]]]] = []

    def add(self, name: str, described: Sequence[Mapping[str, Any]]) -> None:
        """The first ranked output, preferring scores to integers, which are usually labels."""
        if not (ranked := [entry for entry in described if "top" in entry]):
            raise InputError("--table needs an output of class scores, and the model has none")
        best = min(ranked, key=lambda entry: "float" not in entry["dtype"])
        self._rows += [(name, index, row) for index, row in enumerate(best["top"])]

    def save(self) -> None:
        """In the order of the files' names. With no row, an earlier table stays."""
        if not self._rows:
            return
        keys = {"index": "class", "label": "label", "score": "score"}
        keys = {key: title for key, title in keys.items() if key in self._rows[0][2][0]}
        ranks, has_rows = max(len(row) for *_, row in self._rows), any(index for _, index, _ in self._rows)
        writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
        titles = [f"{title}_{rank}" for rank in range(1, ranks + 1) for title in keys.values()]
        writer.writerow(["file", "row", *titles] if has_rows else ["file", *titles])
        for name, index, row in sorted(self._rows, key=lambda x: x[:2]):
            cells = [name, index] if has_rows else [name]
            cells += [entry[key] for entry in row for key in keys]
            writer.writerow([as_text(cell) if isinstance(cell, str) else cell for cell in cells])
        with replacing(self.path.resolve()) as file:
            file.write(text.getvalue().encode(errors="backslashreplace"))
