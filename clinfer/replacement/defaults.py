"""The options that `exec` gives every session of a program."""

import json
import os
from typing import Any

DEFAULTS = "CLINFER_SESSION_DEFAULTS"  # a variable, so that child processes have them


def session_defaults() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(DEFAULTS) or "{}"))
