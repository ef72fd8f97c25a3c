"""`clinfer run`."""

import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from clinfer.cli import options
from clinfer.cli.layout import tell_notes
from clinfer.cli.terminal import show, show_json
from clinfer.errors import ClinferError
from clinfer.plan.options import SessionConfig

if TYPE_CHECKING:
    from clinfer.files.arrays import Array
    from clinfer.files.preprocessing import Preprocessing
    from clinfer.ir.graph import Port

_DRAWINGS = ("auto", "picture", "depth", "mask")
_JOBS, _TABLES = "Folder jobs", "CSV tables"

Output = Annotated[
    str | None,
    Option("-o", "--output", metavar="FILE", help="Save to .npz, .npy, .csv or .png, or a job's to FOLDER/."),
]
Softmax = Annotated[bool, Option("--softmax", help="Turn the scores into probabilities.")]
Draw = Annotated[
    str | None,
    Option(
        metavar="auto|picture|depth|mask",
        help="How to read an output for -o FILE.png. A job then saves PNGs.",
    ),
]
TableFile = Annotated[
    Path | None, Option(metavar="FILE.csv", help="Write each file's top classes.", rich_help_panel=_JOBS)
]
Top = Annotated[int | None, Option(min=1, metavar="K", help="Show the K classes that score highest.")]
LabelsFile = Annotated[Path | None, Option(metavar="FILE", help="Class names, one a line.")]
Batch = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Files in a run. Default: 32, or 8 on a CPU.", rich_help_panel=_JOBS),
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.", rich_help_panel=_JOBS)
]
Columns = Annotated[
    str | None,
    Option(
        metavar="NAME,...", help="Those for a matrix input, in order. Default: all.", rich_help_panel=_TABLES
    ),
]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether a row names the columns.", rich_help_panel=_TABLES),
]
DecimalMark = Annotated[str | None, Option(metavar=".|,", help="The decimal mark.", rich_help_panel=_TABLES)]


def _save(
    path: Path, arrays: dict[str, "Array"], draw: str, steps: "Preprocessing", inputs: Sequence["Port"]
) -> list[str]:
    from clinfer.atomic_file import replacing
    from clinfer.files.saving import save_outputs

    if not draw:
        save_outputs(path, arrays)
        return []
    from clinfer.files import drawing

    drawn = drawing.draw(arrays, draw, steps, inputs)
    with replacing(path.resolve()) as file:
        drawn.write(file, path.suffix)
    return ["; ".join(filter(None, [drawn.reading, drawn.detail]))]


def _is_folder(path: Path) -> bool:
    from clinfer.files.arrays import is_data_set

    return os.path.isdir(path) and not is_data_set(path)


def _has_one_free_input(model: str, named: Sequence[str], config: SessionConfig) -> bool:
    from clinfer.engine.model import Model
    from clinfer.files.inputs import split_named

    on_one_device = replace(config, device=str(config.device or "").partition(",")[0])
    with Model(model, **vars(on_one_device)) as session:
        names = [port.name for port in session.inputs]
        return len({*names} - session.optional - dict(split_named(named, names)).keys()) == 1


