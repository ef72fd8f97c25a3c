"""Normalisations. Statistics are float32 or wider, and a variance takes two passes."""

from collections.abc import Sequence
from math import prod

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices, Term
from clinfer.ir.expr import Expr
from clinfer.ir.extent import same
from clinfer.ir.moments import standardize_groups
from clinfer.ir.tensor import DType, Tensor
from clinfer.ops.operands import float_type, require, require_choice, require_rank, require_shape
from clinfer.ops.registry import normal_axes, normal_axis, operator
from clinfer.ops.sliding import per_channel

# 0 names no type. Some exporters write it, and ONNX Runtime reads it as the default.
_STASH_TYPES: dict[int, DType] = {0: ex.FLOAT32, 1: ex.FLOAT32, 10: ex.FLOAT16, 11: ex.FLOAT64}


def _working_type(x: Tensor, stash_type: int = 1) -> DType:
    """At least as precise as both the input and `stash_type`."""
    require_choice("stash_type", stash_type, *_STASH_TYPES)
    return np.promote_types(ex.compute_type(float_type(x)), _STASH_TYPES[stash_type])


def _count(x: Tensor, axes: Sequence[int], dtype: DType) -> Expr:
    return ex.argument(prod(x.shape[axis] for axis in axes), dtype)


def _centre(g: Builder, x: Tensor, axes: Sequence[int], wide: DType, finish: Term) -> Tensor:
    """`finish` takes an element less the mean, and the variance."""
    count = _count(x, axes, wide)

    def centred(v: Expr, total: Expr) -> Expr:
        return ex.cast(v, wide) - total / count

    return g.normalize(
        x,
        axes,
        [("sum", lambda v: ex.cast(v, wide)), ("sum", lambda v, total: ex.power(centred(v, total), 2))],
        lambda v, total, squares: finish(centred(v, total), squares / count),
    )


def _standardize(g: Builder, x: Tensor, axes: Sequence[int], epsilon: float, wide: DType) -> Tensor:
    return _centre(g, x, axes, wide, lambda v, variance: v / ex.call("sqrt", variance + epsilon))


def _moments(g: Builder, x: Tensor, axes: Sequence[int], wide: DType) -> tuple[Tensor, Tensor]:
    """The mean and variance as tensors of their own, with `axes` kept."""
    count = _count(x, axes, wide)
    mean = g.map(lambda total: total / count, g.reduce("sum", x, axes, term=lambda v: ex.cast(v, wide)))
    centred = g.map(lambda v, centre: ex.cast(v, wide) - centre, x, mean)
    return mean, g.map(lambda total: total / count, g.reduce("sum", centred, axes, term=lambda v: v * v))


