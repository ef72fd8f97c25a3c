"""The two sides of a product, and how a kernel is told of the left one."""

from dataclasses import dataclass, replace
from math import prod

from clinfer.errors import UnsupportedError
from clinfer.ir.expr import FLOAT16
from clinfer.ir.extent import all_same
from clinfer.ir.layers import Conv, MatMul, Window
from clinfer.ir.packed import PackedMatMul, PackedWeights
from clinfer.ir.tensor import Tensor, ceil_div, coalesce, round_up
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.layers.packed import (
    may_round,
)
from clinfer.schedule.layers.packing import Filters, suits_half
from clinfer.schedule.matmul_choice import (
    GEMM_TENSOR,
    HALF_SUMS,
    Problem,
)
from clinfer.schedule.precision import HALF_LIMIT
from clinfer.schedule.storage import Storage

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


def left_of_conv(context: Context, x: Tensor, window: Window, groups: int) -> Left:
    channels = x.shape[3] // groups
    left = Left(context.storage(x.value), x.shape[0] * prod(window.output), x.offset, channels * (groups > 1))
    pixel_dims = coalesce(zip(x.shape[:3], x.strides))
    is_pointwise = window.taps == 1 and window.strides == (1, 1) and all_same(window.pads, (0, 0))
    if is_pointwise and all_same(window.output, x.shape[1:3]) and len(pixel_dims) <= 1:
        return replace(left, row_stride=pixel_dims[0][1] if pixel_dims else 0)
    return replace(left, image=x.slice(3, 0, channels), window=window)
