"""The inputs of one `clinfer run`: from files and literals, or else made up."""

from collections.abc import Sequence
from pathlib import Path

from clinfer.errors import ClinferError, InputError
from clinfer.files.arrays import Array
from clinfer.files.inputs import is_preprocessing_note, is_sound_note, load_feeds
from clinfer.files.preprocessing import Preprocessing
from clinfer.ir.graph import Graph
from clinfer.tools.inputs.decoders import decoder_in


def gather_inputs(
    graph: Graph,
    paths: Sequence[Path],
    named: Sequence[str],
    shape: Sequence[str] | None,
    dim: Sequence[str] | None,
    steps: Preprocessing,
    is_drawn: bool,
) -> tuple[dict[str, Array], list[str]]:
    decoder = decoder_in(graph)
    if decoder or not (paths or named):
        from clinfer.tools.inputs.shapes import gather_feeds, names_text

        feeds, notes, made_up = gather_feeds(graph, paths, named, shape, dim)
        if decoder and (paths or named):
            # The mask, the positions and an empty cache follow from the tokens. Nothing random joins them.
            needed = [decoder.tokens.name, *(c.past.name for c in decoder.caches if feeds[c.past.name].any())]
            if missing := [name for name in needed if name in made_up]:
                raise InputError(f"no value was given for the model's inputs {missing}; use -i NAME=FILE")
        elif made_up:
            notes.insert(0, f"no input file was given, so {names_text(made_up)} get random values")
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
