"""Plans Prefix, Sort, LastIndex and Scatter layers.

A CPU's cores each go through their share in order. A GPU merges runs, and sorts a scatter's updates.
"""

from dataclasses import replace
from math import prod

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.expr import Expr
from clinfer.ir.extent import greatest, least, same, today
from clinfer.ir.layers import Layer, Map
from clinfer.ir.ordered import COMBINERS, LastIndex, Prefix, Scatter, Sort, order_key
from clinfer.ir.tensor import POSITIONS, DType, Tensor, allocate, ceil_div, constant
from clinfer.schedule.codegen.c_syntax import c_literal
from clinfer.schedule.codegen.context import Context, plan_layer
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.expression import write_expression
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.codegen.lanes import Space
from clinfer.schedule.storage import value_type
from clinfer.schedule.variants import Variant

PREFIX = Variant("prefix", "Running totals", "CumSum and its kin", "prefix")
SORT_SERIAL = Variant("sort_serial", "Sorting", "TopK, a row for each core", "selection", on="cpu")
MERGE_RUNS = Variant("merge_runs", "Sorting", "TopK, and a scatter's updates", "sort", rank=1)
SCATTER_SERIAL = Variant(
    "scatter_serial", "Scatters", "A range of the output for each core", "scatters", on="cpu"
)
SCATTER = Variant("scatter", "Scatters", "Those that reduce, once sorted", "scatter", rank=1)
LAST_INDEX = Variant("last_index", "Scatters", "Those that replace", "replacement", rank=2)
_MERGE_WAYS = 8  # more ways take fewer launches, and more searches in each
_MOST_UNSTORED_KEYS = 16384  # up to here, a launch that stores them costs more than computing them again
_LEAST_BLOCK = 16  # keys that one minimum stands for
_LEAST_SCATTERED = 65536  # elements that are worth waking another core for


def _start(context: Context, template: str, items: int, least_span: int) -> KernelBuilder:
    span, group_size = context.span(items, least_span), context.group_size(128)
    builder = context.start_kernel(template)
    builder.sizes(items=items, span=span)
    builder.grid(ceil_div(items, span * group_size), group_size)
    return builder


def _write_reader(context: Context, builder: KernelBuilder, name: str, tensor: Tensor) -> None:
    """Define `name(ARGUMENTS, an index for each axis)`."""
    space = Space({f"axis{axis}": size for axis, size in enumerate(tensor.shape)}, "axis0", 1)
    write_expression(context, builder, name, ex.load(tensor), space)


def _write_combiner(context: Context, builder: KernelBuilder, op: str, dtype: DType) -> None:
    """Define `combine(ARGUMENTS, 0, next, &total)`."""
    builder.define(SCALAR=value_type(dtype))
    combined = COMBINERS[op](ex.statistic(0, dtype), ex.accumulator(dtype))
    write_expression(context, builder, "combine", combined, Space({"unused": 1}, "unused", 1), dtype, dtype)


