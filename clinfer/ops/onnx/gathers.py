"""Operators that choose elements by the content of another tensor."""

from itertools import pairwise

import numpy as np

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.extent import is_free
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.onnx.elementwise import floored_remainder
from clinfer.ops.operands import (
    INTEGERS,
    NUMBERS,
    STANDARD,
    checked_index,
    real,
    replaced,
    require_choice,
    require_kind,
    require_same_type,
    resized,
    scalar,
    valid_shape,
)
from clinfer.ops.packed import dequantized_reader
from clinfer.ops.registry import normal_axis, operator


def _require_indexable(x: Tensor, indices: Tensor, result_is_empty: bool) -> None:
    require_kind(STANDARD, x)
    require_kind(INTEGERS, indices)
    if x.size == 0 and not result_is_empty:
        raise ModelError(f"every index is out of range for shape {list(x.shape)}")


def _evenly_spaced_on_free_axis(x: Tensor, axis: int, chosen: list[int]) -> Tensor | None:
    first, step = chosen[0], chosen[1] - chosen[0] if len(chosen) > 1 else 1
    if min(chosen) < 0 <= max(chosen) or any(b - a != step for a, b in pairwise(chosen)):
        return None
    return x.slice(axis, first + x.shape[axis] if first < 0 else first, len(chosen), step)


def _evenly_spaced(x: Tensor, axis: int, indices: Tensor) -> Tensor | None:
    """The view that constant indices select, if there is one."""
    size, chosen = x.shape[axis], indices.array().reshape(-1).astype(np.int64)
    if is_free(size):
        return _evenly_spaced_on_free_axis(x, axis, chosen.tolist())
    size = int(size)
    outside = chosen[(chosen < -size) | (chosen >= size)]
    if outside.size:
        raise ModelError(f"index {outside[0]} is out of range for an axis of {size}")
    chosen %= size
    step = int(chosen[1] - chosen[0]) if chosen.size > 1 else 1
    return x.slice(axis, int(chosen[0]), chosen.size, step) if np.all(np.diff(chosen) == step) else None


