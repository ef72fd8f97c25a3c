"""Element types, with those of ml_dtypes. Its import can take a second, so it waits until one is needed."""

from importlib import import_module
from typing import Any

import numpy as np


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import_module("ml_dtypes")  # which makes the name known
    return np.dtype(name)


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name  # bfloat16 and its kin are of no kind
