"""Times the reading of a prompt and the tokens after it, leaving out planning, compiling and loading."""

import time
from collections.abc import Iterator
from typing import TypeVar

from clinfer.engine.timings import Timings

Token = TypeVar("Token")
_WORK = ("run", "download")


class Rates:
    def __init__(self, timings: Timings, prompt_tokens: int) -> None:
        """`prompt_tokens` counts those that the model has yet to read."""
        self._timings, self.prompt_tokens = timings, prompt_tokens
        self._start = self._first = self._last = 0.0
        self._count = 0

    def _clock(self) -> float:
        """It stands still during preparation."""
        return time.perf_counter() - sum(
            s for phase, s in self._timings.seconds.items() if phase not in _WORK
        )

    def timed(self, tokens: Iterator[Token]) -> Iterator[Token]:
        self._start = self._clock()
        for token in tokens:
            self._last, self._count = self._clock(), self._count + 1
            if self._count == 1:
                self._first = self._last
            yield token

    @property
    def prompt_tokens_per_s(self) -> float | None:
        return self.prompt_tokens / (self._first - self._start) if self._first > self._start else None

    @property
    def tokens_per_s(self) -> float | None:
        """After the first token, so None until there is a second."""
        return (self._count - 1) / (self._last - self._first) if self._last > self._first else None
