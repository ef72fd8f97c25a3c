"""`onnxruntime.backend`, which takes a model as a message, a path or bytes."""

from typing import Any

import onnx

from clinfer import backend
from clinfer.backend import is_compatible as is_compatible
from clinfer.backend import supports_device as supports_device
from clinfer.replacement.session import InferenceSession


def prepare(model: Any, device: str | None = None, **kwargs: Any) -> backend.BackendRep:
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return backend.BackendRep(source if isinstance(source, InferenceSession) else InferenceSession(source))


def run(model: Any, inputs: Any, device: str | None = None, **kwargs: Any) -> list[Any]:
    return list(prepare(model).run(inputs))
