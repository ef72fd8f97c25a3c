"""States of one size that outlive a run, such as a convolution's last inputs or linear attention's matrix.

A slot has room for several versions. A run reads one and writes another, so any layer may compute the new
state at any time, and an older version can stay as a checkpoint.
"""

from collections.abc import Callable, Sequence
from math import prod

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, FixedState
from clinfer.ir.expr import Expr
from clinfer.ir.layers import Map
from clinfer.ir.tensor import DType, State, Tensor, allocate, round_up

_VECTOR = 16  # elements


def stored_order(shape: Sequence[int]) -> list[int]:
    """Of a state's axes. It is its own inverse."""
    order = list(range(len(shape)))
    if len(shape) > 2 and shape[-1] < min(_VECTOR, shape[-2]):  # a convolution reads across its channels
        order[-2:] = order[-1], order[-2]
    return order


def open_fixed(
    g: Builder, slot: str, shape: Sequence[int], dtype: DType, versions: Sequence[int], length: int
) -> Tensor:
    """Zeros if the text's `length` is 0. Of the two `versions`, the first is read and the second written."""
    order = stored_order(shape)
    old, new = (allocate(shape, ex.compute_type(dtype), order) for _ in versions)
    for tensor, version in zip((old, new), versions):
        tensor.value.state = State(slot, version * round_up(prod(shape), _VECTOR), is_fixed=True)
    has_past = ex.argument(length) > 0
    past = g.map(lambda v: ex.cast(ex.where(has_past, v, 0), dtype), old)
    g.fixed_states[slot] = FixedState(past, old, new, order, has_past)
    return past


def write_state(g: Builder, state: FixedState, present: Tensor) -> None:
    if present.size:
        element = ex.cast(ex.load(present.permute(state.order)), state.new.dtype)
        g.layers.append(Map(output=state.new.value, expr=element, origins=g.origins))
    state.present = present


def unwritten_state(g: Builder, past: Tensor | None) -> FixedState | None:
    return next((x for x in g.fixed_states.values() if x.past == past and x.present is None), None)


def behind(g: Builder, past: Tensor) -> tuple[Tensor, Callable[[Expr], Expr]]:
    """What to read in place of `past`, which spares its copy; and what makes a float32 of such an element."""
    if (state := unwritten_state(g, past)) is None:
        return past, lambda v: ex.cast(v, ex.compute_type(v.dtype))
    return state.old, lambda v: ex.where(state.has_past, v, 0)
