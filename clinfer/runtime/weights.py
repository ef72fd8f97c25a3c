"""Weights on the device: each layout of a tensor once, side by side with others in few allocations."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyopencl as cl

from clinfer.plan.plan import Allocation
from clinfer.runtime.devices import Device, driver_errors
from clinfer.runtime.memory import Array, Memory

Contents = Mapping[str, Callable[[], Array]]
_PAGE = 4096


class WeightBlock:
    def __init__(self, device: Device, key: str, offsets: Mapping[str, int], content: Array) -> None:
        self.key, self.offsets = key, offsets
        # A CPU reads the block where it lies, which for a mapped file means no copy at all.
        source = cl.mem_flags.USE_HOST_PTR if device.info.is_cpu else cl.mem_flags.COPY_HOST_PTR
        with driver_errors("uploading weights"):
            buffer = cl.Buffer(device.context, cl.mem_flags.READ_ONLY | source, hostbuf=content)
        self.memory = Memory(buffer, content.nbytes)


def group_into_blocks(weights: Sequence[Allocation], limit: int) -> list[list[Allocation]]:
    """Those that depend on shapes lie apart, so that they go when their plans do."""
    blocks: list[list[Allocation]] = []
    for shared in (True, False):
        end = limit
        for weight in (weight for weight in weights if weight.shared == shared):
            if end + weight.nbytes > limit:
                blocks.append([])
                end = 0
            blocks[-1].append(weight)
            end += weight.nbytes
    return blocks


def pack_block(weights: Sequence[Allocation], contents: Contents) -> tuple[dict[str, int], Array]:
    """Each weight's offset, and the bytes. Page alignment lets a CPU driver use them without a copy."""
    nbytes = sum(weight.nbytes for weight in weights)
    raw = np.zeros(nbytes + _PAGE, np.uint8)
    block, offsets, end = raw[-raw.ctypes.data % _PAGE :][:nbytes], {}, 0
    for weight in weights:
        content = contents[weight.key]().view(np.uint8)
        block[end : end + content.size], offsets[weight.key] = content, end
        end += weight.nbytes
    return offsets, block
