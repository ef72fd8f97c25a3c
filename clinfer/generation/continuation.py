"""One request to a `Generator`: a text, and the tokens that have been drawn after it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from clinfer.errors import InputError
from clinfer.generation.filters import Filters
from clinfer.generation.sampling import Sampling
from clinfer.runtime.memory import RunTensor

MOST_ALTERNATIVES = 20

Steer = Callable[[list[int]], Filters | None]


class Drawn(NamedTuple):
    """Log-probabilities are those of the model's own logits, before any filter or temperature."""

    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()  # the likeliest tokens, each with its own


class Continuation:
    """Up to `most` tokens after `tokens`. One of the `stops` ends it, and is still delivered.

    `steer` takes the new tokens so far, and gives the next one's filters, or None to end. With a number of
    `alternatives`, tokens come with log-probabilities. `conditions` are the decoder's further inputs.
    """

    def __init__(
        self,
        tokens: Sequence[int],
        sampling: Sampling,
        most: int,
        *,
        stops: Collection[int] = (),
        steer: Steer | None = None,
        alternatives: int | None = None,
        conditions: Mapping[str, RunTensor] | None = None,
    ) -> None:
        if not len(tokens):
            raise InputError("the prompt has no tokens")
        if not 0 <= (alternatives or 0) <= MOST_ALTERNATIVES:
            raise InputError(f"a token can come with 0 to {MOST_ALTERNATIVES} alternatives")
        self.text, self.prompt, self.end = [*map(int, tokens)], len(tokens), len(tokens) + most
        self.alternatives, self.conditions = alternatives, conditions
        self.settings, self.rules = sampling.feeds(), sampling.filters.rules(self.prompt)
        self.held = 0  # tokens that the cache stands for
        self.goes_singly = steer is not None  # the host must see each token before the next is begun
        self.has_ended = False
        self._stops, self._steer, self._forced = stops, steer, sampling.filters.forced(self.end)
        self._untaken: list[Drawn] = []
        self._error: Exception | None = None
        self._look_ahead()

    @property
    def unread(self) -> int:
        return len(self.text) - self.held

    @property
    def free_run(self) -> int:
        """How many tokens the device may draw before the host has a say."""
        return (
            1
            if self.goes_singly
            else min(at for at in (self.end, *self._forced) if at > len(self.text)) - len(self.text)
        )

    @property
    def is_done(self) -> bool:
        """Nothing more will come, and all has been taken."""
        return self.has_ended and not self._untaken and self._error is None

    def take(self) -> list[Drawn]:
        """The tokens since the last call. Once there are none, it raises the error that ended it."""
        taken, self._untaken = self._untaken, []
        if not taken and (error := self._error):
            self._error = None
            raise error
        return taken

    def fail(self, error: Exception) -> None:
        self.has_ended, self._error = True, error

    def add(self, drawn: Sequence[Drawn]) -> None:
        """Those after a stop token are dropped."""
        for each in drawn:
            self.text.append(each.token)
            self._untaken.append(each)
            if each.token in self._stops:
                self.has_ended = True
                return
        self._look_ahead()

    def _look_ahead(self) -> None:
        if len(self.text) >= self.end:
            self.has_ended = True
        elif (token := self._forced.get(len(self.text))) is not None:
            is_scored = self.alternatives is not None
            self.add([Drawn(token, 0.0 if is_scored else None)])
        elif self._steer:
            try:
                filters = self._steer(self.text[self.prompt :])
                self.has_ended = filters is None
                self.rules = filters.rules(self.prompt) if filters else None
            except Exception as error:
                self.fail(error)
