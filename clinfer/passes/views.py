"""Arithmetic on views, for passes that move or remove the value beneath them."""

from collections.abc import Mapping
from dataclasses import replace

from clinfer.ir import expr as ex
from clinfer.ir.expr import Expr
from clinfer.ir.extent import divides, same
from clinfer.ir.layers import Layer
from clinfer.ir.tensor import Tensor, Value, dense_strides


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


def compose(view: Tensor, elements: Tensor) -> Tensor | None:
    """`view` as it would be if its dense value were `elements`, in row-major order; None if no view is."""
    if view.value.has_gaps:
        return None
    sizes = [size for size, _ in elements.dims]
    levels = list(zip(sizes, dense_strides(sizes), (stride for _, stride in elements.dims)))
    reach = [view.offset // unit % size for size, unit, _ in levels]  # the highest index used on each level
    offset = sum(index * stride for index, (_, _, stride) in zip(reach, levels))
    strides = []
    for count, step in zip(view.shape, view.strides):
        if count == 1 or step == 0:
            strides.append(0)
            continue
        level = next((i for i, (_, unit, _) in enumerate(levels) if unit <= step), None)
        if level is None or not divides(levels[level][1], step):
            return None
        reach[level] += (count - 1) * (step // levels[level][1])
        strides.append(step // levels[level][1] * levels[level][2])
    if any(index >= size for index, size in zip(reach, sizes)):
        return None
    return Tensor(elements.value, view.shape, tuple(strides), elements.offset + offset)
