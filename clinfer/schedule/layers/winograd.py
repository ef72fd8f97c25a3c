"""Plans 3×3 convolutions on CPUs with a quarter of the multiplications."""

import numpy as np

from clinfer.ir.expr import FLOAT32
from clinfer.ir.extent import greatest, is_free, least
from clinfer.ir.layers import Conv
from clinfer.ir.tensor import ceil_div, constant, round_up
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.layers.packing import Filters, Layout, pack
from clinfer.schedule.layers.window import describe_picture

_MOST_TILES = 25  # in one block
# The transformed weights are four times as large, so they pay only when enough tiles share them.
_FEWEST_TILES = 16
_CHANNELS = range(24, 257)  # fewer do not repay the transforms, and more overflow the cache

# A filter's three taps as a polynomial at each of the kernel's six points, with Lagrange's denominators.
_AT_POINTS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24


def _tiles(layer: Conv) -> int:
    return layer.x.shape[0] * ceil_div(layer.window.output[0], 4) * ceil_div(layer.window.output[1], 4)


def suits_winograd(layer: Conv, context: Context) -> bool:
    """Halves are left out: the transforms would multiply their rounding errors."""
    window, device = layer.window, context.device
    return (
        device.is_cpu
        and device.vector_width >= 8
        and "conv_winograd" not in device.avoided
        and (window.size, window.strides, window.dilations, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and int(layer.x.shape[3]) in _CHANNELS
        and layer.weight.shape[0] >= 16
        and layer.weight.is_constant
        and context.storage(layer.x.value).dtype == FLOAT32
        and all(context.typical(size) >= 7 for size in window.output)
        and context.typical(_tiles(layer)) >= _FEWEST_TILES
    )


def _transformed(filters: Filters) -> Filters:
    count, *_, channels = filters.tensor.shape
    taps = filters.tensor.array().reshape(count, 9, channels)
    points = np.kron(_AT_POINTS, _AT_POINTS).astype(FLOAT32) @ np.ascontiguousarray(taps, FLOAT32)
    return Filters(constant(points.reshape(count, 6, 6, channels)), filters.scale)


def plan_winograd(layer: Conv, context: Context) -> None:
    x, window, device = layer.x, layer.window, context.device
    cols, channels, tiles = layer.weight.shape[0], x.shape[3], _tiles(layer)
    widths = (64, 48, 32) if device.vector_width >= 16 else (16,)
    panel = min(widths, key=lambda width: round_up(cols, width))
    layout = Layout(panel, 36 * channels, FLOAT32, channel_step=1)
    weights = pack(context, Filters(layer.weight, layer.scale), layout, _transformed)

    # With too few tiles for every core, the cores share out the filters and each transforms the patches.
    fewest_blocks, panels = ceil_div(tiles, _MOST_TILES), ceil_div(cols, panel)
    shares = least(panels, greatest(device.cores // fewest_blocks, 1))
    block_cols = ceil_div(panels, shares) * panel
    block_tiles = ceil_div(tiles, round_up(fewest_blocks, greatest(device.cores // shares, 1)))
    item_tiles = 5 if is_free(block_tiles) else min((5, 4), key=lambda count: round_up(block_tiles, count))
    block_tiles = round_up(block_tiles, item_tiles)
    builder = context.start_kernel("conv_winograd")
    context.report.kernel = f"winograd by {item_tiles}x{panel}"
    builder.define(PANEL=panel, ITEM_TILES=item_tiles, MOST_TILES=_MOST_TILES)
    builder.define(MOST_CHANNELS=144 if channels <= 144 else 272)  # not powers of two, for the cache's sake
    builder.sizes(tiles=tiles, block_tiles=block_tiles, block_cols=block_cols, cols=cols, channels=channels)
    describe_picture(builder, x, window)
    builder.reader("X", context.storage(x.value), 16)
    builder.pointer("WEIGHT", weights)
    write_epilogue(context, builder, layer, cols, 16)
    builder.grid(ceil_div(tiles, block_tiles) * ceil_div(cols, block_cols), 1)
