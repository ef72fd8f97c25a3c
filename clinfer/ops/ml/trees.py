"""The three ways in which ONNX states an ensemble of trees."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.graph import ML_DOMAIN
from clinfer.ir.tensor import Array, Tensor, constant
from clinfer.ops.ml.forest import EQUAL, GREATER, LESS, MISSING, Forest
from clinfer.ops.ml.scores import TRANSFORMS, as_floats, best_labels, both_sides, feature_rows, transformed
from clinfer.ops.operands import FLOATS, require, require_choice, require_kind
from clinfer.ops.registry import operator

Integers = Sequence[int]
# Both in the order of their numbers.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TESTS = {
    "BRANCH_LEQ": LESS | EQUAL,
    "BRANCH_LT": LESS,
    "BRANCH_GTE": GREATER | EQUAL,
    "BRANCH_GT": GREATER,
    "BRANCH_EQ": EQUAL,
    "BRANCH_NEQ": LESS | GREATER | MISSING,
    "LEAF": 0,
}
_MEMBER = 6
# Hit rates are a hint for laying nodes out, and change no result.
_BY_NODE = (
    "treeids nodeids featureids modes truenodeids falsenodeids missing_value_tracks_true values hitrates"
)
_NODE_LISTS = [f"nodes_{name}" for name in _BY_NODE.split()]


def _lists_with(votes: str) -> list[str]:
    names = [*_NODE_LISTS, "base_values", *(f"{votes}_{x}" for x in ("treeids", "nodeids", "ids", "weights"))]
    return names + [f"{name}_as_tensor" for name in names if name.endswith(("values", "hitrates", "weights"))]


def _list(lists: Mapping[str, Any], name: str) -> Array:
    return np.ravel(lists.get(f"{name}_as_tensor", lists.get(name, ())))


def _with_missing(tests: Array, tracks_true: Array) -> Array:
    return tests | MISSING * (tracks_true != 0) if tracks_true.size else tests


def _listed_forest(lists: Mapping[str, Any], votes: str) -> tuple[Forest, tuple[Array, Array, Array]]:
    """Nodes are named by their tree and a number within it. A tree's first node is its root."""
    trees = _list(lists, "nodes_treeids")
    names = (trees << 32) + _list(lists, "nodes_nodeids")
    order = np.argsort(names)

    def places(tree: Array, node: Array) -> Array:
        found: Array = order[np.searchsorted(names, wanted := (tree << 32) + node, sorter=order) % len(names)]
        require(np.array_equal(names[found], wanted), "a tree names a node that it lacks")
        return found

    for mode in set(lists["nodes_modes"]):
        require_choice("a node's mode", mode, *_TESTS)
    tests = np.array([_TESTS[mode] for mode in lists["nodes_modes"]])
    children = [
        places(
            trees, np.where(tests > 0, _list(lists, f"nodes_{side}nodeids"), _list(lists, "nodes_nodeids"))
        )
        for side in ("false", "true")
    ]
    forest = Forest(
        np.unique(trees, return_index=True)[1],
        _list(lists, "nodes_featureids") * (tests > 0),
        _list(lists, "nodes_values"),
        _with_missing(tests, _list(lists, "nodes_missing_value_tracks_true")),
        np.column_stack(children),
    )
    voters = places(_list(lists, f"{votes}_treeids"), _list(lists, f"{votes}_nodeids"))
    return forest, (voters, _list(lists, f"{votes}_ids"), _list(lists, f"{votes}_weights"))


def _shifted(g: Builder, scores: Tensor, bases: Array) -> Tensor:
    if bases.size:
        scores = g.map(lambda v, base: v + base, scores, constant(bases, scores.dtype).expand(scores.shape))
    return as_floats(g, scores)


@operator("TreeEnsembleRegressor", domain=ML_DOMAIN, further=_lists_with("target"))
def regressor(
    g: Builder,
    x: Tensor,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **lists: Any,
) -> Tensor:
    require_choice("aggregate_function", aggregate_function, *_AGGREGATES)
    forest, votes = _listed_forest(lists, "target")
    scores = forest.scores(g, feature_rows(g, x), votes, n_targets, aggregate_function)
    return transformed(g, _shifted(g, scores, _list(lists, "base_values")), post_transform)


