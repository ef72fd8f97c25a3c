"""What lowering leaves for later runs to follow.

A run stands at a `Continuation`. The shapes of its values, and the answer to each `Guard` in turn, select a
`Segment`: one plan, perhaps one node that runs between plans, and the next point.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

from clinfer.ir.graph import Graph, Node, free_names, needed_nodes
from clinfer.ir.layers import Network
from clinfer.ir.reference import evaluate_network
from clinfer.ir.tensor import Array, Tensor, Value
from clinfer.ir.values import Held, Item, Items

Live = Mapping[str, Item]  # the values that differ between runs; each tensor has its content
Source = tuple[str, int | None]  # a live value, and a place in it if it is a sequence


class Runnable(Protocol):
    def run(self, feeds: Mapping[str, Array], /) -> dict[str, Array]: ...


@dataclass(frozen=True)
class OnHost:
    """Layers that NumPy computes."""

    network: Network

    def run(self, feeds: Mapping[str, Array], /) -> dict[str, Array]:
        return evaluate_network(self.network, feeds)


@dataclass(frozen=True, eq=False)
class Continuation:
    """The rest of a graph. `known` holds the constants that it reads."""

    nodes: tuple[Node, ...]
    wanted: tuple[str, ...]
    known: dict[str, Item]

    @classmethod
    def start(cls, graph: Graph, wanted: tuple[str, ...], known: Mapping[str, Item]) -> "Continuation":
        nodes = tuple(needed_nodes(graph.nodes, wanted))
        return cls(nodes, wanted, {name: known[name] for name in free_names(nodes, wanted) if name in known})

    @cached_property
    def needs(self) -> tuple[str, ...]:
        return tuple(name for name in free_names(self.nodes, self.wanted) if name not in self.known)

    @cached_property
    def opened(self) -> str | None:
        """The one live sequence whose elements are inputs of the next plan."""
        return self.nodes[0].inputs[0] if self.nodes and self.nodes[0].op == "ConcatFromSequence" else None

    def signature(self, live: Live) -> Hashable:
        """All that lowering may know of the live values without asking."""

        def described(item: Item, is_open: bool) -> Hashable:
            if isinstance(item, Items):
                return tuple((x.shape, x.dtype) for x in item.tensors) if is_open else Items
            return (item.shape, item.dtype) if isinstance(item, Tensor) else item

        return tuple(described(live[name], name == self.opened) for name in self.needs)


def fetch(live: Live, source: Source) -> Tensor:
    name, place = source
    item = live[name]
    tensor = item.tensors[place] if isinstance(item, Items) and place is not None else item
    assert isinstance(tensor, Tensor)
    return tensor


@dataclass(frozen=True, eq=False)
class Work:
    """Layers that are ready to run."""

    network: Network
    runnable: Runnable
    sources: dict[str, Source]  # of the network's inputs
    host_nodes: tuple[str, ...] = ()

    def feeds(self, live: Live) -> dict[str, Array]:
        return {port: fetch(live, source).array() for port, source in self.sources.items()}


@dataclass(frozen=True, eq=False)
class Guard:
    """A value that steered lowering. It is the only output of `work`."""

    work: Work


@dataclass(frozen=True, eq=False)
class Segment:
    work: Work | None
    results: dict[str, Item]  # views of the work's outputs, and of `passed`
    passed: dict[Value, Source]  # live tensors that go on unchanged
    between: Node | None
    rest: Continuation  # its constants include those that `between` reads
    bodies: dict[int, Continuation] = field(default_factory=dict)  # of `between`, by the subgraph's identity

    def deliver(self, live: Live, outputs: Mapping[str, Array]) -> dict[str, Item]:
        """The live values after this segment's work."""
        arrays = {value: fetch(live, source).array() for value, source in self.passed.items()}
        if self.work is not None:
            arrays |= {tensor.value: outputs[port] for port, tensor in self.work.network.outputs.items()}
        filled = {value: replace(value, data=array.ravel()) for value, array in arrays.items()}

        def tensor(view: Tensor) -> Tensor:
            return Tensor(filled.get(view.value, view.value), view.shape, view.strides, view.offset)

        def item(result: Item) -> Item:
            if isinstance(result, Items):
                return Items(tuple(map(tensor, result.tensors)), result.dtype)
            if isinstance(result, Held):
                return live[result.name]
            return tensor(result) if isinstance(result, Tensor) else result

        return {name: item(result) for name, result in self.results.items()}
