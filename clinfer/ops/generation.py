"""The nodes that the engine adds to a decoder so as to generate with it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from clinfer.dtypes import dtype_named
from clinfer.errors import NotInPlaceError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices, PagedState, sizes_tensor
from clinfer.ir.expr import Expr
from clinfer.ir.filtering import FilterLogits
from clinfer.ir.fixed_state import open_fixed, stored_order, write_state
from clinfer.ir.graph import ENGINE_DOMAIN
from clinfer.ir.paged import pool_of, write_rows_at
from clinfer.ir.sampling import Sample
from clinfer.ir.state import open_state
from clinfer.ir.tensor import Tensor, allocate, constant
from clinfer.ops import bfloat16
from clinfer.ops.operands import float_type, integer, integers, require, resized
from clinfer.ops.registry import operator

_added = partial(operator, domain=ENGINE_DOMAIN)


def _length(g: Builder, length: Tensor) -> int:
    tokens = integer(g, length)
    require(0 <= tokens < 2**30, "the text is too long")
    return tokens


def _of_each(numbers: Tensor, shape: Sequence[int]) -> Expr:
    """One number for each text, which is the first axis of `shape`."""
    return ex.load(numbers.viewed((shape[0], *[1] * (len(shape) - 1))).expand(shape))


def own_lengths(longest: int, padding: Tensor | None, shape: Sequence[int]) -> Expr:
    return ex.argument(longest) if padding is None else ex.argument(longest) - _of_each(padding, shape)


@_added("Total")
def total(g: Builder, tokens: Tensor, length: Tensor) -> Tensor:
    return sizes_tensor([_length(g, length) + tokens.shape[1]], [])


@_added("Mask")
def mask(g: Builder, tokens: Tensor, length: Tensor, padding: Tensor | None = None, *, dtype: str) -> Tensor:
    shape = (tokens.shape[0], _length(g, length) + tokens.shape[1])
    if padding is None:
        return constant(1, dtype).expand(shape)
    return g.generate(shape, lambda i: ex.cast(i[1] >= _of_each(padding, shape), dtype))


@_added("CachePositions")
def cache_positions(g: Builder, tokens: Tensor, length: Tensor, *, dtype: str) -> Tensor:
    return g.generate(tokens.shape[1:], lambda i: ex.cast(i[0] + ex.argument(_length(g, length)), dtype))


@_added("Positions")
def positions(
    g: Builder, tokens: Tensor, length: Tensor, padding: Tensor | None = None, *, dtype: str, streams: int = 0
) -> Tensor:
    """A text's tokens have the same position in all the `streams` of a model that also takes pictures."""
    if padding is None:
        counted = cache_positions(g, tokens, length, dtype=dtype)
    else:
        first = own_lengths(_length(g, length), padding, tokens.shape)
        counted = g.generate(tokens.shape, lambda i: ex.cast(i[1] + first, dtype))
    return counted.expand((streams, *tokens.shape) if streams else tokens.shape)


@_added("RowTable")
def row_table(
    g: Builder, tokens: Tensor, length: Tensor, padding: Tensor, pages: Tensor, *, page: int
) -> Tensor:
    shape = (tokens.shape[0], _length(g, length) + tokens.shape[1])

    def row(i: Indices) -> Expr:
        position = ex.maximum(i[1] - _of_each(padding, shape), 0)
        return ex.at(pages, i[0], position / page) * page + position % page

    return g.generate(shape, row)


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


@_added("PagedPast")
def paged_past(
    g: Builder,
    length: Tensor,
    table: Tensor,
    padding: Tensor,
    pools: Tensor,
    *,
    slot: str,
    shape: Sequence[int],
    axis: int,
    dtype: str,
) -> Tensor:
    stored, row = (
        ex.FLOAT32 if dtype == "bfloat16" else dtype_named(dtype),
        [*shape[1:axis], *shape[axis + 1 :]],
    )
    one = open_state(g, slot, resized(tuple(shape), axis, _length(g, length)), axis, stored)
    every = replace(one, shape=(table.shape[0], *one.shape[1:]), strides=(0, *one.strides[1:]))
    g.states[slot] = every, axis
    g.paged_states[slot] = PagedState(
        pool_of(slot, integers(g, pools)[0], row, stored), table, padding, every
    )
    return bfloat16.standing_for(g, every) if dtype == "bfloat16" else every


