"""How fast a decoder reads a prompt, and how fast it then writes."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from clinfer.engine.model import Model
from clinfer.errors import InputError
from clinfer.generation.decoder import Decoder
from clinfer.generation.generator import Generator
from clinfer.generation.sampling import Sampling
from clinfer.generation.settings import Settings
from clinfer.generation.tables import longest_text, vocabulary
from clinfer.tasks.rates import Rates
from clinfer.tools.shared.setup import Setup

_PROMPT_TOKENS, _NEW_TOKENS = 128, 32
_MOST_ROUNDS = 10  # under --runs, since a round is many runs


@dataclass(frozen=True)
class GenerationRates:
    prompt_tokens: int
    new_tokens: int
    prompt_tokens_per_s: float
    tokens_per_s: float  # after the first token


class _Candidate:
    def __init__(self, session: Model, decoder: Decoder, stated_context: int | None) -> None:
        self._session, self._generator = session, Generator(session, decoder)
        context = longest_text(session.outline, decoder, stated_context) or _PROMPT_TOKENS + _NEW_TOKENS
        if context < 4:
            raise InputError(f"its context of {context} tokens is too short")
        self._new = min(_NEW_TOKENS, context // 2)
        self._length = min(_PROMPT_TOKENS, context - self._new)
        self._vocabulary = vocabulary(session.outline, decoder) or 2
        self.rounds: list[Rates] = []
        self._started = 0

    def take_turn(self) -> None:
        self._started += 1
        prompt = np.random.default_rng(self._started).integers(self._vocabulary, size=self._length).tolist()
        prompt[0] = self._started % self._vocabulary  # so that the last round's cache serves none of it
        self.rounds.append(rates := Rates(self._session.timings, self._length))
        list(rates.timed(self._generator.generate(prompt, Sampling(), self._new)))

    def result(self) -> GenerationRates:
        reading = median(rates.prompt_tokens_per_s or 0.0 for rates in self.rounds)
        writing = median(rates.tokens_per_s or 0.0 for rates in self.rounds)
        return GenerationRates(self._length, self._new, reading, writing)


def time_generation(
    setups: Sequence[Setup], decoder: Decoder, seconds: float, runs: int | None
) -> list[GenerationRates]:
    """Medians for each setup of one model, over greedy rounds that they take in turns."""
    source = setups[0].source
    stated = Settings(source).context_length if isinstance(source, Path) else None
    with ExitStack() as sessions:
        candidates = [_Candidate(sessions.enter_context(s.session()), decoder, stated) for s in setups]
        for candidate in candidates:  # some drivers finish compiling at the first launch
            candidate.take_turn()
            candidate.rounds.clear()
        end, rounds = time.perf_counter() + seconds * len(setups), 0
        while not rounds or (rounds < min(runs, _MOST_ROUNDS) if runs else time.perf_counter() < end):
            for candidate in candidates:
                candidate.take_turn()
            rounds += 1
        return [candidate.result() for candidate in candidates]
