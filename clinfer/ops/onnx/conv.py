"""Convolution over any number of spatial axes."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.extent import all_same, same
from clinfer.ir.tensor import TEXEL, Tensor, constant
from clinfer.ops import sliding
from clinfer.ops.onnx.integer_matmul import dequantized_conv
from clinfer.ops.onnx.subpixel import convolve_doubled
from clinfer.ops.operands import float_type, require, require_rank, require_shape
from clinfer.ops.registry import operator
from clinfer.ops.sliding import Ints, Slide

FILTERING = (*sliding.WINDOW, "group", "kernel_shape")  # the attributes of every convolution


def check_kernel(x: Tensor, w: Tensor, group: int, kernel_shape: Ints) -> None:
    require_rank(x, "the input", 3)
    require_rank(w, "the weight", x.rank, x.rank)
    require(
        group > 0 and w.shape[0] % group == 0, f"weights {list(w.shape)} do not split into {group} groups"
    )
    require(
        not kernel_shape or tuple(kernel_shape) == w.shape[2:],
        f"kernel_shape {list(kernel_shape or ())} does not match weights {list(w.shape)}",
    )


def filter_slides(
    x: Tensor, w: Tensor, group: int = 1, kernel_shape: Ints = None, **window: Any
) -> tuple[list[Slide], int]:
    """The geometry and the number of groups, from the attributes of FILTERING."""
    check_kernel(x, w, group, kernel_shape)
    depth = w.shape[1] * group
    require(x.shape[1] == depth, f"the input has {x.shape[1]} channels, but the weights take {depth}")
    return sliding.slides(x.shape[2:], w.shape[2:], **window), group


def add_bias(g: Builder, y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    require_shape(bias, "the bias", y.shape[1:2])
    return g.map(lambda v, b: v + b, y, sliding.per_channel(bias, y.rank))


def convolve(g: Builder, x: Tensor, w: Tensor, axes: Sequence[Slide], group: int) -> Tensor:
    shape = (x.shape[0], w.shape[0], *sliding.outputs(axes))
    if x.size == 0 or w.size == 0 or 0 in shape:
        return constant(0, x.dtype).expand(shape)
    if ex.compute_type(x.dtype) != ex.FLOAT32:
        return sliding.sum_under_filters(g, x, w, axes, group, lambda i, pixel, weight: pixel * weight)
    if len(axes) > 2:
        taps_first = g.reshape(w.move_axis(2, 1), (w.shape[0], w.shape[1] * w.shape[2], *w.shape[3:]))
        slices = convolve(g, _unfold_depth(g, x, axes[0], group), taps_first, axes[1:], group)
        return slices.viewed((shape[0], shape[2], *slices.shape[1:])).move_axis(1, 2)
    if len(axes) == 1 and _takes_whole_texels(x, w, axes[0]):
        return _convolve_frames(g, x, w, axes[0])
    y = g.conv2d(sliding.as_picture(x), sliding.as_picture(w), sliding.window(axes), group)
    return y.viewed(shape)


def _takes_whole_texels(x: Tensor, w: Tensor, axis: Slide) -> bool:
    is_plain = same(x.shape[1], 1) and axis.dilation == 1 and all_same((axis.before, axis.after), (0, 0))
    return is_plain and w.is_constant and axis.size % TEXEL == axis.stride % TEXEL == 0


def _convolve_frames(g: Builder, x: Tensor, w: Tensor, axis: Slide) -> Tensor:
    """Takes four samples of a mono signal as the channels of one, which padding would fill with zeros."""
    size, stride = axis.size // TEXEL, axis.stride // TEXEL
    length = (axis.output - 1) * stride + size
    frames = x.slice(2, 0, length * TEXEL).viewed((x.shape[0], length, TEXEL)).move_axis(2, 1)
    filters = w.viewed((w.shape[0], size, TEXEL)).move_axis(2, 1)
    return convolve(g, frames, filters, [replace(axis, length=length, size=size, stride=stride)], 1)


def pointwise(g: Builder, x: Tensor, w: Tensor, group: int) -> Tensor:
    """Mix the channels of each pixel by w [filters, channels / group]."""
    ones = (1,) * (x.rank - 2)
    if x.rank > 4:
        pixels = g.reshape(x.move_axis(1, x.rank - 1), (x.shape[0], prod(x.shape[2:]), x.shape[1]))
        return pointwise(g, pixels.move_axis(2, 1), w, group).viewed((x.shape[0], w.shape[0], *x.shape[2:]))
    return convolve(g, x, w.viewed((*w.shape, *ones)), sliding.slides(x.shape[2:], ones), group)


def _unfold_depth(g: Builder, x: Tensor, axis: Slide, group: int) -> Tensor:
    """Move the first spatial axis's outputs into the batch, and its taps into each group's channels."""
    batch, channels, _, *plane = x.shape
    grouped = x.viewed((batch, group, channels // group, *x.shape[2:]))

    def element(i: Indices) -> Expr:
        item, place, *pixel, part, tap, channel = i
        depth = axis.pixel(place, tap)
        return ex.where(axis.holds(depth), ex.at(grouped, item, part, channel, depth, *pixel), 0)

    unfolded = g.generate((batch, axis.output, *plane, group, axis.size, channels // group), element)
    return unfolded.viewed((batch * axis.output, *plane, axis.size * channels)).move_axis(len(plane) + 1, 1)


@operator("Conv", further=FILTERING)
def conv(g: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, **filtering: Any) -> Tensor:
    float_type(x, w, bias)
    axes, group = filter_slides(x, w, **filtering)
    cheaper = dequantized_conv(g, x, w, axes, group) or convolve_doubled(g, x, w, axes, group)
    return add_bias(g, cheaper or convolve(g, x, w, axes, group), bias)
