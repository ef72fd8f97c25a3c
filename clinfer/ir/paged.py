"""A slot that many sequences share. A table says which of its rows holds each sequence's each token.

Sequences end together: a shorter one is padded at its start, where the table repeats its first row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from clinfer.errors import NotInPlaceError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, PagedState
from clinfer.ir.layers import Layer
from clinfer.ir.tensor import DType, State, Tensor, Value, allocate

WIDEST_STORE = 8  # elements, to which kernels assume that a value is aligned


@dataclass(frozen=True, eq=False, kw_only=True)
class WriteRows(Layer):
    """A Map whose output is a slot. Each run of `width` elements lands in the row that `place` gives."""

    place: ex.Expr  # over those runs
    width: int
    takes_epilogue: ClassVar[bool] = False


@dataclass(frozen=True, eq=False, kw_only=True)
class ReadRows(Layer):
    """Gathers [sequences, tokens, width] from a slot. Passes make it an attention's operand, or a Map."""

    pool: Tensor  # [rows, width]
    table: Tensor  # int32 [sequences, tokens]
    padding: Tensor  # int32 [sequences]
    takes_epilogue: ClassVar[bool] = False


def pool_of(slot: str, rows: int, shape: Sequence[int], dtype: DType, is_fixed: bool = False) -> Tensor:
    """The whole slot, with a row of that `shape` for each of `rows`."""
    if (width := prod(shape)) % WIDEST_STORE:
        raise NotInPlaceError(f"the rows of {slot!r} are not whole vectors")
    return Value(rows, width, dtype, state=State(slot, 0, is_fixed)).whole().viewed((rows, *shape))


def write_rows_at(g: Builder, pool: Tensor, places: Tensor, new: Tensor) -> None:
    """`new` has the axes of `places`, and then those of a row."""
    width = int(pool.value.cols)
    output = Value(places.size, width, pool.dtype, state=pool.value.state)
    g.layers.append(
        WriteRows(
            output=output,
            expr=ex.cast(ex.load(new), pool.dtype),
            place=ex.load(places),
            width=width,
            origins=g.origins,
        )
    )


def append_paged(g: Builder, paged: PagedState, new: Tensor, axis: int) -> Tensor:
    """All tokens of each sequence, in the shape of `new`."""
    (sequences, tokens), count = paged.table.shape, new.shape[axis]
    write_rows_at(g, paged.pool, paged.table.slice(1, tokens - count, count), new.move_axis(axis, 1))
    pool = paged.pool.value.whole()
    shape = (sequences, tokens, pool.shape[1])
    row = ex.load(paged.table.viewed((sequences, tokens, 1)).expand(shape))
    result = allocate((sequences, tokens, *paged.pool.shape[1:]), pool.dtype)
    layer = ReadRows(
        output=result.value,
        expr=ex.at(pool, row, ex.position(shape, 2)),
        pool=pool,
        table=paged.table,
        padding=paged.padding,
        origins=g.origins,
    )
    g.layers.append(layer)
    return result.move_axis(1, axis)
