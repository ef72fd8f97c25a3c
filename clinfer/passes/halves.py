"""Keeps the inner values of a float16 model as float32, so that none overflows between two operators.

Inputs, outputs, weights and states stay halves. Kernels widen them as they load, and round as they store.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.expr import FLOAT16, FLOAT32, Expr
from clinfer.ir.graph import CASTS, STEPPED_OPERATORS
from clinfer.ir.layers import Layer, Map, Network
from clinfer.ir.tensor import Value
from clinfer.passes.uses import Uses
from clinfer.passes.views import moved

_READING_BITS = {"BitCast", "IsInf"}
_ROUNDING = CASTS | STEPPED_OPERATORS | _READING_BITS | {"Sample"}


def _rounded(v: Expr) -> Expr:
    return ex.cast(ex.cast(v, FLOAT16), FLOAT32)


def _widened(keeps_casts: bool, node: Expr) -> Expr | None:
    """Its arguments are float32 already."""
    if node.op == "cast":
        if node.dtype != FLOAT16:
            return ex.cast(node.args[0], node.dtype)
        return _rounded(node.args[0]) if keeps_casts else ex.cast(node.args[0], FLOAT32)
    if node.op == "bitcast":
        if node.args[0].dtype.itemsize > node.dtype.itemsize:
            return ex.bitcast(ex.cast(node.args[0], FLOAT16), node.dtype)
        return ex.cast(node, FLOAT32) if node.dtype == FLOAT16 else None
    return Expr(node.op, FLOAT32, node.args, node.payload) if node.dtype == FLOAT16 else None


def _choices(node: Expr) -> list[Expr]:
    """What the node is one of."""
    if node.op == "where":
        return _choices(node.args[1]) + _choices(node.args[2])
    return _choices(node.args[0]) if node.op == "check" else [node]


def _is_half(node: Expr) -> bool:
    if node.number is not None:
        return not node.number or np.isinf(node.number)
    if node.op == "cast":
        return node.args[0].dtype == FLOAT16
    return (value := ex.source(node)) is not None and value.dtype == FLOAT16


def _stays_half(layer: Layer, uses: Uses) -> bool:
    """If nothing is lost by that; or only from an output that was copied together, as a new cache is."""
    choices = _choices(layer.expr)
    if layer.output in uses.outputs and (not uses.readers[layer.output] or all(map(ex.source, choices))):
        return True
    return all(map(_is_half, choices))


def _wide_like(value: Value) -> Value:
    return Value(value.rows, value.cols, FLOAT32, value.padded)


def _rounding(value: Value, may_overflow: bool, reader: Layer) -> Map:
    exact = ex.load(value.whole())
    near = _rounded(exact)
    element = near if may_overflow else ex.where(ex.equal(abs(near), np.inf), exact, near)
    return Map(output=_wide_like(value), expr=element, origins=reader.origins)


def widen_halves(network: Network) -> Network:
    """It comes before fusion, while each layer is part of one node."""
    if all(value.dtype != FLOAT16 for layer in network.layers for value in (layer.output, *layer.sources())):
        return network
    uses, layers = Uses(network), list[Layer]()
    homes: dict[Value, tuple[Value, int]] = {}
    for layer in network.layers:
        output, op = layer.output, layer.origins[0].op if layer.origins else ""
        read = {value: homes[value] for value in layer.sources() if value in homes}
        for value, (wide, _) in read.items() if op in _ROUNDING else ():
            layers.append(_rounding(wide, op in _READING_BITS, layer))
            read[value] = layers[-1].output, 0
        layer = moved(layer, read).transform(partial(ex.rewrite, rule=partial(_widened, op in _ROUNDING)))
        if output.dtype != FLOAT16 or _stays_half(layer, uses):
            layers.append(layer)
            continue
        wide = _wide_like(output)
        homes[output] = wide, 0
        layers.append(replace(layer, output=wide))
        if output in uses.outputs:
            layers.append(Map(output=output, expr=ex.load(wide.whole()), origins=layer.origins))
    named = {
        n: replace(x, value=homes[x.value][0]) if x.value in homes else x for n, x in network.named.items()
    }
    return replace(network, layers=tuple(layers), named=named)
