"""Reads and writes a buffer of PoCL's where it lies. A command to do so would wake a thread, at 20 µs."""

import ctypes

import numpy as np
import pyopencl as cl

from clinfer.runtime.memory import Array, Memory


def host_view(queue: cl.CommandQueue, memory: Memory, like: Array) -> Array:
    """Valid while `memory` lives, and only on a device with `zero_copy`. The queue must be idle."""
    mapped, _ = cl.enqueue_map_buffer(queue, memory.handle, cl.map_flags.READ, 0, (1,), np.dtype("u1"))
    content = (ctypes.c_char * like.nbytes).from_address(mapped.ctypes.data)
    del mapped
    queue.finish()
    return np.ndarray(like.shape, like.dtype, memoryview(content))
