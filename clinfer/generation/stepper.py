"""Enqueues decode steps. The caches and each new token stay on the device."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from clinfer.engine.model import Model
from clinfer.engine.source import ModelSource
from clinfer.generation.chooser import Chooser, choosing_runner, enqueue, stacked
from clinfer.generation.continuation import Continuation, Drawn
from clinfer.generation.decode_step import (
    BEHIND,
    FILTERED_GUESSED,
    GUESSED,
    LAST_LOGITS,
    LENGTH,
    RULES,
    TEXTS,
    TOKEN,
    checking_graph,
    guess_inputs,
    stepping_graph,
    stepping_inputs,
)
from clinfer.generation.decoder import Cache, Decoder
from clinfer.generation.key_cache import KeyCache
from clinfer.ir.graph import Graph, Port
from clinfer.runtime.memory import RunTensor

Rewrite = Callable[[Graph], Graph]


def _graph(
    source: ModelSource, rewrite: Rewrite, decoder: Decoder, in_place: Sequence[Cache], is_paged: bool
) -> Graph:
    return stepping_graph(rewrite(source.graph), decoder, in_place, is_paged)


class Stepper:
    def __init__(
        self, model: Model, decoder: Decoder, rewrite: Rewrite, further: Sequence[Port], keys: KeyCache
    ) -> None:
        self._model, self._tokens = model, decoder.tokens
        form = decoder, keys.in_place, keys.is_paged
        graph = cache(partial(_graph, model.source, rewrite, *form))
        assert decoder.tokens.dtype is not None
        self.runner = model.runner_of(graph, inputs := (*stepping_inputs(*form), *further))
        self.checking = model.runner_of(
            cache(lambda: checking_graph(graph(), decoder)), (*inputs, *guess_inputs())
        )
        self.choosing = choosing_runner(model, decoder.tokens.dtype)
        self._presents = [cache.present for cache in decoder.caches if cache not in keys.in_place]
        # Inputs that nothing reads, whose names keep cached plans apart.
        self._marks = {repr(decoder.long_rope): np.zeros(())} if decoder.long_rope else {}

    def advance(self, keys: KeyCache, texts: Sequence[Continuation], tokens: int, steps: int = 1) -> None:
        """The first step reads so many `tokens` of each text. If those are its last, each step adds one."""
        turn, past = keys.turn(texts), max(text.held for text in texts)
        chooser = Chooser(self.choosing, texts, steps)
        draws, wanted = texts[0].unread == tokens, TOKEN if chooser.is_plain else LAST_LOGITS
        fixed = {**self._marks, **(texts[0].conditions or {}), **(chooser.feeds if chooser.is_plain else {})}
        new: object = np.array(
            [text.text[text.held : text.held + tokens] for text in texts], self._tokens.dtype
        )
        try:
            with self._model.stream(turn.state) as stream:
                for count in (tokens, *[1] * (steps - 1)):
                    feeds = {self._tokens.name: new, LENGTH: np.array(past, np.int32), **fixed}
                    feeds |= turn.feeds(past, count)
                    for tensor in (*feeds.values(), *chooser.feeds.values()):
                        if isinstance(tensor, RunTensor):
                            stream.on_device(tensor)  # once for the burst
                    result, *presents = enqueue(self.runner, stream, feeds, wanted, *self._presents)
                    turn.keep(presents)
                    past += count
                    new = chooser.choose(stream, result, past) if draws else None
                drawn = chooser.drawn(stream)
        except BaseException:
            turn.end(has_failed=True)
            raise
        for text, own in zip(texts, drawn):
            text.held += tokens + steps - 1
            if draws:
                text.add(own)
        turn.end(has_failed=False)

    def check(self, keys: KeyCache, text: Continuation, guess: list[int]) -> bool:
        """Adds a token, and one for each of the `guess` that is right. False if its kernels are not ready."""
        turn, count = keys.turn([text]), len(guess) + 1
        rows = {
            **text.settings,
            **({} if text.rules is None else {TEXTS: stacked([text.text + guess]), RULES: text.rules[None]}),
        }
        feeds: dict[str, object] = {
            self._tokens.name: np.array([[text.text[-1], *guess]], self._tokens.dtype),
            LENGTH: np.array(text.held, np.int32),
            BEHIND: np.arange(count, dtype=np.int32)[::-1].copy(),
            **{name: row.repeat(count, 0) for name, row in rows.items()},
            **self._marks,
            **turn.feeds(text.held, count),
        }
        wanted, drawn = GUESSED if text.rules is None else FILTERED_GUESSED, []
        try:
            with self._model.stream(turn.state) as stream:
                if self._model.supplier.is_ready(self.checking.start(feeds, [wanted], stream)):
                    stream.fetch(tokens := enqueue(self.checking, stream, feeds, wanted))
                    drawn = np.asarray(tokens[0].host).ravel().tolist()
        except BaseException:
            turn.end(has_failed=True)
            raise
        if drawn:
            right = next((at for at, token in enumerate(guess) if token != drawn[at]), len(guess))
            text.held += right + 1
            text.add([*map(Drawn, drawn[: right + 1])])
        turn.end(has_failed=False)
        return bool(drawn)
