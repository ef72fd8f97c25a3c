"""Sequences and optionals. They only arrange tensors, so all but concatenation vanish in lowering."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from clinfer import limits
from clinfer.errors import InputError, ModelError
from clinfer.ir.builder import Builder
from clinfer.ir.tensor import DType, Tensor, constant
from clinfer.ir.values import Item, Items, Nothing, as_items, as_tensor
from clinfer.ops.onnx.movement import concat
from clinfer.ops.operands import element_type, integer, integers, resized
from clinfer.ops.registry import normal_axis, operator


def gathered(items: Sequence[Item], dtype: DType | None = None) -> Items:
    tensors = tuple(as_tensor(item, "an element of a sequence") for item in items)
    types = {tensor.dtype for tensor in tensors} | ({dtype} if dtype is not None else set())
    if len(types) > 1:
        raise ModelError(f"a sequence cannot hold both {' and '.join(sorted(map(str, types)))}")
    return Items(tensors, next(iter(types), None))


def _place(g: Builder, position: Item, length: int, last: int) -> int:
    place = integer(g, as_tensor(position, "the position"))
    if not -length <= place <= last:
        raise InputError(f"position {place} is out of range for a sequence of {length}")
    return place + length if place < 0 else place


@operator("SequenceEmpty", 11, role="sequence")
def empty(g: Builder, *, dtype: int = 1) -> Items:
    return Items((), element_type(dtype))


@operator("SequenceConstruct", 11)
def construct(g: Builder, *tensors: Tensor) -> Items:
    return gathered(tensors)


@operator("SequenceLength", 11, role="sequence")
def length(g: Builder, sequence: Item) -> Tensor:
    return constant(len(as_items(sequence).tensors), np.int64)


@operator("SequenceAt", 11, role="sequence")
def element(g: Builder, sequence: Item, position: Item) -> Tensor:
    tensors = as_items(sequence).tensors
    return tensors[_place(g, position, len(tensors), len(tensors) - 1)]


@operator("SequenceInsert", 11, role="sequence")
def insert(g: Builder, sequence: Item, tensor: Item, position: Item | None = None) -> Items:
    old = as_items(sequence)
    new, count = gathered([tensor], old.dtype), len(old.tensors)
    place = count if position is None else _place(g, position, count, count)
    return Items(old.tensors[:place] + new.tensors + old.tensors[place:], new.dtype)


@operator("SequenceErase", 11, role="sequence")
def erase(g: Builder, sequence: Item, position: Item | None = None) -> Items:
    old = as_items(sequence)
    place = _place(g, position or constant(-1), len(old.tensors), len(old.tensors) - 1)
    return Items(old.tensors[:place] + old.tensors[place + 1 :], old.dtype)


@operator("SplitToSequence", 11)
def split(g: Builder, x: Tensor, lengths: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Items:
    axis = normal_axis(axis, x.rank)
    size = x.shape[axis]
    if lengths is not None and lengths.rank:
        sizes = integers(g, lengths)
        if sum(sizes) != size or min(sizes, default=0) < 0:
            raise ModelError(f"cannot split an axis of {size} into parts of sizes {sizes}")
    else:
        step = 1 if lengths is None else integer(g, lengths)
        if step < 1:
            raise ModelError(f"cannot split into parts of size {step}")
        limits.NODES.check(size // step, "splitting into so many parts")
        sizes = [min(step, size - start) for start in range(0, size, step)]
    parts = [x.slice(axis, end - count, count) for end, count in zip(accumulate(sizes), sizes)]
    if lengths is None and not keepdims:
        parts = [part.viewed(resized(x.shape, axis)) for part in parts]
    return Items(tuple(parts), x.dtype)


@operator("ConcatFromSequence", 11, role="sequence")
def joined(g: Builder, sequence: Item, *, axis: int, new_axis: int = 0) -> Tensor:
    parts = as_items(sequence).tensors
    if not parts:
        raise InputError("the sequence is empty")
    if new_axis:
        axis = normal_axis(axis, parts[0].rank + 1)
        parts = tuple(part.viewed((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts)
    return concat(g, *parts, axis=axis)


@operator("Optional", 15, role="sequence")
def optional(g: Builder, content: Item | None = None, *, type: object = None) -> Item:
    """`type` only declares what an empty one would hold."""
    return Nothing() if content is None else content


@operator("OptionalHasElement", 15, role="sequence")
def has_element(g: Builder, content: Item | None = None) -> Tensor:
    return constant(not isinstance(content, Nothing | None))


@operator("OptionalGetElement", 15, role="sequence")
def get_element(g: Builder, content: Item) -> Item:
    if isinstance(content, Nothing):
        raise InputError("the optional is empty")
    return content
