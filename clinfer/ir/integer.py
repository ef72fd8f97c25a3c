"""Quantised tensors, and the layer that multiplies them exactly."""

from dataclasses import dataclass
from math import prod

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.layers import Conv, Layer, Window
from clinfer.ir.reference import Memory, fetch, own_result
from clinfer.ir.tensor import Array, Tensor, constant

# float32 holds every integer up to 2²⁴, so it sums this many products of differences of bytes exactly.
EXACT_FLOAT_TERMS = 256
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits


@dataclass(frozen=True)
class Quantized:
    """Stands for (data - zero) × scale. `scale` and `zero` broadcast to `data`."""

    data: Tensor
    scale: Tensor
    zero: Tensor


@dataclass(frozen=True)
class Blocks:
    """A constant matrix of narrow integers, as the file types them. It stands for (data - zero) × scale.

    `scale` and `zero` have an entry for every `size` elements along `axis`, and broadcast along the other.
    """

    data: Tensor
    scale: Tensor
    zero: Tensor
    axis: int
    size: int


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerConv(Layer):
    """Conv of bytes, each less its zero point, summed in int32. Padding adds nothing.

    The weights are constant, and groups are whole texels on both sides. A matrix product is a 1×1 window.
    """

    x: Tensor
    x_zero: Tensor  # a scalar
    weight: Tensor
    weight_zero: Tensor  # constant [filters]
    window: Window
    groups: int

    @property
    def flops(self) -> int:
        return 2 * self.output.size * prod(self.weight.shape[1:])


@own_result.register
def _integer_conv(layer: IntegerConv, memory: Memory) -> Array:
    x = fetch(layer.x, memory).astype(np.float64) - fetch(layer.x_zero, memory)
    weight = layer.weight.array().astype(np.float64) - layer.weight_zero.array().reshape(-1, 1, 1, 1)
    exact = Conv(
        output=layer.output,
        expr=ex.accumulator(ex.FLOAT64),
        x=constant(x),
        weight=constant(weight),
        window=layer.window,
        groups=layer.groups,
    )
    return np.asarray(own_result(exact, {}), np.int64).astype(np.int32)
