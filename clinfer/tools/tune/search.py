"""Searches each layer's kernel choices, giving the most tries to the layers that take the most time.

A candidate is checked and timed alone. If it is right and not far behind, it is then timed inside the
model, together with one candidate of every other layer. Only that time can make it a winner.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from clinfer.engine.device.executor import Engine
from clinfer.errors import DeviceError, UnsupportedError
from clinfer.runtime.executable import WorkGroupError
from clinfer.tools.shared.stopwatch import Samples, is_faster, time_ratio
from clinfer.tools.tune.candidates import Candidate, Record, Task
from clinfer.tools.tune.in_model import InModel

_MARGIN = 0.03  # by which a winner must beat the default
_DUELS = 3
_HOPELESS = 1.15  # times the yardstick's time, alone
_MOST_TRIALS = 48  # in one batch


@dataclass(frozen=True)
class Winner:
    """A choice that beat the default, with the first layer that uses it. Times are of one use."""

    key: str
    layer: str
    uses: int
    default: str
    chosen: str
    default_ms: float
    chosen_ms: float


@dataclass(frozen=True)
class _Finalist:
    ratio: float  # of its time alone to the yardstick's
    record: Record
    kernel: str


@dataclass(eq=False)
class _Standing:
    """How one task's search stands."""

    task: Task
    yardstick: Candidate
    seconds: float  # that the yardstick takes alone
    waiting: Iterator[Record]
    seen: set[str]
    tried: int = 0
    exhausted: bool = False
    finalists: list[_Finalist] = field(default_factory=list)  # the fastest last
    winner: Winner | None = None

    @property
    def promise(self) -> float:
        return self.seconds * self.task.uses / (self.tried + 1)

    def is_beaten(self, default: Samples, rival: Samples) -> bool:
        best = self.winner.chosen_ms / self.winner.default_ms if self.winner else 1.0
        return is_faster(rival, default, _MARGIN) and time_ratio(rival, default)[0] < best


