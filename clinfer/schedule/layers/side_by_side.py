"""Finds the maps that can share a launch: in a decoder, the rotations and the cache's new rows."""

from collections.abc import Iterator, Sequence

from clinfer.ir.expr import walk
from clinfer.ir.layers import Layer, Map
from clinfer.ir.paged import WriteRows
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.layers.elementwise import map_lanes

_MOST_MAPS = 4
_ARGUMENT_BYTES = {"load": 48, "read": 16, "argument": 8, "size": 4}  # at most, for each such node
_BYTES_OF_A_MAP = 48


def _fit_together(maps: Sequence[Layer], context: Context) -> bool:
    read = {value for layer in maps for value in layer.sources()}
    slots = {value.state.slot for value in read if value.state}
    if any(x.output in read or (x.output.state and x.output.state.slot in slots) for x in maps):
        return False
    nodes = [node for layer in maps for node in walk(layer.exprs())]
    nbytes = _BYTES_OF_A_MAP * len(maps) + sum(_ARGUMENT_BYTES.get(node.op, 0) for node in nodes)
    return (
        nbytes <= context.device.max_parameters
        and (
            context.mem != "image"
            or sum(value.data is None for value in read) <= context.device.max_read_images
        )
        and len({map_lanes(layer, context) for layer in maps}) == 1
    )


def sharing_launches(layers: Sequence[Layer], context: Context) -> Iterator[Sequence[Layer]]:
    """The layers in order, in groups. Other maps stay alone, so that more plans share their kernels."""
    start = 0
    while start < len(layers):
        maps: list[Layer] = []
        for layer in layers[start : start + _MOST_MAPS] if context.has_state else ():
            if not isinstance(layer, Map | WriteRows) or not _fit_together([*maps, layer], context):
                break
            maps.append(layer)
        group = maps if any(layer.output.state for layer in maps) else layers[start : start + 1]
        yield group
        start += len(group)
