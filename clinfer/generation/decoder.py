"""Finds the parts of a model that predicts the next token, from names and shapes alone."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from clinfer.engine.feeds import shape_text
from clinfer.errors import ModelError
from clinfer.generation.head_sizes import HeadSizes
from clinfer.generation.long_rope import LongRope
from clinfer.ir.graph import Graph, Node, Port, all_nodes

_TOKEN_NAMES = ("input_ids", "token_ids", "tokens", "ids")
_PRESENT_SPELLINGS = (("past_key_values", "present"), ("past", "present"), ("past", "new_past"))
_WORDS_FOR_LENGTH = ("seq", "past", "len", "token")
_ATTENTIONS = ("Softmax", "Attention", "QAttention", "MultiHeadAttention")
_ORDERINGS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
SPARE_ROWS = 32  # in a ring beyond its window, so that it can go back to a stop token


@dataclass(frozen=True)
class Cache:
    """An input that takes what an output held after the tokens so far."""

    past: Port
    present: str
    empty_shape: tuple[int, ...]  # for a batch of 1, with 0 on the token axis, or a sliding buffer's rows
    axis: int | None  # of the tokens; None for a state of fixed size, which starts as zeros
    ring: int | None = None  # if its attention may lay it out as it likes: the rows to keep, or 0 for all


@dataclass(frozen=True)
class Decoder:
    tokens: Port  # [batch, new tokens]; some exports fix the second size at 1
    mask: Port | None  # [batch, past and new tokens]
    positions: Port | None  # [batch, new tokens]
    cache_positions: Port | None  # [new tokens]
    branch: Port | None  # whether there is a past
    logits: str  # [batch, new tokens, vocabulary]; with a cache, perhaps of the last token only
    caches: tuple[Cache, ...]  # with none, each run takes the whole text
    long_rope: LongRope | None = None  # what the graph lacks, and only its folder tells

    @property
    def takes_one_token(self) -> bool:
        return bool(self.tokens.shape and self.tokens.shape[-1] == 1)

    @property
    def position_streams(self) -> int:
        """The size of a first axis of `positions`, as for time, height and width; else 0."""
        shape = self.positions.shape if self.positions else None
        return shape[0] if shape and len(shape) == 3 and isinstance(shape[0], int) else 0


def find_decoder(graph: Graph) -> Decoder:
    """Raises a ModelError that says why the model is no decoder."""
    waiting = {port.name: port for port in graph.inputs if port.name not in graph.initializers}
    if half := next((name for name in waiting if "encoder" in name or "decoder_input" in name), None):
        raise _refusal(f"it takes {half!r}, so it belongs to an encoder-decoder model")
    if "block_table" in waiting:
        raise _refusal("its cache is in pages: build it without use_paged_attention")
    tokens = next((waiting.pop(name) for name in _TOKEN_NAMES if name in waiting), None)
    if tokens is None and "inputs_embeds" in waiting:
        raise _refusal("it takes 'inputs_embeds', which another model must make from the tokens")
    if tokens is None:
        raise _refusal(f"it has no input 'input_ids', only {list(waiting)[:4]}")
    outputs = {port.name: port for port in graph.outputs}
    pairs = [
        (waiting.pop(name), outputs[present])
        for name in list(waiting)
        if (present := _present_name(name, outputs))
    ]
    logits = _logits(graph, bool(pairs))
    if not pairs and _looks_ahead(graph):
        raise _refusal("its attention has no causal mask, as in an encoder or a masked language model")
    heads, rings = HeadSizes(graph), _rings(graph)
    decoder = Decoder(
        tokens,
        waiting.pop("attention_mask", None),
        waiting.pop("position_ids", None),
        waiting.pop("cache_position", None),
        waiting.pop("use_cache_branch", None),
        logits,
        tuple(
            replace(_cache(graph, heads, tokens, past, present), ring=rings.get(past.name))
            for past, present in pairs
        ),
    )
    if unknown := next((port for port in waiting.values() if port.containers[:1] != ("optional",)), None):
        raise _refusal(f"clinfer does not know what to give its input {unknown.name!r}")
    _check_ports(decoder)
    return decoder


def scales_rows_together(graph: Graph) -> bool:
    """Whether a token's result depends on which others share its step."""
    return any(node.op.startswith("DynamicQuantize") for node in all_nodes(graph))


def _refusal(reason: str) -> ModelError:
    return ModelError(f"the model is no decoder that can generate text: {reason}")


def _present_name(past: str, outputs: dict[str, Port]) -> str | None:
    spellings = (past.replace(old, new, 1) for old, new in _PRESENT_SPELLINGS if old in past)
    return next((name for name in spellings if name in outputs), None)


def _logits(graph: Graph, has_cache: bool) -> str:
    named = [port for port in graph.outputs if "logits" in port.name]
    if not named:
        names = [port.name for port in graph.outputs[:4]]
        raise _refusal(f"it has no output 'logits', only {names}, as an encoder or an embedding model does")
    port = min(named, key=lambda port: port.name != "logits")
    if port.shape is not None and len(port.shape) not in ((2, 3) if has_cache else (3,)):
        raise _refusal(f"{port.name!r} has the shape {shape_text(port.shape)}, not one row for each token")
    return port.name


