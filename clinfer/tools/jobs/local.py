"""Runs a job on this machine's devices. Each takes the next file when ready, so a fast one does more."""

import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from queue import Queue
from typing import Any

from clinfer.tools.jobs.job import Job, Outcome
from clinfer.tools.jobs.worker import JobWorker

Reports = dict[str, dict[str, Any]]  # each session's, filled in as a job goes


def _in_parallel(runners: Sequence[JobWorker], names: Iterator[str]) -> Iterator[Outcome]:
    events: Queue[Outcome | BaseException | None] = Queue(maxsize=256)
    taking, stopped = threading.Lock(), threading.Event()

    def take() -> str | None:
        with taking:
            return None if stopped.is_set() else next(names, None)

    def work(runner: JobWorker) -> None:
        try:
            for outcome in runner.process(iter(take, None)):
                events.put(outcome)
                if stopped.is_set():
                    break
        except BaseException as error:
            events.put(error)
        finally:
            events.put(None)

    for runner in runners:
        threading.Thread(target=work, args=[runner], daemon=True).start()
    working = len(runners)
    try:
        while working:
            event = events.get()
            if isinstance(event, BaseException):
                raise event
            if event is None:
                working -= 1
            else:
                yield event
    finally:
        stopped.set()
        while working:
            working -= events.get() is None


def run_locally(
    job: Job, names: Iterable[str], devices: Sequence[str | None], reports: Reports
) -> Generator[Outcome, None, None]:
    with ExitStack() as stack:
        runners = [stack.enter_context(closing(JobWorker(job, device))) for device in devices]
        yield from runners[0].process(names) if len(runners) == 1 else _in_parallel(runners, iter(names))
        reports.update({str(index): runner.report() for index, runner in enumerate(runners)})
