"""Puts clinfer in ONNX Runtime's place. It imports nothing heavy, since a program may first set variables."""

import json
import os
import sys
from typing import Any

from clinfer.cache.settings import cache_root
from clinfer.errors import ClinferError
from clinfer.plan.options import SessionConfig
from clinfer.replacement.defaults import DEFAULTS
from clinfer.replacement.import_path._clinfer_finder import FOLDER as FOLDER
from clinfer.replacement.import_path._clinfer_finder import HOME, install_finder


def hand_down(defaults: dict[str, Any]) -> None:
    """To every Python that this process starts."""
    try:
        SessionConfig.of(**defaults)
    except TypeError as error:
        raise ClinferError(str(error)) from None
    if defaults.get("cache_dir"):
        defaults = defaults | {"cache_dir": str(cache_root(defaults["cache_dir"]))}
    os.environ[DEFAULTS] = json.dumps(defaults, default=list)
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != FOLDER]
    os.environ["PYTHONPATH"] = os.pathsep.join([FOLDER, *others])
    packages = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    os.environ[HOME] = os.pathsep.join([sys.implementation.cache_tag, *packages, FOLDER.rsplit(os.sep, 3)[0]])


def replace_onnxruntime(**defaults: Any) -> None:
    """From now on `import onnxruntime` gives clinfer. The keywords are `InferenceSession`'s."""
    if (loaded := sys.modules.get("onnxruntime")) and not hasattr(loaded, "__clinfer__"):
        raise ClinferError(
            "onnxruntime is already imported, and what holds it would go on using it: "
            "call replace_onnxruntime() first, or start the program with `clinfer exec`"
        )
    hand_down(defaults)
    install_finder()
    if FOLDER not in sys.path:
        sys.path.insert(0, FOLDER)
