"""Normalisations with the sum before them, as ONNX Runtime's optimisers fuse them."""

from typing import Any

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.onnx.activations import swish
from clinfer.ops.onnx.normalization import (
    layer_normalization,
    normalize_groups,
    simplified_layer_normalization,
)
from clinfer.ops.onnx.quantize import MICROSOFT
from clinfer.ops.operands import float_type, require_choice, require_rank, require_shape, widened
from clinfer.ops.registry import operator
from clinfer.ops.sliding import per_channel


def summed(g: Builder, x: Tensor, *others: Tensor | None) -> Tensor:
    """A Map of its own, which fuses into the product that makes one of its terms."""
    dtype = float_type(x, *others)
    terms = [other.expand(x.shape) for other in others if other is not None]

    def element(first: Expr, *rest: Expr) -> Expr:
        return ex.cast(sum(map(widened, rest), widened(first)), dtype)

    return g.map(element, x, *terms)


def _skip_sum(g: Builder, x: Tensor, skip: Tensor, bias: Tensor | None, **vectors: Tensor | None) -> Tensor:
    require_rank(x, "the input", 2, 3)
    require_rank(skip, "skip", 2, 3)
    for name, vector in {"the bias": bias, **vectors}.items():
        if vector is not None:
            float_type(x, vector)
            require_shape(vector, name, x.shape[-1:])
    return summed(g, x, skip, bias)


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    g: Builder,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor | None]:
    total = _skip_sum(g, x, skip, bias, gamma=gamma, beta=beta)
    g.wanted = g.wanted[:3]
    y, *statistics = layer_normalization(g, total, gamma, beta, epsilon=epsilon)
    return [y, *(statistics or (None, None)), total]


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    g: Builder, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor | None]:
    total = _skip_sum(g, x, skip, bias, gamma=gamma)
    g.wanted = g.wanted[:1] + g.wanted[2:3]
    y, *inverse = simplified_layer_normalization(g, total, gamma, epsilon=epsilon)
    mean = constant(0, ex.FLOAT32).expand((*x.shape[:-1], 1))  # nothing is subtracted
    return [y, mean, inverse[0] if inverse else None, total]


def _channel_axis(x: Tensor, channels_last: int) -> int:
    require_rank(x, "the input", 4, 4)
    require_choice("channels_last", channels_last, 0, 1)
    return 3 if channels_last else 1


@operator("GroupNorm", domain=MICROSOFT)
def group_norm(
    g: Builder,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    require_choice("activation", activation, 0, 1)
    float_type(gamma, beta)
    axis, wide = _channel_axis(x, channels_last), ex.compute_type(float_type(x))
    y = normalize_groups(g, x.move_axis(axis, 1), gamma, beta, groups, epsilon, wide)
    return (swish(g, y) if activation else y).move_axis(1, axis)


@operator("SkipGroupNorm", domain=MICROSOFT, further=("activation", "groups", "epsilon"))
def skip_group_norm(
    g: Builder,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 1,
    **norm: Any,
) -> list[Tensor]:
    axis = _channel_axis(x, channels_last)
    planes = x.move_axis(axis, 1)
    if skip.rank == 2:
        skip = skip.viewed((*skip.shape, 1, 1))
    else:
        require_rank(skip, "skip", 4, 4)
        skip = skip.move_axis(axis, 1)
    if bias is not None:
        require_shape(bias, "the bias", planes.shape[1:2])
    total = summed(g, planes, skip, bias and per_channel(bias, 4)).move_axis(1, axis)
    return [group_norm(g, total, gamma, beta, channels_last=channels_last, **norm), total]
