"""The filters of logits, and min-p, beside a plain NumPy spelling of what transformers does."""

from dataclasses import replace

import numpy as np
import pytest

from clinfer.engine.model import Model
from clinfer.errors import InputError
from clinfer.generation import generator as generation
from clinfer.generation.decoder import find_decoder
from clinfer.generation.filters import Filters
from clinfer.generation.generator import Generator
from clinfer.generation.sampling import Sampling
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.filtering import FilterLogits
from clinfer.ir.layers import Network
from clinfer.ir.reference import evaluate_network
from clinfer.ir.tensor import allocate, constant
from clinfer.ops.generation import sample
from tests.support.decoders import VOCABULARY, decoder_model, reference_logits
from tests.support.kernels import engine_for, normal, softmax

PROFILES = ["cpu", "desktop"]


def filtered(logits, text, prompt, f):
    def follows(tokens):
        return len(tokens) == 1 or tuple(text[1 - len(tokens) :]) == tuple(tokens[:-1])

    scores, size = logits.copy(), f.no_repeat_ngram_size
    for tokens, bias in f.sequence_bias.items():
        scores[tokens[-1]] += bias if follows(tokens) else 0
    for token in set(text):
        scores[token] *= f.repetition_penalty if scores[token] < 0 else 1 / f.repetition_penalty
    words = [text[at : at + size] for at in range(len(text) - size + 1)] if size else []
    words += [word for word in f.bad_words_ids if word not in [(end,) for end in f.eos_token_ids]]
    banned = [word[-1] for word in words if follows(word)] + list(f.suppress_tokens)
    banned += f.eos_token_ids * (len(text) < f.min_length or len(text) - prompt < f.min_new_tokens)
    banned += f.begin_suppress_tokens * (len(text) == prompt)
    if f.allowed:
        bits = int.from_bytes(f.allowed, "little")
        banned += [token for token in range(len(scores)) if not bits >> token & 1]
    scores[banned] = -np.inf
    return scores


def random_filters(rng, common):
    def word():
        return tuple(rng.choice(common, rng.integers(1, 4)).tolist())

    return Filters(
        repetition_penalty=rng.choice([1, 0.7, 1.3]),
        no_repeat_ngram_size=rng.choice([0, 0, 1, 2, 4, 6, 10**6]),
        sequence_bias={word(): rng.normal(0, 5) for _ in range(rng.choice([1, 600]))},
        bad_words_ids=tuple(word() for _ in range(3)),
        suppress_tokens=(17, 4096),
        begin_suppress_tokens=word(),
        eos_token_ids=word(),
        **{rng.choice(["min_length", "min_new_tokens"]): int(rng.integers(0, 4))},
    )


@pytest.mark.parametrize("profile", PROFILES)
def test_every_logit(profile):
    rng, engine, count = np.random.default_rng(0), engine_for(profile), 5003
    common = [0, 5, 2047, 2048, 4095, 4500, count - 1]
    for length in (2, 700):
        shapes = {"logits": ((1, count), "f4"), "text": ((1, length), "i4"), "rules": ((1, 4000), "i4")}
        x, bits = {name: allocate(*spec) for name, spec in shapes.items()}, allocate((1, count), "i4")
        own, logit = ex.accumulator(ex.INT32), ex.load(x["logits"])
        layer = FilterLogits(
            output=bits.value,
            expr=own,
            logit=logit,
            texts=x["text"],
            length=ex.argument(length),
            rules=x["rules"],
        )
        network = Network((layer,), x, {"bits": bits})
        executable = engine.replay(engine.compile(network))
        for _ in range(25):
            filters, text = random_filters(rng, common), rng.choice(common, length).tolist()
            filters = replace(filters, allowed=rng.bytes(rng.choice([0, 600, 628])))  # one is short
            logits, prompt = normal(rng, count) * 4, max(length - int(rng.integers(3)), 1)
            logits[rng.choice(common, 2)] = 1e30, -np.inf
            rules = np.resize(filters.rules(prompt), 4000)
            feeds = {"logits": logits[None], "text": np.array([text], "i4"), "rules": rules[None]}
            expected = filtered(logits, text, prompt, filters)
            for results in (executable.run(feeds), evaluate_network(network, feeds)):
                np.testing.assert_allclose(results["bits"][0].view("f4"), expected, 1e-5, 1e-5)


