"""A job's helper process: it writes the results in a slot, and fills it with the next inputs."""

import os
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from clinfer.errors import DeviceError
from clinfer.runtime.helpers import HelperEndedError, HelperProcess, requests
from clinfer.tools.jobs.batching import Sample
from clinfer.tools.jobs.job import Outcome
from clinfer.tools.jobs.job_files import JobFiles
from clinfer.tools.jobs.slots import Handle, Layout, Slot, map_slots, new_memory

_NICENESS = 5  # helpers fill every core, and all wait for the main process
Placed = tuple[Sample, Layout]  # a sample without its arrays, and where those or its results lie


@dataclass(frozen=True)
class Request:
    slot: int
    results: list[Placed]
    names: list[str]


@dataclass(frozen=True)
class Reply:
    written: list[Outcome]
    read: dict[str, Placed | Outcome]  # a name that is missing is left to the main process
    warnings: list[str]


def _read(files: JobFiles, slot: Slot, names: list[str]) -> dict[str, Placed | Outcome]:
    slot.clear()
    found: dict[str, Placed | Outcome] = {}
    for name in names:
        if name.lower().endswith(".pb") or os.path.isdir(files.job.source / name):
            continue  # these need onnx, which is too large to load in every process
        read = files.read(name)
        if isinstance(read, Outcome):
            found[name] = read
        elif (layout := slot.put(read.feeds)) is not None:
            found[name] = replace(read, feeds={}), layout
        else:
            break
    return found


def _answer(files: JobFiles, slot: Slot, request: Request) -> Reply:
    with warnings.catch_warnings(record=True) as caught:
        written = [files.write(sample, slot.get(layout)) for sample, layout in request.results]
        read = _read(files, slot, request.names)
    return Reply(written, read, [str(warning.message) for warning in caught])


def _replies(files: JobFiles, handle: Handle) -> Iterator[Reply]:
    if sys.platform != "win32":
        os.nice(_NICENESS)
    slots = map_slots(handle)
    for request in requests():
        yield _answer(files, slots[request.slot], request)


class Helper:
    """It answers requests in their order."""

    def __init__(self, files: JobFiles) -> None:
        with new_memory() as handle:
            self.slots = map_slots(handle)
            self.process = HelperProcess(
                _replies,
                files,
                handle,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # or each starts a thread for every core
                pass_fds=[handle] if isinstance(handle, int) else [],
            )
        self._receiver = ThreadPoolExecutor(1, "clinfer-reply")

    def ask(self, request: Request) -> Future[Reply]:
        self.process.send(request)
        return self._receiver.submit(self._receive)

    def _receive(self) -> Reply:
        try:
            reply: Reply = self.process.receive()
        except HelperEndedError as end:
            raise DeviceError(
                f"a process that reads and writes the files {end}; run the job again to resume"
            ) from None
        return reply

    def close(self) -> None:
        with self.process:
            self.process.kill()
            self._receiver.shutdown(cancel_futures=True)
