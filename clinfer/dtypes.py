"""Element types, with those that NumPy has from ml_dtypes. That is imported only for a model that has one."""

from importlib import import_module
from typing import Any

import numpy as np


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import_module("ml_dtypes")  # which makes the name known
    return np.dtype(name)


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name  # bfloat16 and its kin are of no kind
