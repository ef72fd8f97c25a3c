"""Starts the processes that work through a backlog, as few and as modest as will do.

At first they take only idle time, and may outlive this process. If it keeps every core busy, they would never
finish. Ordinary helpers then take their place, which end with this process.
"""

import subprocess
import threading
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from clinfer.cache import drivers
from clinfer.cache.backlog import Backlog
from clinfer.cache.store import Store
from clinfer.engine.background.worker import work
from clinfer.errors import DeviceError
from clinfer.runtime.devices import Device
from clinfer.runtime.drivers.compilers import useful_processes
from clinfer.runtime.helpers import HelperProcess, start_detached
from clinfer.runtime.process import usable_cores
from clinfer.runtime.programs import driver_key

_LIFE = 115  # seconds, of one that may outlive this process
_PATIENCE_WHEN_BUSY, _PATIENCE = 5.0, 20.0  # seconds
_LEAST_IDLE_CORES = 0.5
_PAUSE = 1.0  # seconds without a request that end a wait; and between two starts for one seat
_SHORTEST_PAUSE = 0.25
_MOST_FAILURES = 5
_MEMORY = 60.0  # seconds without a request, after which failures are forgotten


class Workers:
    """One for each cache and driver in this process. Any thread may call it."""

    def __init__(self, store: Store, device: Device, may_outlive: bool) -> None:
        self.store, self._driver, self._index = store, driver_key(device), device.index
        self._backlog, self._may_outlive = Backlog(store, self._driver), may_outlive
        spare = useful_processes(device.info)
        self._modest, self._urgent = max(spare, 1), min(spare + 1, max(spare, 2))
        self._started: dict[str, tuple[subprocess.Popen[bytes], float]] = {}  # by seat
        self._added: Counter[str] = Counter()
        self._failures, self._last_failure = 0, ""
        self._since = self._used_before = self._asked = -_PAUSE
        self._is_urgent = False
        self._lock = threading.Lock()

    def is_due(self, task: str) -> bool:
        return task in self._backlog

    def add(self, tasks: Mapping[str, Any]) -> None:
        """Again for any that is neither due nor done. Raises DeviceError if that would be in vain."""
        with self._lock:
            if time.monotonic() > self._asked + _MEMORY:
                self._added, self._failures = Counter(), 0
            for task in (task for task in tasks if task not in self._backlog):
                if self._added[task] and (fault := self._backlog.fault(task)):
                    raise DeviceError(fault)
                if self._added[task] == _MOST_FAILURES:
                    raise DeviceError(f"the cache in {self.store.root} does not keep them")
                self._added[task] += 1
                self._backlog.add(task, tasks[task])

    def keep_going(self) -> None:
        """Call it now and then while a task is due. Raises DeviceError if no worker can do it."""
        with self._lock:
            if time.monotonic() < self._asked + _SHORTEST_PAUSE:
                return
            self._note_waiting()
            if self._is_urgent:
                self._stop("modest")
                self._start("urgent", min(self._urgent, len(self._backlog.tasks())))
            else:
                self._start("modest", min(self._modest, len(self._backlog.tasks())))

    def _note_waiting(self) -> None:
        now, used = time.monotonic(), time.process_time()
        if now > self._asked + _PAUSE and not any(x.poll() is None for x, _ in self._started.values()):
            self._since, self._used_before, self._is_urgent = now, used, not self._may_outlive
        waited, self._asked = now - self._since, now
        is_busy = used - self._used_before > (usable_cores() - _LEAST_IDLE_CORES) * waited
        self._is_urgent |= waited > (_PATIENCE_WHEN_BUSY if is_busy else _PATIENCE)

    def _start(self, kind: str, count: int, at_once: bool = False) -> None:
        for seat in (f"{kind}-{number}" for number in range(count)):
            if seat in self._started:
                process, started = self._started[seat]
                if process.poll() is None or (time.monotonic() < started + _PAUSE and not at_once):
                    continue
                self._end(seat)
                if process.returncode:
                    self._failures += 1
                    self._last_failure = f"ended with status {process.returncode}"
            if self._failures >= _MOST_FAILURES:
                raise DeviceError(f"the compiler's process {self._last_failure}")
            if not self._backlog.is_free(seat):
                continue
            arguments = work, self.store.root, self._driver, self._index, seat, count
            try:
                if kind == "modest":
                    process = start_detached(*arguments, life=_LIFE)
                else:
                    process = HelperProcess(*arguments, stderr=subprocess.DEVNULL)
                self._started[seat] = process, time.monotonic()
            except OSError as error:
                self._failures += 1
                self._last_failure = f"could not start: {error}"
                continue
            with suppress(RuntimeError):  # without the thread it is only reaped later
                threading.Thread(target=process.wait, name="clinfer-reap", daemon=True).start()

    def _end(self, seat: str) -> None:
        with self._started.pop(seat)[0] as process:
            process.kill()

    def _stop(self, kind: str) -> None:
        for seat in [seat for seat in self._started if seat.startswith(kind)]:
            self._end(seat)

    def leave(self) -> None:
        """This process is ending. What remains goes to workers that outlive it, if any may."""
        with self._lock, suppress(DeviceError):
            self._stop("urgent")
            if self._may_outlive:
                self._start("modest", min(self._modest, len(self._backlog.tasks())), at_once=True)
            for process, _ in self._started.values():
                process.returncode = 0  # or Python warns that it still runs


def private_store() -> Store:
    """In place of a cache that is off or read-only. It goes with this process."""
    if (scratch := drivers.scratch()) is None:
        raise DeviceError("there is no room for temporary files")
    return Store(scratch / "cache")
