"""Operators that only change how a tensor is seen. They copy when no strides can express the result."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor, broadcast_shape, ceil_div
from clinfer.ops.operands import INTEGERS, integers, require_choice, require_kind, valid_shape
from clinfer.ops.registry import normal_axes, normal_axis, operator

Integers = Tensor | Sequence[int]  # an input in later opsets, and an attribute in earlier ones


@operator("Identity", role="sequence")
def identity(g: Builder, x: Tensor) -> list[Tensor]:
    return [x]  # in a list, because `x` may itself be a sequence


@operator("Reshape", 5)
def reshape(g: Builder, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    asked = integers(g, shape)
    refusal = ModelError(f"cannot reshape {list(x.shape)} to {asked}")
    if not allowzero and 0 in asked[x.rank :]:
        raise refusal
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(asked)]
    if -1 in sizes:
        known = -prod(sizes)
        if known <= 0 or sizes.count(-1) > 1 or x.size % known:
            raise refusal
        sizes[sizes.index(-1)] = x.size // known
    return g.reshape(x, valid_shape(sizes))


@operator("Flatten")
def flatten(g: Builder, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else normal_axis(axis, x.rank)
    return g.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@operator("Squeeze", 13)
def squeeze(g: Builder, x: Tensor, axes: Integers | None = None) -> Tensor:
    named = [] if axes is None else normal_axes(integers(g, axes), x.rank)
    dropped = named or [axis for axis, size in enumerate(x.shape) if size == 1]
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ModelError(f"axes {dropped} of shape {list(x.shape)} do not all have size 1")
    return x.viewed([size for axis, size in enumerate(x.shape) if axis not in dropped])


@operator("Squeeze")
def squeeze_1(g: Builder, x: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    return squeeze(g, x, axes)


@operator("Unsqueeze", 13)
def unsqueeze(g: Builder, x: Tensor, axes: Integers) -> Tensor:
    named = integers(g, axes)
    shape = list(x.shape)
    for axis in sorted(normal_axes(named, x.rank + len(named))):
        shape.insert(axis, 1)
    return x.viewed(shape)


@operator("Unsqueeze")
def unsqueeze_1(g: Builder, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return unsqueeze(g, x, axes)


@operator("Transpose")
def transpose(g: Builder, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.permute(range(x.rank)[::-1] if perm is None else perm)


@operator("Expand")
def expand(g: Builder, x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(valid_shape(broadcast_shape(x.shape, valid_shape(integers(g, shape)))))


def _slice_axis(x: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    size = x.shape[axis]
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step == 0:
        raise ModelError("a step is zero")
    if step > 0:
        start, end = min(max(start, 0), size), min(max(end, 0), size)
    else:
        start, end = min(max(start, 0), size - 1), min(max(end, -1), size - 1)
    return x.slice(axis, start, max(ceil_div(end - start, step), 0), step)


def _moving_slice(
    g: Builder, x: Tensor, starts: Tensor, ends: Tensor, axes: Integers | None, steps: Integers | None
) -> Tensor:
    """Only the lengths steer lowering, so one plan serves a window that a loop moves along."""
    require_kind(INTEGERS, starts, ends)
    named = normal_axes(range(starts.size) if axes is None else integers(g, axes), x.rank)
    strides = [1] * starts.size if steps is None else integers(g, steps)
    if max(starts.rank, ends.rank) > 1 or not starts.size == ends.size == len(named) == len(strides):
        raise ModelError("starts, ends, axes and steps have different lengths")
    if 0 in strides:
        raise ModelError("a step is zero")

    def clamped(bounds: Tensor, place: int, lowest: int) -> Tensor:
        size = ex.argument(x.shape[named[place]], bounds.dtype)
        highest = size if strides[place] > 0 else size - 1

        def element(v: Expr) -> Expr:
            return ex.cast(ex.minimum(ex.maximum(ex.where(v < 0, v + size, v), lowest), highest), ex.INT32)

        return g.map(element, bounds.viewed((bounds.size,)).slice(0, place, 1))

    shape, firsts = list(x.shape), {}
    for place, (axis, step) in enumerate(zip(named, strides)):
        first, last = clamped(starts, place, 0), clamped(ends, place, 0 if step > 0 else -1)
        shape[axis] = max(ceil_div(g.sizes(g.map(lambda a, b: b - a, first, last))[0], step), 0)
        firsts[axis] = first, step if shape[axis] > 1 else 0

    def moved(axis: int, index: Expr) -> Expr:
        first, step = firsts[axis]
        return ex.at(first, 0) + index * ex.argument(step)

    return g.generate(
        shape, lambda i: ex.at(x, *(moved(a, v) if a in firsts else v for a, v in enumerate(i))), x
    )


@operator("Slice", 10)
def sliced(
    g: Builder,
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tensor:
    if (
        isinstance(starts, Tensor)
        and isinstance(ends, Tensor)
        and not (starts.is_constant or starts.value.formulas)
    ):
        return _moving_slice(g, x, starts, ends, axes, steps)
    firsts, lasts = integers(g, starts), integers(g, ends)
    named = normal_axes(range(len(firsts)) if axes is None else integers(g, axes), x.rank)
    strides = [1] * len(firsts) if steps is None else integers(g, steps)
    if not len(firsts) == len(lasts) == len(named) == len(strides):
        raise ModelError("starts, ends, axes and steps have different lengths")
    for bounds in zip(named, firsts, lasts, strides):
        x = _slice_axis(x, *bounds)
    return x


@operator("Slice")
def slice_1(
    g: Builder, x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Tensor:
    return sliced(g, x, starts, ends, axes)


@operator("Split", 13)
def split_13(
    g: Builder, x: Tensor, lengths: Integers | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Tensor]:
    axis = normal_axis(axis, x.rank)
    size, parts = x.shape[axis], len(g.wanted)
    sizes = [] if lengths is None else integers(g, lengths)
    if num_outputs is not None:
        if sizes or num_outputs != parts:
            raise ModelError(f"num_outputs must stand in place of split, and count the {parts} outputs")
        longest = ceil_div(size, parts)
        sizes = [max(min(longest, size - part * longest), 0) for part in range(parts)]
    sizes = sizes or [size // parts] * parts
    if len(sizes) != parts or sum(sizes) != size or min(sizes) < 0:
        raise ModelError(f"cannot split an axis of {size} into {parts} parts of sizes {sizes}")
    return [x.slice(axis, end - count, count) for end, count in zip(accumulate(sizes), sizes)]


@operator("Split", 2)
def split_2(g: Builder, x: Tensor, *, axis: int = 0, split: Sequence[int] | None = None) -> list[Tensor]:
    return split_13(g, x, split, axis=axis)


def _picture(x: Tensor, blocksize: int, mode: str) -> tuple[int, ...]:
    require_choice("mode", mode, "DCR", "CRD")
    if x.rank != 4 or blocksize < 1:
        raise ModelError(f"it needs rank 4 and a positive block size, not {list(x.shape)} and {blocksize}")
    return x.shape


def _merged(g: Builder, like: Tensor, parts: Tensor, channel_axes: int, shape: Sequence[int]) -> Tensor:
    """Reshape `parts` to a picture, with its channels last in memory if those of `like` are."""
    if like.strides[1] != 1:
        return g.reshape(parts, shape)
    order = [0, *range(1 + channel_axes, parts.rank), *range(1, 1 + channel_axes)]
    return g.reshape(parts.permute(order), (shape[0], *shape[2:], shape[1])).move_axis(3, 1)


@operator("DepthToSpace")
def depth_to_space(g: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = _picture(x, blocksize, mode)
    depth, rest = divmod(channels, blocksize**2)
    if rest:
        raise ModelError(f"{channels} channels do not fill blocks of {blocksize}×{blocksize}")
    if mode == "DCR":
        parts = x.viewed((batch, blocksize, blocksize, depth, height, width)).permute((0, 3, 4, 1, 5, 2))
    else:
        parts = x.viewed((batch, depth, blocksize, blocksize, height, width)).permute((0, 1, 4, 2, 5, 3))
    return _merged(g, x, parts, 1, (batch, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(g: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = _picture(x, blocksize, mode)
    if height % blocksize or width % blocksize:
        raise ModelError(f"blocks of {blocksize} do not tile {height}×{width} pixels")
    rows, cols = height // blocksize, width // blocksize
    blocks = x.viewed((batch, channels, rows, blocksize, cols, blocksize))
    parts = blocks.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return _merged(g, x, parts, 3, (batch, channels * blocksize**2, rows, cols))
