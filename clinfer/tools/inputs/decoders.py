"""Sizes and values for a decoder's inputs, which must agree with each other."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from clinfer.errors import InputError, ModelError
from clinfer.generation.decoder import Decoder, find_decoder
from clinfer.generation.tables import longest_text
from clinfer.ir.graph import Graph, Port
from clinfer.ir.tensor import Array, Shape

_SHORT_TEXT = 32  # tokens: few enough for any model
_WHOLE_TEXT = 128
_ROLES = {"batch": "the batch", "new": "the new tokens", "past": "the past tokens", "total": "all tokens"}

Layout = list[str | int]  # for each axis, one of `_ROLES`, or a size


def decoder_in(graph: Graph) -> Decoder | None:
    try:
        return find_decoder(graph)
    except ModelError:
        return None


@dataclass(frozen=True)
class _Axis:
    port: Port
    index: int
    role: str

    @property
    def declared(self) -> int | str | None:
        return self.port.shape[self.index] if self.port.shape else None


def _layouts(decoder: Decoder) -> dict[Port, Layout]:
    roles: list[tuple[Port | None, Layout]] = [
        (decoder.tokens, ["batch", "new"]),
        (decoder.positions, [*filter(None, [decoder.position_streams]), "batch", "new"]),
        (decoder.cache_positions, ["new"]),
        (decoder.mask, ["batch", "total"]),
    ]
    for cache in decoder.caches:
        layout: Layout = [*cache.empty_shape]
        free = [at for at, size in enumerate(cache.past.shape or ()) if not isinstance(size, int)]
        if cache.axis is not None and not layout[cache.axis]:
            layout[cache.axis] = "past"
        if (batch := next((at for at in free if at < 2 and layout[at] == 1), None)) is not None:
            layout[batch] = "batch"
        roles.append((cache.past, layout))
    return {port: layout for port, layout in roles if port}


def _stated(axes: list[_Axis], shapes: Mapping[str, Shape], dims: Mapping[str, int]) -> dict[str, int]:
    """The size of each role that a shape, the model or a --dim gives."""
    sizes: dict[str, int] = {}
    owners: dict[int | str | None, str] = {}
    for axis in axes:
        size = axis.declared
        if axis.port.name in shapes and axis.index < len(shapes[axis.port.name]):
            size = shapes[axis.port.name][axis.index]
        # Some exports give the new tokens' symbol to the mask or to the past too.
        if owners.setdefault(axis.declared, axis.role) == axis.role and isinstance(size, str):
            size = dims.get(size)
        if isinstance(size, int) and sizes.setdefault(axis.role, size) != size:
            raise InputError(
                f"the size of {_ROLES[axis.role]} is {sizes[axis.role]}, "
                f"and in {axis.port.name!r} it is {size}"
            )
    return sizes


def _completed(sizes: Mapping[str, int], text: int, is_step: bool) -> dict[str, int]:
    """One step of decoding, or else a prompt. `text` is the length of the whole if no size tells it."""
    new, past, total = (sizes.get(role) for role in ("new", "past", "total"))
    if new is None and past is not None and total is not None:
        new = total - past
    elif new is None:
        new = 1 if is_step else text if total is None else total
    if past is None:
        past = total - new if total is not None else max(text - new, 0) * is_step
    if new < 1 or past < 0:
        given = ", ".join(f"{_ROLES[role]} {size}" for role, size in sizes.items() if role != "batch")
        raise InputError(f"these sizes do not add up, or leave the decoder no new token: {given}")
    if total is not None and total != past + new:
        raise InputError(f"the mask's length, {total}, must cover {past} past and {new} new tokens exactly")
    return {"batch": sizes.get("batch", 1), "new": new, "past": past, "total": past + new}


def decoder_shapes(
    graph: Graph, decoder: Decoder, shapes: Mapping[str, Shape], dims: Mapping[str, int]
) -> tuple[dict[str, Shape], list[str]]:
    """Shapes for the inputs that `shapes` lacks, and a sentence on what was guessed."""
    layouts = _layouts(decoder)
    if all(port.name in shapes for port in layouts):
        return {}, []
    axes = [
        _Axis(port, index, role)
        for port, layout in layouts.items()
        for index, role in enumerate(layout)
        if isinstance(role, str)
    ]
    stated = _stated(axes, shapes, dims)
    if not decoder.caches:
        stated["past"] = 0
    # A prompt is the default, because a random cache magnifies rounding and would fail right kernels.
    takes_one = any(
        axis.declared == 1 if axis.role == "new" else str(axis.declared).replace(" ", "").endswith("+1")
        for axis in axes
    )
    is_step = bool(stated.get("past")) or (
        stated.get("new", 1) == 1 and takes_one and decoder.tokens.name not in shapes
    )
    is_step |= bool(decoder.caches) and "total" in stated
    text = min(_SHORT_TEXT if decoder.caches else _WHOLE_TEXT, longest_text(graph, decoder) or _WHOLE_TEXT)
    sizes = _completed(stated, text, is_step)

    def size_of(port: Port, index: int, role: str | int) -> int:
        symbol = port.shape[index] if port.shape else None
        return (
            sizes[role]
            if isinstance(role, str)
            else dims.get(symbol, role)
            if isinstance(symbol, str)
            else role
        )

    found = {
        port.name: tuple(size_of(port, *pair) for pair in enumerate(layout))
        for port, layout in layouts.items()
        if port.name not in shapes
    }
    symbols = {
        a.declared: a.role for a in reversed(axes) if isinstance(a.declared, str) and a.role != "total"
    }
    follows = len(stated.keys() - {"batch"}) >= 2
    guessed = [
        f"guessed {symbol}={sizes[role]}; set it with --dim {symbol}=N"
        for symbol, role in sorted(symbols.items())
        if role not in stated and (role == "batch" or not follows)
    ]
    return found, guessed


def decoder_values(decoder: Decoder, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """For the inputs whose values follow from the other `feeds`."""
    if decoder.tokens.name not in feeds or feeds[decoder.tokens.name].ndim != 2:
        return {}
    batch, new = feeds[decoder.tokens.name].shape
    lengths = (
        feeds[c.past.name].shape[c.axis]
        for c in decoder.caches
        if c.axis is not None and not c.empty_shape[c.axis] and c.past.name in feeds
    )
    mask = feeds.get(decoder.mask.name) if decoder.mask else None
    if mask is None or mask.ndim != 2 or len(mask) != batch or mask.shape[1] < new:
        mask = np.ones((batch, next(lengths, 0) + new), bool)
    past = mask.shape[1] - new
    values: list[tuple[Port | None, Array]] = [
        (decoder.positions, np.maximum(np.cumsum(mask != 0, axis=1)[:, past:] - 1, 0)),
        (decoder.cache_positions, np.arange(past, past + new)),
        (decoder.branch, np.array(past > 0)),
        *((cache.past, np.zeros(())) for cache in decoder.caches if cache.axis is None and not past),
    ]
    return {
        port.name: np.resize(value, feeds[port.name].shape).astype(feeds[port.name].dtype)
        for port, value in values
        if port and port.name in feeds
    }
