"""Reads a job's inputs and writes its results. It needs no session, so any process can do it."""

import errno
import os
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import IO

from clinfer.atomic_file import partial_in, replacing
from clinfer.errors import ClinferError, DeviceError
from clinfer.files.inputs import Feeder
from clinfer.files.probabilities import with_softmax
from clinfer.files.saving import write_npz
from clinfer.ir.graph import Port
from clinfer.tools.jobs.batching import Arrays, Sample
from clinfer.tools.jobs.job import Job, Outcome
from clinfer.tools.jobs.stamps import stamp, standing_version

# These concern one result's path. Any other failure to write, such as a full disk, would meet every file.
_FAULTS_OF_ONE_PATH = (errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EILSEQ)
_WINDOWS_FAULTS = (errno.ENOENT, errno.EINVAL) if sys.platform == "win32" else ()  # its words for a long name


@dataclass(frozen=True)
class JobFiles:
    job: Job
    digest: str
    ports: Sequence[Port]  # without the shared inputs
    optional: Collection[str]
    notes: tuple[str, ...]  # on the shared inputs
    may_batch: bool

    def read(self, name: str) -> Sample | Outcome:
        path = self.job.source / name
        try:
            # Stamped first: if the file changes meanwhile, the next run sees that.
            stamped = stamp(self.digest, path)
            result = self.job.result(name)
            found = standing_version(result, stamped, path) if os.path.exists(result) else 0
            if found > 1 or (found and not self.may_batch):
                return Outcome(name, "up_to_date")
            feeder = Feeder(self.ports, self.optional, self.job.preprocessing)
            feeder.add(path)
            return Sample(name, stamped, feeder.finish(), (*self.notes, *feeder.notes), bool(found))
        except DeviceError:
            raise
        except (ClinferError, MemoryError) as error:
            return self._failure(name, error)

    def write(self, sample: Sample, result: Arrays | ClinferError) -> Outcome:
        if isinstance(result, ClinferError):
            return self._failure(sample.name, result)
        path, notes = self.job.result(sample.name), list(sample.notes)
        try:
            save = self._saver(result, sample.stamp, notes)
        except ClinferError as error:
            return self._failure(sample.name, error)
        try:
            if "/" in sample.name:
                path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, partial_in(self.job.destination, self.job.key), durable=False) as file:
                save(file)
        except OSError as error:
            if error.errno not in (*_FAULTS_OF_ONE_PATH, *_WINDOWS_FAULTS):
                raise
            return self._failure(sample.name, f"cannot write {path}: {error.strerror}")
        return Outcome(sample.name, "done", tuple(notes))

    def _saver(self, result: Arrays, stamped: bytes, notes: list[str]) -> Callable[[IO[bytes]], None]:
        if self.job.softmax:
            result, note = with_softmax(result)
            notes.append(note)
        if not self.job.draw:
            return lambda file: write_npz(file, result, stamped)
        from clinfer.files.drawing import draw

        drawing = draw(result, self.job.draw, self.job.preprocessing, self.ports)
        notes.append(drawing.reading)
        return lambda file: drawing.write(file, self.job.suffix, stamped)

    def _failure(self, name: str, cause: object) -> Outcome:
        path, text = self.job.source / name, str(cause) or "out of host memory"
        return Outcome(name, "failed", (text if text.startswith(str(path)) else f"{path}: {text}",))
