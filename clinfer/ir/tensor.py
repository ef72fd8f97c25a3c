"""Storage (`Value`) and strided views of it (`Tensor`)."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from clinfer import paging
from clinfer.errors import ModelError
from clinfer.ir.extent import all_same, divides, is_free, plain, same, settled

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]
Dims = list[tuple[int, int]]  # (size, stride), outermost first

TEXEL = 4


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def coalesce(dims: Iterable[tuple[int, int]]) -> Dims:
    """The fewest dimensions that visit the same addresses in the same order."""
    merged: Dims = []
    for size, stride in dims:
        if size == 1:
            continue
        if merged and same(merged[-1][1], size * stride):
            merged[-1] = (merged[-1][0] * size, stride)
        else:
            merged.append((size, stride))
    return merged


def same_dims(first: Dims, second: Dims) -> bool:
    return len(first) == len(second) and all(map(all_same, first, second))


def split_dims(dims: Dims, sizes: Sequence[int]) -> list[Dims] | None:
    """Deal `dims` out into groups of these total sizes; None where a boundary cuts one unevenly."""
    rest = list(dims)
    groups: list[Dims] = []
    for wanted in reversed(sizes[1:]):
        group: Dims = []
        while wanted > 1:
            size, stride = rest.pop()
            if divides(size, wanted):
                group.insert(0, (size, stride))
                wanted //= size
            elif not rest or divides(wanted, size):  # the totals are equal, so the last one must divide
                group.insert(0, (wanted, stride))
                rest.append((size // wanted, stride * wanted))
                wanted = 1
            else:
                return None
        groups.insert(0, group)
    return [coalesce(rest), *groups] if sizes else []


@dataclass(frozen=True)
class State:
    """A place in memory that outlives the run: `start` elements into the slot of that name."""

    slot: str
    start: int
    is_fixed: bool = False  # in size. It feeds on itself, so it is never narrowed to halves.


@dataclass(eq=False)
class Value:
    """A block of memory: `rows` runs of `cols` elements.

    A padded value rounds each row up to whole texels, and its spare lanes always hold zero.
    """

    rows: int
    cols: int
    dtype: DType
    padded: bool = False
    data: Array | None = None  # flat; set for constants
    label: str | None = None  # names a constant that is the same for every input shape
    formulas: list[Any] | None = None  # flat; set for a few numbers that follow from free sizes
    from_sizes: bool = False  # no input's content has a say in it
    live: object = None  # between plans, what holds its content
    state: State | None = None

    @property
    def pitch(self) -> int:
        return round_up(self.cols, TEXEL) if self.has_gaps else self.cols

    @property
    def has_gaps(self) -> bool:
        """At any size that the plan serves."""
        return self.padded and not divides(TEXEL, self.cols)

    @property
    def size(self) -> int:
        return self.rows * self.cols

    @property
    def extent(self) -> int:
        return self.rows * self.pitch

    @cached_property
    def key(self) -> str:
        """Identifies a constant's content within one model."""
        assert self.data is not None
        return self.label or hashlib.sha256(self.dtype.str.encode() + self.data.tobytes()).hexdigest()

    @cached_property
    def extremes(self) -> Array:
        """The least and greatest element of a constant."""
        assert self.data is not None
        paging.before_reading(self.data.nbytes)
        return np.array([self.data.min(), self.data.max()], np.float64)

    def whole(self) -> Tensor:
        return Tensor(self, (self.rows, self.cols), (self.pitch, 1))


# Holds its own address at every address, so a view of it counts positions.
POSITIONS = Value(1, 2**31 - 1, np.dtype(np.int32))


