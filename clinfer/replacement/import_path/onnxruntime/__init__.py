"""clinfer, in ONNX Runtime's place."""

import os
import sys
from importlib.machinery import PathFinder as _PathFinder

from clinfer.replacement import functions
from clinfer.replacement.interface import *  # noqa: F403
from clinfer.version import __version__ as __clinfer__  # noqa: F401

from . import capi as capi

__version__ = version = functions.INTERFACE_VERSION
package_name, cuda_version = "onnxruntime", ""

# The real package's tools, such as `quantization`, are plain Python, and open their sessions here.
_folder = os.path.dirname(os.path.dirname(__file__))
_real = _PathFinder.find_spec(__name__, [path for path in sys.path if path != _folder])
__path__ += (_real and _real.submodule_search_locations) or [os.path.join(_folder, "tools_lacking")]  # noqa: F405


def __getattr__(name: str) -> object:
    raise AttributeError(f"this onnxruntime is clinfer's, and has no {name!r}")
