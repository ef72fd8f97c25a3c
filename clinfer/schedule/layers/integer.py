"""Plans IntegerConv. Both operands stay bytes in memory, and are widened as they are loaded."""

from dataclasses import replace
from math import prod

import numpy as np

from clinfer.ir.expr import INT32
from clinfer.ir.integer import EXACT_FLOAT_TERMS, IntegerConv
from clinfer.ir.tensor import TEXEL, Array, ceil_div, round_up
from clinfer.schedule.codegen.context import Context, plan_layer
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.layers.cpu_blocks import cpu_blocks
from clinfer.schedule.layers.matmul import Left, describe_left, left_of_conv
from clinfer.schedule.matmul_choice import GPU_PANEL, Problem, candidates
from clinfer.schedule.storage import Storage, stored_type

_GPU_ITEM_ROWS = 4
_BUSY_ITEMS = 1024  # work-items that keep one compute unit busy


def _pack(layer: IntegerConv, panel: int, depth: int) -> Array:
    """[group, panel, depth + 1, column]. What is no weight holds the zero point, and so counts as zero."""
    filters, *window, channels = layer.weight.shape
    cols = filters // layer.groups
    columns = np.zeros((layer.groups, round_up(cols, panel), depth + 1), layer.weight.dtype)
    columns[:, :cols] = layer.weight_zero.array().reshape(layer.groups, cols, 1)
    by_tap = columns[:, :cols, :depth].reshape(layer.groups, cols, *window, -1)
    by_tap[..., :channels] = layer.weight.array().reshape(layer.groups, cols, *window, channels)
    return columns.reshape(-1, panel, depth + 1).swapaxes(1, 2).reshape(-1)


def _start(
    context: Context, template: str, layer: IntegerConv, left: Left, problem: Problem, panel: int
) -> tuple[KernelBuilder, Storage]:
    depth, stride = problem.depth, round_up(problem.cols, panel) * (problem.depth + 1)
    views = [(t.value.key, t.shape, t.strides, t.offset) for t in (layer.weight, layer.weight_zero)]
    packed = context.constant(
        repr((views, layer.groups, panel)),
        layer.weight.dtype,
        layer.groups * stride,
        lambda: _pack(layer, panel, depth),
        shared=layer.weight.value.label is not None,
    )
    builder = context.start_kernel(template, "gemm_operands")
    describe_left(builder, left, layer.groups, depth)
    builder.sizes(cols=problem.cols, packed_depth=depth + 1, b_batch_stride=stride)
    builder.sizes(batch_rows=0, batch_cols=problem.cols)
    zero = builder.access(context.storage(layer.x_zero.value)).load(
        builder.scalar_argument(layer.x_zero.offset)
    )
    builder.define(PANEL=panel, A_ZERO=zero)
    return builder, packed


def _define_reader(
    builder: KernelBuilder, name: str, storage: Storage, kind: str, lanes: int, less: str = "0"
) -> None:
    """Define `LOAD_<name>(at)` as `lanes` bytes widened to `kind`. Addresses are multiples of four."""
    access = builder.access(storage)
    if builder.device.is_cpu:
        raw = access.load("at", lanes)
    else:
        raw = f"*(__global const {stored_type(storage.dtype)}{lanes} *)({access.name} + (at))"
    builder.macros[f"LOAD_{name}(at)"] = f"(convert_{kind}{lanes}({raw}) - ({kind}){less})"


def _plan_cpu(context: Context, layer: IntegerConv, left: Left, problem: Problem) -> None:
    """The float kernel is the fastest that a CPU has, and exact while its blocks are short."""
    choice = candidates(problem.sized_by(context.typical), context.device)[0]
    choice = replace(choice, tile_depth=min(choice.tile_depth, EXACT_FLOAT_TERMS))
    builder, packed = _start(context, "gemm_panel", layer, left, problem, choice.item_cols)
    builder.define(INTEGER_SUMS=True, STAGE_A=True, STAGE_B=True, ITEM_ROWS=choice.item_rows)
    builder.define(BLOCK_DEPTH=choice.tile_depth, MOST_ROWS=choice.tile_rows)
    builder.define(CARRIED_SUMS=choice.tile_rows * choice.tile_cols)
    _define_reader(builder, "A", left.storage, "float", 16, "A_ZERO")
    _define_reader(builder, "B", packed, "float", 16)
    lanes = 4 if layer.groups > 1 and problem.cols % 16 else 16  # a vector must not run into the next group
    write_epilogue(context, builder, layer, layer.weight.shape[0], lanes, INT32)
    block_rows, block_panels, blocks = cpu_blocks(problem, choice, context.device.compute_units)
    builder.sizes(block_rows=block_rows, block_panels=block_panels)
    builder.grid(blocks, 1)


def _plan_gpu(context: Context, layer: IntegerConv, left: Left, problem: Problem) -> None:
    builder, packed = _start(context, "gemm_integer", layer, left, problem, GPU_PANEL)
    _define_reader(builder, "A", left.storage, "int", 4, "A_ZERO")
    _define_reader(builder, "B", packed, "int", 4)
    write_epilogue(context, builder, layer, layer.weight.shape[0], 4, INT32)
    group_size = context.group_size(min(128, context.device.local_memory // (16 * _GPU_ITEM_ROWS)))
    tiles = layer.groups * ceil_div(problem.rows, _GPU_ITEM_ROWS) * ceil_div(problem.cols, 4)
    most_slices = min(group_size // 8, problem.depth // 32)
    slices = 1
    while (
        2 * slices <= most_slices
        and context.typical(tiles) * slices < _BUSY_ITEMS * context.device.compute_units
    ):
        slices *= 2
    builder.define(ITEM_ROWS=_GPU_ITEM_ROWS, SLICES=slices)
    builder.grid(ceil_div(tiles * slices, group_size), group_size)


@plan_layer.register
def plan_integer_conv(layer: IntegerConv, context: Context) -> None:
    filters, *window, channels = layer.weight.shape
    left = left_of_conv(context, layer.x, layer.window, layer.groups)
    problem = Problem(
        batches=layer.groups,
        rows=left.rows,
        cols=filters // layer.groups,
        depth=prod(window) * round_up(channels, TEXEL),
        taps=layer.window.taps if left.window else 0,
        is_conv=True,
        half=False,
        image=False,
        tensor_cores=False,
    )
    has_panels = context.device.is_cpu and "gemm_panel" not in context.device.avoided
    (_plan_cpu if has_panels else _plan_gpu)(context, layer, left, problem)
