"""Runs a job on this machine's devices. Each takes the next file when ready, so a fast one does more."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from math import ceil
from queue import Queue
from typing import Any

from clinfer.atomic_file import partial_pattern
from clinfer.runtime.process import can_start_python, usable_cores
from clinfer.tools.jobs.helper import Helper
from clinfer.tools.jobs.job import Job, Outcome
from clinfer.tools.jobs.pipeline import Pipeline
from clinfer.tools.jobs.worker import JobWorker

Reports = dict[str, dict[str, Any]]  # each session's, filled in as a job goes
Process = Callable[[Iterable[str]], Iterator[Outcome]]
_FEWEST_FILES, _FILES_A_HELPER, _MOST_HELPERS = 512, 128, 16


def _in_parallel(runners: Sequence[Process], names: Iterator[str]) -> Iterator[Outcome]:
    events: Queue[Outcome | BaseException | None] = Queue(maxsize=256)
    taking, stopped = threading.Lock(), threading.Event()

    def take() -> str | None:
        with taking:
            return None if stopped.is_set() else next(names, None)

    def work(process: Process) -> None:
        try:
            for outcome in process(iter(take, None)):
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


def helper_count(total: int, is_cpu: bool) -> int:
    """A CPU device needs the cores itself, and threads finish a small job before processes have started."""
    if is_cpu or total < _FEWEST_FILES or usable_cores() == 1 or not can_start_python():
        return 0
    return min(usable_cores(), _MOST_HELPERS, total // _FILES_A_HELPER)


def _process_of(runner: JobWorker, total: int, devices: int, stack: ExitStack) -> Process:
    count, helpers = helper_count(total, runner.session.engine.info.is_cpu), []
    with suppress(OSError):  # the system may allow no more processes; they only save time
        for _ in range(ceil(count / devices)):
            helpers.append(stack.enter_context(closing(Helper(runner.files))))
    return stack.enter_context(closing(Pipeline(runner, helpers))).process if helpers else runner.process


def run_locally(
    job: Job, names: Iterable[str], devices: Sequence[str | None], reports: Reports, total: int = 0
) -> Generator[Outcome, None, None]:
    """`total` is the number of names, if it is known."""
    try:
        with ExitStack() as stack:
            runners = [stack.enter_context(closing(JobWorker(job, device))) for device in devices]
            each = [_process_of(runner, total, len(runners), stack) for runner in runners]
            reports["0"] = runners[0].report()  # it names the classes, which each outcome may need
            yield from each[0](names) if len(each) == 1 else _in_parallel(each, iter(names))
            reports.update({str(index): runner.report() for index, runner in enumerate(runners)})
    except BaseException:
        with suppress(OSError):  # what helpers were writing when they were stopped
            for partial in job.destination.glob(partial_pattern(job.key)):
                partial.unlink()
        raise
