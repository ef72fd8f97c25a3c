"""Input shapes and made-up values, for commands that were given no input files."""

from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from clinfer.engine.feeds import shape_text
from clinfer.errors import InputError
from clinfer.files.inputs import Feeder
from clinfer.files.preprocessing import Preprocessing
from clinfer.generation.tables import index_limits, vocabulary
from clinfer.ir.graph import Graph, Port
from clinfer.ir.tensor import Array, DType, Shape
from clinfer.limits import TENSOR_BYTES
from clinfer.tools.inputs.decoders import decoder_in, decoder_shapes, decoder_values

Specs = dict[str, tuple[Shape, DType]]

_MOST_LISTED = 8
_TOKENS = 128
_PICTURE_SIDE = 224


def _split(flag: str, option: str, example: str) -> tuple[str, str]:
    name, _, value = flag.rpartition("=")
    if not name:
        raise InputError(f"{option} takes NAME=VALUE, as in {example}, not {flag!r}")
    return name, value


def _given_shapes(ports: Sequence[Port], flags: Sequence[str]) -> dict[str, Shape]:
    names, shapes = [port.name for port in ports], {}
    for flag in flags:
        if "=" not in flag and len(names) == 1:
            flag = f"{names[0]}={flag}"
        name, text = _split(flag, "--shape", "input=1x3x224x224")
        sizes = text.replace(",", "x").split("x") if text else []
        if name not in names:
            raise InputError(f"--shape: the model has no input {name!r}; its inputs are {names}")
        if not all(size.isdecimal() for size in sizes):
            raise InputError(f"--shape: {text!r} is not a shape such as 1x3x224x224")
        shapes[name] = tuple(map(int, sizes))
    return shapes


def _given_dims(ports: Sequence[Port], flags: Sequence[str], notes: list[str]) -> dict[str, int]:
    symbols = sorted({size for port in ports for size in port.shape or () if isinstance(size, str)})
    dims: dict[str, int] = {}
    for flag in flags:
        name, text = _split(flag, "--dim", "batch=32")
        if name not in symbols:
            known = f"its symbolic axes are {symbols}" if symbols else "its inputs have no symbolic axis"
            raise InputError(f"--dim: the model has no axis {name!r}; {known}")
        if not text.isdecimal():
            raise InputError(f"--dim: {text!r} is not a size")
        if dims.get(name, int(text)) != int(text):
            notes.append(
                f"--dim gives {name} twice, and the last counts; `bench` and `cache warm` take several"
            )
        dims[name] = int(text)
    return dims


def _bind_symbols(port: Port, shape: Shape, dims: dict[str, int]) -> None:
    if port.shape is None:
        return
    if len(shape) != len(port.shape) or any(isinstance(w, int) and w != h for w, h in zip(port.shape, shape)):
        raise InputError(
            f"input {port.name!r} takes {shape_text(port.shape)}, which {shape_text(shape)} does not fit"
        )
    for symbol, size in zip(port.shape, shape):
        if isinstance(symbol, str) and dims.setdefault(symbol, size) != size:
            raise InputError(f"the axis {symbol!r} is given both as {dims[symbol]} and as {size}")


def _guess(shape: Sequence[int | str | None], axis: int) -> int:
    if axis == 0:
        return 1
    if len(shape) == 4:
        channels = 3 if shape[3] in (1, 3, 4) else 1
        return 3 if axis == channels else _PICTURE_SIDE
    return _TOKENS


def _sum(symbol: str, dims: Mapping[str, int]) -> int | None:
    """The size of a symbol such as `past + 1`, if its terms are known."""
    terms = [term.strip() for term in symbol.split("+")]
    if len(terms) < 2 or not all(term in dims or term.isdecimal() for term in terms):
        return None
    return sum(dims[term] if term in dims else int(term) for term in terms)


def names_text(names: Sequence[str]) -> str:
    """A decoder has two inputs for each layer, which are too many to list."""
    if len(names) <= _MOST_LISTED:
        return str(list(names))
    return f"{list(names[: _MOST_LISTED // 2])} and {len(names) - _MOST_LISTED // 2} more"


