"""Finds this folder's packages first, whatever a program does to `sys.path`.

Any Python that the program starts may load this, so it needs neither clinfer nor a recent version.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

FOLDER = os.path.dirname(os.path.abspath(__file__))
HOME = "CLINFER_HOME_PATH"  # a variable: the tag of the Python that has clinfer, and then its import path


class ClinferFinder:
    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if name not in ("onnxruntime", "onnxruntime_genai"):
            return None
        _borrow_clinfer()
        return PathFinder.find_spec(name, [FOLDER])


def _borrow_clinfer() -> None:
    """For a command in an environment of its own, as pipx makes them. Its own packages still come first."""
    from importlib.util import find_spec

    if "clinfer" in sys.modules or (find_spec("clinfer") and find_spec("pyopencl")):
        return
    tag, *paths = os.environ.get(HOME, "").split(os.pathsep)
    if tag != sys.implementation.cache_tag:
        raise ImportError("clinfer is to stand in for onnxruntime, so install it for " + sys.executable)
    sys.path.extend(path for path in paths if path not in sys.path)


def install_finder() -> None:
    if not any(type(finder).__name__ == ClinferFinder.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, ClinferFinder())
