"""Restates 8-bit products so that ONNX Runtime computes them exactly.

On x86 without VNNI it adds pairs of unsigned-by-signed products in 16 bits, which saturate. Moving one side
and its zero point by 128 gives both sides one type, and leaves every difference as it was.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from clinfer.loader.model import subgraphs_of

# The inputs that are the right side and its zero point. The left side comes first.
_RIGHT_SIDES = {
    "MatMulInteger": (1, 3),
    "ConvInteger": (1, 3),
    "QLinearMatMul": (3, 5),
    "QLinearConv": (3, 5),
}


def _has_product(graph: onnx.GraphProto) -> bool:
    return any(
        node.op_type in _RIGHT_SIDES or any(map(_has_product, subgraphs_of(node))) for node in graph.node
    )


def _constant(name: str, value: int) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value, np.int32)))


def _move_right_side(node: onnx.NodeProto, to: int) -> Iterator[onnx.NodeProto]:
    """The nodes to put before `node`, whose inputs now name their results."""
    prefix, places = f"{node.output[0]}/same_signs", _RIGHT_SIDES[node.op_type]
    shift = f"{prefix}/shift"
    yield _constant(shift, 128 if to == TensorProto.UINT8 else -128)
    node.input.extend([""] * (places[1] + 1 - len(node.input)))
    for place in places:
        wide, moved, narrow = (f"{prefix}/{step}{place}" for step in ("wide", "moved", "narrow"))
        if node.input[place]:
            yield helper.make_node("Cast", [node.input[place]], [wide], to=TensorProto.INT32)
        else:
            yield _constant(wide, 0)
        yield helper.make_node("Add", [wide, shift], [moved])
        yield helper.make_node("Cast", [moved], [narrow], to=to)
        node.input[place] = narrow


def _restate(graph: onnx.GraphProto, typed: onnx.GraphProto, outer: Mapping[str, int]) -> None:
    types = dict(outer)
    types |= {v.name: v.type.tensor_type.elem_type for v in (*typed.input, *typed.value_info, *typed.output)}
    types |= {tensor.name: tensor.data_type for tensor in typed.initializer}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        for inner, typed_inner in zip(subgraphs_of(node), subgraphs_of(typed.node[index])):
            _restate(inner, typed_inner, types)
        if node.op_type in _RIGHT_SIDES and not node.domain:
            left, right = (types.get(node.input[place]) for place in (0, _RIGHT_SIDES[node.op_type][0]))
            if left and {left, right} == {TensorProto.INT8, TensorProto.UINT8}:
                for added in reversed(list(_move_right_side(node, left))):
                    graph.node.insert(index, added)


def give_same_signs(model: onnx.ModelProto) -> None:
    if _has_product(model.graph):
        _restate(model.graph, onnx.shape_inference.infer_shapes(model).graph, {})
