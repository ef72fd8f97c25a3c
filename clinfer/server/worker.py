"""A thread that does one kind of work for all of a model's requests, a step at a time."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import numpy as np

from clinfer.engine.model import Model
from clinfer.engine.running.values import on_host
from clinfer.errors import InputError
from clinfer.server import limits
from clinfer.server.refusals import RefusalError, explained, log

Work = TypeVar("Work")
Result = TypeVar("Result")


class Device:
    """Whether it still works, as far as any model has seen."""

    is_lost = False

    def check(self, session: Model) -> None:
        """After a failure, which may as well be one request's own, such as a lack of memory."""
        try:
            with session.stream() as stream:
                stream.on_device(on_host(np.zeros(1, np.float32)))
                stream.finish()
        except Exception as error:
            if not self.is_lost:
                log.error("the device is lost, so the server is unready: %s", error)
            self.is_lost = True


@dataclass(frozen=True)
class Home:
    """What the workers of one model share."""

    name: str
    path: Path  # of one of its files
    session: Model
    device: Device

    def explained(self, error: BaseException) -> RefusalError:
        """With no word of where the model lies."""
        refusal, folder = explained(error), self.path.parent
        for place in (folder, folder.parent)[: len(folder.parts) - 1]:
            refusal.message = refusal.message.replace(f"{place}{os.sep}", "")
        return refusal


class Answers(Generic[Result]):
    """What the jobs of one request give, on the event loop's side."""

    def __init__(self, jobs: int, is_streamed: bool) -> None:
        self._open, self._is_streamed, self._news = jobs, is_streamed, asyncio.Event()
        self._results: list[tuple[int, Result]] = []
        self._refusal: RefusalError | None = None
        self.is_abandoned = False

    def receive(self, number: int, result: Result | RefusalError, is_last: bool) -> None:
        if isinstance(result, RefusalError):
            self._refusal = result
        else:
            self._results.append((number, result))
        self._open -= is_last
        if self._is_streamed or self._refusal or not self._open:
            self._news.set()

    async def __aiter__(self) -> AsyncIterator[list[tuple[int, Result]]]:
        """All that has come since the last time, each with the number of its job."""
        while self._open or self._results or self._refusal:
            await self._news.wait()
            self._news.clear()
            if refusal := self._refusal:
                raise RefusalError(refusal.status, refusal.message, refusal.param, refusal.code)
            results, self._results = self._results, []
            yield results

    async def all(self) -> list[Result]:
        return [result async for results in self for _, result in results]


@dataclass(eq=False)
class Job(Generic[Work, Result]):
    work: Work
    answers: Answers[Result]
    number: int  # within its request
    is_over: bool = False
    arrived: float = field(default_factory=time.perf_counter)


class Worker(Generic[Work, Result]):
    """`admit` and `submit` are for the event loop. All else happens on the thread."""

    kind = ""  # what it gives, in words

    def __init__(self, home: Home) -> None:
        self.home, self.requests = home, 0
        self._inbox = SimpleQueue[Sequence[Job[Work, Result]] | None]()
        self._outbox: list[tuple[Job[Work, Result], Result | RefusalError, bool]] = []
        self._thread = threading.Thread(target=self._run, name=f"clinfer-serve-{home.name}", daemon=True)
        self._thread.start()

    def step(self, jobs: list[Job[Work, Result]]) -> None:
        """Advances some of the open jobs, which are in the order of their arrival."""
        raise NotImplementedError

    def drop(self, work: Work) -> None:
        """Frees what an unfinished job holds."""

    def readings(self) -> dict[str, int]:
        """For the metrics."""
        return {"requests_open": self.requests}

    def _leave(self, places: int) -> None:
        self.requests -= places

    def admit(self, resources: ExitStack, places: int) -> None:
        if self.home.device.is_lost:
            raise RefusalError(503, "the device is lost")
        limits.enforce(limits.QUEUE, self.requests + 1, f"the queue of {self.home.name}", 429)
        self.requests += places
        resources.callback(self._leave, places)

    def submit(
        self, works: Sequence[Work], resources: ExitStack, is_streamed: bool = False
    ) -> Answers[Result]:
        """The jobs are abandoned when the `resources` are freed."""
        self._loop, answers = asyncio.get_running_loop(), Answers[Result](len(works), is_streamed)
        resources.callback(setattr, answers, "is_abandoned", True)
        self._inbox.put([Job(work, answers, number) for number, work in enumerate(works)])
        return answers

    def give(self, job: Job[Work, Result], result: Result | RefusalError, is_last: bool = True) -> None:
        self._outbox.append((job, result, is_last))
        job.is_over = is_last

    def flush(self) -> None:
        """Hands all that was given to the event loop, in one call."""
        if self._outbox:
            outbox, self._outbox = self._outbox, []
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(_deliver, outbox)

    @contextmanager
    def failing(self, *jobs: Job[Work, Result]) -> Iterator[None]:
        """An error within ends these jobs, and no others."""
        try:
            yield
        except BaseException as error:  # as the panic of a library in Rust is
            refusal = self.home.explained(error)
            if not isinstance(error, InputError | RefusalError):
                self.home.device.check(self.home.session)
            for job in jobs:
                if not job.is_over:
                    self.give(job, refusal)
                    with self.failing():
                        self.drop(job.work)

    def _run(self) -> None:
        jobs: list[Job[Work, Result]] = []
        while self._take_news(jobs):
            self._drop_abandoned(jobs)
            if jobs:
                with self.failing(*jobs):
                    self.step(jobs)
            self.flush()
            jobs = [job for job in jobs if not job.is_over]

    def _take_news(self, jobs: list[Job[Work, Result]]) -> bool:
        """Waits if there is nothing to do. False once the worker is closed."""
        while not jobs or not self._inbox.empty():
            if (new := self._inbox.get()) is None:
                return False
            jobs += new
        return True

    def _drop_abandoned(self, jobs: list[Job[Work, Result]]) -> None:
        for job in [job for job in jobs if job.answers.is_abandoned]:
            jobs.remove(job)
            with self.failing():
                self.drop(job.work)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()


def _deliver(outbox: list[tuple[Job[Any, Any], Any, bool]]) -> None:
    for job, result, is_last in outbox:
        job.answers.receive(job.number, result, is_last)
