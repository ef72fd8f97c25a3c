"""One session working through a job's files. Threads read and write while the device computes."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from clinfer.engine import builtin
from clinfer.engine.model import Model
from clinfer.errors import ClinferError
from clinfer.files.inputs import Feeder
from clinfer.files.saving import flatten
from clinfer.runtime.process import usable_cores
from clinfer.tools.jobs.batching import Arrays, Batcher, Sample, declares_batches, tolerance_of
from clinfer.tools.jobs.job import Job, Outcome
from clinfer.tools.jobs.job_files import JobFiles
from clinfer.tools.jobs.stamps import job_digest, model_digest

_CPU_BATCH, _GPU_BATCH = 8, 32
_MOST_READERS = 16
_MOST_BYTES_AHEAD = 256 << 20


class JobWorker:
    def __init__(self, job: Job, device: str | None) -> None:
        for folder in (job.source, job.destination):
            if not folder.is_dir():
                raise ClinferError(f"{folder} is no folder here; workers need a shared file system")
        path = job.working_folder / job.model
        model = job.model if job.model in builtin.NAMES and not path.is_file() else path
        self.job = job
        self.session = Model(
            model, device, **{**job.session_options, "background": False}, pinned_outputs=True
        )
        graph = self.session.outline
        ports, outputs, optional = graph.inputs, graph.outputs, frozenset(self.session.optional)
        shared = Feeder(ports, optional, job.preprocessing)
        shared.add_named(job.named, job.working_folder)
        if not shared.waiting:
            raise ClinferError("the model has no input left for the folder's files")
        self._shared = shared
        self._outputs = [port.name for port in outputs]
        options = self.session.config.plan_options
        digest = job_digest(job, options, model_digest(model, graph), shared.feeds)
        is_cpu = self.session.engine.info.is_cpu
        size = job.batch or (_CPU_BATCH if is_cpu else _GPU_BATCH)
        tolerance = tolerance_of(options.precision)
        may_batch = declares_batches([*shared.waiting, *outputs])
        self.batcher = Batcher(self._run, self._prove, size if may_batch else 1, tolerance)
        own = [port for port in ports if port.name not in shared.feeds]
        self.files = JobFiles(job, digest, own, optional, tuple(shared.notes), may_batch)
        cores = usable_cores()
        # A CPU device needs the cores itself.
        self._readers = ThreadPoolExecutor(min(cores // 4 + 1 if is_cpu else cores, _MOST_READERS))
        self._writer = ThreadPoolExecutor(1)

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown()
        self.session.close()

    def report(self) -> dict[str, Any]:
        outputs = [
            {"name": port.name} | ({"labels": list(port.keys)} if port.keys else {})
            for port in self.session.outputs
        ]
        return {**self.session.report(), "outputs": outputs, "batch": self.batcher.size}

    def process(self, names: Iterable[str]) -> Iterator[Outcome]:
        """An outcome for each name, in any order. Several threads may call this at once."""
        waiting: dict[object, list[Sample]] = {}
        writing: deque[Future[list[Outcome]]] = deque()

        def start(group: list[Sample]) -> Iterator[Outcome]:
            results = list(zip(group, self.batcher.run(group)))
            writing.append(self._writer.submit(lambda: [self.files.write(*result) for result in results]))
            while len(writing) > 2 or (writing and writing[0].done()):
                yield from writing.popleft().result()

        for sample in self.read_ahead(names):
            if isinstance(sample, Outcome):
                yield sample
                continue
            for group in self.batcher.groups(waiting, sample):
                yield from start(group)
        for group in waiting.values():
            yield from start(group)
        for written in writing:
            yield from written.result()

    def write_all(self, results: Iterable[tuple[Sample, Arrays | ClinferError]]) -> Iterator[Outcome]:
        return self._readers.map(lambda result: self.files.write(*result), results)

    def _run(self, feeds: Arrays) -> Arrays:
        return flatten(dict(zip(self._outputs, self.session.run(None, feeds | self._shared.feeds))))

    def _prove(self, feeds: Arrays, count: int) -> None:
        from clinfer.tools.jobs.independence import prove_independent

        given = (*feeds.values(), *self._shared.feeds.values())
        if not all(isinstance(x, np.ndarray) for x in given) or not all(x.ndim for x in feeds.values()):
            raise ClinferError("an input has no batch axis")
        with self.session.runner.lock:
            prove_independent(self.session.graph, feeds, self._shared.feeds, count)

    def read_ahead(self, names: Iterable[str]) -> Iterator[Sample | Outcome]:
        reading: deque[Future[Sample | Outcome]] = deque()
        ahead = 2  # until the size of a file is known
        for name in names:
            reading.append(self._readers.submit(self._read, name))
            while len(reading) > ahead:
                sample = reading.popleft().result()
                if isinstance(sample, Sample):
                    nbytes = sum(array.nbytes for array in sample.feeds.values())
                    ahead = min(
                        max(2 * self.batcher.size, _MOST_READERS), _MOST_BYTES_AHEAD // (nbytes + 1) + 1
                    )
                yield sample
        while reading:
            yield reading.popleft().result()

    def _read(self, name: str) -> Sample | Outcome:
        return self.unless_up_to_date(self.files.read(name))

    def unless_up_to_date(self, read: Sample | Outcome) -> Sample | Outcome:
        if isinstance(read, Sample) and read.has_old_result and not self.batcher.objection(read):
            return Outcome(read.name, "up_to_date")
        return read
