"""What a text's own tokens and length say about its next one, with the meanings that transformers has."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import inf

import numpy as np

from clinfer.ir.tensor import Array

Tokens = tuple[int, ...]
_MASK = -1  # as in ir/filtering.py, which a warm start does not import
_ENDLESS = 2**31 - 1
NO_RULES = np.array([1, 0, 0], np.float32).view(np.int32)  # a penalty of 1, no n-grams and no biases


@dataclass(frozen=True)
class Filters:
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    sequence_bias: Mapping[Tokens, float] = field(default_factory=dict)  # of the last token, after the others
    bad_words_ids: tuple[Tokens, ...] = ()
    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()
    eos_token_ids: Tokens = ()  # which the least lengths hold back
    min_length: int = 0
    min_new_tokens: int = 0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    allowed: bytes | None = None  # a bit for each token, in words of 32

    def forced(self, end: int) -> dict[int, int]:
        """By their places in a text that stops at `end` tokens."""
        places = {1: self.forced_bos_token_id}, {end - 1: self.forced_eos_token_id}
        return {at: token for place in places for at, token in place.items() if token is not None}

    def _biases(self, prompt: int) -> Iterator[tuple[Tokens, float, int, int]]:
        """Each with the range of the text's lengths at which it counts."""
        yield from ((tokens, bias, 0, _ENDLESS) for tokens, bias in self.sequence_bias.items())
        words = [word for word in self.bad_words_ids if len(word) > 1 or word[0] not in self.eos_token_ids]
        yield from ((word, -inf, 0, _ENDLESS) for word in words)
        begin = prompt + (prompt == 1 and self.forced_bos_token_id is not None)
        least = min(prompt + self.min_new_tokens if self.min_new_tokens else self.min_length, _ENDLESS)
        for tokens, since, until in (
            (self.suppress_tokens, 0, _ENDLESS),
            (self.begin_suppress_tokens, begin, begin + 1),
            (self.eos_token_ids if least > prompt else (), 0, least),
        ):
            yield from (((token,), -inf, since, until) for token in tokens)

    def rules(self, prompt: int) -> Array | None:
        """For the FilterLogits layer, after a prompt of this length. None if it would change nothing."""
        biases = sorted(self._biases(prompt), key=lambda entry: entry[0][-1])
        if not (biases or self.repetition_penalty != 1 or self.no_repeat_ngram_size or self.allowed):
            return None
        mask = np.frombuffer(self.allowed or b"", "<i4")
        count = len(biases) + bool(self.allowed)
        words = [_bits(self.repetition_penalty), min(self.no_repeat_ngram_size, _ENDLESS), count]
        words += [_MASK, 0, 0, 0, 0, len(mask)] if self.allowed else []
        prefixes: list[int] = []
        for (*prefix, token), bias, since, until in biases:
            words += [token, _bits(bias), since, until, len(mask) + len(prefixes), len(prefix)]
            prefixes += prefix
        return np.concatenate([np.array(words, np.int32), mask, np.array(prefixes, np.int32)])


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))
