"""`clinfer run`."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from clinfer.cli import options
from clinfer.cli.terminal import show, show_json, tell
from clinfer.errors import ClinferError, InputError

if TYPE_CHECKING:
    from clinfer.engine.decoder import Decoder
    from clinfer.files.arrays import Array
    from clinfer.ir.graph import Graph

_DEFAULT_TOP = 5
_JOBS = "Folder jobs"

Output = Annotated[
    Path | None,
    Option(
        "-o", "--output", metavar="FILE", help="Save to an .npz or .npy file, or a job's results to a folder."
    ),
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


def _random_feeds(
    graph: "Graph", shape: Sequence[str] | None, dim: Sequence[str] | None
) -> tuple[dict[str, "Array"], list[str]]:
    from clinfer.tools.shapes import made_up_feeds, names_text, resolve_shapes

    required = [port for port in graph.inputs if port.name not in graph.initializers]
    specs, guesses = resolve_shapes(required, shape, dim, graph=graph)
    notes = [f"no input file was given, so {names_text(list(specs))} get random values"] if specs else []
    return made_up_feeds(graph, specs), notes + guesses


def _decoder_feeds(
    graph: "Graph",
    decoder: "Decoder",
    paths: Sequence[Path],
    named: Sequence[str] | None,
    shape: Sequence[str] | None,
    dim: Sequence[str] | None,
) -> tuple[dict[str, "Array"], list[str]]:
    """The mask, the positions and an empty cache follow from the tokens. Nothing random is added to them."""
    from clinfer.tools.setup import gather_feeds

    feeds, notes, made_up = gather_feeds(graph, paths, named, shape, dim)
    needed = [decoder.tokens.name, *(c.past.name for c in decoder.caches if feeds[c.past.name].any())]
    if missing := [name for name in needed if name in made_up]:
        raise InputError(f"no value was given for the model's inputs {missing}; use -i NAME=FILE")
    return feeds, notes


def run(
    model: options.Model,
    inputs: options.Inputs = None,
    named: options.NamedInputs = None,
    output: Output = None,
    top: Top = None,
    labels: LabelsFile = None,
    json: options.Json = False,
    device: options.Device = None,
    mem: options.Mem = "auto",
    precision: options.Precision = "fp32",
    keep_fp32: options.KeepFp32 = None,
    conv: options.Conv = "auto",
    no_tensor_cores: options.NoTensorCores = False,
    power: options.Power = "normal",
    cache_dir: options.CacheDir = None,
    no_cache: options.NoCache = False,
    require_cache: options.RequireCache = False,
    no_host: options.NoHost = False,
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
) -> None:
    """Run a model on arrays, pictures or a folder of them; with no input, on random values."""
    started = time.perf_counter()
    from clinfer.files import load_feeds
    from clinfer.files.arrays import is_data_set
    from clinfer.files.inputs import files_read, is_preprocessing_note
    from clinfer.files.labels import load_labels
    from clinfer.files.preprocessing import Preprocessing, parse_preprocessing
    from clinfer.files.saving import check_destination, flatten, refuse_overwriting, save_outputs
    from clinfer.tools import summary

    paths = inputs or []
    preprocessing = parse_preprocessing(preset, resize, crop, scale, mean, std, channel_order)
    class_names, notes = load_labels(labels) if labels else (None, [])
    top = top or _DEFAULT_TOP * (labels is not None)
    session_options: dict[str, Any] = {
        "mem": mem,
        "precision": precision,
        "keep_fp32": sorted(set(keep_fp32 or ())),
        "conv": conv,
        "tensor_cores": not no_tensor_cores,
        "power": power,
        "cache_dir": cache_dir and cache_dir.absolute(),
        "use_cache": not no_cache,
        "require_cache": require_cache,
        "no_host": no_host,
    }
    for note in notes:
        tell(f"note: {note}")

    if any(os.path.isdir(path) and not is_data_set(path) for path in paths):
        from clinfer.cli.job import run_job
        from clinfer.tools.jobs.job import Job

        if len(paths) > 1:
            raise ClinferError("a folder must be the only INPUT; give what every run shares by -i NAME=FILE")
        if output is None:
            raise ClinferError("a folder of inputs needs -o FOLDER for its results")
        if shape or dim:
            raise ClinferError("a folder's files give the shapes; --batch says how many run together")
        job = Job(model, paths[0], output, session_options, preprocessing, tuple(named or ()), batch or 0)
        run_job(job, device, scheduler, top, class_names, json)
        return

    if batch or scheduler:
        raise ClinferError("--batch and --scheduler need a folder as INPUT")
    from clinfer.engine.model import Model
    from clinfer.engine.source import model_files
    from clinfer.tools.decoder_inputs import decoder_in

    importing = time.perf_counter() - started
    with Model(model, device, **session_options) as session:
        session.timings.seconds["import"] += importing
        graph = session.outline
        ports, optional, names = graph.inputs, graph.initializers, [port.name for port in graph.outputs]
        if output is not None:
            check_destination(output, names)
            sources = [*model_files(model, graph.external_files), *files_read(paths, named or (), ports)]
            refuse_overwriting("-o", output, sources + ([labels] if labels else []))
        if (paths or named) and (decoder := decoder_in(graph)):
            feeds, notes = _decoder_feeds(graph, decoder, paths, named, shape, dim)
        elif paths or named:
            feeds, notes = load_feeds(ports, paths, named, optional=optional, preprocessing=preprocessing)
            if shape or dim:
                from clinfer.tools.shapes import resolve_shapes

                given = [port for port in ports if port.name in feeds]
                resolve_shapes(given, shape, dim, {name: array.shape for name, array in feeds.items()})
        else:
            feeds, notes = _random_feeds(graph, shape, dim)
        if preprocessing != Preprocessing() and not any(map(is_preprocessing_note, notes)):
            raise ClinferError("options for pictures were given, and no input is a picture")
        for note in notes:
            tell(f"note: {note}")
        arrays = flatten(dict(zip(names, session.run(None, feeds))))
        report = session.report()

    described = summary.describe(arrays, top, class_names)
    if output is not None:
        save_outputs(output, arrays)
    if json:
        timings = {**report["timings_ms"], "total": round(1000 * (time.perf_counter() - started), 3)}
        show_json({**report, "model": model, "timings_ms": timings, "outputs": described, "notes": notes})
    else:
        for line in summary.lines(described):
            show(line)
