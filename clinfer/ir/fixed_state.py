"""States of one size that outlive a run, such as a convolution's last inputs or linear attention's matrix.

A slot has room for several versions. A run reads one and writes another, so any layer may compute the new
state at any time, and an older version can stay as a checkpoint.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING

from clinfer.ir import expr as ex
from clinfer.ir.expr import Expr
from clinfer.ir.layers import Map
from clinfer.ir.tensor import DType, State, Tensor, allocate, round_up

if TYPE_CHECKING:
    from clinfer.ir.builder import Builder

_VECTOR = 16  # elements


@dataclass
class FixedState:
    past: Tensor  # as the model sees it
    old: Tensor  # the version that is read, which holds anything until there is a past
    new: Tensor
    order: Sequence[int]  # of the axes in memory
    has_past: Expr
    present: Tensor | None = None  # as the model sees it, once a layer writes it

    def write(self, g: "Builder", present: Tensor) -> None:
        if present.size:
            element = ex.cast(ex.load(present.permute(self.order)), self.new.dtype)
            g.layers.append(Map(output=self.new.value, expr=element, origins=g.origins))
        self.present = present


def open_fixed(
    g: "Builder", slot: str, shape: Sequence[int], dtype: DType, versions: Sequence[int], length: int
) -> Tensor:
    """Zeros if the text's `length` is 0. Of the two `versions`, the first is read and the second written."""
    order = list(range(len(shape)))
    if len(shape) > 1 and shape[-1] < min(_VECTOR, shape[-2]):  # a convolution reads across its channels
        order[-2:] = order[-1], order[-2]
    old, new = (allocate(shape, ex.compute_type(dtype), order) for _ in versions)
    for tensor, version in zip((old, new), versions):
        tensor.value.state = State(slot, version * round_up(prod(shape), _VECTOR), is_fixed=True)
    has_past = ex.argument(length) > 0
    past = g.map(lambda v: ex.cast(ex.where(has_past, v, 0), dtype), old)
    g.fixed_states[slot] = FixedState(past, old, new, order, has_past)
    return past


def unwritten_state(g: "Builder", past: Tensor | None) -> FixedState | None:
    return next((x for x in g.fixed_states.values() if x.past == past and x.present is None), None)


def behind(g: "Builder", past: Tensor) -> tuple[Tensor, Callable[[Expr], Expr]]:
    """What to read in place of `past`, which spares its copy; and what makes a float32 of such an element."""
    if (state := unwritten_state(g, past)) is None:
        return past, lambda v: ex.cast(v, ex.compute_type(v.dtype))
    return state.old, lambda v: ex.where(state.has_past, v, 0)
