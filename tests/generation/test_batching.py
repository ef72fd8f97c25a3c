"""Many texts at once: each gets the logits that ONNX Runtime gives it alone."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks.decoder_graphs import Llama, save_decoder
from clinfer.engine.model import Model
from clinfer.errors import InputError
from clinfer.generation import generator as generation
from clinfer.generation.continuation import Continuation
from clinfer.generation.decoder import find_decoder
from clinfer.generation.filters import Filters
from clinfer.generation.generator import Generator
from clinfer.generation.pages import PAGE, Pages
from clinfer.generation.sampling import Sampling
from clinfer.plan.plan import STATE
from tests.generation.test_filters import filtered
from tests.support.decoders import VOCABULARY, decoder_model
from tests.support.kernels import PROFILES, engine_for

TINY = Llama(2, 64, heads=4, kv_heads=2, head_size=32, hidden=64, vocabulary=211, context=300, window=6)
MODELS = {
    "builder": (TINY, "builder", 4),
    "concat": (TINY, "concat", 0),
    "attention": (TINY, "attention", 0),
    "no shared heads": (replace(TINY, kv_heads=4, head_size=24), "concat", 0),
    "window and state": (replace(TINY, mixers=("window", "conv")), "builder", 0),
    "sinks and experts": (replace(TINY, mixers=("window", "full"), has_sinks=True, experts=64), "builder", 4),
    "linear attention": (replace(TINY, mixers=("delta", "full")), "builder", 0),
    "wide heads": (replace(TINY, head_size=256), "builder", 0),
    "bytes": (replace(TINY, has_byte_cache=True), "builder", 0),
}
GREEDY = Sampling()


class Served:
    def __init__(self, path, profile=None, seats=5, cache_tokens=None, **options):
        self.model = Model(path, **options)
        self.model.engine.info = replace(self.model.engine.info, **PROFILES.get(profile, {}))
        self.decoder, self.reference = find_decoder(self.model.outline), onnxruntime.InferenceSession(path)
        self.reopen(seats, cache_tokens)

    def reopen(self, seats=5, cache_tokens=None):
        self.generator = Generator(self.model, self.decoder, seats=seats, cache_tokens=cache_tokens)
        return self.generator

    def logits(self, text):
        ids = np.array([text])
        feeds = {c.past.name: np.zeros(c.empty_shape, c.past.dtype) for c in self.decoder.caches}
        feeds |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        feeds |= {"position_ids": np.arange(len(text))[None]} if self.decoder.positions else {}
        return self.reference.run(["logits"], feeds)[0][0].astype(np.float64)

    def check(self, text, sampling, slack):
        drawn = text.take()
        assert [x.token for x in drawn] == text.text[text.prompt :]
        for at, (each, logits) in enumerate(
            zip(drawn, self.logits(text.text)[text.prompt - 1 :]), text.prompt
        ):
            chances = logits - np.logaddexp.reduce(logits)
            if not sampling.temperature:
                scores = filtered(logits.astype("f4"), text.text[:at], text.prompt, sampling.filters)
                assert scores[each.token] >= scores.max() - slack
            if text.alternatives:
                tokens, values = zip(*each.alternatives)
                assert len(tokens) == text.alternatives
                np.testing.assert_allclose([each.logprob, *values], chances[[each.token, *tokens]], 0, slack)
                np.testing.assert_allclose(values, np.sort(chances)[::-1][: len(tokens)], 0, slack)

    def run_a_mix(self, seed, count, slack, longest=150, vocabulary=211, kinds=3):
        """Requests arrive and leave at random steps, and many start alike."""
        rng, generator, texts = np.random.default_rng(seed), self.generator, {}
        stems = [rng.integers(vocabulary, size=longest).tolist() for _ in range(3)]
        while len(texts) < count or generator.is_busy:
            for _ in range(min(rng.choice([0, 0, 1, 4]), count - len(texts))):
                stem = stems[rng.integers(len(stems))][: rng.integers(longest // 2 + 10)]
                prompt = stem + rng.integers(vocabulary, size=rng.choice([1, 1, 9])).tolist()
                kind, most = rng.integers(kinds), int(rng.integers(1, longest // 2))
                sampling = Sampling(filters=Filters(repetition_penalty=1.7)) if kind == 2 else GREEDY
                stops, alternatives = rng.integers(vocabulary, size=1).tolist(), 5 if kind == 1 else None
                text = Continuation(prompt, sampling, most, stops=stops, alternatives=alternatives)
                texts[text], stems[0] = sampling, text.text  # a later turn may go on from its reply
                generator.submit(text)
            # In place of those that the clock gives.
            generator._burst, generator._piece = int(rng.choice([1, 5, 32])), int(rng.choice([32, 512]))
            generator.step()
            if texts and rng.random() < 0.1:
                generator.cancel([*texts][rng.integers(len(texts))])
        for text, sampling in texts.items():
            self.check(text, sampling, slack)
        assert generator.usage.tokens_held == 0
        return generator.usage


def served(folder, name, profile=None, **options):
    shape, style, bits = MODELS[name]
    if shape.experts and options.get("precision") == "fp16":  # rounding would decide close routes
        shape = replace(shape, experts=shape.chosen)
    return Served(save_decoder(folder / "model.onnx", shape, style, bits=bits), profile, **options)


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return served(tmp_path_factory.mktemp("builder"), "builder", disable="megakernel")


def finish(generator, *texts):
    for text in texts:
        generator.submit(text)
    while generator.is_busy:
        generator.step()
    return [text.text[text.prompt :] for text in texts]


def test_a_mix_in_a_cache_that_is_too_small(builder):
    builder.reopen(cache_tokens=7 * PAGE)
    usage = builder.run_a_mix(0, 60, 1e-4)
    assert usage.preemptions and usage.tokens_reused and not builder.generator.objection
    plan = max(builder.generator._stepper.runner.segments, key=lambda x: x.last_used).segment.plan
    assert {"WriteRows", "Attention"} <= {layer.kind for layer in plan.layers}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profile", "precision"), [(None, "fp32"), (None, "fp16"), ("desktop", "fp32"), ("mobile", "fp16")]
)
@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_decoder(tmp_path, name, profile, precision):
    model = served(tmp_path, name, profile, precision=precision)
    slack = 0.08 if precision == "fp16" or name == "bytes" else 1e-4
    assert not model.generator.objection
    assert model.run_a_mix(1, 40, slack).tokens_reused
    model.reopen(cache_tokens=6 * PAGE)
    assert model.run_a_mix(2, 40, slack).preemptions


def test_many_texts_in_one_megakernel_on_tensor_cores(tmp_path):
    engine_for("nvidia")
    model = served(tmp_path, "builder", seats=24, precision="fp16", background=False, awaits_megakernels=True)
    for count in (3, 12, 24):
        texts = [Continuation([n] * (1 + 3 * n), GREEDY, 60, alternatives=5) for n in range(count)]
        finish(model.generator, *texts)
        for text in texts:
            model.check(text, GREEDY, 0.08)
    plans = [loaded.segment.plan for loaded in model.generator._stepper.runner.segments]
    assert any("matvec_tensor" in {layer.kernel for layer in plan.layers} for plan in plans)


@pytest.mark.slow
def test_an_overflow_among_many_texts_is_cured(tmp_path):
    """The first layer's values are far beyond the halves' range, and its next product scales them back."""
    proto = onnx.load(path := save_decoder(tmp_path / "model.onnx", TINY, "concat"))
    weights = {x.name: x for x in proto.graph.initializer}
    products = [
        weights[x.input[1]] for x in proto.graph.node if x.op_type == "MatMul" and x.input[1] in weights
    ]
    for tensor, factor in zip(products[2:4], (2.0**17, 2.0**-17)):
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * factor, tensor.name)
        )
    onnx.save(proto, path)
    model = Served(path, precision="fp16", disable="megakernel")
    model.run_a_mix(0, 12, 0.08, kinds=2)
    assert STATE in model.model.widened.names and not model.generator.objection


def test_a_model_that_padding_misleads_takes_turns(tmp_path):
    """Its causal mask compares a key's column with the query's position."""
    (path := tmp_path / "model.onnx").write_bytes(decoder_model())
    model = Served(path, cache_tokens=120, disable="megakernel")
    assert model.generator.objection == "padding a text changes its logits"
    assert model.run_a_mix(3, 30, 1e-3, 70, VOCABULARY, kinds=2).tokens_reused


def fix_the_batch(graph):
    graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1


def quantise_the_logits(graph):
    graph.node[-1].output[0] = "exact"
    graph.node.append(onnx.helper.make_node("DynamicQuantizeLinear", ["exact"], [*"abc"]))
    graph.node.append(onnx.helper.make_node("DequantizeLinear", [*"abc"], ["logits"]))


@pytest.mark.parametrize(
    ("change", "objection"), [(fix_the_batch, "fixed batch"), (quantise_the_logits, "one scale")]
)
def test_what_may_mix_texts_is_not_batched(tmp_path, change, objection):
    change((model := onnx.load_from_string(decoder_model())).graph)
    onnx.save(model, tmp_path / "model.onnx")
    assert objection in Served(tmp_path / "model.onnx").generator.objection


def test_a_shared_prefix_is_read_once(builder):
    generator, prefix = builder.reopen(), [*range(4 * PAGE)]
    finish(generator, *(Continuation([*prefix, n, n], GREEDY, 3) for n in range(5)))
    assert generator.usage.tokens_read == len(prefix) + 5 * 2


def test_a_long_prompt_holds_up_no_reply(builder, monkeypatch):
    monkeypatch.setattr(generation, "PIECE", 32)
    generator, reply, long, short = (
        builder.reopen(),
        *(Continuation([length] * length, GREEDY, most) for length, most in ((3, 290), (200, 1), (4, 1))),
    )
    for text in (reply, long, short):
        generator.submit(text)
        generator.step()
    assert short.has_ended and not long.has_ended
    while not long.has_ended:
        assert reply.take()
        generator.step()
    generator.cancel(reply)
    assert generator.usage.tokens_held == 0


def test_a_seeded_reply_is_the_same_among_others(builder):
    def texts():
        return [Continuation([n] * (3 + 7 * n), Sampling(0.9, 20, 0.9, seed=n), 20) for n in range(4)]

    generator = builder.reopen()
    alone = [finish(generator, text)[0] for text in texts()]
    assert finish(generator, *texts()) == alone != finish(generator, Continuation([0] * 3, GREEDY, 20)) * 4


def test_a_bad_request_fails_alone(builder):
    def steer(new):
        return Filters(allowed=bytes(28)) if len(new) == 2 else Filters()

    good, beyond = Continuation([1, 2], GREEDY, 30, alternatives=1), Continuation([3] * 297, GREEDY, 30)
    bad = [Continuation([4, 999], GREEDY, 9), Continuation([4], GREEDY, 9, steer=steer), beyond]
    replies = finish(builder.reopen(), *bad, good)
    assert [len(reply) for reply in replies] == [0, 2, 4, 30]
    builder.check(good, GREEDY, 1e-4)
    for text, cause in zip(bad, ("index", "forbid every token", "ends the context")):
        with pytest.raises(InputError, match=cause):
            text.take(), text.take()
    with pytest.raises(InputError, match="the cache holds 64"):
        builder.reopen(cache_tokens=64).submit(Continuation([1] * 60, GREEDY, 5))


def test_pages_never_stand_for_another_text():
    rng, pages, contents, running = np.random.default_rng(0), Pages(24, 16), {}, []
    stems, hits = rng.integers(2, size=(4, 6 * PAGE)).tolist(), 0
    for _ in range(3000):
        text = stems[rng.integers(4)][: PAGE * rng.integers(5)] + rng.integers(2, size=PAGE + 3).tolist()
        while running and (pages.available < 7 or rng.random() < 0.4):
            pages.release(running.pop(rng.integers(len(running))))
        own = [pages.use(page) for page in [*pages.prefix(text)]]
        hits += len(own)
        for end in range((len(own) + 1) * PAGE, len(text), PAGE):
            contents[(page := pages.take()).number] = text[:end]
            own.append(pages.share(page, own[-1] if own else None, text[end - PAGE : end]))
        running.append(own)
        assert [contents[page.number] for page in own] == [text[: PAGE * (n + 1)] for n in range(len(own))]
        assert pages.in_use == len({page for own in running for page in own}) <= pages.size <= 24
    assert hits > 1000
