"""Plans Prefix, Sort, LastIndex and Scatter layers."""

from clinfer.ir import expr as ex
from clinfer.ir.extent import least
from clinfer.ir.layers import Map
from clinfer.ir.ordered import COMBINERS, LastIndex, Prefix, Scatter, Sort
from clinfer.ir.tensor import DType, Tensor, ceil_div
from clinfer.schedule.codegen.context import Context, plan_layer
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.expression import Space, write_expression
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.storage import value_type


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


@plan_layer.register
def plan_prefix(layer: Prefix, context: Context) -> None:
    outer, length, inner = layer.x.shape
    blocks = ceil_div(length, layer.block)
    builder = _start(context, "prefix", outer * blocks * inner, 16384 // least(length, layer.block))
    builder.sizes(length=length, inner=inner, block=layer.block, blocks=blocks)
    _write_reader(context, builder, "input", layer.x)
    _write_combiner(context, builder, layer.op, layer.x.dtype)
    write_epilogue(context, builder, layer, inner, 1, layer.x.dtype)


@plan_layer.register
def plan_sort(layer: Sort, context: Context) -> None:
    rows, width = layer.order.shape
    builder = _start(context, "merge_runs", rows * width, 1024)
    builder.define(KEY=value_type(layer.keys.dtype))
    builder.sizes(width=width, run=layer.run, merged=layer.span, keep=layer.keep)
    _write_reader(context, builder, "key_of", layer.keys)
    _write_reader(context, builder, "index_at", layer.order)
    write_epilogue(context, builder, layer, layer.output.size // rows, 1, ex.INT32)


@plan_layer.register
def plan_last_index(layer: LastIndex, context: Context) -> None:
    plan_layer(Map(output=layer.output, expr=ex.argument(-1)), context)
    builder = _start(context, "last_index", layer.slots.size, 16384)
    context.report.kernel = "last_index"
    builder.sizes(slots=layer.output.size)
    builder.pointer("TABLE", context.storage(layer.output), writes=True)
    _write_reader(context, builder, "slot_at", layer.slots)


@plan_layer.register
def plan_scatter(layer: Scatter, context: Context) -> None:
    inner = layer.x.shape[1]
    builder = _start(context, "scatter", layer.x.size, 16384)
    builder.sizes(inner=inner, updates=layer.order.size)
    operands = {
        "input": layer.x,
        "update": layer.updates,
        "index_at": layer.order,
        "target_at": layer.targets,
    }
    for name, tensor in operands.items():
        _write_reader(context, builder, name, tensor)
    _write_combiner(context, builder, layer.op, layer.x.dtype)
    write_epilogue(context, builder, layer, inner, 1, layer.x.dtype)
