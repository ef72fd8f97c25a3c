"""The product of one row with constant weights, as in decoding, where reading the weights is all the work."""

from dataclasses import dataclass

import numpy as np

from clinfer.ir.expr import Expr, compute_type
from clinfer.ir.layers import Layer, Normalize, ReduceOp
from clinfer.ir.packed import PackedWeights
from clinfer.ir.reference import Memory, evaluate, own_result
from clinfer.ir.tensor import Array, Tensor, Value, round_up

Weights = Tensor | PackedWeights  # a constant [depth, cols]
PART_STEP = 16  # each part's columns start at a multiple of it, so that no vector holds two parts'
FEW_ROWS = 16  # in a decode step, for which a CPU's product still decodes its weights in registers
FEW_TENSOR_ROWS = 32  # likewise, on tensor cores
_FEWEST_WEIGHTS = 1 << 12  # a smaller product is not worth a kernel of its own kind
_LONGEST_ROW = 1 << 16  # kernels keep it in private or local memory


def suits_matvec(weights: Weights) -> bool:
    if isinstance(weights, Tensor):
        return weights.size >= _FEWEST_WEIGHTS and weights.shape[0] <= _LONGEST_ROW
    # A step along the depth takes one scale.
    return weights.block % max(32 // weights.bits, 8) == 0 and weights.depth <= _LONGEST_ROW


def width_of(weights: Weights) -> int:
    return weights.shape[1] if isinstance(weights, Tensor) else weights.cols


def part_starts(parts: tuple[Weights, ...]) -> list[int]:
    """Where each part's columns begin in the output, and lastly where they end."""
    ends = [0]
    for part in parts[:-1]:
        ends.append(ends[-1] + round_up(width_of(part), PART_STEP))
    return [*ends, ends[-1] + width_of(parts[-1])]


@dataclass(frozen=True, eq=False, kw_only=True)
class MatVec(Layer):
    """A row of `depth` elements times each of `parts`, with the results side by side.

    The row is never stored: `row` gives each element, after the stages that a Normalize layer would have.
    """

    row: Expr
    depth: int
    parts: tuple[Weights, ...]
    ops: tuple[ReduceOp, ...] = ()
    terms: tuple[Expr, ...] = ()

    @property
    def flops(self) -> int:
        return 2 * self.depth * sum(map(width_of, self.parts))


@own_result.register
def _matvec(layer: MatVec, memory: Memory) -> Array:
    vector = Value(1, layer.depth, compute_type(layer.row.dtype))
    prologue = Normalize(output=vector, expr=layer.row, ops=layer.ops, terms=layer.terms, length=layer.depth)
    row, result = evaluate(prologue, memory), np.zeros(layer.output.size, np.float32)
    for start, part in zip(part_starts(layer.parts), layer.parts):
        result[start : start + width_of(part)] = row @ part.array().astype(np.float32, copy=False)
    return result
