"""How `matvec_nibbles.cl` divides a product of one row among groups and warps."""

from itertools import pairwise
from typing import NamedTuple

from clinfer.ir.matvec import MatVec, part_starts
from clinfer.ir.packed import PackedWeights
from clinfer.ir.tensor import ceil_div, round_up
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.staging import DECODING_GROUP, DECODING_RESERVE

_STEP, _PANEL = 128, 8  # levels, and columns
_MOST_TURNS, _MOST_PANELS = 8, 64  # which registers and local memory hold
_STEPS_OF_A_BATCH = 4  # for a warp. More make the code longer, and fetching that is what takes the time.


class NibbleShape(NamedTuple):
    group_size: int
    panels: int
    slices: int
    batch: int
    ahead: int
    local_bytes: int


def _panels(layer: MatVec, cores: int) -> int:
    """Of the narrowest tile with which the compute units take the fewest turns."""
    widths = [end - start for start, end in pairwise(part_starts(layer.parts))]

    def turns(panels: int) -> int:
        return ceil_div(sum(ceil_div(width, _PANEL * panels) for width in widths), cores)

    return min(range(1, _MOST_PANELS + 1), key=turns)


def nibble_shape(layer: MatVec, context: Context) -> NibbleShape | None:
    """None if the kernel cannot take it."""
    weights, device, steps = layer.parts[0], context.device, ceil_div(layer.depth, _STEP)
    if not (isinstance(weights, PackedWeights) and weights.has_plain_nibbles):
        return None
    blocks, warps = ceil_div(layer.depth, weights.block), context.stage_group_size // 32
    warps = warps if steps <= _MOST_TURNS * warps else DECODING_GROUP // 32
    is_misaligned = weights.zeros.ndim > 0 and blocks % 2  # for a bulk copy of a panel's zero points
    if is_misaligned or steps > _MOST_TURNS * warps or 32 * warps > device.max_work_group:
        return None
    panels = _panels(layer, device.cores)
    # A step of the row costs about as much as one of a panel.
    choices = (x for x in (16, 8, 4, 2, 1) if x <= warps and steps <= x * _MOST_TURNS)
    slices = min(choices, key=lambda x: ceil_div(steps, x) * (ceil_div(panels, warps // x) + 1))
    each = ceil_div(panels, teams := warps // slices)
    batches = ceil_div(each, max(_STEPS_OF_A_BATCH // ceil_div(steps, slices), 1))
    batch = ceil_div(each, batches)
    panel_bytes = _PANEL * blocks * (weights.block // 2 + weights.scales.itemsize + 1)
    buffer, shares = round_up(teams * batch * panel_bytes, 128), 32 * warps * batches * batch + 1024
    ahead = min((device.capabilities.large_local_memory - DECODING_RESERVE - shares) // buffer, batches)
    return (
        NibbleShape(32 * warps, panels, slices, batch, ahead, shares + ahead * buffer) if ahead > 0 else None
    )
