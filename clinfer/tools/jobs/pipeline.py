"""Keeps a device busy: helper processes read and write, and several batches run at once.

A slot goes round. A helper fills it with inputs, the device runs them, and it returns with their results.
Slots are taken in the order of their files, so which files share a batch does not depend on timing.
"""

import math
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice

from clinfer.errors import ClinferError
from clinfer.runtime.process import spares_cores
from clinfer.tools.jobs.batching import Arrays, Sample
from clinfer.tools.jobs.helper import Helper, Placed, Reply, Request
from clinfer.tools.jobs.job import Outcome
from clinfer.tools.jobs.slots import SLOT_BYTES, SLOTS, Slot
from clinfer.tools.jobs.worker import JobWorker

Results = Sequence[Arrays | ClinferError]
_STREAMS = 3  # one uploads, one computes, and one is in Python
_USUAL_FILES, _FEWEST_FILES = 32, 4  # in a slot
_LONG_RUN = 0.5  # seconds
_SHARE_OF_MEMORY = 0.25  # of the device's, for the streams' arenas together


@dataclass
class _Turn:
    """Some files on their way. Without a `place`, this process reads and writes them."""

    place: tuple[Helper, Slot, Future[Reply]] | None
    names: list[str]
    runs: list[tuple[list[Sample], Future[Results]]] = field(default_factory=list)

    @property
    def is_read(self) -> bool:
        return self.place is None or self.place[2].done()


def _nbytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


class Pipeline:
    def __init__(self, worker: JobWorker, helpers: Sequence[Helper]) -> None:
        self._worker, self._batcher, self._helpers = worker, worker.batcher, helpers
        self._streams = ThreadPoolExecutor(_STREAMS, "clinfer-stream", spares_cores.set, (True,))
        self._reading: deque[_Turn] = deque()
        self._waiting: dict[object, list[Sample]] = {}
        self._input_bytes = self._result_bytes = SLOT_BYTES // _USUAL_FILES  # of the latest file
        self._run_seconds = math.inf

    def close(self) -> None:
        for helper in self._helpers:
            helper.process.kill()  # all at once, since each takes a while to end
        self._streams.shutdown(cancel_futures=True)

    def process(self, names: Iterable[str]) -> Iterator[Outcome]:
        """An outcome for each name, in any order."""
        stream, running = iter(names), deque[_Turn]()
        self._reading.append(_Turn(None, self._take(stream)))  # while the helpers start
        for index in range(SLOTS):
            for helper in self._helpers:
                self._ask(helper, helper.slots[index], [], stream)
        while self._reading:
            running.append(turn := self._reading.popleft())
            yield from self._start(turn)
            while running and (len(running) > _STREAMS or not (self._reading and self._reading[0].is_read)):
                yield from self._finish(running.popleft(), stream)
        for group in self._waiting.values():
            yield from self._worker.write_all(zip(group, self._batcher.run(group)))

    def _take(self, stream: Iterator[str]) -> list[str]:
        """Whole batches if they fit a slot, since those need no copy."""
        size = self._batcher.size
        room = SLOT_BYTES // max(self._input_bytes, self._result_bytes, 1)
        return list(islice(stream, min(size * max(1, _USUAL_FILES // size), max(room, _FEWEST_FILES))))

    def _ask(self, helper: Helper, slot: Slot, results: list[Placed], stream: Iterator[str]) -> None:
        if (names := self._take(stream)) or results:
            reply = helper.ask(Request(slot.index, results, names))
            self._reading.append(_Turn((helper, slot, reply), names))

    def _collect(self, turn: _Turn) -> Iterator[Sample | Outcome]:
        if turn.place is None:
            yield from self._worker.read_ahead(turn.names)
            return
        slot, reply = turn.place[1], turn.place[2].result()
        for message in reply.warnings:
            warnings.warn(message, stacklevel=1)
        yield from reply.written
        left = self._worker.read_ahead(name for name in turn.names if name not in reply.read)
        for name in turn.names:
            read = reply.read.get(name) or next(left)
            if isinstance(read, tuple):
                read = self._worker.unless_up_to_date(replace(read[0], feeds=slot.get(read[1])))
            yield read

    def _start(self, turn: _Turn) -> Iterator[Outcome]:
        for sample in self._collect(turn):
            if isinstance(sample, Outcome):
                yield sample
                continue
            self._input_bytes = _nbytes(sample.feeds)
            for group in self._batcher.groups(self._waiting, sample):
                turn.runs.append(([replace(member, feeds={}) for member in group], self._submit(group)))
        names = set(turn.names)
        for group in self._waiting.values():  # these outlast the slot's turn
            for sample in group:
                if sample.name in names:
                    sample.feeds.update({name: array.copy() for name, array in sample.feeds.items()})

    def _submit(self, group: list[Sample]) -> Future[Results]:
        """A long run gains nothing from company, and only on this thread can Ctrl-C cut it short."""
        if self._run_seconds < _LONG_RUN and self._batcher.is_settled(group[0]) and self._streams_fit():
            return self._streams.submit(self._run, group)
        run = Future[Results]()
        run.set_result(self._run(group))
        return run

    def _streams_fit(self) -> bool:
        engine = self._worker.session.engine
        arenas = (sum(m.capacity for m in list(stream.arena.slots.values())) for stream in engine.streams)
        return _STREAMS * max(arenas, default=0) <= _SHARE_OF_MEMORY * engine.info.global_memory

    def _run(self, group: list[Sample]) -> Results:
        start = time.perf_counter()
        results = self._batcher.run(group)
        self._run_seconds = time.perf_counter() - start
        return results

    def _finish(self, turn: _Turn, stream: Iterator[str]) -> Iterator[Outcome]:
        results = [pair for group, run in turn.runs for pair in zip(group, run.result())]
        if turn.place is not None:
            helper, slot, _ = turn.place
            slot.clear()
            placed, left = [], []
            for sample, result in results:
                layout = None
                if isinstance(result, dict):
                    layout, self._result_bytes = slot.put(result), _nbytes(result)
                if layout is None:
                    left.append((sample, result))
                else:
                    placed.append((sample, layout))
            self._ask(helper, slot, placed, stream)
            results = left
        yield from self._worker.write_all(results)