@operator("TreeEnsembleClassifier", domain=ML_DOMAIN, further=_lists_with("class"))
def classifier(
    g: Builder, x: Tensor, *, classlabels_int64s: Integers, post_transform: str = "NONE", **lists: Any
) -> list[Tensor]:
    """With two classes the leaves may score only the second: as a probability, or else as a margin."""
    forest, (nodes, classes, weights) = _listed_forest(lists, "class")
    rows, bases, count = feature_rows(g, x), _list(lists, "base_values"), len(classlabels_int64s)
    if count == 2 and len(np.unique(classes)) == 1:
        second = _shifted(g, forest.scores(g, rows, (nodes, 0 * classes, weights), 1, "SUM"), bases[-1:])
        scores = both_sides(g, second, float(post_transform == "NONE" and (weights >= 0).all()))
    else:
        scores = _shifted(g, forest.scores(g, rows, (nodes, classes, weights), count, "SUM"), bases)
    return [best_labels(g, scores, classlabels_int64s), transformed(g, scores, post_transform)]


def _with_members_chained(nodes: Array, splits: Array, asking: Array, members: Array) -> tuple[Array, Array]:
    """A test of membership becomes a chain of tests for equality. A node is (false, true, feature, test)."""
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)[:-1]
    require(len(sets) == len(asking), "membership_values needs a set, ended by NaN, for each node that asks")
    rows, thresholds = nodes.tolist(), splits.tolist()
    for node, values in zip(asking, sets):
        thresholds[node], rows[node][3] = values[0], rows[node][3] if len(values) > 1 else 0
        for value in values[1:-1]:
            rows.append(list(rows[node]))
            thresholds.append(value)
            rows[node][0] = len(rows) - 1
    return np.array(rows), np.nan_to_num(thresholds, posinf=np.inf, neginf=-np.inf)


@operator("TreeEnsemble", 5, domain=ML_DOMAIN)
def ensemble(
    g: Builder,
    x: Tensor,
    *,
    tree_roots: Integers,
    nodes_featureids: Integers,
    nodes_splits: Array,
    nodes_modes: Array,
    nodes_truenodeids: Integers,
    nodes_trueleafs: Integers,
    nodes_falsenodeids: Integers,
    nodes_falseleafs: Integers,
    leaf_targetids: Integers,
    leaf_weights: Array,
    nodes_missing_value_tracks_true: Integers = (),
    nodes_hitrates: Array | None = None,
    membership_values: Array | None = None,
    n_targets: int = 1,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Tensor:
    """Its leaves are listed apart; here they follow the other nodes."""
    require_kind(FLOATS, x)
    require_choice("aggregate_function", aggregate_function, *range(len(_AGGREGATES)))
    require_choice("post_transform", post_transform, *range(len(TRANSFORMS)))
    leaves, asking = len(nodes_modes) + np.arange(len(leaf_weights)), np.flatnonzero(nodes_modes == _MEMBER)
    tests = np.array([*list(_TESTS.values())[:_MEMBER], EQUAL])[nodes_modes]
    sides = (nodes_falsenodeids, nodes_falseleafs), (nodes_truenodeids, nodes_trueleafs)
    columns = [np.add(child, np.multiply(is_leaf, len(nodes_modes))) for child, is_leaf in sides]
    columns += [np.array(nodes_featureids), _with_missing(tests, np.array(nodes_missing_value_tracks_true))]
    nodes = np.vstack([np.column_stack(columns), leaves[:, None] * [1, 1, 0, 0]])
    members = np.empty(0) if membership_values is None else membership_values
    nodes, splits = _with_members_chained(nodes, np.pad(nodes_splits, (0, len(leaves))), asking, members)
    forest = Forest(np.array(tree_roots), nodes[:, 2], splits, nodes[:, 3], nodes[:, :2])
    votes = leaves, np.array(leaf_targetids), leaf_weights
    scores = forest.scores(g, feature_rows(g, x), votes, n_targets, _AGGREGATES[aggregate_function])
    return g.map(lambda v: ex.cast(v, x.dtype), transformed(g, scores, TRANSFORMS[post_transform]))
