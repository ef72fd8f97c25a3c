"""Tunes a model on a device: its storage, then each layer's kernel, and last checks the whole."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from clinfer.cache.settings import cache_root
from clinfer.engine.profile.tunings import load_tunings, save_tunings, tunings_path
from clinfer.errors import ClinferError, DeviceError, InputError
from clinfer.ir.tensor import Array
from clinfer.schedule.tuning_keys import storage_key
from clinfer.tools.shared.agreement import Tolerance, outputs_agree
from clinfer.tools.shared.recording import Recording, record_run
from clinfer.tools.shared.setup import Setup, uses_halves
from clinfer.tools.shared.stopwatch import is_faster, time_in_turns
from clinfer.tools.tune.candidates import Record, find_tasks
from clinfer.tools.tune.in_model import InModel
from clinfer.tools.tune.search import Search, Winner

_STORAGE_MARGIN = 0.03


@dataclass
class Outcome:
    device: str
    precision: str
    file: str
    mem: str = ""
    storage_ms: dict[str, float] = field(default_factory=dict)  # whole runs, before tuning
    tried: int = 0
    wrong: int = 0  # candidates whose output differed
    failed: int = 0  # to build or launch
    complete: bool = False
    interrupted: bool = False
    winners: list[Winner] = field(default_factory=list)
    default_ms: float | None = None
    tuned_ms: float | None = None
    kept: bool = False  # whether the winners are stored
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)


class _Tuner:
    def __init__(
        self, setup: Setup, feeds: Mapping[str, Array], budget: float, progress: Callable[[str], None]
    ) -> None:
        self.setup, self.feeds, self.budget, self.progress = setup, feeds, budget, progress
        self.started = time.perf_counter()
        self.folder, self.session = cache_root(setup.cache_dir), setup.session()
        self.engine = self.session.engine
        info = self.engine.device.info
        self.before: dict[str, Record] = dict(load_tunings(self.folder, info))
        self.found: dict[str, Record] = {}
        self.keys: set[str] = set()  # every record that bears on this model
        self.search: Search | None = None
        self.outcome = Outcome(info.name, setup.precision, str(tunings_path(self.folder, info)))
        self.save({})  # a folder that cannot be written should fail now, not after the search

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    def save(self, changes: Mapping[str, Record | None]) -> None:
        save_tunings(self.folder, self.engine.device.info, changes)

    def keep(self, key: str, record: Record) -> None:
        self.found[key] = record
        self.save({key: record})
        self.outcome.kept = True

    def record(self, tuning: Mapping[str, Record]) -> Recording:
        self.engine.tuning = dict(tuning)
        return record_run(self.session, self.feeds)

    def agrees(self, first: Recording, second: Recording) -> bool:
        return outputs_agree(first.outputs, second.outputs, Tolerance(uses_halves(self.session)))

    def choose_storage(self, default: Recording) -> Recording:
        keys = [storage_key(segment.network, segment.options) for segment in default.segments]
        mem = self.outcome.mem
        if self.setup.mem != "auto" or not self.engine.info.has_images:
            return default
        other = "image" if mem == "buffer" else "buffer"
        if self.elapsed > self.budget / 3:
            self.outcome.notes.append(
                f"{other} storage was not tried: it needs a budget of {3 * self.elapsed + 1:.0f} s"
            )
            earlier = {key: self.before[key] for key in keys if key in self.before}
            self.found |= earlier
            self.keys.update(earlier)
            return self.record(earlier) if earlier else default
        self.progress(f"trying {other} storage")
        self.keys.update(keys)
        try:
            rival = self.record({key: {"mem": other} for key in keys})
        except DeviceError as error:
            self.outcome.notes.append(f"{other} storage was skipped: {error}")
            return default
        if not self.agrees(rival, default):
            self.outcome.notes.append(
                f"{other} storage gave other outputs, and was skipped: run `clinfer verify`"
            )
            return default
        ours, theirs = time_in_turns([default.replay, rival.replay], min(self.budget / 60, 0.5))
        self.outcome.storage_ms = {mem: ours.median * 1e3, other: theirs.median * 1e3}
        if not is_faster(theirs, ours, _STORAGE_MARGIN):
            return default
        for key in keys:
            self.keep(key, {"mem": other})
        return rival

    def search_layers(self, base: Recording, reserve: float) -> None:
        self.progress("timing the default choices")
        tasks = find_tasks(base.segments, self.engine)
        self.keys.update(task.key for task in tasks)
        self.engine.programs.saves = False
        model = InModel(self.engine, base.segments, self.found, min(self.budget / 400, 0.25))
        self.search = search = Search(self.engine, tasks, model, self.before, self.keep)
        while search.advance(self.started + self.budget - reserve):
            counts = f"{search.tried} tried, {len(search.winners)} faster"
            self.progress(f"{self.elapsed:.0f} of {self.budget:g} s: {counts}")

    def judge(self, default: Recording, seconds: float) -> None:
        """Keep the new, the earlier or no records: whichever wins."""
        self.progress("comparing whole runs")
        earlier = {key: record for key, record in self.before.items() if key in self.keys}
        entries: list[tuple[dict[str, Record], Recording]] = [({}, default)]
        for records in (earlier, self.found):
            if all(records != other for other, _ in entries):
                recording = self.record(records)
                if self.agrees(recording, default):
                    entries.append((records, recording))
                else:
                    self.outcome.notes.append("a tuned plan gave other outputs, and was dropped")
        timed = time_in_turns([recording.replay for _, recording in entries], seconds)
        best = 0
        for index, (records, _) in enumerate(entries[1:], 1):
            # Earlier records passed this test, and may serve other models: they go only if they now lose.
            stays = records is earlier and not is_faster(timed[0], timed[index])
            if stays or is_faster(timed[index], timed[best]):
                best = index
        records, recording = entries[best]
        self.save({key: records.get(key) for key in {*earlier, *self.found}})
        outcome = self.outcome
        outcome.kept, outcome.mem = bool(self.found) and records == self.found, recording.mem
        outcome.default_ms, outcome.tuned_ms = timed[0].median * 1e3, timed[best].median * 1e3
        if self.found and not outcome.kept:
            rival = "the earlier tuning" if records else "the default"
            outcome.notes.append(f"the whole model was not clearly faster than with {rival}, which stays")

    def run(self) -> None:
        self.progress("preparing the default plan")
        default = self.record({})
        if not default.segments:
            raise InputError("nothing of this model runs on the device, so there is nothing to tune")
        self.outcome.mem = default.mem
        run_seconds = time_in_turns([default.replay], 0, runs=1)[0].median
        base = self.choose_storage(default)
        self.outcome.mem = base.mem
        seconds = max(min(self.budget / 20, 3.0), 0.1)
        rivals = 2 + bool(self.before)
        self.search_layers(
            base, rivals * max(seconds, 5 * run_seconds) + min(default.seconds, self.budget / 10)
        )
        self.judge(default, seconds)

    def finish(self) -> Outcome:
        outcome, search = self.outcome, self.search
        if search:
            outcome.tried, outcome.wrong, outcome.failed = search.tried, search.wrong, search.failed
            outcome.complete = search.is_complete and not outcome.interrupted
            outcome.winners = search.winners
        outcome.seconds = self.elapsed
        return outcome


def tune(
    setup: Setup,
    feeds: Mapping[str, Array],
    budget: float = 60.0,
    progress: Callable[[str], None] = lambda message: None,
) -> Outcome:
    """Search for about `budget` seconds. Winners are stored as they are found, so Ctrl-C keeps them."""
    if not 0 < budget < float("inf"):
        raise ClinferError("--budget must be a number of seconds above zero")
    tuner = _Tuner(setup, feeds, budget, progress)
    try:
        with tuner.engine.programs.sharing_work():
            tuner.run()
    except KeyboardInterrupt:
        tuner.outcome.interrupted = True
    return tuner.finish()
