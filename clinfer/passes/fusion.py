"""Fuses layers by substituting expressions. No operator is matched by name, so every spelling of an
activation or a normalisation ends as the same one kernel."""

from collections.abc import Callable
from dataclasses import replace

from clinfer.ir import expr as ex
from clinfer.ir.expr import Expr
from clinfer.ir.extent import all_same, same
from clinfer.ir.integer import IntegerConv
from clinfer.ir.layers import Layer, Map, Network, Normalize, Reduce
from clinfer.ir.tensor import Tensor, Value, coalesce, same_dims
from clinfer.passes.uses import Uses, joined_origins

# Larger kernels compile slowly, and run out of arguments and images.
_MOST_SOURCES = 8
_MOST_NODES = 160
_MOST_STAGES = 4

Absorb = Callable[[Layer, Layer], Layer | None]


def _views(layer: Layer, value: Value) -> list[Tensor] | None:
    """The loads of `value` in the layer's expressions; None if it is also read in some other way."""
    nodes = [node for node in ex.walk(layer.exprs()) if ex.source(node) is value]
    if any(node.op != "load" for node in nodes) or any(tensor.value is value for tensor in layer.tensors()):
        return None
    return [node.payload for node in nodes]


def _reads_in_order(layer: Layer, value: Value) -> bool:
    views = _views(layer, value)
    return views is not None and all(view.is_whole for view in views)


def _substitute(layer: Layer, value: Value, replacement: Expr) -> Layer:
    return layer.transform(
        lambda root: ex.rewrite(root, lambda n: replacement if ex.source(n) is value else None)
    )


def _same_layout(first: Value, second: Value) -> bool:
    if first.has_gaps or second.has_gaps:
        return all_same((first.rows, first.cols, first.pitch), (second.rows, second.cols, second.pitch))
    return same(first.size, second.size)


def _inline_map(reader: Layer, writer: Layer) -> Layer | None:
    if isinstance(writer, Map) and _reads_in_order(reader, writer.output):
        return _substitute(reader, writer.output, writer.expr)
    return None


def _become_epilogue(reader: Layer, writer: Layer) -> Layer | None:
    if not isinstance(reader, Map):
        return None
    if isinstance(writer, Map):
        return _inline_map(reader, writer)
    if (
        writer.takes_epilogue
        and _reads_in_order(reader, writer.output)
        and _same_layout(reader.output, writer.output)
    ):
        return replace(
            writer, output=reader.output, expr=_substitute(reader, writer.output, writer.expr).expr
        )
    return None


def _become_stage(reader: Layer, writer: Layer) -> Layer | None:
    """A reduction of rows whose result is broadcast back over them becomes a first stage."""
    if not isinstance(writer, Reduce):
        return _inline_map(reader, writer) if isinstance(reader, Reduce | Normalize | Map) else None
    output, length = reader.output, writer.steps
    if isinstance(reader, Map):
        reader = Normalize(output=output, expr=reader.expr, ops=(), terms=(), length=length)
    if (
        not isinstance(reader, Normalize)
        or not same(reader.length, length)
        or len(reader.ops) >= _MOST_STAGES
    ):
        return None
    dtype = writer.term.dtype
    if dtype.kind != "f" or any(term.dtype != dtype for term in reader.terms):
        return None
    if not same(output.size, writer.output.size * length) or (
        output.has_gaps and not same(output.cols, length)
    ):
        return None
    views = _views(reader, writer.output)
    spread = coalesce([*writer.output.whole().dims, (length, 0)])
    if views is None or not all(same(view.offset, 0) and same_dims(view.dims, spread) for view in views):
        return None

    def per_element(node: Expr) -> Expr | None:
        if node.op == "load":
            view: Tensor = node.payload
            return ex.load(Tensor(view.value, (*view.shape, length), (*view.strides, 0), view.offset))
        return ex.statistic(0, dtype) if node.op == "accumulator" else None

    def one_later(node: Expr) -> Expr | None:
        return ex.statistic(node.payload + 1, dtype) if node.op == "statistic" else None

    shifted = reader.transform(lambda root: ex.rewrite(root, one_later))
    staged = replace(shifted, ops=(writer.op, *shifted.ops), terms=(writer.term, *shifted.terms))
    return _substitute(staged, writer.output, ex.rewrite(writer.expr, per_element))


def is_small(layer: Layer) -> bool:
    return len(layer.sources()) <= _MOST_SOURCES and len(ex.walk(layer.exprs())) <= _MOST_NODES


def _fuse(network: Network, absorb: Absorb) -> list[Layer]:
    """From the last layer back, let each absorb the writers that nothing else reads, latest first."""
    uses = Uses(network)
    absorbed: set[Layer] = set()
    result = []
    for last in reversed(network.layers):
        if last in absorbed:
            continue
        fused, members, tried = last, {last}, set[Layer]()
        while writers := [w for v in fused.sources() if (w := uses.writer.get(v)) and w not in tried]:
            writer = max(writers, key=uses.position.__getitem__)
            tried.add(writer)
            if writer.output in uses.outputs or not members.issuperset(uses.readers[writer.output]):
                continue
            if (grown := absorb(fused, writer)) is not None and is_small(grown):
                fused = grown
                members.add(writer)
        absorbed |= members
        # A layer is named after its first origin, which should be the one that does the work.
        in_order = sorted(members, key=lambda m: (m.kind != fused.kind, uses.position[m]))
        result.append(replace(fused, origins=joined_origins(*in_order)))
    return result[::-1]


def fuse_quantising(network: Network) -> list[Layer]:
    """Runs first. Of two products that meet in a sum, one is stored, and that should be as bytes."""
    if not any(isinstance(layer, IntegerConv) for layer in network.layers):
        return list(network.layers)

    def absorb(reader: Layer, writer: Layer) -> Layer | None:
        dtype, computed = reader.output.dtype, [value for value in reader.sources() if value.data is None]
        narrows = dtype.kind in "iu" and dtype.itemsize == 1 < writer.output.dtype.itemsize
        return _become_epilogue(reader, writer) if narrows and len(computed) == 1 else None

    return _fuse(network, absorb)


def fuse_into_producers(network: Network) -> list[Layer]:
    uses = Uses(network)

    def has_own_producer(layer: Layer) -> bool:
        alone = (uses.writer.get(value) for value in layer.sources() if uses.only_reader(value) is layer)
        return any(
            # One that widens, as dequantising does, would have its producer store four times the bytes.
            x is not None
            and not isinstance(x, Map)
            and x.output.dtype.itemsize >= layer.output.dtype.itemsize
            for x in alone
        )

    def absorb(reader: Layer, writer: Layer) -> Layer | None:
        if isinstance(reader, Map) or not isinstance(writer, Map):
            return _become_epilogue(reader, writer)
        # The epilogue's other operands may be plain maps. One that can join its own producer does so.
        rest = replace(reader, expr=ex.accumulator(reader.expr.dtype))
        if writer.output in rest.sources() or has_own_producer(writer):
            return None
        return _inline_map(reader, writer)

    return _fuse(network, absorb)


def fuse_into_reductions(network: Network) -> list[Layer]:
    """Runs last, so that a map goes to its producer if it can: a reduction evaluates it in every stage."""
    return _fuse(network, _become_stage)
