"""Plans Attention layers."""

from clinfer.ir.expr import FLOAT32
from clinfer.ir.extent import divides
from clinfer.ir.layers import Attention
from clinfer.ir.tensor import ceil_div
from clinfer.schedule.codegen.context import Context, plan_layer
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.expression import Space, use_vector_math, write_expression
from clinfer.schedule.codegen.kernel_builder import KernelBuilder

_FEW_QUERIES = 3


def _start(layer: Attention, context: Context, template: str, score_lanes: int, lanes: int) -> KernelBuilder:
    batch, heads, queries, size = layer.q.shape
    keys = layer.k.shape[2]
    builder = context.start_kernel(template, "attention_operands")
    builder.define(HEAD_SIZE=size, VALUE_SIZE=layer.v.shape[3], ZERO_UNDEFINED=layer.zero_undefined)
    builder.sizes(heads=heads, queries=queries, keys=keys)
    for name, tensor in (("q", layer.q), ("k", layer.k), ("v", layer.v)):
        strides = zip(("batch", "head", "token"), tensor.strides)
        builder.sizes(
            **{f"{name}_offset": tensor.offset}, **{f"{name}_{axis}_stride": s for axis, s in strides}
        )
        builder.reader(name.upper(), context.storage(tensor.value), lanes)
    space = Space({"head": batch * heads, "query": queries, "key": keys}, "query", score_lanes)
    write_expression(context, builder, "score", layer.score, space, FLOAT32)
    write_epilogue(context, builder, layer, layer.v.shape[3], lanes)
    return builder


def _fits_tensor_cores(layer: Attention, context: Context) -> bool:
    operands, size = (layer.q, layer.k, layer.v), layer.q.shape[3]
    if (
        not context.uses_tensor_cores
        or size != layer.v.shape[3]
        or size % 16
        or context.device.max_work_group < 128
    ):
        return False
    types = {context.storage(tensor.value).dtype for tensor in operands}
    steps = [step for tensor in operands for step in (tensor.offset, *tensor.strides[:3])]
    return len(types) == 1 and all(divides(16, step * dtype.itemsize) for step in steps for dtype in types)


def _fits_local_memory(layer: Attention, context: Context) -> bool:
    device, pitch = context.device, max(layer.q.shape[3], layer.v.shape[3]) // 4 | 1
    needed = 32 * 16 * (2 * pitch + 9 + 2)  # queries, keys or values, weights, shares
    is_wanted = device.has_fast_local_memory or "attention_register" in device.avoided
    return is_wanted and needed <= device.local_memory and device.max_work_group >= 64


@plan_layer.register
def plan_attention(layer: Attention, context: Context) -> None:
    batch, heads, queries, size = layer.q.shape
    device = context.device
    lanes = 4 if size % 16 or layer.v.shape[3] % 16 else 16
    if (
        device.is_cpu
        and context.typical(queries) <= _FEW_QUERIES
        and lanes == 16
        and "attention_row" not in device.avoided
    ):
        builder = _start(layer, context, "attention_row", 1, lanes)
        use_vector_math(builder, 16)
        builder.grid(batch * heads * queries, 1)
    elif device.is_cpu and "attention_panel" not in device.avoided:
        vectors = 1 if device.vector_width < 16 or context.typical(queries) <= 16 else 4
        builder = _start(layer, context, "attention_panel", 16, lanes)
        use_vector_math(builder, 16)
        builder.define(VECTORS=vectors)
        builder.grid(batch * heads * ceil_div(queries, 16 * vectors), 1)
    elif _fits_tensor_cores(layer, context) and "attention_tensor" not in device.avoided:
        builder = _start(layer, context, "attention_tensor", 1, 4)
        builder.use_header("tensor_cores")
        half = context.storage(layer.q.value).is_half
        builder.define(HALF=half, BLOCK=64 if half else 32)
        for name, tensor in (("Q", layer.q), ("K", layer.k), ("V", layer.v)):
            builder.pointer(name, context.storage(tensor.value))
        builder.grid(batch * heads * ceil_div(queries, 64), 128)
    elif _fits_local_memory(layer, context) and "attention_tiled" not in device.avoided:
        groups = batch * heads * ceil_div(queries, 32)
        # With few groups, more work-items in each hide the waits.
        item_queries = (
            2 if context.typical(groups) < 4 * device.compute_units and device.max_work_group >= 128 else 4
        )
        builder = _start(layer, context, "attention_tiled", 1, 4)
        builder.define(ITEM_QUERIES=item_queries)
        builder.grid(groups, 8 * 32 // item_queries)
    else:
        group_size = context.group_size(min(128, device.local_memory // 16))
        team = (
            min(8, group_size) if context.typical(batch * heads * queries) < 128 * device.compute_units else 1
        )
        builder = _start(layer, context, "attention_register", 1, 4)
        builder.define(TEAM=team)
        builder.grid(batch * heads * ceil_div(queries, group_size // team), group_size)
