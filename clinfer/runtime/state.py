"""Device memory that runs write in place and that outlives them, such as a key-value cache."""

from typing import cast

import pyopencl as cl

from clinfer.runtime.devices import Device, driver_errors
from clinfer.runtime.memory import Memory, new_buffer

_LEAST_ROOM = 256 << 10


class StateSlots:
    """Serves one run at a time. A slot doubles when it is full, so each byte is copied once on average."""

    def __init__(self, device: Device, doubles: bool = True) -> None:
        """Without `doubles`, the caller asks for room in such steps."""
        self._device, self._doubles = device, doubles
        self.slots: dict[str, Memory] = {}

    def take(self, slot: str, nbytes: int, queue: cl.CommandQueue) -> Memory:
        old = self.slots.get(slot)
        if old is not None and old.capacity >= nbytes:
            return old
        doubled = max(1 << (nbytes - 1).bit_length(), _LEAST_ROOM)
        new = new_buffer(self._device, nbytes, doubled if self._doubles else nbytes)
        if old is not None:
            with driver_errors("growing the cache of keys and values"):
                cl.enqueue_copy(
                    queue, cast(cl.Buffer, new.handle), cast(cl.Buffer, old.handle), byte_count=old.capacity
                )
        self.slots[slot] = new
        return new
