"""Tries the tensor-core instructions on a device before any plan relies on them."""

import numpy as np
import pyopencl as cl

from clinfer.runtime.programs import BuildError, Programs

_EXPECTED = 24.0  # see tensor_probe.cl


def tensor_core_fault(programs: Programs, queue: cl.CommandQueue, name: str, source: str) -> str | None:
    result = np.zeros(1, np.float32)
    try:
        programs.prepare({name: source})
        kernel = programs.kernel(name)
        buffers = [
            cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array)
            for array in (np.ones(8, np.float16), result)
        ]
        for index, buffer in enumerate(buffers):
            kernel.set_arg(index, buffer)
        cl.enqueue_nd_range_kernel(queue, kernel, (128,), (128,))
        cl.enqueue_copy(queue, result, buffers[1])
        return None if result[0] == _EXPECTED else f"the probe gave {result[0]}, not {_EXPECTED}"
    except (BuildError, cl.Error) as error:
        return str(error)
