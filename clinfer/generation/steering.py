"""Filters that change from token to token: those of a grammar, and OpenAI's two penalties."""

from collections import Counter
from dataclasses import replace

from clinfer.generation.filters import Filters
from clinfer.generation.json_schema import Guide


class Steering:
    """The `steer` of one continuation."""

    def __init__(self, filters: Filters, guide: Guide | None, presence: float, frequency: float) -> None:
        if guide:  # it says how the reply starts and ends, so the folder's settings for that do not count
            filters = replace(
                filters,
                begin_suppress_tokens=(),
                min_length=0,
                min_new_tokens=0,
                forced_bos_token_id=None,
                forced_eos_token_id=None,
            )
        self.filters, self._guide = filters, guide
        self._presence, self._frequency = presence, frequency

    def __call__(self, new: list[int]) -> Filters | None:
        if self._guide and self._guide.is_complete_after(new):
            return None
        biases = dict(self.filters.sequence_bias)
        for token, count in Counter(new if self._presence or self._frequency else ()).items():
            biases[token,] = biases.get((token,), 0) - self._presence - count * self._frequency
        allowed = self._guide.allowed() if self._guide else None
        return replace(self.filters, sequence_bias=biases, allowed=allowed)
