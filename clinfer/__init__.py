"""Runs ONNX models on any OpenCL device."""

import importlib
from typing import TYPE_CHECKING, Any

from clinfer.errors import ClinferError
from clinfer.version import __version__

if TYPE_CHECKING:
    from clinfer.api.binding import IOBinding
    from clinfer.api.compat import get_available_providers
    from clinfer.api.options import ExecutionMode, GraphOptimizationLevel, RunOptions, SessionOptions
    from clinfer.api.session import InferenceSession
    from clinfer.api.text_generator import TextGenerator
    from clinfer.api.values import OrtValue
    from clinfer.replacement.install import replace_onnxruntime

__all__ = [
    "ClinferError",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "TextGenerator",
    "__version__",
    "get_available_providers",
    "replace_onnxruntime",
]
_HOMES = {
    "InferenceSession": "api.session",
    "IOBinding": "api.binding",
    "OrtValue": "api.values",
    "TextGenerator": "api.text_generator",
    "get_available_providers": "api.compat",
    "replace_onnxruntime": "replacement.install",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `clinfer --help` loads neither NumPy nor a driver.
    if name in __all__:
        return getattr(importlib.import_module(f"clinfer.{_HOMES.get(name, 'api.options')}"), name)
    raise AttributeError(f"module 'clinfer' has no attribute {name!r}")
