"""Plans Subpixel layers."""

from clinfer.ir import expr as ex
from clinfer.ir.extent import divides
from clinfer.ir.subpixel import Subpixel
from clinfer.ir.tensor import TEXEL, ceil_div
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.expression import write_expression
from clinfer.schedule.codegen.lanes import Space
from clinfer.schedule.layers.elementwise import LEAST_CPU_WORK
from clinfer.schedule.variants import Variant

SUBPIXEL = Variant(
    "conv_subpixel",
    "Doubled pictures",
    "Finishes a 3×3 Conv after a nearest Resize by two",
    "doubled picture",
    stage_in=("layers",),
    shares_memory=False,
)


@SUBPIXEL.plans(Subpixel)
def plan_subpixel(layer: Subpixel, context: Context) -> None:
    x, filters = layer.x, layer.weight.shape[3]
    lanes, rows = context.wide_lanes(filters, layer.output), layer.output.size // filters
    lanes = lanes if divides(lanes, filters) else TEXEL
    builder, items = context.start_kernel(SUBPIXEL.name), layer.output.size // lanes
    span, group_size = (
        context.span(items, LEAST_CPU_WORK // lanes),
        context.stage_group_size_or(context.group_size(128)),
    )
    builder.sizes(items=items, row_items=filters // lanes, span=span)
    builder.sizes(height=x.shape[1], width=x.shape[2], channels=x.shape[3], x_offset=x.offset)
    builder.sizes(image_stride=x.strides[0], y_stride=x.strides[1], x_stride=x.strides[2])
    builder.reader("X", context.storage(x.value), 1)
    for name, tensor, count in (("sums_at", layer.sums, rows), ("weights_at", layer.weight, 9 * x.shape[3])):
        write_expression(
            context, builder, name, ex.load(tensor), Space({"row": count, "col": filters}, "col", lanes)
        )
    terms = [f"v.s{lane:x}" for lane in range(lanes)]
    while len(terms) > 1:
        terms = [f"({a} + {b})" for a, b in zip(terms, terms[len(terms) // 2 :])]
    builder.macros["SUM_OF_LANES(v)"] = terms[0]
    write_epilogue(context, builder, layer, filters, lanes)
    builder.grid(ceil_div(items, span * group_size), group_size)
