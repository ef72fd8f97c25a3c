"""Writes the launches of one product, once its variant is chosen and B is packed."""

from dataclasses import dataclass, replace

import numpy as np

from clinfer.ir.expr import FLOAT32
from clinfer.ir.extent import divides
from clinfer.ir.packed import PackedMatMul
from clinfer.ir.tensor import ceil_div
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.layers.cpu_blocks import cpu_blocks
from clinfer.schedule.layers.matmul_operands import Left, Operands, describe_left
from clinfer.schedule.layers.packed import (
    ROUNDED_BLOCK,
    PackedLayout,
    decode_as_b,
    use_rounding,
)
from clinfer.schedule.layers.packing import Filters, Layout
from clinfer.schedule.layers.tensor_tiles import describe_tensor_tiles
from clinfer.schedule.matmul_choice import (
    HALF_SUMS,
    Choice,
    Problem,
    split_depth,
    tile_count,
)
from clinfer.schedule.memory import footprint
from clinfer.schedule.precision import LONGEST_SUM
from clinfer.schedule.storage import Storage


@dataclass(frozen=True)
class Launcher:
    """It has a method for each form of `Choice`."""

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

    def rounded(self) -> tuple["Launcher", Storage]:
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
        home, pitch = self.context.homes.get(output), output.pitch if output.has_gaps else self.output_cols
        builder.prefetcher("OUTPUT", self.context.storage(output), True, home.offset if home else None)
        builder.sizes(output_pitch=home.value.cols if home else pitch)
        block_rows, block_panels, blocks = cpu_blocks(problem, choice, self.context.device.cores)
        builder.sizes(block_rows=block_rows, block_panels=block_panels)
        builder.grid(blocks, 1)
