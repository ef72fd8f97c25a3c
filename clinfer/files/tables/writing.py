"""Writes blocks of results as CSV, or as NumPy's files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from zipfile import ZipFile

import numpy as np

from clinfer.atomic_file import replacing
from clinfer.errors import ClinferError
from clinfer.files.saving import NpyRows, open_member
from clinfer.ir.tensor import Array

Results = Mapping[str, Array]  # each with a row for each row
Writer = Callable[[Results], None]


def as_text(cell: str) -> str:
    """A spreadsheet takes these beginnings for a formula, and an apostrophe before them for text."""
    return (
        f"'{cell}"
        if cell.startswith(("\t", "\r")) or cell.lstrip().startswith(tuple("=+-@＝＋－＠"))
        else cell
    )


class CsvWriter:
    """Strings are in quotes, and numbers have as many digits as tell them from their neighbours."""

    def __init__(
        self,
        write: Callable[[str], object],
        classes: Callable[[str, int], Sequence[str] | None],
        separator: str = ",",
        escape: Callable[[str], str] = str,
    ) -> None:
        """`classes` may name the columns of an output, given its name and their number."""
        self._write, self._classes, self._separator, self._escape = write, classes, separator, escape
        self._widths: list[int] | None = None

    def _quoted(self, text: str) -> str:
        return '"' + self._escape(as_text(text)).replace('"', '""') + '"'

    def _cells(self, column: Array) -> list[str]:
        if column.dtype.kind in "OU":
            texts = column.tolist()
            return [*map({text: self._quoted(text) for text in set(texts)}.__getitem__, texts)]
        numbers = column.astype(np.float32) if column.dtype.isbuiltin == 2 else column  # bfloat16
        cells: list[str] = numbers.astype(str).tolist()
        return cells

    def _titles(self, name: str, width: int) -> list[str]:
        parts = self._classes(name, width) or (range(width) if width != 1 else ())
        return [f"{name}_{part}" for part in parts] or [name][:width]

    def __call__(self, results: Results) -> None:
        matrices = {
            name: array.reshape(len(array), -1 if array.size else 0) for name, array in results.items()
        }
        widths, lines = [matrix.shape[1] for matrix in matrices.values()], []
        if self._widths is None:
            self._widths = widths
            titles = (title for name, width in zip(matrices, widths) for title in self._titles(name, width))
            lines.append(self._separator.join(map(self._quoted, titles)))
        if widths != self._widths:
            raise ClinferError("the results' rows differ in length, so no table can hold them")
        columns = [self._cells(column) for matrix in matrices.values() for column in matrix.T]
        self._write("\n".join([*lines, *map(self._separator.join, zip(*columns)), ""]))


@contextmanager
def array_writer(path: Path) -> Iterator[Writer]:
    """For an .npz file, or with one result for an .npy file. It is replaced if the block succeeds."""
    with ExitStack() as stack:
        arrays: dict[str, NpyRows] = {}

        def write(results: Results) -> None:
            for name, block in results.items():
                if name not in arrays:
                    arrays[name] = NpyRows(stack.enter_context(TemporaryFile(dir=path.resolve().parent)))
                arrays[name].add(block)

        file = stack.enter_context(replacing(path.resolve()))
        yield write
        if path.suffix.lower() == ".npy":
            (rows,) = arrays.values()
            rows.write_to(file)
            return
        with ZipFile(file, "w") as archive:
            for name, rows in arrays.items():
                with open_member(archive, name) as member:
                    rows.write_to(member)
