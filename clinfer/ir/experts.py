"""The layers of a mixture of experts: choosing them, and multiplying by the chosen ones' weights."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from clinfer.ir.expr import Expr
from clinfer.ir.layers import Layer
from clinfer.ir.packed import PackedWeights
from clinfer.ir.reference import Memory, evaluate_expr, fetch, own_result
from clinfer.ir.tensor import Array, Tensor

# The logits that a chosen expert's softmax runs over: the chosen, all, or SparseMixer's near rivals.
Rivals = Literal["chosen", "all", "near"]
NEAR = 0.02  # twice the jitter of Phi-3.5-MoE, which ONNX Runtime fixes
COLUMN_STEP = 64  # each expert's packed columns start at a multiple of it
LONGEST_ROWS = 1 << 16  # all of one token's, which a CPU keeps on a stack
MOST_EXPERTS = 2048  # a work-group keeps a row's keys in local memory


@dataclass(frozen=True, eq=False, kw_only=True)
class Route(Layer):
    """Each row gets the places of its `chosen` largest keys; with `rivals`, the bits of their shares too."""

    key: Expr  # over (row, expert): a float32 logit's `order_key`
    count: int
    chosen: int
    prefers_last: bool  # of equal keys
    rivals: Rivals | None = None
    takes_epilogue: ClassVar[bool] = False

    @property
    def rows(self) -> int:
        return self.output.size // (self.chosen * (2 if self.rivals else 1))

    @property
    def flops(self) -> int:
        return self.rows * self.count**2


@dataclass(frozen=True, eq=False, kw_only=True)
class Experts(Layer):
    """Fills [rows, chosen, cols] with each row of `a` times its expert's weights, plus that expert's bias.

    A `gate` makes one column of each pair, which are its operands. If it `is_summed`, the chosen experts'
    results are added up by their shares.
    """

    a: Tensor  # [rows, chosen, depth], in texels
    routes: Tensor  # all that a Route layer fills
    weights: Tensor | PackedWeights  # [count, cols, depth]; packed, every expert's columns side by side
    bias: Tensor | None  # [count, cols]
    count: int
    cols: int
    gate: Expr | None = None
    is_summed: bool = False
    key: Expr | None = None  # of a single row's Route, so that a kernel may choose again and not wait for it
    prefers_last: ClassVar[bool] = True  # of equal keys, as ONNX Runtime does on CPUs

    @property
    def flops(self) -> int:
        return 2 * self.a.size * self.cols


@own_result.register
def _route(layer: Route, memory: Memory) -> Array:
    keys = evaluate_expr(layer.key, layer.rows * layer.count, memory).reshape(-1, layer.count)
    order = (
        np.argsort(keys, kind="stable")[:, ::-1] if layer.prefers_last else np.argsort(~keys, kind="stable")
    )
    chosen = order[:, : layer.chosen].astype(np.int32)
    if layer.rivals is None:
        return chosen
    logits = np.take_along_axis(np.copysign(np.abs(keys).view(np.float32), keys), order, 1)
    own, others, place = logits[:, : layer.chosen, None], logits[:, None], np.arange(layer.count)
    counts, top = np.array(True), logits[:, :1, None]
    if layer.rivals == "chosen":
        counts = place < layer.chosen
    elif layer.rivals == "near":
        is_far = (own - others) / np.maximum(np.abs(others), own) > NEAR
        counts, top = (place >= place[: layer.chosen, None]) & ~is_far, own
    shares = np.exp(own - top)[..., 0] / np.where(counts, np.exp(others - top), 0).sum(2)
    return np.concatenate([chosen, shares.astype(np.float32).view(np.int32)], axis=1)


@own_result.register
def _experts(layer: Experts, memory: Memory) -> Array:
    a, routes = fetch(layer.a, memory), fetch(layer.routes, memory)
    experts, shares = np.split(routes, [a.shape[1]], axis=1)
    if isinstance(layer.weights, Tensor):
        weights = fetch(layer.weights, memory)
    else:
        weights = layer.weights.array().T.reshape(layer.count, -1, a.shape[2])[:, : layer.cols]
    result = np.zeros((*experts.shape, layer.cols), np.float32)
    for expert in np.unique(experts):
        result[experts == expert] = a[experts == expert] @ weights[expert].T
    if layer.bias is not None:
        result += fetch(layer.bias, memory)[experts]
    if layer.gate is not None:
        return evaluate_expr(layer.gate, result.size // 2, {}, None, [*result.reshape(-1, 2).T])
    return (result * shares.view(np.float32)[..., None]).sum(1) if layer.is_summed else result
