"""Plans 3×3 convolutions on CPUs with a quarter of the multiplications, or for bytes 16 in 36."""

from math import prod

import numpy as np

from clinfer.ir.expr import FLOAT32, INT32
from clinfer.ir.extent import greatest, is_free, least
from clinfer.ir.integer import IntegerConv
from clinfer.ir.layers import Conv
from clinfer.ir.tensor import Array, ceil_div, constant, round_up
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.layers.packing import Filters, Layout, pack
from clinfer.schedule.layers.window import describe_picture

_MOST_TILES = 25  # in one block
# The transformed weights are four times as large, so they pay only when enough tiles share them.
_FEWEST_TILES = 16
# Fewer do not repay the transforms, and more overflow the cache. From 918 on, integer sums could overflow.
_CHANNELS = {Conv: range(24, 257), IntegerConv: range(16, 513)}
_TILE_SIDES = {Conv: 4, IntegerConv: 2}  # larger tiles of bytes would not fit in shorts

# A filter's three taps as a polynomial at each of the kernel's six points, with Lagrange's denominators.
_AT_POINTS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_AT_FOUR_POINTS = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]])  # doubled, to be whole


def _tiles(layer: Conv | IntegerConv) -> int:
    side = _TILE_SIDES[type(layer)]
    return layer.x.shape[0] * prod(ceil_div(size, side) for size in layer.window.output)


def suits_winograd(layer: Conv | IntegerConv, context: Context) -> bool:
    """Halves are left out: the transforms would multiply their rounding errors."""
    window, device = layer.window, context.device
    return (
        device.is_cpu
        and device.vector_width >= 8
        and "conv_winograd" not in device.avoided
        and (window.size, window.strides, window.dilations, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and int(layer.x.shape[3]) in _CHANNELS[type(layer)]
        and layer.weight.shape[0] >= 16
        and layer.weight.is_constant
        and (isinstance(layer, IntegerConv) or context.storage(layer.x.value).dtype == FLOAT32)
        and all(context.typical(size) >= 7 for size in window.output)
        and context.typical(_tiles(layer)) >= _FEWEST_TILES
    )


def _evaluated(filters: Array, at_points: Array) -> Array:
    """From [filter, 3, 3, channel] to [filter, point, point, channel]."""
    count, *_, channels = filters.shape
    taps = np.ascontiguousarray(filters.reshape(count, 9, channels), FLOAT32)
    points: Array = np.kron(at_points, at_points).astype(FLOAT32) @ taps
    return points.reshape(count, len(at_points), len(at_points), channels)


def _transformed(filters: Filters) -> Filters:
    return Filters(constant(_evaluated(filters.tensor.array(), _AT_POINTS)), filters.scale)


def transformed_integers(filters: Array) -> Array:
    """Times four. Shorts hold them."""
    return _evaluated(filters, _AT_FOUR_POINTS).astype(np.int16)


def start_winograd(layer: Conv | IntegerConv, context: Context, panel: int, words: int) -> KernelBuilder:
    """All but how its operands are read. `words` are those of one pixel."""
    cols, tiles, cores = layer.weight.shape[0], _tiles(layer), context.device.cores
    # With too few tiles for every core, the cores share out the filters and each transforms the patches.
    fewest_blocks, panels = ceil_div(tiles, _MOST_TILES), ceil_div(cols, panel)
    shares = least(panels, greatest(cores // fewest_blocks, 1))
    block_cols = ceil_div(panels, shares) * panel
    block_tiles = ceil_div(tiles, round_up(fewest_blocks, greatest(cores // shares, 1)))
    item_tiles = 5 if is_free(block_tiles) else min((5, 4), key=lambda count: round_up(block_tiles, count))
    block_tiles = round_up(block_tiles, item_tiles)
    builder, is_integer = context.start_kernel("conv_winograd"), isinstance(layer, IntegerConv)
    context.report.kernel = f"winograd by {item_tiles}x{panel}" + " of pairs" * is_integer
    builder.define(PAIR_DOT=is_integer, TILE=_TILE_SIDES[type(layer)])
    builder.define(PANEL=panel, ITEM_TILES=item_tiles, MOST_TILES=_MOST_TILES)
    builder.define(MOST_WORDS=144 if words <= 144 else 272)  # not powers of two, for the cache's sake
    builder.sizes(tiles=tiles, block_tiles=block_tiles, block_cols=block_cols, cols=cols, words=words)
    describe_picture(builder, layer.x, layer.window)
    write_epilogue(context, builder, layer, cols, 16, INT32 if is_integer else FLOAT32)
    builder.grid(ceil_div(tiles, block_tiles) * ceil_div(cols, block_cols), 1)
    return builder


def plan_winograd(layer: Conv, context: Context) -> None:
    cols, channels = layer.weight.shape[0], layer.x.shape[3]
    widths = (64, 48, 32) if context.device.vector_width >= 16 else (16,)
    panel = min(widths, key=lambda width: round_up(cols, width))
    layout = Layout(panel, 36 * channels, FLOAT32, channel_step=1)
    weights = pack(context, Filters(layer.weight, layer.scale), layout, _transformed)
    builder = start_winograd(layer, context, panel, channels)
    builder.reader("X", context.storage(layer.x.value), 16)
    builder.pointer("WEIGHT", weights)
