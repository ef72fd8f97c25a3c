"""Weights on the device: each layout of a tensor once, side by side with others in few allocations."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyopencl as cl

from clinfer import paging
from clinfer.plan.plan import Allocation
from clinfer.runtime.devices import Device, driver_errors
from clinfer.runtime.memory import Array, Memory

Contents = Mapping[str, Callable[[], Array]]
LEAST_PAGED = 256 << 20  # bytes of a block that is worth reading from its file once more
_PAGE = 4096
_CHANNELS = {
    "float16": cl.channel_type.HALF_FLOAT,
    "float32": cl.channel_type.FLOAT,
    "uint32": cl.channel_type.UNSIGNED_INT32,
}


def _sent_in_parts(device: Device, content: Array) -> cl.Buffer:
    """So that the host never holds a large block beside the device's copy. Nor does the driver."""
    buffer = cl.Buffer(device.context, cl.mem_flags.READ_ONLY, content.nbytes)
    with cl.CommandQueue(device.context) as queue:
        for start in range(0, len(content), paging.LARGE):
            cl.enqueue_copy(queue, buffer, content[start : start + paging.LARGE], dst_offset=start)
            paging.drop_pages(content)
    return buffer


class WeightBlock:
    def __init__(
        self, device: Device, key: str, offsets: Mapping[str, int], content: Array, in_place: bool = False
    ) -> None:
        """`in_place` is for a device that reads the block where it lies: in a mapped file, no copy at all."""
        self.key, self.offsets = key, offsets
        source = cl.mem_flags.USE_HOST_PTR if in_place else cl.mem_flags.COPY_HOST_PTR
        with driver_errors("uploading weights"):
            if in_place or content.nbytes <= paging.LARGE:
                buffer = cl.Buffer(device.context, cl.mem_flags.READ_ONLY | source, hostbuf=content)
            else:
                buffer = _sent_in_parts(device, content)
        self.memory, self._context = Memory(buffer, content.nbytes), device.context
        self._images: dict[str, Memory] = {}

    def as_image(self, dtype: str) -> Memory:
        """The same bytes, in texels of four such elements."""
        if dtype not in self._images:
            texel, description = cl.ImageFormat(cl.channel_order.RGBA, _CHANNELS[dtype]), cl.ImageDescriptor()
            description.image_type, description.buffer = cl.mem_object_type.IMAGE1D_BUFFER, self.memory.handle
            description.shape = (self.memory.capacity // texel.itemsize,)  # type: ignore[assignment]
            self._images[dtype] = Memory(
                cl.Image(self._context, cl.mem_flags.READ_ONLY, texel, desc=description), 0
            )
        return self._images[dtype]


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


def _in_file(nbytes: int, offsets: Mapping[str, int], contents: Contents) -> Array:
    from clinfer.spool import SpoolFile

    file = SpoolFile(nbytes)
    for key, offset in offsets.items():
        file.put(offset, contents[key]().view(np.uint8))
    return np.asarray(file)


def pack_block(weights: Sequence[Allocation], contents: Contents) -> tuple[dict[str, int], Array]:
    """Each weight's offset, and the bytes. Page alignment lets a CPU driver use them without a copy.

    A large block is put together in a file, so that it takes no memory while further weights are packed.
    """
    offsets, nbytes = {}, 0
    for weight in weights:
        offsets[weight.key], nbytes = nbytes, nbytes + weight.nbytes
    if nbytes >= LEAST_PAGED:
        with suppress(OSError):
            return offsets, _in_file(nbytes, offsets, contents)
    raw = np.zeros(nbytes + _PAGE, np.uint8)
    block = raw[-raw.ctypes.data % _PAGE :][:nbytes]
    for key, offset in offsets.items():
        content = contents[key]().view(np.uint8)
        paging.before_reading(len(content))
        block[offset : offset + len(content)] = content
    return offsets, block
