"""Runs that are enqueued together share readings of the failure flag, and no failure is lost by that."""

from dataclasses import replace

import numpy as np
import pytest

from clinfer.errors import InputError
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.stream import Stream
from tests.support import kernels
from tests.support.graphs import Const, Net


@pytest.mark.parametrize("bad", [None, 0, 2, 3, 5])
def test_a_failure_is_blamed_on_its_own_plan(bad):
    engine, plans = kernels.engine_for("desktop"), {}
    for op in ("Gather", "GatherElements"):
        (net := Net()).op(op, Const(np.arange(9.0), np.float32), np.zeros(3, np.int32))
        scheduled = engine.schedule(kernels.network_of(net, ()))
        plans[op] = engine.load(replace(scheduled.plan, checks=(f"{op} failed",)), scheduled.contents)
    stream, order = Stream(engine.device, engine.queue), ["Gather"] * 3 + ["GatherElements"] * 2 + ["Gather"]
    good, wrong = (RunTensor((3,), np.dtype(np.int32), np.int32([1, at, 3])) for at in (2, 99))
    stream.on_device(good), stream.on_device(wrong)
    plans["Gather"].submit(stream, (), [good])
    stream.finish()  # a GPU has now made its staging memory, for which it waits
    for index, op in enumerate(order):
        plans[op].submit(stream, (), [wrong if index == bad else good])
    assert len(stream.transfers.downloads) == 2
    if bad is not None:
        with pytest.raises(InputError, match=f"{order[bad]} failed"):
            stream.finish()
    stream.finish()
