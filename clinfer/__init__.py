"""Runs ONNX models on any OpenCL device."""

import importlib
from typing import TYPE_CHECKING, Any

from clinfer.errors import ClinferError
from clinfer.version import __version__

if TYPE_CHECKING:
    from clinfer.api.binding import IOBinding
    from clinfer.api.compat import (
        ExecutionMode,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        get_available_providers,
    )
    from clinfer.api.session import InferenceSession
    from clinfer.api.values import OrtValue

__all__ = [
    "ClinferError",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "get_available_providers",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `clinfer --help` loads neither NumPy nor a driver.
    if name in __all__:
        module = {"InferenceSession": "session", "OrtValue": "values", "IOBinding": "binding"}.get(
            name, "compat"
        )
        return getattr(importlib.import_module(f"clinfer.api.{module}"), name)
    raise AttributeError(f"module 'clinfer' has no attribute {name!r}")
