"""Verifies every built-in model on the default device against ONNX Runtime, under both storages."""

import sys
from itertools import product

from clinfer.engine.builtin import NAMES
from tests.support.commands import clinfer

if __name__ == "__main__":
    statuses = []
    for name, mem in product(NAMES, ("buffer", "image")):
        result = clinfer("verify", name, "--mem", mem, "--against", "onnxruntime")
        print(f"{name}, {mem}: {result.out + result.err if result.status else 'agrees'}", flush=True)
        statuses.append(result.status)
    sys.exit(max(statuses))
