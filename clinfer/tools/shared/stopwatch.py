"""Times candidates in turns, so that a machine that speeds up or slows down treats them alike."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np

_TURNS = 10
_LEAST_TURNS = 5
_SIGMAS = 2.5
_NOISY = 0.15  # the interquartile range, as a share of the median


@dataclass
class Samples:
    """The seconds that each timed call took, turn by turn."""

    turns: list[list[float]] = field(default_factory=list)
    cpu_seconds: float = 0.0  # of every thread in the process

    @property
    def times(self) -> list[float]:
        return [seconds for turn in self.turns for seconds in turn]

    def percentile(self, percent: float) -> float:
        return float(np.percentile(self.times, percent))

    @property
    def median(self) -> float:
        return self.percentile(50)

    @property
    def spread(self) -> float:
        return (self.percentile(75) - self.percentile(25)) / self.median

    @property
    def is_noisy(self) -> bool:
        return self.spread > _NOISY


def time_in_turns(
    calls: Sequence[Callable[[], object]],
    seconds: float,
    runs: int | None = None,
    between: Callable[[], None] = lambda: None,
    before: Sequence[Callable[[], None]] = (),
) -> list[Samples]:
    """Give each call about `seconds`, or exactly `runs` timed runs. A call must end with its work done.

    `before` has a function for each call, which runs untimed ahead of it.
    """
    found = [Samples() for _ in calls]
    turns = min(runs, _TURNS) if runs else _TURNS
    for turn in range(turns):
        if not runs and turn >= _LEAST_TURNS and sum(sum(s.times) for s in found) > seconds * len(calls):
            break
        share = len(range(turn, runs, turns)) if runs else None
        # Reversing the order evens out what one candidate leaves in the caches for the next.
        for index in range(len(calls))[:: -1 if turn % 2 else 1]:
            _take_turn(calls[index], found[index], seconds / turns, share, before[index] if before else None)
        between()
    return found


def _take_turn(
    call: Callable[[], object],
    samples: Samples,
    seconds: float,
    runs: int | None,
    before: Callable[[], None] | None,
) -> None:
    times: list[float] = []
    cpu_start, turn_end = time.process_time(), time.perf_counter() + seconds
    while not times or (len(times) < runs if runs else time.perf_counter() < turn_end):
        if before:
            untimed = time.process_time()
            before()
            cpu_start += time.process_time() - untimed
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    samples.cpu_seconds += time.process_time() - cpu_start
    samples.turns.append(times)


def time_ratio(first: Samples, second: Samples) -> tuple[float, float]:
    """The first's time over the second's, and the factor by which that ratio is uncertain."""
    logs = [math.log(median(a) / median(b)) for a, b in zip(first.turns, second.turns)]
    if len(logs) < 3:
        return math.exp(median(logs)), math.inf
    centre = median(logs)
    # 1.48 makes a median deviation a standard one, and 1.25 is what a median loses against a mean.
    error = 1.48 * 1.25 * median(abs(log - centre) for log in logs) / math.sqrt(len(logs))
    return math.exp(centre), math.exp(_SIGMAS * error)


def is_faster(first: Samples, second: Samples, margin: float = 0.01) -> bool:
    """Whether the first wins by `margin`, and by more than the noise."""
    ratio, doubt = time_ratio(first, second)
    return ratio * max(doubt, 1 + margin) < 1
