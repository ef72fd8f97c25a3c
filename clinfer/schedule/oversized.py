"""Plans a layer whose tensors may exceed the limit of one allocation.

Such a tensor lies in parts, which generated code reads and writes unaided. A kernel that takes a pointer
to it gives way to another variant. A product whose packed weights are too large is cut into several.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from clinfer.errors import UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.experts import COLUMN_STEP, Experts
from clinfer.ir.expr import FLOAT32, INT32, Expr
from clinfer.ir.extent import today
from clinfer.ir.integer import IntegerConv
from clinfer.ir.layers import Conv, Layer, Map, MatMul
from clinfer.ir.matvec import MatVec, Weights, part_starts, width_of
from clinfer.ir.packed import PackedMatMul, PackedWeights
from clinfer.ir.separable import SeparableConv
from clinfer.ir.tensor import TEXEL, Array, Tensor, allocate, ceil_div, round_up
from clinfer.schedule.codegen.context import Context, plan_layer
from clinfer.schedule.codegen.split_access import NoPointerError
from clinfer.schedule.memory import too_large
from clinfer.schedule.storage import Storage

_PANEL = 64  # columns, to which layouts pad; and levels of the depth
_SHARE = 0.97  # of the limit that a piece aims at, since its padding differs


@dataclass(frozen=True)
class _Cut:
    """The layer's own result, as [outer, across, inner], from pieces that lie side by side or add up."""

    shape: tuple[int, int, int]
    pieces: list[tuple[int, int, Layer]]  # each with its start and its length across
    is_sum: bool = False