def resolve_shapes(
    ports: Sequence[Port],
    shape_flags: Sequence[str] | None = None,
    dim_flags: Sequence[str] | None = None,
    known: Mapping[str, Shape] | None = None,
    graph: Graph | None = None,
) -> tuple[Specs, list[str]]:
    """Each port's shape and type, and a sentence for each size that had to be guessed.

    `ports` are the required inputs, and `known` holds the shapes of those that came from files.
    With the `graph`, a decoder's sizes agree with each other.
    """
    guesses: list[str] = []
    given, dims = _given_shapes(ports, shape_flags or ()), _given_dims(ports, dim_flags or (), guesses)
    for name, shape in (known or {}).items():
        if given.setdefault(name, shape) != shape:
            raise InputError(f"--shape contradicts the file for input {name!r}, which is {shape_text(shape)}")
    for port in ports:
        if port.name in given:
            _bind_symbols(port, given[port.name], dims)
    if graph and (decoder := decoder_in(graph)):
        shapes, notes = decoder_shapes(graph, decoder, given, dims)
        given, guesses = given | shapes, guesses + notes
    specs: Specs = {}
    for port in sorted(ports, key=lambda port: "+" in shape_text(port.shape)):  # a sum follows its terms
        if port.dtype is None:
            raise InputError(f"the model gives input {port.name!r} no tensor type, so none can be made up")
        if port.name not in given:
            if port.shape is None:
                raise InputError(
                    f"the model gives input {port.name!r} no shape: pass --shape {port.name}=..."
                )
            sizes = []
            for axis, size in enumerate(port.shape):
                if isinstance(size, str) and size not in dims and (total := _sum(size, dims)) is not None:
                    dims[size] = total
                elif isinstance(size, str) and size not in dims:
                    dims[size] = _guess(port.shape, axis)
                    guesses.append(f"guessed {size}={dims[size]}; set it with --dim {size}=N")
                elif size is None:
                    size = _guess(port.shape, axis)
                    guesses.append(f"guessed {size} for axis {axis} of {port.name!r}; set it with --shape")
                sizes.append(dims[size] if isinstance(size, str) else size)
            given[port.name] = tuple(sizes)
        specs[port.name] = (given[port.name], port.dtype)
    return {port.name: specs[port.name] for port in ports}, guesses


def _random(rng: np.random.Generator, shape: Shape, dtype: DType, limit: int | None) -> Array:
    if dtype.kind in "OSU":
        return np.asarray(rng.integers(1, 100, shape)).astype(str).astype(dtype)
    if dtype.kind in "iu" and (limit or dtype.itemsize == 1):
        end = min(limit or 256, np.iinfo(dtype).max + 1)
        return np.asarray(rng.integers(min(1, end - 1), end, shape), dtype)
    if dtype.kind in "iub":
        # It may be a mask, a count, a length or an index, and one suits them all.
        return np.ones(shape, dtype)
    values = np.asarray(rng.standard_normal(shape, np.float32)).astype(dtype)
    values[values == 0] = 1
    return values


def random_feeds(
    specs: Mapping[str, tuple[Shape, DType]], limits: Mapping[str, int] | None = None, seed: int = 0
) -> dict[str, Array]:
    """Seeded values, none of them zero. An input in `limits` stays below its limit."""
    for name, (shape, dtype) in specs.items():
        TENSOR_BYTES.check(prod(shape) * dtype.itemsize, f"input {name!r} of shape {list(shape)}", InputError)
    rng = np.random.default_rng(seed)
    return {name: _random(rng, *spec, (limits or {}).get(name)) for name, spec in specs.items()}


def made_up_feeds(graph: Graph, specs: Specs, given: Mapping[str, Array] | None = None) -> dict[str, Array]:
    """Values for the inputs in `specs` that suit the model, and those that were `given` for its others."""
    limits, decoder = index_limits(graph), decoder_in(graph)
    if decoder and (count := vocabulary(graph, decoder)):
        limits[decoder.tokens.name] = count
    feeds = random_feeds(specs, limits)
    if decoder:
        if decoder.mask and decoder.mask.name in feeds:
            feeds[decoder.mask.name] = np.ones(*specs[decoder.mask.name])
        feeds |= decoder_values(decoder, {**feeds, **(given or {})})
    return {**feeds, **(given or {})}


def gather_feeds(
    graph: Graph,
    paths: Sequence[Path] | None = None,
    named: Sequence[str] | None = None,
    shapes: Sequence[str] | None = None,
    dims: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
) -> tuple[dict[str, Any], list[str], list[str]]:
    """Arrays from the files, and random ones for the rest; notes for the user; the random ones' names."""
    feeder = Feeder(graph.inputs, graph.initializers, preprocessing or Preprocessing())
    feeder.add_named(named or ())
    for path in paths or ():
        feeder.add(path)
    made_up = [port.name for port in feeder.waiting]
    ports = [port for port in graph.inputs if port.name in feeder.feeds or port.name in made_up]
    known = {name: array.shape for name, array in feeder.feeds.items()}
    specs, guesses = resolve_shapes(ports, shapes, dims, known, graph)
    feeds: dict[str, Any] = made_up_feeds(graph, {name: specs[name] for name in made_up}, feeder.feeds)
    for port in ports:
        if port.name in made_up and "sequence" in port.containers:
            feeds[port.name] = [feeds[port.name]]
    kind = "made-up" if decoder_in(graph) else "random"
    note = f"no file was given for {names_text(made_up)}, so they get {kind} values"
    notes = [note] if made_up and feeder.feeds else []
    return {port.name: feeds[port.name] for port in ports}, [*feeder.notes, *notes, *guesses], made_up
