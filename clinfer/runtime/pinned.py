"""Pinned host memory, which a discrete GPU reads and writes directly."""

import mmap
from typing import Any, cast

import numpy as np
import pyopencl as cl

from clinfer.runtime.drivers.after_fork import KeptInChild, private_in_children
from clinfer.runtime.memory import Array, size_class

_MOST_BLOCKS, _MOST_BYTES = 16, 256 << 20  # of one lender; the system cannot swap them out


class PinnedBlock(KeptInChild):
    """Making one waits for the queue, deaf to Ctrl-C, so drain that first."""

    def __init__(self, queue: cl.CommandQueue, nbytes: int) -> None:
        # Its pages must hold nothing else, since a forked child replaces them.
        room = nbytes + 2 * mmap.PAGESIZE
        self._buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, room)
        access = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
        mapped, _ = cl.enqueue_map_buffer(queue, self._buffer, access, 0, (room,), np.dtype("u1"))
        self.bytes: Array = mapped[-mapped.ctypes.data % mmap.PAGESIZE :][:nbytes]
        self.address: int = self.bytes.ctypes.data


class _Loan:
    """The base of a lent array and of all its views. The block goes back when the last of them is dropped."""

    def __init__(self, block: PinnedBlock, nbytes: int, idle: list[PinnedBlock]) -> None:
        self._block, self._idle, self._shared = block, idle, private_in_children
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "data": (block.address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }
        private_in_children[block.address] = block.bytes[:nbytes].data

    def __del__(self) -> None:
        self._shared.pop(self._block.address, None)
        self._idle.append(self._block)


class Lender:
    """Gives callers their outputs in pinned memory, which saves copying them once more."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._idle: list[PinnedBlock] = []
        self._blocks = self._nbytes = 0  # idle and lent

    def lend(self, nbytes: int) -> Array | None:
        """Bytes that are the caller's own; None if no idle block holds them."""
        fitting = [block for block in self._idle if len(block.bytes) >= nbytes]
        if not fitting:
            return None
        self._idle.remove(block := min(fitting, key=lambda block: len(block.bytes)))
        return np.asarray(_Loan(block, nbytes, self._idle))

    def make_room(self, nbytes: int) -> bool:
        """Whether another block is within the limits, if need be without the idle ones."""
        size = size_class(nbytes)
        while size <= _MOST_BYTES and (self._blocks == _MOST_BLOCKS or self._nbytes + size > _MOST_BYTES):
            if not self._idle:
                return False
            self._blocks, self._nbytes = self._blocks - 1, self._nbytes - len(self._idle.pop().bytes)
        return size <= _MOST_BYTES

    def add(self, nbytes: int) -> None:
        self._idle.append(block := PinnedBlock(self._queue, size_class(nbytes)))
        self._blocks, self._nbytes = self._blocks + 1, self._nbytes + len(block.bytes)

    def __del__(self) -> None:
        self._idle.clear()  # or one lent array would keep them all
