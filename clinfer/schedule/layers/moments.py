"""Plans Moments layers: one launch reads the picture in many parts, and a second joins each group's."""

from dataclasses import replace

from clinfer.ir import expr as ex
from clinfer.ir.expr import FLOAT32, Expr
from clinfer.ir.extent import greatest, least
from clinfer.ir.moments import Moments
from clinfer.ir.tensor import allocate, ceil_div
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.expression import write_expression
from clinfer.schedule.codegen.lanes import Space
from clinfer.schedule.layers.elementwise import LEAST_CPU_WORK, plan_rows
from clinfer.schedule.variants import Variant

MOMENTS = Variant(
    "moments",
    "Group statistics",
    "Group and instance norms, with channels last",
    "group norm",
    stage_in=("layers",),
    shares_memory=False,
)
_GROUP_ITEMS = 16  # that lie side by side, and so read whole cache lines
_GROUPS_OF_A_CORE = 4
_MOST_READ_WHOLE = 6000  # elements of a group, for which the second launch alone is quicker
_FEWEST_STEPS, _MOST_STEPS = 8, 128  # of a work-item; the second bounds its rounding error


@MOMENTS.plans(Moments)
def plan_moments(layer: Moments, context: Context) -> None:
    (batch, pixels, _), depth = layer.x.shape, layer.depth
    sums = [ex.statistic(stage, FLOAT32) for stage in range(2)]
    if context.device.is_cpu or depth % 4 or context.typical(pixels) * depth > _MOST_READ_WHOLE:
        (counts, means, squares), parts = _plan_parts(layer, context)
        terms = [counts * means, squares + counts * ex.power(means - sums[0] / layer.count, 2)]
    else:
        grouped = layer.x.viewed((batch, pixels, layer.groups, depth)).move_axis(2, 1)
        x, parts = ex.cast(ex.load(grouped), FLOAT32), pixels
        terms = [x, ex.power(x - sums[0] / layer.count, 2)]
    length = depth * parts
    builder, _ = plan_rows(
        context, ("sum", "sum"), terms, batch * layer.groups, length, context.lanes(length)
    )
    builder.define(ONE_RESULT=False, RESULT_PLANES=2)
    builder.sizes(repeats=depth, plane_rows=layer.groups)
    finish = replace(layer, expr=layer.finished(*sums))
    write_epilogue(context, builder, finish, depth, 1, None, FLOAT32)


def _plan_parts(layer: Moments, context: Context) -> tuple[list[Expr], int]:
    """The counts, means and squared distances of each channel's parts, and how many parts it has."""
    (batch, pixels, channels), device = layer.x.shape, context.device
    lanes = context.wide_lanes(channels, layer.x.value)
    group_size = context.group_size(min(256, device.local_memory // (16 * lanes)))
    group_size = min(context.stage_group_size or group_size, group_size)
    team, row_items = max(group_size // _GROUP_ITEMS, 1), ceil_div(channels, lanes)
    steps = ceil_div(batch * pixels * row_items, _GROUPS_OF_A_CORE * device.cores * group_size)
    steps = _MOST_STEPS if device.is_cpu else least(greatest(steps, _FEWEST_STEPS), _MOST_STEPS)
    parts = ceil_div(pixels, steps * team)
    partial = allocate((3, batch * channels * parts), FLOAT32)
    context.bind(partial.value, storage := context.scratch(FLOAT32, partial.size))

    builder, items = context.start_kernel("moments"), batch * parts * row_items
    span = context.span(items, LEAST_CPU_WORK // (lanes * _MOST_STEPS))
    builder.sizes(items=items, row_items=row_items, span=span, channels=channels, pixels=pixels)
    builder.sizes(parts=parts, part_pixels=steps * team, plane=partial.shape[1])
    at_once = 1 if device.is_cpu else 8 if device.traits.registers > 128 else 4
    builder.define(TEAM=team, LANES=lanes, AT_ONCE=at_once)
    space = Space({"image": batch, "pixel": pixels, "col": channels}, "col", lanes)
    write_expression(context, builder, "pixel_at", ex.load(layer.x), space)
    builder.writer("PARTS", storage, lanes=1)
    builder.grid(ceil_div(ceil_div(items, span) * team, group_size), group_size)
    return [ex.load(partial.slice(0, plane, 1)) for plane in range(3)], parts
