"""The layer that carries a state along a sequence, and its NumPy meaning."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from clinfer.ir.expr import Expr
from clinfer.ir.layers import Layer
from clinfer.ir.reference import Memory, evaluate_expr, fetch, own_result
from clinfer.ir.tensor import Array, Tensor

# The numbers of an update's operands: the phase's products, the input's gates, the state and the parameters.
FIRST_PRODUCT, FIRST_INPUT, FIRST_STATE, FIRST_PARAMETER, OPERANDS = 0, 4, 8, 11, 15
STATES = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrent(Layer):
    """Fills [steps + 2, batch, directions, size]: the vector after each step, then the last vector and cell.

    A unit's state is its element of the vector, its cell, and one more value that starts at zero. A step has
    one phase or two. In each, `phase_gates` more gates of `weights` multiply the vector, and three of
    `updates` give the new state. Beyond a sample's length the state stays, and the output is zero.
    """

    x: Tensor  # [directions, steps, batch, gates, size]: the input's share of each gate
    weights: Tensor  # [directions, gates, size, size]
    hidden: Tensor  # [directions, batch, size], as is the next
    cell: Tensor
    parameters: Tensor  # [directions, up to 4, size]
    lengths: Tensor  # int32 [batch]
    updates: tuple[Expr, ...]
    phase_gates: int
    reverse: bool  # of the first direction; a second always is
    rounds_vector: bool = False  # before each product, as DynamicQuantizeLinear would the whole batch's
    takes_epilogue: ClassVar[bool] = False

    @property
    def phases(self) -> int:
        return len(self.updates) // STATES

    @property
    def flops(self) -> int:
        return 2 * self.x.size * self.x.shape[4]


def _rounded(x: Array) -> Array:
    low, high = np.minimum(x.min(), 0), np.maximum(x.max(), 0)
    step = (high - low) / 255 if high != low else np.float32(1)
    zero = np.rint(-low / step)
    return np.asarray(np.clip(np.rint(x / step), -zero, 255 - zero) * step)


@own_result.register
def _recurrent(layer: Recurrent, memory: Memory) -> Array:
    x, weights, hidden, cell, parameters, lengths = (fetch(tensor, memory) for tensor in layer.tensors())
    directions, steps, batch, gates, size = x.shape
    result = np.zeros((steps + 2, batch, directions, size), x.dtype)
    for way in range(directions):
        state = [hidden[way], cell[way], np.zeros_like(cell[way])]
        operands = [np.zeros(0)] * OPERANDS
        for index, row in enumerate(parameters[way], FIRST_PARAMETER):
            operands[index] = np.tile(row, batch)
        for step in range(steps)[:: -1 if way or layer.reverse else 1]:
            is_running = (step < lengths)[:, None]
            operands[FIRST_INPUT : FIRST_INPUT + gates] = [
                x[way, step, :, gate].ravel() for gate in range(gates)
            ]
            for phase in range(layer.phases):
                vector = _rounded(state[0]) if layer.rounds_vector else state[0]
                for index, matrix in enumerate(
                    weights[way, phase * layer.phase_gates :][: layer.phase_gates]
                ):
                    operands[FIRST_PRODUCT + index] = (vector @ matrix.T).ravel()
                operands[FIRST_STATE:FIRST_PARAMETER] = [part.ravel() for part in state]
                new = (
                    evaluate_expr(u, batch * size, {}, None, operands)
                    for u in layer.updates[STATES * phase :][:STATES]
                )
                state = [
                    np.where(is_running, part.reshape(batch, size), old) for part, old in zip(new, state)
                ]
            result[step, :, way] = np.where(is_running, state[0], 0)
        result[steps:, :, way] = state[:2]
    return result