def drawing(count):
    g, shapes = Builder(), {"logits": ((1, count), "f4"), "settings": ((1, 4), "f4"), "seed": ((1, 2), "i4")}
    inputs = {name: allocate(*spec) for name, spec in shapes.items()}
    token = sample(g, *inputs.values(), constant(7, np.int64), dtype="int32")
    return Network(tuple(g.layers), inputs, {"token": token})


@pytest.mark.parametrize("profile", ["cpu", pytest.param("desktop", marks=pytest.mark.slow)])
def test_min_p_comes_after_the_temperature_and_top_p(profile):
    logits, network, engine, draws = (
        normal(np.random.default_rng(0), 203),
        drawing(203),
        engine_for(profile),
        150,
    )
    executable = engine.replay(engine.compile(network))
    for temperature, top_k, top_p, min_p in (
        (0.5, 0, 1, 0.3),
        (2, 20, 0.6, 0.8),
        (1, 9, 0.5, 0.1),
        (1, 0, 1, 1),
    ):
        order = np.argsort(-logits)[: top_k or None]
        shares = softmax(logits[order].astype(float) / temperature)
        shares *= (np.cumsum(shares) - shares < top_p) & (shares >= min_p * shares[0])
        expected, seen = np.bincount(order, shares / shares.sum(), logits.size), np.zeros(logits.size)
        for seed in range(draws):
            settings = np.array([[temperature, top_k, top_p, min_p]], "f4")
            feeds = {"logits": logits[None], "settings": settings, "seed": np.array([[seed, 0]], "i4")}
            seen[token := executable.run(feeds)["token"].item()] += 1 / draws
            assert seed > 30 or token == evaluate_network(network, feeds)["token"].item()
        assert (abs(seen - expected) <= 4 * np.sqrt(expected / draws)).all()


def test_steps_that_run_ahead_see_the_tokens_before_them(monkeypatch):
    monkeypatch.setattr(generation, "PIECE", 8)
    monkeypatch.setattr(generation, "_BURST_SECONDS", 1000)
    source, prompt = decoder_model(), [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]

    def expected(filters, count):
        text = list(prompt)
        for _ in range(count):
            text.append(
                int(filtered(reference_logits(source, text)[0, -1], text, len(prompt), filters).argmax())
            )
        return text[len(prompt) :]

    with Model(source) as model:
        generator = Generator(model, find_decoder(model.outline))

        def generate(filters, count, start=prompt):
            return generator.generate(start, Sampling(filters=filters), count)

        plain = list(generate(Filters(), 40))
        few = {(token,): 30.0 for token in range(6)}
        for filters in (
            Filters(repetition_penalty=1.8),
            Filters(no_repeat_ngram_size=3, sequence_bias=few),
            Filters(bad_words_ids=(tuple(plain[4:7]),), sequence_bias={(prompt[-1], plain[0]): 0.1}),
            Filters(eos_token_ids=(7,), min_new_tokens=9, sequence_bias={(7,): 99.0}),
            Filters(begin_suppress_tokens=(plain[0],)),
        ):
            assert list(generate(filters, 40)) == expected(filters, 40) != plain
        assert list(generate(Filters(), 40)) == plain

        forced = Filters(forced_bos_token_id=1, forced_eos_token_id=8)
        assert list(generate(forced, 5)) == [*plain[:4], 8]
        free = next(generate(Filters(), 1, [3, 1]))
        assert list(generate(forced, 3, [3])) == [1, free, 8]
        assert list(generate(replace(forced, begin_suppress_tokens=(free,)), 3, [3]))[1] != free

        # A step that has no token left fails only when the reply gets there.
        scarce = Filters(no_repeat_ngram_size=1, suppress_tokens=tuple(range(11, VOCABULARY)))
        stream = generate(scarce, 20)
        assert {next(stream) for _ in range(4)} == {0, 7, 8, 10}
        with pytest.raises(InputError, match="forbid every token"):
            next(stream)
