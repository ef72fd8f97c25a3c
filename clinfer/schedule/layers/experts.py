"""Plans Route and Experts layers. One token and many read the same copy of the weights."""

from functools import partial
from math import gcd

from clinfer.ir import expr as ex
from clinfer.ir.experts import LONGEST_ROWS, NEAR, Experts, Route
from clinfer.ir.expr import FLOAT16, FLOAT32, INT32, Expr
from clinfer.ir.extent import same
from clinfer.ir.tensor import Tensor, ceil_div, round_up
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.expression import write_expression
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.codegen.lanes import Space
from clinfer.schedule.layers.packed import PackedLayout, describe_format
from clinfer.schedule.layers.packing import Filters, Layout, pack
from clinfer.schedule.precision import LONGEST_SUM
from clinfer.schedule.variants import ANY_STRETCH, Variant

ROUTE = Variant(
    "route", "Routing", "Choosing a token's experts", "routing", stage_in=ANY_STRETCH, shares_memory=False
)
_experts = partial(Variant, work="Experts", sample="experts")
ROW = _experts("experts_row", serves="One token", on="cpu", stage_in=ANY_STRETCH)
PANEL = _experts("experts_panel", serves="Many tokens", rank=1, on="cpu", stage_in=("layers",))
TILED = _experts("experts_tiled", serves="Many tokens", rank=2, on="gpu", needs=("local",))
VECTOR = _experts("experts_vector", serves="Few tokens", rank=3, stage_in=("decoding",))
_GPU_PANEL = 16
_MOST_ROWS = 512  # whose routes one work-group lists
_LEAST_CPU_WEIGHTS = 1 << 17  # that are worth a work-item of their own
_GROUP_SIZE, _TILE_QUADS, _TILED_BYTES = 256, 32, 27 << 10
_BUSY_ITEMS = 1024  # on a core


def _describe_choice(context: Context, builder: KernelBuilder, key: Expr, rows: int, count: int) -> None:
    builder.includes.append("choose_experts")
    write_expression(context, builder, "key_of", key, Space({"row": rows, "expert": count}, "expert", 1))


