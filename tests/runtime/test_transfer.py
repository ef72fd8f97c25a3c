"""Inputs and outputs through pinned memory, as on a discrete GPU."""

import numpy as np
import pyopencl as cl
import pytest

from clinfer.runtime import copiers, transfer
from clinfer.runtime.devices import choose_device
from clinfer.runtime.lane import Lane
from clinfer.runtime.memory import LiveTensor


@pytest.mark.parametrize("count", [1, 250, 251, 750, 751, 2309])
def test_bytes_survive_chunks_and_a_staging_area_smaller_than_the_tensor(count, monkeypatch):
    monkeypatch.setattr(transfer, "_SHORT", 1000)
    monkeypatch.setattr(copiers, "_PAGE", 64)
    monkeypatch.setattr(copiers, "_PART_BYTES", 300)
    monkeypatch.setattr(transfer, "_MOST_STAGING", 3000)
    device = choose_device()
    lane = Lane(device, cl.CommandQueue(device.context))
    lane.transfers = transfer.Transfers(lane.queue, pinned=True)
    arrays = [np.random.default_rng(seed).standard_normal(count, np.float32) for seed in range(5)]
    leases = [lane.on_device(LiveTensor(x.shape, x.dtype, x)) for x in arrays]
    seen = np.empty(count, np.float32)
    cl.enqueue_copy(lane.queue, seen, leases[0].memory.handle)
    np.testing.assert_array_equal(seen, arrays[0])
    lane.fetch(back := [LiveTensor(seen.shape, seen.dtype, None, lease) for lease in leases])
    np.testing.assert_array_equal([tensor.host for tensor in back], arrays)
