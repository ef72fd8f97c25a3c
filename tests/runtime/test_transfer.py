"""Inputs and outputs through pinned memory, as on a discrete GPU."""

import numpy as np
import pyopencl as cl
import pytest

from clinfer.plan.plan import Binding, Place
from clinfer.runtime import transfer
from clinfer.runtime.devices import choose_device


@pytest.mark.parametrize("count", [1, 250, 251, 750, 751, 2309])
def test_bytes_survive_chunks_and_a_staging_area_smaller_than_the_tensor(count, monkeypatch):
    monkeypatch.setattr(transfer, "_CHUNK", 1000)
    monkeypatch.setattr(transfer, "_MOST_STAGING", 3000)
    queue = cl.CommandQueue(choose_device().context)
    memory = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 128 + 4 * count)
    binding = Binding("x", (count,), "float32", Place(0, 128, "float32"))
    sender, receiver = (transfer.Transfer(queue, binding, [memory], pinned=True) for _ in range(2))
    data, seen = np.random.default_rng(count).standard_normal(count, np.float32), np.empty(count, np.float32)
    cl.wait_for_events(sender.upload(data))
    cl.enqueue_copy(queue, seen, memory, src_offset=128)
    np.testing.assert_array_equal(seen, data)
    array, events = receiver.download()
    cl.wait_for_events(events)
    np.testing.assert_array_equal(receiver.deliver(array), data)
