"""Runs a network under Oclgrind, laid out so that it sees as much as it can and reports nothing false.

Bounds, races and API calls are always checked. Oclgrind 21.10's check of uninitialised values has faults:
- It keeps a freed buffer's record for the next buffer, whatever its size. So nothing is freed.
- A write from the host replaces a buffer's whole record. So an input is written with its slack.
- One uninitialised lane taints a whole vector in `a * b + c`, `?:` and built-in functions. So the slack
  that vector loads run into (OVERREAD) counts as initialised, and holds NaN, which would spoil a result.
- It crashes on a shuffle with an undefined lane, as in `(float8)(a, b)` of two vectors, and takes lane 11
  of any shuffle for uninitialised. So the portable kernels have neither.
- It follows no value through an image, and judges `read_imagef` by stray bytes of its own heap. So this
  one check is off for plans with images, whose tensors all start as NaN instead.
"""

import functools
import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pyopencl as cl

from clinfer.plan import plan
from clinfer.plan.plan import OVERREAD
from clinfer.runtime.devices import choose_device
from clinfer.runtime.drivers.kernel_objects import make_kernel
from clinfer.runtime.programs import compile_source
from clinfer.schedule import memory
from tests.support.kernels import poison_image

_POISON = 0xFF  # bytes of a NaN, whether half or float
_FILL = f"(__global uchar *bytes) {{ bytes[get_global_id(0)] = {_POISON}; }}"
_never_freed = []


def keep(resource):
    _never_freed.append(resource)
    return resource


@functools.cache
def device_for(mem):
    """Oclgrind reads its settings when a context is made."""
    if mem != "image":
        return choose_device()
    device = replace(choose_device())
    with mock.patch.dict(os.environ, OCLGRIND_UNINITIALIZED="0"):
        assert device.context is not None
    return device


@functools.cache
def _program(device, source):
    return compile_source(device, source)


def run_bare_kernel(device, queue, source, buffer, items, first=0):
    """`source` is the parameter and body of a kernel. Each work-item is a group of its own."""
    kernel = make_kernel(_program(device, f"__kernel void bare{source}"), "bare")
    kernel.set_arg(0, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, (items,), (1,), (first,)).wait()


def _compile_apart(engine, network):
    """Each tensor gets a buffer that ends with its slack. Also returns each activation's size in bytes."""
    maps = []

    def place(*arguments):
        maps.append(memory.place(*arguments))
        return maps[-1]

    with (
        mock.patch.multiple(plan, LARGEST_SHARED=1, ALIGNMENT=1),
        mock.patch("clinfer.plan.device_info.LARGEST_SHARED", 1),
        mock.patch("clinfer.runtime.memory.size_class", int),
        mock.patch("clinfer.schedule.scheduler.place", place),
    ):
        executable = keep(engine.replay(engine.compile(network)))
    sizes = {}
    for storage, where in maps[-1].places.items():
        if storage.role in ("activations", "input", "output"):
            sizes[where.allocation] = storage.nbytes
            slack = executable.memories[where.allocation].size - storage.nbytes
            assert (where.offset, slack) == (0, OVERREAD * max(storage.dtype.itemsize, 4))
    return executable, sizes


def simulate(engine, network, feeds):
    """The outputs. Oclgrind's complaints go to standard error."""
    executable, sizes = _compile_apart(engine, network)
    queue, memories = executable.queue, executable.memories
    for index, allocation in enumerate(executable.plan.allocations):
        if allocation.role == "image":
            poison_image(queue, memories[index], allocation)
        elif index in sizes:
            first = 0 if executable.plan.mem == "image" else sizes[index]
            run_bare_kernel(engine.device, queue, _FILL, memories[index], allocation.nbytes - first, first)
    for binding in executable.plan.inputs:
        buffer = memories[binding.place.allocation]
        cl.enqueue_copy(queue, buffer, feeds[binding.name].tobytes().ljust(buffer.size, bytes([_POISON])))

    outputs = executable.download(executable.enqueue())

    for index, size in sizes.items():
        slack = np.empty(memories[index].size - size, np.uint8)
        cl.enqueue_copy(queue, slack, memories[index], src_offset=size)
        assert (slack == _POISON).all(), "a kernel wrote past the end of a tensor"
    return list(outputs.values())
