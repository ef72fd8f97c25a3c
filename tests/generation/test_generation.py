"""Generating with a cache that grows in place gives the tokens of a plain loop over ONNX Runtime."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from ml_dtypes import bfloat16

from benchmarks.decoder_graphs import STYLES, Llama, save_decoder
from benchmarks.shape_programs import decoding_steps
from clinfer.engine.model import Model
from clinfer.errors import InputError
from clinfer.generation import generator as generation
from clinfer.generation.decoder import find_decoder
from clinfer.generation.generator import Generator
from clinfer.generation.sampling import Sampling
from clinfer.runtime import state
from tests.support.kernels import PROFILES

TINY = Llama(layers=2, width=128, heads=6, kv_heads=2, head_size=32, hidden=192, vocabulary=211, context=600)
PROMPT = np.random.default_rng(0).integers(0, 211, 21).tolist()
GREEDY = Sampling()


def open_generator(path, profile=None, **options):
    model = Model(path, **options)
    model.engine.info = replace(model.engine.info, **PROFILES.get(profile, {}))
    return model, Generator(model, find_decoder(model.outline))


def assert_greedy(path, prompt, tokens, slack=1e-4):
    """Each token is the best by ONNX Runtime's logits, or as good within rounding."""
    steps = decoding_steps(onnxruntime.InferenceSession(path), prompt)
    logits = next(steps)
    for token in tokens:
        assert logits[token] >= logits.max() - slack
        logits = steps.send(token)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(generation, "PIECE", 8)
    monkeypatch.setattr(state, "_LEAST_ROOM", 1)


@pytest.mark.parametrize(("style", "bits"), [("builder", 4), ("concat", 0), ("attention", 0)])
def test_tokens_plans_and_launches(tmp_path, small_pieces, style, bits):
    path = save_decoder(tmp_path / "model.onnx", TINY, style, bits=bits)
    model, generator = open_generator(path)
    stream = generator.generate(PROMPT, GREEDY, 300)
    tokens, plans = [next(stream), next(stream)], generator.plans
    tokens += stream
    assert len(tokens) == 300 and len(set(tokens)) > 10
    assert_greedy(path, PROMPT, tokens)
    assert generator.is_in_place and generator.plans == plans and not model.report()["host_nodes"]
    plan = max(generator._stepper.runner.segments, key=lambda step: step.last_used).segment.plan
    attentions = [at for at, launch in enumerate(plan.launches) if launch.kernel.startswith("attention")]
    assert attentions[1] - attentions[0] == 6
    weights = sum(block.memory.capacity for block in set(model.engine.weights.values()))
    assert weights < 1.15 * path.with_suffix(".data").stat().st_size

    # Another text takes over the start that it shares with the last.
    other = [*PROMPT, *tokens[:30], 5, 6, 7]
    assert_greedy(path, other, list(generator.generate(other, GREEDY, 5)))
    sampled = [list(generator.generate(PROMPT, Sampling(1.0, 50, 0.9, seed), 12)) for seed in (1, 2, 1)]
    assert sampled[0] == sampled[2] != sampled[1]


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("dtype", "bits"), [(np.float32, 0), (np.float16, 0), (np.float16, 4), (np.float32, 8)]
)
@pytest.mark.parametrize(
    ("profile", "mem", "precision"),
    [
        (None, "buffer", "fp32"),
        (None, "buffer", "fp16"),
        (None, "image", "fp32"),
        ("desktop", "image", "fp16"),
        ("mobile", "buffer", "fp32"),
    ],
)
def test_every_style_type_and_storage(tmp_path, style, dtype, bits, profile, mem, precision):
    path = save_decoder(tmp_path / "model.onnx", TINY, style, dtype, bits)
    _, generator = open_generator(path, profile, mem=mem, precision=precision)
    is_half = dtype == np.float16 or precision == "fp16"
    assert_greedy(path, PROMPT, list(generator.generate(PROMPT, GREEDY, 280)), 0.03 if is_half else 1e-4)
    assert generator.is_in_place


def test_a_cache_that_is_not_only_appended_to_passes_from_run_to_run(tmp_path, small_pieces):
    path = save_decoder(tmp_path / "model.onnx", replace(TINY, layers=1), "concat")
    proto = onnx.load(path)
    proto.graph.output[2].name = "faded"
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.9), "decay"))
    proto.graph.node.append(onnx.helper.make_node("Mul", ["present.0.value", "decay"], ["faded"]))
    for node in proto.graph.node:
        for names in (node.input, node.output):
            names[:] = [{"faded": "present.0.value", "present.0.value": "joined"}.get(n, n) for n in names]
    proto.graph.output[2].name = "present.0.value"
    onnx.save(proto, path)
    _, generator = open_generator(path)
    for prompt in (PROMPT[:7], PROMPT[:4]):
        assert_greedy(path, prompt, list(generator.generate(prompt, GREEDY, 12)))
    assert not generator.is_in_place


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_a_bfloat16_decoder_grows_its_cache_in_place(tmp_path, style):
    paths = [save_decoder(tmp_path / f"{x.__name__}.onnx", TINY, style, x) for x in (bfloat16, np.float32)]
    _, generator = open_generator(paths[0])
    assert_greedy(paths[1], PROMPT, list(generator.generate(PROMPT, GREEDY, 30)), 0.1)
    assert generator.is_in_place


def test_a_failed_run_leaves_it_usable(tmp_path, small_pieces):
    path = save_decoder(tmp_path / "model.onnx", TINY, "builder", bits=4)
    _, generator = open_generator(path)
    for prompt, message in (
        ([*PROMPT, 211], "out of range"),
        ([1] * 604, "ends the context"),
        ([], "no tokens"),
    ):
        with pytest.raises(InputError, match=message):
            list(generator.generate(prompt, GREEDY, 1))
    assert_greedy(path, PROMPT, list(generator.generate(PROMPT, GREEDY, 3)))
