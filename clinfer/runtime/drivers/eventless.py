"""Enqueues launches without events. pyopencl makes one for each, which is a sixth of a launch's cost."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from clinfer.runtime.drivers.direct import entry_point

Step = tuple[cl.Kernel, tuple[int, ...], tuple[int, ...]]


def _sizes(sizes: tuple[int, ...]) -> Any:
    return (ctypes.c_size_t * len(sizes))(*sizes)


def status_name(status: int) -> str:
    return next((name for name, code in vars(cl.status_code).items() if code == status), f"status {status}")


class EventlessLaunches:
    def __init__(self, queue: cl.CommandQueue, steps: Sequence[Step]) -> None:
        self._owners = (queue, list(steps))  # the calls hold only their handles
        handle = ctypes.c_void_p(queue.int_ptr)
        self.grids = np.array([grid[0] for _, grid, _ in steps], np.uintp)  # the calls point into it
        self._calls = [
            (
                handle,
                ctypes.c_void_p(kernel.int_ptr),
                len(grid),
                None,
                ctypes.c_void_p(self.grids.ctypes.data + index * self.grids.itemsize),
                _sizes(group),
                0,
                None,
                None,
            )
            for index, (kernel, grid, group) in enumerate(steps)
        ]

    @staticmethod
    def available() -> bool:
        return entry_point("clEnqueueNDRangeKernel") is not None

    def enqueue(self) -> tuple[int, int] | None:
        """On a failure, the launch's index and the driver's status."""
        launch = entry_point("clEnqueueNDRangeKernel")
        for index, (call, grid) in enumerate(zip(self._calls, self.grids.tolist())):
            if grid and (status := launch(*call)):
                return index, status
        return None
