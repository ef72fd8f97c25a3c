"""Rearranges the right-hand side of a product into the panels that its kernel reads."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.extent import greatest, is_free
from clinfer.ir.layers import Map
from clinfer.ir.tensor import Array, DType, Tensor, allocate, ceil_div, round_up
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.layers.elementwise import plan_map
from clinfer.schedule.precision import HALF_LIMIT
from clinfer.schedule.storage import Storage

_LEAST_FOR_HALF = 2.0**-12  # under it, most of a layer's weights would be subnormal


def suits_half(largest: float) -> bool:
    return largest == 0 or _LEAST_FOR_HALF <= largest <= HALF_LIMIT


@dataclass(frozen=True)
class Filters:
    """`tensor` is [*batch, cols, window height, window width, channels]; `scale` has one entry a column."""

    tensor: Tensor
    scale: Tensor | None = None

    @property
    def batches(self) -> int:
        return prod(self.tensor.shape[:-4])

    @property
    def cols(self) -> int:
        return self.tensor.shape[-4]

    def depth(self, channel_step: int = 4) -> int:
        *_, height, width, channels = self.tensor.shape
        return height * width * round_up(channels, channel_step)

    @property
    def largest(self) -> float:
        """Of constants: no weight's magnitude is above it."""
        scale = 1.0 if self.scale is None else float(np.abs(self.scale.array()).max())
        return float(np.abs(self.tensor.value.extremes).max()) * scale

    def fits_half(self) -> bool:
        is_half = self.tensor.dtype == np.float16 and self.scale is None
        return not self.tensor.is_constant or is_half or suits_half(self.largest)


def filters_of(b: Tensor, scale: Tensor | None = None) -> Filters:
    """Of matrices [*batch, depth, cols]."""
    columns = b.move_axis(b.rank - 1, b.rank - 2)
    return Filters(columns.viewed((*columns.shape[:-1], 1, 1, columns.shape[-1])), scale)


@dataclass(frozen=True)
class Layout:
    """[batch, panel, depth, column in panel], zero where there is no such column or depth."""

    panel: int
    depth: int
    dtype: DType
    channel_step: int = 4

    def batch_stride(self, filters: Filters) -> int:
        return self.panels(filters) * self.panel * self.depth

    def panels(self, filters: Filters) -> int:
        """A spare one spares a plan of its own to the sizes that fill only the first."""
        count = ceil_div(filters.cols, self.panel)
        return greatest(count, 2) if is_free(count) else count


def _pack_array(filters: Filters, layout: Layout) -> Array:
    *_, cols, height, width, channels = filters.tensor.shape
    weights = filters.tensor.array().reshape(-1, cols, height * width, channels)
    if filters.scale is not None:
        weights = weights * filters.scale.array().astype(np.float32).reshape(-1, cols, 1, 1)
    panels = ceil_div(cols, layout.panel)
    packed = np.zeros((len(weights), panels, layout.depth, layout.panel), layout.dtype)
    used = packed[:, :, : filters.depth(layout.channel_step)]
    by_tap = used.reshape(len(weights), panels, height * width, -1, layout.panel)[:, :, :, :channels]
    whole, rest = divmod(cols, layout.panel)
    split = weights[:, : cols - rest].reshape(len(weights), whole, layout.panel, height * width, channels)
    by_tap[:, :whole] = np.moveaxis(split, 2, 4)
    if rest:
        by_tap[:, whole, :, :, :rest] = np.moveaxis(weights[:, cols - rest :], 1, 3)
    return packed.reshape(-1)


def _pack_on_device(context: Context, filters: Filters, layout: Layout) -> Storage:
    assert filters.scale is None
    tensor = filters.tensor
    *batch, cols, height, width, channels = tensor.shape
    shape = (*batch, layout.panels(filters), layout.depth, layout.panel)
    *outer, panel, level, lane = (ex.position(shape, axis) for axis in range(len(shape)))
    col = panel * layout.panel + lane if layout.panel > 1 else panel
    if height * width == 1:
        element, exists = ex.at(tensor, *outer, col, 0, 0, level), level < ex.argument(channels)
    else:
        pitch = ex.argument(round_up(channels, layout.channel_step))
        tap, channel = level / pitch, level % pitch
        element = ex.at(tensor, *outer, col, tap / width, tap % width, channel)
        exists = (tap < height * width) & (channel < ex.argument(channels))
    packed = allocate(shape, tensor.dtype).value
    storage = context.scratch(layout.dtype, packed.extent)
    context.bind(packed, storage)
    plan_map(Map(output=packed, expr=ex.where(exists & (col < ex.argument(cols)), element, 0)), context)
    return storage


def pack(
    context: Context,
    filters: Filters,
    layout: Layout,
    transform: Callable[[Filters], Filters] = lambda filters: filters,
) -> Storage:
    """Constants are packed once, on the host, after `transform`; anything else by a launch in every run."""
    tensor, scale = filters.tensor, filters.scale
    if not tensor.is_constant:
        if (filters, layout) not in context.packed_in_run:
            context.packed_in_run[filters, layout] = _pack_on_device(context, filters, layout)
        return context.packed_in_run[filters, layout]
    scaled_by = scale and (scale.value.key, scale.strides, scale.offset)
    key = repr(
        (tensor.value.key, tensor.shape, tensor.dims, tensor.offset, scaled_by, layout, transform.__name__)
    )
    extent = filters.batches * layout.batch_stride(filters)
    shared = tensor.value.label is not None
    return context.constant(
        key, layout.dtype, extent, lambda: _pack_array(transform(filters), layout), shared
    )
