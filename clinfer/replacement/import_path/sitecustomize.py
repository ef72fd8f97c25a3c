"""Python imports this as it starts, and then runs the program itself. The module that it hides runs too."""

import sys
from importlib.machinery import PathFinder

from _clinfer_finder import FOLDER, install_finder  # type: ignore[import-not-found]

install_finder()
hidden = PathFinder.find_spec(__name__, [path for path in sys.path if path != FOLDER])
if hidden and hidden.loader and hidden.origin != __file__:
    from importlib.util import module_from_spec

    sys.modules[__name__] = module_from_spec(hidden)
    hidden.loader.exec_module(sys.modules[__name__])
