"""Decision trees as tables. Each row walks each tree on the device, a few levels to a layer."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, check_size
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Array, Tensor, constant
from clinfer.ops.operands import require

# The outcomes of comparing a feature with a threshold. A node's test is the set of those that are true.
LESS, EQUAL, GREATER, MISSING = 1, 2, 4, 8
_LEVELS_A_LAYER = 6


def _in_two_parts(weights: Array, terms: int) -> Array:
    """A coarse part, whose sums are exact, and the rest: equal votes then tie, in any order."""
    finite = np.where(np.isfinite(weights), weights, 0).astype(np.float64)
    step = np.ldexp(1.0, np.frexp(np.abs(finite).max(initial=0) * terms)[1] - np.finfo(weights.dtype).nmant)
    coarse = (np.trunc(finite / step) * step).astype(weights.dtype)
    return np.stack([coarse, weights - coarse], -1)


@dataclass(frozen=True)
class Forest:
    """All but `roots` are by node. Both children of a leaf are the leaf itself."""

    roots: Array
    features: Array
    thresholds: Array
    tests: Array
    children: Array  # [node, whether its test holds]

    def depth(self) -> int:
        count = len(self.children)
        named = np.concatenate([self.roots, self.children.ravel()])
        require(bool(((named >= 0) & (named < count)).all()), "a tree names a node that it lacks")
        level = self.roots
        for depth in range(count):
            level = level[(self.children[level] != level[:, None]).any(axis=1)]
            if not level.size:
                return depth
            level = np.unique(self.children[level])
        raise ModelError("a tree has a cycle")

    def leaves(self, g: Builder, x: Tensor) -> Tensor:
        """The node at which each row leaves each tree."""
        is_read = (self.features >= 0) & (self.features < int(x.shape[1]))
        require(bool(is_read.all()), f"a tree reads a feature beyond the {x.shape[1]} that there are")
        is_narrow = x.dtype == ex.FLOAT32 and np.array_equal(
            self.thresholds, self.thresholds.astype("f"), True
        )
        thresholds = constant(self.thresholds, ex.FLOAT32 if is_narrow else ex.FLOAT64)
        nodes = constant(np.column_stack([self.children, self.features, self.tests]), np.int32)

        def descend(start: Tensor, i: list[Expr]) -> Expr:
            node = ex.at(start, *i)
            for _ in range(_LEVELS_A_LAYER):
                threshold = ex.at(thresholds, node)
                feature = ex.cast(ex.at(x, i[0], ex.at(nodes, node, 2)), threshold.dtype)
                others = ex.where(ex.equal(feature, threshold), ex.literal(EQUAL, ex.INT32), MISSING)
                outcome = ex.where(feature < threshold, LESS, ex.where(feature > threshold, GREATER, others))
                node = ex.at(nodes, node, ex.cast((outcome & ex.at(nodes, node, 3)) > 0, ex.INT32))
            return node

        reached = constant(self.roots, np.int32).expand((x.shape[0], len(self.roots)))
        for _ in range(0, self.depth(), _LEVELS_A_LAYER):
            reached = g.generate(reached.shape, partial(descend, reached))
        return reached

    def scores(
        self, g: Builder, x: Tensor, votes: tuple[Array, Array, Array], targets: int, aggregate: str
    ) -> Tensor:
        """`votes` has a node, a target and a weight for each."""
        nodes, columns, weights = votes
        require(
            bool(((columns >= 0) & (columns < targets)).all()), f"a leaf is for none of the {targets} targets"
        )
        check_size((len(self.children), targets), x.dtype)
        sign, is_sum = -1 if aggregate == "MIN" else 1, aggregate in ("SUM", "AVERAGE")
        table = np.full((len(self.children), targets), 0 if is_sum else -np.inf, x.dtype)
        (np.add if is_sum else np.maximum).at(table, (nodes, columns), sign * weights)
        leaves, trees = self.leaves(g, x), len(self.roots)
        stored = constant(_in_two_parts(table, trees) if is_sum else table[..., None])
        totals = g.fold(
            "sum" if is_sum else "max",
            (x.shape[0], *stored.shape[1:]),
            [trees],
            lambda i, tree: ex.at(stored, ex.at(leaves, i[0], *tree), *i[1:]),
        )
        parts = [totals.slice(2, part, 1).viewed(totals.shape[:2]) for part in range(stored.shape[2])]
        if not is_sum:
            return g.map(lambda v: ex.where(v > -np.inf, v * sign, 0), *parts)
        total = g.map(Expr.__add__, *parts)
        return g.map(lambda v: v / trees, total) if aggregate == "AVERAGE" else total
