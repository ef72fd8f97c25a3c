"""Computes once what a graph spells several times, as exports do with an attention mask in every layer."""

from clinfer.ir.layers import Layer, Map, Network
from clinfer.ir.tensor import Value
from clinfer.passes.uses import lasting_values
from clinfer.passes.views import moved


def share_equal_maps(network: Network) -> list[Layer]:
    outputs = lasting_values(network)
    first: dict[object, Value] = {}
    same: dict[Value, tuple[Value, int]] = {}
    layers = []
    for layer in network.layers:
        layer, output = moved(layer, same), layer.output
        if isinstance(layer, Map) and output not in outputs:
            earlier = first.setdefault(
                (layer.expr, output.rows, output.cols, output.padded, output.dtype), output
            )
            if earlier is not output:
                same[output] = earlier, 0
                continue
        layers.append(layer)
    return layers
