"""Plans MatMul and Conv layers. Both are products; a convolution gathers its left side."""

from dataclasses import replace
from math import prod

from clinfer.ir.expr import FLOAT16, FLOAT32, walk
from clinfer.ir.extent import is_free, today
from clinfer.ir.layers import Conv, Layer, MatMul
from clinfer.ir.packed import PackedMatMul, PackedWeights
from clinfer.ir.tensor import Tensor, ceil_div, coalesce, round_up
from clinfer.schedule.codegen.context import Context, plan_layer
from clinfer.schedule.layers.matmul_launcher import Launcher
from clinfer.schedule.layers.matmul_operands import Left, Operands, describe_left, left_of_conv
from clinfer.schedule.layers.packed import (
    GPU_PACKED_PANEL,
    PackedLayout,
)
from clinfer.schedule.layers.packing import Filters, Layout, filters_of, pack
from clinfer.schedule.layers.window import plan_window
from clinfer.schedule.matmul_choice import (
    GPU_DEPTH_STEP,
    GPU_PANEL,
    Choice,
    Problem,
    choose,
    choose_stage,
)
from clinfer.schedule.tuning_keys import find_record, matmul_fields

_MOST_PATCH_BYTES = 32 << 20


def _layout(context: Context, layer: Layer, filters: Filters, problem: Problem, choice: Choice) -> Layout:
    right = filters.tensor
    if choice.is_on_tensor_cores:
        half = problem.half or problem.bits == 16
    elif right.is_constant:
        half = right.dtype == FLOAT16 or context.wants_half(layer)
        half = half and filters.fits_half()
    else:
        half = context.storage(right.value).is_half
    dtype = FLOAT16 if half else FLOAT32
    if choice.variant == "panel":
        return Layout(choice.item_cols, problem.depth, dtype)
    return Layout(
        1 if choice.is_on_tensor_cores else GPU_PANEL, round_up(problem.depth, GPU_DEPTH_STEP), dtype
    )


def _plan_im2col(launcher: Launcher) -> None:
    """Works in slices of rows, so that the patches never take much memory."""
    context, problem, left = launcher.context, launcher.problem, launcher.operands.left
    row_elements = problem.batches * problem.depth
    budget = min(_MOST_PATCH_BYTES, context.device.max_allocation // 2) // (
        row_elements * left.storage.dtype.itemsize
    )
    slice_rows = ceil_div(left.rows, int(ceil_div(left.rows, max(budget, 1))))
    patches = context.scratch(left.storage.dtype, slice_rows * row_elements)
    first = 0
    while first < left.rows:
        rows = min(slice_rows, left.rows - first)
        builder, items = context.start_kernel("im2col", "gemm_operands"), rows * row_elements // 4
        span, group_size = context.span(items, 4096), context.group_size(128)
        offset = left.offset + first * left.row_stride
        describe_left(
            builder, replace(left, rows=rows, first_row=first, offset=offset), problem.batches, problem.depth
        )
        builder.sizes(span=span)
        builder.reader("A", left.storage)
        builder.writer("PATCHES", patches)
        builder.grid(ceil_div(items, span * group_size), group_size)
        operands = replace(
            launcher.operands, left=Left(patches, rows, 0, problem.depth, row_elements, first_row=first)
        )
        sliced = replace(launcher, operands=operands, problem=replace(problem, rows=rows))
        getattr(sliced, launcher.choice.form)()
        first += slice_rows


def default_choice(context: Context, problem: Problem, conv: str, compiled: set[Choice]) -> Choice:
    device, staging = context.device, context.staging
    wins = problem.tensor_cores and device.tensor_cores_win(problem.half)
    is_stage = context.stage_group_size and wins and conv != "im2col"
    staged = choose_stage(problem, device, staging, compiled) if is_stage and staging else None
    return staged or choose(problem, device, None, conv, compiled)


def _plan_matmul(context: Context, operands: Operands) -> None:
    problem = operands.problem(context)
    context.problems[problem.key] = problem
    conv = context.options.conv
    tuned = find_record(context.tuning, matmul_fields(problem, conv)) or find_record(
        context.tuning, problem.fields
    )
    layer = operands.layer
    if conv == "auto" and not tuned and (plan_otherwise := context.planner_for(layer)):
        context.report.problem = problem.key
        plan_otherwise(layer, context)
        return
    structure = (problem.taps > 0, problem.half, *(node.op for node in walk([operands.layer.expr])))
    compiled = context.compiled_choices.setdefault(structure, set())
    # Only defaults count as compiled, so that tuning one layer changes no other.
    typical = problem.sized_by(context.typical)
    choice = default_choice(context, typical, conv, compiled)
    compiled.add(choice.kernel)
    if tuned:
        choice = choose(problem.sized_by(today), context.device, tuned, conv, compiled)
    if is_free(problem.depth):  # at another depth, some share might be empty
        choice = replace(choice, splits=1)
    context.report.kernel, context.report.problem = str(choice), problem.key
    if isinstance(right := operands.right, PackedWeights):
        packed = PackedLayout(right, choice.item_cols if choice.variant == "panel" else GPU_PACKED_PANEL)
        launcher = Launcher(context, operands, problem, choice, packed, packed.storage(context))
    else:
        layout = _layout(context, layer, right, problem, choice)
        launcher = Launcher(context, operands, problem, choice, layout, pack(context, right, layout))
    if choice.method == "im2col":
        _plan_im2col(launcher)
    else:
        getattr(launcher, choice.form)()


@plan_layer.register
def plan_matmul(layer: MatMul, context: Context) -> None:
    """The passes have left `a` in texels, with one stride for its batch axes."""
    a, b = layer.a, layer.b
    batch_dims = coalesce(zip(a.shape[:-2], a.strides))
    assert len(batch_dims) <= 1
    if not any(stride for _, stride in coalesce(zip(b.shape[:-2], b.strides))):
        b = Tensor(b.value, b.shape[-2:], b.strides[-2:], b.offset)
    batch_stride = batch_dims[0][1] if batch_dims else 0
    left = Left(
        context.storage(a.value), a.shape[-2], a.offset, batch_stride, a.strides[-2] * (a.shape[-2] > 1)
    )
    _plan_matmul(context, Operands(layer, left, filters_of(b, layer.scale), prod(a.shape[:-2])))


@plan_layer.register
def plan_packed_matmul(layer: PackedMatMul, context: Context) -> None:
    a = layer.a
    left = Left(context.storage(a.value), a.shape[0], a.offset, 0, a.strides[0] * (a.shape[0] > 1))
    _plan_matmul(context, Operands(layer, left, layer.weights, 1))


@plan_layer.register
def plan_conv(layer: Conv, context: Context) -> None:
    if layer.is_depthwise:
        if context.options.conv == "im2col":
            context.report.notes.append("direct, since a depthwise layer is no product")
        plan_window(layer, context)
        return
    x, weight, window, groups = layer.x, layer.weight, layer.window, layer.groups
    filters = Filters(weight.viewed((groups, weight.shape[0] // groups, *weight.shape[1:])), layer.scale)
    left = left_of_conv(context, x, window, groups)
    _plan_matmul(context, Operands(layer, left, filters, groups))
