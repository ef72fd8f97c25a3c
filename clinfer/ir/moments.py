"""The statistics of a group norm whose channels lie last, so that applying them is a plain map."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import FLOAT32, Expr
from clinfer.ir.extent import is_free, same
from clinfer.ir.layers import Layer
from clinfer.ir.reference import Memory, fetch, own_result
from clinfer.ir.tensor import Array, Tensor, allocate


@dataclass(frozen=True, eq=False, kw_only=True)
class Moments(Layer):
    """Of x [batch, pixels, channels]: [batch, 2, channels], each channel's group's mean and then the inverse
    of its deviation."""

    takes_epilogue: ClassVar[bool] = False
    x: Tensor
    groups: int
    epsilon: float

    @property
    def flops(self) -> int:
        return 4 * self.x.size

    @property
    def depth(self) -> int:
        return self.x.shape[2] // self.groups

    @property
    def count(self) -> Expr:
        return ex.argument(self.x.shape[1] * self.depth, FLOAT32)

    def finished(self, total: Expr, squares: Expr) -> Expr:
        """The output, from a group's sum and that of its squared distances from the mean."""
        inverse = 1 / ex.call("sqrt", squares / self.count + self.epsilon)
        return ex.where(
            ex.position((self.x.shape[0], 2, self.x.shape[2]), 1) < 1, total / self.count, inverse
        )


@own_result.register
def _moments(layer: Moments, memory: Memory) -> Array:
    x = fetch(layer.x, memory).reshape(*layer.x.shape[:2], layer.groups, -1)
    inverse = 1 / np.sqrt(x.var((1, 3), np.float64) + layer.epsilon)
    return np.stack([x.mean((1, 3), np.float64), inverse], 1).repeat(layer.depth, 2).astype(FLOAT32)


def standardize_groups(g: Builder, x: Tensor, groups: int, epsilon: float) -> Tensor | None:
    """x [batch, channels, ...] in float32 and in its own layout; None unless it is a picture's."""
    if x.rank < 3 or not x.size or x.value.data is not None or ex.compute_type(x.dtype) != FLOAT32:
        return None
    batch, channels = x.shape[:2]
    if is_free(channels, groups) or channels % groups or channels == 1 or not same(x.strides[1], 1):
        return None
    pixels = x.move_axis(1, x.rank - 1).view((batch, x.size // (batch * channels), channels))
    if pixels is None or same(pixels.shape[1], 1):
        return None
    both = allocate((batch, 2, channels), FLOAT32)
    own = ex.accumulator(FLOAT32)
    g.emit(Moments(output=both.value, expr=own, x=pixels, groups=groups, epsilon=epsilon), both)
    mean, inverse = (both.slice(1, at, 1).viewed((batch, channels, *[1] * (x.rank - 2))) for at in range(2))
    return g.map(lambda v, centre, factor: (ex.cast(v, FLOAT32) - centre) * factor, x, mean, inverse)
