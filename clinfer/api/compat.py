"""The ONNX Runtime types that surround its session, so that code written for it runs unchanged."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from clinfer.errors import UnsupportedError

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


class NotImplemented(UnsupportedError): ...


def left_out(name: str, reason: str) -> Any:
    """Stands for a function or method that cannot work here."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplemented(f"clinfer has no {name}: {reason}")  # noqa: F901

    return refuse


def get_available_providers() -> list[str]:
    return [PROVIDER]
