"""`--text`: a tokenizer makes the inputs of a text model."""

import json
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

from clinfer.errors import ClinferError, InputError
from clinfer.files.inputs import split_named
from clinfer.files.model_folder import beside
from clinfer.ir.graph import Graph, Port
from clinfer.tools.inputs.decoders import decoder_in

_FILE = "tokenizer.json"
# By a word in an input's name: what it holds at a token's place.
_COMPANIONS: dict[str, Callable[[int], int]] = {
    "mask": lambda place: 1,
    "type": lambda place: 0,
    "segment": lambda place: 0,
    "position": lambda place: place,
}
_PADDING = ("[PAD]", "<pad>", "<|pad|>")


def _role(port: Port) -> str | None:
    return next((word for word in _COMPANIONS if word in port.name.lower()), None)


def with_texts(
    graph: Graph, texts: Sequence[str], model: str, tokenizer_path: Path | None, named: Sequence[str]
) -> tuple[list[str], str]:
    """`named` with NAME=LITERAL for the tokens and their companions, and a note. The texts are a batch."""
    if not all(text.strip() for text in texts):
        raise InputError("--text is empty")
    if any("\ud800" <= letter <= "\udfff" for text in texts for letter in text):
        raise InputError("--text is not in the terminal's encoding")
    taken = {*graph.initializers, *dict(split_named(named, [port.name for port in graph.inputs]))}
    strings = (x for x in graph.inputs if x.name not in taken and x.dtype is not None and x.dtype.hasobject)
    if own := next(strings, None):  # the model splits its texts itself
        batch = [[text] for text in texts] if len(own.shape or ()) == 2 else texts
        return [*named, f"{own.name}={json.dumps(batch)}"], f"--text gave the strings for {own.name!r}"
    ports = [x for x in graph.inputs if x.name not in taken and x.dtype is not None and x.dtype.kind in "iu"]
    decoder = decoder_in(graph)
    if not (tokens := decoder.tokens if decoder else next((port for port in ports if not _role(port)), None)):
        raise InputError("--text needs an input of token numbers, and the model has none that is free")
    if not find_spec("tokenizers"):
        raise ClinferError("--text needs a further library: pip install 'clinfer[generate]'")
    from clinfer.generation.tokenizer import Tokenizer

    path = tokenizer_path or beside(Path(model), _FILE)
    tokenizer = Tokenizer(path / _FILE if path.is_dir() else path)
    rows = [tokenizer.encode(text, is_framed=True) for text in texts]
    longest, fixed = max(map(len, rows)), (tokens.shape or (None,))[-1]
    width = fixed if isinstance(fixed, int) else longest
    if longest > width:
        raise InputError(f"the text has {longest} tokens, and input {tokens.name!r} takes {width}")
    companions = [] if decoder else [port for port in ports if _role(port)]
    if min(map(len, rows)) < width and "mask" not in map(_role, companions):
        raise InputError(f"the model has no mask for padding, so each text must have {width} tokens")
    padding = next(filter(None, map(tokenizer.id_of, _PADDING)), 0)
    values = {tokens: [row + [padding] * (width - len(row)) for row in rows]}
    for port in companions:
        at = _COMPANIONS[_role(port) or ""]
        values[port] = [[at(place) if place < len(row) else 0 for place in range(width)] for row in rows]
    literals = [
        f"{port.name}={json.dumps(x[0] if port.shape and len(port.shape) == len(x) == 1 else x)}"
        for port, x in values.items()
    ]
    counts = ", ".join(str(len(row)) for row in rows)
    return [
        *named,
        *literals,
    ], f"--text gave {counts} tokens, for {', '.join(repr(port.name) for port in values)}"
