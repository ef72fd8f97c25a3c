"""Lays low-bit weights out in panels, and tells a kernel how to decode them."""

from dataclasses import dataclass
from math import lcm

import numpy as np

from clinfer.ir.expr import FLOAT16, FLOAT32
from clinfer.ir.packed import PackedWeights
from clinfer.ir.tensor import Array, ceil_div, round_up
from clinfer.schedule.codegen.c_syntax import c_literal
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.matmul_choice import GPU_DEPTH_STEP, ROUND_ROWS
from clinfer.schedule.storage import Storage
from clinfer.schedule.variants import Variant

GPU_PACKED_PANEL = 8  # narrow, so that a product of one row has tiles enough to fill the device
ROUNDED_BLOCK = 32  # levels of a row that are rounded to the same step
_WORD = np.dtype(np.uint32)
ROUND_PANELS = Variant(
    "round_panels",
    ROUND_ROWS.work,
    "The same in `matvec_panel`, for any number of rows",
    "rounded",
    on="cpu",
    needs=("pair_dot",),
)


@dataclass(frozen=True)
class PackedLayout:
    """Words, scales and zero points, each [panel, level, column in panel]."""

    weights: PackedWeights
    panel: int

    @property
    def depth(self) -> int:
        return round_up(self.weights.depth, lcm(self.weights.block, max(32 // self.weights.bits, 8)))

    @property
    def _panels(self) -> int:
        return ceil_div(self.weights.cols, self.panel)

    def _words(self, levels_each: int, itemsize: int) -> int:
        """Of one section. Kernels read on past the last depth, and multiply what they find by zero."""
        rows = ceil_div(self._panels * self.depth + GPU_DEPTH_STEP, levels_each)
        return round_up(ceil_div(rows * self.panel * itemsize, 4), 32)

    @property
    def scales_at(self) -> int:
        return self._words(32 // self.weights.bits, 4)

    @property
    def zeros_at(self) -> int:
        return self.scales_at + self._words(self.weights.block, self.weights.scales.itemsize)

    @property
    def extent(self) -> int:
        zeros = self.weights.zeros
        return self.zeros_at + (self._words(self.weights.block, zeros.itemsize) if zeros.ndim else 0)

    def _fill(self, section: Array, rows: Array, levels: int) -> None:
        """`rows` has one for each column."""
        panels = section.view(rows.dtype)[: self._panels * levels * self.panel].reshape(
            -1, levels, self.panel
        )
        rows, (whole, rest) = rows[:, :levels], divmod(len(rows), self.panel)
        used = panels[:, : rows.shape[1]]
        used[:whole] = rows[: whole * self.panel].reshape(whole, self.panel, rows.shape[1]).swapaxes(1, 2)
        used[whole:, :, :rest] = rows[whole * self.panel :].T

    def content(self) -> Array:
        weights, packed = self.weights, np.zeros(self.extent, _WORD)
        codes = weights.codes()
        codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % 4)]) if codes.shape[1] % 4 else codes
        self._fill(packed, np.ascontiguousarray(codes).view("<u4"), self.depth * weights.bits // 32)
        self._fill(packed[self.scales_at :], weights.scales, self.depth // weights.block)
        if weights.zeros.ndim:
            self._fill(packed[self.zeros_at :], weights.zeros, self.depth // weights.block)
        return packed

    def storage(self, context: Context) -> Storage:
        return context.constant(repr((self.weights.key, self.panel)), _WORD, self.extent, self.content, True)


def describe_format(builder: KernelBuilder, weights: PackedWeights, lanes: int) -> None:
    builder.includes.append("packed_weights")
    builder.define(PACKED=True, BITS=weights.bits, SCALE_BLOCK=weights.block, B_LANES=lanes)
    builder.define(HALF_SCALES=weights.scales.dtype == FLOAT16, TABLE=bool(weights.table))
    if weights.zeros.ndim:
        builder.define(ZERO_BYTES=weights.zeros.itemsize, WHOLE_ZEROS=weights.zeros.dtype != FLOAT32)
    else:
        zero = float(weights.zeros)
        builder.define(ZERO=c_literal(zero, FLOAT32), WHOLE_ZEROS=zero.is_integer())
    if weights.table:
        builder.define(TABLE_ENTRIES=", ".join(c_literal(entry, FLOAT32) for entry in weights.table))


def rounds_on_panels(context: Context, weights: object) -> bool:
    """AVX2 without VNNI adds its products in shorts, which hold those of four bits."""
    device = context.device
    if not isinstance(weights, PackedWeights) or not may_round(context, weights, ROUND_PANELS):
        return False
    return bool(device.capabilities.dot4) or (weights.bits == 4 and "dot4" not in device.disabled)


def may_round(context: Context, weights: PackedWeights, variant: Variant = ROUND_ROWS) -> bool:
    """Whether its product is to be one of bytes. Each weight less its zero point must fit in one."""
    if not (context.options.round_activations and context.allows(variant)):
        return False
    zeros = weights.zeros
    if weights.table or weights.block % ROUNDED_BLOCK or (zeros.ndim and zeros.dtype != np.uint8):
        return False
    if weights.bits == 8:
        return zeros.ndim == 0 and float(zeros) == 128
    return weights.bits == 4 and (zeros.ndim > 0 or float(zeros) in range(16))


def use_rounding(builder: KernelBuilder, weights: PackedWeights) -> None:
    builder.includes.append("rounding")
    builder.define(BITS=weights.bits, WHOLE_ZERO=-1 if weights.zeros.ndim else int(weights.zeros))


def decode_as_b(context: Context, builder: KernelBuilder, layout: PackedLayout, lanes: int) -> None:
    """Define `LOAD_B(at)` as for a panel of floats, with `CODES` and `PACKED_B`."""
    describe_format(builder, layout.weights, lanes)
    builder.sizes(scales_at=layout.scales_at, zeros_at=layout.zeros_at)
    words = builder.access(layout.storage(context)).name
    builder.define(CODES=words, PACKED_B=f"((Packed){{{words}, scales_at, zeros_at}})")
    builder.macros["LOAD_B(at)"] = "DECODED(CODES, at)"
