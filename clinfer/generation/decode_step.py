"""Rewrites a decoder into a graph that takes new tokens and gives the next one.

The mask and the positions then follow from one number, only the last token gets logits, and the caches
leave the inputs and outputs for slots in which they grow. A run asks for LAST_LOGITS; or it feeds SETTINGS
and SEED too, and asks for TOKEN. A paged step takes several texts, of which LENGTH is the longest past.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clinfer.generation.decoder import Cache, Decoder
from clinfer.generation.pages import PAGE
from clinfer.ir.graph import ENGINE_DOMAIN, Graph, Node, Port

LENGTH, SETTINGS, SEED, RULES, TOKEN, LAST_LOGITS = (
    f"generation:{name}" for name in ("past", "settings", "seed", "rules", "token", "last logits")
)
TEXTS, GUESSED, FILTERED_GUESSED = (f"generation:{name}" for name in ("texts", "guessed", "filtered guessed"))
BEHIND = "generation:behind"  # of a step that checks a guess: how many of its tokens follow each
PADDING = "generation:padding"  # how much shorter than the longest each text is
PAGES, STATES = "generation:pages", "generation:states"  # of each text: its pages, and its versions' rows
POOLS = "generation:pools"  # how many rows the slots of tokens have, and those of fixed states
VERSIONS = "generation:versions"  # of the states of fixed size: that which is read, and that which is written
TOTAL, _LAST, LOGITS, _TABLE = (f"generation:{name}" for name in ("total", "last", "logits", "table"))
_INT32 = np.dtype(np.int32)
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


def rows_port(name: str, *row: int | str, dtype: type[np.generic] = np.int32) -> Port:
    return Port(name, np.dtype(dtype), ("sequences", *row))


def stepping_inputs(decoder: Decoder, in_place: Sequence[Cache], is_paged: bool = False) -> tuple[Port, ...]:
    """A run need not feed those that it has no use for."""
    paging = (rows_port(PADDING), rows_port(PAGES, "pages"), rows_port(STATES, 3), Port(POOLS, _INT32, (2,)))
    return (
        replace(decoder.tokens, shape=("sequences" if is_paged else 1, "tokens")),
        Port(LENGTH, _INT32, ()),
        Port(SETTINGS, np.dtype(np.float32), (1, 4)),
        Port(SEED, _INT32, (1, 2)),
        *[Port(VERSIONS, _INT32, (2,))] * any(cache.axis is None for cache in in_place),
        *(paging if is_paged else ()),
        *(cache.past for cache in decoder.caches if cache not in in_place),
    )


def _typed(port: Port) -> str:
    assert port.dtype is not None
    return port.dtype.name


def _opening(cache: Cache, is_paged: bool) -> Node:
    name = cache.past.name
    form = {"slot": name, "shape": cache.empty_shape, "dtype": _typed(cache.past)}
    if cache.axis is None and is_paged:
        return added_node("PagedFixedPast", [STATES, VERSIONS, POOLS], [name], **form)
    if cache.axis is None:
        return added_node("FixedPast", [LENGTH, VERSIONS], [name], **form)
    if is_paged:
        return added_node("PagedPast", [LENGTH, _TABLE, PADDING, POOLS], [name], axis=cache.axis, **form)
    ring = {} if cache.ring is None else {"ring": cache.ring}
    return added_node("Past", [LENGTH], [name], axis=cache.axis, **form, **ring)


def stepping_graph(
    graph: Graph, decoder: Decoder, in_place: Sequence[Cache], is_paged: bool = False
) -> Graph:
    """The caches that are not `in_place` stay inputs and outputs."""
    lengths = (decoder.tokens.name, LENGTH)
    padded = (*lengths, PADDING) if is_paged else lengths
    nodes = [added_node("Total", lengths, [TOTAL])]
    if port := decoder.mask:
        nodes.append(added_node("Mask", padded, [port.name], dtype=_typed(port)))
    if port := decoder.positions:
        streams = decoder.position_streams
        nodes.append(added_node("Positions", padded, [port.name], dtype=_typed(port), streams=streams))
    if port := decoder.cache_positions:
        nodes.append(added_node("CachePositions", lengths, [port.name], dtype=_typed(port)))
    if port := decoder.branch:
        nodes.append(added_node("HasPast", [LENGTH], [port.name], rank=len(port.shape or ())))
    if is_paged:
        nodes.append(added_node("RowTable", [*padded, PAGES], [_TABLE], page=PAGE))
    nodes += [_opening(cache, is_paged) for cache in in_place]
    pasts = {cache.past.name for cache in in_place}
    own = [_without_sliding(node, pasts) for node in _with_last_logits_only(graph, decoder.logits)]
    nodes += decoder.long_rope.added_to(own, TOTAL) if decoder.long_rope else own
    presents, slots = [cache.present for cache in in_place], tuple(cache.past.name for cache in in_place)
    nodes += [
        added_node("Present", [decoder.logits, TOTAL, *presents], [LOGITS], slots=slots),
        added_node("LastTokens", [LOGITS], [LAST_LOGITS]),
        added_node("Sample", [LAST_LOGITS, SETTINGS, SEED, TOTAL], [TOKEN], dtype=_typed(decoder.tokens)),
    ]
    passed = {cache.present for cache in decoder.caches if cache not in in_place}
    outputs = (
        Port(TOKEN, decoder.tokens.dtype, (1, 1)),
        Port(LAST_LOGITS, None, None),
        *(port for port in graph.outputs if port.name in passed),
    )
    inputs = stepping_inputs(decoder, in_place, is_paged)
    return replace(graph, nodes=tuple(nodes), inputs=inputs, outputs=outputs)


def guess_inputs() -> tuple[Port, ...]:
    """With a row for each token of the step."""
    types = {SETTINGS: np.dtype(np.float32)}
    rows: dict[str, tuple[int | str, ...]] = {
        SETTINGS: (4,),
        SEED: (2,),
        BEHIND: (),
        TEXTS: ("room",),
        RULES: ("rules",),
    }
    return tuple(Port(name, types.get(name, _INT32), ("tokens", *row)) for name, row in rows.items())


def checking_graph(step: Graph, decoder: Decoder) -> Graph:
    """A `stepping_graph` of one text that draws after each of its tokens: GUESSED, or FILTERED_GUESSED."""
    every, dtype = "generation:every", _typed(decoder.tokens)
    nodes = [
        Node("Identity", node.name, node.inputs, node.outputs, 13) if node.outputs == (_LAST,) else node
        for node in step.nodes
    ]
    drawing = [every, SETTINGS, SEED, TOTAL, BEHIND]
    nodes += [
        added_node("EveryToken", [LOGITS, decoder.tokens.name], [every]),
        added_node("Sample", drawing, [GUESSED], dtype=dtype),
        added_node("Sample", [*drawing, TEXTS, RULES], [FILTERED_GUESSED], dtype=dtype),
    ]
    inputs = {port.name: port for port in (*step.inputs, *guess_inputs())}
    outputs = tuple(Port(name, decoder.tokens.dtype, None) for name in (GUESSED, FILTERED_GUESSED))
    return replace(step, nodes=tuple(nodes), inputs=tuple(inputs.values()), outputs=outputs)
