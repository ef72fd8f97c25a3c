"""The thread that prepares a model's faster kernels, while its runs go on without them."""

import math
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from weakref import WeakSet

from clinfer.cache.store import Store
from clinfer.engine.background.worker import CALIBRATION, KERNEL, MEGAKERNEL
from clinfer.engine.background.workers import Workers, private_store
from clinfer.engine.timings import in_background
from clinfer.errors import ClinferError
from clinfer.runtime.in_use import before_exit
from clinfer.runtime.process import is_forked, seldom_collecting
from clinfer.runtime.programs import Programs, driver_key, is_megakernel

Job = Iterator[Callable[[], bool]]  # it goes on once what it yields is true
_NAP = 0.1  # seconds
_QUIET, _LONGEST_DELAY = 0.2, 5.0  # seconds; two threads that plan at once only slow each other
_SWITCH_INTERVAL = 0.0002  # seconds; a run may give up the interpreter at every launch

_all_workers: dict[tuple[Path, str, bool], Workers] = {}
_of_all_engines: "WeakSet[Upgrades]" = WeakSet()
_turn = threading.Lock()


class StoppedError(Exception):
    """The session is closing, so nothing more is to be loaded."""


def _leave() -> None:
    for upgrades in list(_of_all_engines):
        upgrades.stop()
    for workers in _all_workers.values():
        workers.leave()


before_exit.append(_leave)


@contextmanager
def _giving_way() -> Iterator[None]:
    """One job works at a time, and runs get the interpreter back soon."""
    with _turn, seldom_collecting():
        usual = sys.getswitchinterval()
        sys.setswitchinterval(min(usual, _SWITCH_INTERVAL))
        try:
            yield
        finally:
            sys.setswitchinterval(usual)


def _task(kernel: str) -> str:
    """A kernel's name holds a digest of its source."""
    return (MEGAKERNEL if is_megakernel(kernel) else KERNEL) + kernel


def _is_writable(store: Store) -> bool:
    with suppress(OSError):
        store.make_folder(store.folder)
    return store.fault is None and os.access(store.folder, os.W_OK)


@dataclass(eq=False)
class _Waiting:
    job: Job
    is_ready: Callable[[], bool] | None = None


class Upgrades:
    def __init__(self, programs: Programs, store: Store | None, may_outlive: bool) -> None:
        self._programs, self._store, self._may_outlive = programs, store, may_outlive
        self._waiting: list[_Waiting] = []
        self._asked: set[str] = set()  # the tasks that it has looked for in the cache
        self._thread: threading.Thread | None = None
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._quiet_from, self._has_warned = 0.0, False
        _of_all_engines.add(self)

    @cached_property
    def _workers(self) -> Workers:
        store = self._store if self._store and _is_writable(self._store) else private_store()
        may_outlive, device = self._may_outlive and store is self._store, self._programs.device
        if (key := (store.root, driver_key(device), may_outlive)) not in _all_workers:
            _all_workers.setdefault(key, Workers(store, device, may_outlive))
        return _all_workers[key]

    def has_kernels(self, kernels: Mapping[str, str]) -> bool:
        """Loads those that are compiled, and asks for the rest. While one is waited for, it costs little."""
        workers = self._workers
        tasks = set(map(_task, self._programs.missing(kernels)))
        if not (tasks <= self._asked and any(map(workers.is_due, tasks))):
            if not (missing := self._programs.load_cached(kernels, workers.store)):
                return True
            self._asked |= tasks
            workers.add({_task(name): [name, source] for name, source in missing.items()})
        workers.keep_going()
        return False

    def request_calibration(self) -> None:
        self._workers.add({CALIBRATION: None})
        self._workers.keep_going()

    def require_open(self) -> None:
        if self._stopping.is_set():
            raise StoppedError

    @contextmanager
    def held_up(self) -> Iterator[None]:
        """For a run that is planning, and may well go on to its next segment."""
        self._quiet_from = math.inf
        try:
            yield
        finally:
            self._quiet_from = time.monotonic() + _QUIET

    def add(self, job: Job) -> None:
        with self._lock:
            self._waiting.append(_Waiting(job))
            if self._thread is None:
                self._start()

    def _start(self) -> None:
        thread = threading.Thread(target=self._work, name="clinfer-upgrade", daemon=True)
        with suppress(RuntimeError):  # the system may allow no more threads; `stop` still asks for kernels
            thread.start()
            self._thread = thread

    def _advance(self, waiting: _Waiting) -> bool:
        """Whether it is over. A session that is closing still plans, so that the next finds its kernels."""
        try:
            while waiting.is_ready is None or waiting.is_ready():
                with _giving_way():
                    waiting.is_ready = next(waiting.job)
            return self._stopping.is_set()
        except (StopIteration, StoppedError):
            pass
        except Exception as error:
            if not (self._has_warned or self._stopping.is_set()) and threading.main_thread().is_alive():
                self._has_warned = True
                reason = error if isinstance(error, ClinferError) else repr(error)
                with suppress(Warning):  # a filter may make it an error, which nobody here could catch
                    warnings.warn(f"going on with slower kernels: {reason}", stacklevel=1)
        return True

    def step(self) -> bool:
        """Takes every job as far as it can go now. Returns whether any remains."""
        token = in_background.set(True)
        try:
            for waiting in list(self._waiting):
                if self._advance(waiting):
                    self._waiting.remove(waiting)
                if self._quiet_from == math.inf and not self._stopping.is_set():
                    break
        finally:
            in_background.reset(token)
        return bool(self._waiting)

    def _work(self) -> None:
        while True:
            latest = time.monotonic() + _LONGEST_DELAY
            while not self._stopping.wait(_NAP) and time.monotonic() < min(self._quiet_from, latest):
                pass
            self.step()
            with self._lock:
                if not self._waiting:
                    self._thread = None
                    return

    def wait(self) -> None:
        """Until every job is over."""
        while thread := self._thread:
            thread.join(_NAP)

    def stop(self, waits: bool = True) -> None:
        """Each job still asks for its kernels."""
        if is_forked():
            return
        self._stopping.set()
        if waits:
            self.wait()
            self.step()
