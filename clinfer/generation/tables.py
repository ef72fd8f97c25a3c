"""How large the indices that a model takes may be, judged by the tables that they index."""

from clinfer.generation.decoder import Decoder
from clinfer.ir.graph import Graph, Node, all_nodes

_KEEP_VALUES = (
    "Identity",
    "Cast",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Slice",
    "Expand",
)
_AXIS_ATTRIBUTES = {"Gather": "axis", "GatherBlockQuantized": "gather_axis"}


def _lookups(node: Node) -> list[tuple[int, int, int]]:
    """For each table that the node indexes: its input, the input with the indices, and the table's axis."""
    if node.op in _AXIS_ATTRIBUTES:
        return [(0, 1, node.attributes.get(_AXIS_ATTRIBUTES[node.op], 0))]
    if node.op == "RotaryEmbedding":
        return [(2, 1, 0) if node.domain else (1, 3, 0)]
    return [(2, 0, 0), (4, 1, 0), (3, 8, 0)] if node.op == "EmbedLayerNormalization" else []


def index_limits(graph: Graph) -> dict[str, int]:
    """For each input that indexes tables of weights, the length of the shortest."""
    origin = {port.name: port.name for port in graph.inputs}
    tables = {name: array.shape for name, array in graph.initializers.items()}
    limits: dict[str, int] = {}
    for node in all_nodes(graph):
        inputs = dict(enumerate(node.inputs))
        if node.op in _KEEP_VALUES and inputs.get(0) in origin:
            origin[node.outputs[0]] = origin[inputs[0]]
        elif node.op in ("DequantizeLinear", "Cast", "Identity") and inputs.get(0) in tables:
            tables[node.outputs[0]] = tables[inputs[0]]
        for table, indices, axis in _lookups(node):
            shape, fed = tables.get(inputs.get(table, ""), ()), origin.get(inputs.get(indices, ""), "")
            if fed and -len(shape) <= axis < len(shape):
                length: int = shape[axis]
                limits[fed] = min(length, limits.get(fed, length))
    return limits


def vocabulary(graph: Graph, decoder: Decoder) -> int | None:
    """How many token ids the model takes."""
    shape = next(port.shape for port in graph.outputs if port.name == decoder.logits)
    scored = shape[-1] if shape and isinstance(shape[-1], int) else None
    return index_limits(graph).get(decoder.tokens.name, scored)


def longest_text(graph: Graph, decoder: Decoder, stated: int | None = None) -> int | None:
    """The most tokens that the model has positions for, and no more than `stated`."""
    limits = index_limits(graph)
    lengths = [
        stated,
        *(limits.get(port.name) for port in (decoder.positions, decoder.cache_positions) if port),
    ]
    for node in all_nodes(graph):
        if node.op == "GroupQueryAttention" and len(node.inputs) > 7 and node.inputs[7] in graph.initializers:
            lengths += graph.initializers[node.inputs[7]].shape[:1]  # the rotary cosines
    return min(filter(None, lengths), default=None)
