"""Plans Attention layers with any number of queries."""

from dataclasses import replace
from functools import partial

from clinfer.ir import expr as ex
from clinfer.ir.extent import same, today
from clinfer.ir.layers import Attention, Map
from clinfer.ir.tensor import Tensor, allocate, ceil_div, split_dims
from clinfer.plan.capabilities import MATRIX_UNITS
from clinfer.schedule.codegen.context import Context, plan_layer
from clinfer.schedule.codegen.expression import use_vector_math
from clinfer.schedule.layers.attention_operands import (
    cpu_lanes,
    largest_divisor,
    read_halves,
    start_attention,
)
from clinfer.schedule.matmul_choice import HALF_SUMS
from clinfer.schedule.precision import LONGEST_SUM
from clinfer.schedule.variants import Variant

_many = partial(Variant, work="Attention", sample="attention", serves="Any number")
PANEL = _many("attention_panel", rank=3, on="cpu", stage_in=("layers",))
MATRIX = _many(
    "attention_matrix", rank=4, needs=("matrix_units",), serves="Any number, in halves", takes_floats=False
)
TILED = _many("attention_tiled", rank=5, needs=("local",), serves="Any number, where local memory is fast")
REGISTER = _many("attention_register", rank=TILED.rank)  # either may stand in for the other
_MATRIX_BANDS = 4  # sub-groups in a group of `attention_matrix`


def _fits_local_memory(layer: Attention, context: Context) -> bool:
    device, pitch = context.device, max(layer.q.shape[3], layer.v.shape[3]) // 4 | 1
    needed = 32 * 16 * (2 * pitch + 9 + 2)  # queries, keys or values, weights, shares
    is_wanted = device.capabilities.fast_local or not context.allows(REGISTER)
    return is_wanted and needed <= device.local_memory and device.max_work_group >= 64


def _with_queries_last(node: ex.Expr, layer: Attention, context: Context) -> ex.Expr | None:
    """A bias or a mask from a transposed copy, if that is constant or serves several heads."""
    if node.op != "load" or ex.source(node) is None or node.dtype.itemsize > 4:
        return None
    (batch, heads, queries, _), keys, read = layer.q.shape, layer.k.shape[2], node.payload
    outer, *inner = split_dims(read.dims, (batch * heads, queries, keys)) or [[]]
    if [len(dims) for dims in inner] != [1, 1] or any(same(inner[0][0][1], stride) for stride in (0, 1)):
        return None
    shape, strides = zip(*outer, *inner[1], *inner[0])
    sizes = tuple(1 if same(stride, 0) else size for size, stride in zip(shape, strides))
    once, copy = Tensor(read.value, sizes, strides, read.offset), allocate(sizes, read.dtype)
    if once.is_constant:
        key, is_shared = f"transposed {read.value.key, sizes, strides, read.offset}", bool(read.value.label)
        storage = context.constant(key, copy.dtype, copy.size, lambda: once.array().ravel(), is_shared)
        context.bind(copy.value, storage)
    elif today(once.size) < today(read.size) and 8 * once.size < context.device.max_allocation:
        context.bind(copy.value, context.scratch(copy.dtype, copy.size))
        plan_layer(Map(output=copy.value, expr=ex.load(once)), context)
    else:
        return None
    return ex.load(copy.expand(shape).move_axis(len(shape) - 1, len(shape) - 2))


@PANEL.plans(Attention)
def _plan_panel(layer: Attention, context: Context) -> None:
    batch, heads, queries, _ = layer.q.shape
    vectors = 1 if context.typical(queries) <= 16 else 4
    context.report.kernel = PANEL.name
    # Its lanes are queries, so it would otherwise gather each vector of such a tensor.
    score = ex.rewrite(layer.score, partial(_with_queries_last, layer=layer, context=context))
    builder = start_attention(replace(layer, score=score), context, "attention_panel", 16, cpu_lanes(layer))
    use_vector_math(builder, 16)
    at_once, room = vectors if context.device.vector_width >= 16 else 1, context.device.tile_vectors
    builder.define(VECTORS=vectors, AT_ONCE=at_once, TILE=min(room // 2 * 2, 6) if at_once == 1 else 4)
    builder.grid(batch * heads * ceil_div(queries, 16 * vectors), 1)


def _is_in_halves(layer: Attention, context: Context) -> bool:
    return context.wants_half(layer) and all(
        context.storage(x.value).is_half for x in (layer.q, layer.k, layer.v)
    )


def _fits_matrix_units(layer: Attention, context: Context) -> bool:
    device, size, value_size = context.device, layer.q.shape[3], layer.v.shape[3]
    lanes, rows = MATRIX_UNITS[device.capabilities.matrix]
    words = _MATRIX_BANDS * rows * (size // 2 + 28) + 18 * size + 16 * (value_size + 4)
    return (
        _is_in_halves(layer, context)
        and size % 16 == value_size % 16 == 0
        and (value_size + 32) * rows // lanes + 32 <= device.traits.registers
        and value_size <= 128
        and 4 * words <= device.local_memory
        and _MATRIX_BANDS * lanes <= device.max_work_group
    )


@MATRIX.plans(Attention, when=_fits_matrix_units)
def _plan_matrix(layer: Attention, context: Context) -> None:
    (batch, heads, queries, _), unit = layer.q.shape, MATRIX_UNITS[context.device.capabilities.matrix]
    builder = start_attention(layer, context, MATRIX.name, 1, 4)
    builder.use_matrix_units()
    read_halves(layer, context, builder)
    builder.grid(batch * heads * ceil_div(queries, _MATRIX_BANDS * unit.rows), _MATRIX_BANDS * unit.lanes)


@TILED.plans(Attention, when=_fits_local_memory)
def _plan_tiled(layer: Attention, context: Context) -> None:
    (batch, heads, queries, _), device = layer.q.shape, context.device
    groups = batch * heads * ceil_div(queries, 32)
    # With few groups, more work-items in each hide the waits.
    most = 2 if context.typical(groups) < 4 * device.cores else 4
    item_queries = max(min(most, device.traits.item_queries), ceil_div(8 * 32, device.max_work_group))
    item_queries += item_queries == 3
    builder = start_attention(layer, context, "attention_tiled", 1, 4)
    builder.define(ITEM_QUERIES=item_queries, LONG_SUMS=layer.k.shape[2] > LONGEST_SUM)
    builder.define(HALF_SUMS=(is_half := _is_in_halves(layer, context) and context.allows(HALF_SUMS)))
    if is_half:
        builder.use_header(HALF_SUMS.name)
        read_halves(layer, context, builder)
        context.report.kernel += " half"
    builder.grid(groups, 8 * 32 // item_queries)


@REGISTER.plans(Attention)
def _plan_register(layer: Attention, context: Context) -> None:
    (batch, heads, queries, _), device = layer.q.shape, context.device
    group_size = context.group_size(min(128, device.local_memory // 16))
    leaves_cores_idle = context.typical(batch * heads * queries) < 128 * device.cores
    team = min(8, group_size) if leaves_cores_idle or layer.k.shape[2] > LONGEST_SUM else 1
    builder = start_attention(layer, context, "attention_register", 1, 4)
    quads, registers = layer.v.shape[3] // 4, device.traits.registers
    is_whole = device.is_cpu or layer.q.shape[3] + 4 * quads + 32 <= registers
    slices = 1 if is_whole else quads // largest_divisor(quads, registers // 12)
    builder.define(TEAM=team, SLICES=slices, KEEPS_QUERY=is_whole)
    builder.grid(batch * heads * ceil_div(queries, group_size // team) * slices, group_size)
