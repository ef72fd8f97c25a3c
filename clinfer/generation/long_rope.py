"""Gives LongRoPE's switch to the graphs that lack it, from what their folders say.

For some providers the builder joins both rotary tables, and leaves the choice to an option. An export that
was traced on a short text, as optimum's is, has only the short frequencies.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from clinfer.ir.graph import ENGINE_DOMAIN, Graph, Node


@dataclass(frozen=True)
class LongRope:
    limit: int  # the longest short text
    constants: tuple[str, ...]  # the joined tables, or the short frequencies
    frequencies: tuple[float, ...] = ()  # the long ones, unless the tables hold them

    def added_to(self, nodes: Sequence[Node], length: str) -> Iterator[Node]:
        """`length` names the number of past and new tokens."""
        chosen: dict[str, str] = {}
        for node in nodes:
            for name in (name for name in node.inputs if name in self.constants and name not in chosen):
                chosen[name] = f"generation:{name} for this length"
                form = {"limit": self.limit, "frequencies": self.frequencies}
                yield Node("LongRope", chosen[name], (name, length), (chosen[name],), 1, form, ENGINE_DOMAIN)
            yield replace(node, inputs=tuple(chosen.get(name, name) for name in node.inputs))


def of_joined_tables(graph: Graph, limit: int) -> LongRope | None:
    """The option counts only in an attention that numbers the positions itself."""
    attentions = (n for n in graph.nodes if n.op == "GroupQueryAttention" and not any(n.inputs[9:10]))
    tables = sorted({name for node in attentions for name in node.inputs[7:9] if name})
    return LongRope(limit, tuple(tables)) if tables else None


def of_factors(
    graph: Graph, limit: int, base: float, short: Sequence[float], long: Sequence[float]
) -> LongRope | None:
    """None if the graph holds no such short frequencies."""
    powers = np.float32(base) ** (np.arange(len(short), dtype=np.float32) / len(short))
    before, after = (1 / (np.array(factors, np.float32) * powers) for factors in (short, long))
    stored = {n.outputs[0]: n.attributes.get("value") for n in graph.nodes if n.op == "Constant"}
    names = [
        name
        for name, array in (stored | graph.initializers).items()
        if array is not None and array.size == before.size and array.dtype.kind == "f"
        if np.allclose(array.ravel(), before, rtol=2e-3, atol=1e-7)  # they may be halves
    ]
    is_nested = any(name in n.reads and name not in n.inputs for n in graph.nodes for name in names)
    return LongRope(limit, tuple(names), tuple(after.tolist())) if names and not is_nested else None