@dataclass(frozen=True)
class Tensor:
    """A view: element `i` lies at `offset + i · strides` in `value`. Axes here are never negative."""

    value: Value
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def dims(self) -> Dims:
        return coalesce(zip(self.shape, self.strides))

    @property
    def has_extents(self) -> bool:
        return is_free(*self.shape, *self.strides, self.offset)

    @property
    def is_constant(self) -> bool:
        return self.value.data is not None and not self.has_extents

    @property
    def is_whole(self) -> bool:
        """Whether it visits every element of its value once, in storage order."""
        return same(self.offset, 0) and same_dims(self.dims, self.value.whole().dims)

    def array(self, flat: Array | None = None) -> Array:
        """A read-only NumPy view of a constant, or of `flat` standing in for the value."""
        flat = self.value.data if flat is None else flat
        shape = tuple(map(int, self.shape))
        if 0 in shape:
            return np.empty(shape, self.dtype if flat is None else flat.dtype)
        assert flat is not None
        paging.before_reading(min(prod(shape), flat.size) * flat.itemsize)
        strides = [int(stride) * flat.itemsize for stride in self.strides]
        raw = flat.view(np.uint8) if flat.itemsize == 1 else flat  # NumPy cannot stride float8e5m2
        view = np.lib.stride_tricks.as_strided(raw[self.offset :], shape, strides, writeable=False)
        return view.view(flat.dtype)

    def permute(self, order: Sequence[int]) -> Tensor:
        if sorted(order) != list(range(self.rank)):
            raise ModelError(f"{list(order)} is not an order of {self.rank} axes")
        shape, strides = tuple([self.shape[a] for a in order]), tuple([self.strides[a] for a in order])
        return Tensor(self.value, shape, strides, self.offset)

    def move_axis(self, source: int, target: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != source]
        order.insert(target, source)
        return self.permute(order)

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> Tensor:
        """`count` elements from `start`; the step may be negative or zero."""
        count = settled(count)
        last = start + (count - 1) * step
        if count < 0 or (count and not (0 <= start < self.shape[axis] and 0 <= last < self.shape[axis])):
            raise ModelError(f"elements {start} to {last} lie outside an axis of {self.shape[axis]}")
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = count
        strides[axis] *= step if count > 1 else 1
        offset = self.offset + (start * self.strides[axis] if count else 0)
        return Tensor(self.value, tuple(shape), tuple(strides), offset)

    def expand(self, shape: Sequence[int]) -> Tensor:
        """Broadcast one way, to exactly `shape`."""
        lead, shape = len(shape) - self.rank, tuple(map(settled, shape))
        if lead < 0 or any(have not in (1, want) for have, want in zip(self.shape, shape[lead:])):
            raise ModelError(f"shape {list(self.shape)} does not broadcast to {list(shape)}")
        kept = (s if have == want else 0 for s, have, want in zip(self.strides, self.shape, shape[lead:]))
        return Tensor(self.value, tuple(shape), (0,) * lead + tuple(kept), self.offset)

    def view(self, shape: Sequence[int]) -> Tensor | None:
        """The same elements under another shape, or None when that needs a copy."""
        if prod(shape) != self.size or any(size < 0 for size in shape):
            raise ModelError(f"cannot reshape {list(self.shape)} to {list(shape)}")
        shape = tuple(map(settled, shape))
        if all_same(shape, self.shape):
            return self
        if self.size == 0:
            return Tensor(self.value, tuple(shape), dense_strides(shape))
        groups = split_dims(self.dims, shape)
        if groups is None or any(len(group) > 1 for group in groups):
            return None
        return Tensor(self.value, tuple(shape), tuple(g[0][1] if g else 0 for g in groups), self.offset)

    def viewed(self, shape: Sequence[int]) -> Tensor:
        """`view` for a reshape that only splits axes, or adds and drops axes of size one."""
        result = self.view(shape)
        assert result is not None
        return result


def constant(data: ArrayLike, dtype: DTypeLike | None = None, label: str | None = None) -> Tensor:
    array = np.asarray(data, dtype=dtype, order="C")
    cols = array.shape[-1] if array.ndim else 1
    value = Value(prod(array.shape[:-1]), cols, array.dtype, data=array.reshape(-1), label=label)
    return Tensor(value, array.shape, dense_strides(array.shape))


def empty(shape: Sequence[int], dtype: DType) -> Tensor:
    """A tensor of no elements, whose other axes may be free."""
    return Tensor(constant(np.empty(0, dtype)).value, tuple(shape), dense_strides(shape))


def allocate(
    shape: Sequence[int], dtype: DTypeLike, order: Sequence[int] | None = None, padded: bool = False
) -> Tensor:
    """A new value that stores the axes in `order`, outermost first."""
    order, shape = range(len(shape)) if order is None else order, tuple(map(settled, shape))
    stored = [shape[axis] for axis in order]
    value = Value(prod(stored[:-1]), stored[-1] if stored else 1, np.dtype(dtype), padded)
    strides = dict(zip(order, dense_strides([*stored[:-1], value.pitch])))
    return Tensor(value, tuple(shape), tuple(strides[axis] for axis in range(len(shape))))


def broadcast_shape(*shapes: Sequence[int]) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                raise ModelError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    return tuple(map(plain, result))
