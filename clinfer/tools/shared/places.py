"""Reads and writes a tensor where a plan keeps it, in a buffer or an image."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import pyopencl as cl

from clinfer.ir.tensor import TEXEL, Array, ceil_div
from clinfer.plan.plan import Place, part_bytes
from clinfer.runtime.devices import driver_errors
from clinfer.runtime.replay import Replay


def _texel_rows(executable: Replay, place: Place, count: int) -> tuple[Array, tuple[int, int]]:
    """Room for the rows of an image that hold `count` flat elements, and their region."""
    width = executable.plan.allocations[place.allocation].width
    height = ceil_div(count, TEXEL * width)
    return np.zeros(height * width * TEXEL, place.dtype), (width, height)


def _parts(executable: Replay, place: Place, flat: Array) -> Iterator[tuple[cl.Buffer, int, Array]]:
    """Each buffer, with an offset in it and the bytes of `flat` that lie there."""
    step = part_bytes(executable.stream.device.info.max_allocation)
    parts = np.split(flat.view(np.uint8), step * np.arange(1, len(place.rest) + 1))
    for at, part in zip((place, *place.rest), parts):
        yield cast(cl.Buffer, executable.memories[at.allocation]), at.offset, part


def read_place(executable: Replay, place: Place, count: int) -> Array:
    """The flat elements, in the type that they are stored in, once the queue has reached this point."""
    memory = executable.memories[place.allocation]
    with driver_errors("reading a layer's output"):
        if isinstance(memory, cl.Image):
            flat, region = _texel_rows(executable, place, count)
            cl.enqueue_copy(executable.queue, flat, memory, origin=(0, 0), region=region)
        else:
            flat = np.empty(count, place.dtype)
            for buffer, offset, part in _parts(executable, place, flat):
                cl.enqueue_copy(executable.queue, part, buffer, src_offset=offset)
    return flat[:count]


def write_place(executable: Replay, place: Place, flat: Array) -> None:
    memory = executable.memories[place.allocation]
    with driver_errors("writing a layer's input"):
        if isinstance(memory, cl.Image):
            rows, region = _texel_rows(executable, place, flat.size)
            rows[: flat.size] = flat
            cl.enqueue_copy(executable.queue, memory, rows, origin=(0, 0), region=region)
        else:
            for buffer, offset, part in _parts(executable, place, np.ascontiguousarray(flat, place.dtype)):
                cl.enqueue_copy(executable.queue, buffer, part, dst_offset=offset)
