"""Runs a job on a Dask cluster. Only names travel; inputs and results lie on a shared file system."""

# mypy: allow-untyped-calls
# Much of Dask's client has no annotations.

import logging
import platform
import threading
import uuid
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from clinfer.errors import ClinferError, DeviceError
from clinfer.tools.jobs.job import Job, Outcome

if TYPE_CHECKING:
    from clinfer.tools.jobs.local import Reports
    from clinfer.tools.jobs.worker import JobWorker

_FILES_IN_A_TASK = 128  # several batches, so that reading overlaps with the device within a task
_FEWEST_TASKS = 16  # so that a small job spreads too
_MOST_SESSIONS = 2  # a killed client cannot release its own, so the oldest gives way

# A worker's state: its session for each job, with a name for the reports.
_runners: dict[str, tuple["JobWorker", str]] = {}
_opening = threading.Lock()


def _work(job: Job, device: str | None, names: list[str]) -> "tuple[list[Outcome], Reports] | ClinferError":
    """Returns a failure as a plain error: one that Dask cannot pickle would leave the client waiting."""
    try:
        from clinfer.tools.jobs.worker import JobWorker

        key = job.key
        with _opening:
            if key not in _runners and len(_runners) >= _MOST_SESSIONS:
                del _runners[next(iter(_runners))]  # freed once no task uses it
            runner, name = (
                _runners.pop(key) if key in _runners else (JobWorker(job, device), uuid.uuid4().hex)
            )
            _runners[key] = runner, name
        return list(runner.process(names)), {name: runner.report()}
    except Exception as error:
        is_expected = isinstance(error, ClinferError)
        kind = ClinferError if is_expected and not isinstance(error, DeviceError) else DeviceError
        return kind(f"on the worker {platform.node()}: {error if is_expected else repr(error)}")


def _release(key: str) -> None:
    _runners.pop(key, None)


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise ClinferError("--scheduler needs Dask: pip install 'clinfer[cluster]'") from None
    for name in ("distributed", "distributed.client"):  # they log tracebacks of what they also raise
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        return Client(address, set_as_default=False)
    except ValueError as error:
        raise ClinferError(f"--scheduler takes an address such as tcp://host:8786: {error}") from None
    except OSError as error:
        raise DeviceError(f"no Dask scheduler answers at {address}: {error}") from None


def _gather(
    client: Any, job: Job, tasks: Iterator[list[str]], device: str | None, reports: "Reports"
) -> Iterator[Outcome]:
    from distributed import KilledWorker, as_completed

    pending: dict[Any, list[str]] = {}
    finished = as_completed(loop=client.loop)

    def submit(names: list[str]) -> None:
        future = client.submit(_work, job, device, names, pure=False)
        pending[future] = names
        finished.add(future)

    def top_up() -> None:
        """Workers may join and leave, so the number of tasks under way follows theirs."""
        room = 2 * sum(client.nthreads().values()) + 2 - len(pending)
        for names in islice(tasks, max(room, 0)):
            submit(names)

    if not client.nthreads():
        warnings.warn("the cluster has no worker yet; waiting for one", stacklevel=1)
    top_up()
    for future in finished:
        names = pending.pop(future)
        try:
            answer = future.result()
        except KilledWorker:  # Dask has retried it, and every worker that took it died
            if len(names) > 1:
                submit(names[: len(names) // 2])
                submit(names[len(names) // 2 :])
                continue
            message = f"{job.source / names[0]}: every worker that took it died"
            answer = [Outcome(names[0], "failed", (message,))], {}
        if isinstance(answer, ClinferError):
            raise answer
        outcomes, report = answer
        reports.update(report)
        yield from outcomes
        top_up()


def run_on_cluster(
    job: Job, names: Iterable[str], total: int, address: str, device: str | None, reports: "Reports"
) -> Generator[Outcome, None, None]:
    """`device` is chosen on each worker; None leaves it to the worker's CLINFER_DEVICE, or its best."""
    job = replace(job, source=job.source.absolute(), destination=job.destination.absolute())
    batch, stream = job.batch or 8, iter(names)
    size = batch * max(1, min(_FILES_IN_A_TASK, total // _FEWEST_TASKS) // batch)
    tasks = iter(lambda: list(islice(stream, size)), [])
    client = _connect(address)
    try:
        yield from _gather(client, job, tasks, device, reports)
    except ClinferError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise DeviceError(f"the cluster at {address} failed ({cause}); run the job again to resume") from None
    finally:
        if client.status == "running":
            with suppress(Exception):  # a worker that is gone holds no session
                client.run(_release, job.key, on_error="ignore")
        client.close()
