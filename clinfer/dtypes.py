"""Element types, with those of ml_dtypes. Its import can take a second, so it waits until one is needed."""

from importlib import import_module
from typing import Any

import numpy as np

# By their numbers in TensorProto.DataType: those that devices compute in.
TYPE_NAMES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64"}
TYPE_NAMES |= {9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64"}
FLOAT8_NAMES = {17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz"}


def dtype_named(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat16", "float8")):
        import_module("ml_dtypes")  # which makes the name known
    return np.dtype(name)


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name  # bfloat16 and its kin are of no kind
