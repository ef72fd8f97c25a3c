"""Saves the launch of a little arithmetic on a vector that is only broadcast, such as `1 + scale`."""

from dataclasses import replace

from clinfer.ir import expr as ex
from clinfer.ir.expr import Expr
from clinfer.ir.extent import same, today
from clinfer.ir.layers import Conv, Layer, Map, MatMul, Network, Normalize
from clinfer.ir.views import compose
from clinfer.passes.fusion import is_small
from clinfer.passes.uses import Uses, joined_origins

_CHEAP = ("load", "literal", "argument", "add", "sub", "mul")
_FEWEST_REPEATS = 16


def _is_cheap(layer: Layer, uses: Uses) -> bool:
    nodes = ex.walk([layer.expr])
    return (
        isinstance(layer, Map)
        and layer.output not in uses.outputs
        and len(nodes) == 3  # one operation
        and all(node.op in _CHEAP and node.dtype == layer.output.dtype == ex.FLOAT32 for node in nodes)
        and not any(value.state for value in layer.sources())
    )


def _with_inlined(reader: Layer, writer: Layer) -> Layer | None:
    if not isinstance(reader, Map | Normalize | MatMul | Conv):
        return None
    if today(reader.output.size) < _FEWEST_REPEATS * today(writer.output.size):
        return None
    inlined = {}
    for read in (x for x in ex.walk([reader.expr]) if x.op == "load" and x.payload.value is writer.output):
        loads = {}
        for node in (x for x in ex.walk([writer.expr]) if x.op == "load"):
            view = compose(read.payload, node.payload)
            if view is None or not same(view.strides[-1], read.payload.strides[-1]):
                return None
            loads[node] = Expr("load", node.dtype, payload=view)
        inlined[read] = ex.rewrite(writer.expr, loads.get)
    grown = replace(reader, expr=ex.rewrite(reader.expr, inlined.get), origins=joined_origins(reader, writer))
    return grown if writer.output not in grown.sources() and is_small(grown) else None


def inline_broadcasts(network: Network) -> list[Layer]:
    """From the last layer back, so that a chain of such maps goes too."""
    uses = Uses(network)
    current = {layer: layer for layer in network.layers}
    for writer in (layer for layer in reversed(network.layers) if _is_cheap(layer, uses)):
        readers = [reader for reader in uses.readers[writer.output] if reader in current]
        grown = {x: new for x in readers if (new := _with_inlined(current[x], writer))}
        if readers and len(grown) == len(readers):
            current |= grown
            del current[writer]
            for value in writer.sources():
                uses.readers[value] += [x for x in readers if x not in uses.readers[value]]
    return list(current.values())
