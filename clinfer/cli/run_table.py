"""`clinfer run MODEL table.csv`."""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clinfer.atomic_file import replacing
from clinfer.cli.layout import tell_notes
from clinfer.cli.progress import Status
from clinfer.cli.terminal import plain, show_json
from clinfer.dtypes import is_float
from clinfer.engine.model import Model
from clinfer.engine.source import model_files
from clinfer.errors import ClinferError, InputError
from clinfer.files.inputs import Feeder, files_read
from clinfer.files.labels import Labels
from clinfer.files.probabilities import with_softmax
from clinfer.files.saving import check_file
from clinfer.files.tables.layout import TableOptions
from clinfer.files.tables.reading import TableReader
from clinfer.files.tables.writing import CsvWriter, Writer, array_writer
from clinfer.files.text_files import open_text
from clinfer.ir.graph import Port
from clinfer.ir.tensor import Array
from clinfer.tools.run.table import TableRun, block_rows, expectations, ranked

_MANY = 100_000  # rows; fewer need no word of progress


@dataclass(frozen=True)
class Presentation:
    softmax: bool
    top: int | None
    labels: Labels | None
    json: bool


class _Results:
    """What is made of the model's outputs."""

    def __init__(self, ports: Sequence[Port], shown: Presentation, is_one_array: bool) -> None:
        self._keys = {port.name: [*map(str, port.keys)] for port in ports}
        self._shown, self._is_one_array = shown, is_one_array
        self.notes: dict[str, None] = {}

    def classes(self, name: str, width: int) -> Sequence[str] | None:
        labels = self._shown.labels
        return (labels and name in self._keys and labels.names(width)) or self._keys.get(name)

    def __call__(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        results, shown = dict(outputs), self._shown
        if shown.softmax:
            results, note = with_softmax({n: x[:, None] if x.ndim == 1 else x for n, x in results.items()})
            results = {name: array.reshape(outputs[name].shape) for name, array in results.items()}
            self.notes[note] = None
        widths = {name: array[0].size for name, array in results.items() if is_float(array.dtype)}
        if shown.labels and not (widths := {n: w for n, w in widths.items() if shown.labels.names(w)}):
            raise InputError(f"no output has a score for each of the labels in {shown.labels.path}")
        if shown.top:
            if not widths:
                raise InputError("--top needs an output of class scores, and the model has none")
            name = next(iter(widths))
            return ranked(results[name], shown.top, self.classes(name, widths[name]))
        if self._is_one_array and len(results) > 1:
            name = next(iter(results))
            self.notes[f"the .npy file holds the first output, {name!r}; .csv and .npz hold all"] = None
            return {name: results[name]}
        return results


def _writer(stack: ExitStack, destination: Path | None, results: _Results, is_quiet: bool) -> Writer:
    if destination is None:
        return (lambda _: None) if is_quiet else CsvWriter(sys.stdout.write, results.classes, escape=plain)
    if (suffix := destination.suffix.lower()) in (".npy", ".npz"):
        return stack.enter_context(array_writer(destination))
    file = stack.enter_context(replacing(destination.resolve()))
    separator = "\t" if suffix == ".tsv" else ","
    return CsvWriter(
        lambda text: file.write(text.encode(errors="backslashreplace")), results.classes, separator
    )


def run_table(
    model: str,
    table: Path,
    named: Sequence[str],
    destination: Path | None,
    reading: TableOptions,
    shown: Presentation,
    batch: int | None,
    keywords: dict[str, Any],
) -> None:
    started, is_one_array = time.perf_counter(), bool(destination and destination.suffix.lower() == ".npy")
    if shown.top and is_one_array:
        raise ClinferError("--top gives several columns, so -o must end in .csv or .npz")
    count, described = 0, []
    with ExitStack() as stack:
        file = stack.enter_context(open_text(table))
        session = stack.enter_context(Model(model, **keywords))
        graph = session.outline
        if destination:
            sources = [*model_files(model, graph.external_files), *files_read([table], named, graph.inputs)]
            check_file(
                destination,
                (".csv", ".tsv", ".npy", ".npz"),
                [*sources, *([shown.labels.path] if shown.labels else [])],
            )
        feeder = Feeder(graph.inputs, session.optional)
        feeder.add_named(named)
        if not (ports := feeder.waiting):
            raise InputError(f"the model has no input left for {table}")
        run = TableRun(session, ports, feeder.feeds)
        reader = TableReader(file, ports, reading, expectations(session.graph, ports))
        tell_notes(notes := feeder.notes + reader.notes)
        results = _Results(graph.outputs, shown, is_one_array)
        write, status = _writer(stack, destination, results, shown.json), stack.enter_context(Status())
        for block in map(results, run.results(reader, batch or block_rows(graph))):
            write(block)
            count += len(next(iter(block.values())))
            described = [
                {"name": n, "shape": [count, *x.shape[1:]], "dtype": x.dtype.name} for n, x in block.items()
            ]
            if destination and count >= _MANY:
                status(f"ran {count:,} rows")
        report = session.report()
    tell_notes(later := [*reader.final_notes, *results.notes])
    if shown.json:
        report["timings_ms"]["total"] = round(1000 * (time.perf_counter() - started), 3)
        show_json({**report, "model": model, "rows": count, "outputs": described, "notes": notes + later})
