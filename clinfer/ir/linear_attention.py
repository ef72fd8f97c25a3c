"""The layer that carries a matrix for each head along a sequence, and its NumPy meaning."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from clinfer.ir.expr import Expr
from clinfer.ir.layers import Layer
from clinfer.ir.reference import Memory, evaluate_expr, own_result
from clinfer.ir.tensor import Array, Value


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearAttention(Layer):
    """Fills [batch, tokens, readers, size], then the `kept` last states: [batch, kept, heads, depth, size].

    For each token, a head's state is multiplied by its decay and gains key ⊗ update. The update is the value;
    or with a `rate`, that times what the key fails to recall of the value. A reader gets query · state.
    Neighbours share a head of the query, the key or the state, wherever those are fewer.
    """

    query: Expr  # over (batch, token, query head, level)
    key: Expr  # over (batch, token, key head, level)
    value: Expr  # over (batch, token, head, column)
    decay: Expr | None  # over (batch, token, head, `decays`)
    rate: Expr | None  # over (batch, token, head)
    past: Expr  # over (batch, head, level, column)
    batch: int
    tokens: int
    query_heads: int
    key_heads: int
    heads: int
    depth: int
    size: int
    decays: int  # one, or the depth
    kept: int
    slot: Value | None = None  # takes the last state, which the output then lacks
    takes_epilogue: ClassVar[bool] = False

    @property
    def readers(self) -> int:
        return max(self.query_heads, self.heads)

    @property
    def flops(self) -> int:
        return 7 * self.batch * self.tokens * self.readers * self.depth * self.size


@own_result.register
def _linear_attention(layer: LinearAttention, memory: Memory) -> Array:
    def by_token(root: Expr, own_heads: int, width: int, heads: int = layer.heads) -> Array:
        flat = evaluate_expr(root, layer.batch * layer.tokens * own_heads * width, memory)
        return flat.reshape(layer.batch, layer.tokens, own_heads, width).repeat(heads // own_heads, 2)

    q = by_token(layer.query, layer.query_heads, layer.depth, layer.readers)
    k, v = by_token(layer.key, layer.key_heads, layer.depth), by_token(layer.value, layer.heads, layer.size)
    decay = None if layer.decay is None else by_token(layer.decay, layer.heads, layer.decays)
    rate = None if layer.rate is None else by_token(layer.rate, layer.heads, 1)
    shape = (layer.batch, layer.heads, layer.depth, layer.size)
    state = evaluate_expr(layer.past, int(np.prod(shape)), memory).reshape(shape)
    answers, states = [], []
    for token in range(layer.tokens):
        state, update = state if decay is None else state * decay[:, token, ..., None], v[:, token]
        if rate is not None:
            update = rate[:, token] * (update - (k[:, token, :, None] @ state)[:, :, 0])
        state = state + k[:, token, ..., None] * update[:, :, None]
        answers.append(q[:, token, :, None] @ state.repeat(layer.readers // layer.heads, 1))
        states += [state] * (token >= layer.tokens - layer.kept)
    return np.concatenate([np.stack(answers, 1).ravel(), np.stack(states, 1).ravel()])
