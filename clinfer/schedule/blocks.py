"""Lets the layers whose results are concatenated write them side by side into one block, with no copy.

The network keeps its layers. Each is planned with its views moved into the block. A Concat gets no launch.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from clinfer.ir import expr as ex
from clinfer.ir.expr import FLOAT16, FLOAT32, Expr
from clinfer.ir.extent import divides, is_free, today
from clinfer.ir.joins import joined_values
from clinfer.ir.layers import Conv, Layer, Map, MatMul, Network, Normalize, Pool, Reduce
from clinfer.ir.moments import Moments
from clinfer.ir.separable import SeparableConv
from clinfer.ir.subpixel import Subpixel
from clinfer.ir.tensor import Tensor, Value
from clinfer.ir.views import compose
from clinfer.schedule.codegen.context import Context

_STEP = 8  # columns, so that each part's halves start at a multiple of 16 bytes
_READERS = (Map, Reduce, Normalize, Moments, Conv, MatMul, Pool, Subpixel)  # which take any strides


def _joins_in(layer: Layer) -> Iterator[tuple[Expr, list[Value]]]:
    """A fused Concat is a part of some expression."""
    for node in ex.walk(layer.exprs()):
        if parts := joined_values(node):
            yield node, parts


def _writes_rows(layer: Layer | None) -> bool:
    """Whether its kernels store by rows that are those of its output."""
    if isinstance(layer, SeparableConv):
        layer = layer.projection
    if isinstance(layer, Conv | Subpixel):
        return layer.weight.shape[0 if isinstance(layer, Conv) else 3] == layer.output.cols
    return layer.x.shape[3] == layer.output.cols if isinstance(layer, Pool) else isinstance(layer, Map)


def _span(parts: Sequence[Value], homes: Mapping[Value, Tensor]) -> Tensor | None:
    """The parts as one view, if they are neighbours."""
    if not all(part in homes for part in parts):
        return None
    first, starts = homes[parts[0]], [0, *accumulate(part.cols for part in parts)]
    if any(homes[part].offset != first.offset + start for part, start in zip(parts, starts)):
        return None
    return first.value.whole().slice(1, first.offset, starts[-1])


def _moved(layer: Layer, homes: Mapping[Value, Tensor]) -> Layer | None:
    """`layer`, reading from the block; None if it cannot."""
    spans = {node: span for node, parts in _joins_in(layer) if (span := _span(parts, homes))}

    def view(old: Tensor) -> Tensor:
        return (compose(old, homes[old.value]) or old) if old.value in homes else old

    def rebuilt(root: Expr) -> Expr:
        new: dict[Expr, Expr] = {}
        for node in ex.walk([root]):
            payload = view(node.payload) if node.op == "load" else node.payload
            plain = Expr(node.op, node.dtype, tuple(new[arg] for arg in node.args), payload)
            new[node] = ex.load(spans[node]) if node in spans else plain
        return new[root]

    moved = layer.transform(rebuilt, view)
    return moved if isinstance(layer, _READERS) and homes.keys().isdisjoint(moved.sources()) else None


class Blocks:
    def __init__(self, network: Network, context: Context) -> None:
        self._context, outputs = context, {tensor.value for tensor in network.outputs.values()}
        self._writers = {x.output: x for x in network.layers if x.output not in outputs}
        self._readers: dict[Value, list[Layer]] = defaultdict(list)
        self._planned: dict[Layer, Layer | None] = {}
        self._concats: dict[Value, list[Value]] = {}  # the parts of each that is a layer, nested ones opened
        runs: list[list[Value]] = []
        for layer in network.layers if context.mem == "buffer" and not context.has_state else ():
            for value in layer.sources():
                self._readers[value].append(layer)
            for node, parts in _joins_in(layer):
                runs.append([leaf for part in parts for leaf in self._concats.get(part, [part])])
                is_concat = isinstance(layer, Map) and node is layer.expr
                if (
                    is_concat
                    and self._is_movable(layer.output)
                    and sum(x.cols for x in parts) == layer.output.cols
                ):
                    self._concats[layer.output] = runs[-1]
        tried: set[Value] = set()
        for run in sorted(runs, key=len, reverse=True):
            if tried.isdisjoint(run):
                tried.update(run)
                self._place(run)

    def as_planned(self, layer: Layer) -> Layer | None:
        """None if its result is in place already."""
        return self._planned.get(layer, layer)

    def _is_movable(self, value: Value) -> bool:
        return (
            value in self._writers
            and value.dtype in (FLOAT16, FLOAT32)
            and not is_free(value.cols)
            and divides(_STEP, value.cols)
        )

    def _place(self, parts: Sequence[Value]) -> None:
        context, writers = self._context, self._writers
        if len(set(parts)) < len(parts) or not all(self._is_movable(x) for x in parts):
            return
        starts = [0, *accumulate(part.cols for part in parts)]
        block = Value(parts[0].rows, starts[-1], parts[0].dtype)
        homes = {part: block.whole().slice(1, start, part.cols) for part, start in zip(parts, starts)}
        concats = {x: span for x, run in self._concats.items() if (span := _span(run, homes))}
        homes |= concats
        dtype, *other_types = {context.stored_type(value) for value in homes}
        is_large = today(block.size) * dtype.itemsize > context.device.max_allocation // 2
        if other_types or is_large or not all(_writes_rows(writers[part]) for part in parts):
            return
        moved: dict[Layer, Layer | None] = {writers[value]: None for value in concats}
        for reader in dict.fromkeys(reader for value in homes for reader in self._readers[value]):
            if reader not in moved:
                moved[reader] = _moved(self.as_planned(reader) or reader, homes)
                if moved[reader] is None:
                    return
        self._planned |= moved
        context.bind(block, context.scratch(dtype, block.extent))
        for value, home in homes.items():
            context.house(value, home)