@options.with_session_flags()
def run(
    model: options.Model,
    inputs: options.Inputs = None,
    named: options.NamedInputs = None,
    output: Output = None,
    top: Top = None,
    labels: LabelsFile = None,
    json: options.Json = False,
    *,
    keywords: options.Keywords,
    shape: options.Shapes = None,
    dim: options.Dims = None,
    preset: options.Preset = None,
    resize: options.Resize = None,
    crop: options.Crop = None,
    scale: options.Scale = 1.0,
    mean: options.Mean = None,
    std: options.Std = None,
    channel_order: options.ChannelOrder = "rgb",
    batch: Batch = None,
    scheduler: Scheduler = None,
    table: TableFile = None,
    softmax: Softmax = False,
    draw: Draw = None,
    text: options.Texts = None,
    tokenizer: options.TokenizerFile = None,
    sample_rate: options.SampleRate = None,
    columns: Columns = None,
    header: Header = None,
    decimal: DecimalMark = None,
) -> None:
    """Run a model on arrays, pictures, sound, text, a table or a folder; with no input, on random values."""
    started = time.perf_counter()
    from clinfer.files.inputs import files_read
    from clinfer.files.labels import load_labels
    from clinfer.files.preprocessing import Preprocessing, parse_preprocessing
    from clinfer.files.saving import DRAWN_SUFFIXES, check_destination, flatten, refuse_overwriting
    from clinfer.tools.run import summary

    paths = inputs or []
    preprocessing = parse_preprocessing(preset, resize, crop, scale, mean, std, channel_order, sample_rate)
    if draw not in (None, *_DRAWINGS):
        raise ClinferError(f"--draw must be one of {', '.join(_DRAWINGS)}, not {draw!r}")
    if tokenizer and not text:
        raise ClinferError("--tokenizer needs --text")
    class_names, notes = load_labels(labels) if labels else (None, [])
    top = top or (summary.USUAL_TOP if labels else 0)
    config = SessionConfig.of(**keywords)
    tell_notes(notes)

    named, destination = named or [], None if output is None else Path(output)
    if any(path.suffix.lower() in (".csv", ".tsv") and not path.is_dir() for path in paths):
        from clinfer.cli.run_table import Presentation, run_table
        from clinfer.files.tables.layout import TableOptions

        if (
            len(paths) > 1
            or any((table, scheduler, draw, shape, dim, text))
            or preprocessing != Preprocessing()
        ):
            raise ClinferError(
                "a table must be the only INPUT, and takes no option of pictures, text or jobs"
            )
        reading = TableOptions(columns.split(",") if columns else (), header, decimal)
        shown = Presentation(softmax, top, class_names, json)
        return run_table(model, paths[0], named, destination, reading, shown, batch, keywords)
    if columns or decimal or header is not None:
        raise ClinferError("--columns, --header and --decimal need a .csv file as INPUT")
    is_to_folder = output is not None and output.endswith(("/", os.sep))
    may_be_job = len(paths) > 1 and not (destination and destination.suffix and not destination.is_dir())
    if (
        any(map(_is_folder, paths))
        or (paths and (is_to_folder or table))
        or (may_be_job and _has_one_free_input(model, named, config))
    ):
        from tempfile import TemporaryDirectory

        from clinfer.cache.settings import cache_root
        from clinfer.cli.job import Reporting, run_job
        from clinfer.tools.jobs.job import Job, common_folder

        if len(paths) > 1 and any(map(_is_folder, paths)):
            raise ClinferError("a folder must be the only INPUT; give what every run shares by -i NAME=FILE")
        if output is None and (scheduler or draw or not (table or top)):
            otherwise = "" if scheduler or draw else ", or --table or --top"
            raise ClinferError(f"a job needs -o FOLDER for its results{otherwise}")
        if shape or dim or text:
            raise ClinferError(
                "a job's files give the inputs and their shapes; --batch says how many run together"
            )
        source, files = (paths[0], None) if _is_folder(paths[0]) else common_folder(paths)
        # A worker has another folder and environment.
        device, sent = keywords.pop("device", None), keywords | config.plan_options.changed
        if "cache_dir" in sent:
            sent["cache_dir"] = cache_root(sent["cache_dir"])
        with TemporaryDirectory() if output is None else nullcontext(output) as folder:
            settings = sent, preprocessing, tuple(named), batch or 0, softmax, draw or ""
            reporting = Reporting(top, class_names, json, table, keeps_results=output is not None)
            run_job(Job(model, source, Path(folder), *settings), files, device, scheduler, reporting)
        return

    if batch or scheduler or table:
        raise ClinferError("--batch, --scheduler and --table need a folder as INPUT, or several files")
    is_drawn = destination is not None and destination.suffix.lower() in DRAWN_SUFFIXES
    if draw and not is_drawn:
        raise ClinferError("--draw needs -o FILE.png")
    from clinfer.engine.model import Model
    from clinfer.engine.source import model_files
    from clinfer.files.probabilities import are_probabilities, with_softmax
    from clinfer.tools.run.feeds import gather_inputs

    importing, notes = time.perf_counter() - started, []
    with Model(model, **keywords) as session:
        session.timings.seconds["import"] += importing
        graph = session.outline
        names = [port.name for port in graph.outputs]
        if destination is not None:
            check_destination(destination, names)
            sources = [*model_files(model, graph.external_files), *files_read(paths, named, graph.inputs)]
            refuse_overwriting("-o", destination, [*sources, *filter(None, (labels, tokenizer))])
        if text:
            from clinfer.tools.inputs.texts import with_texts

            named, *notes = with_texts(graph, text, model, tokenizer, named)
        feeds, further = gather_inputs(graph, paths, named, shape, dim, preprocessing, is_drawn)
        tell_notes(notes := notes + further)
        arrays = flatten(dict(zip(names, session.run(None, feeds))))
        report = session.report()

    arrays, note = with_softmax(arrays) if softmax else (arrays, "")
    described, later = summary.describe(arrays, top, class_names, graph.outputs), [note] if softmax else []
    if not softmax and not all(are_probabilities(arrays[x["name"]]) for x in described if "top" in x):
        later.append("these scores are not probabilities; --softmax gives those")
    if destination is not None:
        later += _save(destination, arrays, (draw or "auto") if is_drawn else "", preprocessing, graph.inputs)
    tell_notes(later)
    if json:
        timings = {**report["timings_ms"], "total": round(1000 * (time.perf_counter() - started), 3)}
        show_json(
            {**report, "model": model, "timings_ms": timings, "outputs": described, "notes": notes + later}
        )
    else:
        for line in summary.lines(described):
            show(line)
