"""Generates tokens with a decoder. Its cache and each new token stay on the device."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import pairwise

import numpy as np

from clinfer.engine.model import Model
from clinfer.engine.running.runner import START
from clinfer.engine.running.values import on_host
from clinfer.engine.source import ModelSource
from clinfer.errors import InputError, NotInPlaceError
from clinfer.generation.beams import Beams
from clinfer.generation.checkpoints import Checkpoints
from clinfer.generation.decode_step import (
    FILTERED,
    LENGTH,
    LONGER_TEXT,
    RULES,
    SEED,
    SETTINGS,
    TEXT,
    TOKEN,
    stepping_graph,
    stepping_inputs,
)
from clinfer.generation.decoder import Cache, Decoder
from clinfer.generation.filters import Filters
from clinfer.generation.length_switches import LengthSwitches, find_length_switches
from clinfer.ir.graph import Graph, Port
from clinfer.ir.tensor import Array
from clinfer.plan.plan import STATE
from clinfer.runtime.executable import ResidentPlan
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.state import StateSlots
from clinfer.runtime.stream import Stream

PIECE = 512  # tokens of a prompt in one run, which bounds its memory
_BURST_SECONDS = 0.02  # of tokens that are enqueued before the host waits; a stop token wastes the rest
_LONGEST_BURST = 32
_LONGEST_WARMED = 1 << 15  # tokens


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 takes the best token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0
    filters: Filters = field(default_factory=Filters)
    # Only encoder-decoder models take these two.
    beams: Beams = field(default_factory=Beams)
    source_ngram_size: int = 0  # so many of the source's tokens may not follow each other in the reply

    def feeds(self, prompt: int) -> dict[str, Array]:
        if not (
            0 <= self.temperature < 1e30 and self.top_k >= 0 and 0 <= self.top_p <= 1 and 0 <= self.min_p <= 1
        ):
            raise InputError(
                "the temperature and top-k cannot be negative, and top-p and min-p lie from 0 to 1"
            )
        settings = [self.temperature, min(self.top_k, 2**31), self.top_p, self.min_p]
        rules = self.filters.rules(prompt)
        return {
            SETTINGS: np.array(settings, np.float32),
            SEED: np.array([self.seed % 2**64], "<u8").view("<i4"),
            **({} if rules is None else {RULES: rules}),
        }


Rewrite = Callable[[Graph], Graph]


def next_burst(tokens: int, started: float) -> int:
    """How many tokens to enqueue at once, after a burst of so many."""
    return min(max(int(_BURST_SECONDS * tokens / (time.perf_counter() - started)), 1), _LONGEST_BURST)


def _graph(source: ModelSource, rewrite: Rewrite, decoder: Decoder, in_place: Sequence[Cache]) -> Graph:
    return stepping_graph(rewrite(source.graph), decoder, in_place)


class Generator:
    """Holds one text's cache, so it serves one caller at a time."""

    def __init__(
        self, model: Model, decoder: Decoder, rewrite: Rewrite = replace, further: Sequence[Port] = ()
    ) -> None:
        """`rewrite` makes the decoder of the model's graph. Its `further` inputs are the conditions."""
        self._model, self._decoder, self._rewrite, self._further = model, decoder, rewrite, further
        self._conditions: Mapping[str, RunTensor] | None = None  # that the cache was computed under
        shape = decoder.tokens.shape
        self._piece = 1 if shape and shape[-1] == 1 else PIECE
        # A merged export's first branch knows no past, and its second may assume one token.
        self._takes_whole_prompts = decoder.branch is not None or not decoder.caches
        self.switches = find_length_switches(rewrite(model.outline), decoder)
        self._marks: dict[str, Array] = {}  # inputs that nothing reads, whose names keep cached plans apart
        if rope := decoder.long_rope:
            self.switches, self._marks = LengthSwitches((rope.limit,)), {repr(rope): np.zeros(())}
        self._has_wide_state = STATE in model.widened.names
        self._reach = 0  # of the text that the cache was computed for
        self._open(decoder.caches if decoder.branch is None else [])

    def _open(self, in_place: Sequence[Cache]) -> None:
        model, decoder = self._model, self._decoder
        graph = cache(partial(_graph, model.source, self._rewrite, decoder, in_place))
        self._runner = model.runner_of(graph, (*stepping_inputs(decoder, in_place), *self._further))
        self._passed = [cache for cache in decoder.caches if cache not in in_place]
        self._presents = [cache.present for cache in self._passed]
        self._state, self.is_in_place = StateSlots(model.engine.device), bool(in_place)
        self._checkpoints = Checkpoints(in_place)
        self._forget()

    def _forget(self) -> None:
        self._held: list[int] = []  # the tokens that the cache stands for
        self._pasts: dict[str, object] = {
            c.past.name: np.zeros(c.empty_shape, c.past.dtype) for c in self._passed
        }

    @property
    def plans(self) -> int:
        return sum(loaded.work is not None for loaded in self._runner.segments)

    @property
    def launches(self) -> int:
        """Of the plan that ran last."""
        work = max(self._runner.segments, key=lambda loaded: loaded.last_used).work
        return len(work.linked.plan.launches) if isinstance(work, ResidentPlan) else 0

    def _step(
        self, stream: Stream, tokens: Array | RunTensor, past: int, settings: dict[str, RunTensor]
    ) -> RunTensor:
        """Only enqueues. A text among the `settings` grows by the token."""
        feeds = {
            self._decoder.tokens.name: tokens,
            LENGTH: np.array(past, np.int32),
            **settings,
            **self._marks,
            **self._pasts,
            **self._checkpoints.advance(past, tokens.shape[1]),
        }
        wanted = [FILTERED, LONGER_TEXT] if RULES in settings else [TOKEN]
        run = self._runner.start(feeds, wanted + self._presents, stream)
        run.follow(START, scope := dict(run.feeds))
        self._pasts = {cache.past.name: scope[cache.present] for cache in self._passed}
        if isinstance(longer := scope.get(LONGER_TEXT), RunTensor):
            settings[TEXT] = longer
        token = scope[wanted[0]]
        assert isinstance(token, RunTensor)
        return token

    def _rewind(self, text: list[int]) -> int:
        """How many tokens of `text` the cache can stand for. At least one must be left to run."""
        shared = min(len(self._held), len(text) - 1)
        if self._held[:shared] != text[:shared]:
            shared = next(at for at, (old, new) in enumerate(zip(self._held, text)) if old != new)
        shared = self._checkpoints.go_back(len(self._held), shared)
        can_go_on = len(text) - shared == 1 or not self._takes_whole_prompts
        if (self._passed and shared < len(self._held)) or not can_go_on or not self._decoder.caches:
            self._forget()
            return 0
        del self._held[shared:]
        return shared

    def _continue(self, text: list[int], settings: dict[str, RunTensor], count: int) -> list[int]:
        """The next `count` tokens. Each feeds the next run before the host has seen it."""
        if (is_wide := STATE in self._model.widened.names) != self._has_wide_state:
            self._has_wide_state = is_wide
            self._runner.retire(self._model.widened.outdate)
            self._forget()
        past = self._rewind(text)
        piece = len(text) if self._takes_whole_prompts else self._piece
        # The first piece goes past the model's last switch, so that every token is computed in one way.
        starts = [past, *range(max(past + piece, self._reach * (piece > 1)), len(text), piece)]
        whole = {TEXT: on_host(np.array(text, np.int32))} if RULES in settings else {}
        held, self._held = self._held, []  # an interrupted run leaves it unknown
        try:
            with self._model.stream(self._state) as stream:
                for tensor in (settings | whole).values():
                    stream.on_device(tensor)
                for start, end in pairwise([*starts, len(text)]):
                    stream.finish()
                    tokens = np.array([text[start:end]], self._decoder.tokens.dtype)
                    chosen = [self._step(stream, tokens, start, fed := settings | whole)]
                for index in range(count - 1 if self._decoder.caches else 0):
                    chosen.append(self._step(stream, chosen[-1], len(text) + index, fed))
                stream.fetch(chosen)
        except BaseException:
            self._forget()
            raise
        new = [int(token.host.item()) for token in chosen if token.host is not None]
        self._held = held + text[past:] + new[:-1]
        return new

    def generate(
        self,
        tokens: Sequence[int],
        sampling: Sampling,
        most: int,
        conditions: Mapping[str, RunTensor] | None = None,
    ) -> Iterator[int]:
        """Up to `most` tokens after the whole text `tokens`. What the last call read is not read again."""
        if not len(tokens):
            raise InputError("the prompt has no tokens")
        settings = {name: on_host(array) for name, array in sampling.feeds(len(tokens)).items()}
        settings |= conditions or {}
        text, end, burst, longest = [*map(int, tokens)], len(tokens) + most, 1, _LONGEST_BURST
        forced = sampling.filters.forced(end)
        while len(text) < end:
            if len(text) in forced:
                text.append(forced[len(text)])
                yield text[-1]
                continue
            # Where every length has its own way, transformers keeps the cache throughout a reply.
            reach = self.switches.reach(len(tokens if self.switches.is_gradual else text))
            if reach != self._reach or conditions is not self._conditions:
                self._forget()
                self._reach, self._conditions = reach, conditions
            stops = [end, *forced, *(limit + 1 for limit in self.switches.limits)]
            count = min(burst, *(stop - len(text) for stop in stops if stop > len(text)))
            started = time.perf_counter()
            try:
                new = self._model.widened.curing(self._runner, partial(self._continue, text, settings, count))
            except NotInPlaceError:
                self._open([])
                continue
            except InputError:
                if count == 1:
                    raise
                burst = longest = 1  # the fault may lie after a stop token, where the reply never gets
                continue
            if not self._passed:  # their tensors cannot be taken back to a stop token
                burst = min(next_burst(len(new), started), longest)
            text += new
            yield from new

    def warm(self, context: int | None = None) -> None:
        """Run every kind of step, at every size for which a GPU chooses other kernels."""
        sizes = [size for size in (PIECE >> halvings for halvings in range(10)) if size <= self._piece]
        if self._model.engine.info.is_cpu:
            sizes = sorted({min(16, self._piece), 1})
        longest = min(context or _LONGEST_WARMED, _LONGEST_WARMED)
        for sampling in (Sampling(), Sampling(filters=Filters(repetition_penalty=2.0))):
            for size in sizes:
                self._forget()
                self._run_after([], size, sampling)
                self._run_after(self._held, size, sampling)
            for limit in (limit for limit in self.switches.limits if limit + 4 < longest):
                self._run_after([], limit + 1, sampling)
                for size in (size for size in sizes if limit + size + 4 < longest):
                    self._run_after([0] * (limit + 1), size, sampling)

    def _run_after(self, text: list[int], size: int, sampling: Sampling) -> None:
        try:
            list(self.generate(text + [0] * size, sampling, 3))
        except InputError:
            if size <= 16:  # larger ones may be beyond a small model's context
                raise
