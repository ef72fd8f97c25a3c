"""Operators that rearrange elements by their position: joining, padding, repeating and masking."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import numpy as np

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices, check_size, sizes_tensor, storage_order
from clinfer.ir.expr import Expr
from clinfer.ir.extent import is_free, same, settled, today
from clinfer.ir.joins import side_by_side
from clinfer.ir.size_arithmetic import MOST_ELEMENTS
from clinfer.ir.state import append, is_state
from clinfer.ir.tensor import Tensor, coalesce, constant, empty
from clinfer.ops.operands import (
    INTEGERS,
    MAX_OPERANDS,
    STANDARD,
    as_scalar,
    integers,
    replaced,
    require_choice,
    require_kind,
    require_same_type,
    resized,
    scalar,
    valid_shape,
)
from clinfer.ops.registry import normal_axes, normal_axis, operator


def _is_rows(x: Tensor, order: Sequence[int]) -> bool:
    """Whether it is a whole value of several rows, with the last axis in this order along them."""
    return x.permute(order).is_whole and same(x.value.cols, x.shape[order[-1]]) and not same(x.value.rows, 1)


def join(g: Builder, parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate tensors that agree in type and on every other axis."""
    if len(parts) == 2 and is_state(g, parts[0], axis):
        return append(g, parts[0], parts[1], axis)
    shape = valid_shape(resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts)))
    filled = [part for part in parts if part.size]
    if len(filled) < 2:
        return filled[0] if filled else empty(shape, parts[0].dtype)
    if all(part.is_constant for part in filled):
        check_size(shape, parts[0].dtype)
        return constant(np.concatenate([part.array() for part in filled], axis))
    is_short_list = len(shape) == 1 and not is_free(*shape) and shape[0] <= MOST_ELEMENTS
    if (
        is_short_list
        and parts[0].dtype.kind != "f"
        and all(x.is_constant or x.value.formulas for x in filled)
    ):
        return sizes_tensor([size for part in filled for size in g.sizes(part)], shape, parts[0].dtype)
    if len(filled) > MAX_OPERANDS:
        groups = (filled[start : start + MAX_OPERANDS] for start in range(0, len(filled), MAX_OPERANDS))
        return join(g, [join(g, group, axis) for group in groups], axis)

    like = max(filled, key=lambda part: (not part.is_constant, part.value.padded, today(part.size)))
    # A rotary embedding joins a negated half, and fusion cannot reach into a read by index.
    signs = [g.negated.get(part.value, (None, part)) for part in filled]
    sources = [operand if negated is part else part for part, (negated, operand) in zip(filled, signs)]
    starts = [0, *accumulate(part.shape[axis] for part in filled)]
    order, _ = storage_order(like, len(shape))
    outer = order[: order.index(axis)]
    if outer and order[-1] == axis and all(_is_rows(x, order) and x is y for x, y in zip(filled, sources)):
        return g.generate(shape, lambda _: side_by_side([part.value for part in filled]), like)
    # As one axis, those before the join need no divisions to find their indices.
    is_flat = len(outer) > 1 and all(
        len(coalesce((x.shape[a], x.strides[a]) for a in outer)) < 2 for x in sources
    )

    def element(i: Indices) -> Expr:
        views, indices, along = sources, i, axis
        if is_flat:
            rest, rows = order[len(outer) :], prod(shape[a] for a in outer)
            views = [x.permute(order).viewed((rows, *(x.shape[a] for a in rest))) for x in sources]
            space = tuple(map(settled, (rows, *(shape[a] for a in rest))))
            indices, along = [ex.position(space, 0), *(i[a] for a in rest)], 1
        result = None
        for start, part, source, view in zip(starts, filled, sources, views):
            within = indices[along] if result is None else indices[along] - ex.argument(start)
            value = ex.at(view, *replaced(indices, along, within))
            value = value if source is part else -value
            result = value if result is None else ex.where(within < 0, result, value)
        assert result is not None
        return result

    return g.generate(shape, element, like)


@operator("Concat", 4)
def concat(g: Builder, first: Tensor, *others: Tensor, axis: int) -> Tensor:
    require_same_type(first, *others)
    axis = normal_axis(axis, first.rank)
    for other in others:
        if other.rank != first.rank or resized(other.shape, axis) != resized(first.shape, axis):
            raise ModelError(f"shapes {list(first.shape)} and {list(other.shape)} do not join on axis {axis}")
    return join(g, [first, *others], axis)


