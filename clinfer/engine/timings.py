"""Where a session's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

PHASES = ("import", "device_start", "load", "compile", "upload", "run", "download")


class Timings:
    """Phases nest, and each moment counts for the innermost alone. For one thread at a time."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start, counted = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            inner = sum(self.seconds.values()) - counted
            self.seconds[name] += time.perf_counter() - start - inner

    def milliseconds(self) -> dict[str, float]:
        return {name: round(1000 * seconds, 3) for name, seconds in self.seconds.items()}
