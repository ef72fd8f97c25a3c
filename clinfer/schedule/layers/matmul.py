"""Plans MatMul and Conv layers. Both are products; a convolution gathers its left side."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.ir.expr import FLOAT16, FLOAT32, walk
from clinfer.ir.extent import all_same, divides, is_free, today
from clinfer.ir.layers import Conv, Layer, MatMul, Window
from clinfer.ir.packed import PackedMatMul, PackedWeights
from clinfer.ir.tensor import Tensor, ceil_div, coalesce, round_up
from clinfer.schedule.codegen.context import Context, plan_layer
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.layers.cpu_blocks import cpu_blocks
from clinfer.schedule.layers.packed import (
    GPU_PACKED_PANEL,
    ROUNDED_BLOCK,
    PackedLayout,
    decode_as_b,
    may_round,
    use_rounding,
)
from clinfer.schedule.layers.packing import Filters, Layout, filters_of, pack, suits_half
from clinfer.schedule.layers.tensor_tiles import describe_tensor_tiles
from clinfer.schedule.layers.window import plan_window
from clinfer.schedule.matmul_choice import (
    GEMM_TENSOR,
    GPU_DEPTH_STEP,
    GPU_PANEL,
    HALF_SUMS,
    Choice,
    Problem,
    choose,
    choose_stage,
    split_depth,
    tile_count,
)
from clinfer.schedule.memory import footprint
from clinfer.schedule.precision import HALF_LIMIT, LONGEST_SUM
from clinfer.schedule.storage import Storage
from clinfer.schedule.tuning_keys import find_record, matmul_fields

_MOST_PATCH_BYTES = 32 << 20
_LEAST_FOR_HALF_SUMS = 2.0**-6  # of the largest weight


@dataclass(frozen=True)
class Left:
    """The left side: `rows` rows in each batch, or the windows of `image`, from `first_row` on."""

    storage: Storage
    rows: int
    offset: int
    batch_stride: int
    row_stride: int = 0
    image: Tensor | None = None  # [batch, height, width, channels of one group]
    window: Window | None = None
    first_row: int = 0

    @property
    def steps(self) -> list[int]:
        """The distances between the places where contiguous runs of a row begin."""
        inner = (
            [self.row_stride]
            if self.image is None
            else [*self.image.strides[:3], round_up(self.image.shape[3], 4)]
        )
        return [self.offset, self.batch_stride, *inner]


@dataclass(frozen=True)
class Operands:
    layer: MatMul | Conv | PackedMatMul
    left: Left
    right: Filters | PackedWeights
    batches: int

    def problem(self, context: Context) -> Problem:
        left, right, can = self.left, self.right, context.device.capabilities
        # Tensor cores take both sides in one type, and B must lose nothing by that.
        if isinstance(right, PackedWeights):
            depth, bits, b_is_half = round_up(right.depth, 4), right.bits, suits_half(right.largest)
        else:
            depth, bits, b = right.depth(), 0, right.tensor
            b_is_half = right.fits_half() if b.is_constant else context.storage(b.value).is_half
            if b.is_constant and b.dtype == FLOAT16 and right.scale is None and not left.storage.is_half:
                bits = 16 * context.multiplies_on_tensor_cores(half=False)  # and stay halves there
        return Problem(
            batches=self.batches,
            rows=left.rows,
            cols=right.cols,
            depth=depth,
            taps=left.window.taps if left.window else 0,
            is_conv=isinstance(self.layer, Conv),
            half=left.storage.is_half,
            image=context.mem == "image",
            tensor_cores=GEMM_TENSOR.suits(context.device, context.mem)
            and context.device.max_work_group >= 256
            and (b_is_half or not left.storage.is_half)
            and (not isinstance(right, PackedWeights) or right.block % 8 == 0),  # a copy takes one scale
            bits=bits,
            matrix_unit=can.matrix if can.matrix_units and left.storage.is_half and b_is_half else "",
            arithmetic=self._arithmetic(context),
        )

    def _arithmetic(self, context: Context) -> str:
        """Halves need constant weights whose size keeps a short sum as exact as A is."""
        right = self.right
        if isinstance(right, PackedWeights) and may_round(context, right):
            return "byte"
        is_wanted = context.allows(HALF_SUMS) and context.wants_half(self.layer) and self.left.storage.is_half
        if isinstance(right, PackedWeights):  # on Vega, decoding a tile leaves too few registers
            is_wanted &= context.device.traits.registers > 64 or not context.device.capabilities.fast_local
        if not is_wanted or not (isinstance(right, PackedWeights) or right.tensor.is_constant):
            return ""
        return "half" if _LEAST_FOR_HALF_SUMS <= right.largest <= HALF_LIMIT else ""


def describe_left(builder: KernelBuilder, left: Left, batches: int, depth: int, per_element: int = 1) -> None:
    """The kernel takes `per_element` neighbours along the depth for one."""

    def distances(**counts: int) -> None:
        builder.sizes(**{name: count // per_element for name, count in counts.items()})

    builder.define(GATHER=left.image is not None)
    builder.sizes(batches=batches, rows=left.rows, first_row=left.first_row)
    distances(depth=depth, a_offset=left.offset, a_batch_stride=left.batch_stride)
    image, window = left.image, left.window
    if image is None or window is None:
        distances(a_row_stride=left.row_stride)
        return
    if window.size[0] > 1 and window.taps * window.size[1] >= 2**31:
        raise UnsupportedError(f"its window, {window.size[0]}x{window.size[1]}, is too large")
    # For a window of one line the quotient is zero, however long that line is.
    reciprocal = ceil_div(2**31, window.size[1]) if window.size[0] > 1 else 0
    builder.sizes(window_width=window.size[1], window_reciprocal=(reciprocal + 2**31) % 2**32 - 2**31)
    builder.sizes(height=image.shape[1], width=image.shape[2], taps=window.taps)
    distances(channels=round_up(image.shape[3], 4))
    distances(image_stride=image.strides[0], y_stride=image.strides[1], x_stride=image.strides[2])
    builder.sizes(out_height=window.output[0], out_width=window.output[1])
    builder.sizes(
        stride_y=window.strides[0],
        stride_x=window.strides[1],
        pad_top=window.pads[0],
        pad_left=window.pads[1],
    )
    builder.sizes(dilation_y=window.dilations[0], dilation_x=window.dilations[1])


@dataclass(frozen=True)
class _Launcher:
    """Writes the launches of one matmul, once its variant is chosen and B is packed."""

    context: Context
    operands: Operands
    problem: Problem
    choice: Choice
    layout: Layout | PackedLayout
    packed: Storage

    @property
    def output_cols(self) -> int:
        return self.problem.cols * (self.problem.batches if self.problem.is_conv else 1)

    def read_b(self, builder: KernelBuilder, lanes: int) -> None:
        if isinstance(self.layout, PackedLayout):
            decode_as_b(self.context, builder, self.layout, lanes)
        else:
            builder.reader("B", self.packed, lanes)

    def start(self, template: str) -> KernelBuilder:
        builder, operands = self.context.start_kernel(template, "gemm_operands"), self.operands
        problem = self.problem
        describe_left(builder, operands.left, problem.batches, problem.depth)
        layout, right, stride = self.layout, operands.right, 0
        if isinstance(layout, Layout) and isinstance(right, Filters) and right.batches > 1:
            stride = layout.batch_stride(right)
        builder.sizes(cols=problem.cols, packed_depth=self.layout.depth, b_batch_stride=stride)
        builder.sizes(
            batch_rows=0 if problem.is_conv else problem.rows, batch_cols=problem.cols * problem.is_conv
        )
        builder.define(PANEL=self.layout.panel)
        return builder

    def epilogue(self, builder: KernelBuilder, lanes: int) -> None:
        problem = self.problem
        if problem.is_conv and problem.batches > 1 and not divides(lanes, problem.cols):
            lanes = 4  # a vector must not run into the next group
        write_epilogue(self.context, builder, self.operands.layer, self.output_cols, lanes)

    def portable(self, template: str, reads_b: bool = True) -> KernelBuilder:
        builder, choice = self.start(template), self.choice
        builder.define(ITEM_ROWS=choice.item_rows, ITEM_COLS=choice.item_cols, TILE_COLS=choice.tile_cols)
        builder.reader("A", self.operands.left.storage)
        if reads_b:
            self.read_b(builder, 4)
        return builder

    def in_words(self, template: str) -> KernelBuilder:
        """For the kernels that fetch through `gemm_words.cl`."""
        choice, left, device = self.choice, self.operands.left, self.context.device
        is_viewed = choice.form == "register" and device.capabilities.weights_in_images
        is_viewed = (
            is_viewed and self.packed.content is not None and footprint(self.packed) <= device.largest_block
        )
        builder = self.portable(template, reads_b=not is_viewed or isinstance(self.layout, PackedLayout))
        if is_viewed:
            builder.texel_reader("CODES" if isinstance(self.layout, PackedLayout) else "B", self.packed)
        builder.define(
            TILE_ROWS=choice.tile_rows, TILE_DEPTH=choice.tile_depth, WORD_LEVELS=choice.word_levels
        )
        if isinstance(self.layout, PackedLayout):
            run = 32 // self.layout.weights.bits
            builder.define(PACKED_RUNS=self.layout.weights.block % run == 0 == choice.tile_depth % run)
            if choice.word_levels == 4:
                builder.use_dot_product()
                use_rounding(builder, self.layout.weights)
        elif choice.word_levels == 2 and self.packed.is_half and not is_viewed:
            builder.runs("B", self.packed, 16)
        if choice.word_levels > 1 and not left.storage.is_image:
            builder.runs("A", left.storage, 16)
        if choice.word_levels == 2:
            is_roomy = device.traits.registers > 128
            is_aligned = all(divides(8, step) for step in [*left.steps, self.problem.depth])
            is_wide = choice.form == "tiled" or (choice.form == "register" and is_roomy)
            builder.define(NARROW_A=not (is_wide and is_aligned) or left.storage.is_image)
            builder.define(PAIRS_LEVELS=choice.form == "matrix" or (choice.form == "tiled" and is_roomy))
        builder.includes.append("gemm_words")
        return builder

    def rounded(self) -> tuple["_Launcher", Storage]:
        """With A in bytes, and the step of each block. Products of the same rows share them."""
        context, left, layer = self.context, self.operands.left, self.operands.layer
        assert isinstance(layer, PackedMatMul)
        blocks = ceil_div(self.problem.depth, ROUNDED_BLOCK)
        if (key := (layer.a, layer.weights.bits)) not in context.rounded_rows:
            builder, group_size = context.start_kernel("round_rows", "gemm_operands"), context.group_size(64)
            describe_left(builder, left, 1, self.problem.depth)
            use_rounding(builder, layer.weights)
            builder.reader("A", left.storage)
            count = left.rows * blocks
            context.rounded_rows[key] = (
                context.scratch(np.dtype(np.int8), count * ROUNDED_BLOCK),
                context.scratch(FLOAT32, count),
            )
            for name, storage in zip(("BYTES", "STEPS"), context.rounded_rows[key]):
                builder.pointer(name, storage, writes=True)
            builder.grid(ceil_div(count, group_size), group_size)
        (codes, steps), depth = context.rounded_rows[key], blocks * ROUNDED_BLOCK
        operands = replace(self.operands, left=Left(codes, left.rows, 0, 0, depth))
        return replace(self, operands=operands, problem=replace(self.problem, depth=depth)), steps

    def vector(self) -> None:
        builder = self.portable("gemm_vector")
        self.epilogue(builder, 4)
        builder.grid(tile_count(self.problem, self.choice), self.choice.group_size)

    def tiled(self) -> None:
        launcher, steps = self.rounded() if self.choice.word_levels == 4 else (self, None)
        builder, problem, choice = launcher.in_words(self.choice.template), launcher.problem, self.choice
        builder.includes.append("gemm_sums")
        if steps:
            builder.runs("STEPS", steps, 1)
        if choice.word_levels == 2:
            builder.use_header(HALF_SUMS.name)
        builder.define(SPLIT=choice.splits > 1, SLICES=choice.slices, STAGES=choice.stages)
        builder.sizes(
            across=ceil_div(problem.cols, choice.tile_cols), down=ceil_div(problem.rows, choice.tile_rows)
        )
        builder.sizes(split_depth=(levels := split_depth(problem, choice)))
        builder.define(LONG_SUMS=not problem.half and levels > LONGEST_SUM * choice.slices)
        builder.grid(tile_count(problem, choice) * choice.splits, choice.group_size)
        if choice.splits == 1:
            self.epilogue(builder, 4)
            return
        quads = problem.batches * problem.rows * ceil_div(problem.cols, 4)
        partial = self.context.scratch(FLOAT32, 4 * quads * choice.splits)
        builder.writer("PARTIAL", partial)
        join = self.context.start_kernel("gemm_join", "gemm_operands")
        group_size = self.context.group_size(64)
        left = replace(self.operands.left, image=None)
        describe_left(join, left, problem.batches, problem.depth)
        join.sizes(
            splits=choice.splits, **{n: builder.scalars[n] for n in ("cols", "batch_rows", "batch_cols")}
        )
        join.reader("PARTIAL", partial)
        self.epilogue(join, 4)
        join.grid(ceil_div(quads, group_size), group_size)

    register = tiled

    def matrix(self) -> None:
        builder = self.in_words("gemm_matrix")
        builder.use_matrix_units()
        self.epilogue(builder, 4)
        builder.grid(tile_count(self.problem, self.choice), self.choice.group_size)

    def tensor(self) -> None:
        builder, problem, choice = self.start("gemm_tensor"), self.problem, self.choice
        left = self.operands.left
        type_of_a = "f16" if problem.half else "f32"
        describe_tensor_tiles(self.context, builder, problem, choice, split_depth(problem, choice), type_of_a)
        is_narrow = problem.half and not all(divides(8, s) for s in [*left.steps, problem.depth])
        builder.define(HALF=problem.half, NARROW_A=is_narrow, CONSTANT_B=self.packed.content is not None)
        builder.define(WIDENS_B=problem.bits == 16)
        builder.pointer("A", left.storage)
        builder.reader("A", left.storage)
        builder.pointer("B", self.packed)
        if isinstance(self.layout, PackedLayout):
            self.read_b(builder, 4)
        is_wide = problem.half and choice.item_cols % 32 == 0 and divides(8, self.operands.layer.output.pitch)
        self.epilogue(builder, 8 if is_wide else 4)

    warpgroup = tensor

    def panel(self) -> None:
        builder, problem, choice = self.start("gemm_panel"), self.problem, self.choice
        left = self.operands.left
        stage_a = left.image is not None or not builder.has_pointer(left.storage) or left.storage.is_half
        builder.define(ITEM_ROWS=choice.item_rows, BLOCK_DEPTH=choice.tile_depth, MOST_ROWS=choice.tile_rows)
        builder.define(
            CARRIED_SUMS=choice.tile_rows * choice.tile_cols,
            STAGE_A=stage_a,
            STAGE_B=self.packed.dtype != FLOAT32,
        )
        if stage_a:
            builder.reader("A", left.storage, 16)
        else:
            builder.pointer("A", left.storage)
            builder.prefetcher("A", left.storage)
        builder.pointer("B", self.packed)
        self.read_b(builder, 16)
        self.epilogue(builder, 16)
        output = self.operands.layer.output
        builder.prefetcher("OUTPUT", self.context.storage(output), writes=True)
        builder.sizes(output_pitch=output.pitch if output.has_gaps else self.output_cols)
        block_rows, block_panels, blocks = cpu_blocks(problem, choice, self.context.device.cores)
        builder.sizes(block_rows=block_rows, block_panels=block_panels)
        builder.grid(blocks, 1)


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


def _plan_im2col(launcher: _Launcher) -> None:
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
    staged = choose_stage(problem, device, staging.groups, compiled) if is_stage and staging else None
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
        launcher = _Launcher(context, operands, problem, choice, packed, packed.storage(context))
    else:
        layout = _layout(context, layer, right, problem, choice)
        launcher = _Launcher(context, operands, problem, choice, layout, pack(context, right, layout))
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


def left_of_conv(context: Context, x: Tensor, window: Window, groups: int) -> Left:
    channels = x.shape[3] // groups
    left = Left(context.storage(x.value), x.shape[0] * prod(window.output), x.offset, channels * (groups > 1))
    pixel_dims = coalesce(zip(x.shape[:3], x.strides))
    is_pointwise = window.taps == 1 and window.strides == (1, 1) and all_same(window.pads, (0, 0))
    if is_pointwise and all_same(window.output, x.shape[1:3]) and len(pixel_dims) <= 1:
        return replace(left, row_stride=pixel_dims[0][1] if pixel_dims else 0)
    return replace(left, image=x.slice(3, 0, channels), window=window)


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
