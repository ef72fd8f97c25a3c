"""Guessed tokens leave a reply as it would have been."""

from dataclasses import replace

import numpy as np
import pytest

from clinfer.generation.filters import Filters
from clinfer.generation.generator import Generator
from clinfer.generation.guessing import GuessCosts, Guesser
from clinfer.generation.sampling import Sampling
from tests.generation.test_batching import served

PROMPT = np.random.default_rng(0).integers(211, size=40).tolist()
FEW_TOKENS = Filters(sequence_bias={(token,): 5.0 for token in (3, 4, 5)}, repetition_penalty=1.1)
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "profile", "seats"),
    [
        ("builder", None, 1),
        *(pytest.param(name, None, 1, marks=SLOW) for name in ("concat", "sinks and experts", "wide heads")),
        pytest.param("attention", "desktop", 1, marks=SLOW),
        pytest.param("builder", None, 3, marks=SLOW),
    ],
)
def test_the_same_tokens(tmp_path, monkeypatch, name, profile, seats):
    model = served(tmp_path, name, profile, seats=1, disable="megakernel")
    guessing, rng = Generator(model.model, model.decoder, seats=seats, guesses=True), np.random.default_rng(0)
    for sampling in (Sampling(), Sampling(0.8, seed=5, filters=FEW_TOKENS)):
        expected = list(model.generator.generate(PROMPT, sampling, 150))

        def partly_right(guesser, most, whole=PROMPT + expected):
            guess = whole[len(guesser._text) :][: min(most, rng.integers(16))]
            return [token if rng.random() < 0.8 else 3 for token in guess]

        with monkeypatch.context() as patch:
            patch.setattr(Guesser, "guess", partly_right)
            guessed = guessing.usage.tokens_guessed
            assert list(guessing.generate(PROMPT, sampling, 150)) == expected
            assert guessing.usage.tokens_guessed > guessed + 60
        assert list(guessing.generate(PROMPT, sampling, 150)) == expected
    has_ring = name == "sinks and experts"  # which cannot go back a whole reply
    assert (guessing.usage.tokens_read < 3 * len(PROMPT)) != has_ring


def cost_of(whole, start, costs):
    """In steps of one token, for a model that is bound to write `whole`."""
    text, cost = whole[:start], 0.0
    guesser = Guesser(text, costs)
    while len(text) < len(whole):
        guess = guesser.guess(len(whole) - len(text) - 1)
        gained = 1 + next(
            (at for at, token in enumerate(guess) if token != whole[len(text) + at]), len(guess)
        )
        text += whole[len(text) : len(text) + gained]
        cost += costs.step + costs.token * len(guess) if guess else 1
        if guess:
            guesser.learn(len(guess), gained)
    return cost / (len(whole) - start)


@pytest.mark.parametrize("costs", [cheap := GuessCosts(1.1, 0.1, False, 2), replace(cheap, token=0.35)])
def test_copies_are_guessed_and_failures_make_it_back_off(costs):
    rng = np.random.default_rng(0)
    passage = rng.integers(1000, size=200).tolist()
    edited = [token if rng.random() < 0.95 else 1000 for token in passage]
    assert cost_of(passage + edited, 200, costs) < 0.75
    assert cost_of(rng.integers(12, size=1000).tolist(), 20, costs) < 1.02
