"""Reads and validates the inputs and attributes that many operators share."""

from collections.abc import Sequence
from math import prod

import numpy as np

from clinfer.dtypes import TYPE_NAMES
from clinfer.errors import ModelError, UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.builder import MAX_ELEMENTS, Builder
from clinfer.ir.expr import Expr
from clinfer.ir.extent import Extent, settled
from clinfer.ir.tensor import DType, Shape, Tensor

# Sets of NumPy's kind letters.
BOOLS, FLOATS, INTEGERS, NUMBERS, STANDARD = "b", "f", "iu", "iuf", "biuf"
_KIND_NAMES = {BOOLS: "bool", FLOATS: "a floating type", INTEGERS: "an integer type", NUMBERS: "a number"}

ELEMENT_TYPES: dict[int, DType] = {code: np.dtype(name) for code, name in TYPE_NAMES.items()}
_OTHER_TYPES = {
    **{8: "string", 14: "complex64", 15: "complex128", 16: "bfloat16", 17: "float8e4m3fn"},
    **{18: "float8e4m3fnuz", 19: "float8e5m2", 20: "float8e5m2fnuz", 21: "uint4", 22: "int4"},
    **{23: "float4e2m1", 24: "float8e8m0", 25: "uint2", 26: "int2"},
}

# Keeps a kernel within the eight images that every device can read.
MAX_OPERANDS = 8


def element_type(code: int) -> DType:
    if code not in ELEMENT_TYPES:
        raise UnsupportedError(f"element type {_OTHER_TYPES.get(code, code)} is not supported")
    return ELEMENT_TYPES[code]


def require(holds: bool, message: str) -> None:
    if not holds:
        raise ModelError(message)


def require_rank(x: Tensor, name: str, least: int, most: int | None = None) -> None:
    if x.rank < least or (most is not None and x.rank > most):
        wanted = f"{least} or more" if most is None else least if most == least else f"{least} to {most}"
        raise ModelError(f"{name} has shape {list(x.shape)}, but its rank must be {wanted}")


def require_shape(x: Tensor, name: str, *shapes: Sequence[int]) -> None:
    if x.shape not in map(tuple, shapes):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ModelError(f"{name} has shape {list(x.shape)}, but it must be {wanted}")


def require_kind(kinds: str, *tensors: Tensor | None) -> None:
    """Each tensor is present, and of one of these kinds of type."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise ModelError("an input that must be a tensor is missing")
        if tensor.dtype not in ELEMENT_TYPES.values():
            raise UnsupportedError(f"element type {tensor.dtype} is not supported")
        if tensor.dtype.kind not in kinds:
            raise ModelError(f"it needs {_KIND_NAMES[kinds]}, not {tensor.dtype}")


def common_type(first: Tensor, *others: Tensor | None) -> DType:
    for other in others:
        if other is not None and other.dtype != first.dtype:
            raise ModelError(f"operands have different types, {first.dtype} and {other.dtype}")
    return first.dtype


def float_type(first: Tensor, *others: Tensor | None) -> DType:
    require_kind(FLOATS, first)
    return common_type(first, *others)


def require_same_type(first: Tensor, *others: Tensor) -> None:
    require_kind(STANDARD, first, *others)
    common_type(first, *others)


def require_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ModelError(f"{name} is {value!r}, not one of {', '.join(map(repr, choices))}")


def valid_shape(sizes: Sequence[int]) -> Shape:
    if any(size < 0 for size in sizes):
        raise ModelError(f"shape {list(sizes)} has a negative size")
    if prod(size for size in sizes if size) > MAX_ELEMENTS:
        raise UnsupportedError(f"a tensor of shape {list(sizes)} has over {MAX_ELEMENTS} elements")
    return tuple(map(settled, sizes))


def integers(g: Builder, source: Tensor | Sequence[int]) -> list[int]:
    """A list that steers lowering, from an attribute or an input."""
    if isinstance(source, Sequence):
        return [item if isinstance(item, Extent) else int(item) for item in source]
    require_kind(INTEGERS, source)
    if source.rank > 1:
        raise ModelError(f"expected a list of integers, not a tensor of shape {list(source.shape)}")
    return g.sizes(source)


def as_scalar(tensor: Tensor) -> Tensor:
    require_kind(STANDARD, tensor)
    if tensor.size != 1:
        raise ModelError(f"expected one value, not a tensor of shape {list(tensor.shape)}")
    return tensor.viewed(())


def integer(g: Builder, tensor: Tensor) -> int:
    """One integer that steers lowering."""
    return integers(g, as_scalar(tensor))[0]


def real(g: Builder, tensor: Tensor) -> float:
    """One number that steers lowering."""
    return float(g.value(as_scalar(tensor)))


def scalar(tensor: Tensor) -> Expr:
    """A one-element input that kernels read, so that it does not steer lowering."""
    tensor = as_scalar(tensor)
    return (
        ex.load(tensor)
        if tensor.is_constant or (tensor.value.formulas and tensor.dtype.kind != "f")
        else ex.at(tensor)
    )


def widened(v: Expr) -> Expr:
    """float16 as float32, for an intermediate that a layer may store."""
    return ex.cast(v, ex.compute_type(v.dtype))


def checked_index(index: Expr, size: int) -> Expr:
    """An index that may count from the end, as an int32 from the start. Out of range, the run fails."""
    if index.dtype not in (ex.INT32, ex.INT64):
        raise ModelError(f"indices must be int32 or int64, not {index.dtype}")
    limit = ex.argument(size, index.dtype)
    forward = ex.where(index < 0, index + limit, index)
    inside = (forward >= 0) & (forward < limit)
    return ex.checked(ex.cast(forward, ex.INT32), inside, "an index is out of range")


def replaced(indices: Sequence[Expr], axis: int, *new: Expr | int) -> list[Expr | int]:
    return [*indices[:axis], *new, *indices[axis + 1 :]]


def resized(shape: Shape, axis: int, *new: int) -> Shape:
    return (*shape[:axis], *new, *shape[axis + 1 :])
