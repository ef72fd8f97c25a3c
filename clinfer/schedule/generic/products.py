"""Plans products, convolutions, pooling and attention. Their epilogues are maps that follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from math import prod

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.expr import FLOAT16, FLOAT32, INT32
from clinfer.ir.extent import all_same, same, today
from clinfer.ir.integer import EXACT_FLOAT_TERMS, IntegerConv
from clinfer.ir.layers import Attention, Conv, Layer, MatMul, Pool, Window
from clinfer.ir.matvec import MatVec, part_starts, width_of
from clinfer.ir.packed import PackedMatMul, PackedWeights
from clinfer.ir.tensor import DType, Tensor, allocate, ceil_div, constant, round_up
from clinfer.schedule.generic import kernels
from clinfer.schedule.generic.context import GenericContext
from clinfer.schedule.generic.kernels import NoGenericKernelError
from clinfer.schedule.generic.maps import copied, plan_map, with_own, with_statistics
from clinfer.schedule.query_slices import query_slices, seen_values, softmax_of
from clinfer.schedule.storage import Storage

_CODES = 256
_BATCH_LEVELS = ("inner", "middle", "outer")
_LEAST_CPU_WORK = 1 << 15  # multiplications that are worth waking another core for
_ITEMS_OF_A_GPU_CORE = 256
_MOST_SLICES = 32  # of attention; more would take longer than compiling its final kernels
Batches = Sequence[tuple[int, int, int, int]]  # sizes, with the strides of A, B and C; outermost first


@dataclass(frozen=True)
class Filters:
    """The right side of a product."""

    storage: Storage
    offset: int
    strides: Sequence[int]  # of a column, a window's line, its pixel, and a channel
    bits: int
    tables: dict[str, Storage] = field(default_factory=dict)  # for codes: their values, zeros and scales
    numbers: dict[str, int] = field(default_factory=dict)


def _floats(context: GenericContext, x: Tensor, is_read_ahead: bool = False) -> Tensor:
    """As float32, dense along its last axis. A kernel may read past the end of all but a constant."""
    if x.dtype.itemsize > 4:
        raise NoGenericKernelError
    is_dense = same(x.strides[-1], 1) or same(x.shape[-1], 1)
    if (
        is_dense
        and context.storage(x.value).dtype == FLOAT32
        and not (is_read_ahead and x.value.data is not None)
    ):
        return x
    return copied(context, ex.cast(ex.load(x), FLOAT32), x.shape)


def _floats_or_halves(context: GenericContext, x: Tensor) -> Tensor:
    return x if x.dtype in (FLOAT16, FLOAT32) else _floats(context, x)


def _plain_filters(context: GenericContext, x: Tensor, strides: Sequence[int]) -> Filters:
    storage = context.storage(x.value)
    return Filters(storage, x.offset, strides, 8 * storage.dtype.itemsize)


def _matrix_filters(context: GenericContext, b: Tensor) -> Filters:
    return _plain_filters(context, b, (b.strides[-1], 0, 0, b.strides[-2]))


def _code_values(context: GenericContext, values: Sequence[float]) -> Storage:
    padded = np.zeros(_CODES + EXACT_FLOAT_TERMS, np.float32)
    padded[: len(values)] = values
    return context.array(padded)


def _packed_filters(context: GenericContext, weights: PackedWeights) -> Filters:
    def stored(name: str, dtype: DType, extent: int, content: Callable[[], object]) -> Storage:
        return context.constant(
            f"{name} of {weights.key}", dtype, extent, lambda: np.asarray(content(), dtype).reshape(-1), True
        )

    pitch, blocks = ceil_div(weights.depth * weights.bits, 8), weights.scales.shape[1]
    zeros = np.zeros(()) if weights.table else weights.zeros
    codes = stored("codes", np.dtype(np.uint8), weights.cols * pitch, lambda: weights.codes()[:, :pitch])
    tables = {
        "values": _code_values(context, weights.table or range(_CODES)),
        "zeros": stored("zeros", FLOAT32, zeros.size, lambda: zeros),
        "scales": stored("scales", FLOAT32, weights.scales.size, lambda: weights.scales),
    }
    numbers = {"block_size": weights.block, "scale_col": blocks}
    numbers |= {"zero_col": blocks, "zero_block": 1} if zeros.ndim else {}
    numbers["has_plain_codes"] = not weights.table and weights.bits >= 4 and weights.block % 16 == 0
    if weights.cols * pitch * 8 // weights.bits >= 2**31:
        raise NoGenericKernelError
    return Filters(codes, 0, (pitch * 8 // weights.bits, 0, 0, 1), weights.bits, tables, numbers)


def _window_numbers(x: Tensor, window: Window) -> dict[str, int]:
    pairs = {"taps": window.size, "stride": window.strides, "dilation": window.dilations, "pad": window.pads}
    numbers = {f"{name}_{axis}": size for name, pair in pairs.items() for axis, size in zip("yx", pair)}
    return numbers | dict(
        zip(("height", "width", "out_height", "out_width"), (*x.shape[1:3], *window.output))
    )


def _launch(
    context: GenericContext,
    kernel: kernels.Kernel,
    items: int,
    buffers: dict[str, Storage],
    numbers: dict[str, int],
) -> None:
    distinct = list(dict.fromkeys(buffers.values()))
    places = {f"{name}_buffer": distinct.index(storage) for name, storage in buffers.items()}
    context.launch(kernel, distinct, items, numbers | places)


def _multiply(
    context: GenericContext,
    x: Tensor,
    window: Window,
    filters: Filters,
    result: Tensor,
    batches: Batches = (),
) -> None:
    """x [pictures, height, width, channels] into `result` [rows, cols], for each of the batches."""
    device, (rows, cols), channels = context.device, result.shape, x.shape[3]
    count = prod(size for size, *_ in batches)
    numbers = _window_numbers(x, window) | filters.numbers
    numbers |= dict(zip(("a_offset", "a_picture", "a_line", "a_pixel"), (x.offset, *x.strides)))
    numbers |= dict(
        zip(("b_offset", "b_col", "b_tap_y", "b_tap_x", "b_channel"), (filters.offset, *filters.strides))
    )
    for level, (size, *strides) in zip(_BATCH_LEVELS, [*batches[::-1], *[(1, 0, 0, 0)] * 3]):
        numbers |= {f"{name}_{level}": stride for name, stride in zip("abc", strides)}
        numbers |= {} if level == "outer" else {f"{level}_batches": size}
    is_plain = window.taps == 1 and all_same(window.pads, (0, 0)) and result.dtype == FLOAT32
    if not device.is_cpu:
        is_small = today(count * ceil_div(rows, 4) * cols) < 4 * _ITEMS_OF_A_GPU_CORE * device.cores
        item_rows, item_cols = 4, 1 if is_small else 4
    elif is_one_row := (is_plain and same(rows, 1)):
        share = ceil_div(today(cols), ceil_div(device.cores, today(count)))
        item_rows, item_cols = 1, round_up(max(share, _LEAST_CPU_WORK // today(channels)), 16)
        item_cols = round_up(ceil_div(item_cols, ceil_div(item_cols, kernels.MOST_ROW_COLS)), 16)
        numbers["is_one_row"] = is_one_row
    else:
        item_rows, item_cols = kernels.MOST_ITEM_ROWS, kernels.panel_cols(device)
    row_items, col_items = ceil_div(rows, item_rows), ceil_div(cols, item_cols)
    numbers |= {"rows": rows, "cols": cols, "channels": channels, "bits": filters.bits}
    numbers |= {
        "item_rows": item_rows,
        "item_cols": item_cols,
        "row_items": row_items,
        "col_items": col_items,
    }
    numbers |= {"c_row": result.strides[0], "c_offset": result.offset, "is_integer": result.dtype == INT32}
    buffers = {"a": context.storage(x.value), "b": filters.storage, "c": context.place_output(result.value)}
    buffers |= {"values": _code_values(context, ())} | filters.tables
    kernel = kernels.PANEL if device.is_cpu else kernels.REGISTER
    _launch(context, kernel, count * row_items * col_items, buffers, numbers)


def _multiply_rows(
    context: GenericContext, a: Tensor, filters: Filters, result: Tensor, batches: Batches = ()
) -> None:
    """The last two axes of `a` are the rows and the depth."""
    x = Tensor(a.value, (1, 1, *a.shape[-2:]), (0, 0, *a.strides[-2:]), a.offset)
    _multiply(context, x, Window((1, 1), (1, 1), (1, 1), (0, 0), (1, a.shape[-2])), filters, result, batches)


def _own_result(context: GenericContext, layer: Layer, cols: int, dtype: DType = FLOAT32) -> Tensor:
    """Where the layer's sums go: into its output, if they fit there."""
    output, rows = layer.output, layer.output.size // cols
    if context.place_output(output).dtype == dtype and (not output.has_gaps or same(output.cols, cols)):
        return Tensor(output, (rows, cols), (output.pitch if output.has_gaps else cols, 1))
    return allocate((rows, cols), dtype)


