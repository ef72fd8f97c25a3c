"""Operators whose results follow from attributes and shapes alone."""

import math
from collections.abc import Sequence

import numpy as np

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, check_size, sizes_tensor
from clinfer.ir.extent import is_free
from clinfer.ir.size_arithmetic import EXACT_FLOATS, Ratio
from clinfer.ir.tensor import Array, Tensor, ceil_div, constant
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
    return sizes_tensor(sizes := x.shape[start:end], [len(sizes)])


@operator("Size")
def size(g: Builder, x: Tensor) -> Tensor:
    return sizes_tensor([x.size], [])


def _whole_number(g: Builder, tensor: Tensor) -> int | None:
    """A scalar that steers lowering, as a size; None for a float that may be no whole number."""
    if tensor.dtype.kind != "f":
        return integer(g, tensor)
    known = g.formulas(as_scalar(tensor))
    if known and isinstance(known[0], Ratio):
        return known[0].numerator if known[0].denominator == 1 else None
    number = real(g, tensor)
    return int(number) if abs(number) < EXACT_FLOATS and number.is_integer() else None


def _free_range(g: Builder, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor | None:
    first, end, step = (_whole_number(g, item) for item in (start, limit, delta))
    if first is None or end is None or step is None or not is_free(first, end) or int(step) == 0:
        return None
    count = max(ceil_div(end - first, int(step)), 0)
    counted_in = ex.INT32 if all(-(2**29) < number < 2**29 for number in (first, end, step)) else ex.INT64
    origin, stride = ex.argument(first, counted_in), ex.argument(step, counted_in)
    y = g.generate(
        valid_shape([count]), lambda i: ex.cast(ex.cast(i[0], counted_in) * stride + origin, start.dtype)
    )
    if not is_free(first) and first >= 0 and step > 0:
        g.counts.add(y.value)
    return y


@operator("Range")
def arange(g: Builder, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    require_kind(NUMBERS, start)
    require_same_type(start, limit, delta)
    if free := _free_range(g, start, limit, delta):
        return free
    first, end, step = (g.value(as_scalar(item)).item() for item in (start, limit, delta))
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
    return constant(np.eye(int(x.shape[0]), int(x.shape[1]), k, element))
