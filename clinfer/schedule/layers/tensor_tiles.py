"""What the kernels on NVIDIA's tensor cores need to know of their tiles."""

from clinfer.ir.expr import FLOAT32
from clinfer.ir.extent import is_free, least
from clinfer.plan.device_info import DeviceInfo
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.codegen.warpgroups import product_functions
from clinfer.schedule.matmul_choice import Choice, Problem, depth_step, resident_groups, tile_count


def stage_tiles(builder: KernelBuilder, stages: int, nbytes: int, resident: int, warpgroups: bool) -> None:
    """For `staged_tiles.cl`."""
    builder.use_header("tensor_cores")
    builder.includes.append("staged_tiles")
    builder.define(STAGES=stages, TILE_BYTES=nbytes, WARPGROUPS=warpgroups)
    builder.local_bytes = nbytes
    if warpgroups:
        builder.use_header("warpgroups")
        builder.define(RESIDENT=resident)


def _may_persist(problem: Problem, choice: Choice, device: DeviceInfo) -> bool:
    """One warpgroup could be a stage, and four have no registers for it. A watchdog needs short groups."""
    if choice.variant != "warpgroup" or choice.group_size not in (256, 384) or device.quirks.watchdog:
        return False
    return not is_free(problem.depth) and problem.depth > depth_step(problem, choice) * (choice.stages - 2)


def describe_tensor_tiles(
    context: Context,
    builder: KernelBuilder,
    problem: Problem,
    choice: Choice,
    depth_of_a_split: int,
    type_of_a: str,
) -> None:
    """For `gemm_tensor`. `type_of_a` is as PTX names it."""
    device, tiles, warpgroups = context.device, tile_count(problem, choice), choice.variant == "warpgroup"
    resident, groups = resident_groups(choice, device), tiles * choice.splits
    stage_tiles(builder, choice.stages, choice.local_bytes, resident, warpgroups)
    builder.includes.append("tensor_tiles")
    builder.define(TILE_ROWS=choice.tile_rows, TILE_COLS=choice.tile_cols)
    builder.define(ITEM_ROWS=choice.item_rows, ITEM_COLS=choice.item_cols, SPLIT=choice.splits > 1)
    builder.sizes(split_depth=depth_of_a_split, splits=choice.splits)
    if warpgroups:
        builder.includes.append("warpgroup_slices")
        builder.functions.append(product_functions(choice.item_rows, choice.item_cols, type_of_a))
    if choice.splits > 1:
        partial = context.scratch(FLOAT32, groups * choice.tile_rows * choice.tile_cols)
        builder.pointer("PARTIAL", partial, writes=True)
        builder.pointer("COUNTER", context.counters(tiles), writes=True)
    elif type_of_a == "f16" and resident == 1 and _may_persist(problem, choice, device):
        builder.define(PERSISTS=True)
        groups = least(tiles, device.cores)
    builder.grid(groups, choice.group_size)