def _finish(context: GenericContext, layer: Layer, result: Tensor, scale: Tensor | None = None) -> None:
    own = ex.load(result)
    root = with_own(layer.expr, own if scale is None else own * ex.load(scale.expand(result.shape)))
    if root is not own or result.value is not layer.output or layer.output.has_gaps:
        plan_map(context, root, layer.output)


def plan_matmul(layer: MatMul, context: GenericContext) -> None:
    a, b = _floats(context, layer.a), _floats_or_halves(context, layer.b)
    result = _own_result(context, layer, b.shape[-1])
    while True:
        batches: list[tuple[int, int, int, int]] = []
        apart = a.shape[-2] * result.strides[0]
        for size, of_a, of_b in reversed(list(zip(a.shape[:-2], a.strides, b.strides))):
            inner = batches[0] if batches else None
            if inner and same(of_a, inner[0] * inner[1]) and same(of_b, inner[0] * inner[2]):
                batches[0] = (size * inner[0], *inner[1:])
            elif not same(size, 1):
                batches.insert(0, (size, of_a, of_b, apart))
            apart *= size
        if len(batches) <= len(_BATCH_LEVELS):
            break
        a, b = (copied(context, ex.load(x), x.shape) for x in (a, b))
    one = replace(result, shape=(a.shape[-2], b.shape[-1]))
    _multiply_rows(context, a, _matrix_filters(context, b), one, batches)
    _finish(context, layer, result, layer.scale)


