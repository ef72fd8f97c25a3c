"""What the classical models share: rows of features in, and scores and labels out."""

from collections.abc import Sequence

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.onnx.activations import sigmoid
from clinfer.ops.onnx.reductions import arg_extreme
from clinfer.ops.operands import NUMBERS, require, require_choice, require_kind, require_rank

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # in the order of their numbers
_WINITZKI = 0.147


def feature_rows(g: Builder, x: Tensor) -> Tensor:
    """A matrix of doubles or floats."""
    require_kind(NUMBERS, x)
    require_rank(x, "the input", 1, 2)
    rows = x.viewed((1, *x.shape)) if x.rank == 1 else x
    return rows if x.dtype == ex.FLOAT64 else as_floats(g, rows)


def as_floats(g: Builder, x: Tensor) -> Tensor:
    return x if x.dtype == ex.FLOAT32 else g.map(lambda v: ex.cast(v, ex.FLOAT32), x)


def _probit(chance: Expr) -> Expr:
    """By Winitzki's approximation of the inverse error function, as other runtimes have it."""
    log = ex.call("log", 4 * chance * (1 - chance))
    middle = 2 / (np.pi * _WINITZKI) + log / 2
    size = ex.call("sqrt", 2 * (ex.call("sqrt", middle * middle - log / _WINITZKI) - middle))
    return ex.where(chance < 0.5, -size, size)


def transformed(g: Builder, scores: Tensor, transform: str) -> Tensor:
    require_choice("post_transform", transform, *TRANSFORMS)
    if transform == "SOFTMAX_ZERO":
        scores = g.map(lambda v: ex.where(abs(v) > 1e-7, v, -np.inf), scores)
    if transform.startswith("SOFTMAX"):
        return g.softmax(scores, [1])
    return scores if transform == "NONE" else g.map(sigmoid if transform == "LOGISTIC" else _probit, scores)


def both_sides(g: Builder, score: Tensor, total: float) -> Tensor:
    """From the second class's score, those of two classes that add up to `total`."""
    return g.generate(
        (score.shape[0], 2), lambda i: ex.where(i[1] > 0, own := ex.at(score, i[0], 0), total - own)
    )


def best_labels(g: Builder, scores: Tensor, labels: Sequence[int]) -> Tensor:
    require(len(labels) == scores.shape[1], f"it has {len(labels)} labels for {scores.shape[1]} classes")
    table = constant(labels, np.int64)
    return g.map(lambda index: ex.at(table, index), arg_extreme(g, scores, 1))
