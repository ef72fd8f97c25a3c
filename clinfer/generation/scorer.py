"""Decodes with an encoder-decoder model where scores matter: in a beam search, and for Whisper."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import TypeVar

import numpy as np

from clinfer.engine.running.values import on_host
from clinfer.errors import NotInPlaceError
from clinfer.generation.beams import Beams, Hypothesis, search_beams
from clinfer.generation.chooser import enqueue
from clinfer.generation.decode_step import (
    LENGTH,
    LOGITS,
    RULES,
    SEED,
    SETTINGS,
    TOTAL,
    added_node,
    stepping_graph,
    stepping_inputs,
)
from clinfer.generation.decoder import Cache
from clinfer.generation.encoder_decoder import EncoderDecoder, Source
from clinfer.generation.filters import NO_RULES
from clinfer.generation.generator import next_burst
from clinfer.generation.sampling import Sampling
from clinfer.ir.graph import Graph, Node, Port
from clinfer.ir.tensor import Array
from clinfer.plan.plan import STATE
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.state import StateSlots
from clinfer.runtime.stream import Stream
from clinfer.runtime.waiting import Check

Result = TypeVar("Result")
_TEXTS, _PARENTS, _RAW, _TOKEN, _EXTENDED, _CHANCE, _BEST, _BEST_TOKENS = (
    f"scorer:{name}" for name in ("texts", "parents", "raw", "token", "extended", "chance", "best", "tokens")
)
_INT32 = np.dtype(np.int32)


@dataclass(frozen=True)
class Timestamps:
    """The attributes of the node of that name."""

    prompt: int
    end: int
    first: int
    slack: int


class Scorer:
    """Holds the caches of `beams.count` texts, so it serves one caller at a time."""

    def __init__(
        self,
        model: EncoderDecoder,
        beams: Beams,
        stops: Collection[int],
        timestamps: Timestamps | None = None,
    ) -> None:
        self._model, self.beams, self._stops, self._timestamps = model, beams, stops, timestamps
        caches = (
            replace(c, empty_shape=(beams.count, *c.empty_shape[1:]), ring=None) for c in model.decoder.caches
        )
        self._decoder = replace(model.decoder, caches=tuple(caches))
        form = beams.count, beams.candidates(stops), beams.renormalizes, timestamps
        self._mark = repr(form)  # an input that nothing reads, whose name keeps cached plans apart
        self._fixed: dict[str, RunTensor] = {}  # the inputs that every step of a text shares
        self._pasts: dict[str, object] = {}  # the caches that cannot grow in place
        self._room = 0  # for a text's tokens
        self._has_wide_state = STATE in model.later.widened.names
        self._open([cache for cache in self._decoder.caches if cache.axis is not None])

    def _open(self, in_place: Sequence[Cache]) -> None:
        self._in_place, self._passed = in_place, [c for c in self._decoder.caches if c not in in_place]
        inputs = (
            *stepping_inputs(self._decoder, in_place),
            *self._model.source_ports,
            Port(RULES, _INT32, ("rules",)),
            Port(_TEXTS, _INT32, (self.beams.count, "room")),
        )
        self._runner = self._model.later.runner_of(cache(self._graph), inputs)
        self._state = StateSlots(self._model.later.engine.device)

    def _scoring_nodes(self) -> Iterator[Node]:
        """As in transformers, a beam search filters log-probabilities, and the others filter logits."""
        scores, is_search = _RAW, self.beams.count > 1
        yield added_node("LastLogits", [LOGITS], [_RAW])
        if is_search:
            yield added_node("LogChances", [scores], [scores := "scorer:unfiltered"])
        yield added_node("Filter", [scores, _TEXTS, TOTAL, RULES], [scores := "scorer:filtered"])
        if self._timestamps:
            inputs, scores = [scores, _TEXTS, TOTAL], "scorer:timed"
            yield added_node("Timestamps", inputs, [scores], **asdict(self._timestamps))
        yield added_node("LogChances", [scores], [chances := "scorer:chances"])
        ranked, count = chances if self.beams.renormalizes else scores, self.beams.candidates(self._stops)
        yield added_node("Best", [ranked], [_BEST, _BEST_TOKENS], count=count)
        yield added_node(
            "Sample", [scores, SETTINGS, SEED, TOTAL], [_TOKEN], dtype=str(self._decoder.tokens.dtype)
        )
        yield added_node("Extend", [_TEXTS, TOTAL, _TOKEN], [_EXTENDED])
        yield added_node("ScoreOf", [chances, _TOKEN], [_CHANCE])

    def _inheriting_nodes(self) -> Iterator[Node]:
        for each in self._decoder.caches:
            name, result = each.past.name, [f"inherited:{each.past.name}"]
            if each in self._passed:
                yield Node("Gather", "generation:Inherit", (name, _PARENTS), tuple(result), 13)
            else:
                form = {"shape": each.empty_shape, "axis": each.axis, "dtype": str(each.past.dtype)}
                yield added_node("Inherit", [_PARENTS, LENGTH], result, slot=name, **form)

    def _graph(self) -> Graph:
        plain = self._model.step_graph(self._model.later.graph, self.beams.count)
        graph = stepping_graph(plain, self._decoder, self._in_place)
        added = (*self._scoring_nodes(), *self._inheriting_nodes())
        outputs = (Port(name, None, None) for node in added for name in node.outputs)
        return replace(graph, nodes=(*graph.nodes, *added), outputs=(*graph.outputs, *outputs))

    def _run(self, stream: Stream, feeds: dict[str, object], wanted: Sequence[str]) -> list[RunTensor]:
        """Only enqueues."""
        return enqueue(self._runner, stream, {**feeds, **self._pasts, self._mark: np.zeros(())}, *wanted)

    def _step(
        self, stream: Stream, past: int, tokens: object, texts: object, *wanted: str
    ) -> list[RunTensor]:
        feeds = {
            self._decoder.tokens.name: tokens,
            LENGTH: np.array(past, _INT32),
            _TEXTS: texts,
            **self._fixed,
        }
        results = self._run(stream, feeds, [*wanted, *(cache.present for cache in self._passed)])
        self._pasts = {cache.past.name: x for cache, x in zip(self._passed, results[len(wanted) :])}
        return results[: len(wanted)]

    def _read(
        self, stream: Stream, texts: Sequence[Sequence[int]], held: int, *wanted: str
    ) -> list[RunTensor]:
        """The results after `texts`, of which the caches stand for the first `held` tokens."""
        rows, end = np.array(texts, self._decoder.tokens.dtype), len(texts[0])
        padded = np.zeros((len(rows), self._room), _INT32)
        padded[:, :end] = rows
        spans = [(at, at + 1) for at in range(held, end)] if self._decoder.caches else [(0, end)]
        return [self._step(stream, a, rows[:, a:b].copy(), padded, *wanted) for a, b in spans][-1]

    @contextmanager
    def _begun(
        self, source: Source, sampling: Sampling, prompt: int, most: int, check: Check | None
    ) -> Iterator[Stream]:
        later, rules = self._model.later, sampling.filters.rules(prompt)
        feeds = {RULES: NO_RULES if rules is None else rules, **sampling.feeds()}
        self._fixed = {name: on_host(array) for name, array in feeds.items()} | source
        self._pasts = {c.past.name: np.zeros(c.empty_shape, c.past.dtype) for c in self._passed}
        self._room = prompt + most
        with later.timings.phase("run"), later.stream(self._state, check) as stream:
            for tensor in self._fixed.values():
                stream.on_device(tensor)
            yield stream
            stream.finish()

    def _curing(self, attempt: Callable[[], Result]) -> Result:
        widened = self._model.later.widened

        def with_fitting_plans() -> Result:
            if (is_wide := STATE in widened.names) != self._has_wide_state:
                self._has_wide_state = is_wide
                self._runner.retire(widened.outdate)
            return attempt()

        try:
            return widened.curing(self._runner, with_fitting_plans)
        except NotInPlaceError:
            self._open([])
            return widened.curing(self._runner, with_fitting_plans)

    def first_logits(self, source: Source, token: int) -> Array:
        """The unfiltered ones after a text of one token."""

        def attempt() -> Array:
            with self._begun(source, Sampling(), 1, 1, None) as stream:
                raw, *_ = self._read(stream, [[token]] * self.beams.count, 0, *self._wanted)
                stream.fetch([raw])
            assert raw.host is not None
            return np.array(raw.host[0])

        return self._curing(attempt)

    @property
    def _wanted(self) -> tuple[str, ...]:
        """Always the same, so that one plan serves."""
        return (_RAW, _BEST, _BEST_TOKENS) if self.beams.count > 1 else (_RAW, _TOKEN, _EXTENDED, _CHANCE)

    def decode(
        self, source: Source, prompt: Sequence[int], sampling: Sampling, most: int, check: Check | None = None
    ) -> Hypothesis:
        """Up to `most` tokens after `prompt`. Only a single text is sampled."""

        def attempt() -> Hypothesis:
            with self._begun(source, sampling, len(prompt), most, check) as stream:
                forced = sampling.filters.forced(len(prompt) + most)
                if self.beams.count == 1:
                    return self._single(stream, prompt, most, forced)
                advance = partial(self._advance, stream, len(prompt))
                return search_beams(advance, prompt, most, self.beams, self._stops, forced)

        return self._curing(attempt)

    def _advance(
        self, stream: Stream, prompt: int, texts: list[list[int]], parents: list[int]
    ) -> tuple[Array, Array]:
        held = len(texts[0]) - 1 if len(texts[0]) > prompt else 0
        if self._decoder.caches and parents != list(range(len(parents))):
            feeds: dict[str, object] = {_PARENTS: np.array(parents, _INT32), LENGTH: np.array(held, _INT32)}
            names = [cache.past.name for cache in (*self._passed, *self._in_place)]
            inherited = self._run(stream, feeds, [f"inherited:{name}" for name in names])
            self._pasts = dict(zip(self._pasts, inherited))
        _, scores, tokens = self._read(stream, texts, held, *self._wanted)
        stream.fetch([scores, tokens])
        assert scores.host is not None and tokens.host is not None
        return scores.host, tokens.host

    def _single(
        self, stream: Stream, prompt: Sequence[int], most: int, forced: Mapping[int, int]
    ) -> Hypothesis:
        """Within a burst, each token feeds the next run before the host has seen it.

        A `forced` token is the first or the last, so it ends a burst.
        """
        new: list[int] = []
        total, burst = 0.0, 1
        while len(new) < most:
            started, length = time.perf_counter(), len(prompt) + len(new)
            steps = [self._read(stream, [[*prompt, *new]], length - 1 if new else 0, *self._wanted)[1:]]
            for past in range(
                length, length + min(burst, most - len(new)) - 1 if self._decoder.caches else 0
            ):
                steps.append(self._step(stream, past, steps[-1][0], steps[-1][1], *self._wanted)[1:])
            stream.fetch(x for token, _, chance in steps for x in (token, chance))
            burst = next_burst(len(steps), started)
            for token, _, chance in steps:
                assert token.host is not None and chance.host is not None
                new.append(forced.get(len(prompt) + len(new), int(token.host.item())))
                total += float(chance.host.item())
                if new[-1] in self._stops:
                    return Hypothesis(new, total)
        return Hypothesis(new, total)
