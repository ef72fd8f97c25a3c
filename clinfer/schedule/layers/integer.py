"""Plans IntegerConv. Both operands stay bytes in memory, and are widened as they are loaded."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np

from clinfer.ir.expr import FLOAT32, INT32, walk
from clinfer.ir.extent import divides
from clinfer.ir.integer import EXACT_FLOAT_TERMS, IntegerConv
from clinfer.ir.tensor import TEXEL, Array, DType, ceil_div, round_up
from clinfer.schedule.codegen.context import Context, plan_layer
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.layers.cpu_blocks import cpu_blocks
from clinfer.schedule.layers.matmul import default_choice
from clinfer.schedule.layers.matmul_operands import Left, describe_left, left_of_conv
from clinfer.schedule.layers.tensor_tiles import describe_tensor_tiles
from clinfer.schedule.layers.winograd import WINOGRAD, start_winograd, suits_winograd, transformed_integers
from clinfer.schedule.matmul_choice import (
    GEMM_PANEL,
    GPU_DEPTH_STEP,
    GPU_PANEL,
    Choice,
    Problem,
    candidates,
    product_variant,
    split_depth,
)
from clinfer.schedule.storage import Storage, stored_type

product_variant("gemm_integer", serves="8-bit products", sample="integers")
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


def _packed(
    context: Context, layer: IntegerConv, layout: str, dtype: DType, extent: int, pack: Callable[[], Array]
) -> Storage:
    views = [(t.value.key, t.shape, t.strides, t.offset) for t in (layer.weight, layer.weight_zero)]
    is_shared = layer.weight.value.label is not None
    return context.constant(repr((layer.groups, views, layout)), dtype, extent, pack, is_shared)


def _start_product(
    context: Context, template: str, layer: IntegerConv, left: Left, problem: Problem, per_element: int = 1
) -> KernelBuilder:
    builder = context.start_kernel(template, "gemm_operands")
    describe_left(builder, left, layer.groups, problem.depth, per_element)
    builder.sizes(cols=problem.cols, batch_rows=0, batch_cols=problem.cols)
    _define_zero(context, builder, layer)
    return builder


def _define_zero(context: Context, builder: KernelBuilder, layer: IntegerConv) -> None:
    zero = layer.x_zero
    if zero.is_constant:
        builder.define(A_ZERO=builder.scalar_argument(int(zero.array())))
    else:
        builder.define(
            A_ZERO=builder.access(context.storage(zero.value)).load(builder.scalar_argument(zero.offset))
        )


def _start(
    context: Context, template: str, layer: IntegerConv, left: Left, problem: Problem, panel: int
) -> tuple[KernelBuilder, Storage]:
    depth, stride = problem.depth, round_up(problem.cols, panel) * (problem.depth + 1)
    packed = _packed(
        context,
        layer,
        f"bytes {panel}",
        layer.weight.dtype,
        layer.groups * stride,
        lambda: _pack(layer, panel, depth),
    )
    builder = _start_product(context, template, layer, left, problem)
    builder.sizes(packed_depth=depth + 1, b_batch_stride=stride)
    builder.define(PANEL=panel)
    return builder, packed


def _define_reader(
    builder: KernelBuilder, name: str, storage: Storage, kind: str, lanes: int, less: str = "0"
) -> None:
    """Define `LOAD_<name>(at)` as `lanes` bytes widened to `kind`. Addresses are multiples of four."""
    access = builder.access(storage)
    if builder.device.is_cpu or not builder.has_pointer(storage):
        raw = access.load("at", lanes)
    else:
        raw = f"*(__global const {stored_type(storage.dtype)}{lanes} *)({access.name} + (at))"
    builder.macros[f"LOAD_{name}(at)"] = f"(convert_{kind}{lanes}({raw}) - ({kind}){less})"


def _cpu_choice(context: Context, problem: Problem) -> Choice:
    return candidates(problem.sized_by(context.typical), context.device)[0]


def _finish_panels(
    context: Context, builder: KernelBuilder, layer: IntegerConv, problem: Problem, choice: Choice
) -> None:
    builder.define(ITEM_ROWS=choice.item_rows, BLOCK_DEPTH=choice.tile_depth, MOST_ROWS=choice.tile_rows)
    builder.define(CARRIED_SUMS=choice.tile_rows * choice.tile_cols)
    lanes = 4 if layer.groups > 1 and problem.cols % 16 else 16  # a vector must not run into the next group
    write_epilogue(context, builder, layer, layer.weight.shape[0], lanes, INT32)
    block_rows, block_panels, blocks = cpu_blocks(problem, choice, context.device.cores)
    builder.sizes(block_rows=block_rows, block_panels=block_panels)
    builder.grid(blocks, 1)


def _plan_cpu(context: Context, layer: IntegerConv, left: Left, problem: Problem) -> None:
    """In floats, which are exact while the blocks are short."""
    choice = _cpu_choice(context, problem)
    choice = replace(choice, tile_depth=min(choice.tile_depth, EXACT_FLOAT_TERMS))
    builder, packed = _start(context, "gemm_panel", layer, left, problem, choice.item_cols)
    builder.define(INTEGER_SUMS=True, STAGE_A=True, STAGE_B=True)
    _define_reader(builder, "A", left.storage, "float", 16, "A_ZERO")
    _define_reader(builder, "B", packed, "float", 16)
    _finish_panels(context, builder, layer, problem, choice)


def _pack_words(layer: IntegerConv, panel: int, words: int) -> Array:
    """[group, panel, word, column], each word four int8 along the depth; and then each column's total."""
    centred, cols = _centred(layer), layer.weight.shape[0] // layer.groups
    channels = centred.shape[3]
    by_tap = np.pad(centred, [(0, 0)] * 3 + [(0, -channels % TEXEL)]).reshape(layer.groups, cols, -1)
    columns = np.zeros((layer.groups, round_up(cols, panel), 4 * words), np.int8)
    columns[:, :cols, : by_tap.shape[2]] = by_tap
    panels = columns.view(np.int32).reshape(-1, panel, words).swapaxes(1, 2)
    return np.concatenate([panels.reshape(-1), columns.sum(axis=2, dtype=np.int32).reshape(-1)]).view(FLOAT32)


