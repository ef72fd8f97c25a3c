"""`--softmax`."""

from collections.abc import Mapping

import numpy as np

from clinfer.dtypes import is_float
from clinfer.errors import InputError
from clinfer.ir.tensor import Array


def _class_axis(scores: Array) -> int:
    """That of a map's channels, or else the last that is longer than one."""
    if scores.ndim == 4 and min(scores.shape[2:]) > 1:
        return 1
    return next(
        (axis for axis in reversed(range(scores.ndim > 1, scores.ndim)) if scores.shape[axis] > 1), -1
    )


def are_probabilities(scores: Array) -> bool:
    values = scores.astype(np.float64)
    return bool((values >= 0).all() and np.allclose(values.sum(_class_axis(values)), 1, atol=5e-3))


def with_softmax(arrays: Mapping[str, Array]) -> tuple[dict[str, Array], str]:
    """Of the output that is named for logits, or else the first of floats; and what was done."""
    floats = [name for name, array in arrays.items() if is_float(array.dtype) and array.ndim and array.size]
    if not floats:
        raise InputError("--softmax needs an output of floats, and the model has none")
    name = next((name for name in floats if "logit" in name.lower()), floats[0])
    scores, axis = arrays[name].astype(np.float64), _class_axis(arrays[name])
    with np.errstate(all="ignore"):
        if scores.shape[axis] == 1:
            chances, words = 1 / (1 + np.exp(-scores)), "has one class, so it got the logistic function"
        elif are_probabilities(scores):
            chances, words = scores, "holds probabilities already, and is unchanged"
        else:
            chances = np.exp(scores - scores.max(axis, keepdims=True))
            chances, words = chances / chances.sum(axis, keepdims=True), f"got a softmax along axis {axis}"
    return {**arrays, name: chances.astype(arrays[name].dtype)}, f"output {name!r} {words}"
