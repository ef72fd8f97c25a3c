"""Runs ONNX models on any OpenCL device."""

from typing import TYPE_CHECKING, Any

from clinfer.errors import ClinferError
from clinfer.version import __version__

if TYPE_CHECKING:
    from clinfer.api.compat import (
        ExecutionMode,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        get_available_providers,
    )
    from clinfer.api.session import InferenceSession

__all__ = [
    "ClinferError",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "get_available_providers",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `clinfer --help` loads neither NumPy nor a driver.
    if name == "InferenceSession":
        from clinfer.api.session import InferenceSession

        return InferenceSession
    if name in __all__:
        from clinfer.api import compat

        return getattr(compat, name)
    raise AttributeError(f"module 'clinfer' has no attribute {name!r}")
