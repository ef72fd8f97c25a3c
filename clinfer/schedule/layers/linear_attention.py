"""Plans LinearAttention layers: one launch for a whole sequence."""

from clinfer.ir.layers import Map
from clinfer.ir.linear_attention import LinearAttention
from clinfer.ir.tensor import ceil_div, round_up
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.expression import write_expression
from clinfer.schedule.codegen.lanes import Space
from clinfer.schedule.variants import Variant

LINEAR_ATTENTION = Variant(
    "linear_attention",
    "Linear attention",
    "The delta rule and its kin",
    "linear attention",
    stage_in=("decoding",),
    shares_memory=False,
)
_LEVELS = 16  # of a column, that a GPU's work-item keeps in registers


@LINEAR_ATTENTION.plans(LinearAttention)
def _plan(layer: LinearAttention, context: Context) -> None:
    builder, rows = context.start_kernel("linear_attention"), layer.batch * layer.tokens
    lanes, run = (16, 16) if context.device.is_cpu else (1, 4)
    slices = 1 << (ceil_div(layer.depth, _LEVELS) - 1).bit_length()
    group_size = context.group_size(min(32 * slices, 256, context.device.local_memory // 32))
    if context.staging and context.staging.is_decoding:
        group_size = context.stage_group_size_or(group_size)
    slices = min(slices, group_size)
    strips = ceil_div(layer.size, group_size // slices * lanes)
    builder.define(SLICES=slices, LEVELS=round_up(ceil_div(layer.depth, slices), run), RUN=run, STRIPS=strips)
    builder.define(QUERY_HEADS=layer.query_heads, KEY_HEADS=layer.key_heads, HEADS=layer.heads)
    builder.define(READERS=layer.readers, DEPTH=layer.depth, SIZE=layer.size)
    builder.define(DECAYS=0 if layer.decay is None else layer.decays, HAS_RATE=layer.rate is not None)
    by_head, of_state = {"row": rows, "head": layer.heads}, {"sample": layer.batch, "head": layer.heads}
    operands = {
        "query": (layer.query, by_head | {"head": layer.query_heads, "level": layer.depth}, run),
        "key": (layer.key, by_head | {"head": layer.key_heads, "level": layer.depth}, run),
        "value": (layer.value, by_head | {"col": layer.size}, lanes),
        "decay": (layer.decay, by_head | {"level": layer.decays}, run if layer.decays > 1 else 1),
        "rate": (layer.rate, by_head, 1),
        "past": (layer.past, of_state | {"level": layer.depth, "col": layer.size}, lanes),
    }
    for name, (root, coordinates, width) in operands.items():
        if root is not None:
            write_expression(
                context, builder, f"{name}_of", root, Space(coordinates, [*coordinates][-1], width)
            )
    if layer.slot:
        write_epilogue(
            context, builder, Map(output=layer.slot, expr=layer.expr), layer.size, lanes, suffix="_slot"
        )
    write_epilogue(context, builder, layer, layer.size, lanes)
    builder.define(STORE_STATE="epilogue_slot" if layer.slot else "epilogue")
    builder.sizes(
        tokens=layer.tokens, kept=layer.kept, first_state_row=0 if layer.slot else rows * layer.readers
    )
    builder.grid(layer.batch * layer.readers * strips, group_size)
