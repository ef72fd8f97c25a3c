"""Notices that a Loop's condition will never change, long before the limit on trips is reached."""

from collections.abc import Sequence

from clinfer.ir.builder import Builder
from clinfer.ir.graph import Graph, all_nodes
from clinfer.ir.tensor import Tensor
from clinfer.ir.values import Item

_RANDOM = ("Random", "Bernoulli", "Multinomial")  # how their names begin
_LONGEST_CYCLE, _FIRST_LOOK = 4, 64  # trips
_MOST_ELEMENTS = 1 << 16


def _steering_state(body: Graph) -> list[int] | None:
    """The state that alone decides all later conditions; None if the counter or chance has a say."""
    makers = {name: node for node in body.nodes for name in node.outputs}
    updates = {port.name: result.name for port, result in zip(body.inputs[2:], body.outputs[1:])}
    seen, waiting = set[str](), [body.outputs[0].name]
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if node := makers.get(name):
            inner = (part for graph in node.subgraphs for part in (*graph.nodes, *all_nodes(graph)))
            if any(part.op.startswith(_RANDOM) for part in (node, *inner)):
                return None
            waiting += node.reads
        elif name in updates:
            waiting.append(updates[name])
    if body.inputs[0].name in seen:
        return None
    return [place for place, port in enumerate(body.inputs[2:]) if port.name in seen]


class Repetition:
    """Looks at the state for a few trips after each power of two, so a long loop pays next to nothing."""

    def __init__(self, g: Builder, body: Graph) -> None:
        self._g, self._places = g, _steering_state(body)
        self._earlier: object = None

    def is_endless(self, trip: int, state: Sequence[Item]) -> bool:
        """Asked before each trip, while the condition holds."""
        if not self._places:
            return self._places is not None and trip == 1
        if trip < _FIRST_LOOK or (since := trip - (1 << trip.bit_length() - 1)) > _LONGEST_CYCLE:
            return False
        tensors = [x for x in map(state.__getitem__, self._places) if isinstance(x, Tensor)]
        if len(tensors) < len(self._places) or any(
            x.size > _MOST_ELEMENTS or x.dtype.hasobject for x in tensors
        ):
            return False
        now = [(trip - since, x.shape, x.dtype, self._g.value(x).tobytes()) for x in tensors]
        if not since:
            self._earlier = now
        return since > 0 and now == self._earlier
