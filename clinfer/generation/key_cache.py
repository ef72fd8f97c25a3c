"""What a `Generator` asks of the memory in which its texts' keys and values lie."""

from collections.abc import Sequence
from math import prod
from typing import Protocol

from clinfer.engine.model import Model
from clinfer.errors import InputError
from clinfer.generation.continuation import Continuation
from clinfer.generation.decoder import Cache, Decoder
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.state import StateSlots

KEPT_TOKENS = 16384  # by default a cache grows beyond so many only for texts that are running
_VERSIONS_OF_A_SEAT = 5  # of the fixed states: three in turn, and two that a prefix may start from


class Turn(Protocol):
    """The cache's part in one burst of steps."""

    state: StateSlots

    def feeds(self, past: int, tokens: int) -> dict[str, object]:
        """For the next step, which reads so many `tokens` after the longest `past`."""

    def keep(self, presents: Sequence[RunTensor]) -> None:
        """That step's caches that do not grow in place."""

    def end(self, has_failed: bool) -> None:
        """The texts have their new tokens, and `held` has moved on, unless it failed."""


class KeyCache(Protocol):
    in_place: Sequence[Cache]
    is_paged: bool  # or else a step takes one text
    capacity: int  # in tokens

    @property
    def tokens_held(self) -> int:
        """For the texts that are admitted."""

    def admit(self, text: Continuation, running: Sequence[Continuation]) -> bool:
        """Takes room for the whole text, and sets what is `held` of it. False if it must wait."""

    def align(self, text: Continuation) -> None:
        """Before each step. It may lower `held`."""

    def reach(self, text: Continuation, end: int) -> int:
        """How much it should hold after a burst that would like to get to `end`."""

    def reserve(self, text: Continuation, end: int) -> bool: ...

    def turn(self, texts: Sequence[Continuation]) -> Turn: ...

    def release(self, text: Continuation) -> None:
        """What it held may serve later texts."""


def room_for(model: Model, decoder: Decoder, seats: int, wanted: int | None) -> tuple[int, int]:
    """The most texts, and the most tokens of them all, that the device has room for."""
    info, is_half = model.engine.info, model.config.precision == "fp16"
    spare = info.global_memory - sum(array.nbytes for array in model.outline.initializers.values())
    budget, widths, token_bytes, seat_bytes = spare // (4 if info.unified_memory else 2), [1], 1, 1
    for cache in decoder.caches:
        width = prod(size for axis, size in enumerate(cache.empty_shape) if axis != cache.axis)
        if cache.axis is None:
            seat_bytes += 4 * width * _VERSIONS_OF_A_SEAT
        else:
            assert cache.past.dtype is not None
            widths.append(width)
            token_bytes += width * min(cache.past.dtype.itemsize, 2 if is_half else 4)
    seats = max(min(seats, min(budget // 2, info.max_allocation) // seat_bytes), 1)
    addressable = min(info.max_allocation // 4, 1 << 30) // max(widths)
    if wanted is None:
        return seats, max(min((budget - seats * seat_bytes) // token_bytes, addressable), 1024)
    if not 0 < wanted <= (most := min((spare - seats * seat_bytes) // token_bytes, addressable)):
        raise InputError(f"{info.name} has room for a cache of 1 to {most:,} tokens, not {wanted:,}")
    return seats, wanted
