"""Rewrites a decoder into a graph that takes new tokens and gives the next one.

The mask and the positions then follow from one number, only the last token gets logits, and the caches
leave the inputs and outputs for slots in which they grow. A run asks for TOKEN; or it feeds TEXT and RULES
too, and asks for FILTERED and LONGER_TEXT.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clinfer.generation.decoder import Cache, Decoder
from clinfer.ir.graph import ENGINE_DOMAIN, Graph, Node, Port

LENGTH, SETTINGS, SEED, TOKEN = (f"generation:{name}" for name in ("past", "settings", "seed", "token"))
TEXT, RULES, FILTERED, LONGER_TEXT = (
    f"generation:{name}" for name in ("text", "rules", "filtered", "longer")
)
VERSIONS = "generation:versions"  # of the states of fixed size: that which is read, and that which is written
TOTAL, _LAST, LOGITS = (f"generation:{name}" for name in ("total", "last", "logits"))
_HEADS = (
    "MatMul",
    "MatMulNBits",
    "MatMulBnb4",
    "MatMulBlockQuantizedFp4Weight",
    "MatMulBlockQuantizedFp8Weight",
)
_ROW_BY_ROW = ("Identity", "Cast", "Tanh", "Add", "Sub", "Mul", "Div")


def added_node(op: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: object) -> Node:
    return Node(op, f"generation:{op}", tuple(inputs), tuple(outputs), 1, attributes, ENGINE_DOMAIN)


def _with_last_logits_only(graph: Graph, logits: str) -> list[Node]:
    """A prompt's other logits would take a fifth of a small model's work, and most of its memory."""
    nodes, makers = list(graph.nodes), {name: node for node in graph.nodes for name in node.outputs}
    readers = Counter(name for node in nodes for name in node.reads)
    stored = {
        n.outputs[0]: n.attributes["value"] for n in nodes if n.op == "Constant" and "value" in n.attributes
    }
    same_in_each_row = {name for name, array in (stored | graph.initializers).items() if array.ndim < 2}
    name = logits
    while (node := makers.get(name)) and readers[name] == (name != logits):
        if node.op in _HEADS:
            at = next(index for index, other in enumerate(nodes) if other is node)
            head = replace(node, inputs=(_LAST, *node.inputs[1:]))
            return [*nodes[:at], added_node("LastRow", node.inputs[:1], [_LAST]), head, *nodes[at + 1 :]]
        varying = [read for read in node.inputs if read not in same_in_each_row]
        if node.op not in _ROW_BY_ROW or node.domain or len(varying) != 1:
            break
        name = varying[0]
    return nodes


def _without_sliding(node: Node, pasts: set[str]) -> Node:
    """A slot shows a past of the whole text's length, however it keeps it."""
    if node.attributes.get("sliding_window_cache") and pasts.intersection(node.inputs):
        return replace(node, attributes=node.attributes | {"sliding_window_cache": 0})
    return node


def stepping_inputs(decoder: Decoder, in_place: Sequence[Cache]) -> tuple[Port, ...]:
    return (
        replace(decoder.tokens, shape=(1, "tokens")),
        Port(LENGTH, np.dtype(np.int32), ()),
        Port(SETTINGS, np.dtype(np.float32), (4,)),
        Port(SEED, np.dtype(np.int32), (2,)),
        Port(TEXT, np.dtype(np.int32), ("text",)),
        Port(RULES, np.dtype(np.int32), ("rules",)),
        *[Port(VERSIONS, np.dtype(np.int32), (2,))] * any(cache.axis is None for cache in in_place),
        *(cache.past for cache in decoder.caches if cache not in in_place),
    )


def stepping_graph(graph: Graph, decoder: Decoder, in_place: Sequence[Cache]) -> Graph:
    """The caches that are not `in_place` stay inputs and outputs."""

    def typed(port: Port) -> str:
        assert port.dtype is not None
        return port.dtype.name

    lengths = (decoder.tokens.name, LENGTH)
    made = {"Mask": decoder.mask, "Positions": decoder.positions, "CachePositions": decoder.cache_positions}
    nodes = [added_node("Total", lengths, [TOTAL])]
    for op, port in made.items():
        if port:
            streams = {"streams": decoder.position_streams} if port is decoder.positions else {}
            nodes.append(added_node(op, lengths, [port.name], dtype=typed(port), **streams))
    if decoder.branch:
        nodes.append(
            added_node("HasPast", [LENGTH], [decoder.branch.name], rank=len(decoder.branch.shape or ()))
        )
    for cache in in_place:
        past = cache.past
        form = {"slot": past.name, "shape": cache.empty_shape, "dtype": typed(past)}
        if cache.axis is None:
            nodes.append(added_node("FixedPast", [LENGTH, VERSIONS], [past.name], **form))
        else:
            ring = {} if cache.ring is None else {"ring": cache.ring}
            nodes.append(added_node("Past", [LENGTH], [past.name], axis=cache.axis, **form, **ring))
    pasts = {cache.past.name for cache in in_place}
    own = [_without_sliding(node, pasts) for node in _with_last_logits_only(graph, decoder.logits)]
    nodes += decoder.long_rope.added_to(own, TOTAL) if decoder.long_rope else own
    presents, slots = [cache.present for cache in in_place], tuple(cache.past.name for cache in in_place)
    nodes.append(added_node("Present", [decoder.logits, TOTAL, *presents], [LOGITS], slots=slots))
    for token, filters in ((TOKEN, ()), (FILTERED, (TEXT, RULES))):
        inputs = [LOGITS, SETTINGS, SEED, TOTAL, *filters]
        nodes.append(added_node("Sample", inputs, [token], dtype=typed(decoder.tokens)))
    nodes.append(added_node("Append", [TEXT, FILTERED], [LONGER_TEXT]))
    passed = {cache.present for cache in decoder.caches if cache not in in_place}
    outputs = (
        *(Port(token, decoder.tokens.dtype, (1, 1)) for token in (TOKEN, FILTERED)),
        Port(LONGER_TEXT, np.dtype(np.int32), (None,)),
        *(port for port in graph.outputs if port.name in passed),
    )
    return replace(graph, nodes=tuple(nodes), inputs=stepping_inputs(decoder, in_place), outputs=outputs)
