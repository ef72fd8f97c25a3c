"""Tensors as the Open Inference Protocol spells them, in JSON and in binary."""

from math import prod
from typing import Any

import numpy as np

from clinfer.dtypes import dtype_named, is_float
from clinfer.errors import InputError, UnsupportedError
from clinfer.ir.tensor import Array
from clinfer.server import limits

_DTYPES = {"BOOL": "bool", "BYTES": "object", "BF16": "bfloat16"}
_DTYPES |= {f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"{kind}{bits}": f"{kind.lower()}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)}
_DATATYPES = {name: datatype for datatype, name in _DTYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {"O": {str}, "b": {bool}, "i": {int}, "u": {int}}


def datatype_of(dtype: np.dtype[Any] | None) -> str:
    name = "object" if dtype is not None and dtype.kind in "SU" else str(dtype)
    if name not in _DATATYPES:
        raise UnsupportedError(f"the protocol has no datatype for the model's tensors of type {name}")
    return _DATATYPES[name]


def _strings(raw: memoryview, count: int) -> list[str]:
    """Each follows its length, of four bytes."""
    strings, at = list[str](), 0
    while len(strings) < count and at + 4 <= len(raw):
        start, at = at + 4, at + 4 + int.from_bytes(raw[at : at + 4], "little")
        strings.append(str(raw[start:at], "utf-8"))
    if at != len(raw):
        raise ValueError("the lengths of its strings do not add up to its size")
    return strings


def _from_bytes(raw: memoryview, dtype: np.dtype[Any], count: int) -> Array:
    if dtype.kind == "O":
        return np.array(_strings(raw, count), object)
    if len(raw) != count * dtype.itemsize:
        raise ValueError(f"its shape takes {count * dtype.itemsize:,} bytes, and it has {len(raw):,}")
    return np.frombuffer(raw, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(raw, dtype).copy()


def _from_json(data: list[Any], dtype: np.dtype[Any], shape: list[int]) -> Array:
    values = np.array(data, object)
    kinds = _JSON_TYPES.get(dtype.kind, {int, float})
    if values.ndim > 1 and list(values.shape) != shape:
        raise ValueError(f"its data is nested as {list(values.shape)}")
    if not set(map(type, values := values.reshape(-1))) <= kinds:
        raise ValueError(f"its data must hold only values of its datatype, {datatype_of(dtype)}")
    if dtype.kind == "O":
        "".join(values).encode()  # which refuses half a surrogate pair
    if not is_float(dtype):
        return np.array(values.tolist(), dtype)
    with np.errstate(over="ignore"):
        result = (wide := values.astype(np.float64)).astype(dtype)
    if (np.isinf(result) & np.isfinite(wide)).any():
        raise ValueError(f"a value is too large for {datatype_of(dtype)}")
    return result


def decoded(name: str, datatype: str, shape: list[int], content: memoryview | list[Any]) -> Array:
    subject = f"input {name!r:.80}"
    if datatype not in _DTYPES:
        raise InputError(f"the datatype of {subject} must be one of {', '.join(_DTYPES)}")
    dtype, count = dtype_named(_DTYPES[datatype]), prod(shape)
    # The other axes of an empty tensor count too, since the model may make something of their size.
    limits.enforce(limits.BODY, prod(filter(None, shape)) * dtype.itemsize, f"the shape of {subject}", 413)
    limits.enforce(limits.STRINGS, count * (dtype.kind == "O"), subject, 413)
    try:
        if isinstance(content, list):
            return _from_json(content, dtype, shape).reshape(shape)
        return _from_bytes(content, dtype, count).reshape(shape)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{subject}: {error}") from None


def as_bytes(array: Array) -> bytes:
    if datatype_of(array.dtype) != "BYTES":
        return array.tobytes()
    strings = (x if isinstance(x, bytes) else x.encode() for x in array.reshape(-1).tolist())
    return b"".join(len(string).to_bytes(4, "little") + string for string in strings)


def as_json(array: Array) -> list[Any]:
    values: list[Any] = (array.astype(np.float64) if is_float(array.dtype) else array).reshape(-1).tolist()
    return values
