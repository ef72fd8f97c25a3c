"""The geometry of a window that slides over any number of spatial axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices, check_size
from clinfer.ir.expr import Expr
from clinfer.ir.layers import Window
from clinfer.ir.tensor import Array, Shape, Tensor, ceil_div
from clinfer.ops.operands import require, require_choice

Ints = Sequence[int] | None
WINDOW = ("auto_pad", "dilations", "pads", "strides")  # the attributes that `slides` takes


@dataclass(frozen=True)
class Slide:
    """The window along one axis of `length` pixels, padded `before` and `after`."""

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int
    output: int

    def pixel(self, place: Expr, tap: Expr) -> Expr:
        return place * self.stride + tap * self.dilation - ex.argument(self.before)

    def holds(self, pixel: Expr) -> Expr:
        return (pixel >= 0) & (pixel < ex.argument(self.length))

    def counts(self, with_padding: bool) -> Array:
        """How many taps of each window fall on the input."""
        check_size([max(self.output, 1), self.size], ex.INT64)
        pixels = np.add.outer(np.arange(self.output) * self.stride, np.arange(self.size) * self.dilation)
        first = 0 if with_padding else self.before
        end = self.before + self.length + (self.after if with_padding else 0)
        return np.asarray(((pixels >= first) & (pixels < end)).sum(axis=1))


STILL = Slide(length=1, size=1, stride=1, dilation=1, before=0, after=0, output=1)


def per_axis(values: Ints, name: str, count: int, least: int) -> Shape:
    """An attribute with `count` entries, none below `least`, which is also the default."""
    if values is None or len(values) == 0:
        return (least,) * count
    require(len(values) == count, f"{name} has {len(values)} entries, but it needs {count}")
    require(min(values) >= least, f"{name} is {list(values)}, but no entry may be below {least}")
    return tuple(map(int, values))


def check_auto_pad(auto_pad: str, pads: Ints) -> None:
    require_choice("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    require(auto_pad == "NOTSET" or not any(pads or ()), "pads and auto_pad cannot both be given")


def slides(
    lengths: Shape,
    sizes: Sequence[int],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Slide]:
    rank = len(lengths)
    check_auto_pad(auto_pad, pads)
    require(len(sizes) == rank, f"the kernel has {len(sizes)} axes, but the input has {rank} spatial axes")
    padding = per_axis(pads, "pads", 2 * rank, 0)
    result = []
    for length, size, stride, dilation, before, after in zip(
        lengths,
        per_axis(sizes, "the kernel's shape", rank, 1),
        per_axis(strides, "strides", rank, 1),
        per_axis(dilations, "dilations", rank, 1),
        padding[:rank],
        padding[rank:],
    ):
        span = (size - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            output = ceil_div(length, stride)
            total = max(0, (output - 1) * stride + span - length)
            before = total // 2 if auto_pad == "SAME_UPPER" else ceil_div(total, 2)
            after = total - before
        elif ceil_mode and auto_pad == "NOTSET":
            # No window may start in the trailing padding.
            output = ceil_div(length + before + after - span, stride) + 1
            output -= (output - 1) * stride >= length + before
        else:
            output = (length + before + after - span) // stride + 1
        fits = output >= 0 or length == 0
        require(
            fits, f"a window of {span} does not fit an axis of {length + before + after} with its padding"
        )
        result.append(Slide(length, size, stride, dilation, before, after, max(output, 0)))
    return result


def outputs(axes: Sequence[Slide]) -> Shape:
    return tuple(axis.output for axis in axes)


def sizes(axes: Sequence[Slide]) -> Shape:
    return tuple(axis.size for axis in axes)


def under_tap(axes: Sequence[Slide], places: Sequence[Expr], taps: Sequence[Expr]) -> tuple[list[Expr], Expr]:
    """The pixel that one tap of one window covers, and whether it lies in the input."""
    pixel = [axis.pixel(place, tap) for axis, place, tap in zip(axes, places, taps)]
    return pixel, reduce(and_, (axis.holds(index) for axis, index in zip(axes, pixel)))


def sum_under_filters(
    g: Builder,
    x: Tensor,
    w: Tensor,
    axes: Sequence[Slide],
    group: int,
    multiply: Callable[[Indices, Expr, Expr], Expr],
) -> Tensor:
    """A convolution for any type: sums `multiply(output indices, pixel, weight)`, leaving padding out."""
    filters, depth = w.shape[:2]

    def term(i: Indices, step: Indices) -> Expr:
        pixel, inside = under_tap(axes, i[2:], step[1:])
        first = i[1] if group == filters else i[1] / ex.argument(filters // group)
        channel = first if depth == 1 else first * ex.argument(depth) + step[0]
        return ex.where(inside, multiply(i, ex.at(x, i[0], channel, *pixel), ex.at(w, i[1], *step)), 0)

    return g.fold("sum", (x.shape[0], filters, *outputs(axes)), w.shape[1:], term, like=x)


def window(axes: Sequence[Slide]) -> Window:
    """One or two axes as a layer's window; a single axis is the horizontal one."""
    down, across = [STILL, *axes][-2:]
    return Window(
        size=(down.size, across.size),
        strides=(down.stride, across.stride),
        dilations=(down.dilation, across.dilation),
        pads=(down.before, across.before),
        output=(down.output, across.output),
    )


def as_picture(x: Tensor) -> Tensor:
    """Give a signal [batch, channels, width] a height of one."""
    return x if x.rank == 4 else x.viewed((*x.shape[:2], 1, x.shape[2]))


def per_channel(vector: Tensor, rank: int) -> Tensor:
    """A vector that broadcasts along axis 1 of a tensor of this rank."""
    return vector.viewed((vector.size, *[1] * (rank - 2)))
