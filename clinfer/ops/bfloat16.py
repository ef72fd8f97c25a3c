"""bfloat16 values, which a device holds as bits, and their conversion to and from float32.

A whole value is converted, into one of the same layout, so that any view of the one is a view of the other.
"""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from clinfer.dtypes import dtype_named
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.layers import Map
from clinfer.ir.tensor import DType, Tensor, Value

BFLOAT16 = dtype_named("bfloat16")
UINT16 = np.dtype(np.uint16)

_widened: WeakKeyDictionary[Value, Value] = WeakKeyDictionary()
_unrounded: WeakKeyDictionary[Value, Value] = WeakKeyDictionary()  # what a computed value is the rounding of


def load(tensor: Tensor) -> Expr:
    """`ex.load` would make an argument of a lone constant, and no argument has this type."""
    return Expr("load", tensor.dtype, payload=tensor)


def to_float(v: Expr) -> Expr:
    return ex.bitcast(ex.cast(ex.bitcast(v, UINT16), np.uint32) << 16, ex.FLOAT32)


def from_float(v: Expr) -> Expr:
    """To the nearest, and a tie to the even one. In integers, since a device may flush small floats."""
    bits = ex.bitcast(v, np.uint32)
    high = bits >> 16
    is_nan = (bits & 0x7FFFFFFF) > 0x7F800000  # its upper half alone might be an infinity
    rounded = ex.where(is_nan, high | 0x40, (bits + 0x7FFF + (high & 1)) >> 16)
    return ex.bitcast(ex.cast(rounded, UINT16), BFLOAT16)


def _like(value: Value, dtype: DType) -> Value:
    return Value(value.rows, value.cols, dtype, value.padded)


def _converted(g: Builder, value: Value, dtype: DType) -> Value:
    result = _like(value, dtype)
    if value.data is not None:
        with np.errstate(all="ignore"):
            result.data = value.data.astype(dtype)
        result.label = value.label and f"{value.label} as {dtype}"
        return result
    whole = value.whole()
    element = from_float(ex.load(whole)) if dtype == BFLOAT16 else to_float(load(whole))
    return g.emit(Map(output=result, expr=element), result.whole()).value


def widened(g: Builder, value: Value, may_be_unrounded: bool) -> Value:
    """A weight is widened once, and is still a constant."""
    if may_be_unrounded and value in _unrounded:
        return _unrounded[value]
    if value not in _widened:
        _widened[value] = _converted(g, value, ex.FLOAT32)
    return _widened[value]


def widened_on_device(g: Builder, value: Value) -> Value:
    """For a weight that should stay small. After `read_directly`, nothing needs the layer."""
    result = _like(value, ex.FLOAT32)
    g.layers.append(Map(output=result, expr=to_float(load(value.whole())), origins=g.origins))
    return result


def narrowed(g: Builder, value: Value, must_round: bool) -> Value:
    """If every reader takes the unrounded value instead, the layer that rounds is dropped as dead."""
    result = _converted(g, value, BFLOAT16)
    if result.data is None and not must_round:
        _unrounded[result] = value
    return result


def read_directly(g: Builder, first_layer: int, origins: dict[Value, Value]) -> None:
    """Have these maps widen the elements that they read. `origins` has the bits behind each widened value."""

    def direct(node: Expr) -> Expr | None:
        wide = ex.source(node)
        if wide not in origins or wide.data is not None or _unrounded.get(origins[wide]) is wide:
            return None
        if node.op == "load":
            return to_float(load(replace(node.payload, value=origins[wide])))
        return to_float(Expr("read", BFLOAT16, node.args, origins[wide]))

    for index in range(first_layer, len(g.layers)):
        if isinstance(layer := g.layers[index], Map):
            g.layers[index] = layer.transform(lambda root: ex.rewrite(root, direct))
