"""Inverts a divisor once for a whole row, where a quotient's last bit does not show."""

from dataclasses import replace
from functools import partial

from clinfer.ir import expr as ex
from clinfer.ir.expr import Expr
from clinfer.ir.layers import Layer, Network, Normalize
from clinfer.passes.exactness import watched_layers


def _inverted(layer: Normalize, is_watched: bool, node: Expr) -> Expr | None:
    if node.op != "div" or node.dtype.kind != "f":
        return None
    dividend, divisor = node.args
    parts = ex.walk([divisor])
    stages = {layer.ops[part.payload] for part in parts if part.op == "statistic"}
    is_for_row = stages == {"sum"} and not any(map(ex.source, parts))
    if not is_for_row or not any(map(ex.source, ex.walk([dividend]))) or node in ex.walk(layer.terms):
        return None
    # An exponential is exact only as zero or one, whose quotients are the same either way.
    return dividend * (1 / divisor) if dividend.op == "exp" or not is_watched else None


def multiply_by_reciprocals(network: Network) -> list[Layer]:
    watched = watched_layers(network)
    return [
        replace(layer, expr=ex.rewrite(layer.expr, partial(_inverted, layer, layer in watched)))
        if isinstance(layer, Normalize)
        else layer
        for layer in network.layers
    ]
