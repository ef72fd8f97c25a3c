"""Reads and writes a tensor where a plan keeps it, in a buffer or an image."""

import numpy as np
import pyopencl as cl

from clinfer.ir.tensor import TEXEL, Array, ceil_div
from clinfer.plan.plan import Place
from clinfer.runtime.devices import driver_errors
from clinfer.runtime.replay import Replay


def _texel_rows(executable: Replay, place: Place, count: int) -> tuple[Array, tuple[int, int]]:
    """Room for the rows of an image that hold `count` flat elements, and their region."""
    width = executable.plan.allocations[place.allocation].width
    height = ceil_div(count, TEXEL * width)
    return np.zeros(height * width * TEXEL, place.dtype), (width, height)


def read_place(executable: Replay, place: Place, count: int) -> Array:
    """The flat elements, in the type that they are stored in, once the queue has reached this point."""
    memory = executable.memories[place.allocation]
    with driver_errors("reading a layer's output"):
        if isinstance(memory, cl.Image):
            flat, region = _texel_rows(executable, place, count)
            cl.enqueue_copy(executable.queue, flat, memory, origin=(0, 0), region=region)
        else:
            flat = np.empty(count, place.dtype)
            cl.enqueue_copy(executable.queue, flat.view(np.uint8), memory, src_offset=place.offset)
    return flat[:count]


def write_place(executable: Replay, place: Place, flat: Array) -> None:
    memory = executable.memories[place.allocation]
    with driver_errors("writing a layer's input"):
        if isinstance(memory, cl.Image):
            rows, region = _texel_rows(executable, place, flat.size)
            rows[: flat.size] = flat
            cl.enqueue_copy(executable.queue, memory, rows, origin=(0, 0), region=region)
        else:
            stored = np.ascontiguousarray(flat, place.dtype).view(np.uint8)
            cl.enqueue_copy(executable.queue, memory, stored, dst_offset=place.offset)
