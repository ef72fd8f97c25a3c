"""Mixtures of experts. The device chooses each token's experts, and reads only their weights."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, prod
from typing import Any

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.experts import LONGEST_ROWS, MOST_EXPERTS, Experts, Rivals, Route
from clinfer.ir.expr import Expr
from clinfer.ir.extent import same
from clinfer.ir.ordered import order_key
from clinfer.ir.tensor import Tensor, allocate
from clinfer.ops.microsoft.expert_weights import Projection, Quantization, float_projection
from clinfer.ops.onnx.activations import gelu_of, sigmoid
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.onnx.quantize import MICROSOFT
from clinfer.ops.operands import float_type, require, require_choice, require_rank, require_shape, widened
from clinfer.ops.registry import operator

_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": lambda v: ex.maximum(v, 0),
    "relu2": lambda v: ex.power(ex.maximum(v, 0), 2),
    "gelu": lambda v: gelu_of(v, "tanh"),
    "silu": lambda v: v * sigmoid(v),
    "identity": lambda v: v,
}
_MIXING = (
    *("k", "use_sparse_mixer", "activation_type", "activation_alpha", "activation_beta"),
    *("swiglu_fusion", "swiglu_limit", "swiglu_limit_after_activation"),
)
_INTERLEAVED, _JOINED = 1, 2  # values of swiglu_fusion
_MOST_UNROLLED = 16  # experts in one expression


@dataclass
class _Mixture:
    """What both operators share."""

    g: Builder
    x: Tensor
    logits: Tensor
    normalizes: bool
    k: int = 1
    use_sparse_mixer: int = 0
    activation_type: str = "relu"
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_fusion: int = 0
    swiglu_limit: float = inf
    swiglu_limit_after_activation: int = 0

    def __post_init__(self) -> None:
        require(ex.compute_type(float_type(self.x, self.logits)) == ex.FLOAT32, "it cannot work on float64")
        require_rank(self.x, "the input", 2, 3)
        require_rank(self.logits, "router_probs", 2, 2)
        self.rows, self.size = prod(self.x.shape[:-1]), int(self.x.shape[-1])
        self.count = int(self.logits.shape[1])
        require_shape(self.logits, "router_probs", (self.rows, self.count))
        require(0 < self.k <= self.count, f"it cannot choose {self.k} of {self.count} experts")
        if self.count > MOST_EXPERTS:
            raise UnsupportedError(f"it has {self.count} experts, and the limit is {MOST_EXPERTS}")
        require(not self.use_sparse_mixer or self.k == 2, "use_sparse_mixer needs a k of 2")
        require_choice("activation_type", self.activation_type, *_ACTIVATIONS, "swiglu", "geglu")
        require_choice("swiglu_fusion", self.swiglu_fusion, 0, _INTERLEAVED, _JOINED)
        self._key = order_key(ex.load(self.logits))

    def is_fused(self, third: object) -> bool:
        """Whether the first projection holds both the gate and what it multiplies."""
        return self.activation_type not in _ACTIVATIONS and third is None

    def _gated(self, gate: Expr, up: Expr) -> Expr:
        if self.activation_type != "swiglu":
            return _ACTIVATIONS.get(self.activation_type, _ACTIVATIONS["gelu"])(gate) * up
        limit, is_late = self.swiglu_limit, self.swiglu_limit_after_activation
        if limit < inf:
            gate, up = gate if is_late else ex.minimum(gate, limit), ex.maximum(ex.minimum(up, limit), -limit)
        opened = gate * sigmoid(gate * self.activation_alpha)
        return (ex.minimum(opened, limit) if is_late else opened) * (up + self.activation_beta)

    def _route(self) -> Tensor:
        rivals: Rivals = "near" if self.use_sparse_mixer else "chosen" if self.normalizes else "all"
        routes = allocate((self.rows, 2 * self.k), ex.INT32)
        layer = Route(
            output=routes.value,
            expr=ex.accumulator(ex.INT32),
            key=self._key,
            count=self.count,
            chosen=self.k,
            prefers_last=Experts.prefers_last,
            rivals=rivals,
        )
        return self.g.emit(layer, routes)

    def _project(self, a: Tensor, routes: Tensor, projection: Projection, **form: Any) -> Tensor:
        cols = projection.cols // (2 if "gate" in form else 1)
        result = allocate((self.rows, 1 if form.get("is_summed") else self.k, cols), ex.FLOAT32)
        layer = Experts(
            output=result.value,
            expr=ex.accumulator(ex.FLOAT32),
            a=self.g.texels(a).expand((self.rows, self.k, a.shape[2])),
            routes=routes,
            weights=projection.weights(0, projection.cols),
            bias=projection.bias,
            count=self.count,
            cols=projection.cols,
            **form,
        )
        return self.g.emit(layer, result)

    def _hidden(self, routes: Tensor, first: Projection, third: Projection | None) -> Tensor:
        g, form = self.g, {"key": self._key} if same(self.rows, 1) else {}
        a = g.reshape(self.x, (self.rows, 1, self.size))
        if self.is_fused(third):
            require(first.cols % 2 == 0, "fc1 must hold as many gates as values")
            require(self.swiglu_fusion > 0 or self.activation_type == "swiglu", "geglu needs swiglu_fusion")
            if self.swiglu_fusion != _JOINED:  # gpt-oss was first exported without the attribute
                gate = self._gated(*(ex.operand(index, ex.FLOAT32) for index in range(2)))
                return self._project(a, routes, first, gate=gate, **form)
            first, third = first.half(0), first.half(1)
        if third is None:
            return g.map(_ACTIVATIONS[self.activation_type], self._project(a, routes, first, **form))
        require(third.cols == first.cols, "fc1 and fc3 must have as many columns")
        return g.map(self._gated, *(self._project(a, routes, part, **form) for part in (first, third)))

    def _given_shares(self, routes: Tensor, weights: Tensor) -> Tensor:
        require_shape(weights, "router_weights", self.logits.shape)
        g = self.g
        shares = g.generate((self.rows, self.k), lambda i: widened(ex.at(weights, i[0], ex.at(routes, *i))))
        if not self.normalizes:
            return shares
        return g.map(lambda s, total: ex.where(total > 0, s / total, s), shares, g.reduce("sum", shares, [1]))

    def mixed(
        self,
        first: Projection,
        second: Callable[[int], Projection],
        third: Projection | None,
        weights: Tensor | None = None,
    ) -> Tensor:
        """`second` takes its depth. `weights` stand in for the softmax."""
        g, x = self.g, self.x
        if x.size == 0:
            return x
        require(first.cols > 0, "its experts have no columns")
        routes = self._route()
        hidden = self._hidden(routes, first, third)
        last = second(hidden.shape[2])
        require(last.cols == self.size, f"fc2 has {last.cols} columns, and the input {self.size}")
        if same(self.rows, 1) and weights is None and hidden.size <= LONGEST_ROWS:
            return convert(g, self._project(hidden, routes, last, is_summed=True), x.dtype).viewed(x.shape)
        results, shares = self._project(hidden, routes, last), weights and self._given_shares(routes, weights)

        def term(i: Indices, slot: Expr | int) -> Expr:
            if shares is not None:
                return ex.at(results, i[0], slot, i[1]) * ex.at(shares, i[0], slot)
            return ex.at(results, i[0], slot, i[1]) * ex.bitcast(
                ex.at(routes, i[0], slot + self.k), ex.FLOAT32
            )

        shape = (self.rows, self.size)
        if self.k <= _MOST_UNROLLED:
            y = g.generate(shape, lambda i: sum((term(i, slot) for slot in range(1, self.k)), term(i, 0)))
        else:
            y = g.fold("sum", shape, [self.k], lambda i, step: term(i, step[0]))
        return g.reshape(convert(g, y, x.dtype), x.shape)


@operator("MoE", domain=MICROSOFT, further=_MIXING)
def mixture_of_experts(
    g: Builder,
    x: Tensor,
    logits: Tensor,
    w1: Tensor,
    bias1: Tensor | None,
    w2: Tensor,
    bias2: Tensor | None = None,
    w3: Tensor | None = None,
    bias3: Tensor | None = None,
    *,
    normalize_routing_weights: int = 0,
    **attributes: Any,
) -> Tensor:
    float_type(x, w1, bias1, w2, bias2, w3, bias3)
    require(bias3 is None or w3 is not None, "fc3's bias needs its weights")
    mixture = _Mixture(g, x, logits, bool(normalize_routing_weights), **attributes)
    count, size = mixture.count, mixture.size
    first, third = (
        float_projection(w1, bias1, count, size),
        float_projection(w3, bias3, count, size) if w3 else None,
    )
    return mixture.mixed(first, lambda depth: float_projection(w2, bias2, count, depth), third)


# `accuracy_level` only permits rounding the activations, and they are never rounded.
@operator("QMoE", domain=MICROSOFT, further=_MIXING)
def quantized_mixture_of_experts(
    g: Builder,
    x: Tensor,
    logits: Tensor,
    w1: Tensor,
    scales1: Tensor | None,
    bias1: Tensor | None,
    w2: Tensor,
    scales2: Tensor | None = None,
    bias2: Tensor | None = None,
    w3: Tensor | None = None,
    scales3: Tensor | None = None,
    bias3: Tensor | None = None,
    zeros1: Tensor | None = None,
    zeros2: Tensor | None = None,
    zeros3: Tensor | None = None,
    router_weights: Tensor | None = None,
    factors1: Tensor | None = None,
    factors2: Tensor | None = None,
    *activation_scales: Tensor | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    normalize_routing_weights: int | None = None,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Tensor:
    if quant_type in ("fp8", "wfp4afp8") or any(activation_scales):
        raise UnsupportedError("experts that compute in 8-bit floats are not supported")
    require_choice("quant_type", quant_type, "int", "fp4", "nvfp4")
    require_choice("weights_prepacked", weights_prepacked, -1, 0, 1)
    require(block_size >= 0, "block_size cannot be negative")
    float_type(x, bias1, bias2, bias3, router_weights)
    require(w3 is not None or not any((scales3, bias3, zeros3)), "fc3's other inputs need its weights")
    unread = (factors1, factors2) if quant_type == "int" else (zeros1, zeros2, zeros3)
    require(not any(unread), "integers take zero points, and 4-bit floats global scales")
    if normalize_routing_weights is None:  # ONNX Runtime's CPU kernel then normalises, and CUDA's does not
        normalize_routing_weights = quant_type == "int" and weights_prepacked < 0 and router_weights is None
    mixture = _Mixture(g, x, logits, bool(normalize_routing_weights), **attributes)
    stored = Quantization(g, mixture.count, quant_type, block_size, weights_prepacked)
    inputs = (
        (w1, scales1, zeros1, factors1, bias1, fc1_expert_weight_bits),
        (w2, scales2, zeros2, factors2, bias2, fc2_expert_weight_bits),
        (w3, scales3, zeros3, None, bias3, fc3_expert_weight_bits),
    )

    def projection(index: int, depth: int) -> Projection:
        codes, scales, zeros, factors, bias, bits = inputs[index]
        require(scales is not None, f"fc{index + 1} needs scales")
        assert codes is not None and scales is not None
        require(codes.dtype == np.uint8, f"the experts' weights must be uint8, not {codes.dtype}")
        if quant_type == "int":
            return stored.integers(codes, scales, zeros, bias, depth, bits or expert_weight_bits)
        return stored.small_floats(codes, scales, factors, bias, depth)

    first, third = projection(0, mixture.size), projection(2, mixture.size) if w3 else None
    return mixture.mixed(first, lambda depth: projection(1, depth), third, router_weights)
