"""Plans 3×3 convolutions on CPUs with a quarter of the multiplications, or for bytes 16 in 36."""

from math import prod

import numpy as np

from clinfer.ir.expr import FLOAT32, INT32
from clinfer.ir.extent import greatest, is_free, least
from clinfer.ir.integer import IntegerConv
from clinfer.ir.layers import Conv
from clinfer.ir.tensor import Array, ceil_div, constant, round_up
from clinfer.schedule.codegen.c_syntax import c_literal
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.layers.packing import Filters, Layout, pack
from clinfer.schedule.layers.window import describe_picture
from clinfer.schedule.matmul_choice import product_variant

WINOGRAD = product_variant(
    "conv_winograd",
    serves="3×3 Conv of stride 1 and 24 to 512 channels; with AVX2 and no VNNI, from 16 in 8 bits",
    sample="wide convolution",
    rank=1,
    on="cpu",
    takes_halves=False,
    stage_in=("layers",),
)
_BLOCKS = {128: 25, 256: 25, 512: 15}  # the most words of a pixel, and then the most tiles in one block
# The transformed weights are four times as large, so they pay only when enough tiles share them.
_FEWEST_TILES = 16
_LAYERS_IN_MEMORY = 64  # so many with five times their weights must fit the device
# Fewer do not repay the transforms, and more overflow the cache. From 918 on, integer sums could overflow.
_CHANNELS = {Conv: range(24, 513), IntegerConv: range(16, 513)}
_TILE_SIDES = {Conv: 4, IntegerConv: 2}  # larger tiles of bytes would not fit in shorts

# A filter's three taps as a polynomial at each of the kernel's six points, over Lagrange's denominators.
_FINITE_POINTS = np.array([0, 0.75, -0.75, 1.5, -1.5])
_DENOMINATORS = (_FINITE_POINTS[:, None] - _FINITE_POINTS + np.eye(5)).prod(1, keepdims=True)
_AT_POINTS = np.vstack([_FINITE_POINTS[:, None] ** np.arange(3) / _DENOMINATORS, [0, 0, 1]])
_AT_FOUR_POINTS = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]])  # doubled, to be whole

# The kernel sums the squares of a patch's points, those at ±3/2 with this weight: they count most.
_OUTER_WEIGHT = 3.0
_SQUARED_GAINS = np.array([1, 1, 1, 1.5**6 / _OUTER_WEIGHT, 1.5**6 / _OUTER_WEIGHT, 1])
# Five deviations of one rounding, over the tolerance of docs/accuracy.md.
_DOUBT_OF_A_ROUNDING = (5 * 2.5e-8 / 1e-4) ** 2
_TRANSFORM_ROUNDINGS = 8
_BLOCK = 64  # channels that are summed apart
_LEAST_ENERGY, _LEAST_DOUBT = 1e-20, 1e-17  # their product is a normal float
_LARGEST_WEIGHT = 1e12  # so that no sum overflows before the doubt does


def _tiles(layer: Conv | IntegerConv) -> int:
    side = _TILE_SIDES[type(layer)]
    return layer.x.shape[0] * prod(ceil_div(size, side) for size in layer.window.output)


def _suits_floats(layer: Conv, context: Context) -> bool:
    """Not halves, whose rounding errors the transforms would multiply; nor filters that could sum exactly."""
    scale = 1.0 if layer.scale is None else float(np.abs(layer.scale.array()).max())
    largest = float(np.abs(layer.weight.value.extremes).max()) * scale
    are_round = all(not (weights * 16 % 1).any() for weights in layer.weight.array())
    types = {context.storage(layer.x.value).dtype, layer.weight.dtype}  # halves stay small, untransformed
    has_room = _LAYERS_IN_MEMORY * 5 * 4 * layer.weight.size < context.device.global_memory
    return types == {FLOAT32} and has_room and largest < _LARGEST_WEIGHT and not are_round


