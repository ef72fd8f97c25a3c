"""Tensors that outlive a run and grow in place, as a key-value cache does.

The axis that grows is stored outermost. So what is filled is always the start of the slot, however much room
follows it, and the new rows are an ordinary dense value that any layer can write.
"""

from collections.abc import Sequence
from math import prod

from clinfer.errors import NotInPlaceError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.layers import Map
from clinfer.ir.paged import WIDEST_STORE, append_paged
from clinfer.ir.tensor import DType, State, Tensor, Value, dense_strides


def _view(slot: str, shape: Sequence[int], axis: int, dtype: DType, start: int = 0) -> Tensor:
    others = [size for index, size in enumerate(shape) if index != axis]
    strides = list(dense_strides(others))
    strides.insert(axis, prod(others))
    value = Value(shape[axis] * prod(others[:-1]), others[-1], dtype, state=State(slot, start))
    return Tensor(value, tuple(shape), tuple(strides))


def open_state(g: Builder, slot: str, shape: Sequence[int], axis: int, dtype: DType) -> Tensor:
    """What earlier runs have left. Its length may be 0 or 1 and still be free."""
    past = _view(slot, shape, axis, dtype)
    if past.strides[axis] % WIDEST_STORE:
        raise NotInPlaceError(f"the rows of {slot!r} are not whole vectors")
    g.states[slot] = past, axis
    return past


def is_state(g: Builder, x: Tensor, axis: int) -> bool:
    """Whether `x` is all that its slot holds so far, and grows along `axis`."""
    latest, own_axis = g.states.get(x.value.state.slot, (None, 0)) if x.value.state else (None, 0)
    return latest is x and own_axis == axis


def rows_of(past: Tensor, count: int, axis: int, first: int = 0) -> Tensor:
    """Of the slot that `past` lies in, whatever they hold."""
    assert past.value.state is not None
    shape = (*past.shape[:axis], count, *past.shape[axis + 1 :])
    return _view(past.value.state.slot, shape, axis, past.dtype, first * past.strides[axis])


def write_rows(g: Builder, past: Tensor, first: int, new: Tensor, axis: int) -> None:
    if new.size:
        fresh = rows_of(past, new.shape[axis], axis, first).value
        g.layers.append(Map(output=fresh, expr=ex.load(new.move_axis(axis, 0)), origins=g.origins))


def append(g: Builder, past: Tensor, new: Tensor, axis: int) -> Tensor:
    """`past` must pass `is_state`. Views of it stay valid, since only rows after it are written."""
    assert past.value.state is not None
    if paged := g.paged_states.get(past.value.state.slot):
        if past.shape[axis] + new.shape[axis] != paged.table.shape[1]:
            raise NotInPlaceError(f"{past.value.state.slot!r} does not grow by the new tokens")
        present = append_paged(g, paged, new, axis)
    else:
        write_rows(g, past, past.shape[axis], new, axis)
        present = rows_of(past, past.shape[axis] + new.shape[axis], axis)
    g.states[past.value.state.slot] = present, axis
    return present
