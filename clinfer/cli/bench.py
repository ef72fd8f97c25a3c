"""`clinfer bench`."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from clinfer.cli import options
from clinfer.cli.layout import number, say, shapes_line, size, tell_notes
from clinfer.cli.progress import Status
from clinfer.cli.terminal import show, show_json
from clinfer.errors import ClinferError, DeviceError

if TYPE_CHECKING:
    from clinfer.generation.decoder import Decoder
    from clinfer.tools.bench.timing import Effort, Result
    from clinfer.tools.shared.setup import Setup

_INPUT_SUFFIXES = (".npy", ".npz", ".pb")

Models = Annotated[
    list[str] | None,
    Argument(
        metavar="[MODEL]...",
        help="ONNX files, folders or built-in names; one model may be followed by inputs.",
    ),
]
Seconds = Annotated[float, Option(metavar="S", help="How long to time each variant.")]
Runs = Annotated[int | None, Option(metavar="N", help="Time exactly N runs instead.")]
Warmup = Annotated[int, Option(metavar="N", help="Untimed runs that come first.")]
Cold = Annotated[bool, Option("--cold", help="Also time a start with every cache empty.")]
Profile = Annotated[bool, Option("--profile", help="Show each layer's time, GFLOP/s and GB/s.")]
Trace = Annotated[Path | None, Option(metavar="FILE", help="Write a trace that Perfetto opens.")]
Against = Annotated[str | None, Option(metavar="onnxruntime", help="Time it too, in turns, and compare.")]


def _split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[Path]]:
    from clinfer.engine.builtin import NAMES
    from clinfer.files.model_folder import models_in
    from clinfer.files.preprocessing import PICTURE_SUFFIXES, SOUND_SUFFIXES

    def is_input(path: Path) -> bool:
        if path.is_dir():
            return (path / "input_0.pb").exists() or not models_in(path)
        return path.suffix.lower() in (*_INPUT_SUFFIXES, *PICTURE_SUFFIXES, *SOUND_SUFFIXES)

    inputs = [text for text in arguments[1:] if text not in NAMES and is_input(Path(text))]
    return [options.model_file(text) for text in arguments if text not in inputs], list(map(Path, inputs))


def _variant_names(results: Sequence["Result"]) -> list[str]:
    """Each row is named by its model, storage and precision, and by whatever else differs."""
    several_devices = len({result.device_index for result in results}) > 1
    models = {result.model: Path(result.model).name for result in results}
    if len(set(models.values())) < len(models):  # every folder has its model.onnx
        models = {model: model for model in models}
    names = []
    for result in results:
        words = [models[result.model], result.mem, result.precision]
        if several_devices:
            words.insert(1, f"#{result.device_index}")
        if result.conv != "auto":
            words.append(result.conv)
        words += [f"{name}={sizes}" if name else sizes for name, sizes in result.dims.items()]
        names.append(" ".join(words))
    return names


def _show_profile(name: str, result: "Result") -> None:
    from clinfer.cli.tables import show_table

    profile = result.profile
    show("")
    show(f"Layers of {name}")
    rows = [["#", "Layer", "Kernel", "ms", "%", "GFLOP/s", "GB/s"]]
    for index, layer in enumerate(profile.layers):
        share = f"{100 * layer.ms / (profile.device_ms or 1):.1f}"
        form = layer.kernel.partition(" by ")[0]
        rates = [number(layer.gflops_per_s), number(layer.gb_per_s)]
        rows.append([str(index), layer.name, form, f"{layer.ms:.3f}", share, *rates])
    rows.append(["", "Total", f"{profile.launches} launches", f"{profile.device_ms:.3f}", "100.0", "", ""])
    show_table(rows, "><<>>>>", 1)
    say(f"The device also waits {profile.idle_ms:.3f} ms between kernels.")


def _show(results: Sequence["Result"], names: Sequence[str], profile: bool) -> None:
    from clinfer.cli.tables import show_table

    for index, device in {result.device_index: result.device for result in results}.items():
        say(f"Device #{index}: {device}")
    for line in dict.fromkeys(f"{result.model}: {shapes_line(result.inputs)}" for result in results):
        say(line)
    times = [["Times in ms", "Median", "p90", "p99", "Device", "Upload", "Download"]]
    rest = [["", "Runs", "Runs/s", "Cold s", "Warm s", "CPU", "Memory"]]
    for name, r in zip(names, results):
        parts = (r.profile.device_ms, r.profile.upload_ms, r.profile.download_ms)
        times.append([name, *map(number, (r.median_ms, r.p90_ms, r.p99_ms, *parts))])
        starts = ["-" if ms is None else f"{ms / 1000:.2f}" for ms in (r.cold_start_ms, r.warm_start_ms)]
        cpu = f"{r.host_cpu_percent:.0f}%"
        rest.append([name, str(r.runs), number(r.runs_per_s), *starts, cpu, size(r.memory_bytes)])
    tokens = [["Generating", "Prompt", "Tokens/s", "New", "Tokens/s"]]
    for name, g in zip(names, (result.generation for result in results)):
        if g:
            reading, writing = number(g.prompt_tokens_per_s), number(g.tokens_per_s)
            tokens.append([name, str(g.prompt_tokens), reading, str(g.new_tokens), writing])
    peers = [["Against the peer", "clinfer", "Peer", "Ratio", "Error", "Outputs"]]
    for name, r in zip(names, results):
        if x := r.against:
            figures = [number(r.median_ms), number(x.median_ms), f"{x.ratio:.2f}", f"{x.relative_error:.1e}"]
            peers.append([name, *figures, "agree" if x.agrees else "DIFFER"])
    for table in (table for table in (times, rest, tokens, peers) if table[1:]):
        show("")
        show_table(table, "<" + ">" * (len(table[0]) - 1))
    show("")
    hint = " --cold times a cold one." if results[0].cold_start_ms is None else ""
    say(f"Cold and warm are starts of a new process.{hint}")
    if x := results[0].against:
        say(f"The peer is {x.name}, on its {x.provider}. A ratio below 1 means that clinfer is faster.")
    if errors := [result.relative_error for result in results if result.relative_error is not None]:
        verdict = "agree" if all(result.agrees for result in results) else "DO NOT AGREE"
        say(f"The variants' outputs {verdict}; the largest relative error is {max(errors):.1e}.")
    for name, result in zip(names, results):
        if result.notes:
            show(f"{name}:")
        for note in result.notes:
            say(note, 2)
    if profile:
        for name, result in zip(names, results):
            _show_profile(name, result)


def _add_generation(
    results: Sequence["Result"], variants: Sequence["Setup"], decoder: "Decoder", effort: "Effort"
) -> None:
    """The rates do not depend on --dim, so the rows of a variant share them."""
    from clinfer.tools.bench.generation import time_generation

    try:
        with Status() as progress:
            progress(f"{variants[0].title}: generating")
            found = time_generation(variants, decoder, effort.seconds, effort.runs)
    except ClinferError as error:
        if isinstance(error, DeviceError):
            raise
        results[0].notes.append(f"generating was not timed: {error}")
        return
    for result, rates in zip(results, cycle(found)):
        result.generation = rates


@options.with_session_flags(accepting_all=("device", "mem", "precision", "conv"))
def bench(
    models: Models = None,
    named: options.NamedInputs = None,
    shape: options.Shapes = None,
    dim: options.DimLists = None,
    seconds: Seconds = 2.0,
    runs: Runs = None,
    warmup: Warmup = 3,
    cold: Cold = False,
    profile: Profile = False,
    trace: Trace = None,
    json: options.Json = False,
    *,
    keywords: options.Keywords,
    against: Against = None,
) -> None:
    """Time models, from arrays on the host to arrays on the host; with none, the built-in ones.

    Example: clinfer bench resnet18 --mem all --dim batch=4 --profile
    """
    from clinfer.engine.builtin import QUICK
    from clinfer.engine.source import model_files
    from clinfer.files.inputs import files_read
    from clinfer.files.saving import refuse_overwriting
    from clinfer.tools.bench import timing as library
    from clinfer.tools.bench.profile import write_trace
    from clinfer.tools.bench.sizes import ChangingSizes
    from clinfer.tools.inputs.decoders import decoder_in
    from clinfer.tools.inputs.dims import alternatives, split_ranges
    from clinfer.tools.inputs.shapes import gather_feeds

    chosen, paths = _split_arguments(models or QUICK)
    if (paths or named) and len(chosen) > 1:
        raise ClinferError("input files need exactly one MODEL")
    if trace is not None and (trace.is_dir() or not trace.absolute().parent.is_dir()):
        raise ClinferError(f"--trace: {trace} must be a file in a folder that exists")
    effort = library.Effort(seconds, runs, warmup, cold=cold)
    results: list[Result] = []
    for model in chosen:
        variants, skipped = library.expand(model, keywords)
        graph = variants[0].outline()
        if trace is not None:
            sources = [
                *model_files(model, graph.external_files),
                *files_read(paths, named or (), graph.inputs),
            ]
            refuse_overwriting("--trace", trace, sources)
        symbols = {size for port in graph.inputs for size in port.shape or ()}
        # Among several models, a --dim may be meant for the others.
        foreign = [flag for flag in dim or () if len(chosen) > 1 and flag.rpartition("=")[0] not in symbols]
        told = skipped + [f"it has no axis for --dim {flag}" for flag in foreign]
        rows = list(
            product(alternatives(shape), alternatives([f for f in dim or () if f not in foreign], True))
        )
        first_row = len(results)
        for shapes, dims in rows:
            single, ranges = split_ranges(dims)
            gather = partial(gather_feeds, graph, paths, named, shapes)
            sizes = ChangingSizes(ranges, single, gather) if ranges else None
            feeds, notes, _ = gather(sizes.middle() if sizes else single)
            tell_notes([f"{model}: {note}" for note in notes + told])
            told = []
            peer = None
            if against is not None:
                from clinfer.tools.bench.peer import Peer

                peer = Peer(against, variants[0].source, feeds, graph.outputs)
            with Status() as progress:
                found = library.bench(variants, feeds, effort, progress, sizes=sizes, peer=peer)
            shared = set.intersection(*({*first, *second} for first, second in rows))
            telling = [
                flag for flag in (*shapes, *dims) if flag not in shared or flag not in (*single, *shapes)
            ]
            for result in found:
                result.dims = dict(flag.rpartition("=")[::2] for flag in telling)
            results += found
        if decoder := decoder_in(graph):
            _add_generation(results[first_row:], variants, decoder, effort)
    names = _variant_names(results)
    if json:
        show_json({"results": [result.as_record(layers=profile) for result in results]})
    else:
        _show(results, names, profile)
    if trace is not None:
        write_trace(trace, [(name, result.profile) for name, result in zip(names, results)])
    if not all(result.agrees for result in results):
        raise Exit(1)