class Search:
    """`keep` is called with each new winner, and `known` holds the records of an earlier search."""

    def __init__(
        self,
        engine: Engine,
        tasks: list[Task],
        model: InModel,
        known: dict[str, Record],
        keep: Callable[[str, Record], None],
    ) -> None:
        self.engine, self.model, self.keep = engine, model, keep
        self.tried, self.wrong, self.failed = 0, 0, 0
        self._standings: list[_Standing] = []
        self._compiled: set[str] = set()
        self._seconds_a_kernel, self._seconds_a_contest = 0.5, 0.0
        self._lead = 0.0  # the seconds spent alone, less those spent in the model
        self._most_kernels = 8 if engine.info.is_cpu else 24  # a GPU leaves the cores free to compile
        yardsticks = [Candidate(task, None, engine) for task in tasks]
        self._compile(yardsticks)
        for task, trial in zip(tasks, yardsticks):
            try:
                trial.bind(engine)
            except WorkGroupError:
                continue  # its model was planned within a lower limit, and runs another kernel
            seconds = min(trial.burst(), trial.burst())
            trial.release()
            records = sorted(task.records(engine), key=lambda record: record != known.get(task.key))
            # Layers of one size may have different defaults, since they reuse their neighbours' kernels.
            seen = set(task.kernels) if len(set(task.kernels)) == 1 else set()
            self._standings.append(_Standing(task, trial, seconds, iter(records), seen))

    @property
    def winners(self) -> list[Winner]:
        return [standing.winner for standing in self._standings if standing.winner]

    @property
    def is_complete(self) -> bool:
        return self._is_exhausted and not self._has_finalists

    @property
    def _is_exhausted(self) -> bool:
        return all(standing.exhausted for standing in self._standings)

    @property
    def _has_finalists(self) -> bool:
        return any(standing.finalists for standing in self._standings)

    def advance(self, deadline: float) -> bool:
        """Take one step, and say whether there is time for another. Both kinds get half of the time."""
        start = time.perf_counter()
        deadline -= self._seconds_a_contest
        if self._has_finalists and (self._lead >= 0 or self._is_exhausted or start > deadline):
            self._contest()
            self._seconds_a_contest = time.perf_counter() - start
            self._lead -= self._seconds_a_contest
        elif start < deadline:
            self._screen(deadline)
            self._lead += time.perf_counter() - start
        return start < deadline and not self.is_complete

    def _screen(self, deadline: float) -> None:
        """Compile one program of candidates, and try as many as there is time for."""
        start = time.perf_counter()
        room = min(max((deadline - start) / self._seconds_a_kernel / 2, 1), self._most_kernels)
        batch: dict[_Standing, list[Candidate]] = {}
        fresh: set[str] = set()
        while len(fresh) < room and sum(map(len, batch.values())) < _MOST_TRIALS and not self._is_exhausted:
            standing = max((s for s in self._standings if not s.exhausted), key=lambda s: s.promise)
            if trial := self._next_trial(standing):
                batch.setdefault(standing, []).append(trial)
                fresh |= trial.plan.kernels.keys() - self._compiled
        self._compile([trial for trials in batch.values() for trial in trials])
        for standing, trials in batch.items():
            for trial in trials:
                if time.perf_counter() > deadline:
                    standing.exhausted = False
                    break
                if trial is trials[0]:
                    standing.yardstick.bind(self.engine)
                self._try_alone(standing, trial)
            standing.yardstick.release()
        if fresh:
            self._seconds_a_kernel = (time.perf_counter() - start) / len(fresh)

    def _next_trial(self, standing: _Standing) -> Candidate | None:
        for record in standing.waiting:
            try:
                trial = Candidate(standing.task, record, self.engine)
            except (DeviceError, UnsupportedError):
                self.failed += 1
                continue
            if trial.kernel not in standing.seen:
                standing.seen.add(trial.kernel)
                standing.tried += 1
                return trial
        standing.exhausted = True
        return None

    def _compile(self, trials: list[Candidate]) -> None:
        kernels = {name: source for trial in trials for name, source in trial.plan.kernels.items()}
        self._compiled.update(kernels)
        try:
            self.engine.programs.prepare(kernels)
        except DeviceError:
            return  # each is then compiled alone when it is bound, and only the guilty one fails

    def _try_alone(self, standing: _Standing, trial: Candidate) -> None:
        self.tried += 1
        try:
            if not trial.agrees(trial.bind(self.engine)):
                self.wrong += 1
            elif (ratio := _duel(trial, standing.yardstick)) < _HOPELESS:
                assert trial.record is not None
                standing.finalists.append(_Finalist(ratio, trial.record, trial.kernel))
                standing.finalists.sort(key=lambda finalist: -finalist.ratio)
        except DeviceError:
            self.failed += 1
        trial.release()

    def _contest(self) -> None:
        entries = {s: s.finalists.pop() for s in self._standings if s.finalists}
        ahead = list(entries)
        try:
            self.model.plan({standing.task.key: finalist.record for standing, finalist in entries.items()})
            # Among so many, some lead by chance. So a winner must lead twice.
            for _ in range(2):
                timed = dict(zip(ahead, self.model.time([standing.task for standing in ahead])))
                if not (ahead := [standing for standing in ahead if standing.is_beaten(*timed[standing])]):
                    return
        except DeviceError:
            self.failed += len(entries)
            return
        for standing in ahead:
            task, finalist, (default, rival) = standing.task, entries[standing], timed[standing]
            default_ms = default.median * 1e3 / task.uses
            times = (default_ms, default_ms * time_ratio(rival, default)[0])
            standing.winner = Winner(
                task.key, task.layer.name, task.uses, task.kernels[0], finalist.kernel, *times
            )
            self.keep(task.key, finalist.record)


def _duel(challenger: Candidate, yardstick: Candidate) -> float:
    """The challenger's best time over the yardstick's."""
    mine, theirs = zip(*((challenger.burst(), yardstick.burst()) for _ in range(_DUELS)))
    return float(min(mine) / min(theirs))
