"""Linear models and support vector machines."""

from collections.abc import Sequence
from itertools import combinations
from math import isqrt

import numpy as np
from numpy.typing import ArrayLike

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.graph import ENGINE_DOMAIN, ML_DOMAIN
from clinfer.ir.tensor import Array, Tensor, constant
from clinfer.ops.ml.scores import as_floats, best_labels, both_sides, feature_rows, transformed
from clinfer.ops.operands import require, require_choice
from clinfer.ops.registry import operator

Floats = Sequence[float]
_LEAST_CHANCE = 1e-7


def _matrix(values: ArrayLike, rows: int, cols: int) -> Array:
    if np.size(values) != rows * cols:
        raise ModelError(f"it has {np.size(values)} weights, and its input needs {rows} rows of {cols}")
    return np.asarray(values, np.float32).reshape(rows, int(cols))


def _affine(g: Builder, x: Tensor, weights: ArrayLike, intercepts: Floats, count: int) -> Tensor:
    product = g.matmul(x, constant(_matrix(weights, count, x.shape[1]).T, x.dtype))
    shifts = constant(intercepts if len(intercepts) else 0, x.dtype).expand(product.shape)
    return g.map(lambda v, shift: ex.cast(v + shift, ex.FLOAT32), product, shifts)


@operator("LinearRegressor", domain=ML_DOMAIN)
def linear_regressor(
    g: Builder,
    x: Tensor,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    return transformed(g, _affine(g, feature_rows(g, x), coefficients, intercepts, targets), post_transform)


@operator("LinearClassifier", domain=ML_DOMAIN)
def linear_classifier(
    g: Builder,
    x: Tensor,
    *,
    coefficients: Floats,
    classlabels_int64s: Sequence[int],
    intercepts: Floats = (),
    multi_class: int = 0,  # how it was trained; `post_transform` says what follows from that
    post_transform: str = "NONE",
) -> list[Tensor]:
    rows = feature_rows(g, x)
    count = len(intercepts) or len(coefficients) // int(rows.shape[1])
    scores = _affine(g, rows, coefficients, intercepts, count)
    scores = both_sides(g, scores, 0) if count == 1 else scores
    return [best_labels(g, scores, classlabels_int64s), transformed(g, scores, post_transform)]


def _similarities(
    g: Builder, x: Tensor, vectors: ArrayLike, count: int, kind: str, settings: Floats
) -> Tensor:
    """Of each row with each support vector."""
    require_choice("kernel_type", kind, "LINEAR", "POLY", "RBF", "SIGMOID")
    gamma, shift, degree = settings or (0.0, 0.0, 0.0)
    supports = constant(_matrix(vectors, count, x.shape[1]).T, x.dtype)
    if kind == "RBF":  # not through a product, in which near points would cancel

        def square(i: list[Expr], k: list[Expr]) -> Expr:
            return ex.power(ex.at(x, i[0], *k) - ex.at(supports, *k, i[1]), 2)

        return g.map(
            lambda v: ex.call("exp", v * -gamma), g.fold("sum", (x.shape[0], count), x.shape[1:], square)
        )
    products = g.matmul(x, supports)
    if kind == "POLY":
        return g.map(lambda v: ex.power(v * gamma + shift, degree), products)
    return products if kind == "LINEAR" else g.map(lambda v: ex.call("tanh", v * gamma + shift), products)


@operator("SVMRegressor", domain=ML_DOMAIN)
def svm_regressor(
    g: Builder,
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    n_supports: int = 0,
    support_vectors: Floats = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    rows = feature_rows(g, x)
    if n_supports:
        rows = _similarities(g, rows, support_vectors, n_supports, kernel_type, kernel_params)
    scores = _affine(g, rows, coefficients, rho[:1], 1)
    if one_class:
        scores = g.map(lambda v: ex.where(v > 0, ex.literal(1, v.dtype), -1), scores)
    return transformed(g, scores, post_transform)


@operator("SVMClassifier", domain=ML_DOMAIN)
def svm_classifier(
    g: Builder,
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_int64s: Sequence[int],
    vectors_per_class: Sequence[int] = (),
    support_vectors: Floats = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    post_transform: str = "NONE",
) -> list[Tensor]:
    """Each pair of classes has a margin, which is a vote for the first if it is positive."""
    rows, classes = feature_rows(g, x), len(classlabels_int64s)
    if not (count := sum(vectors_per_class)):
        scores = _affine(g, rows, coefficients, rho[:1], classes)
        return [best_labels(g, scores, classlabels_int64s), transformed(g, scores, post_transform)]
    require(len(vectors_per_class) == classes > 1, "it needs support vectors for each of its classes")
    first, second = np.array(list(combinations(range(classes), 2))).T[:, :, None]
    duals = _matrix(coefficients, classes - 1, count)
    owners = np.repeat(np.arange(classes), vectors_per_class)
    weights = (owners == first) * duals[second[:, 0] - 1] + (owners == second) * duals[first[:, 0]]
    similarities = _similarities(g, rows, support_vectors, count, kernel_type, kernel_params)
    margins = _affine(g, similarities, weights, rho, len(weights))
    sides = constant(np.hstack([second, first]), np.int32)

    def vote(i: list[Expr], pair: list[Expr]) -> Expr:
        winner = ex.at(sides, *pair, ex.cast(ex.at(margins, i[0], *pair) > 0, ex.INT32))
        return ex.cast(ex.equal(winner, i[1]), ex.INT32)

    labels = best_labels(g, g.fold("sum", (rows.shape[0], classes), [len(weights)], vote), classlabels_int64s)
    return [labels, transformed(g, both_sides(g, margins, 0) if classes == 2 else margins, post_transform)]


def _coupled(wins: Array) -> Array:
    """Wu, Lin and Weng's second method, stopped where LIBSVM stops it. `wins` is [row, class, rival]."""
    rows, classes = wins.shape[:2]
    form = -wins * wins.swapaxes(1, 2) + np.eye(classes) * np.square(wins).sum(1)[:, None]
    chances, active = np.full((rows, classes), 1 / classes), np.ones(rows, bool)
    for _ in range(max(100, classes)):
        slopes = np.einsum("rij,rj->ri", form, chances)
        active &= np.abs(slopes - (slopes * chances).sum(1, keepdims=True)).max(1) >= 0.005 / classes
        if not active.any():
            break
        for own in range(classes):
            slopes = np.einsum("rij,rj->ri", form, chances)
            chances[:, own] += active * ((slopes * chances).sum(1) - slopes[:, own]) / form[:, own, own]
            chances /= chances.sum(1, keepdims=True)
    return chances


@operator("CouplePairs", domain=ENGINE_DOMAIN, role="host")
def couple_pairs(
    g: Builder, margins: Tensor, *, prob_a: Floats, prob_b: Floats, post_transform: str = "NONE"
) -> Tensor:
    """An SVM's probabilities, from its margins."""
    classes, found = isqrt(2 * len(prob_a)) + 1, g.value(margins)[:, -len(prob_a) :]
    chances = (1 / (1 + np.exp(found * np.array(prob_a) + prob_b))).clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
    wins, (first, second) = np.zeros((len(found), classes, classes)), np.triu_indices(classes, 1)
    wins[:, first, second], wins[:, second, first] = chances, 1 - chances
    return transformed(g, as_floats(g, constant(_coupled(wins))), post_transform)
