"""The ONNX Runtime types that surround its session, so that code written for it runs unchanged."""

from dataclasses import dataclass, field
from enum import IntEnum
from types import SimpleNamespace
from typing import Any

PROVIDER = "OpenCLExecutionProvider"
DEVICE_TYPE = "opencl"


def tensor_type(dtype: Any) -> str:
    name = "undefined" if dtype is None else dtype.name
    return f"tensor({ {'float32': 'float', 'float64': 'double', 'object': 'string'}.get(name, name) })"


@dataclass(frozen=True)
class NodeArg:
    """An input or output."""

    name: str
    shape: list[int | str | None] = field(hash=False)
    type: str

    def __str__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class SessionOptions(SimpleNamespace):
    """Takes any attribute. They steer ONNX Runtime's threads, logs and optimiser, and do nothing here."""

    def add_session_config_entry(self, key: str, value: str) -> None:
        setattr(self, key, value)


class RunOptions(SimpleNamespace):
    """Takes any attribute. Setting `terminate` stops the runs that have it; the rest do nothing."""

    terminate = False


def is_session_options(value: object) -> bool:
    """Ours or ONNX Runtime's own, which is not imported to find out."""
    return any(kind.__name__ == "SessionOptions" for kind in type(value).__mro__)


def get_available_providers() -> list[str]:
    return [PROVIDER]
