"""The tensors of a graph that no input can change, made once however often the graph is lowered."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from clinfer.ir.graph import Graph, Node
from clinfer.ir.tensor import Tensor, constant
from clinfer.ir.values import Item

_SMALLEST_LABELLED = 256  # smaller ones are cheap to hash and upload, and often used for only some shapes


@dataclass
class Folded:
    """The initializers, and what has been folded from them alone."""

    tensors: dict[str, Tensor]
    initializers: dict[str, Tensor] = field(init=False)
    makers: dict[str, Node] = field(default_factory=dict)  # each value's node, once asked for
    is_supported: bool = False  # known of the graph

    def __post_init__(self) -> None:
        self.initializers = dict(self.tensors)

    def feed(self, node: Node, scope: Mapping[str, Item]) -> bool:
        """Whether the node reads nothing else. A caller may have overridden an initializer."""
        return all(scope[name] is self.tensors.get(name) for name in node.reads)

    def recall(self, node: Node) -> list[Item | None] | None:
        if all(name in self.tensors for name in node.outputs if name):
            return [self.tensors.get(name) for name in node.outputs]
        return None

    def remember(self, node: Node, results: Sequence[Item | None]) -> None:
        for name, result in zip(node.outputs, results):
            if name and isinstance(result, Tensor) and result.is_constant:
                if result.value.label is None and result.value.size >= _SMALLEST_LABELLED:
                    result.value.label = f"folded:{name}"
                self.tensors[name] = result


_by_graph: dict[int, Folded] = {}


def folded_of(graph: Graph) -> Folded:
    """They last as long as the graph."""
    if id(graph) not in _by_graph:
        tensors = {
            name: constant(array, label=f"weight:{name}") for name, array in graph.initializers.items()
        }
        _by_graph[id(graph)] = Folded(tensors)
        weakref.finalize(graph, _by_graph.pop, id(graph), None)
    return _by_graph[id(graph)]
