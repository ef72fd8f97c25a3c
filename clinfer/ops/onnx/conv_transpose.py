"""Operators that add overlapping windows up. Each output pixel gathers what falls on it."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from operator import and_
from typing import Any

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import TEXEL, Tensor, ceil_div, constant
from clinfer.ops import sliding
from clinfer.ops.onnx.conv import add_bias, check_kernel, pointwise
from clinfer.ops.operands import float_type, require, require_rank
from clinfer.ops.registry import operator
from clinfer.ops.sliding import Ints, Slide, per_axis


def _candidates(axis: Slide) -> int:
    """How many windows are tried for each pixel."""
    return ceil_div(axis.size, axis.stride) if axis.dilation == 1 else axis.size


def _covering(axes: Sequence[Slide], pixel: Indices, attempts: Indices) -> tuple[Indices, Indices, Expr]:
    """The window and its tap that one attempt finds over `pixel`, and whether they exist."""
    places, taps, found = [], [], []
    for axis, index, attempt in zip(axes, pixel, attempts):
        reach = index + ex.argument(axis.before)
        if axis.dilation == 1:
            place, tap = reach / axis.stride - attempt, reach % axis.stride + attempt * axis.stride
            lands = tap < axis.size
        else:
            start = reach - attempt * axis.dilation
            place, tap, lands = start / axis.stride, attempt, ex.equal(start % axis.stride, 0)
        places.append(place)
        taps.append(tap)
        found.append(lands & (place >= 0) & (place < ex.argument(axis.output)))
    return places, taps, reduce(and_, found)


def _overlap_add(
    g: Builder,
    lead: Sequence[int],
    axes: Sequence[Slide],
    read: Callable[[Indices, Indices, Indices], Expr],
    like: Tensor | None = None,
) -> Tensor:
    """Sum `read([item, channel], window, tap)` over the taps that fall on each pixel."""

    def term(i: Indices, attempts: Indices) -> Expr:
        places, taps, found = _covering(axes, i[2:], attempts)
        return ex.where(found, read(i[:2], places, taps), 0)

    shape, steps = (*lead, *(axis.length for axis in axes)), [_candidates(axis) for axis in axes]
    if prod(steps) == 1:
        return g.generate(shape, lambda i: term(i, [ex.literal(0, ex.INT32)] * len(axes)), like)
    return g.fold("sum", shape, steps, term, like)


def _spread(g: Builder, x: Tensor, w: Tensor, axes: Sequence[Slide], group: int) -> Tensor:
    batch, channels, *plane = x.shape
    depth, fanout, *kernel = channels // group, *w.shape[1:]
    lead = (batch, group * fanout)
    if x.size == 0 or w.size == 0:
        return constant(0, x.dtype).expand((*lead, *(axis.length for axis in axes)))

    def split(channel: Expr) -> tuple[Expr | int, Expr]:
        return (0, channel) if group == 1 else (channel / ex.argument(fanout), channel % ex.argument(fanout))

    grouped = w.viewed((group, depth, *w.shape[1:]))
    if depth < TEXEL:
        pixels = x.viewed((batch, group, depth, *plane))

        def product(i: Indices, place: Indices, tap: Indices) -> Expr:
            part, own = split(i[1])
            terms = (
                ex.at(pixels, i[0], part, k, *place) * ex.at(grouped, part, k, own, *tap)
                for k in range(depth)
            )
            return reduce(Expr.__add__, terms)

        return _overlap_add(g, lead, axes, product, like=x)
    filters = g.reshape(grouped.permute((0, *range(3, grouped.rank), 2, 1)), (w.size // depth, depth))
    windows = pointwise(g, x, filters, group)
    by_tap = windows.viewed((batch, group, *kernel, fanout, *plane))

    def read(i: Indices, place: Indices, tap: Indices) -> Expr:
        part, own = split(i[1])
        return ex.at(by_tap, i[0], part, *tap, own, *place)

    return _overlap_add(g, lead, axes, read, like=windows)


@operator("ConvTranspose")
def conv_transpose(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    float_type(x, w, bias)
    check_kernel(x, w, group, kernel_shape)
    sliding.check_auto_pad(auto_pad, pads)
    require(
        x.shape[1] == w.shape[0], f"the input has {x.shape[1]} channels, but the weights take {w.shape[0]}"
    )
    rank = x.rank - 2
    if output_shape and len(output_shape) == x.rank:  # some exporters include the batch and the channels
        output_shape = output_shape[2:]
    wanted = per_axis(output_shape, "output_shape", rank, 0)
    padding = per_axis(pads, "pads", 2 * rank, 0)
    axes = []
    for index, (count, size, stride, dilation, extra) in enumerate(
        zip(
            x.shape[2:],
            per_axis(w.shape[2:], "the kernel's shape", rank, 1),
            per_axis(strides, "strides", rank, 1),
            per_axis(dilations, "dilations", rank, 1),
            per_axis(output_padding, "output_padding", rank, 0),
        )
    ):
        full = stride * (count - 1) + extra + (size - 1) * dilation + 1
        before, length = padding[index], full - padding[index] - padding[index + rank]
        if output_shape or auto_pad.startswith("SAME"):
            length = wanted[index] if output_shape else count * stride
            total = max(0, full - length)
            before = total // 2 if auto_pad == "SAME_UPPER" else ceil_div(total, 2)
        require(length >= 0, f"pads {list(padding)} remove more than the whole output")
        axes.append(Slide(length, size, stride, dilation, before, full - before - length, count))
    return add_bias(g, _spread(g, x, w, axes, group), bias)


@operator("Col2Im", since=18, further=("dilations", "pads", "strides"))
def col2im(g: Builder, x: Tensor, image_shape: Tensor, block_shape: Tensor, **window: Any) -> Tensor:
    require_rank(x, "the input", 3, 3)
    for name, sizes in {"image_shape": image_shape, "block_shape": block_shape}.items():
        require(sizes.rank == 1 and sizes.size > 0 and sizes.dtype.kind == "i", f"{name} must list integers")
    lengths = per_axis(g.value(image_shape).tolist(), "image_shape", image_shape.size, 0)
    axes = sliding.slides(lengths, g.value(block_shape).tolist(), **window)
    taps, places = sliding.sizes(axes), sliding.outputs(axes)
    require(
        x.shape[1] % prod(taps) == 0 and x.shape[2] == prod(places),
        f"an input of shape {list(x.shape)} does not hold {prod(places)} blocks of {list(taps)}",
    )
    lead = (x.shape[0], x.shape[1] // prod(taps))
    blocks = x.viewed((*lead, *taps, *places))
    return _overlap_add(g, lead, axes, lambda i, place, tap: ex.at(blocks, *i, *tap, *place))
