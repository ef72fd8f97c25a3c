"""One lowering function for each ONNX operator, in a folder for each domain and a module for each family."""

import importlib
import pkgutil

# Importing a family registers its operators.
for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
