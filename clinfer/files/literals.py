"""An input that is written out on the command line, as in -i 'ids=[[101,102]]'."""

import json
import os
import re
from pathlib import Path

import numpy as np

from clinfer.dtypes import is_float
from clinfer.errors import InputError
from clinfer.ir.graph import Port
from clinfer.ir.tensor import Array

_LITERAL = re.compile(r'\s*(\[.*|".*"|true|false|NaN|-?Infinity|-?\d+(\.\d+)?([eE][-+]?\d+)?)\s*', re.S)


def is_literal(text: str, as_file: Path) -> bool:
    """A file of that name comes first."""
    return bool(_LITERAL.fullmatch(text)) and not os.path.lexists(as_file)


def parse_literal(text: str, port: Port) -> Array:
    """JSON. Whole numbers serve for floats too, and `adapt` then narrows the type."""
    subject = f"input {port.name!r}: {text[:40]}{'...' * (len(text) > 40)}"
    try:
        values = json.loads(text)
        array = np.array(values)
    except (ValueError, RecursionError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else "its rows differ in length or depth"
        raise InputError(f"{subject} is neither a file nor a list such as [[1,2]] ({cause})") from None
    if not array.size:
        raise InputError(f"{subject} is empty")
    if array.dtype.hasobject:
        raise InputError(f"{subject} holds something other than numbers of 64 bits")
    takes_floats = port.dtype is not None and is_float(port.dtype)
    return array.astype(np.float64) if takes_floats and array.dtype.kind in "iu" else array
