"""Redirects a layer's reads, for passes that move or remove a value."""

from collections.abc import Mapping
from dataclasses import replace

from clinfer.ir import expr as ex
from clinfer.ir.expr import Expr
from clinfer.ir.extent import same
from clinfer.ir.layers import Layer
from clinfer.ir.tensor import Tensor, Value


def moved(layer: Layer, homes: Mapping[Value, tuple[Value, int]]) -> Layer:
    """`layer`, reading each of these values where it now lies: in another, from some offset on."""
    if not homes or not any(value in homes for value in layer.sources()):
        return layer

    def view(old: Tensor) -> Tensor:
        value, start = homes.get(old.value, (old.value, 0))
        return replace(old, value=value, offset=old.offset + start)

    def redirected(node: Expr) -> Expr | None:
        if (old := ex.source(node)) is None or old not in homes:
            return None
        if node.op == "load":
            return Expr("load", node.dtype, payload=view(node.payload))
        value, start = homes[old]
        address = node.args[0] if same(start, 0) else node.args[0] + ex.argument(start)
        return Expr("read", node.dtype, (address,), value)

    return layer.transform(lambda root: ex.rewrite(root, redirected), view)
