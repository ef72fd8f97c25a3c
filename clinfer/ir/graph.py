"""A model as the file states it, free of protobuf and of concrete shapes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from clinfer.ir.tensor import Array, DType

ENGINE_DOMAIN = "\udc80"  # of the nodes that the engine adds; it is no UTF-8, so no file can name it
ML_DOMAIN = "ai.onnx.ml"

# These read a float16 or bfloat16 value as an output would hold it: a last bit can change the second kind's
# results by a whole step.
CASTS = {"Cast", "CastLike"}
STEPPED_OPERATORS = {
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsInf", "ArgMax", "ArgMin", "Hardmax"),
    *("TopK", "Floor", "Ceil", "Round", "Mod", "OneHot", "QuantizeLinear"),
}


@dataclass(frozen=True)
class Port:
    """A declared input or output. A size is a number, a symbol, or None when unknown."""

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
    containers: tuple[str, ...] = ()  # what holds the tensors, outermost first: optional, sequence or map
    keys: tuple[int | str, ...] = ()  # of a ZipMap's output, which is a matrix here: each column's class
    is_map: bool = False  # an input that is given as a dictionary, and fed as a row in the order of `keys`

    def takes(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        for wanted, size in zip(self.shape, shape):
            if wanted != size and isinstance(wanted, int):
                return False
        return len(shape) == len(self.shape)


@dataclass(frozen=True)
class Node:
    op: str
    name: str
    inputs: tuple[str, ...]  # "" marks an omitted optional input or output
    outputs: tuple[str, ...]
    opset: int  # of the node's own domain
    attributes: dict[str, Any] = field(default_factory=dict)
    domain: str = ""

    @property
    def subgraphs(self) -> list["Graph"]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Its inputs, and what its subgraphs take from the scopes around them."""
        names = [*filter(None, self.inputs)]
        for graph in self.subgraphs:
            own = {port.name for port in graph.inputs}
            names += [n for n in free_names(graph.nodes, [p.name for p in graph.outputs]) if n not in own]
        return tuple(dict.fromkeys(names))


@dataclass(frozen=True)
class Graph:
    """A value's name is unique across all subgraphs, and the outermost graph holds every initializer."""

    nodes: tuple[Node, ...]  # in dependency order
    inputs: tuple[Port, ...]  # one that also has an initializer is optional
    outputs: tuple[Port, ...]
    initializers: dict[str, Array]
    opset: int
    external_files: tuple[str, ...] = ()  # that hold initializers, relative to the model's folder
    metadata: dict[str, Any] = field(default_factory=dict)  # the fields of `compat.ModelMetadata`


def free_names(nodes: Sequence[Node], wanted: Iterable[str]) -> list[str]:
    """What must be known to run `nodes` and then have the `wanted` values."""
    made = {name for node in nodes for name in node.outputs}
    read = [*(name for node in nodes for name in node.reads), *wanted]
    return [name for name in dict.fromkeys(read) if name not in made]


def needed_nodes(nodes: Sequence[Node], wanted: Iterable[str]) -> list[Node]:
    """Those that the `wanted` values depend on."""
    needed, kept = set(wanted), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.reads)
    return kept[::-1]


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Every node that an output depends on, those of subgraphs included."""
    for node in needed_nodes(graph.nodes, [port.name for port in graph.outputs]):
        yield node
        for subgraph in node.subgraphs:
            yield from all_nodes(subgraph)
