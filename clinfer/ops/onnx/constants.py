"""Operators whose results follow from attributes and shapes alone."""

import math
from collections.abc import Sequence

import numpy as np

from clinfer.errors import ModelError
from clinfer.ir.builder import Builder, check_size
from clinfer.ir.tensor import Array, Tensor, constant
from clinfer.ops.operands import (
    NUMBERS,
    as_scalar,
    element_type,
    integer,
    integers,
    real,
    require_kind,
    require_same_type,
    valid_shape,
)
from clinfer.ops.registry import operator


@operator("Constant")
def fixed(
    g: Builder,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    given = [constant(item) for item in (value, sparse_value) if item is not None]
    given += [constant(item, np.float32) for item in (value_float, value_floats) if item is not None]
    given += [constant(item, np.int64) for item in (value_int, value_ints) if item is not None]
    if len(given) != 1:
        raise ModelError(f"it needs exactly one value, and has {len(given)}")
    return given[0]


@operator("ConstantOfShape")
def constant_of_shape(g: Builder, sizes: Tensor, *, value: Array | None = None) -> Tensor:
    fill = constant(np.float32(0) if value is None else value)
    return as_scalar(fill).expand(valid_shape(integers(g, sizes)))


@operator("Shape")
def shape(g: Builder, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return constant(x.shape[start:end], np.int64)


@operator("Size")
def size(g: Builder, x: Tensor) -> Tensor:
    return constant(x.size, np.int64)


@operator("Range")
def arange(g: Builder, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    require_kind(NUMBERS, start)
    require_same_type(start, limit, delta)
    read = real if start.dtype.kind == "f" else integer
    first, end, step = (read(g, item) for item in (start, limit, delta))
    if step == 0 or not math.isfinite((end - first) / step):
        raise ModelError(f"the range from {first} to {end} in steps of {step} has no end")
    count = math.ceil((end - first) / step) if start.dtype.kind == "f" else -int((first - end) // step)
    working = element_type(stash_type) if start.dtype == np.float16 else start.dtype
    check_size([max(count, 0)], np.dtype(np.int64))
    counted = np.arange(*valid_shape([max(count, 0)])).astype(working)
    return constant(counted * working.type(step) + working.type(first), start.dtype)


@operator("EyeLike")
def eye_like(g: Builder, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.rank != 2:
        raise ModelError(f"it needs a matrix, not shape {list(x.shape)}")
    element = x.dtype if dtype is None else element_type(dtype)
    check_size(x.shape, element)
    return constant(np.eye(x.shape[0], x.shape[1], k, element))
