"""clinfer, in ONNX Runtime's place."""

import os

from clinfer.replacement import functions, install
from clinfer.replacement.interface import *  # noqa: F403
from clinfer.version import __version__ as __clinfer__  # noqa: F401

from . import capi as capi

__version__ = version = functions.INTERFACE_VERSION
package_name, cuda_version = "onnxruntime", ""

# The real package's tools, such as `quantization`, are plain Python, and open their sessions here.
__path__ += install.installed_folders() or [os.path.join(install.FOLDER, "tools_lacking")]  # noqa: F405


def __getattr__(name: str) -> object:
    raise AttributeError(f"this onnxruntime is clinfer's, and has no {name!r}")
