"""Reads stored tensors: inline, sparse, or from files beside the model."""

import os
import stat
from functools import cache
from math import prod
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from clinfer import limits, paging
from clinfer.errors import ModelError, UnsupportedError
from clinfer.ir.tensor import Array, DType, ceil_div
from clinfer.loader.file import mapped
from clinfer.loader.wire import Taken
from clinfer.spool import spooled

MOST_AXES = 32  # NumPy broadcasts no more
_SHARED_BLOBS = "blobs/.huggingface-shared-blobs"  # marks a hub's cache that spreads files over many folders
_PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}
_UNPACKED_AT_ONCE = 1 << 16  # bytes; the temporaries stay in the processor's cache


def element_type(code: int, subject: str) -> DType:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{subject} has the unknown element type {code}") from None


def _check_shape(shape: tuple[int, ...], dtype: DType, subject: str) -> None:
    if any(size < 0 for size in shape):
        raise ModelError(f"{subject} has a negative size in its shape {list(shape)}")
    if len(shape) > MOST_AXES:
        raise UnsupportedError(f"{subject} has more than {MOST_AXES} axes")
    limits.TENSOR_BYTES.check(prod(size for size in shape if size) * dtype.itemsize, subject)


def are_identical(first: Array, second: Array) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    stored = object if first.dtype.hasobject else np.uint8
    return np.array_equal(first.reshape(-1).view(stored), second.reshape(-1).view(stored))


@cache
def _stored_bits(dtype: DType) -> int | None:
    """Of one element; None for a type that is left to onnx to decode."""
    is_plain = dtype.kind in "biuf" or dtype.name.startswith(("bfloat16", "float8"))
    return _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize if is_plain else None)


def _unpacked(packed: Array, bits: int) -> Array:
    """A byte for each element, in its low bits, as ml_dtypes holds them."""
    count = 8 // bits
    words = np.empty(packed.size, f"<u{count}")
    mask = int.from_bytes(bytes([(1 << bits) - 1]) * count)
    for start in range(0, packed.size, _UNPACKED_AT_ONCE):
        part = words[start : start + _UNPACKED_AT_ONCE]
        part[:] = packed[start : start + _UNPACKED_AT_ONCE]
        if bits == 2:
            part |= part << 12
        part |= part << (8 - bits)
        part &= mask
    return words.view(np.uint8)


def _decoded(raw: bytes | memoryview, dtype: DType, size: int, bits: int) -> Array:
    stored = np.frombuffer(raw, np.uint8)
    if stored.size != ceil_div(size * bits, 8):
        raise ValueError
    paging.before_reading(stored.size)
    if bits < 8:
        return spooled(_unpacked(stored, bits)[:size].view(dtype))
    if dtype.kind == "b":
        return spooled(stored.astype(bool))
    native = stored.view(f"<u{dtype.itemsize}").astype(f"=u{dtype.itemsize}", copy=False).view(dtype)
    return spooled(native, is_borrowed=isinstance(raw, memoryview))


class TensorReader:
    """`model` is the model's path, or None when it came as bytes."""

    def __init__(self, model: Path | None, taken: Taken | None = None) -> None:
        self._model, self._taken = model, taken or {}
        self.external_files: dict[str, Path] = {}

    def dense(self, proto: onnx.TensorProto) -> Array:
        subject = f"tensor {proto.name!r}"
        dtype, shape = element_type(proto.data_type, subject), tuple(proto.dims)
        _check_shape(shape, dtype, subject)
        size, bits = prod(shape), _stored_bits(dtype)
        raw: bytes | memoryview | None = None
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            most = ceil_div(size * (bits or 8 * dtype.itemsize), 8)
            raw = self._external(proto, most, bits is not None, subject)
        elif proto.HasField("raw_data"):
            raw = self._taken.get(raw := proto.raw_data, raw)
        try:
            if raw is not None and bits:
                return _decoded(raw, dtype, size, bits).reshape(shape)
            if raw is not None:
                proto = onnx.TensorProto(dims=shape, data_type=proto.data_type, raw_data=bytes(raw))
            return numpy_helper.to_array(proto)
        except (ValueError, TypeError, IndexError, OverflowError):
            raise ModelError(f"the data of {subject} is not that of {dtype} {list(shape)}") from None

    def sparse(self, proto: onnx.SparseTensorProto) -> Array:
        subject, shape = f"sparse tensor {proto.values.name!r}", tuple(proto.dims)
        values, indices = self.dense(proto.values), self.dense(proto.indices)
        _check_shape(shape, values.dtype, subject)
        fitting = ((values.size,), (values.size, len(shape)))
        if values.ndim != 1 or indices.dtype.kind != "i" or indices.shape not in fitting:
            raise ModelError(f"the indices of {subject} do not match its values")
        bounds = np.array(prod(shape) if indices.ndim == 1 else shape, np.int64)
        if ((indices < 0) | (indices >= bounds)).any():
            raise ModelError(f"an index of {subject} lies outside its shape {list(shape)}")
        result = np.zeros(prod(shape), values.dtype)
        strides = np.array([prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
        result[indices if indices.ndim == 1 else indices @ strides] = values
        return result.reshape(shape)

    def _locate(self, location: str, subject: str) -> Path:
        if self._model is None:
            raise ModelError(f"{subject} is in the file {location!r}: pass the model's path, not its bytes")
        folder = self._model.parent
        # A hub's cache links both the model and its data into one other folder.
        homes = [folder.resolve(), self._model.resolve().parent]
        homes += [cache for cache in homes[0].parents if os.path.exists(cache / _SHARED_BLOBS)]
        path = (folder / location).resolve()
        if (
            Path(location).is_absolute()
            or ".." in Path(location).parts
            or not any(map(path.is_relative_to, homes))
        ):
            raise ModelError(f"the external data {location!r} lies outside the model's folder")
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"the external data {location!r} is not a regular file")
        return path

    def _external(
        self, proto: onnx.TensorProto, most: int, is_exact: bool, subject: str
    ) -> bytes | memoryview:
        """`most` is in bytes."""
        fields = {entry.key: entry.value for entry in proto.external_data}
        location = fields.get("location")
        if not location or not isinstance(location, str) or "\0" in location:
            raise ModelError(f"{subject} is external, and names no file")
        try:
            offset, length = int(fields.get("offset", 0)), int(fields.get("length", 0))
        except ValueError:
            offset = length = -1
        if offset < 0 or not 0 <= length <= most or (is_exact and length not in (0, most)):
            raise ModelError(f"the offset or length of {subject} in {location!r} does not fit its shape")
        try:
            if location not in self.external_files:
                self.external_files[location] = self._locate(location, subject)
            path = self.external_files[location]
            size = path.stat().st_size
            length = length or (most if is_exact else min(most, max(size - offset, 0)))
            if offset + length > size:
                is_pointer = size < 1024 and path.read_bytes().startswith(b"version https://git-lfs")
                fault = "a Git LFS pointer" if is_pointer else "truncated"
                raise ModelError(
                    f"the external data {location!r} is {fault}: "
                    f"it has {size:,} bytes, and {subject} ends at byte {offset + length:,}"
                )
            return mapped(path)[offset : offset + length] if length else b""
        except FileNotFoundError:
            raise ModelError(f"the external data {location!r} is missing from the model's folder") from None
        except (OSError, RuntimeError) as error:  # the second is a loop of links
            raise ModelError(f"the external data {location!r} cannot be read: {error}") from None