def product_of(context: GenericContext, a: Tensor, b: Tensor) -> Tensor:
    """Of two matrices."""
    result = allocate((a.shape[0], b.shape[1]), FLOAT32)
    _multiply_rows(
        context, _floats(context, a), _matrix_filters(context, _floats_or_halves(context, b)), result
    )
    return result


def plan_packed(layer: PackedMatMul, context: GenericContext) -> None:
    result = _own_result(context, layer, layer.weights.cols)
    _multiply_rows(context, _floats(context, layer.a), _packed_filters(context, layer.weights), result)
    _finish(context, layer, result)


def plan_matvec(layer: MatVec, context: GenericContext) -> None:
    element = with_statistics(context, layer.ops, layer.terms, 1, layer.depth, layer.row)
    row = element.payload.view((1, layer.depth)) if element.op == "load" else None
    row = _floats(context, row) if row else copied(context, ex.cast(element, FLOAT32), (1, layer.depth))
    result = _own_result(context, layer, layer.output.size)
    if (
        sum(map(width_of, layer.parts)) < layer.output.size
    ):  # or its epilogue might find an overflow between them
        plan_map(context, ex.literal(0, FLOAT32), result.value)
    for start, part in zip(part_starts(layer.parts), layer.parts):
        if isinstance(part, Tensor):
            filters = _matrix_filters(context, _floats_or_halves(context, part))
        else:
            filters = _packed_filters(context, part)
        _multiply_rows(context, row, filters, result.slice(1, start, width_of(part)))
    _finish(context, layer, result)


def _convolve(
    context: GenericContext, layer: Conv | IntegerConv, x: Tensor, filters: Filters, result: Tensor
) -> None:
    cols, channels = layer.weight.shape[0] // layer.groups, layer.weight.shape[3]
    groups = [(layer.groups, channels, cols * filters.strides[0], cols)]
    filters = replace(filters, numbers=filters.numbers | {"group_cols": cols})
    x = replace(x, shape=(*x.shape[:3], channels))
    _multiply(context, x, layer.window, filters, replace(result, shape=(result.shape[0], cols)), groups)