@operator("Gather")
def gather(g: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    require_kind(INTEGERS, indices)
    axis = normal_axis(axis, x.rank)
    shape = valid_shape(resized(x.shape, axis, *indices.shape))
    dequantized, blocks = g.packed.get(x.value, (None, None))
    packed = dequantized_reader(blocks) if blocks and dequantized is x else None
    if not packed and indices.is_constant and indices.size and (view := _evenly_spaced(x, axis, indices)):
        return view.viewed(shape)
    _require_indexable(x, indices, 0 in shape)
    end = axis + indices.rank

    def element(i: Indices) -> Expr:
        place = [*i[:axis], checked_index(ex.at(indices, *i[axis:end]), x.shape[axis]), *i[end:]]
        return ex.cast(packed(place), x.dtype) if packed else ex.at(x, *place)

    return g.generate(shape, element, x if indices.rank == 1 else None)


def require_within(x: Tensor, indices: Tensor, axis: int) -> None:
    """`indices` has the rank of `x`, and is no larger on any other axis."""
    sizes = zip(resized(indices.shape, axis), resized(x.shape, axis))
    if indices.rank != x.rank or any(used > size for used, size in sizes):
        raise ModelError(f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}")


@operator("GatherElements")
def gather_elements(g: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    _require_indexable(x, indices, indices.size == 0)
    axis = normal_axis(axis, x.rank)
    require_within(x, indices, axis)
    return g.generate(
        indices.shape,
        lambda i: ex.at(x, *replaced(i, axis, checked_index(ex.at(indices, *i), x.shape[axis]))),
        x,
    )


@operator("GatherND")
def gather_nd(g: Builder, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if (
        not 0 <= batch_dims < min(x.rank, indices.rank)
        or indices.shape[-1] > x.rank - batch_dims
        or indices.shape[:batch_dims] != x.shape[:batch_dims]
    ):
        raise ModelError(
            f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)} "
            f"with {batch_dims} batch axes"
        )
    lead, end = indices.rank - 1, batch_dims + indices.shape[-1]
    shape = valid_shape(indices.shape[:-1] + x.shape[end:])
    _require_indexable(x, indices, 0 in shape)

    def element(i: Indices) -> Expr:
        sizes = enumerate(x.shape[batch_dims:end])
        chosen = (checked_index(ex.at(indices, *i[:lead], part), size) for part, size in sizes)
        return ex.at(x, *i[:batch_dims], *chosen, *i[lead:])

    return g.generate(shape, element)


@operator("OneHot")
def one_hot(g: Builder, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    require_kind(NUMBERS, indices, depth)
    require_kind(STANDARD, values)
    axis, count = normal_axis(axis, indices.rank + 1), real(g, depth)
    if values.shape != (2,) or not 0 <= count < np.inf:
        raise ModelError(f"it needs two values and a depth, not shape {list(values.shape)} and {count}")
    off, on = (scalar(values.slice(0, which, 1)) for which in range(2))

    def element(i: Indices) -> Expr:
        raw = ex.at(indices, *replaced(i, axis))
        index = ex.cast(raw, ex.INT64)
        if g.opset >= 11 and raw.dtype.kind != "u":  # before, a negative index is out of range
            index = ex.where(index < 0, index + limit, index)
        return ex.where(ex.equal(index, ex.cast(i[axis], ex.INT64)), on, off)

    shape = valid_shape((*indices.shape[:axis], int(count), *indices.shape[axis:]))
    limit = ex.argument(shape[axis], ex.INT64)
    return g.generate(shape, element)


@operator("ReverseSequence")
def reverse_sequence(
    g: Builder, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    require_kind(STANDARD, x)
    require_kind(INTEGERS, lengths)
    require_choice("(batch_axis, time_axis)", (batch_axis, time_axis), (0, 1), (1, 0))
    if x.rank < 2 or lengths.shape != (x.shape[batch_axis],):
        raise ModelError(f"lengths of shape {list(lengths.shape)} do not fit data of shape {list(x.shape)}")

    def element(i: Indices) -> Expr:
        given, time = ex.cast(ex.at(lengths, i[batch_axis]), ex.INT64), i[time_axis]
        fits = (given >= 0) & (given <= ex.argument(x.shape[time_axis], ex.INT64))
        length = ex.checked(ex.cast(given, ex.INT32), fits, "a sequence length is out of range")
        return ex.at(x, *replaced(i, time_axis, ex.where(time < length, length - 1 - time, time)))

    return g.generate(x.shape, element, x)


@operator("TensorScatter")
def tensor_scatter(
    g: Builder,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    """Each element of the new cache looks up whether the update covers it."""
    require_same_type(cache, update)
    require_choice("mode", mode, "linear", "circular")
    axis = normal_axis(axis, cache.rank)
    starts = constant(0, np.int64).expand(cache.shape[:1]) if starts is None else starts
    require_kind(INTEGERS, starts)
    if axis == 0 or starts.shape != cache.shape[:1]:
        raise ModelError("axis 0 must be the batch, with one write index for each of its entries")
    require_within(cache, update, axis)
    if resized(update.shape, axis) != resized(cache.shape, axis) or update.shape[axis] > cache.shape[axis]:
        raise ModelError(f"an update of shape {list(update.shape)} does not fit {list(cache.shape)}")
    capacity, length = (ex.argument(item.shape[axis], ex.INT64) for item in (cache, update))

    def element(i: Indices) -> Expr:
        start = ex.cast(ex.at(starts, i[0]), ex.INT64)
        if mode == "linear":
            fits = (start >= 0) & (start <= capacity - length)
            step = ex.cast(i[axis], ex.INT64) - ex.checked(start, fits, "a write index is out of range")
        else:
            step = floored_remainder(ex.cast(i[axis], ex.INT64) - start, capacity)
        written = (step >= 0) & (step < length)
        return ex.where(written, ex.at(update, *replaced(i, axis, step)), ex.at(cache, *i))

    return g.generate(cache.shape, element, cache)