@PREFIX.plans(Prefix)
def plan_prefix(layer: Prefix, context: Context) -> None:
    outer, length, inner = layer.x.shape
    blocks = ceil_div(length, layer.block)
    builder = _start(context, "prefix", outer * blocks * inner, 16384 // least(length, layer.block))
    builder.sizes(length=length, inner=inner, block=layer.block, blocks=blocks)
    _write_reader(context, builder, "input", layer.x)
    _write_combiner(context, builder, layer.op, layer.x.dtype)
    write_epilogue(context, builder, layer, inner, 1, layer.x.dtype)


def _keys(layer: Sort, context: Context) -> tuple[Expr, int, int]:
    """What to sort by, in rising order; and the rows and their length."""
    key = order_key(ex.load(layer.x))
    context.require_type(key.dtype)
    return ~key if layer.descending else key, prod(layer.x.shape[:-1]), layer.x.shape[-1]


def _stored(context: Context, shape: tuple[int, ...], element: Expr) -> Tensor:
    result = allocate(shape, element.dtype)
    plan_layer(Map(output=result.value, expr=element), context)
    return result


@SORT_SERIAL.plans(Sort)
def _sort_serially(layer: Sort, context: Context) -> None:
    key, rows, length = _keys(layer, context)
    builder = _start(context, "sort_serial", rows, 16384 // length)
    builder.sizes(length=length, keep=layer.count)
    lanes = 16 if ex.compute_type(layer.x.dtype) in (ex.FLOAT32, ex.INT32) else 1
    builder.define(
        KEY=value_type(key.dtype),
        KEYS=value_type(key.dtype, lanes),
        KEY_LANES=lanes,
        DISTANCE=f"u{value_type(key.dtype)}",
        HIGHEST_KEY=c_literal(np.iinfo(key.dtype).max, key.dtype),
        LEAST_BLOCK=_LEAST_BLOCK,
    )
    for name, width in (("key_of", 1), ("keys_of", lanes)):
        space = Space({"row": rows, "col": length}, "col", width, starts_anywhere=True)
        write_expression(context, builder, name, key, space)
    lists = {
        "KEYS": (key.dtype, length),
        "SPARE_KEYS": (key.dtype, length),
        "INDICES": (ex.INT32, length),
        "SPARE_INDICES": (ex.INT32, length),
        "MINIMA": (key.dtype, ceil_div(length, _LEAST_BLOCK)),
    }
    for name, (dtype, room) in lists.items():
        builder.pointer(name, context.scratch(dtype, builder.groups * room), writes=True)
    write_epilogue(context, builder, layer, layer.count, 1, ex.INT32)


@MERGE_RUNS.plans(Sort)
def _sort_by_merging(layer: Sort, context: Context) -> None:
    """Each pass merges the runs within a span, and keeps only as many as can be in the result."""
    key, rows, length = _keys(layer, context)
    if key.op != "load" and today(layer.x.size) > _MOST_UNSTORED_KEYS:
        key = ex.load(_stored(context, (rows, length), key))
    order, run, is_last = Tensor(POSITIONS, (rows, length), (0, 1)), 1, False
    while not is_last:
        width = order.shape[1]
        is_last = width <= run * _MERGE_WAYS
        span = width if is_last else run * _MERGE_WAYS
        keep = layer.count if is_last else min(span, layer.count)
        builder = _start(context, "merge_runs", rows * width, 1024)
        builder.define(KEY=value_type(key.dtype))
        builder.sizes(width=width, run=run, merged=span, keep=keep)
        write_expression(context, builder, "key_of", key, Space({"row": rows, "col": length}, "col", 1))
        _write_reader(context, builder, "index_at", order)
        step: Layer = layer
        if is_last:
            width = keep
        else:
            width = width if keep == span else width // span * keep + least(width % span, keep)
            order, run = allocate((rows, width), ex.INT32), keep
            step = replace(layer, output=order.value, expr=ex.accumulator(ex.INT32))
        write_epilogue(context, builder, step, width, 1, ex.INT32)
    context.report.kernel = "merge_runs"


@SCATTER_SERIAL.plans(LastIndex)
def _find_last_serially(layer: LastIndex, context: Context) -> None:
    none = constant(-1, np.int32).expand((layer.output.size, 1))
    places = Tensor(POSITIONS, (layer.slots.size, 1), (1, 0))
    highest = Scatter(
        output=layer.output, expr=layer.expr, op="max", x=none, updates=places, slots=layer.slots
    )
    _scatter_serially(highest, context)


@LAST_INDEX.plans(LastIndex)
def plan_last_index(layer: LastIndex, context: Context) -> None:
    plan_layer(Map(output=layer.output, expr=ex.argument(-1)), context)
    builder = _start(context, "last_index", layer.slots.size, 16384)
    context.report.kernel = "last_index"
    builder.sizes(slots=layer.output.size)
    builder.pointer("TABLE", context.storage(layer.output), writes=True)
    _write_reader(context, builder, "slot_at", layer.slots)


def _write_operands(context: Context, builder: KernelBuilder, layer: Scatter, **lists: Tensor) -> None:
    builder.sizes(inner=layer.x.shape[1], updates=layer.slots.size)
    for name, tensor in {"input": layer.x, "update": layer.updates, **lists}.items():
        _write_reader(context, builder, name, tensor)
    _write_combiner(context, builder, layer.op, layer.x.dtype)


@SCATTER_SERIAL.plans(Scatter)
def _scatter_serially(layer: Scatter, context: Context) -> None:
    (slots, inner), output = layer.x.shape, layer.output
    # Each work-item reads every slot number, so there is no more than one for each core.
    work = greatest(layer.x.size, layer.updates.size)
    span = ceil_div(slots, least(ceil_div(work, _LEAST_SCATTERED), context.device.cores))
    builder = context.start_kernel("scatter_serial")
    builder.sizes(slots=slots, span=span)
    builder.grid(ceil_div(slots, span), 1)
    _write_operands(context, builder, layer, slot_at=layer.slots)
    # Totals are rounded to halves only at the end.
    exact = ex.INT32 if layer.x.dtype == ex.BOOL else ex.compute_type(layer.x.dtype)
    totals = context.place_output(output)
    in_place = layer.expr.op == "accumulator" and totals.dtype == exact and not output.has_gaps
    if not in_place:
        totals = context.scratch(exact, layer.x.size)
        write_epilogue(context, builder, layer, inner, 1, layer.x.dtype)
    builder.pointer("TOTALS", totals, writes=True)
    builder.define(IN_PLACE=in_place, SINGLE_COLUMN=same(inner, 1))


def _sorted_slots(context: Context, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The updates in the order of their slots, and the slots in that order."""
    if slots.is_constant and not slots.has_extents:
        numbers = slots.array()
        return constant(np.argsort(numbers, kind="stable"), np.int32), constant(np.sort(numbers))
    order, own = allocate(slots.shape, ex.INT32), ex.accumulator(ex.INT32)
    plan_layer(Sort(output=order.value, expr=own, x=slots, count=slots.size, descending=False), context)
    return order, _stored(context, slots.shape, ex.at(slots, ex.load(order)))


@SCATTER.plans(Scatter)
def plan_scatter(layer: Scatter, context: Context) -> None:
    if layer.slots not in context.sorted_slots:
        context.sorted_slots[layer.slots] = _sorted_slots(context, layer.slots)
    order, targets = context.sorted_slots[layer.slots]
    builder = _start(context, "scatter", layer.x.size, 16384)
    context.report.kernel = "scatter"
    _write_operands(context, builder, layer, index_at=order, target_at=targets)
    write_epilogue(context, builder, layer, layer.x.shape[1], 1, layer.x.dtype)