@operator("Tile", 6)
def tile(g: Builder, x: Tensor, repeats: Tensor) -> Tensor:
    require_kind(STANDARD, x)
    counts = integers(g, repeats)
    if len(counts) != x.rank or any(count < 0 for count in counts):
        raise ModelError(f"repeats {counts} do not fit shape {list(x.shape)}")
    shape = valid_shape([size * count for size, count in zip(x.shape, counts)])
    if all(1 in pair for pair in zip(x.shape, counts)):
        return x.expand(shape)

    def element(i: Indices) -> Expr:
        return ex.at(x, *(k if n == 1 else k % ex.argument(size) for k, size, n in zip(i, x.shape, counts)))

    return g.generate(shape, element, x)


def _padded_index(index: Expr, before: int, size: int, mode: str) -> Expr:
    if mode == "constant":
        return index - ex.argument(before)
    if mode == "edge":
        return ex.minimum(ex.maximum(index - ex.argument(before), 0), ex.argument(size - 1))
    period = size if mode == "wrap" else max(2 * (size - 1), 1)
    phase = (index + ex.argument(-before % period)) % ex.argument(period)
    return phase if mode == "wrap" else ex.minimum(phase, ex.argument(period) - phase)


def padded(
    g: Builder,
    x: Tensor,
    margins: dict[int, tuple[int, int]],
    mode: str = "constant",
    fill: Tensor | None = None,
) -> Tensor:
    """Add (before, after) elements on each of some axes. Negative margins are cut off first."""
    require_choice("mode", mode, "constant", "edge", "reflect", "wrap")
    fill = constant(0, x.dtype) if fill is None else as_scalar(fill)
    require_same_type(x, fill)
    shape = valid_shape([size + sum(margins.get(axis, ())) for axis, size in enumerate(x.shape)])
    for axis, (before, after) in margins.items():
        x = x.slice(axis, max(-before, 0), max(x.shape[axis] + min(before, 0) + min(after, 0), 0))
    if x.shape == shape:
        return x
    if x.size == 0:
        if mode != "constant" and 0 not in shape:
            raise ModelError(f"mode {mode!r} has no elements to repeat")
        return fill.expand(shape)
    grown = {axis: max(before, 0) for axis, (before, _) in margins.items() if x.shape[axis] != shape[axis]}

    def element(i: Indices) -> Expr:
        source, inside = list(i), None
        for axis, before in grown.items():
            source[axis] = _padded_index(i[axis], before, x.shape[axis], mode)
            within = (source[axis] >= 0) & (source[axis] < ex.argument(x.shape[axis]))
            inside = within if inside is None else inside & within
        assert inside is not None
        return ex.where(inside, ex.at(x, *source), scalar(fill)) if mode == "constant" else ex.at(x, *source)

    return g.generate(shape, element, x)


def _margins(pads: Sequence[int], axes: Sequence[int]) -> dict[int, tuple[int, int]]:
    if len(pads) != 2 * len(axes):
        raise ModelError(f"{len(axes)} axes need {2 * len(axes)} pads, not {len(pads)}")
    return dict(zip(axes, zip(pads, pads[len(axes) :])))


@operator("Pad", 2)
def pad_2(
    g: Builder, x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return padded(g, x, _margins(pads, range(x.rank)), mode, constant(value, x.dtype))


@operator("Pad", 11)
def pad(
    g: Builder,
    x: Tensor,
    pads: Tensor,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    named = range(x.rank) if axes is None else normal_axes(integers(g, axes), x.rank)
    return padded(g, x, _margins(integers(g, pads), named), mode, fill if fill and fill.size else None)


@operator("CenterCropPad")
def center_crop_pad(g: Builder, x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    named = range(x.rank) if axes is None else normal_axes(axes, x.rank)
    sizes = integers(g, shape)
    if len(sizes) != len(named):
        raise ModelError(f"{len(sizes)} sizes for {len(named)} axes")
    changes = {axis: size - x.shape[axis] for axis, size in zip(named, sizes)}
    return padded(g, x, {axis: (int(n / 2), n - int(n / 2)) for axis, n in changes.items()})


@operator("Trilu")
def triangle(g: Builder, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    k = constant(0, np.int64) if k is None else k
    require_kind(STANDARD, x)
    require_kind(INTEGERS, k)
    if x.rank < 2:
        raise ModelError(f"it needs matrices, not shape {list(x.shape)}")

    def element(i: Indices) -> Expr:
        diagonal = ex.cast(i[-1] - i[-2], k.dtype)
        return ex.where(diagonal >= scalar(k) if upper else diagonal <= scalar(k), ex.at(x, *i), 0)

    return g.generate(x.shape, element, x)