@_added("PagedFixedPast")
def paged_fixed_past(
    g: Builder, states: Tensor, columns: Tensor, pools: Tensor, *, slot: str, shape: Sequence[int], dtype: str
) -> Tensor:
    """Of each text's `states`, one of the `columns` is read, unless it is negative, and the other written."""
    wide, order = ex.FLOAT32 if dtype == "bfloat16" else np.dtype(dtype), stored_order(shape)
    row, (read, written) = [shape[axis] for axis in order[1:]], integers(g, columns)
    require(0 <= read < 3 and 0 <= written < 3, "a state has no such version")
    pool = pool_of(slot, integers(g, pools)[1], row, ex.compute_type(wide), is_fixed=True)

    def element(i: Indices) -> Expr:
        version = ex.at(states, i[0], ex.argument(read))
        return ex.cast(ex.where(version < 0, 0, ex.at(pool, version, *i[1:])), wide)

    past = g.generate((states.shape[0], *row), element).permute(order)
    places = g.generate(states.shape[:1], lambda i: ex.at(states, i[0], ex.argument(written)))
    g.paged_states[slot] = PagedState(pool, places, places, past)
    return bfloat16.standing_for(g, past) if dtype == "bfloat16" else past


@_added("LastTokens")
def last_tokens(g: Builder, logits: Tensor) -> Tensor:
    """[texts, vocabulary]."""
    float_type(logits)
    return logits.slice(1, logits.shape[1] - 1, 1).viewed(logits.shape[::2]) if logits.rank == 3 else logits


@_added("EveryToken")
def every_token(g: Builder, logits: Tensor, tokens: Tensor) -> Tensor:
    require(logits.rank == 3 and logits.shape[1] == tokens.shape[1], "it has logits for its last token only")
    return logits.viewed(logits.shape[1:])


@_added("LastRow")
def last_row(g: Builder, x: Tensor) -> Tensor:
    return x.slice(x.rank - 2, x.shape[-2] - 1, 1) if x.rank > 1 else x


@_added("Present")
def present(g: Builder, logits: Tensor, length: Tensor, *caches: Tensor, slots: Sequence[str]) -> Tensor:
    """Passes the logits on, if each slot holds just what the model gives as its new cache."""
    tokens = integer(g, length)
    read = {value for layer in g.layers for value in layer.sources()} if g.paged_states else set()
    for slot, cache in zip(slots, caches):
        if (paged := g.paged_states.get(slot)) and slot not in g.states:
            if cache.shape != paged.past.shape:
                raise NotInPlaceError(f"its new state does not take the place of {slot!r}")
            write_rows_at(g, paged.pool, paged.table, cache.permute(stored_order(cache.shape)))
            continue
        if paged and paged.past.value in read:
            raise NotInPlaceError(f"it reads {slot!r} without the new tokens")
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


def filtered_bits(g: Builder, logits: Tensor, texts: Tensor, length: Expr, rules: Tensor) -> Tensor:
    """Each row of `logits` has one of `texts`, and one of `rules` unless all share it."""
    bits = allocate(logits.shape, ex.INT32)
    layer = FilterLogits(
        output=bits.value,
        expr=ex.accumulator(ex.INT32),
        logit=ex.cast(ex.load(logits), ex.FLOAT32),
        texts=texts,
        length=length,
        rules=rules.expand((logits.shape[0], rules.shape[-1])),
    )
    return g.emit(layer, bits)


@_added("Sample")
def sample(
    g: Builder,
    logits: Tensor,
    settings: Tensor,
    seed: Tensor,
    longest: Tensor,
    padding: Tensor | None = None,
    texts: Tensor | None = None,
    rules: Tensor | None = None,
    *,
    dtype: str,
) -> Tensor:
    """The token that follows each row of `logits`, once the `rules` have filtered it."""
    rows, count = logits.shape
    logit, length = ex.cast(ex.load(logits), ex.FLOAT32), own_lengths(integer(g, longest), padding, [rows])
    if texts is not None and rules is not None:
        logit = ex.bitcast(ex.load(filtered_bits(g, logits, texts, length, rules)), ex.FLOAT32)
    result = allocate((rows, 1), dtype)
    layer = Sample(
        output=result.value,
        expr=ex.accumulator(ex.INT32),
        logit=logit,
        count=count,
        settings=settings,
        seed=seed,
        position=length,
    )
    return g.emit(layer, result)
