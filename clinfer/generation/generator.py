"""Continues many texts at once with one decoder. They join and leave between steps."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from clinfer.engine.model import Model
from clinfer.errors import HalfOverflowError, InputError, ModelError, NotInPlaceError, UnsupportedError
from clinfer.generation.continuation import Continuation, Drawn
from clinfer.generation.decoder import Cache, Decoder
from clinfer.generation.filters import Filters
from clinfer.generation.guessing import LONGEST_GUESS, GuessCosts, Guesser, can_check_guesses
from clinfer.generation.key_cache import KEPT_TOKENS, KeyCache, room_for
from clinfer.generation.length_switches import LengthSwitches, find_length_switches
from clinfer.generation.pages import PAGE
from clinfer.generation.private_cache import PrivateCache
from clinfer.generation.sampling import Sampling
from clinfer.generation.stepper import Rewrite, Stepper
from clinfer.generation.tables import vocabulary
from clinfer.ir.graph import Port
from clinfer.ir.matvec import FEW_ROWS
from clinfer.plan.plan import STATE
from clinfer.runtime.executable import ResidentPlan
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.programs import NotCachedError

PIECE = 512  # tokens of a prompt in one run, which bounds its memory
_SHORTEST_PIECE, _PIECE_SECONDS = 32, 0.2  # while other texts wait for their next token
_BURST_SECONDS = 0.02  # of tokens that are enqueued before the host waits; a stop token wastes the rest
_LONGEST_BURST = 32
_LONGEST_WARMED = 1 << 15  # tokens
_ENDLESS = 1 << 30
_log = logging.getLogger("clinfer.generation")


def next_burst(tokens: int, started: float) -> int:
    """How many tokens to enqueue at once, after a burst of so many."""
    return min(max(int(_BURST_SECONDS * tokens / (time.perf_counter() - started)), 1), _LONGEST_BURST)


@dataclass
class Usage:
    """The first four hold now. The others count from the start."""

    waiting: int = 0
    running: int = 0
    tokens_held: int = 0
    capacity: int = 0
    tokens_read: int = 0
    tokens_reused: int = 0
    tokens_drawn: int = 0
    tokens_guessed: int = 0
    preemptions: int = 0


class Generator:
    """One thread drives it. Up to `seats` texts run, within a cache of `cache_tokens`; the others wait.

    With several seats the cache is paged, and one step serves all, unless there is an `objection`.
    With `guesses`, a text that runs alone may gain several tokens in a step.
    `rewrite` makes the decoder of the model's graph. Its `further` inputs are the conditions.
    """

    def __init__(
        self,
        model: Model,
        decoder: Decoder,
        rewrite: Rewrite = replace,
        further: Sequence[Port] = (),
        *,
        seats: int = 1,
        cache_tokens: int | None = None,
        guesses: bool = False,
    ) -> None:
        self._model, self._decoder, self._rewrite, self._further = model, decoder, rewrite, further
        outline, rope = rewrite(model.outline), decoder.long_rope
        self.switches = LengthSwitches((rope.limit,)) if rope else find_length_switches(outline, decoder)
        self._seats, self._capacity, self._kept = 1, _ENDLESS, cache_tokens or KEPT_TOKENS
        if seats > 1 or cache_tokens is not None:
            self._seats, self._capacity = room_for(model, decoder, seats, cache_tokens)
        self._waiting: list[Continuation] = []
        self._running: list[Continuation] = []  # the oldest first
        self._last_read: dict[Continuation, int] = {}  # by the count of all tokens read
        self._usage, self._burst, self._piece = Usage(), 1, _SHORTEST_PIECE
        self._guessers: dict[Continuation, Guesser] = {}
        self._guesses = guesses and not further and can_check_guesses(outline, decoder, self.switches)
        self._guess_costs = GuessCosts.of(outline, model.config, model.engine.info.is_cpu)
        self._has_wide_state, self.objection = STATE in model.widened.names, ""
        if self._seats > 1:
            from clinfer.generation.paged_cache import objection_to_pages

            objection = (
                "it has an encoder" if further else objection_to_pages(outline, decoder, self.switches)
            )
            self.objection = objection or self._tried_pages(vocabulary(outline, decoder) or 2)
        if self._seats == 1 or self.objection:
            self._open(decoder.caches if decoder.branch is None else [])
        if self.objection:
            _log.info("texts take turns, and share no step, since %s", self.objection)

    def _new_cache(self, in_place: Sequence[Cache], is_paged: bool, least: int = 0) -> KeyCache:
        device, sizes = self._model.engine.device, (self._seats, max(self._capacity, least), self._kept)
        if not is_paged:
            return PrivateCache(device, self._decoder, in_place, self.switches, *sizes)
        from clinfer.generation.paged_cache import PagedCache

        return PagedCache(device, self._decoder, *sizes)

    def _open(self, in_place: Sequence[Cache], is_paged: bool = False) -> None:
        self._replace_cache(self._new_cache(in_place, is_paged))
        self._stepper = Stepper(self._model, self._decoder, self._rewrite, self._further, self._cache)

    def _replace_cache(self, cache: KeyCache) -> None:
        self._waiting, self._running, self._cache = [*self._running, *self._waiting], [], cache

    def _forget(self) -> None:
        self._replace_cache(self._new_cache(self._cache.in_place, self._cache.is_paged))

    def _tried_pages(self, tokens: int) -> str:
        """Opens them, and returns any objection."""
        from clinfer.generation.padding_trial import change_by_padding

        self._open(caches := self._decoder.caches, is_paged=True)
        trial = partial(
            change_by_padding, self._stepper, partial(self._new_cache, caches, True, 2 * PAGE), tokens
        )
        try:
            change = self._model.widened.curing(self._stepper.runner, trial)
        except (ModelError, UnsupportedError, InputError) as error:
            self._stepper.runner.release()
            return str(error)
        config, types = self._model.config, {cache.past.dtype for cache in caches}
        rounds = types != {np.dtype(np.float32)} or config.precision != "fp32" or config.round_activations
        return "" if change <= (0.15 if rounds else 1e-3) else "padding a text changes its logits"

    @property
    def is_in_place(self) -> bool:
        return bool(self._cache.in_place)

    @property
    def plans(self) -> int:
        return sum(loaded.work is not None for loaded in self._stepper.runner.segments)

    @property
    def launches(self) -> int:
        """Of the plan that ran last."""
        work = max(self._stepper.runner.segments, key=lambda loaded: loaded.last_used).work
        return len(work.linked.plan.launches) if isinstance(work, ResidentPlan) else 0

    @property
    def longest(self) -> int | None:
        """The most tokens of one text, with its reply, that the cache has room for."""
        return self._cache.capacity if self._capacity < _ENDLESS else None

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def usage(self) -> Usage:
        now = len(self._waiting), len(self._running), self._cache.tokens_held, self._cache.capacity
        return replace(self._usage, **dict(zip(("waiting", "running", "tokens_held", "capacity"), now)))

    def submit(self, text: Continuation) -> None:
        if self.longest and text.end > self.longest:
            raise InputError(
                f"the text may grow to {text.end:,} tokens, and the cache holds {self.longest:,}"
            )
        if not text.has_ended:
            self._waiting.append(text)

    def cancel(self, text: Continuation) -> None:
        text.has_ended = True
        if text in self._waiting:
            self._waiting.remove(text)
        elif text in self._running:
            self._release(text)

    def _release(self, text: Continuation) -> None:
        self._running.remove(text)
        self._last_read.pop(text, None)
        self._guessers.pop(text, None)
        self._cache.release(text)

    def _preempt(self, text: Continuation) -> None:
        """It is read again later, as far as its pages are gone by then."""
        self._release(text)
        self._waiting.insert(0, text)
        self._usage.preemptions += 1

    def _admit(self) -> None:
        for text in self._waiting.copy():
            if len(self._running) == self._seats:
                return
            if self._cache.admit(text, self._running):
                self._waiting.remove(text)
                self._running.append(text)
                self._usage.tokens_reused += text.held
            elif not any(other.unread > 1 for other in self._running):  # else it may only await their pages
                return

    def _advance(self, texts: Sequence[Continuation], tokens: int, steps: int = 1) -> None:
        """A text that the model refuses fails alone."""
        lengths = sum(len(text.text) for text in texts)
        try:
            self._stepper.advance(self._cache, texts, tokens, steps)
        except HalfOverflowError:
            raise  # `step` cures it
        except InputError as error:
            if len(texts) > 1:
                for text in texts:
                    self._advance([text], tokens, steps)
                return
            if steps > 1:  # the fault may lie after a stop token, where the reply never gets
                texts[0].goes_singly = True
            else:
                texts[0].fail(error)
        self._usage.tokens_drawn += sum(len(text.text) for text in texts) - lengths
        for text in (text for text in texts if text.has_ended):
            self._release(text)

    def _read(self, readers: list[Continuation], others_wait: bool) -> None:
        """Prompts take turns, so a short one waits for one piece of each long one at most."""
        left = min(self._piece, PIECE) if others_wait or len(readers) > 1 else PIECE
        for text in sorted(readers, key=lambda text: self._last_read.get(text, -1)):
            if not self._reserve(text, len(text.text)):
                continue
            end = self._cache.reach(text, min(text.held + left, len(text.text)))
            tokens, started = end - text.held, time.perf_counter()
            self._last_read[text] = self._usage.tokens_read = self._usage.tokens_read + tokens
            self._advance([text], tokens)
            if tokens >= _SHORTEST_PIECE // 2:
                self._piece = max(
                    int(_PIECE_SECONDS * tokens / (time.perf_counter() - started)), _SHORTEST_PIECE
                )
            if (left := left - tokens) < _SHORTEST_PIECE:
                return

    def _reserve(self, text: Continuation, end: int) -> bool:
        """The youngest give way, so the oldest always gets to its end."""
        while text in self._running and not self._cache.reserve(text, end):
            self._preempt(self._running[-1])
        return text in self._running

    def _guesser(self, text: Continuation) -> Guesser | None:
        if not (self._guesses and self._cache.in_place) or text.goes_singly or text.alternatives is not None:
            return None
        if text not in self._guessers:
            self._guessers[text] = Guesser(text.text, self._guess_costs)
        return self._guessers[text]

    def _check(self, text: Continuation, guess: list[int]) -> None:
        """Any fault may come from a wrong guess, so it is left for the ordinary steps to find."""
        length, guesser = len(text.text), self._guessers[text]
        try:
            if self._cache.reserve(text, length + len(guess)) and self._stepper.check(
                self._cache, text, guess
            ):
                guesser.learn(len(guess), gained := len(text.text) - length)
                self._usage.tokens_drawn += gained
                self._usage.tokens_guessed += gained - 1
        except InputError:
            guesser.next_look = text.end
        except (ModelError, UnsupportedError, NotCachedError) as error:
            _log.info("no guesses are checked, since %s", error)
            self._guesses = False
        if text.has_ended:
            self._release(text)

    def _draw(self, texts: list[Continuation]) -> None:
        steps = min(self._burst, *(text.free_run for text in texts))
        if len(texts) == 1 and texts[0] in self._running and (guesser := self._guesser(texts[0])):
            (text,), length = texts, len(texts[0].text)
            if guess := guesser.guess(self._cache.reach(text, text.held + text.free_run) - length):
                return self._check(text, guess)  # if that gains nothing, the next step does not look
            steps = min(steps, max(guesser.next_look - length, 1))
        steps = min(self._cache.reach(text, text.held + steps) - text.held for text in texts)
        texts = [text for text in texts if self._reserve(text, text.held + steps)]
        if texts:
            started = time.perf_counter()
            self._advance(texts, 1, steps)
            self._burst = next_burst(steps, started)

    def _step(self) -> None:
        if (is_wide := STATE in self._model.widened.names) != self._has_wide_state:
            self._has_wide_state = is_wide
            for runner in (self._stepper.runner, self._stepper.checking):
                runner.retire(self._model.widened.outdate)
            self._forget()
        self._admit()
        for text in self._running:
            self._cache.align(text)
        writers = [text for text in self._running if text.unread == 1]
        readers = [text for text in self._running if text.unread > 1]
        for texts in [writers] if self._cache.is_paged and writers else [[text] for text in writers]:
            self._draw(texts)
        self._read(readers, bool(writers))

    def step(self) -> None:
        """A burst of tokens for each reply, and a piece of the prompts."""
        try:
            self._model.widened.curing(self._stepper.runner, self._step)
        except NotInPlaceError:
            if self._cache.is_paged or not self._cache.in_place:
                raise
            self._open([])

    def generate(
        self,
        tokens: Sequence[int],
        sampling: Sampling,
        most: int,
        conditions: Mapping[str, RunTensor] | None = None,
    ) -> Iterator[int]:
        """Up to `most` tokens after the whole text `tokens`. What an earlier call read is not read again."""
        return (
            drawn.token for drawn in self.follow(Continuation(tokens, sampling, most, conditions=conditions))
        )

    def follow(self, text: Continuation) -> Iterator[Drawn]:
        """Submits it, and steps as its tokens are asked for."""
        self.submit(text)
        try:
            while not text.is_done:
                if not (drawn := text.take()):
                    self._make_way(text)
                    self.step()
                yield from drawn
        finally:
            self.cancel(text)

    def _make_way(self, text: Continuation) -> None:
        """With one seat, a text that is asked for does not wait for one that nobody may ask for again."""
        if self._seats == 1 and text in self._waiting:
            for other in self._running.copy():
                self._preempt(other)
            self._waiting.insert(0, self._waiting.pop(self._waiting.index(text)))

    def warm(self, context: int | None = None) -> None:
        """Run every kind of step, at every size for which a GPU chooses other kernels."""
        is_cpu, most = self._model.engine.info.is_cpu, 1 if self._decoder.takes_one_token else PIECE
        longest = min(context or _LONGEST_WARMED, self.longest or _LONGEST_WARMED, _LONGEST_WARMED)
        sizes = {FEW_ROWS + 1, FEW_ROWS, 1} if is_cpu else {most >> n for n in range(most.bit_length())}
        sizes, guesses, self._guesses = {min(size, most) for size in sizes}, self._guesses, False
        filtered = Sampling(filters=Filters(repetition_penalty=2.0))
        kinds = [(Sampling(), None), (filtered, None), *[(Sampling(), 1)] * (self._seats > 1)]
        for kind in kinds:
            for size in sizes:
                self._forget()
                held = self._rehearse([], size, *kind)
                if self._cache.is_paged:
                    held = self._rehearse([], PAGE + 1, *kind)[:PAGE]
                self._rehearse(held, size, *kind)
            for limit in (limit for limit in self.switches.limits if limit + 4 < longest):
                self._rehearse([], limit + 1, *kind)
                for size in (size for size in sizes if limit + size + 4 < longest):
                    self._rehearse([0] * (limit + 1), size, *kind)
            batches = {min(2 << n, self._seats) for n in range(self._seats.bit_length())}
            for batch in sorted(batches) if self._cache.is_paged else ():
                self._model.widened.curing(self._stepper.runner, partial(self._rehearse_batch, batch, *kind))
        self._guesses = guesses
        for sampling in (Sampling(), filtered):
            self._forget()
            self._rehearse_guess(Continuation([0] * 4, sampling, LONGEST_GUESS + 2))
        self._forget()
        self._usage = Usage()

    def _rehearse_guess(self, text: Continuation) -> None:
        if self._guesser(text) and text.end <= (self.longest or text.end):
            self.submit(text)
            self.step()
            self._cache.align(text)
            self._check(text, [0] * LONGEST_GUESS)
            self.cancel(text)

    def _rehearse(
        self, text: list[int], size: int, sampling: Sampling, alternatives: int | None
    ) -> list[int]:
        """What the cache then holds."""
        rehearsed = Continuation(text + [0] * size, sampling, 3, alternatives=alternatives)
        try:
            list(self.follow(rehearsed))
        except InputError:
            if len(text) + size <= 16:  # longer ones may be beyond a small model's context
                raise
        return rehearsed.text[:-1]

    def _rehearse_batch(self, batch: int, sampling: Sampling, alternatives: int | None) -> None:
        cache = self._new_cache(self._cache.in_place, True, batch * PAGE)
        texts = [Continuation([0], sampling, 3, alternatives=alternatives) for _ in range(batch)]
        for text in texts:
            cache.admit(text, [])
        self._stepper.advance(cache, texts, 1, 3)
