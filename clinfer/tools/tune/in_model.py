"""Times layers inside their model, where weights come from memory and not from a warm cache."""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from clinfer.engine.device.executor import Engine
from clinfer.tools.bench.profile import Profiler
from clinfer.tools.shared.recording import RecordedPlan
from clinfer.tools.shared.stopwatch import Samples
from clinfer.tools.tune.candidates import Record, Task

_FEWEST_ROUNDS = 5


class InModel:
    """Sets a model's plans against the same under further records."""

    def __init__(
        self, engine: Engine, segments: Sequence[RecordedPlan], tuning: Mapping[str, Record], seconds: float
    ) -> None:
        """`segments` were planned with `tuning`. A timing takes about `seconds`."""
        self._engine, self._segments, self._seconds = engine, segments, seconds
        self._tuning = dict(tuning)
        self._default = Profiler(engine, [(s.resident, (), s.feeds, s.runs) for s in segments])
        self._rival = self._default

    def plan(self, records: Mapping[str, Record]) -> None:
        engine, self._rival = self._engine, self._default  # the last rival's memory is freed first
        engine.tuning = {**self._tuning, **records}
        self._rival = Profiler(
            engine, [(engine.compile(s.lowered), (), s.feeds, s.runs) for s in self._segments]
        )
        self._rival.time_layers()

    def time(self, tasks: Sequence[Task]) -> list[tuple[Samples, Samples]]:
        """The seconds of each task's layers, by default and as last planned. They take turns, run by run."""
        found = [(Samples(), Samples()) for _ in tasks]
        rounds, end = 0, time.perf_counter() + self._seconds
        while rounds < _FEWEST_ROUNDS or time.perf_counter() < end:
            for side in (1, 0) if rounds % 2 else (0, 1):
                # A coarse device clock may give a short kernel no time at all.
                layer_seconds = np.maximum((self._default, self._rival)[side].time_layers() / 1e3, 1e-9)
                for task, samples in zip(tasks, found):
                    samples[side].turns.append([float(layer_seconds[task.positions].sum())])
            rounds += 1
        return found
