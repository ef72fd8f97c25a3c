"""Divides the time of a megakernel among its layers, by the clock readings that its stages leave."""

from collections.abc import Iterator, Sequence

import numpy as np

from clinfer.ir.tensor import Array
from clinfer.plan.plan import Launch, Megakernel
from clinfer.runtime.replay import Replay
from clinfer.tools.shared.places import read_place


def stage_shares(stamps: Array, waits: Sequence[bool]) -> Array:
    """Stages that run side by side share their phase's time equally. The clock wraps, and may be absent."""
    starts = [*np.flatnonzero([True, *waits[1:]]), len(waits)]
    ticks, counts = np.diff(stamps[starts]).clip(0) + 1e-3, np.diff(starts)
    return np.repeat(ticks / ticks.sum() / counts, counts)


def _megakernel_of_each_launch(replay: Replay) -> Iterator[Megakernel | None]:
    kernels = {megakernel.launch.kernel for megakernel in replay.plan.megakernels}
    megakernels = iter(replay.plan.megakernels)
    return (next(megakernels) if launch.kernel in kernels else None for launch in replay.plan.launches)


def layer_times(replay: Replay, separate: Sequence[Launch], launch_ms: Array) -> Array:
    """Of the run that has just ended. `separate` are the plan's launches before any were joined."""
    times = np.zeros(len(replay.plan.layers))
    for launch, megakernel, ms in zip(replay.plan.launches, _megakernel_of_each_launch(replay), launch_ms):
        if megakernel is None:
            times[launch.layer] += ms
            continue
        layers = [
            stage.layer for stage in separate[megakernel.first : megakernel.first + len(megakernel.bodies)]
        ]
        stamps = read_place(replay, megakernel.stamps, len(layers) + 1)
        np.add.at(times, layers, ms * stage_shares(stamps, megakernel.waits))
    return times