@ROUTE.plans(Route)
def _plan_route(layer: Route, context: Context) -> None:
    builder = context.start_kernel("route")
    _describe_choice(context, builder, layer.key, layer.rows, layer.count)
    builder.define(EXPERTS=layer.count, CHOSEN=layer.chosen, PREFERS_LAST=layer.prefers_last)
    builder.define(RIVALS_ARE_CHOSEN=layer.rivals == "chosen", RIVALS_ARE_NEAR=layer.rivals == "near")
    builder.define(HAS_SHARES=layer.rivals is not None, NEAR=f"{NEAR}f")
    write_epilogue(context, builder, layer, layer.output.size // layer.rows, 1, INT32)
    builder.grid(layer.rows, context.stage_group_size_or(context.group_size(min(max(layer.count, 32), 256))))


def _start(context: Context, layer: Experts, template: str, panel: int, lanes: int) -> KernelBuilder:
    weights, (_, chosen, depth) = layer.weights, layer.a.shape
    if isinstance(weights, Tensor):
        filters = Filters(weights.viewed((layer.count, layer.cols, 1, 1, depth)))
        half = (weights.dtype == FLOAT16 or context.wants_half(layer)) and filters.fits_half()
        layout = Layout(panel, filters.depth(), FLOAT16 if half and weights.is_constant else FLOAT32)
        storage, builder = pack(context, filters, layout), context.start_kernel(template)
        builder.reader("B", storage, lanes)
        builder.define(STEP=4, B_LANES=lanes, WEIGHT_BYTES=layout.dtype.itemsize)
        builder.define(PACKED_DEPTH=layout.depth, PANELS=layout.panels(filters))
    else:
        packed, builder = PackedLayout(weights, panel), context.start_kernel(template)
        storage = packed.storage(context)
        describe_format(builder, weights, lanes)
        builder.sizes(scales_at=packed.scales_at, zeros_at=packed.zeros_at)
        builder.define(STEP=32 // weights.bits, PACKED_DEPTH=packed.depth)
        builder.define(PANELS=weights.cols // layer.count // panel)
    builder.includes.append("expert_operands")
    builder.pointer("B", storage)
    builder.reader("A", context.storage(layer.a.value))
    builder.sizes(a_offset=layer.a.offset, a_row_stride=layer.a.strides[0], a_slot_stride=layer.a.strides[1])
    builder.define(EXPERTS=layer.count, CHOSEN=chosen, COLS=layer.cols, DEPTH=depth, PANEL=panel)
    builder.define(
        IS_SUMMED=layer.is_summed, IS_GATED=layer.gate is not None, HAS_BIAS=layer.bias is not None
    )
    if layer.bias is not None:
        space = Space({"expert": layer.count, "col": layer.cols}, "col", lanes)
        write_expression(context, builder, "bias_of", ex.cast(ex.load(layer.bias), FLOAT32), space)
    if layer.gate is not None:
        lanes = lanes if lanes == 16 else 1
        write_expression(
            context, builder, "gate", layer.gate, Space({"col": lanes}, "col", lanes), has_operands=True
        )
    write_epilogue(context, builder, layer, layer.cols // (1 if layer.gate is None else 2), lanes)
    return builder


def _read_routes(context: Context, builder: KernelBuilder, layer: Experts) -> None:
    builder.pointer("ROUTES", context.storage(layer.routes.value))
    builder.define(ROUTES_PITCH=layer.routes.shape[1])


def _start_on_cpu(context: Context, layer: Experts, template: str) -> tuple[KernelBuilder, int]:
    """With the number of tiles in a row."""
    panel = 64 if context.device.tile_vectors >= 12 else 32  # a pair of vectors at least, for a gate
    builder, tiles = _start(context, layer, template, panel, 16), ceil_div(layer.cols, panel)
    _read_routes(context, builder, layer)
    builder.define(TILES=tiles)
    return builder, tiles


@ROW.plans(Experts, when=lambda layer, _: same(layer.a.shape[0], 1) and layer.a.size <= LONGEST_ROWS)
def _plan_row(layer: Experts, context: Context) -> None:
    builder, tiles = _start_on_cpu(context, layer, "experts_row")
    builder.define(RUN=256 if isinstance(layer.weights, Tensor) else gcd(layer.weights.block, 32))
    tasks = tiles * (1 if layer.is_summed else layer.a.shape[1])
    span = context.span(tasks, 2 * _LEAST_CPU_WEIGHTS * tasks // layer.flops)
    builder.sizes(tasks=tasks, span=span)
    builder.grid(ceil_div(tasks, span), 1)


@PANEL.plans(Experts, when=lambda layer, _: not layer.is_summed)
def _plan_panel(layer: Experts, context: Context) -> None:
    (builder, tiles), rows = _start_on_cpu(context, layer, "experts_panel"), layer.a.shape[0]
    builder.reader("WIDE_A", context.storage(layer.a.value), 16)
    vectors = 4 if context.device.tile_vectors >= 24 else 1
    builder.define(
        MOST_ROWS=_MOST_ROWS, ITEM_ROWS=min(context.device.tile_vectors // 2 * 2, 6), ITEM_VECTORS=vectors
    )
    span = ceil_div(tiles * layer.a.shape[1], 8 * context.device.cores)  # few experts may have all the work
    builder.sizes(rows=rows, span=span)
    builder.grid(ceil_div(rows, _MOST_ROWS) * layer.count * ceil_div(tiles, span), 1)


def _shares_weights(layer: Experts, context: Context) -> bool:
    """Whether an expert has routes enough to be worth decoding into local memory."""
    (rows, chosen, _), device = layer.a.shape, context.device
    has_room = device.max_work_group >= 2 * _TILE_QUADS and device.local_memory >= _TILED_BYTES
    return has_room and not layer.is_summed and context.typical(rows) * chosen > 4 * layer.count


@TILED.plans(Experts, when=_shares_weights)
def _plan_tiled(layer: Experts, context: Context) -> None:
    builder, (rows, _, depth) = _start(context, layer, "experts_tiled", _GPU_PANEL, 4), layer.a.shape
    _read_routes(context, builder, layer)
    tiles = ceil_div(layer.cols, 4 * _TILE_QUADS)
    builder.define(MOST_ROWS=_MOST_ROWS, TILES=tiles, QUADS=_TILE_QUADS, LONG_SUMS=depth > LONGEST_SUM)
    builder.sizes(rows=rows)
    group_size = 1 << min(_GROUP_SIZE, context.device.max_work_group).bit_length() - 1
    builder.grid(ceil_div(rows, _MOST_ROWS) * layer.count * tiles, group_size)


@VECTOR.plans(Experts)
def _plan_vector(layer: Experts, context: Context) -> None:
    builder, device = _start(context, layer, "experts_vector", _GPU_PANEL, 4), context.device
    rows, chosen, depth = layer.a.shape
    group_size = context.group_size(min(_GROUP_SIZE, device.local_memory // 64))
    busy = _BUSY_ITEMS * device.cores
    if (staging := context.staging) and staging.is_decoding and context.stage_group_size:
        group_size, busy = staging.group_size, staging.group_size * staging.groups
    chooses = layer.key is not None and group_size > 1
    if layer.key is not None and chooses:
        _describe_choice(context, builder, layer.key, 1, layer.count)
    else:
        _read_routes(context, builder, layer)
    summed, step = chosen if layer.is_summed else 1, int(builder.macros["STEP"])
    routes, steps = rows * chosen // summed, summed * ceil_div(depth, step)
    columns = context.typical(routes) * round_up(layer.cols, 4)
    # Narrower tiles fill the device when a whole group's slices would not.
    quads = min(4 if columns * group_size >= 12 * busy else 2, group_size)
    slices = group_size // quads
    while slices > 1 and (slices >= 2 * steps or (columns // 4 * slices > busy and quads * slices > 16)):
        slices //= 2
    turns, tiles = ceil_div(steps, slices), ceil_div(layer.cols, 4 * quads)
    in_flight = device.bytes_in_flight
    most = max(in_flight // (64 if isinstance(layer.weights, Tensor) else 16), 1)
    builder.define(CHOOSES=chooses, PREFERS_LAST=layer.prefers_last, TILES=tiles, QUADS=quads, SLICES=slices)
    builder.define(AT_ONCE=ceil_div(turns, ceil_div(turns, most)))
    builder.sizes(tasks=routes * tiles)
    builder.grid(ceil_div(routes * tiles * quads * slices, group_size), group_size)
    context.report.kernel += f" {4 * quads} slices {slices}"
