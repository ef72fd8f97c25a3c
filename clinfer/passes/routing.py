"""Shortens one token's way from a router's product to its experts.

A model that chooses them itself, as LFM2's does, spells that with a dozen nodes on a few numbers each. On a
GPU every layer that waits for another costs more than all of their arithmetic.
"""

from dataclasses import replace
from functools import reduce

from clinfer.ir import expr as ex
from clinfer.ir.experts import Experts, Route
from clinfer.ir.expr import Expr
from clinfer.ir.extent import same
from clinfer.ir.layers import Layer, Map, Network, Reduce
from clinfer.ir.ordered import COMBINERS, LastIndex, Sort, order_key
from clinfer.ir.tensor import POSITIONS, Value, dense_strides

_MOST_ELEMENTS, _MOST_UNROLLED, _MOST_NODES = 512, 8, 400


def _element_at(root: Expr, place: Expr | int) -> Expr:
    """What `root` is for the element at this place in row-major order."""
    flat = place if isinstance(place, Expr) else ex.literal(place, ex.INT32)

    def by_index(node: Expr) -> Expr | None:
        if node.op != "load":
            return None
        view, address = node.payload, ex.argument(node.payload.offset)
        sizes = [size for size, _ in view.dims]
        for level, ((size, stride), inner) in enumerate(zip(view.dims, dense_strides(sizes))):
            index = flat / inner if inner > 1 else flat
            address += (index % size if level else index) * stride
        return address if view.value is POSITIONS else Expr("read", node.dtype, (address,), view.value)

    return ex.rewrite(root, by_index)


def _is_tiny(layer: Layer) -> bool:
    output = layer.output
    return not (layer.has_extents or output.has_gaps or output.state) and output.size <= _MOST_ELEMENTS


def _simplest(layer: Layer) -> Layer:
    """The same as a Map or a Route, either of which can be a stage of a megakernel."""
    output, origins = layer.output, layer.origins
    if not _is_tiny(layer):
        return layer
    if isinstance(layer, Sort) and layer.x.size == layer.x.shape[-1] <= _MOST_ELEMENTS:
        key = order_key(ex.load(layer.x))
        if ex.compute_type(layer.x.dtype) == ex.FLOAT32 and layer.descending:
            return Route(
                output=output,
                expr=layer.expr,
                origins=origins,
                key=key,
                count=layer.x.size,
                chosen=layer.count,
                prefers_last=False,
            )
    if isinstance(layer, LastIndex) and layer.slots.size <= _MOST_UNROLLED:
        last, place = ex.literal(-1, ex.INT32), ex.position((output.size,), 0)
        for index in range(layer.slots.size):
            last = ex.where(ex.equal(ex.cast(ex.at(layer.slots, index), ex.INT32), place), index, last)
        return Map(output=output, expr=last, origins=origins)
    if isinstance(layer, Reduce) and output.size == 1 and layer.steps <= _MOST_UNROLLED:
        total = reduce(COMBINERS[layer.op], (_element_at(layer.term, step) for step in range(layer.steps)))
        return Map(output=output, expr=total, origins=origins) if total.dtype == output.dtype else layer
    return layer


def _inlined(root: Expr, maps: dict[Value | None, Expr]) -> Expr:
    def computed(node: Expr) -> Expr | None:
        if (value := ex.source(node)) is None or value not in maps:
            return None
        if node.op == "load":
            return _element_at(maps[value], ex.load(replace(node.payload, value=POSITIONS)))
        return _element_at(maps[value], ex.minimum(ex.maximum(node.args[0], 0), value.size - 1))

    whole = ex.rewrite(root, computed)
    return whole if len(ex.walk([whole])) <= _MOST_NODES else root


def _choosing_layers(network: Network) -> set[Layer]:
    """The tiny layers between a router and its experts, and those that read only what these give."""
    writers = {layer.output: layer for layer in network.layers}
    found, waiting = set[Layer](), [x for x in network.layers if isinstance(x, Route) and same(x.rows, 1)]
    behind = [value for route in waiting for value in route.sources()]
    while behind:
        layer = writers.get(behind.pop())
        if isinstance(layer, Map | Sort | LastIndex) and layer not in found and _is_tiny(layer):
            found.add(layer)
            behind += layer.sources()
    for layer in network.layers if found else ():
        read = [writers.get(value) for value in layer.sources() if value.data is None]
        if isinstance(layer, Map | Reduce) and read and found.issuperset(read) and _is_tiny(layer):
            found.add(layer)
    return found


def shorten_routing(network: Network) -> list[Layer]:
    """It runs before fusion, while no layer has an epilogue. `drop_dead` must follow."""
    choosing, layers = _choosing_layers(network), list[Layer]()
    maps: dict[Value | None, Expr] = {}
    for layer in network.layers:
        if layer in choosing:
            layer = _simplest(layer).transform(lambda root: _inlined(root, maps))
            if isinstance(layer, Map) and layer.expr.dtype == layer.output.dtype:
                maps[layer.output] = layer.expr
        elif maps and isinstance(layer, Route | Experts) and layer.key is not None:
            layer = replace(layer, key=_inlined(layer.key, maps))
        layers.append(layer)
    return layers
