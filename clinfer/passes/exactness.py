"""Finds the layers in which a rewrite may not change a result's last bit.

Something that turns on a last bit, such as Floor, a comparison or a quantiser, watches all that its operand
is made from. So does a later plan, whose layers are not known yet. A product with trained weights ends the
watch, since it rounds whatever it reads.
"""

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.expr import COMPARISONS, STEPPED, Expr
from clinfer.ir.integer import IntegerConv
from clinfer.ir.layers import Attention, Conv, Layer, MatMul, Network
from clinfer.ir.matvec import MatVec
from clinfer.ir.ordered import Sort
from clinfer.ir.packed import PackedMatMul
from clinfer.ir.recurrent import Recurrent
from clinfer.ir.tensor import Array, Tensor
from clinfer.passes.uses import lasting_values

_GLANCE = 4  # weights of each column, which show most trained ones for what they are


def _are_simple(weights: Array) -> Array:
    """Whether each row has only whole numbers, short fractions and small multiples of powers of two."""
    with np.errstate(all="ignore"):
        wide = weights.astype(np.float64)
        simple = (wide * 256 % 1 == 0) | (np.frexp(wide)[0] * 8 % 1 == 0)
    return np.asarray(simple.all(axis=tuple(range(1, wide.ndim))))


def _by_column(layer: Layer) -> list[Tensor]:
    if isinstance(layer, Conv):
        return [layer.weight]
    matrices = layer.parts if isinstance(layer, MatVec) else [layer.b] if isinstance(layer, MatMul) else []
    return [x.move_axis(x.rank - 1, 0) for x in matrices if isinstance(x, Tensor)]


def may_be_exact(layer: Layer) -> bool:
    """Whether the layer's own result may be free of rounding, as a product with whole numbers may."""
    if isinstance(layer, Attention | Recurrent | PackedMatMul):
        return False
    if not isinstance(layer, MatMul | Conv | MatVec):
        return True
    for tensor in _by_column(layer):
        if not tensor.is_constant:
            return True
        weights = tensor.array()
        likely = weights[_are_simple(weights[..., :_GLANCE])]
        if likely[_are_simple(likely)].any():
            return True
    return False


def _steps(layer: Layer) -> list[Expr]:
    """The floats on whose last bit the layer's expressions turn."""
    nodes = ex.walk(layer.exprs())
    # LeakyRelu and its kin test a sign, but have no step there.
    bends = {
        test
        for node in nodes
        if node.op == "where" and (test := node.args[0]).op == "lt"
        if test.args[0] is node.args[2] and test.args[1] is ex.literal(0, node.dtype)
    }

    def is_step(node: Expr) -> bool:
        if node.op in COMPARISONS:
            left, right = node.args
            return node not in bends and left is not right and right.number != np.inf
        return node.op in STEPPED or (node.op == "cast" and node.dtype.kind != "f")

    return [arg for node in nodes if is_step(node) for arg in node.args if arg.dtype.kind == "f"]


def _watched_nodes(roots: list[Expr], is_rounded: bool) -> set[Expr]:
    """What is added to a rounded result, as a residual is, loses its last bit anyway."""
    nodes, rounded, watched = ex.walk(roots), set[Expr](), set(roots)
    for node in nodes if is_rounded else ():
        if node.op == "accumulator" or not rounded.isdisjoint(node.args):
            rounded.add(node)
    for node in reversed(nodes):
        if node in watched:
            is_sum = node in rounded and node.op in ("add", "sub")
            watched.update(rounded.intersection(node.args) if is_sum else node.args)
    return watched


def watched_layers(network: Network) -> set[Layer]:
    """Those whose own result, or a statistic, is watched."""
    values, layers = set() if network.is_last else lasting_values(network), set[Layer]()
    for layer in reversed(network.layers):
        is_lasting = layer.output in values and layer.expr.dtype.kind == "f"
        roots = [*_steps(layer), layer.expr] if is_lasting else _steps(layer)
        if not roots and not isinstance(layer, Sort):
            continue
        is_exact = may_be_exact(layer) and not isinstance(layer, IntegerConv)
        nodes = _watched_nodes(roots, not is_exact)
        if isinstance(layer, Sort) or any(node.op in ("accumulator", "statistic") for node in nodes):
            layers.add(layer)
            if is_exact:
                values.update(layer.sources())
        values.update(filter(None, map(ex.source, nodes)))
    return layers
