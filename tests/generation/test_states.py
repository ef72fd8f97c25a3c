"""Generating with rings, 8-bit caches, states of fixed size and experts gives ONNX Runtime's tokens."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from benchmarks.decoder_graphs import Llama, save_decoder
from clinfer.generation import generator as generation
from clinfer.generation.checkpoints import Checkpoints
from clinfer.generation.decode_step import VERSIONS
from clinfer.generation.decoder import SPARE_ROWS, Cache, find_decoder
from clinfer.loader import load_graph
from clinfer.runtime import state
from clinfer.tools.inputs.decoders import decoder_shapes
from tests.generation.test_generation import GREEDY, open_generator

TINY = Llama(2, 64, heads=4, kv_heads=2, head_size=32, hidden=64, vocabulary=211, context=600, window=6)
SHAPES = {
    "ring and state": replace(TINY, mixers=("window", "delta"), has_sinks=True),
    "small": replace(TINY, mixers=("window", "conv"), has_sinks=True),
    "ring": replace(TINY, mixers=("window", "full")),
    "sinks": replace(TINY, mixers=("window", "full"), has_sinks=True, experts=64, chosen=2),
    "wide heads": replace(TINY, mixers=("window", "full"), head_size=256),
    "bytes": replace(TINY, mixers=("window", "full"), has_byte_cache=True),
    "convolution": replace(TINY, mixers=("conv", "full"), experts=64, chooses_itself=True),
}
PROMPT = np.random.default_rng(0).integers(0, 211, 51).tolist()


def assert_greedy(path, prompt, tokens, slack=1e-4):
    """ONNX Runtime reads the whole text at once."""
    text = np.array([prompt + tokens])
    feeds = {
        c.past.name: np.zeros(c.empty_shape, c.past.dtype) for c in find_decoder(load_graph(path)).caches
    }
    feeds |= {"input_ids": text, "attention_mask": np.ones_like(text)}
    logits = onnxruntime.InferenceSession(path).run(["logits"], feeds)[0][0, len(prompt) - 1 : -1]
    assert (logits[range(len(tokens)), tokens] >= logits.max(1) - slack).all()


def cases():
    for name in SHAPES:
        for profile, precision in ((None, "fp32"), (None, "fp16"), ("desktop", "fp32")):
            is_quick = (name, profile, precision) == ("small", None, "fp32")
            yield pytest.param(name, profile, precision, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "profile", "precision"), [*cases()])
def test_a_conversation(tmp_path, monkeypatch, name, profile, precision):
    monkeypatch.setattr(generation, "PIECE", 17)
    monkeypatch.setattr(generation, "_BURST_SECONDS", 1e6)
    monkeypatch.setattr(state, "_LEAST_ROOM", 1)
    path = save_decoder(tmp_path / "model.onnx", SHAPES[name], "builder")
    slack = 0.05 if precision == "fp16" or name == "bytes" else 1e-4
    _, generator = open_generator(
        path, profile, precision=precision, disable=["megakernel"] * (name == "small")
    )
    reply = list(generator.generate(PROMPT, GREEDY, 200))
    assert_greedy(path, PROMPT, reply, slack)
    assert generator.plans <= 4 and generator.is_in_place and len(set(reply)) > 5
    if SHAPES[name].mixers[0] == "window":
        row = SHAPES[name].kv_heads * SHAPES[name].head_size * (1 if name == "bytes" else 4)
        assert (
            generator._cache.idle[0].state.slots["past_key_values.0.key"].capacity
            <= 2 * (6 + SPARE_ROWS) * row
        )

    # A stop token within the last burst, and then an edit far before it.
    for kept, earliest in ((197, len(PROMPT) + 160), (20, 0)):
        reused = generator.usage.tokens_reused
        text = [*PROMPT, *reply[:kept], 5, 6, 7]
        assert_greedy(path, text, list(generator.generate(text, GREEDY, 40)), slack)
        assert generator.usage.tokens_reused - reused >= earliest


def test_checkpoints_stand_for_the_text_that_they_claim():
    rng, ring = np.random.default_rng(0), 5 + SPARE_ROWS
    checkpoints = Checkpoints([Cache(None, "", (), None), Cache(None, "", (), 2, ring)])
    versions, rows, text, reused = {}, {}, [], 0
    for _ in range(2000):
        wanted = max(len(text) - rng.choice([0, 0, 1, 5, 20, 50]), 0)
        text = text[: checkpoints.go_back(len(text), wanted)]
        reused += 0 < len(text) < wanted
        for tokens in rng.choice([1, 1, 1, 9], rng.integers(1, 12)):
            read, written = checkpoints.advance(len(text), tokens)[VERSIONS]
            assert read != written and (not text or versions[read] == text)
            assert all(rows[at % ring] == text[at] for at in range(max(len(text) - 4, 0), len(text)))
            for token in rng.random(tokens):
                rows[len(text) % ring] = token
                text.append(token)
            versions[written] = [*text]
    assert reused > 100


def test_made_up_inputs_give_a_sliding_buffer_its_window(tmp_path):
    graph = load_graph(save_decoder(tmp_path / "model.onnx", SHAPES["ring"], "builder"))
    shapes, _ = decoder_shapes(graph, find_decoder(graph), {}, {"past_sequence_length": 20})
    assert [shapes[f"past_key_values.{layer}.key"][2] for layer in range(2)] == [6, 20]
