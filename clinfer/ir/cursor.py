"""Walks a graph's nodes, into the branches that are taken, and knows which values are still needed."""

from collections.abc import Sequence
from functools import cached_property
from math import inf

from clinfer.ir.graph import Graph, Node, needed_nodes

Position = tuple[int, ...]  # a node's index; inside a subgraph, after its owner's index and its own number


class BranchResult(Node):
    """Gives a branch's output the name of its If's. Even a weight is then no constant of the model."""


class Block:
    """The nodes of one graph that the `wanted` values need. A branch ends by renaming its outputs."""

    def __init__(self, graph: Graph, wanted: Sequence[str], owner: Node | None = None) -> None:
        self.nodes, self.is_branch = needed_nodes(graph.nodes, wanted), owner is not None
        self._wanted = () if owner else wanted
        self._children: dict[tuple[int, int], Block] = {}
        if owner is not None:
            self.nodes += [
                BranchResult("Identity", owner.name, (inner,), (name,), owner.opset)
                for name, inner in zip(filter(None, owner.outputs), wanted)
            ]

    @cached_property
    def last_read(self) -> dict[str, float]:
        reads = {name: index for index, node in enumerate(self.nodes) for name in node.reads}
        return reads | dict.fromkeys(self._wanted, inf)

    def child(self, index: int, number: int) -> "Block":
        if (index, number) not in self._children:
            node = self.nodes[index]
            graph = node.subgraphs[number]
            if node.op == "If":
                block = Block(
                    graph, [port.name for name, port in zip(node.outputs, graph.outputs) if name], node
                )
            else:
                block = Block(graph, [port.name for port in graph.outputs])
            self._children[index, number] = block
        return self._children[index, number]


class Cursor:
    """A place in the main graph or in a loop's body. It ends where that does."""

    def __init__(self, root: Block, position: Position = (0,)) -> None:
        self._blocks, self._path = [root], list(position)
        for index, number in zip(position[::2], position[1::2]):
            self._blocks.append(self._blocks[-1].child(index, number))

    @property
    def node(self) -> Node | None:
        nodes, index = self._blocks[-1].nodes, self._path[-1]
        return nodes[index] if index < len(nodes) else None

    @property
    def position(self) -> Position:
        return tuple(self._path)

    @property
    def has_ended_model(self) -> bool:
        """As opposed to a loop's body."""
        return self.node is None and len(self._blocks) == 1

    def advance(self) -> None:
        self._path[-1] += 1
        self._leave_ended_branches()

    def enter(self, branch: Graph) -> None:
        assert self.node is not None
        number = next(n for n, graph in enumerate(self.node.subgraphs) if graph is branch)
        self._blocks.append(self._blocks[-1].child(self._path[-1], number))
        self._path += [number, 0]
        self._leave_ended_branches()

    def _leave_ended_branches(self) -> None:
        while self.node is None and self._blocks[-1].is_branch:
            del self._blocks[-1], self._path[-2:]
            self._path[-1] += 1

    def needs(self, name: str) -> bool:
        """Whether this node, a later one or the caller reads the value."""
        for depth in reversed(range(len(self._blocks))):
            is_inside = depth < len(self._blocks) - 1
            if self._blocks[depth].last_read.get(name, -1) >= self._path[2 * depth] + is_inside:
                return True
            if not self._blocks[depth].is_branch:
                break
        return False
