"""The layer that chooses a language model's next token, and its NumPy meaning."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from clinfer.errors import InputError
from clinfer.ir.expr import Expr
from clinfer.ir.layers import Layer
from clinfer.ir.reference import Memory, evaluate_expr, fetch, own_result
from clinfer.ir.tensor import Array, Tensor

UNDEFINED_LOGITS = (
    "the model's logits hold NaN or infinity, or its settings forbid every token; if it ran in fp16, try fp32"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample(Layer):
    """Draws an index of each row from softmax(logit / temperature); at temperature 0, takes the first best.

    Only the `top_k` best take part, if that is not 0, and of those the fewest that hold `top_p` of their
    weight, and of those the ones with `min_p` of the best one's. Equal logits stay or go together. No sort is
    needed: a draw that falls outside is repeated among the logits above it.
    """

    logit: Expr
    count: int
    settings: Tensor  # float32 [rows, 4]: temperature, top_k, top_p and min_p
    seed: Tensor  # int32 [rows, 2]
    position: Expr  # of each row; with the seed, it decides the random numbers
    takes_epilogue: ClassVar[bool] = False

    @property
    def flops(self) -> int:
        return self.output.size * self.count


def uniform(*keys: int) -> float:
    """A number from 0 to below 1 that depends on every bit of the keys; the kernel has the same hash."""
    state = 0
    for key in keys:
        state = (state + key + 0x9E3779B9) % 2**32
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
            state = (state ^ state >> shift) * factor % 2**32
    return (state >> 8) / 2**24


@own_result.register
def _sample(layer: Sample, memory: Memory) -> Array:
    rows = layer.output.size
    logits = evaluate_expr(layer.logit, rows * layer.count, memory).astype(np.float64).reshape(rows, -1)
    keys = np.column_stack([fetch(layer.seed, memory), evaluate_expr(layer.position, rows, memory)]).tolist()
    return np.array([*map(_drawn, logits, fetch(layer.settings, memory), keys)], np.int32)


def _drawn(logits: Array, settings: Array, keys: list[int]) -> int:
    temperature, top_k, top_p, min_p = settings
    if not np.isfinite(logits.max()):
        raise InputError(UNDEFINED_LOGITS)
    chosen, floor = logits.argmax(), -np.inf
    if temperature > 0:
        weights = np.exp((logits - logits.max()) / temperature)
        least = np.sort(logits)[-int(top_k)] if 0 < top_k < logits.size else -np.inf
        allowed = top_p * weights[logits >= least].sum()
        for attempt in range(logits.size):
            running = np.cumsum(weights * ((logits > floor) & (logits >= least)))
            chosen = np.searchsorted(running, uniform(*keys, attempt) * running[-1], "right")
            floor = logits[chosen]
            is_within = top_p >= 1 or weights[logits > floor].sum() < allowed
            if floor == logits.max() or (is_within and weights[chosen] >= min_p):
                break
    return int(chosen)
