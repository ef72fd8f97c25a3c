"""The nodes that the engine adds to a decoder so as to generate with it."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from clinfer.dtypes import dtype_named
from clinfer.errors import NotInPlaceError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, sizes_tensor
from clinfer.ir.filtering import FilterLogits
from clinfer.ir.fixed_state import open_fixed, write_state
from clinfer.ir.graph import ENGINE_DOMAIN
from clinfer.ir.sampling import Sample
from clinfer.ir.state import open_state
from clinfer.ir.tensor import Tensor, allocate, constant
from clinfer.ops import bfloat16
from clinfer.ops.operands import float_type, integer, integers, require, resized, scalar
from clinfer.ops.registry import operator

_added = partial(operator, domain=ENGINE_DOMAIN)


def _length(g: Builder, length: Tensor) -> int:
    tokens = integer(g, length)
    require(0 <= tokens < 2**30, "the text is too long")
    return tokens


@_added("Total")
def total(g: Builder, tokens: Tensor, length: Tensor) -> Tensor:
    return sizes_tensor([_length(g, length) + tokens.shape[1]], [])


@_added("Mask")
def mask(g: Builder, tokens: Tensor, length: Tensor, *, dtype: str) -> Tensor:
    return constant(1, dtype).expand((1, _length(g, length) + tokens.shape[1]))


@_added("CachePositions")
def cache_positions(g: Builder, tokens: Tensor, length: Tensor, *, dtype: str) -> Tensor:
    return g.generate(tokens.shape[1:], lambda i: ex.cast(i[0] + ex.argument(_length(g, length)), dtype))


@_added("Positions")
def positions(g: Builder, tokens: Tensor, length: Tensor, *, dtype: str, streams: int = 0) -> Tensor:
    """A text's tokens have the same position in all the `streams` of a model that also takes pictures."""
    return cache_positions(g, tokens, length, dtype=dtype).expand(
        (streams, *tokens.shape) if streams else tokens.shape
    )


@_added("HasPast")
def has_past(g: Builder, length: Tensor, *, rank: int) -> Tensor:
    return constant(_length(g, length) > 0).viewed((1,) * rank)


@_added("Past")
def past(
    g: Builder,
    length: Tensor,
    *,
    slot: str,
    shape: Sequence[int],
    axis: int,
    dtype: str,
    ring: int | None = None,
) -> Tensor:
    sizes = resized(tuple(shape), axis, _length(g, length))
    if ring is not None:
        g.private_slots[slot] = ring
    if dtype == "bfloat16":
        return bfloat16.standing_for(g, open_state(g, slot, sizes, axis, ex.FLOAT32))
    return open_state(g, slot, sizes, axis, dtype_named(dtype))


@_added("FixedPast")
def fixed_past(
    g: Builder, length: Tensor, versions: Tensor, *, slot: str, shape: Sequence[int], dtype: str
) -> Tensor:
    wide = ex.FLOAT32 if dtype == "bfloat16" else np.dtype(dtype)
    places = integers(g, versions)
    require(all(0 <= place < 16 for place in places), "a state has no such version")
    state = open_fixed(g, slot, shape, wide, places, _length(g, length))
    return bfloat16.standing_for(g, state) if dtype == "bfloat16" else state


@_added("LastRow")
def last_row(g: Builder, x: Tensor) -> Tensor:
    return x.slice(x.rank - 2, x.shape[-2] - 1, 1) if x.rank > 1 else x


@_added("Present")
def present(g: Builder, logits: Tensor, length: Tensor, *caches: Tensor, slots: Sequence[str]) -> Tensor:
    """Passes the logits on, if each slot holds just what the model gives as its new cache."""
    tokens = integer(g, length)
    for slot, cache in zip(slots, caches):
        if fixed := g.fixed_states.get(slot):
            if fixed.present is None and cache.shape == fixed.past.shape:
                write_state(g, fixed, cache)
            if fixed.present != cache:
                raise NotInPlaceError(f"its new state does not take the place of {slot!r}")
            continue
        latest, axis = g.states.get(slot, (None, 0))
        if cache is not latest or cache.shape[axis] != tokens:
            raise NotInPlaceError(f"its new cache is not {slot!r} with the new tokens appended")
    return logits


@_added("LongRope")
def long_rope(
    g: Builder, short: Tensor, length: Tensor, *, limit: int, frequencies: Sequence[float]
) -> Tensor:
    """For a long text, the `frequencies`; or without them, the rows that follow the short ones in a table."""
    if integer(g, length) <= limit:
        return short
    if frequencies:
        return constant(np.reshape(frequencies, short.shape), short.dtype)
    require(limit < short.shape[0], f"the rotary table has no rows after the first {limit}")
    return short.slice(0, limit, short.shape[0] - limit)


@_added("Append")
def append(g: Builder, text: Tensor, token: Tensor) -> Tensor:
    last, length = ex.cast(scalar(token), text.dtype), ex.argument(text.size)
    return g.generate((text.size + 1,), lambda i: ex.where(i[0] < length, ex.at(text, i[0]), last))


@_added("Sample")
def sample(
    g: Builder,
    logits: Tensor,
    settings: Tensor,
    seed: Tensor,
    position: Tensor,
    text: Tensor | None = None,
    rules: Tensor | None = None,
    *,
    dtype: str,
) -> Tensor:
    """The token that follows the last row of `logits`, once the `rules` have filtered it."""
    float_type(logits)
    rows = g.reshape(logits, (logits.size // logits.shape[-1], logits.shape[-1]))
    logit = ex.cast(ex.load(rows.slice(0, rows.shape[0] - 1, 1)), ex.FLOAT32)
    if text is not None and rules is not None:
        bits, own = allocate((1, logits.shape[-1]), ex.INT32), ex.accumulator(ex.INT32)
        g.emit(FilterLogits(output=bits.value, expr=own, logit=logit, text=text, rules=rules), bits)
        logit = ex.bitcast(ex.load(bits), ex.FLOAT32)
    result = allocate((1, 1), dtype)
    layer = Sample(
        output=result.value,
        expr=ex.accumulator(ex.INT32),
        logit=logit,
        count=logits.shape[-1],
        settings=settings,
        seed=seed,
        position=integer(g, position),
    )
    return g.emit(layer, result)
