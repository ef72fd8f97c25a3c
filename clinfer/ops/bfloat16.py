"""bfloat16 values, which a device holds as bits, and their conversion to and from float32.

A whole value is converted, into one of the same layout, so that any view of the one is a view of the other.
"""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from clinfer.dtypes import dtype_named, is_bfloat16
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.layers import Map
from clinfer.ir.tensor import DType, Tensor, Value

UINT16 = np.dtype(np.uint16)

_widened: WeakKeyDictionary[Value, Value] = WeakKeyDictionary()
_unrounded: WeakKeyDictionary[Value, Tensor] = WeakKeyDictionary()  # the result that a value is rounded from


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
    return ex.bitcast(ex.cast(rounded, UINT16), dtype_named("bfloat16"))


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
    element = from_float(ex.load(whole)) if is_bfloat16(dtype) else to_float(load(whole))
    return g.emit(Map(output=result, expr=element), result.whole()).value


def widened(g: Builder, x: Tensor, may_be_unrounded: bool) -> Tensor:
    """A weight is widened once, and is still a constant."""
    if may_be_unrounded and (result := _unrounded.get(x.value)):
        # The builder's notes know a result by its identity.
        is_same_view = x.shape is result.shape and x.strides is result.strides and x.offset is result.offset
        return result if is_same_view else replace(x, value=result.value)
    if x.value not in _widened:
        _widened[x.value] = _converted(g, x.value, ex.FLOAT32)
    return replace(x, value=_widened[x.value])


def widened_on_device(g: Builder, x: Tensor) -> Tensor:
    """For a weight that should stay small. After `read_directly`, nothing needs the layer."""
    result = _like(x.value, ex.FLOAT32)
    g.layers.append(Map(output=result, expr=to_float(load(x.value.whole())), origins=g.origins))
    return replace(x, value=result)


def narrowed(g: Builder, y: Tensor, must_round: bool) -> Value:
    """If every reader takes the unrounded value instead, the layer that rounds is dropped as dead."""
    result = _converted(g, y.value, dtype_named("bfloat16"))
    if result.data is None and not must_round:
        _unrounded[result] = y
    return result


def standing_for(g: Builder, y: Tensor) -> Tensor:
    """`narrowed` for a cache, which is kept as float32 and may be empty."""
    result = _like(y.value, dtype_named("bfloat16"))
    g.layers.append(Map(output=result, expr=from_float(ex.load(y.value.whole())), origins=g.origins))
    _unrounded[result] = y
    return replace(y, value=result)


def read_directly(g: Builder, first_layer: int, origins: dict[Value, Value]) -> None:
    """Have these maps widen the elements that they read. `origins` has the bits behind each widened value."""

    def direct(node: Expr) -> Expr | None:
        wide = ex.source(node)
        if wide not in origins or wide.data is not None or origins[wide] in _unrounded:
            return None
        if node.op == "load":
            return to_float(load(replace(node.payload, value=origins[wide])))
        return to_float(Expr("read", dtype_named("bfloat16"), node.args, origins[wide]))

    for index in range(first_layer, len(g.layers)):
        if isinstance(layer := g.layers[index], Map):
            g.layers[index] = layer.transform(lambda root: ex.rewrite(root, direct))
