"""Tries whether a decoder gives a text the same logits when it is padded, which its graph does not tell."""

from collections.abc import Callable

import numpy as np

from clinfer.generation.continuation import MOST_ALTERNATIVES, Continuation
from clinfer.generation.key_cache import KeyCache
from clinfer.generation.sampling import Sampling
from clinfer.generation.stepper import Stepper

_SHORT, _LONG = 6, 27  # tokens


def change_by_padding(stepper: Stepper, new_cache: Callable[[], KeyCache], vocabulary: int) -> float:
    """The largest change among a text's best log-probabilities, from an equal neighbour to a longer one."""
    rng, chances = np.random.default_rng(0), []
    own = rng.integers(vocabulary, size=_SHORT).tolist()
    for length in (_SHORT, _LONG):
        cache, prompts = new_cache(), (own, rng.integers(vocabulary, size=length).tolist())
        texts = [Continuation(prompt, Sampling(), 1, alternatives=MOST_ALTERNATIVES) for prompt in prompts]
        for text in texts:
            cache.admit(text, [])
            stepper.advance(cache, [text], text.unread - 1)
        stepper.advance(cache, texts, 1)
        chances.append([chance for _, chance in texts[0].take()[0].alternatives])
    return float(np.ptp(chances, axis=0).max())
