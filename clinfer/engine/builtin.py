"""The models that need no download. Only `build` imports onnx, so a cached start can skip it."""

import hashlib
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from clinfer.errors import ModelError
from clinfer.resources import resource_folder

# Each model's file in `models/`: the model itself, or a module with a function of the model's name.
_SOURCES = {
    "digits": "digits.onnx",
    "mobilenetv2": "vision.py",
    "resnet18": "vision.py",
    "resnet50": "vision.py",
    "encoder": "text.py",
}
_SHARED_CODE = "graph.py"
_PACKAGE = "clinfer.models"

NAMES = tuple(_SOURCES)
QUICK = ("mobilenetv2", "resnet18", "encoder")


def build(name: str) -> bytes:
    """The serialised ONNX model."""
    source = _source(name)
    if source.suffix == ".onnx":
        return source.read_bytes()
    model: bytes = getattr(_import(source), name)()
    return model


def fingerprint(name: str) -> str:
    """A hash that changes whenever the model's definition does; far cheaper than `build`."""
    source = _source(name)
    digest = hashlib.sha256(name.encode() + source.read_bytes())
    if source.suffix == ".py":
        digest.update(source.with_name(_SHARED_CODE).read_bytes())
    return digest.hexdigest()


def _source(name: str) -> Path:
    if name not in _SOURCES:
        raise ModelError(f"no built-in model is named {name!r}; there are {', '.join(NAMES)}")
    return resource_folder("models") / _SOURCES[name]


def _import(source: Path) -> ModuleType:
    # In a checkout the folder lies outside the package, where a plain import would not look.
    spec = ModuleSpec(_PACKAGE, loader=None, is_package=True)
    spec.submodule_search_locations = [str(source.parent)]
    sys.modules.setdefault(_PACKAGE, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"{_PACKAGE}.{source.stem}")
