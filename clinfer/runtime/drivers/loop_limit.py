"""Finds a driver that ends long loops in silence, as Mesa 22's software device does after 65,535 trips."""

import numpy as np
import pyopencl as cl

from clinfer.runtime.drivers.kernel_objects import make_kernel
from clinfer.runtime.drivers.private_calls import build_program

TRIPS = 1 << 18
_SOURCE = f"""
__kernel void count(volatile __global int *trips) {{
    for (int trip = 0; trip < {TRIPS}; trip++) *trips += 1;
}}"""


def trips_completed(context: cl.Context, options: bytes) -> int:
    trips = np.zeros(1, np.int32)
    counter = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=trips)
    kernel = make_kernel(build_program(context, options, _SOURCE), "count")
    kernel.set_arg(0, counter)
    queue = cl.CommandQueue(context)
    cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
    cl.enqueue_copy(queue, trips, counter)
    return int(trips[0])
