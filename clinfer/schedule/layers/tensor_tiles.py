"""What `gemm_tensor` needs to know of its tiles, whatever the type of its operands."""

from clinfer.ir.expr import FLOAT32
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.codegen.warpgroups import warpgroup_functions
from clinfer.schedule.matmul_choice import Choice, Problem, resident_groups, tile_count


def describe_tensor_tiles(
    context: Context,
    builder: KernelBuilder,
    problem: Problem,
    choice: Choice,
    depth_of_a_split: int,
    type_of_a: str,
) -> None:
    """`type_of_a` is as PTX names it."""
    builder.use_header("tensor_cores")
    builder.includes.append("tensor_tiles")
    builder.define(TILE_ROWS=choice.tile_rows, TILE_COLS=choice.tile_cols, STAGES=choice.stages)
    builder.define(ITEM_ROWS=choice.item_rows, ITEM_COLS=choice.item_cols, SPLIT=choice.splits > 1)
    builder.define(WARPGROUPS=choice.variant == "warpgroup")
    builder.sizes(split_depth=depth_of_a_split, splits=choice.splits)
    builder.local_bytes, tiles = choice.local_bytes, tile_count(problem, choice)
    if choice.variant == "warpgroup":
        builder.use_header("warpgroups")
        builder.includes.append("warpgroup_slices")
        builder.define(TILE_BYTES=choice.local_bytes, RESIDENT=resident_groups(choice, context.device))
        builder.functions.append(warpgroup_functions(choice.item_rows, choice.item_cols, type_of_a))
        builder.can_be_stage = False
    if choice.splits > 1:
        partial = context.scratch(FLOAT32, tiles * choice.splits * choice.tile_rows * choice.tile_cols)
        builder.pointer("PARTIAL", partial, writes=True)
        builder.pointer("COUNTER", context.counters(tiles), writes=True)
    builder.grid(tiles * choice.splits, choice.group_size)
