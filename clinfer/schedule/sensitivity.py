"""Finds the values whose rounding to a half would change a result's meaning, and not only its last digits.

A demand starts where a small change has a large effect, and goes back through the layers. It ends at a
product: what that reads is inexact anyway, and all that read its result then see the same bits.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum

from clinfer.ir.expr import COMPARISONS, STEPPED, Expr, source, walk
from clinfer.ir.layers import Layer, Map, Normalize, Pool, Reduce
from clinfer.ir.ordered import Prefix, Scatter, Sort
from clinfer.ir.tensor import Value

_SAFE_GUARD = 2.0**-10  # beside it, nothing that a half flushes to zero matters


class Demand(IntEnum):
    NONE = 0
    NEAR_ZERO = 1  # a small value must keep its size and sign, as for a logarithm or a divisor
    EXACT = 2  # as for a comparison


def _is_product(layer: Layer) -> bool:
    return not isinstance(layer, Map | Normalize | Pool | Reduce | Prefix | Scatter | Sort)


def _is_never_negative(node: Expr) -> bool:
    if node.number is not None:
        return node.number >= 0
    if node.op == "mul" and node.args[0] is node.args[1]:
        return True
    if node.op in ("max", "add", "mul", "div"):
        return (any if node.op == "max" else all)(_is_never_negative(a) for a in node.args)
    return node.op in ("exp", "abs", "sqrt", "statistic", "accumulator")  # the last two: sums of squares


def _bends(nodes: list[Expr]) -> set[Expr]:
    """Tests of a sign that only choose between two functions of that value, as LeakyRelu's does."""
    bends, others = set[Expr](), set[Expr]()
    for node in nodes:
        for place, test in enumerate(node.args):
            if test.op in ("lt", "le") and 0 in (sides := [arg.number for arg in test.args]):
                tested = test.args[1 - sides.index(0)]
                is_bend = node.op == "where" and not place and all(tested in walk([x]) for x in node.args[1:])
                (bends if is_bend else others).add(test)
    return bends - others


def _own_demands(node: Expr, peaks: set[Expr]) -> Iterator[tuple[Expr, Demand]]:
    if not node.args or node.args[0].dtype.kind != "f":
        return
    if node.op in COMPARISONS:
        numbers = [abs(arg.number) for arg in node.args if arg.number is not None]
        if node.args[0] is not node.args[1] and float("inf") not in numbers:  # no test for NaN or infinity
            yield from ((arg, Demand.NEAR_ZERO if 0 in numbers else Demand.EXACT) for arg in node.args)
    elif node.op in STEPPED or (node.op == "cast" and node.dtype.kind in "iu"):
        yield from ((arg, Demand.EXACT) for arg in node.args)
    elif node.op in ("log", "pow") or (node.op == "cast" and node.dtype.kind == "b"):
        yield node.args[0], Demand.NEAR_ZERO
    elif node.op == "div":
        yield node.args[1], Demand.NEAR_ZERO
    elif node.op in ("log1p", "atanh") and not _is_never_negative(node.args[0]):
        yield node.args[0], Demand.EXACT
    elif node.op == "sub" and not peaks.isdisjoint(node.args):  # exactly zero at each peak
        yield from ((arg, Demand.EXACT) for arg in node.args)


def _passed_on(node: Expr, demand: Demand, inexact: set[Expr]) -> Demand:
    """What `node` needs of its arguments."""
    if demand is not Demand.NEAR_ZERO:
        return demand
    is_guarded = any((arg.number or 0) >= _SAFE_GUARD for arg in node.args)
    if node.op == "exp" or (node.op == "max" and is_guarded):
        return Demand.NONE
    if node.op == "add" and all(map(_is_never_negative, node.args)):
        return Demand.NONE if is_guarded else demand
    if node.op in ("add", "sub"):  # it may cancel
        return Demand.NONE if node in inexact else Demand.EXACT
    return demand


def _pooled_peaks(layers: Sequence[Layer]) -> set[Value]:
    return {x.output for x in layers if isinstance(x, Pool) and x.op == "max" and x.expr.op == "accumulator"}


def sensitive_values(layers: Sequence[Layer]) -> set[Value]:
    demands: dict[Value, Demand] = defaultdict(lambda: Demand.NONE)
    pooled = _pooled_peaks(layers)
    for layer in reversed(layers):
        nodes = walk(layer.exprs())
        wanted: dict[Expr, Demand] = defaultdict(lambda: Demand.NONE)
        selects = getattr(layer, "op", None) in ("max", "min")
        inexact, peaks = set[Expr](), {node for node in nodes if source(node) in pooled}
        for node in nodes:
            if node.op == "accumulator" and isinstance(layer, Pool) and selects:
                peaks.add(node)
            is_sum = node.op == "accumulator" and (_is_product(layer) or getattr(layer, "op", None) == "sum")
            is_sum |= (
                isinstance(layer, Normalize) and node.op == "statistic" and layer.ops[node.payload] == "sum"
            )
            if is_sum or not inexact.isdisjoint(node.args):
                inexact.add(node)
        bends, of_tensors = _bends(nodes), Demand.EXACT if isinstance(layer, Sort) else Demand.NONE
        # The result's expression goes first, since it says what is needed of a reduction's terms.
        terms = [root for root in reversed(layer.exprs()) if root is not layer.expr]
        wanted[layer.expr] = demands[layer.output]
        for root in (layer.expr, *terms):
            for node in reversed(walk([root])):
                demand = wanted[node]
                needs = [] if node in bends else list(_own_demands(node, peaks))
                if demand and node not in bends:
                    needs += [(arg, _passed_on(node, demand, inexact)) for arg in node.args]
                if isinstance(layer, Normalize) and node.op == "statistic" and demand is Demand.EXACT:
                    needs.append((layer.terms[node.payload], demand))
                if (
                    node.op == "accumulator"
                    and not _is_product(layer)
                    and (selects or demand is Demand.EXACT)
                ):
                    of_tensors = max(of_tensors, demand)
                    needs += [(term, demand) for term in terms]
                for arg, need in needs:
                    wanted[arg] = max(wanted[arg], need)
                if (value := source(node)) is not None:
                    demands[value] = max(demands[value], demand)
        for tensor in layer.tensors():
            demands[tensor.value] = max(demands[tensor.value], of_tensors)
    return {value for value, demand in demands.items() if demand}