def _check_ports(decoder: Decoder) -> None:
    ranks = ((decoder.tokens, 2), (decoder.mask, 2), (decoder.positions, 2), (decoder.cache_positions, 1))
    for port, rank in ranks:
        if port is None:
            continue
        if port.containers or port.dtype is None or (port is not decoder.mask and port.dtype.kind != "i"):
            raise _refusal(f"its input {port.name!r} is no tensor of integers")
        if port.shape is None:
            continue
        shape = f"{port.name!r} has the shape {shape_text(port.shape)}"
        if len(port.shape) != rank + (port is decoder.positions and decoder.position_streams > 0):
            raise _refusal(f"{shape}, and should have {rank} axes")
        if rank == 2 and isinstance(port.shape[-2], int) and port.shape[-2] != 1:
            raise _refusal(f"{shape}: export it for a batch of 1, or of any size")
        takes_one_token = port.shape[-1] == 1 and decoder.caches and port is not decoder.mask
        if isinstance(port.shape[-1], int) and not takes_one_token:
            raise _refusal(f"{shape}: export it for text of any length")


def _cache(graph: Graph, heads: HeadSizes, tokens: Port, past: Port, present: Port) -> Cache:
    if past.shape is None or past.dtype is None or past.containers:
        raise _refusal(f"it gives its input {past.name!r} no tensor shape, so an empty cache cannot be made")
    sizes = dict(enumerate(past.shape))
    free = [axis for axis, size in sizes.items() if not isinstance(size, int)]
    batch_symbol = tokens.shape[0] if tokens.shape else None
    batch = next((axis for axis in free if batch_symbol and sizes[axis] == batch_symbol), None)
    if batch is None:
        batch = int(len(sizes) == 5 and sizes[0] == 2)  # keys and values may be stacked before it
    if batch in free and "head" not in str(sizes[batch]):
        free.remove(batch)
        sizes[batch] = 1
    later = present.shape if present.shape and len(present.shape) == len(sizes) else past.shape

    def likeness_to_tokens(axis: int) -> tuple[bool, bool, bool]:
        is_named = any(word in str(sizes[axis]).lower() for word in _WORDS_FOR_LENGTH)
        return is_named, later[axis] != sizes[axis], axis == len(sizes) - 2

    axis = max(free, key=likeness_to_tokens, default=None)
    if axis is not None:
        free.remove(axis)
        readers = (
            n for n in graph.nodes if n.attributes.get("sliding_window_cache") and past.name in n.inputs
        )
        sizes[axis] = max((n.attributes.get("local_window_size", 0) for n in readers), default=0)
    elif any(isinstance(size, int) and size != sizes[at] for at, size in enumerate(later)):
        raise _refusal(f"{past.name!r} has a fixed length: export it for a past of any length")
    for unknown in free:
        sizes[unknown] = heads.of(past.name).get(unknown) if len(sizes) == 4 else None
    shape = tuple(size for size in sizes.values() if isinstance(size, int))
    if len(shape) < len(sizes):
        raise _refusal(f"the heads of {past.name!r}, of shape {shape_text(past.shape)}, have no known size")
    return Cache(past, present.name, shape, axis)


def _rings(graph: Graph) -> dict[str, int]:
    """`Cache.ring` of the pasts that gain by it: those of an attention with a window or a sink."""
    readers, rings = Counter(name for node in graph.nodes for name in node.reads), dict[str, int]()
    for node in (node for node in graph.nodes if node.op == "GroupQueryAttention"):
        inputs, window = dict(enumerate(node.inputs)), max(node.attributes.get("local_window_size", 0), 0)
        is_private = all(readers[x] == 1 for x in node.inputs[3:5]) and not any(
            readers[x] for x in node.outputs[1:]
        )
        counts_keys = inputs.get(10) or any(node.outputs[3:])  # a bias or the scores, with a column for each
        has_sink = inputs.get(11) or node.attributes.get("smooth_softmax") == 1
        if is_private and not counts_keys and (window or has_sink):
            rings |= dict.fromkeys(node.inputs[3:5], window + SPARE_ROWS if 0 < window < 2**24 else 0)
    return rings


def _looks_ahead(graph: Graph) -> bool:
    """Whether tokens attend to each other, and nothing seems to hide the later ones."""
    nodes = list(all_nodes(graph))
    return any(node.op in _ATTENTIONS for node in nodes) and not any(_causal_signs(graph, nodes))


def _causal_signs(graph: Graph, nodes: list[Node]) -> Iterator[bool]:
    shapes = {name: array.shape for name, array in graph.initializers.items()}
    counting = {"position_ids", "cache_position"}  # values that follow from the tokens' places
    for node in nodes:
        if node.op == "Constant" and "value" in node.attributes:
            shapes[node.outputs[0]] = node.attributes["value"].shape
        if node.op in ("Range", "CumSum") or (node.op != "Shape" and counting.intersection(node.inputs)):
            counting.update(filter(None, node.outputs))
        yield node.op in ("Trilu", "GroupQueryAttention")
        yield bool(node.attributes.get("is_causal") or node.attributes.get("unidirectional"))
        yield node.op in _ORDERINGS and counting.issuperset(node.inputs)
        if node.op == "Slice" and len(stored := shapes.get(node.inputs[0], ())) >= 2:
            yield stored[-1] == stored[-2] and prod(stored[:-2]) == 1  # a triangle, cut to the text's length
