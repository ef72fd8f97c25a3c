"""Turns the dictionaries for a DictVectorizer into the matrix that its model is fed."""

from collections.abc import Mapping
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np

from clinfer.errors import InputError
from clinfer.ir.graph import Port
from clinfer.ir.tensor import Array


@lru_cache(maxsize=16)
def _columns(keys: tuple[int | str, ...]) -> dict[int | str, int]:
    return {key: column for column, key in enumerate(keys)}


def as_rows(port: Port, given: Any) -> Array:
    """Of one dictionary, or a list of them. As in scikit-learn, {"a": "b"} stands for {"a=b": 1}."""
    rows = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(row, Mapping) for row in rows):
        raise InputError(f"input {port.name!r} is a map: give a dictionary, or a list of them")
    columns, has_strings = _columns(port.keys), port.dtype == np.dtype(object)
    key_type = str if isinstance(port.keys[0], str) else Integral
    matrix = np.full((len(rows), len(columns)), "" if has_strings else 0, port.dtype)
    for row, entries in zip(matrix, rows):
        for key, value in entries.items():
            if not isinstance(key, key_type):
                raise InputError(f"input {port.name!r} has keys such as {port.keys[0]!r}, not {key!r}")
            if isinstance(value, str) and key_type is str and not has_strings and key not in columns:
                key, value = f"{key}={value}", 1
            try:
                if key in columns:
                    row[columns[key]] = value
                    if row.dtype.kind == "i" and row[columns[key]] != value:
                        raise ValueError
            except (TypeError, ValueError, OverflowError):
                raise InputError(
                    f"input {port.name!r} takes {port.dtype}, and {key!r} is {value!r:.80}"
                ) from None
    return matrix
