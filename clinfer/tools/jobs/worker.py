"""One session working through a job's files. Threads read and write while the device computes."""

import errno
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from clinfer.atomic_file import partial_in, replacing
from clinfer.engine import builtin
from clinfer.engine.model import Model
from clinfer.errors import ClinferError, DeviceError
from clinfer.files.inputs import Feeder
from clinfer.files.saving import flatten, write_npz
from clinfer.tools.jobs.batching import Arrays, Batcher, Sample, declares_batches
from clinfer.tools.jobs.job import Job, Outcome
from clinfer.tools.jobs.stamps import as_version_1, job_digest, model_digest, stamp, stamp_of

_CPU_BATCH, _GPU_BATCH = 8, 32
_MOST_READERS = 16
_MOST_BYTES_AHEAD = 256 << 20
# These concern one result's path. Any other failure to write, such as a full disk, would meet every file.
_FAULTS_OF_ONE_PATH = (errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EILSEQ)


class JobWorker:
    def __init__(self, job: Job, device: str | None) -> None:
        for folder in (job.source, job.destination):
            if not folder.is_dir():
                raise ClinferError(f"{folder} is no folder here; workers need a shared file system")
        path = job.working_folder / job.model
        model = job.model if job.model in builtin.NAMES and not path.is_file() else path
        self.job = job
        self.session = Model(model, device, **job.session_options)
        graph = self.session.outline
        ports, outputs, self._optional = graph.inputs, graph.outputs, graph.initializers
        shared = Feeder(ports, self._optional, job.preprocessing)
        shared.add_named(job.named, job.working_folder)
        if not shared.waiting:
            raise ClinferError("the model has no input left for the folder's files")
        self._shared = shared
        self._ports = [port for port in ports if port.name not in shared.feeds]
        self._outputs = [port.name for port in outputs]
        self._digest = job_digest(job, model_digest(model, graph), shared.feeds)
        is_cpu = self.session.engine.info.is_cpu
        size = job.batch or (_CPU_BATCH if is_cpu else _GPU_BATCH)
        tolerance = 1e-2 if job.session_options.get("precision") == "fp16" else 1e-4
        self._may_batch = declares_batches([*shared.waiting, *outputs])
        self._batcher = Batcher(self._run, self._prove, size if self._may_batch else 1, tolerance)
        cores = os.cpu_count() or 1
        # A CPU device needs the cores itself.
        self._readers = ThreadPoolExecutor(min(cores // 4 + 1 if is_cpu else cores, _MOST_READERS))
        self._writer = ThreadPoolExecutor(1)

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown()
        self.session.close()

    def report(self) -> dict[str, Any]:
        outputs = [{"name": name} for name in self._outputs]
        return {**self.session.report(), "outputs": outputs, "batch": self._batcher.size}

    def process(self, names: Iterable[str]) -> Iterator[Outcome]:
        """An outcome for each name, in any order. Several threads may call this at once."""
        waiting: dict[object, list[Sample]] = {}
        writing: deque[Future[list[Outcome]]] = deque()

        def start(group: list[Sample]) -> Iterator[Outcome]:
            results = list(zip(group, self._batcher.run(group)))
            writing.append(self._writer.submit(lambda: [self._write(*result) for result in results]))
            while len(writing) > 2 or (writing and writing[0].done()):
                yield from writing.popleft().result()

        for sample in self._read_ahead(names):
            if isinstance(sample, Outcome):
                yield sample
                continue
            for group in self._batcher.groups(waiting, sample):
                yield from start(group)
        for group in waiting.values():
            yield from start(group)
        for written in writing:
            yield from written.result()

    def _run(self, feeds: Arrays) -> Arrays:
        return flatten(dict(zip(self._outputs, self.session.run(None, feeds | self._shared.feeds))))

    def _prove(self, feeds: Arrays, count: int) -> None:
        from clinfer.tools.jobs.independence import prove_independent

        given = (*feeds.values(), *self._shared.feeds.values())
        if not all(isinstance(x, np.ndarray) for x in given) or not all(x.ndim for x in feeds.values()):
            raise ClinferError("an input has no batch axis")
        with self.session.runner.lock:
            prove_independent(self.session.graph, feeds, self._shared.feeds, count)

    def _read_ahead(self, names: Iterable[str]) -> Iterator[Sample | Outcome]:
        reading: deque[Future[Sample | Outcome]] = deque()
        ahead = 2  # until the size of a file is known
        for name in names:
            reading.append(self._readers.submit(self._read, name))
            while len(reading) > ahead:
                sample = reading.popleft().result()
                if isinstance(sample, Sample):
                    nbytes = sum(array.nbytes for array in sample.feeds.values())
                    ahead = min(
                        max(2 * self._batcher.size, _MOST_READERS), _MOST_BYTES_AHEAD // (nbytes + 1) + 1
                    )
                yield sample
        while reading:
            yield reading.popleft().result()

    def _read(self, name: str) -> Sample | Outcome:
        path = self.job.source / name
        try:
            # Stamped first: if the file changes meanwhile, the next run sees that.
            stamped = stamp(self._digest, path)
            found = stamp_of(self.job.result(name), stamped, as_version_1(stamped))
            if found == stamped or (found and not self._may_batch):
                return Outcome(name, "up_to_date")
            feeder = Feeder(self._ports, self._optional, self.job.preprocessing)
            feeder.add(path)
            sample = Sample(name, stamped, feeder.finish(), (*self._shared.notes, *feeder.notes))
            return Outcome(name, "up_to_date") if found and not self._batcher.objection(sample) else sample
        except DeviceError:
            raise
        except (ClinferError, MemoryError) as error:
            return _failure(name, path, error)

    def _write(self, sample: Sample, result: Arrays | ClinferError) -> Outcome:
        path, source = self.job.result(sample.name), self.job.source / sample.name
        if isinstance(result, ClinferError):
            return _failure(sample.name, source, result)
        try:
            if "/" in sample.name:
                path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, partial_in(self.job.destination, self.job.key), durable=False) as file:
                write_npz(file, result, sample.stamp)
        except OSError as error:
            if error.errno not in _FAULTS_OF_ONE_PATH:
                raise
            return _failure(sample.name, source, f"cannot write {path}: {error.strerror}")
        return Outcome(sample.name, "done", sample.notes)


def _failure(name: str, path: Path, cause: object) -> Outcome:
    text = str(cause) or "out of host memory"
    return Outcome(name, "failed", (text if text.startswith(str(path)) else f"{path}: {text}",))
