"""Has a decode step read float32 weights as halves, wherever that changes no bit of them.

Many checkpoints, Whisper's among them, were saved in float16 and exported in float32. A step does little
but read its weights, so this nearly halves its time.
"""

from dataclasses import replace

import numpy as np

from clinfer.generation.decode_step import added_node
from clinfer.ir.graph import Graph, Node

_FEWEST_WEIGHTS = 1 << 12


def narrowed(graph: Graph, with_products: bool) -> Graph:
    """It reads no array's values: lowering decides for each."""
    stored = graph.initializers.items()
    weights = {
        name for name, x in stored if x.dtype == np.float32 and x.ndim == 2 and x.size >= _FEWEST_WEIGHTS
    }
    nodes: list[Node] = []
    for node in graph.nodes:
        op, result = "" if node.domain else node.op, node.outputs[0]
        narrow, rows = f"narrow:{result}", f"narrow rows:{result}"
        if op in ("Identity", "Transpose") and node.inputs[0] in weights:
            weights.add(result)
        if op == "MatMul" and with_products and node.inputs[1] in weights:
            product = added_node("MixedMatMul", [node.inputs[0], narrow], node.outputs)
            nodes += [added_node("Narrow", node.inputs[1:], [narrow]), replace(product, name=node.name)]
        elif op == "Gather" and node.inputs[0] in weights:
            nodes.append(added_node("Narrow", node.inputs[:1], [narrow]))
            nodes.append(replace(node, inputs=(narrow, node.inputs[1]), outputs=(rows,)))
            nodes.append(Node("Cast", node.name, (rows,), node.outputs, 13, {"to": 1}))
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
