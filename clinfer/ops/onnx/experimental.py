"""Operators that left the specification in 2019, and that old converters wrote."""

from collections.abc import Sequence

from clinfer.ir.builder import Builder
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.operands import float_type, require, require_rank
from clinfer.ops.registry import operator


@operator("Affine")
def affine(g: Builder, x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    float_type(x)
    return g.map(lambda v: v * alpha + beta, x)


@operator("ImageScaler")
def image_scaler(g: Builder, x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Tensor:
    require_rank(x, "the input", 4, 4)
    require(len(bias) in (0, x.shape[1]), f"it has {len(bias)} biases for {x.shape[1]} channels")
    shifts = constant([[[shift]] for shift in bias] or 0, float_type(x))
    return g.map(lambda v, shift: v * scale + shift, x, shifts)


@operator("Crop")
def crop(g: Builder, x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`scale` is the height and width to keep, in place of the right and bottom borders."""
    require_rank(x, "the input", 4, 4)
    require(len(border) == 4 and min(border) >= 0, "border must give the left, top, right and bottom")
    require(len(scale) in (0, 2), "scale must give a height and a width")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return x.slice(2, top, height).slice(3, left, width)
