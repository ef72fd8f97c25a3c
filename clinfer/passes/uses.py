"""Who writes and who reads each value."""

from collections import defaultdict

from clinfer.ir.layers import Layer, Network, Origin
from clinfer.ir.tensor import Value


def lasting_values(network: Network) -> set[Value]:
    """Those that must be written whether or not a layer reads them."""
    states = {layer.output for layer in network.layers if layer.output.state}
    return states | {tensor.value for tensor in network.outputs.values()}


class Uses:
    def __init__(self, network: Network) -> None:
        self.position = {layer: index for index, layer in enumerate(network.layers)}
        self.writer = {layer.output: layer for layer in network.layers}
        self.outputs = lasting_values(network)
        self.readers: dict[Value, list[Layer]] = defaultdict(list)
        for layer in network.layers:
            for value in layer.sources():
                self.readers[value].append(layer)

    def only_reader(self, value: Value) -> Layer | None:
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 and value not in self.outputs else None


def joined_origins(*layers: Layer) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for layer in layers for origin in layer.origins))


def drop_dead(network: Network) -> list[Layer]:
    needed = lasting_values(network)
    alive = []
    for layer in reversed(network.layers):
        if layer.output in needed:
            alive.append(layer)
            needed.update(layer.sources())
    return alive[::-1]
