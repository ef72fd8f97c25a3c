"""Finds the size of a cache's heads where the model leaves it a symbol, as the builder does."""

from clinfer.ir.graph import Graph, Node

_EXTEND_A_CACHE = ("GroupQueryAttention", "SparseAttention", "Concat")
_KEEP_THE_LAST_AXIS = (
    *("Identity", "Cast", "Add", "Mul", "Clip", "RotaryEmbedding", "MRotaryEmbedding", "DequantizeLinear"),
    *("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization"),
)


class HeadSizes:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._makers = {name: node for node in graph.nodes for name in node.outputs}
        constants = (node for node in graph.nodes if node.op == "Constant" and "value" in node.attributes)
        self._arrays = {node.outputs[0]: node.attributes["value"] for node in constants} | graph.initializers

    def _last_size(self, name: str) -> int | None:
        while (node := self._makers.get(name)) and node.op in _KEEP_THE_LAST_AXIS:
            is_second = node.op in ("Add", "Mul") and node.inputs[0] in self._arrays
            name = node.inputs[-1 if is_second else 0]
        if name in self._arrays:
            return next(reversed(self._arrays[name].shape), None)
        return self._made_size(node, name) if node else None

    def _made_size(self, node: Node, name: str) -> int | None:
        second = node.inputs[1] if len(node.inputs) > 1 else ""
        if node.op in ("MatMulNBits", "MatMulBnb4"):
            return node.attributes.get("N")
        if node.op.startswith("MatMulBlockQuantized") and second in self._arrays:
            return next(iter(self._arrays[second].shape), None)
        if node.op == "MatMul":
            return self._last_size(second)
        if node.op == "Transpose" and (order := node.attributes.get("perm")) and order[-1] == len(order) - 1:
            return self._last_size(node.inputs[0])
        sizes = self._arrays.get(second)
        if sizes is None or sizes.ndim != 1 or not sizes.size:
            return None
        if node.op == "Split" and node.attributes.get("axis") in (-1, 2) and sizes.size == len(node.outputs):
            return int(sizes[node.outputs.index(name)])
        return int(sizes[-1]) if node.op == "Reshape" and sizes[-1] > 0 else None

    def of(self, past: str) -> dict[int, int]:
        """By axis of the cache, the number and the size of its heads, as far as its reader tells."""
        readers = (n for n in self._graph.nodes if n.op in _EXTEND_A_CACHE and past in n.inputs)
        if (node := next(readers, None)) is None:
            return {}
        if node.op == "Concat":
            return {3: size} if (size := self._last_size(node.inputs[-1])) else {}
        heads, shared = node.attributes.get("num_heads", 0), node.attributes.get("kv_num_heads", 0)
        # If the key is omitted, the first input holds the queries, keys and values.
        counts = (heads, shared, shared) if any(node.inputs[1:2]) else (heads + 2 * shared,)
        widths = ((self._last_size(name), count) for name, count in zip(node.inputs, counts))
        size = next((width // count for width, count in widths if width and count), None)
        if size is None:
            return {1: shared}
        return {1: shared, 3: size // 2 if node.attributes.get("kv_cache_bit_width") == 4 else size}