def _slide(
    context: GenericContext, layer: Conv | Pool, weights: Tensor | None, is_max: bool = False
) -> Tensor:
    x = _floats(context, layer.x, is_read_ahead=True)
    result, lanes = _own_result(context, layer, x.shape[3]), kernels.lanes(context.device)
    units = result.shape[0] * ceil_div(x.shape[3], lanes)
    span = context.span(units, _LEAST_CPU_WORK // lanes // today(layer.window.taps))
    numbers = _window_numbers(x, layer.window) | {"channels": x.shape[3], "pitch": result.strides[0]}
    numbers |= dict(zip(("x_offset", "x_picture", "x_line", "x_pixel"), (x.offset, *x.strides)))
    numbers |= {"units": units, "span": span, "has_weights": weights is not None, "is_max": is_max}
    buffers = {"x": context.storage(x.value), "result": context.place_output(result.value)}
    buffers |= {"weights": context.storage(weights.value)} if weights else {}
    _launch(context, kernels.WINDOW, ceil_div(units, span), buffers, numbers)
    return result


def plan_conv(layer: Conv, context: GenericContext) -> None:
    if layer.is_depthwise:
        by_tap = layer.weight.permute((1, 2, 3, 0))
        if by_tap.is_constant:
            ahead = np.zeros(kernels.lanes(context.device))
            by_tap = constant(np.append(by_tap.array(), ahead), FLOAT32)
        else:
            by_tap = copied(context, ex.cast(ex.load(by_tap), FLOAT32), by_tap.shape)
        result = _slide(context, layer, by_tap)
    else:
        weight, result = (
            _floats_or_halves(context, layer.weight),
            _own_result(context, layer, layer.weight.shape[0]),
        )
        _convolve(
            context, layer, _floats(context, layer.x), _plain_filters(context, weight, weight.strides), result
        )
    _finish(context, layer, result, layer.scale)


def plan_pool(layer: Pool, context: GenericContext) -> None:
    _finish(context, layer, _slide(context, layer, None, layer.op == "max"))


def plan_integer_conv(layer: IntegerConv, context: GenericContext) -> None:
    x, zero = (ex.cast(ex.load(x.expand(layer.x.shape)), FLOAT32) for x in (layer.x, layer.x_zero))
    values = np.arange(_CODES, dtype=np.uint8).view(layer.weight.dtype).tolist()
    tables = {
        "values": _code_values(context, values),
        "zeros": context.array(layer.weight_zero.array().astype(np.float32)),
        "scales": context.array(np.ones(1, np.float32)),
    }
    filters = _plain_filters(context, layer.weight, layer.weight.strides)
    filters = replace(filters, tables=tables, numbers={"block_size": 2**30, "zero_col": 1})
    result = _own_result(context, layer, layer.weight.shape[0], INT32)
    _convolve(context, layer, copied(context, x - zero, layer.x.shape), filters, result)
    _finish(context, layer, result)


def _multiply_heads(context: GenericContext, a: Tensor, b: Tensor, result: Tensor) -> None:
    """Each is [batch, heads, rows, cols]. Neighbouring heads may share one of `b`."""
    share, (of_a, of_b, of_c) = a.shape[1] // b.shape[1], (x.strides for x in (a, b, result))
    batches = [
        (a.shape[0], of_a[0], of_b[0], of_c[0]),
        (b.shape[1], share * of_a[1], of_b[1], share * of_c[1]),
        (share, of_a[1], 0, of_c[1]),
    ]
    one = Tensor(result.value, result.shape[2:], result.strides[2:], result.offset)
    _multiply_rows(context, a, _matrix_filters(context, b), one, batches)


def plan_attention(layer: Attention, context: GenericContext) -> None:
    q, k = _floats(context, layer.q), _floats_or_halves(context, layer.k)
    (batch, heads, queries, _), keys, size = q.shape, k.shape[2], layer.v.shape[3]
    if layer.span:
        v = copied(context, seen_values(layer, copied(context, layer.span[1], q.shape[:3])), layer.v.shape)
    else:
        v = _floats_or_halves(context, layer.v)
    result = _own_result(context, layer, size)
    pitch = result.strides[0]
    by_head = Tensor(
        result.value, (batch, heads, queries, size), (queries * heads * pitch, pitch, heads * pitch, 1)
    )
    slices = list(islice(query_slices(layer, context.device), _MOST_SLICES + 1))
    if len(slices) > _MOST_SLICES:
        raise NoGenericKernelError
    for start, count, score in slices:
        scores = allocate((batch, heads, count, keys), FLOAT32)
        if 4 * scores.size > context.device.max_allocation:
            raise NoGenericKernelError
        _multiply_heads(context, q.slice(2, start, count), k.permute((0, 1, 3, 2)), scores)
        if score.op != "accumulator":
            plan_map(context, with_own(score, ex.load(scores)), scores.value)
        terms, share = softmax_of(layer, ex.load(scores))
        share = with_statistics(context, ("max", "sum"), terms, batch * heads * count, keys, share)
        plan_map(context, share, scores.value)
        _multiply_heads(context, scores, v, by_head.slice(2, start, count))
    _finish(context, layer, result)
