"""Joins a depthwise convolution with its pointwise neighbours, for CPUs.

The tensors between them are a mobile network's largest, and do not fit in a core's own cache.
"""

from dataclasses import replace
from math import prod

from clinfer.ir.expr import FLOAT32, source, walk
from clinfer.ir.extent import all_same, is_free
from clinfer.ir.layers import Conv, Layer, Network
from clinfer.ir.separable import MOST_CHANNELS, SeparableConv
from clinfer.ir.tensor import Tensor, coalesce, dense_strides, same_dims
from clinfer.passes.uses import Uses, joined_origins

_MOST_WEIGHTS = 16384  # of a pointwise part, which reads them all for every few pixels
_LEAST_ELEMENTS = 1 << 17  # of a picture; a smaller one stays in the cache anyway
_LEAST_WIDTH = 14  # or most tiles would be partly empty
_LEAST_BAND = 12  # input lines for each core, since neighbouring bands both expand the lines between them
_USUAL_SIDE = 96  # stands for one that is free


def _picture(layer: Conv) -> list[int]:
    """The input's height, width and channels."""
    return [_USUAL_SIDE if is_free(size) else size for size in layer.x.shape[1:]]


def _is_plain(layer: Conv) -> bool:
    return layer.weight.is_constant and layer.x.dtype == FLOAT32 and not layer.x.is_constant


def _suits_depthwise(layer: Conv) -> bool:
    window = layer.window
    return (
        layer.is_depthwise
        and _is_plain(layer)
        and 8 < layer.groups <= MOST_CHANNELS
        and window.dilations == (1, 1)
        and all(stride <= 2 <= size <= 5 for stride, size in zip(window.strides, window.size))
        and _picture(layer)[1] >= _LEAST_WIDTH
        and prod(_picture(layer)) >= _LEAST_ELEMENTS
    )


def _suits_pointwise(layer: Conv) -> bool:
    window = layer.window
    return (
        layer.groups == window.taps == 1
        and _is_plain(layer)
        and layer.weight.size <= _MOST_WEIGHTS
        and window.strides == (1, 1)
        and all_same((*window.pads, *window.output), (0, 0, *layer.x.shape[1:3]))
    )


def _is_whole_picture(x: Tensor, writer: Conv) -> bool:
    pixels, channels = (writer.x.shape[0], *writer.window.output), writer.weight.shape[0]
    strides = dense_strides((*pixels, writer.output.pitch if writer.output.has_gaps else channels))
    return all_same((x.offset, *x.shape), (0, *pixels, channels)) and same_dims(
        coalesce(zip(x.shape, x.strides)), coalesce(zip(x.shape, strides))
    )


def _may_go_unstored(layer: Conv) -> bool:
    """A tile's spare pixels could fail a check, and `verify` must see each integer to tell a tie."""
    return all(node.dtype.kind in "fb" and node.op != "check" for node in walk([layer.expr]))


def _feeds_only(writer: Conv, reader: Conv, uses: Uses) -> bool:
    return (
        reader.x.value is writer.output
        and _may_go_unstored(writer)
        and uses.only_reader(writer.output) is reader
        and all(source(node) is not writer.output for node in walk([reader.expr]))
        and _is_whole_picture(reader.x, writer)
    )


def _joined(before: Layer | None, layer: Layer, after: Layer, uses: Uses, cores: int) -> SeparableConv | None:
    """Without a projection the wide tensor is written in any case, and joining gains nothing."""
    if not (isinstance(layer, Conv) and _suits_depthwise(layer)):
        return None
    if not (isinstance(after, Conv) and _suits_pointwise(after) and _feeds_only(layer, after, uses)):
        return None
    expansion = None
    if isinstance(before, Conv) and _picture(layer)[0] >= _LEAST_BAND * cores:
        expansion = before if _suits_pointwise(before) and _feeds_only(before, layer, uses) else None
    return SeparableConv(
        output=after.output,
        expr=after.expr,
        origins=joined_origins(*filter(None, (expansion, layer, after))),
        expansion=expansion,
        depthwise=layer,
        projection=after,
    )


def join_separable(network: Network, cores: int) -> Network:
    """It comes after the other passes, which do not know its layer."""
    uses, layers = Uses(network), list[Layer]()
    for layer in network.layers:
        before = layers[-2] if len(layers) > 1 else None
        if layers and (joined := _joined(before, layers[-1], layer, uses, cores)):
            layers[1 - len(joined.parts) :] = [joined]
        else:
            layers.append(layer)
    return replace(network, layers=tuple(layers))