def suits_winograd(layer: Conv | IntegerConv, context: Context) -> bool:
    window, device = layer.window, context.device
    return (
        device.tile_vectors >= 5
        and (window.size, window.strides, window.dilations, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and int(layer.x.shape[3]) in _CHANNELS[type(layer)]
        and layer.weight.shape[0] >= 16
        and layer.weight.is_constant
        and all(context.typical(size) >= 7 for size in window.output)
        and context.typical(_tiles(layer)) >= _FEWEST_TILES
        and (isinstance(layer, IntegerConv) or _suits_floats(layer, context))
    )


def _evaluated(filters: Array, at_points: Array) -> Array:
    """From [filter, 3, 3, channel] to [filter, point, point, channel]."""
    count, *_, channels = filters.shape
    taps = np.ascontiguousarray(filters.reshape(count, 9, channels), FLOAT32)
    points: Array = np.kron(at_points, at_points).astype(FLOAT32) @ taps
    return points.reshape(count, len(at_points), len(at_points), channels)


def _taps(filters: Filters) -> tuple[Array, Array]:
    """[filter, tap, channel]; and for each filter, the factor that makes its largest weight one."""
    taps = np.ascontiguousarray(filters.tensor.array(), FLOAT32).reshape(filters.cols, 9, -1)
    if filters.scale is not None:
        taps = taps * filters.scale.array().astype(FLOAT32).reshape(-1, 1, 1)
    return taps, 1 / np.maximum(np.abs(taps).max((1, 2), keepdims=True), 1e-30)


def _doubts(points: Array) -> Array:
    """What a channel's energy adds to the square of a pixel's error, in units of the tolerance.

    Each addition rounds the sum so far, which grows as a random walk, or faster if the weights share a sign.
    The roundings mostly cancel, unless the weights repeat: then they may all fall the same way.
    """
    count, _, channels = points.shape
    gained = points * np.sqrt(np.kron(_SQUARED_GAINS, _SQUARED_GAINS)).astype(FLOAT32)[:, None]
    largest = np.square(gained).max(1, keepdims=True)
    blocks = np.pad(gained, [(0, 0), (0, 0), (0, -channels % _BLOCK)]).reshape(count, 36, -1, _BLOCK)
    within = np.square(blocks.cumsum(3).reshape(count, 36, -1)[..., :channels]).sum(2)
    drift = (within + np.square(blocks.sum(3).cumsum(2)).sum(2)).max(1) / (largest.sum((1, 2)) + 1e-30)
    roundings = np.maximum(drift, min(channels, _BLOCK) / 2) + _TRANSFORM_ROUNDINGS
    repeats = (np.abs(np.diff(largest)) < 1e-4 * largest[..., 1:]).sum((1, 2))
    doubts: Array = largest * (roundings * (1 + repeats**2 / channels))[:, None, None] * _DOUBT_OF_A_ROUNDING
    return np.maximum(doubts, _LEAST_DOUBT * points.any(1, keepdims=True))


def _planes(filters: Filters) -> Filters:
    taps, factors = _taps(filters)
    points = _evaluated(taps, _AT_POINTS).reshape(len(taps), 36, -1)
    assured = np.abs(taps).min(1, keepdims=True) * factors
    planes = np.concatenate([points, _doubts(points * factors), assured], 1, dtype=FLOAT32)
    return Filters(constant(planes[:, :, None]))


def _plain_taps(filters: Filters) -> Filters:
    taps, factors = _taps(filters)
    return Filters(
        constant(np.concatenate([taps, np.broadcast_to(factors, taps[:, :1].shape)], 1)[:, :, None])
    )


def transformed_integers(filters: Array) -> Array:
    """Times four. Shorts hold them."""
    return _evaluated(filters, _AT_FOUR_POINTS).astype(np.int16)


def start_winograd(layer: Conv | IntegerConv, context: Context, panel: int, words: int) -> KernelBuilder:
    """All but how its operands are read. `words` are those of one pixel."""
    cols, tiles, cores = layer.weight.shape[0], _tiles(layer), context.device.cores
    # With too few tiles for every core, the cores share out the filters and each transforms the patches.
    most_words = min(most for most in _BLOCKS if most >= words)
    fewest_blocks, panels = ceil_div(tiles, _BLOCKS[most_words]), ceil_div(cols, panel)
    shares = least(panels, greatest(cores // fewest_blocks, 1))
    block_cols = ceil_div(panels, shares) * panel
    block_tiles = ceil_div(tiles, round_up(fewest_blocks, greatest(cores // shares, 1)))
    item_tiles = 5 if is_free(block_tiles) else min((5, 4), key=lambda count: round_up(block_tiles, count))
    block_tiles = round_up(block_tiles, item_tiles)
    builder, is_integer = context.start_kernel("conv_winograd"), isinstance(layer, IntegerConv)
    context.report.kernel = f"winograd by {item_tiles}x{panel}{' of pairs' if is_integer else ''}"
    builder.define(
        PAIR_DOT=is_integer, TILE=_TILE_SIDES[type(layer)], BLOCK_WORDS=_BLOCK * (4 if is_integer else 1)
    )
    builder.define(PANEL=panel, ITEM_TILES=item_tiles, MOST_TILES=_BLOCKS[most_words])
    builder.define(MOST_WORDS=most_words)
    builder.sizes(tiles=tiles, block_tiles=block_tiles, block_cols=block_cols, cols=cols, words=words)
    describe_picture(builder, layer.x, layer.window)
    write_epilogue(context, builder, layer, cols, 16, INT32 if is_integer else FLOAT32)
    builder.grid(ceil_div(tiles, block_tiles) * ceil_div(cols, block_cols), 1)
    return builder


@WINOGRAD.plans(Conv, when=suits_winograd)
def plan_winograd(layer: Conv, context: Context) -> None:
    cols, channels = layer.weight.shape[0], layer.x.shape[3]
    widths = (64, 48, 32) if context.device.vector_width >= 16 else (16,)
    panel = min(widths, key=lambda width: round_up(cols, width))
    builder, filters = start_winograd(layer, context, panel, channels), Filters(layer.weight, layer.scale)
    builder.define(
        OUTER_WEIGHT=c_literal(_OUTER_WEIGHT, FLOAT32), LEAST_ENERGY=c_literal(_LEAST_ENERGY, FLOAT32)
    )
    builder.reader("X", context.storage(layer.x.value), 16)
    builder.pointer("WEIGHT", pack(context, filters, Layout(panel, 38 * channels, FLOAT32, 1), _planes))
    builder.pointer("PLAIN", pack(context, filters, Layout(16, 10 * channels, FLOAT32, 1), _plain_taps))
