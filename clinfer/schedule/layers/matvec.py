"""Plans MatVec layers. They read the weights where products of many rows do, so both share one copy."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from math import gcd

from clinfer.ir import expr as ex
from clinfer.ir.expr import FLOAT16, FLOAT32
from clinfer.ir.extent import exceeds, same, select
from clinfer.ir.layers import Layer, Map, MatMul, Normalize
from clinfer.ir.matvec import FEW_ROWS, MatVec, Weights, part_starts, suits_matvec, width_of
from clinfer.ir.packed import PackedMatMul, PackedWeights
from clinfer.ir.tensor import Tensor, allocate, ceil_div, round_up
from clinfer.schedule.codegen.context import Context, plan_layer
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.exact_rounding import with_inexact_scale
from clinfer.schedule.codegen.expression import write_expression
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.codegen.lanes import Space
from clinfer.schedule.layers.elementwise import write_stages
from clinfer.schedule.layers.nibble_shape import nibble_shape
from clinfer.schedule.layers.packed import (
    GPU_PACKED_PANEL,
    ROUND_PANELS,
    PackedLayout,
    describe_format,
    may_round,
    rounds_on_panels,
    use_rounding,
)
from clinfer.schedule.layers.packing import Layout, filters_of, pack
from clinfer.schedule.matmul_choice import GPU_DEPTH_STEP, GPU_PANEL, cpu_panel
from clinfer.schedule.storage import Storage
from clinfer.schedule.variants import ANY_STRETCH, Variant

_one_row = partial(Variant, work="One row", sample="one row", stage_in=ANY_STRETCH)
PANEL = _one_row(
    "matvec_panel", serves="One row times 4,096 weights or more; up to 16 in a decode step", on="cpu"
)
TILED = _one_row("matvec_tiled", serves="One row times 4,096 weights or more", rank=1)
NIBBLES = _one_row(
    "matvec_nibbles",
    serves="One row times 4-bit weights",
    sample="one row of nibbles",
    needs=("tensor_cores", "bulk_copies"),
    takes_images=False,
)
_LEAST_CPU_BYTES = 96 << 10  # of weights, that are worth a work-item of their own
_HELD_BYTES, _MOST_ROWS = 256 << 10, 80  # of a CPU work-item
_PREFETCHED_BYTES = 2048  # over all the panels that it reads at once
_GROUP_SIZE = 256
_BUSY_ITEMS = 768  # work-items on a compute unit, beyond which each takes more of the depth


@dataclass(frozen=True)
class _Part:
    storage: Storage
    panel: int
    depth: int  # as packed
    scales_at: int = 0
    zeros_at: int = 0


def _part(context: Context, weights: Weights, on_panels: bool, half: bool) -> _Part:
    if isinstance(weights, PackedWeights):
        packed = PackedLayout(
            weights, cpu_panel(weights.cols, context.device) if on_panels else GPU_PACKED_PANEL
        )
        return _Part(packed.storage(context), packed.panel, packed.depth, packed.scales_at, packed.zeros_at)
    filters, dtype = filters_of(weights), FLOAT16 if half else FLOAT32
    if on_panels:
        layout = Layout(cpu_panel(filters.cols, context.device), filters.depth(), dtype)
    else:
        panel = 1 if context.multiplies_on_tensor_cores(half) else GPU_PANEL
        layout = Layout(panel, round_up(filters.depth(), GPU_DEPTH_STEP), dtype)
    return _Part(pack(context, filters, layout), layout.panel, layout.depth)


def _describe_parts(builder: KernelBuilder, layer: MatVec, parts: list[_Part], tile_cols: int) -> int:
    """Returns the number of tiles."""
    starts = part_starts(layer.parts)
    widths = [end - start for start, end in pairwise(starts)]
    first_tiles = [0, *accumulate(ceil_div(width, tile_cols) for width in widths)]
    for index, (part, weights) in enumerate(zip(parts, layer.parts)):
        sizes = {"cols": width_of(weights), "width": widths[index], "start": starts[index]}
        sizes |= {"first_tile": first_tiles[index], "scales_at": part.scales_at, "zeros_at": part.zeros_at}
        builder.sizes(**{f"{name}{index}": size for name, size in sizes.items()})
        builder.macros |= {f"B{index}": builder.access(part.storage).name, f"panel{index}": str(part.panel)}
    choices = "".join(f"tile < first_tile{index} ? name##{index - 1} : " for index in range(1, len(parts)))
    builder.macros["OF_PART(name)"] = f"({choices}name##{len(parts) - 1})"
    builder.sizes(tiles=first_tiles[-1])
    builder.define(TILE_COLS=tile_cols, PACKED_DEPTH=parts[0].depth)
    return first_tiles[-1]


def _plan_panels(
    context: Context, builder: KernelBuilder, layer: MatVec, parts: list[_Part], rows: int
) -> None:
    weights, device, is_one = layer.parts[0], context.device, same(rows, 1)
    is_packed, rounds = isinstance(weights, PackedWeights), rounds_on_panels(context, weights)
    room = device.tile_vectors  # unpacking to floats takes three vectors for each sum
    vectors = min(max(room // 3, 1) if is_packed and not rounds else room, 4) if is_one else max(room // 6, 1)
    tile_rows = 1 if is_one else 5 if rounds and room > 6 else 4
    tiles = _describe_parts(builder, layer, parts, 16 * vectors)
    if isinstance(weights, PackedWeights):
        builder.define(STEP=gcd(weights.block, 32), ROUNDS=rounds, DOT_vnni=bool(device.capabilities.dot4))
        if rounds:
            use_rounding(builder, weights)
            builder.includes.append(ROUND_PANELS.name)
            context.report.kernel += " byte"
    else:
        half = parts[0].storage.is_half
        builder.define(B_TYPE="half" if half else "float", WEIGHT_BYTES=2 if half else 4)
        builder.macros["LOAD_B(from)"] = "load_loose_halves16(from)" if half else "FROM_GLOBAL(16, from)"
    nbytes = sum(part.storage.nbytes for part in parts)
    most = (
        1 if is_one else min(max(_HELD_BYTES // (layer.depth * (1 if rounds else 4)), tile_rows), _MOST_ROWS)
    )
    # Many rows are shared among the cores. With few, each core holds them all and takes some of the columns.
    blocks, has_many = ceil_div(rows, most), exceeds(rows, FEW_ROWS * device.cores)
    block_rows = ceil_div(rows, select(has_many, round_up(blocks, device.cores), blocks))
    span = (
        context.span(tiles, _LEAST_CPU_BYTES * tiles // nbytes) if is_one else ceil_div(tiles, device.cores)
    )
    span = select(has_many, tiles, span)
    ahead = _PREFETCHED_BYTES // ceil_div(16 * vectors, max(part.panel for part in parts))
    builder.define(TILE_ROWS=tile_rows, MOST_ROWS=most, AHEAD=ahead)
    builder.sizes(span=span, rows=rows, block_rows=block_rows)
    builder.grid(ceil_div(rows, block_rows) * ceil_div(tiles, span), 1)


def _prefetch_constants(context: Context, builder: KernelBuilder, layer: MatVec) -> None:
    """Such as a normalisation's gains, which the stream of weights has long pushed out of the cache."""
    hints = []
    for value in layer.sources():
        if value.data is not None and (storage := context.storage(value)).extent <= 4 * layer.depth:
            sectors = f"(__global const int8 *){builder.access(storage).name}"
            hints.append(f"if ((me) < {ceil_div(storage.nbytes, 32)}) PREFETCH({sectors} + (me));")
    builder.macros["PREFETCH_CONSTANTS(me)"] = " ".join(hints)


