"""Generates tokens with a decoder. Its cache and each new token stay on the device."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from clinfer.engine.decoder import Cache, Decoder
from clinfer.engine.model import Model
from clinfer.engine.runner import START
from clinfer.engine.source import ModelSource
from clinfer.engine.stepping import LENGTH, SEED, SETTINGS, TOKEN, stepping_graph, stepping_inputs
from clinfer.errors import InputError, NotInPlaceError
from clinfer.ir.graph import Graph
from clinfer.ir.tensor import Array
from clinfer.runtime.executable import ResidentPlan
from clinfer.runtime.lane import Lane
from clinfer.runtime.memory import LiveTensor
from clinfer.runtime.state import StateSlots

PIECE = 512  # tokens of a prompt in one run, which bounds its memory
_BURST_SECONDS = 0.02  # of tokens that are enqueued before the host waits; a stop token wastes the rest
_LONGEST_BURST = 32


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 takes the best token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0

    def feeds(self) -> dict[str, Array]:
        if not (0 <= self.temperature < 1e30 and self.top_k >= 0 and 0 <= self.top_p <= 1):
            raise InputError("the temperature and top-k cannot be negative, and top-p lies from 0 to 1")
        settings = [self.temperature, min(self.top_k, 2**31), self.top_p]
        return {
            SETTINGS: np.array(settings, np.float32),
            SEED: np.array([self.seed % 2**64], "<u8").view("<i4"),
        }


def _graph(source: ModelSource, decoder: Decoder, in_place: Sequence[Cache]) -> Graph:
    return stepping_graph(source.graph, decoder, in_place)


class Generator:
    """Holds one text's cache, so it serves one caller at a time."""

    def __init__(self, model: Model, decoder: Decoder) -> None:
        self._model, self._decoder = model, decoder
        shape = decoder.tokens.shape
        self._piece = 1 if shape and shape[-1] == 1 else PIECE
        # A merged export's first branch knows no past, and its second may assume one token.
        self._takes_whole_prompts = decoder.branch is not None or not decoder.caches
        self._open([c for c in decoder.caches if c.axis is not None and decoder.branch is None])

    def _open(self, in_place: Sequence[Cache]) -> None:
        model, decoder = self._model, self._decoder
        graph = cache(partial(_graph, model.source, decoder, in_place))
        self._runner = model.runner_of(graph, stepping_inputs(decoder, in_place))
        self._passed = [cache for cache in decoder.caches if cache not in in_place]
        self._wanted = [TOKEN, *(cache.present for cache in self._passed)]
        self._state, self.is_in_place = StateSlots(model.engine.device), bool(in_place)
        self._forget()

    def _forget(self) -> None:
        self._held: list[int] = []  # the tokens that the cache stands for
        self._pasts: dict[str, object] = {
            c.past.name: np.zeros(c.empty_shape, c.past.dtype) for c in self._passed
        }

    @property
    def plans(self) -> int:
        return sum(step.work is not None for step in self._runner.steps)

    @property
    def launches(self) -> int:
        """Of the plan that ran last."""
        work = max(self._runner.steps, key=lambda step: step.last_used).work
        return len(work.linked.plan.launches) if isinstance(work, ResidentPlan) else 0

    def _step(self, lane: Lane, tokens: object, past: int, settings: dict[str, LiveTensor]) -> LiveTensor:
        """Only enqueues."""
        feeds = {
            self._decoder.tokens.name: tokens,
            LENGTH: np.array(past, np.int32),
            **settings,
            **self._pasts,
        }
        run = self._runner.start(feeds, self._wanted, lane)
        run.follow(START, scope := dict(run.feeds))
        self._pasts = {cache.past.name: scope[cache.present] for cache in self._passed}
        token = scope[TOKEN]
        assert isinstance(token, LiveTensor)
        return token

    def _rewind(self, text: list[int]) -> int:
        """How many tokens of `text` the cache can stand for. At least one must be left to run."""
        shared = min(len(self._held), len(text) - 1)
        if self._held[:shared] != text[:shared]:
            shared = next(at for at, (old, new) in enumerate(zip(self._held, text)) if old != new)
        can_go_on = len(text) - shared == 1 or not self._takes_whole_prompts
        if (self._passed and shared < len(self._held)) or not can_go_on or not self._decoder.caches:
            self._forget()
            return 0
        del self._held[shared:]
        return shared

    def _continue(self, text: list[int], settings: dict[str, LiveTensor], count: int) -> list[int]:
        """The next `count` tokens. Each feeds the next run before the host has seen it."""
        past = self._rewind(text)
        piece = len(text) if self._takes_whole_prompts else self._piece
        held, self._held = self._held, []  # an interrupted run leaves it unknown
        try:
            with self._model.lane(self._state) as lane:
                for tensor in settings.values():
                    lane.on_device(tensor)
                for start in range(past, len(text), piece):
                    lane.finish()
                    tokens = np.array([text[start : start + piece]], self._decoder.tokens.dtype)
                    chosen = [self._step(lane, tokens, start, settings)]
                for index in range(count - 1 if self._decoder.caches else 0):
                    chosen.append(self._step(lane, chosen[-1], len(text) + index, settings))
                lane.fetch(chosen)
        except BaseException:
            self._forget()
            raise
        new = [int(token.host.item()) for token in chosen if token.host is not None]
        self._held = held + text[past:] + new[:-1]
        return new

    def generate(self, tokens: Sequence[int], sampling: Sampling, most: int) -> Iterator[int]:
        """Up to `most` tokens after the whole text `tokens`. What the last call read is not read again."""
        if not len(tokens):
            raise InputError("the prompt has no tokens")
        settings = {name: LiveTensor(x.shape, x.dtype, x) for name, x in sampling.feeds().items()}
        text, end, burst = [*map(int, tokens)], len(tokens) + most, 1
        while len(text) < end:
            started = time.perf_counter()
            try:
                new = self._continue(text, settings, min(burst, end - len(text)))
            except NotInPlaceError:
                self._open([])
                continue
            if not self._passed:  # their tensors cannot be taken back to a stop token
                burst = int(_BURST_SECONDS * len(new) / (time.perf_counter() - started))
                burst = min(max(burst, 1), _LONGEST_BURST)
            text += new
            yield from new

    def warm(self) -> None:
        """Run every kind of step, at every size for which a GPU chooses other kernels."""
        sizes = [size for size in (PIECE >> halvings for halvings in range(10)) if size <= self._piece]
        for size in sizes if not self._model.engine.info.is_cpu else sorted({min(16, self._piece), 1}):
            try:
                self._run_both_ways(size)
            except InputError:
                if size <= 16:  # larger ones may be beyond a small model's context
                    raise

    def _run_both_ways(self, size: int) -> None:
        """As the start of a text, and after others."""
        self._forget()
        list(self.generate([0] * size, Sampling(), 3))
        list(self.generate(self._held + [0] * size, Sampling(), 1))
