"""Where a session's time goes, and what it says while that takes long."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar

PHASES = ("import", "device_start", "load", "compile", "upload", "run", "download")
_WAITS = {"device_start": "starting the device", "load": "loading", "compile": "compiling kernels"}
_PATIENCE, _BETWEEN_REPORTS = 2.0, 5.0  # seconds
_PAUSE = 1.0  # seconds; waits that are closer together count as one

progress = logging.getLogger("clinfer.compile")
in_background = ContextVar("in_background", default=False)  # on a thread that nobody waits for


class Timings:
    """Phases nest, and each moment counts for the innermost alone. For one thread at a time."""

    def __init__(self, title: str = "") -> None:
        """With a model's `title`, long waits are reported."""
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._title = title if os.environ.get("CLINFER_PROGRESS") != "0" else ""
        self._doing = ""
        self._waited, self._due, self._ended = 0.0, _PATIENCE, 0.0

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        if in_background.get():
            yield
            return
        start, counted = time.perf_counter(), sum(self.seconds.values())
        try:
            with self._waiting(_WAITS[name]) if self._title and name in _WAITS else nullcontext():
                yield
        finally:
            inner = sum(self.seconds.values()) - counted
            self.seconds[name] += time.perf_counter() - start - inner

    @contextmanager
    def _waiting(self, doing: str) -> Iterator[None]:
        before, self._doing = self._doing, doing
        try:
            with nullcontext() if before else self._reporting():
                yield
        finally:
            self._doing = before

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        if (now := time.monotonic()) > self._ended + _PAUSE:
            self._waited, self._due = 0.0, _PATIENCE
        began, is_over = now - self._waited, threading.Event()

        def report() -> None:
            while not is_over.wait(began + self._due - time.monotonic()):
                waited = time.monotonic() - began
                progress.warning("preparing %s: %s (%d s)", self._title, self._doing, waited)
                self._due = waited + _BETWEEN_REPORTS

        thread = threading.Thread(target=report, name="clinfer-progress", daemon=True)
        try:
            with suppress(RuntimeError):  # the system may allow no more threads
                thread.start()
            yield
        finally:
            is_over.set()
            self._ended = time.monotonic()
            self._waited = self._ended - began
            if thread.is_alive():  # the program may be about to fork
                thread.join()

    def milliseconds(self) -> dict[str, float]:
        return {name: round(1000 * seconds, 3) for name, seconds in self.seconds.items()}
