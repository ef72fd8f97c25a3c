"""Runs a server's requests together, where the proof for a job's files allows it."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

from clinfer.engine.feeds import check_feeds
from clinfer.engine.model import Model
from clinfer.errors import ClinferError
from clinfer.files.saving import flatten
from clinfer.tools.jobs.batching import Arrays, Batcher, Sample, declares_batches, tolerance_of

# Each size is proved and planned once for a shape, so there are few.
_CPU_SIZES, _GPU_SIZES = (8, 2), (32, 8, 2)


def _stamped(sample: Sample) -> Sample:
    """So that the batcher can find two requests of different content."""
    return replace(sample, stamp=repr([zlib.crc32(x.tobytes()) for x in sample.feeds.values()]).encode())


class RequestBatcher:
    """A request never waits for others: it shares a run with those that are waiting already."""

    def __init__(self, session: Model) -> None:
        self._session, self.requests, self.runs = session, 0, 0
        required = [port for port in session.inputs if port.name not in session.optional]
        sizes = _CPU_SIZES if session.engine.info.is_cpu else _GPU_SIZES
        tolerance = tolerance_of(session.config.precision)
        self._batchers = [
            Batcher(self._run, self._prove, size, tolerance, "requests")
            for size in (sizes if declares_batches([*required, *session.outputs]) else ())
        ]

    def sample(self, feeds: Arrays) -> Sample:
        return Sample("", b"", check_feeds(self._session.inputs, self._session.optional, feeds), ())

    def _run(self, feeds: Arrays) -> Arrays:
        self.runs += 1
        return flatten(dict(zip(self._session.wanted(None), self._session.run(None, feeds))))

    def _prove(self, feeds: Arrays, count: int) -> None:
        from clinfer.tools.jobs.independence import prove_independent

        with self._session.runner.lock:
            prove_independent(self._session.graph, feeds, {}, count)

    def _batcher(self, sample: Sample, waiting: int) -> Batcher | None:
        if any(batcher.size == 1 for batcher in self._batchers):  # it has seen a batch go wrong
            return None
        fitting = (batcher for batcher in self._batchers if 1 < batcher.capacity(sample) <= waiting)
        return next((batcher for batcher in fitting if not batcher.objection(sample)), None)

    def group_size(self, sample: Sample, waiting: int) -> int:
        """How many of the `waiting` requests of this one's shapes go into the next run."""
        batcher = self._batcher(sample, waiting) if sample.feeds else None
        return batcher.capacity(sample) if batcher else 1

    def run(self, group: Sequence[Sample]) -> Sequence[Arrays | ClinferError]:
        self.requests += len(group)
        if len(group) > 1 and (batcher := self._batcher(group[0], len(group))):
            return batcher.run(group if batcher.is_settled(group[0]) else [*map(_stamped, group)])
        (sample,) = group
        return [self._run(sample.feeds)]
