"""Tries the tensor-core instructions on a device before any plan relies on them."""

import warnings
from dataclasses import replace

import numpy as np
import pyopencl as cl

from clinfer.cache.digests import key_of
from clinfer.cache.store import Store
from clinfer.plan.capabilities import LARGE_LOCAL_MEMORY, WARPGROUPS
from clinfer.plan.device_info import DeviceInfo
from clinfer.runtime.programs import BuildError, Programs, driver_key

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


def probe_tensor_cores(
    info: DeviceInfo, programs: Programs, queue: cl.CommandQueue, store: Store | None
) -> tuple[str, ...] | None:
    """What must count as failed for them to work; None if they never do."""
    from clinfer.schedule.probe import tensor_probe_source  # on the probe's own thread

    doubts = (WARPGROUPS, LARGE_LOCAL_MEMORY) if info.capabilities.warpgroups else (LARGE_LOCAL_MEMORY,)
    for failed in (doubts[:count] for count in range(len(doubts) + 1)):
        left = replace(info, failed_kernels=(*info.failed_kernels, *failed)).capabilities
        probe = tensor_probe_source(left.large_local_memory, left.warpgroups)
        # Only a success is kept, since a failure may have been the moment's.
        key = key_of("passed", driver_key(programs.device), probe)
        if store and store.read("notes", key):
            return failed
        if (fault := tensor_core_fault(programs, queue, *probe)) is None:
            if store:
                store.write("notes", key, None)
            return failed
    warnings.warn(f"using the portable kernels, since tensor cores do not work here: {fault}", stacklevel=1)
    return None
