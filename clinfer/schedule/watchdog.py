"""Cuts long launches into pieces, since a driver that also serves a display ends one after about 2 s."""

from copy import copy

from clinfer.ir.extent import greatest
from clinfer.plan.device_info import DeviceInfo
from clinfer.schedule.codegen.kernel_builder import KernelBuilder

_LONGEST_MS = 250
FLOPS_OF_A_BYTE = 4  # what moving one is worth


def pieces_for(work: int, parts: int, cores: int, device: DeviceInfo) -> int:
    """How many launches should share `work` flops, which come in `parts`. The comparisons become guards."""
    pieces = 1
    while device.quirks.watchdog and work > pieces * cores * device.traits.least_gflops * _LONGEST_MS * 10**6:
        if parts < 2 * pieces:
            break
        pieces *= 2
    return pieces


def with_sizes(builder: KernelBuilder, **sizes: int) -> KernelBuilder:
    """Another launch of the same kernel."""
    piece = copy(builder)
    piece.scalars, piece.can_be_stage = dict(builder.scalars), False
    piece.sizes(**sizes)
    return piece


def cut_by_groups(builder: KernelBuilder, work: int) -> list[KernelBuilder]:
    """Its groups must not wait for each other. Each piece still fills the device."""
    device, groups = builder.device, builder.groups
    if not device.quirks.watchdog or not builder.can_be_cut:
        return [builder]
    if (count := pieces_for(work, groups // device.cores, device.cores, device)) == 1:
        return [builder]
    pieces = [with_sizes(builder, groups_before=groups * index // count) for index in range(count)]
    for index, piece in enumerate(pieces):
        piece.groups = greatest(groups * (index + 1) // count - groups * index // count, 1)
    return pieces
