"""`clinfer verify`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from clinfer.cli import options
from clinfer.cli.layout import dimensions, say, tell_notes
from clinfer.cli.progress import Status
from clinfer.cli.terminal import show, show_json
from clinfer.errors import ClinferError, InputError

if TYPE_CHECKING:
    from clinfer.tools.shared.agreement import Comparison
    from clinfer.tools.verify.verdict import Verdict

_MOST_DETAILED = 8  # outputs; a decoder has two for each layer

Expect = Annotated[Path | None, Option(metavar="FILE", help="Expected outputs, as `run -o` saves them.")]
Against = Annotated[
    str | None,
    Option(
        metavar="WHAT", help="onnxruntime, onnx, or other settings: mem=buffer,device=cpu,precision=fp32."
    ),
]
Rtol = Annotated[float | None, Option(metavar="X", help="Default: 0.001, or 0.03 with fp16.")]
Atol = Annotated[float | None, Option(metavar="X", help="Default: --rtol times the root mean square.")]


def _values(values: list[Any], elided: bool) -> str:
    texts = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in values]
    return " ".join([*texts[:3], "...", *texts[-3:]] if elided else texts)


def _show_sides(comparison: "Comparison") -> None:
    for side, values in (("actual  ", comparison.actual), ("expected", comparison.expected)):
        say(f"{side}  {_values(values, len(values) > 6)}", 4)


def _show(verdict: "Verdict") -> None:
    from clinfer.cli.tables import show_table

    say(f"{verdict.device}, {verdict.mem}, {verdict.precision}, against {verdict.against}")
    show("")
    otherwise = "ok (ties)" if verdict.is_only_rounding else "MISMATCH"
    rows = [["Output", "Shape", "Max error", "Relative", "Limit", "Result"]]
    for c in verdict.outputs:
        errors = ["-" if error is None else f"{error:.1e}" for error in (c.max_error, c.relative_error)]
        rows.append([c.name, dimensions(c.shape), *errors, f"{c.rtol:g}", "ok" if c.agrees else otherwise])
    show_table(rows, "<<>>><")
    if verdict.is_only_rounding and (ties := verdict.ties):
        show("")
        say(
            f"Pass. Given clinfer's inputs to each layer, the reference gives the same {ties.tensors} "
            f"tensors, but for {ties.rounded_otherwise} of {ties.values:,} quantised values, "
            "which it rounds the other way. "
            "The model itself magnifies those into the errors above, between any two runtimes. "
            "If they are too large for you, quantise it more finely; --rtol makes them a failure."
        )
        return
    for comparison in [c for c in verdict.outputs if not c.agrees][:_MOST_DETAILED]:
        show("")
        say(f"Output {comparison.name!r}: {comparison.problem}")
        _show_sides(comparison)
    if departure := verdict.departure:
        comparison = departure.comparison
        show("")
        say(f"The first layer that departs is #{departure.layer}, node {departure.node!r}")
        if departure.nodes:
            say(
                "nodes: " + ", ".join(f"{name} ({op})" for name, op in zip(departure.nodes, departure.ops)), 2
            )
        say(f"kernel: {departure.kernel}; storage: {departure.storage}", 2)
        say(f"tensor {comparison.name!r} against {departure.against}: {comparison.problem}", 2)
        _show_sides(comparison)
        if departure.gradual and not verdict.ties:
            say("The error grows by degrees, as rounding does; no layer makes it leap.")
    if verdict.ties and (fault := verdict.ties.fault):
        say(f"This is no rounding tie: given the same inputs, in tensor {fault.name!r} {fault.problem}.")
        say("Run `clinfer devices --check`, and report it.")
    elif verdict.ties:
        say(
            "Each layer is right for its own inputs, but the outputs miss your limit or your file. "
            "Verify with neither --rtol, --atol nor --expect to judge clinfer alone."
        )
    if verdict.keep_fp32:
        say(f"Kept in fp32, since they overflow fp16: {', '.join(verdict.keep_fp32)}.")
    for note in verdict.notes:
        say(f"Note: {note}.")


@options.with_session_flags()
def verify(
    model: options.Model,
    inputs: options.Inputs = None,
    named: options.NamedInputs = None,
    expect: Expect = None,
    against: Against = None,
    rtol: Rtol = None,
    atol: Atol = None,
    shape: options.Shapes = None,
    dim: options.Dims = None,
    json: options.Json = False,
    *,
    keywords: options.Keywords,
    preset: options.Preset = None,
    resize: options.Resize = None,
    crop: options.Crop = None,
    scale: options.Scale = 1.0,
    mean: options.Mean = None,
    std: options.Std = None,
    channel_order: options.ChannelOrder = "rgb",
    text: options.Texts = None,
    tokenizer: options.TokenizerFile = None,
    sample_rate: options.SampleRate = None,
) -> None:
    """Compare the outputs with a reference, and name the first layer that departs. A mismatch exits 1.

    Example: clinfer verify model.onnx input.npy --precision fp16
    """
    from clinfer.files import load_arrays
    from clinfer.files.preprocessing import parse_preprocessing
    from clinfer.tools.inputs.shapes import gather_feeds, names_text
    from clinfer.tools.shared.setup import Setup
    from clinfer.tools.verify import verdict as library

    setup = Setup(model, **keywords)
    preprocessing = parse_preprocessing(preset, resize, crop, scale, mean, std, channel_order, sample_rate)
    if tokenizer and not text:
        raise ClinferError("--tokenizer needs --text")
    graph, named = setup.outline(), named or []
    if text:
        from clinfer.tools.inputs.texts import with_texts

        named, note = with_texts(graph, text, model, tokenizer, named)
        tell_notes([note])
    feeds, notes, made_up = gather_feeds(graph, inputs, named, shape, dim, preprocessing)
    if made_up and len(made_up) == len(feeds):
        notes.insert(0, f"no input file was given, so {names_text(made_up)} get random values")
    elif made_up and expect is not None:
        raise InputError(f"no value was given for the model's inputs {made_up}; use -i NAME=FILE")
    tell_notes(notes)
    with Status() as progress:
        expected = None if expect is None else load_arrays(expect)
        verdict = library.verify(setup, feeds, expected, against, rtol, atol, progress)
    if json:
        record = asdict(verdict) | {"model": model, "agrees": verdict.agrees}
        record["outputs"] = [asdict(c) | {"agrees": c.agrees} for c in verdict.outputs]
        show_json(record)
    else:
        _show(verdict)
    if not verdict.agrees:
        raise Exit(1)