def _describe_words(
    context: Context, builder: KernelBuilder, layer: IntegerConv, panel: int, words: int
) -> None:
    columns = round_up(layer.weight.shape[0] // layer.groups, panel)
    packed = _packed(
        context,
        layer,
        f"words {panel}",
        FLOAT32,
        layer.groups * columns * (words + 1),
        lambda: _pack_words(layer, panel, words),
    )
    builder.sizes(
        packed_depth=words, b_batch_stride=columns * words, totals_at=layer.groups * columns * words
    )
    builder.define(PANEL=panel)
    builder.pointer("B", packed)


def _plan_vnni(context: Context, layer: IntegerConv, left: Left, problem: Problem) -> None:
    """Four bytes travel and multiply as one float does."""
    in_words = replace(problem, depth=problem.depth // 4)
    choice = _cpu_choice(context, in_words)
    builder = _start_product(context, "gemm_panel", layer, left, problem, per_element=4)
    _describe_words(context, builder, layer, choice.item_cols, round_up(in_words.depth, 2))
    shift = 128 * (layer.x.dtype == np.int8)
    builder.define(BYTE_DOT=True, A_SHIFT=shift, STAGE_A=bool(shift or left.window))
    builder.define(A_POINTER=f"((__global const float *){builder.access(left.storage).name})")
    builder.macros["LOAD_A(at)"] = (
        "as_float16(as_uint16(FROM_GLOBAL(16, A_POINTER + (at))) ^ A_SHIFT * 0x01010101u)"
    )
    _finish_panels(context, builder, layer, in_words, choice)
    context.report.kernel = f"{choice} of bytes"


def _pack_pairs(filters: Array, groups: int, panel: int) -> Array:
    """[group, panel, word, column], each word two int16 along the depth."""
    cols = len(filters) // groups
    by_tap = np.pad(filters, [(0, 0)] * 3 + [(0, -filters.shape[3] % TEXEL)]).reshape(groups, cols, -1)
    columns = np.ascontiguousarray(np.pad(by_tap, [(0, 0), (0, -cols % panel), (0, 0)]), np.int16).view(
        FLOAT32
    )
    return columns.reshape(-1, panel, columns.shape[2]).swapaxes(1, 2).reshape(-1)


def _plan_pairs(context: Context, layer: IntegerConv, left: Left, problem: Problem) -> None:
    """Two bytes, widened to 16 bits, travel and multiply as one float does. No sum saturates."""
    in_words = replace(problem, depth=problem.depth // 2)
    choice = _cpu_choice(context, in_words)
    panel, stride = choice.item_cols, round_up(problem.cols, choice.item_cols) * in_words.depth
    packed = _packed(
        context,
        layer,
        f"pairs {panel}",
        FLOAT32,
        layer.groups * stride,
        lambda: _pack_pairs(_centred(layer), layer.groups, panel),
    )
    builder = _start_product(context, "gemm_panel", layer, left, problem, per_element=2)
    builder.sizes(packed_depth=in_words.depth, b_batch_stride=stride)
    builder.define(PANEL=panel, PAIR_DOT=True, STAGE_A=True)
    builder.pointer("B", packed)
    access = builder.access(left.storage)
    halves = (
        f"as_float8(convert_short16({access.load(f'2 * (at) + {x}', 16)}) - (short)A_ZERO)" for x in (0, 16)
    )
    builder.macros["LOAD_A(at)"] = f"(float16)({', '.join(halves)})"
    _finish_panels(context, builder, layer, in_words, choice)
    context.report.kernel = f"{choice} of pairs"


def _plan_winograd(context: Context, layer: IntegerConv, left: Left, problem: Problem) -> None:
    panel, words = 16, round_up(layer.weight.shape[3], TEXEL) // 2
    packed = _packed(
        context,
        layer,
        "winograd",
        FLOAT32,
        round_up(problem.cols, panel) * 16 * words,
        lambda: _pack_pairs(transformed_integers(_centred(layer)), 1, panel),
    )
    builder = start_winograd(layer, context, panel, words)
    _define_zero(context, builder, layer)
    _define_reader(builder, "X", left.storage, "short", 16, "A_ZERO")
    builder.pointer("WEIGHT", packed)


def _plan_gpu(context: Context, layer: IntegerConv, left: Left, problem: Problem) -> None:
    if not context.device.is_cpu and (dot := context.device.capabilities.dot4) and _has_signed_weights(layer):
        builder = _start_product(context, "gemm_integer", layer, left, problem)
        _describe_words(context, builder, layer, GPU_PANEL, problem.depth // 4)
        builder.define(DOT_PRODUCT=True, A_SHIFT=128 * (layer.x.dtype == np.uint8))
        builder.use_dot_product()
        builder.pointer("A", left.storage)
        context.report.kernel += f" by {dot}"
    else:
        builder, packed = _start(context, "gemm_integer", layer, left, problem, GPU_PANEL)
        _define_reader(builder, "A", left.storage, "int", 4, "A_ZERO")
        _define_reader(builder, "B", packed, "int", 4)
    write_epilogue(context, builder, layer, layer.weight.shape[0], 4, INT32)
    item_rows = context.device.traits.byte_rows
    group_size = context.group_size(min(128, context.device.local_memory // (16 * item_rows)))
    tiles = layer.groups * ceil_div(problem.rows, item_rows) * ceil_div(problem.cols, 4)
    most_slices = min(group_size // 8, problem.depth // 32)
    slices = 1
    while 2 * slices <= most_slices and context.typical(tiles) * slices < _BUSY_ITEMS * context.device.cores:
        slices *= 2
    builder.define(ITEM_ROWS=item_rows, SLICES=slices)
    builder.grid(ceil_div(tiles * slices, group_size), group_size)


def _centred(layer: IntegerConv) -> Array:
    return layer.weight.array().astype(np.int16) - layer.weight_zero.array().reshape(-1, 1, 1, 1)


def _has_signed_weights(layer: IntegerConv) -> bool:
    """Whether they are int8 once their zero points are off, which is how quantisers make them by default."""
    (low, high), zeros = layer.weight.value.extremes, layer.weight_zero.array()
    return bool(low - zeros.max() >= -128 and high - zeros.min() <= 127)


def _pack_for_tensor_cores(layer: IntegerConv, depth: int, packed_depth: int) -> Array:
    """[filter, depth] of int8, and then each group's totals as int32, in whole vectors."""
    centred, cols = _centred(layer), layer.weight.shape[0] // layer.groups
    filters, *window, channels = centred.shape
    rows = np.zeros((filters, packed_depth), np.int8)
    totals = np.zeros((layer.groups, round_up(cols, 8)), np.int32)
    rows[:, :depth].reshape(filters, *window, -1)[..., :channels] = centred
    totals[:, :cols] = centred.sum(axis=(1, 2, 3)).reshape(layer.groups, cols)
    return np.concatenate([rows.reshape(-1), totals.reshape(-1).view(np.int8)])


def _plan_tensor(context: Context, layer: IntegerConv, left: Left, problem: Problem) -> None:
    """Two bytes travel and multiply as one half does, so the tiles are those for halves."""
    in_halves = replace(problem, depth=problem.depth // 2, half=True, tensor_cores=True)
    compiled = context.compiled_choices.setdefault(
        (problem.taps > 0, *(x.op for x in walk([layer.expr]))), set()
    )
    choice = default_choice(context, in_halves.sized_by(context.typical), "direct", compiled)
    compiled.add(choice.kernel)
    filters, packed_depth = layer.weight.shape[0], round_up(problem.depth, 2 * GPU_DEPTH_STEP)
    packed = _packed(
        context,
        layer,
        "tensor",
        np.dtype(np.int8),
        filters * packed_depth + 4 * layer.groups * round_up(problem.cols, 8),
        lambda: _pack_for_tensor_cores(layer, problem.depth, packed_depth),
    )
    builder = _start_product(context, "gemm_tensor", layer, left, problem)
    builder.sizes(
        packed_depth=packed_depth,
        b_batch_stride=problem.cols * packed_depth,
        totals_at=filters * packed_depth,
    )
    type_of_a = "s8" if layer.x.dtype == np.int8 else "u8"
    describe_tensor_tiles(context, builder, in_halves, choice, 2 * split_depth(in_halves, choice), type_of_a)
    has_zero = not layer.x_zero.is_constant or layer.x_zero.array().any()
    builder.define(PANEL=1, INTEGER_SUMS=True, HALF=False, A_IS_SIGNED=layer.x.dtype == np.int8)
    builder.define(CONSTANT_B=True, FILLS_PADDING=bool(has_zero) and problem.taps > 0)
    builder.define(NARROW_A=not all(divides(16, step) for step in [*left.steps, problem.depth]))
    builder.pointer("A", left.storage)
    builder.pointer("B", packed)
    is_wide = choice.item_cols % 32 == 0 and (layer.groups == 1 or problem.cols % 8 == 0)
    write_epilogue(context, builder, layer, filters, 8 if is_wide else 4, INT32)
    context.report.kernel = f"{choice} of bytes"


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
    device = context.device
    if context.allows(GEMM_PANEL):
        plan = _plan_pairs if device.capabilities.pair_dot and device.vector_width == 8 else _plan_cpu
        may_transform = context.options.conv == "auto" and context.allows(WINOGRAD)
        if plan is _plan_pairs and may_transform and suits_winograd(layer, context):
            plan = _plan_winograd
        plan = _plan_vnni if device.capabilities.dot4 and _has_signed_weights(layer) else plan
    elif context.multiplies_on_tensor_cores(half=True) and device.max_work_group >= 256:
        plan = _plan_tensor if _has_signed_weights(layer) else _plan_gpu
    else:
        plan = _plan_gpu
    plan(context, layer, left, problem)
