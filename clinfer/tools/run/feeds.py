"""The inputs of one `clinfer run`: from files and literals, or else made up."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from clinfer.errors import ClinferError, InputError
from clinfer.files.arrays import Array
from clinfer.files.inputs import is_preprocessing_note, is_sound_note, load_feeds
from clinfer.files.preprocessing import Preprocessing
from clinfer.ir.graph import Graph
from clinfer.tools.inputs.decoders import decoder_in

if TYPE_CHECKING:
    from clinfer.generation.decoder import Decoder


def _random_feeds(
    graph: Graph, shape: Sequence[str] | None, dim: Sequence[str] | None
) -> tuple[dict[str, Array], list[str]]:
    from clinfer.tools.inputs.shapes import made_up_feeds, names_text, resolve_shapes

    required = [port for port in graph.inputs if port.name not in graph.initializers]
    specs, guesses = resolve_shapes(required, shape, dim, graph=graph)
    notes = [f"no input file was given, so {names_text(list(specs))} get random values"] if specs else []
    return made_up_feeds(graph, specs), notes + guesses


def _decoder_feeds(
    graph: Graph,
    decoder: "Decoder",
    paths: Sequence[Path],
    named: Sequence[str] | None,
    shape: Sequence[str] | None,
    dim: Sequence[str] | None,
) -> tuple[dict[str, Array], list[str]]:
    """The mask, the positions and an empty cache follow from the tokens. Nothing random is added to them."""
    from clinfer.tools.shared.setup import gather_feeds

    feeds, notes, made_up = gather_feeds(graph, paths, named, shape, dim)
    needed = [decoder.tokens.name, *(c.past.name for c in decoder.caches if feeds[c.past.name].any())]
    if missing := [name for name in needed if name in made_up]:
        raise InputError(f"no value was given for the model's inputs {missing}; use -i NAME=FILE")
    return feeds, notes


def gather_inputs(
    graph: Graph,
    paths: Sequence[Path],
    named: Sequence[str],
    shape: Sequence[str] | None,
    dim: Sequence[str] | None,
    steps: Preprocessing,
    is_drawn: bool,
) -> tuple[dict[str, Array], list[str]]:
    if not (paths or named):
        feeds, notes = _random_feeds(graph, shape, dim)
    elif decoder := decoder_in(graph):
        feeds, notes = _decoder_feeds(graph, decoder, paths, named, shape, dim)
    else:
        feeds, notes = load_feeds(
            graph.inputs, paths, named, optional=graph.initializers, preprocessing=steps
        )
        if shape or dim:
            from clinfer.tools.inputs.shapes import resolve_shapes

            given = [port for port in graph.inputs if port.name in feeds]
            resolve_shapes(given, shape, dim, {name: array.shape for name, array in feeds.items()})
    if steps.concerns_pictures and not is_drawn and not any(map(is_preprocessing_note, notes)):
        raise ClinferError("options for pictures were given, and no input is a picture")
    if steps.sample_rate and not any(map(is_sound_note, notes)):
        raise ClinferError("--sample-rate was given, and no input is a sound")
    return feeds, notes