def _affine(g: Builder, x: Tensor, scale: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    operands = [operand.expand(x.shape) for operand in (scale, bias) if operand is not None]

    def element(v: Expr, factor: Expr, shift: Expr | None = None) -> Expr:
        scaled = v * ex.cast(factor, v.dtype)
        return ex.cast(scaled if shift is None else scaled + ex.cast(shift, v.dtype), dtype)

    return g.map(element, x, *operands)


def _stashed(g: Builder, statistic: Tensor, stash_type: int, function: Term = lambda v: v) -> Tensor:
    return g.map(lambda v: ex.cast(function(v), _STASH_TYPES[stash_type]), statistic)


@operator("BatchNormalization")
def batch_normalization(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 1,
) -> list[Tensor]:
    require_rank(x, "the input", 1)
    wide = _working_type(x)
    # Until `training_mode` came, naming the further outputs chose training, whether or not they are read.
    is_training = training_mode or not is_test or (g.opset < 14 and any(g.wanted[1:]))
    stated = (x.shape[1:2] if spatial else x.shape[1:]) or (1,)
    for name, vector in {"scale": scale, "B": bias, "the mean": mean, "the variance": variance}.items():
        float_type(vector)
        require_shape(vector, name, stated)

    def blend(old: Expr, new: Expr) -> Expr:
        return ex.cast(ex.cast(old, wide) * momentum + new * (1 - momentum), old.dtype)

    statistics = [mean, variance]
    if is_training:
        axes = [0, *range(2, x.rank)] if spatial else [0]
        mean, variance = (moment.viewed(stated) for moment in _moments(g, x, axes, wide))
        statistics = [g.map(blend, old, new) for old, new in zip(statistics, (mean, variance))]
        if any(g.wanted[3:]):  # as in ONNX Runtime and cuDNN, `saved_var` is the inverse deviation
            inverse = g.map(lambda v: ex.cast(1 / ex.call("sqrt", v + epsilon), x.dtype), variance)
            statistics += [g.map(lambda v: ex.cast(v, x.dtype), mean), inverse]
    factor = g.map(
        lambda s, v: ex.cast(s, wide) / ex.call("sqrt", ex.cast(v, wide) + epsilon), scale, variance
    )
    shift = g.map(lambda b, m, f: ex.cast(b, wide) - ex.cast(m, wide) * f, bias, mean, factor)
    if spatial:
        factor, shift = per_channel(factor, x.rank), per_channel(shift, x.rank)
    return [g.map(lambda v, f, s: ex.cast(ex.cast(v, wide) * f + s, x.dtype), x, factor, shift), *statistics]


@operator("LayerNormalization")
def layer_normalization(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    wide = _working_type(x, stash_type)
    axes = list(range(normal_axis(axis, x.rank), x.rank))
    # Before opset 17 the operator is ONNX Runtime's own, and its result has the type of the scale.
    dtype = float_type(scale, bias) if g.opset < 17 else float_type(x, scale, bias)
    y = _affine(g, _standardize(g, x, axes, epsilon, wide), scale, bias, dtype)
    if not any(g.wanted[1:]):
        return [y]
    mean, variance = _moments(g, x, axes, wide)
    inverse = _stashed(g, variance, stash_type, lambda v: 1 / ex.call("sqrt", v + epsilon))
    return [y, _stashed(g, mean, stash_type), inverse]


@operator("RMSNormalization")
def rms_normalization(
    g: Builder, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    wide = _working_type(x, stash_type)
    axes = list(range(normal_axis(axis, x.rank), x.rank))
    count = _count(x, axes, wide)
    unit = g.normalize(
        x,
        axes,
        [("sum", lambda v: ex.power(ex.cast(v, wide), 2))],
        lambda v, squares: ex.cast(v, wide) / ex.call("sqrt", squares / count + epsilon),
    )
    return _affine(g, unit, scale, None, float_type(scale))


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    g: Builder, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    """ONNX Runtime's RMSNormalization, which it keeps in the default domain."""
    y = rms_normalization(g, x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    if not any(g.wanted[1:]):
        return [y]
    wide = _working_type(x, stash_type)
    axes = list(range(normal_axis(axis, x.rank), x.rank))
    count = _count(x, axes, wide)
    squares = g.reduce("sum", x, axes, term=lambda v: ex.power(ex.cast(v, wide), 2))
    return [y, _stashed(g, squares, stash_type, lambda v: 1 / ex.call("sqrt", v / count + epsilon))]


@operator("InstanceNormalization")
def instance_normalization(
    g: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    require_rank(x, "the input", 3)
    require_shape(scale, "scale", x.shape[1:2])
    require_shape(bias, "B", x.shape[1:2])
    wide, dtype, groups = _working_type(x), float_type(x, scale, bias), x.shape[1]
    # PyTorch exports a group norm as this one, between two reshapes.
    picture = g.reshaped.get(x, x)
    if same(picture.shape[0], x.shape[0]) and (unit := standardize_groups(g, picture, groups, epsilon)):
        return g.reshape(_scaled_groups(g, unit, scale, bias, dtype), x.shape)
    unit = _standardize(g, x, range(2, x.rank), epsilon, wide)
    return _affine(g, unit, per_channel(scale, x.rank), per_channel(bias, x.rank), dtype)


def _scaled_groups(g: Builder, x: Tensor, scale: Tensor, bias: Tensor, dtype: DType) -> Tensor:
    """Neighbouring channels may share a scale and a bias."""
    if scale.is_constant and bias.is_constant and (scale.array() == 1).all() and not bias.array().any():
        return x if x.dtype == dtype else g.map(lambda v: ex.cast(v, dtype), x)
    groups, channels = scale.shape[0], x.shape[1]
    scale, bias = (
        per_channel(g.reshape(v.viewed((groups, 1)).expand((groups, channels // groups)), [channels]), x.rank)
        for v in (scale, bias)
    )
    return _affine(g, x, scale, bias, dtype)


def normalize_groups(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    groups: int,
    epsilon: float,
    wide: DType,
    shared: bool = False,
) -> Tensor:
    """With `shared`, a whole group has one scale and one bias."""
    require_rank(x, "the input", 2)
    batch, channels, *plane = x.shape
    require(groups > 0 and channels % groups == 0, f"{channels} channels are not {groups} groups")
    grouped = x.viewed((batch, groups, channels // groups, *plane))
    each = (groups, 1) if shared else grouped.shape[1:3]
    require_shape(scale, "scale", [prod(each)])
    require_shape(bias, "the bias", [prod(each)])
    if wide == ex.FLOAT32 and (unit := standardize_groups(g, x, groups, epsilon)):
        return _scaled_groups(g, unit, scale, bias, x.dtype)
    unit = _standardize(g, grouped, range(2, grouped.rank), epsilon, wide)
    scale, bias = (vector.viewed((*each, *[1] * len(plane))) for vector in (scale, bias))
    return g.reshape(_affine(g, unit, scale, bias, x.dtype), x.shape)


@operator("GroupNormalization")
def group_normalization(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    float_type(x, scale, bias)
    return normalize_groups(
        g, x, scale, bias, num_groups, epsilon, _working_type(x, stash_type), g.opset < 21
    )


@operator("LpNormalization")
def lp_normalization(g: Builder, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require_choice("p", p, 1, 2)
    wide = _working_type(x)

    def element(v: Expr, total: Expr) -> Expr:
        norm = total if p == 1 else ex.call("sqrt", total)
        return ex.cast(ex.where(ex.equal(norm, 0), 0, ex.cast(v, wide) / norm), x.dtype)

    axes = [normal_axis(axis, x.rank)]
    return g.normalize(x, axes, [("sum", lambda v: ex.power(abs(ex.cast(v, wide)), p))], element)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    g: Builder, x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    def element(v: Expr, variance: Expr) -> Expr:
        return ex.cast(v / (ex.call("sqrt", variance) + epsilon), x.dtype)

    return _centre(g, x, normal_axes(axes, x.rank) or range(x.rank), _working_type(x), element)


@operator("LRN")
def local_response_normalization(
    g: Builder, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require_rank(x, "the input", 2)
    require(size > 0, f"size is {size}, but it must be positive")
    wide = _working_type(x)

    def square(i: Indices, step: Indices) -> Expr:
        channel = i[1] + step[0] - (size - 1) // 2
        inside = (channel >= 0) & (channel < ex.argument(x.shape[1]))
        return ex.where(inside, ex.power(ex.cast(ex.at(x, i[0], channel, *i[2:]), wide), 2), 0)

    def element(total: Expr, v: Expr) -> Expr:
        return ex.cast(ex.cast(v, wide) / ex.power(total * (alpha / size) + bias, beta), x.dtype)

    return g.map(element, g.fold("sum", x.shape, [size], square, like=x), x)
