"""Dataclasses of plain data and arrays, to and from JSON with a payload. Decoding runs no stored code."""

import dataclasses
import importlib
from math import prod
from types import ModuleType
from typing import Any

import numpy as np

from clinfer.cache.entry import Piece
from clinfer.ir.tensor import Array, DType

_ALIGNMENT = 64


def _dtype_name(dtype: DType) -> str:
    return dtype.str if dtype.type.__module__ == "numpy" else f"ml_dtypes.{dtype.name}"


def _dtype(name: str) -> DType:
    package, _, extra = name.partition(".")
    dtype: DType = np.dtype(getattr(importlib.import_module("ml_dtypes"), extra) if extra else package)
    return dtype


class _Encoder:
    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.length = 0

    def array(self, array: Array) -> dict[str, Any]:
        if array.dtype.hasobject:
            return {"objects": [array.shape, [self.value(item) for item in array.flat]]}
        start, padding = self.length, bytes(-array.nbytes % _ALIGNMENT)
        self.pieces += filter(len, [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, padding])
        self.length += array.nbytes + len(padding)
        return {"array": [array.shape, _dtype_name(array.dtype), start]}

    def value(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is tuple:
            return [self.value(item) for item in value]
        if type(value) is list:
            return {"list": [self.value(item) for item in value]}
        if type(value) is dict:
            return {"dict": [self.value(pair) for pair in value.items()]}
        if type(value) is bytes:
            return {"bytes": value.hex()}
        if isinstance(value, np.ndarray):
            return self.array(value)
        if isinstance(value, np.generic):
            return {"scalar": self.array(np.asarray(value))}
        if isinstance(value, np.dtype):
            return {"dtype": _dtype_name(value)}
        fields = dataclasses.fields(value)  # a TypeError for any other type
        return {type(value).__name__: [self.value(getattr(value, field.name)) for field in fields]}


def encode(value: Any) -> tuple[Any, list[Piece]]:
    """What JSON can hold, and the bytes of the arrays in it."""
    encoder = _Encoder()
    return encoder.value(value), encoder.pieces


class _Decoder:
    """No closure: one that calls itself is a cycle, and would keep the file mapped."""

    def __init__(self, payload: memoryview, known: dict[str, Any]) -> None:
        self._payload, self._known = payload.toreadonly(), known

    def value(self, item: Any) -> Any:
        if type(item) is list:
            return tuple([self.value(part) if type(part) in (list, dict) else part for part in item])
        if type(item) is not dict:
            return item
        ((tag, content),) = item.items()
        match tag:
            case "list":
                return list(self.value(content))
            case "dict":
                return dict(self.value(content))
            case "bytes":
                return bytes.fromhex(content)
            case "dtype":
                return _dtype(content)
            case "scalar":
                return self.value(content)[()]
            case "objects":
                return np.fromiter(self.value(content[1]), object).reshape(content[0])
            case "array":
                shape, name, start = content
                return np.frombuffer(self._payload, _dtype(name), prod(shape), start).reshape(shape)
        return self._known[tag](*self.value(content))


def decode(stored: Any, payload: memoryview, *modules: ModuleType) -> Any:
    """Only the dataclasses of `modules` can be named. Arrays are read-only views of `payload`."""
    known = {n: c for m in modules for n, c in vars(m).items() if dataclasses.is_dataclass(c)}
    return _Decoder(payload, known).value(stored)
