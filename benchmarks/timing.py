"""What the comparisons share: interleaved timing, errors and tables."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from clinfer.engine.model import Model
    from clinfer.runtime.replay import Replay


@dataclass
class Staged:
    """A side whose `prepare` runs, untimed, before each call."""

    prepare: Callable[[], object]
    timed: Callable[[], object]

    def __call__(self) -> None:
        self.timed()


def replay_of(session: "Model", feeds: dict) -> "Replay":
    """The one plan that a run takes."""
    from clinfer.tools.bench.profile import uses_of_a_run

    ((resident, variables, _, _),) = uses_of_a_run(session, feeds)
    return session.engine.replay(resident, variables, joined=True)


def launches_alone(session: "Model", feeds: dict) -> Staged:
    """A run without its transfers."""
    executable = replay_of(session, feeds)
    return Staged(
        lambda: (executable.upload(feeds), executable.stream.finish()),
        lambda: executable.wait(executable.start()),
    )


def median_ms(
    sides: Sequence[Callable[[], object]], seconds: float, pause: float = 0, turns: int = 3
) -> list[float]:
    """Each side's median. They take turns, so that a slow spell hits all alike.

    `pause` lets one side's threads stop spinning before the other starts.
    """
    samples: list[list[float]] = [[] for _ in sides]
    for _ in range(turns):
        for side, times in zip(sides, samples):
            time.sleep(pause)
            prepare = side.prepare if isinstance(side, Staged) else lambda: None
            prepare()
            side()
            count, end = 0, time.perf_counter() + seconds / turns
            while count < 3 or time.perf_counter() < end:
                prepare()
                start = time.perf_counter()
                side()
                times.append(time.perf_counter() - start)
                count += 1
    return [1000 * statistics.median(times) for times in samples]


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected))


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(cells: Sequence[str]) -> None:
    print()
    print_row(cells)
    print_row(["---"] * len(cells))
