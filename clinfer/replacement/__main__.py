"""What `clinfer exec` starts: the arguments are Python's own, SCRIPT or -m MODULE and then the program's."""

import os
import runpy
import sys

from clinfer.replacement.install import replace_onnxruntime, session_defaults

if __name__ == "__main__":
    replace_onnxruntime(**session_defaults())
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    if is_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")
