"""Lowers a node that has to do with bfloat16 as one of float32, so that no operator knows the type."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clinfer.dtypes import dtype_named, is_bfloat16
from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.graph import CASTS, STEPPED_OPERATORS, Node
from clinfer.ir.tensor import DType, Tensor, Value, constant
from clinfer.ir.values import Item, Items, is_known
from clinfer.ops import bfloat16
from clinfer.ops.bfloat16 import UINT16
from clinfer.ops.registry import Operator

Operands = Sequence[Item | None]
Lower = Callable[[Operands, Mapping[str, Any]], Operands]  # of a node's inputs and attributes

_FLOAT32_CODE, _UINT16_CODE, _BFLOAT16_CODE = 1, 4, 16
RESULT_TYPES = ("to", "dtype", "output_dtype", "output_datatype")  # attributes
_STASH = "stash_type"

# A float32 result has the type that an attribute states, or else that of the first floating input. For
# these, each result has that of the input or attribute here, and the last entry serves for the rest.
TYPED_BY: dict[str, tuple[int | str, ...]] = {
    "Attention": (0, 0, 2, 0),
    "BatchNormalization": (0, 3),
    "CastLike": (1,),
    "GatedDeltaNet": (0, 6),
    "LayerNormalization": (0, _STASH),
    "LinearAttention": (0, 3),
    "OneHot": (2,),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1, _STASH),
    "SkipLayerNormalization": (0, _STASH, _STASH, 0),
    "SkipSimplifiedLayerNormalization": (0, _STASH, _STASH, 0),
}
# The standard operators whose floating inputs may differ in type.
MIXING = {*TYPED_BY, "Dropout", "GridSample", "Pow", "QuantizeLinear", "Resize", "Upsample"}

_GATHERS = {"Gather", "GatherElements", "GatherND"}
_READING_NO_ELEMENT = {"Constant", "If", "Shape", "Size", "SequenceConstruct", "SplitToSequence"}


def _dtype(item: object) -> DType | None:
    return getattr(item, "dtype", None)


def _has_bfloat16(item: object) -> bool:
    return (dtype := _dtype(item)) is not None and is_bfloat16(dtype)


def _has_float32(item: object) -> bool:
    return (dtype := _dtype(item)) is not None and dtype == ex.FLOAT32


def _names_bfloat16(name: str, value: object) -> bool:
    return name in (*RESULT_TYPES, _STASH) and isinstance(value, int) and value == _BFLOAT16_CODE


def needs_widening(node: Node, operator: Operator, inputs: Operands) -> bool:
    if node.op in _READING_NO_ELEMENT or node.domain == "ai.onnx.ml":  # that domain has no such type
        return False
    if operator.role in ("sequence", "loop") and node.op not in ("ConcatFromSequence", "SequenceEmpty"):
        return False
    return any(map(_has_bfloat16, (*inputs, *node.attributes.values()))) or any(
        _names_bfloat16(*attribute) for attribute in node.attributes.items()
    )


def _gives_bfloat16(node: Node, operator: Operator, inputs: Operands, place: int) -> bool:
    """Of a result that was lowered as float32."""
    if sources := TYPED_BY.get(node.op):
        source = sources[min(place, len(sources) - 1)]
        if isinstance(source, str):
            return _names_bfloat16(source, node.attributes.get(source))
        if source < len(inputs) and inputs[source] is not None:
            return _has_bfloat16(inputs[source])
    for name in operator.attributes.intersection(RESULT_TYPES):
        if code := node.attributes.get(name, operator.signature.parameters[name].default):
            return _names_bfloat16(name, code)
    floats = (x for x in (*inputs, *node.attributes.values()) if _has_bfloat16(x) or _has_float32(x))
    return _has_bfloat16(next(floats, None))


def _with_values(item: Item | None, dtype: DType, change: Callable[[Tensor], Tensor]) -> Item | None:
    if isinstance(item, Items):
        return Items(tuple(map(change, item.tensors)), dtype)
    return change(item) if isinstance(item, Tensor) else item


def _bit_cast(g: Builder, node: Node, x: Item | None, lower: Lower) -> Operands:
    """With uint16 in the place of bfloat16."""

    def recast(tensor: Item | None, dtype: DType) -> Tensor:
        assert isinstance(tensor, Tensor)
        if (data := tensor.value.data) is not None:
            return replace(
                tensor, value=replace(tensor.value, dtype=dtype, data=data.view(dtype), label=None)
            )
        return g.map(lambda v: ex.bitcast(v, dtype), tensor)

    if _has_bfloat16(x):
        x = recast(x, UINT16)
    if node.attributes["to"] != _BFLOAT16_CODE:
        return lower([x], node.attributes)
    return [recast(lower([x], {"to": _UINT16_CODE})[0], dtype_named("bfloat16"))]


def lower_widened(g: Builder, node: Node, operator: Operator, inputs: Operands, lower: Lower) -> Operands:
    if node.op == "BitCast":
        return _bit_cast(g, node, inputs[0], lower)
    is_mixed = any(map(_has_bfloat16, inputs)) and any(map(_has_float32, inputs))
    if is_mixed and not node.domain and node.op not in MIXING:
        raise ModelError("operands have different types, bfloat16 and float32")
    origins: dict[Value, Value] = {}  # of the widened values
    rounded: dict[Value, Value] = {}
    looks_up = node.op in _GATHERS and not all(x is None or is_known(x) for x in inputs)

    def widen(x: Tensor) -> Tensor:
        if operator.role in ("host", "random"):
            return constant(g.value(x), ex.FLOAT32)
        if looks_up and x.size and x.value.data is not None:
            wide = bfloat16.widened_on_device(g, x)
        else:
            wide = bfloat16.widened(g, x, may_be_unrounded=node.op not in CASTS | STEPPED_OPERATORS)
        origins[wide.value] = x.value
        return wide

    def narrow(y: Tensor) -> Tensor:
        if y.value not in rounded:
            rounded[y.value] = origins.get(y.value) or bfloat16.narrowed(g, y, node.op in CASTS)
        return replace(y, value=rounded[y.value])

    def setting(name: str, value: Any) -> Any:
        if _names_bfloat16(name, value):
            return _FLOAT32_CODE
        return value.astype(np.float32) if _has_bfloat16(value) else value

    widened = [_with_values(x, ex.FLOAT32, widen) if _has_bfloat16(x) else x for x in inputs]
    first_layer = len(g.layers)
    results = lower(widened, {name: setting(name, value) for name, value in node.attributes.items()})
    bfloat16.read_directly(g, first_layer, origins)
    return [
        _with_values(y, dtype_named("bfloat16"), narrow)
        if _has_float32(y) and _gives_bfloat16(node, operator, inputs, n)
        else y
        for n, y in enumerate(results)
    ]
