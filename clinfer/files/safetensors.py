"""Reads the floats in a small safetensors file, such as a sentence-transformers module has."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

from clinfer.files.arrays import Array, reading

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}


def read_safetensors(path: Path) -> dict[str, Array]:
    """As float32."""
    with reading(path):
        content = path.read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        header, data = json.loads(content[8:start]), memoryview(content)[start:]
        return {
            name: np.frombuffer(data[slice(*entry["data_offsets"])], _TYPES[entry["dtype"]])
            .reshape(entry["shape"])
            .astype(np.float32)
            for name, entry in header.items()
            if name != "__metadata__"
        }
