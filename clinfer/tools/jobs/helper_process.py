"""What a helper process does: it writes the results in a slot, and fills it with the next inputs."""

import os
import pickle
import sys
import threading
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any

from clinfer.tools.jobs.batching import Sample
from clinfer.tools.jobs.job import Outcome
from clinfer.tools.jobs.job_files import JobFiles
from clinfer.tools.jobs.slots import Layout, Slot, map_slots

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


def _answer(files: JobFiles, slot: Slot, request: Request) -> Reply | Exception:
    try:
        with warnings.catch_warnings(record=True) as caught:
            written = [files.write(sample, slot.get(layout)) for sample, layout in request.results]
            read = _read(files, slot, request.names)
        return Reply(written, read, [str(warning.message) for warning in caught])
    except Exception as error:
        return error


def _listen(messages: SimpleQueue[Any]) -> None:
    """The pipe closes however the main process ends. This one then ends too, whatever it is doing."""
    try:
        with suppress(EOFError, pickle.UnpicklingError), open(0, "rb", closefd=False) as pipe:
            while True:
                messages.put(pickle.load(pipe))
    finally:
        os._exit(1)


def serve() -> None:
    if sys.platform != "win32":
        os.nice(_NICENESS)
    messages: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=[messages], daemon=True).start()
    with suppress(BrokenPipeError), open(os.dup(1), "wb") as replies, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())  # a library that prints would garble the replies
        files, handle = messages.get()
        slots = map_slots(handle)
        while True:
            request = messages.get()
            replies.write(pickle.dumps(_answer(files, slots[request.slot], request)))
            replies.flush()