def _plan_tiles(context: Context, builder: KernelBuilder, layer: MatVec, parts: list[_Part]) -> None:
    device, weights, panel = context.device, layer.parts[0], parts[0].panel
    group_size = context.group_size(min(_GROUP_SIZE, device.local_memory // 64))
    quads = min(max(panel // 4, 1), 4, group_size)
    tiles = _describe_parts(builder, layer, parts, 4 * quads)
    if isinstance(weights, PackedWeights):
        step = max(32 // weights.bits, 8)
        step_bytes = step * weights.bits // 2 + 4 * weights.scales.itemsize + 16 * weights.zeros.ndim // 2
        if may_round(context, weights) and not device.traits.has_slow_shifts:
            builder.use_dot_product()
            use_rounding(builder, weights)
            builder.define(ROUNDS=True)
            context.report.kernel += " byte"
    else:
        half, step = parts[0].storage.is_half, 8 if panel == 1 else 4
        step_bytes = 4 * step * parts[0].storage.dtype.itemsize
        builder.define(B_TYPE="half" if half else "float", WEIGHT_BYTES=2 if half else 4)
    # Every group computes the row, so there are only as many as fill the device, unless teams get too narrow.
    busy, in_flight = _BUSY_ITEMS * device.cores, device.bytes_in_flight
    local_memory = device.local_memory
    if (staging := context.staging) and context.stage_group_size:
        local_memory = min(local_memory, staging.local_bytes)
        if 4 * tiles <= (resident := staging.group_size * staging.groups):
            group_size, busy = staging.group_size, resident
            in_flight *= max(_BUSY_ITEMS * device.cores // resident, 1)
    slices, steps = group_size // quads, ceil_div(layer.depth, step)
    narrowest = 8 if 4 * tiles <= busy else 32
    while slices > 1 and (
        slices >= 2 * steps or (tiles * quads * slices > busy and quads * slices > narrowest)
    ):
        slices //= 2
    room = (local_memory - 17 * group_size - 256) // (4 * step)
    chunk_steps = ceil_div(steps, ceil_div(steps, room))
    turns = ceil_div(chunk_steps, slices)
    at_once = ceil_div(turns, ceil_div(turns, max(in_flight // step_bytes, 1)))
    builder.define(PANEL=panel, STEP=step, SLICES=slices, CHUNK=step * chunk_steps, AT_ONCE=at_once)
    builder.use_subgroups(group_size if group_size >= device.capabilities.subgroup_width else 1)
    _prefetch_constants(context, builder, layer)
    builder.grid(ceil_div(tiles * quads * slices, group_size), group_size)
    context.report.kernel += f" {4 * group_size // slices} slices {slices}"


def _plan_nibbles(context: Context, builder: KernelBuilder, layer: MatVec, parts: list[_Part]) -> None:
    shape = nibble_shape(layer, context)
    assert shape
    builder.use_header("tensor_cores")
    builder.use_header("bulk_copies")
    builder.includes.append("subgroups")
    builder.define(SLICES=shape.slices, BATCH=shape.batch, AHEAD=shape.ahead)
    builder.define(IN_HALVES=context.wants_half(layer))
    builder.local_bytes = shape.local_bytes
    _prefetch_constants(context, builder, layer)
    builder.grid(_describe_parts(builder, layer, parts, 8 * shape.panels), shape.group_size)
    context.report.kernel += f" {8 * shape.panels} slices {shape.slices}"


def _plan_apart(layer: MatVec, context: Context) -> None:
    """As the layers that it stands for, on a device where its own kernel is wrong."""
    row = allocate((1, layer.depth), FLOAT32, padded=True)
    element = ex.cast(layer.row, FLOAT32)
    stages = Normalize(output=row.value, expr=element, ops=layer.ops, terms=layer.terms, length=layer.depth)
    steps: list[Layer] = [stages if layer.ops else Map(output=row.value, expr=element)]
    col, own, joined = ex.position((layer.output.size,), 0), ex.accumulator(FLOAT32), ex.literal(0, FLOAT32)
    for start, part in zip(part_starts(layer.parts), layer.parts):
        product = allocate((width_of(part),), FLOAT32)
        if isinstance(part, Tensor):
            steps.append(MatMul(output=product.value, expr=own, a=row, b=part))
        else:
            steps.append(PackedMatMul(output=product.value, expr=own, a=row, weights=part))
        joined = ex.where((col >= start) & (col < start + product.size), ex.at(product, col - start), joined)
    final = ex.rewrite(
        layer.expr, lambda node: ex.cast(joined, node.dtype) if node.op == "accumulator" else None
    )
    for step in (*steps, Map(output=layer.output, expr=final)):
        plan_layer(step, context)


@plan_layer.register
def plan_matvec(layer: MatVec, context: Context) -> None:
    (context.planner_for(layer) or _plan_apart)(layer, context)


def _plan(layer: MatVec, context: Context, variant: Variant, rows: int = 1) -> None:
    on_panels = variant is PANEL
    dense = [filters_of(part) for part in layer.parts if isinstance(part, Tensor)]
    half = all((x.tensor.dtype == FLOAT16 or context.wants_half(layer)) and x.fits_half() for x in dense)
    parts = [_part(context, weights, on_panels, half) for weights in layer.parts]
    builder = context.start_kernel(variant.name, "matvec_operands")
    lanes = 16 if on_panels else 4
    if isinstance(layer.parts[0], PackedWeights):
        describe_format(builder, layer.parts[0], lanes)
    space = Space({"row": rows, "col": layer.depth}, "col", lanes)
    builder.define(DEPTH=layer.depth, STAGES=len(layer.ops), VECTOR=f"float{lanes}")
    if layer.ops:
        write_stages(context, builder, layer.ops, layer.terms, space)
    row = layer.row if context.device.exact_division else with_inexact_scale(layer.row, layer.terms)
    row, is_for_half = ex.cast(row, FLOAT32), context.wants_half(layer)
    write_expression(
        context, builder, "element_of_row", row, space, statistics=FLOAT32, is_for_half=is_for_half
    )
    write_epilogue(context, builder, layer, part_starts(layer.parts)[-1], lanes)
    if on_panels:
        _plan_panels(context, builder, layer, parts, rows)
    elif variant is NIBBLES:
        _plan_nibbles(context, builder, layer, parts)
    else:
        _plan_tiles(context, builder, layer, parts)


def _as_matvec(layer: MatMul | PackedMatMul) -> MatVec | None:
    """With all its rows in `row`."""
    if isinstance(layer, MatMul) and not (layer.b.is_constant and layer.b.rank == 2 and layer.scale is None):
        return None
    weights, depth = layer.b if isinstance(layer, MatMul) else layer.weights, layer.a.shape[-1]
    if layer.a.rank != 2 or not suits_matvec(weights):
        return None
    form = {"output": layer.output, "expr": layer.expr, "origins": layer.origins}
    return MatVec(**form, row=ex.load(layer.a), depth=int(depth), parts=(weights,))  # type: ignore[arg-type]


def _takes_rows(layer: MatMul | PackedMatMul, context: Context) -> bool:
    """Only a decoder's plans are worth a guard on their rows."""
    if (matvec := _as_matvec(layer)) is None or context.device.tile_vectors < 4:
        return False
    rows = layer.a.shape[0]
    return rounds_on_panels(context, matvec.parts[0]) or (context.has_state and rows <= FEW_ROWS)


@PANEL.plans(MatMul, when=_takes_rows)
@PANEL.plans(PackedMatMul, when=_takes_rows)
def _plan_rows(layer: MatMul | PackedMatMul, context: Context) -> None:
    matvec = _as_matvec(layer)
    assert matvec
    _plan(matvec, context, PANEL, layer.a.shape[0])


PANEL.plans(MatVec)(partial(_plan, variant=PANEL))
NIBBLES.plans(MatVec, when=nibble_shape)(partial(_plan, variant=NIBBLES))
TILED.plans(MatVec)(partial(_plan, variant=TILED))
