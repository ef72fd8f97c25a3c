"""Gives each text slots of its own, in which its cache grows in one piece. It suits any decoder."""

from collections.abc import Mapping, Sequence

import numpy as np

from clinfer.generation.checkpoints import Checkpoints
from clinfer.generation.continuation import Continuation
from clinfer.generation.decoder import Cache, Decoder
from clinfer.generation.length_switches import LengthSwitches
from clinfer.runtime.devices import Device
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.state import StateSlots


class _Seat:
    """One text's cache. It is its own `Turn`."""

    def __init__(self, device: Device, in_place: Sequence[Cache], passed: Sequence[Cache]) -> None:
        self.state, self.checkpoints, self._passed = StateSlots(device), Checkpoints(in_place), passed
        self.room = self.reach = 0  # in tokens; and that of the text that the cache was computed for
        self.conditions: Mapping[str, RunTensor] | None = None  # that it was computed under
        self.text: Continuation
        self.forget()

    def forget(self) -> None:
        self.held: list[int] = []  # the tokens that the cache stands for
        self.beyond = 0  # further ones, which were read after a stop token
        self._pasts: dict[str, object] = {
            c.past.name: np.zeros(c.empty_shape, c.past.dtype) for c in self._passed
        }

    def shared(self, text: Continuation) -> int:
        """At least one token must be left to run."""
        count = min(len(self.held), len(text.text) - 1) * (text.conditions is self.conditions)
        if self.held[:count] == text.text[:count]:
            return count
        return next(at for at, (old, new) in enumerate(zip(self.held, text.text)) if old != new)

    def feeds(self, past: int, tokens: int) -> dict[str, object]:
        self.beyond += tokens
        return {**self._pasts, **self.checkpoints.advance(past, tokens)}

    def keep(self, presents: Sequence[RunTensor]) -> None:
        self._pasts = dict(zip(self._pasts, presents))

    def end(self, has_failed: bool) -> None:
        if has_failed:
            self.forget()
            return
        new = self.text.text[len(self.held) : self.text.held]
        self.held += new
        self.beyond -= len(new)


class PrivateCache:
    is_paged = False

    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        in_place: Sequence[Cache],
        switches: LengthSwitches,
        seats: int,
        capacity: int,
        kept: int,
    ) -> None:
        """Idle seats keep their texts until all together have room for `kept` tokens."""
        self._device, self._decoder, self.in_place, self._switches = device, decoder, in_place, switches
        self._passed = [cache for cache in decoder.caches if cache not in in_place]
        self._seats, self.capacity, self._kept = seats, capacity, kept
        # A merged export's first branch knows no past, and its second may assume one token.
        self._takes_whole_prompts = decoder.branch is not None or not decoder.caches
        self.idle: list[_Seat] = []  # the least recently used first
        self._taken: dict[Continuation, _Seat] = {}

    @property
    def tokens_held(self) -> int:
        return sum(seat.room for seat in self._taken.values())

    @property
    def _room(self) -> int:
        return self.tokens_held + sum(seat.room for seat in self.idle)

    def _seat_for(self, text: Continuation) -> _Seat:
        best = max(self.idle, key=lambda seat: seat.shared(text), default=None)
        if best is None or 2 * best.shared(text) < len(best.held):  # which may be of more use to another
            if best is None or (len(self.idle) + len(self._taken) < self._seats and self._room < self._kept):
                return _Seat(self._device, self.in_place, self._passed)
            best = self.idle[0]
        self.idle.remove(best)
        return best

    def admit(self, text: Continuation, running: Sequence[Continuation]) -> bool:
        if self.tokens_held + len(text.text) > self.capacity:
            return False
        seat = self._taken[text] = self._seat_for(text)
        if self.tokens_held > self.capacity:
            seat = self._taken[text] = _Seat(self._device, self.in_place, self._passed)
        seat.text = text
        self.align(text)
        return self.reserve(text, len(text.text))

    def align(self, text: Continuation) -> None:
        seat, length = self._taken[text], len(text.text)
        # Where every length has its own way, transformers keeps the cache throughout a reply.
        reach = self._switches.reach(text.prompt if self._switches.is_gradual else length)
        whole = len(seat.held) + seat.beyond
        shared = seat.checkpoints.go_back(whole, seat.shared(text) * (reach == seat.reach))
        can_go_on = length - shared == 1 or not self._takes_whole_prompts
        if not (shared and can_go_on and self._decoder.caches) or (self._passed and shared < whole):
            seat.forget()
        del seat.held[shared:]
        text.held, seat.beyond, seat.reach, seat.conditions = len(seat.held), 0, reach, text.conditions

    def reach(self, text: Continuation, end: int) -> int:
        length = len(text.text)
        if text.unread > 1:
            if self._takes_whole_prompts or self._decoder.takes_one_token:
                return length if self._takes_whole_prompts else text.held + 1
            # The first piece goes past the model's last switch, so that every token is computed in one way.
            return min(max(end, self._taken[text].reach), length)
        if self._passed or not self._decoder.caches:  # their tensors cannot be taken back to a stop token
            return length
        return min([end, *(limit for limit in self._switches.limits if limit >= length)])

    def reserve(self, text: Continuation, end: int) -> bool:
        seat = self._taken[text]
        more = max(end - seat.room, 0)
        if self.tokens_held + more > self.capacity:
            return False
        seat.room += more
        while self._room > self.capacity:
            del self.idle[0]
        return True

    def turn(self, texts: Sequence[Continuation]) -> _Seat:
        return self._taken[texts[0]]

    def release(self, text: Continuation) -> None:
        self.idle.append(seat := self._taken.pop(text))
        del seat.text