def _spans(count: int, step: int, share: float) -> list[tuple[int, int]]:
    """Each piece's start and length; none if even `step` is more than that share of `count`."""
    count = int(count)
    if not (most := int(count * share) // step * step):
        return []
    length = round_up(ceil_div(count, ceil_div(count, most)), step)
    return [(start, min(length, count - start)) for start in range(0, count, length)]


def _packed_columns(whole: PackedWeights, start: int, count: int, groups: int = 1) -> PackedWeights:
    """The same columns of each of the `groups` that lie side by side."""

    def part(rows: Array) -> Array:
        return rows.reshape(groups, -1, rows.shape[1])[:, start : start + count].reshape(-1, rows.shape[1])

    return replace(
        whole,
        key=repr((whole.key, start, count)),
        codes=lambda: part(whole.codes()),
        scales=part(whole.scales),
        zeros=part(whole.zeros) if whole.zeros.ndim else whole.zeros,
    )


def _columns(whole: Weights, start: int, count: int) -> Weights:
    return whole.slice(1, start, count) if isinstance(whole, Tensor) else _packed_columns(whole, start, count)


def _of_columns(tensor: Tensor | None, start: int, count: int) -> Tensor | None:
    return tensor and tensor.slice(0, start, count)


def _matmul_cuts(layer: MatMul, share: float) -> Iterator[_Cut]:
    a, b, size = layer.a, layer.b, layer.output.size
    *batch, depth, cols = b.shape
    yield _Cut(
        (size // cols, cols, 1),
        [
            (*span, replace(layer, b=b.slice(b.rank - 1, *span), scale=_of_columns(layer.scale, *span)))
            for span in _spans(cols, _PANEL, share)
        ],
    )
    if any(count > 1 and stride for count, stride in zip(batch, b.strides)):
        axis = next(axis for axis, count in enumerate(batch) if count > 1)
        spans = _spans(count := batch[axis], 1, share) or [(start, 1) for start in range(count)]
        pieces = [(*x, replace(layer, a=a.slice(axis, *x), b=b.slice(axis, *x))) for x in spans]
        yield _Cut((1, count, size // count), list(pieces))
    levels = (
        replace(layer, a=a.slice(a.rank - 1, *span), b=b.slice(b.rank - 2, *span))
        for span in _spans(depth, _PANEL, share)
    )
    yield _Cut((size // cols, cols, 1), [(0, cols, piece) for piece in levels], is_sum=True)


def _conv_cuts(layer: Conv | IntegerConv, share: float) -> Iterator[_Cut]:
    x, weight, groups = layer.x, layer.weight, layer.groups
    filters, channels = weight.shape[0], weight.shape[3]
    shape, fanout = (layer.output.size // filters, filters, 1), filters // groups

    def piece(start: int, count: int) -> tuple[int, int, Layer]:
        own = replace(layer, weight=weight.slice(0, start, count))
        if groups > 1:
            inputs = x.slice(3, start // fanout * channels, count // fanout * channels)
            own = replace(own, x=inputs, groups=count // fanout)
        if isinstance(own, Conv):
            return start, count, replace(own, scale=_of_columns(own.scale, start, count))
        return start, count, replace(own, weight_zero=own.weight_zero.slice(0, start, count))

    if groups > 1:
        step = max(fanout, TEXEL)
        each = [(start, min(step, filters - start)) for start in range(0, filters, step)]
        yield _Cut(shape, [piece(*span) for span in _spans(filters, step, share) or each])
        return
    yield _Cut(shape, [piece(*span) for span in _spans(filters, _PANEL, share)])
    spans = _spans(channels, TEXEL, share)
    levels = (replace(layer, x=x.slice(3, *span), weight=weight.slice(3, *span)) for span in spans)
    yield _Cut(shape, [(0, filters, level) for level in levels], is_sum=True)


def _experts_cut(layer: Experts, share: float) -> _Cut:
    """Every expert is cut alike. A gate makes one column of two."""
    whole, pair, pieces = layer.weights, 1 if layer.gate is None else 2, list[tuple[int, int, Layer]]()
    for start, count in _spans(layer.cols, COLUMN_STEP, share):
        weights = (
            whole.slice(1, start, count)
            if isinstance(whole, Tensor)
            else _packed_columns(whole, start, round_up(count, COLUMN_STEP), layer.count)
        )
        bias = layer.bias and layer.bias.slice(1, start, count)
        pieces.append((start // pair, count // pair, replace(layer, weights=weights, bias=bias, cols=count)))
    return _Cut((layer.output.size // (cols := layer.cols // pair), cols, 1), pieces)


def _cuts(layer: Layer, share: float) -> Iterator[_Cut]:
    """The best first. Products of one row and of many cut their weights alike, and so still share them."""
    size = layer.output.size
    if isinstance(layer, MatMul):
        yield from _matmul_cuts(layer, share)
    elif isinstance(layer, Conv | IntegerConv):
        yield from _conv_cuts(layer, share)
    elif isinstance(layer, Experts):
        yield _experts_cut(layer, share)
    elif isinstance(layer, PackedMatMul):
        spans = _spans(cols := layer.weights.cols, _PANEL, share)
        yield _Cut(
            (size // cols, cols, 1),
            [(*x, replace(layer, weights=_packed_columns(layer.weights, *x))) for x in spans],
        )
    elif isinstance(layer, MatVec):
        parts = list(zip(part_starts(layer.parts), layer.parts))
        if len(parts) == 1:
            parts = [(span[0], _columns(layer.parts[0], *span)) for span in _spans(size, _PANEL, share)]
        yield _Cut((1, size, 1), [(at, width_of(part), replace(layer, parts=(part,))) for at, part in parts])


def _joined(layer: Layer, cut: _Cut) -> list[Layer]:
    """The pieces with no epilogue, and a map that has the layer's."""
    (outer, _, inner), is_conv = cut.shape, isinstance(layer, Conv | IntegerConv)
    dtype = INT32 if isinstance(layer, IntegerConv) else FLOAT32
    axes = range(2 if inner == 1 else 3)
    row, across, *rest = (ex.position(cut.shape[: len(axes)], axis) for axis in axes)
    steps, reads = list[Layer](), list[tuple[int, Expr]]()
    for start, count, piece in cut.pieces:
        result = allocate((outer, count, inner)[: len(axes)], dtype, padded=is_conv)
        steps.append(replace(piece, output=result.value, expr=ex.accumulator(dtype)))
        reads.append((start, ex.at(result, row, across - ex.argument(start), *rest)))
    own = reads[0][1]
    if cut.is_sum:
        own = reduce(Expr.__add__, (read for _, read in reads))
    else:
        for start, read in reads[1:]:
            own = ex.where(across < ex.argument(start), own, read)
    final = ex.rewrite(layer.expr, lambda x: ex.cast(own, x.dtype) if x.op == "accumulator" else None)
    return [*steps, Map(output=layer.output, expr=final, origins=layer.origins)]


def _is_packed(storage: Storage, layer: Layer, context: Context) -> bool:
    """Whether it holds the weights of a product, in the layout of its kernel."""
    if storage.content is not None:
        return all(value.data is None or value.key != storage.key for value in layer.sources())
    is_packed_in_run = isinstance(layer, MatMul | Conv) and not layer.tensors()[1].is_constant
    computed = (value for value in (layer.output, *layer.sources()) if value.data is None)
    return is_packed_in_run and all(context.placed(value) is not storage for value in computed)


def _smaller_layers(layer: Layer, storage: Storage, context: Context) -> list[Layer]:
    if isinstance(layer, SeparableConv):
        return list(layer.parts)
    share = _SHARE * context.device.max_allocation / today(storage.nbytes)
    cuts = _cuts(layer, share) if _is_packed(storage, layer, context) else ()
    return next((_joined(layer, cut) for cut in cuts if len(cut.pieces) > 1), [])


def plan_within_limit(layer: Layer, context: Context) -> None:
    undo, first = context.checkpoint(), len(context.builders)
    try:
        plan_layer(layer, context)
    except NoPointerError as error:
        split, refusing = [error.storage], context.builders[-1].template
    else:
        split, refusing = [x for builder in context.builders[first:] for x, _ in builder.splits], ""
    if steps := next(filter(None, (_smaller_layers(layer, x, context) for x in split)), None):
        undo()
        for step in steps:
            plan_within_limit(step, context)
        context.report.problem = ""  # a tuning is for one launch
        context.report.notes.append(f"in {len(steps)} steps, since a tensor exceeds one allocation")
    elif refusing:
        undo()
        device = context.device
        if refusing in device.failed_kernels:
            raise too_large(split[0].nbytes, device)
        context.device = replace(device, failed_kernels=(*device.failed_kernels, refusing))
        try:
            plan_within_limit(layer, context)
        except UnsupportedError:
            raise too_large(split[0].nbytes, device) from None
        finally:
            context.device = device
