"""A 3x3 convolution of a picture that was doubled by repeating its pixels, in 4/9 of the multiplications.

Each output pixel sees only 2x2 of the original ones. So four sets of summed weights, one for each place in a
doubled pixel, convolve the original picture, and the doubled one is never made.
"""

from collections.abc import Sequence

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.extent import all_same
from clinfer.ir.layers import Window
from clinfer.ir.subpixel import Subpixel
from clinfer.ir.tensor import TEXEL, Tensor, allocate, constant
from clinfer.ops.sliding import Slide
from clinfer.spool import spooled

_FEWEST_PIXELS = 1024  # below it, reading 16/9 of the weights costs more than the multiplications save
_SUMS = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], np.float32)  # [place, new tap, old tap]


def _summed(w: Tensor) -> Tensor:
    """[(place y, place x, filter), channels, 2, 2], in float32 so that float16 weights lose nothing."""
    taps = np.einsum("aiy,bjx->abijyx", _SUMS, _SUMS).reshape(4, 4, 9)
    sums = w.array().reshape(-1, 9).astype(np.float32) @ taps.swapaxes(1, 2)
    label = w.value.label and repr((w.value.label, w.shape, w.strides, w.offset, "subpixel"))
    return constant(spooled(sums.reshape(-1, w.shape[1], 2, 2)), label=label)


def convolve_doubled(g: Builder, x: Tensor, w: Tensor, axes: Sequence[Slide], group: int) -> Tensor | None:
    """None unless it is such a convolution."""
    small = g.doubled.get(x)
    if small is None or group != 1 or not w.is_constant or not w.size or w.dtype.itemsize > 4:
        return None
    if not all(all_same((a.size, a.stride, a.dilation, a.before, a.after), (3, 1, 1, 1, 1)) for a in axes):
        return None
    (batch, _, height, width), filters = small.shape, w.shape[0]
    if filters % TEXEL or height * width < _FEWEST_PIXELS:
        return None
    if not np.abs(w.value.extremes).max() < np.finfo(np.float32).max / 4:
        return None
    pixels = g.texels(small.move_axis(1, 3))
    y = g.conv2d(
        pixels.move_axis(3, 1), _summed(w), Window((2, 2), (1, 1), (1, 1), (1, 1), (height + 1, width + 1)), 1
    )
    # The second place along an axis comes from the next window.
    picture, _, line, pixel = y.strides
    strides = (picture, line, line + 2 * filters, pixel, pixel + filters, 1)
    places = Tensor(y.value, (batch, height, 2, width, 2, filters), strides, y.offset)
    result, by_tap = (
        allocate((batch, 2 * height, 2 * width, filters), x.dtype, padded=True),
        g.copy(w.permute((2, 3, 1, 0))),
    )
    layer = Subpixel(output=result.value, expr=ex.accumulator(x.dtype), sums=places, x=pixels, weight=by_tap)
    return g.emit(layer, result).move_axis(3, 1)
