"""Compares what ONNX Runtime's optimisers and quantisers write with ONNX Runtime, under both storages.

    python -m tests.checks.optimised_models [--mem MEM] [--device DEVICE] [NAME...]

`benchmarks.optimised_files` makes the files that are missing.
The exit status is 1 if a figure is over its limit.
"""

import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx

from benchmarks import field_files, optimised_files, zoo
from tests.checks.field_models import FP32_LIMIT, Array, Checks, Figure, Open, error, main, reference

# For each file, an operator that it must hold, and the unrounded model if it rounds activations.
FILES = {
    "basic": ("Softmax", None),
    "extended": ("FusedMatMul", None),
    "optimiser": ("Attention", None),
    "multi-head": ("MultiHeadAttention", None),
    "float16": ("Attention", "original"),
    "dynamic": ("MatMulInteger", "original"),
    "dynamic-extended": ("DynamicQuantizeMatMul", "original"),
    "optimiser-dynamic": ("QAttention", "original"),
    "static-qdq": ("QuantizeLinear", "original"),
    "static-qoperator": ("QLinearMatMul", "original"),
    "4bit": ("MatMulNBits", None),
    "4bit-level4": ("MatMulNBits", "4bit"),
    "4bit-gather": ("GatherBlockQuantized", None),
    "4bit-qdq": ("DequantizeLinear", None),
    "bnb4-fp4": ("MatMulBnb4", None),
    "bnb4-nf4": ("MatMulBnb4", None),
}


def minilm(name: str, op: str, unrounded: str | None, open_model: Open) -> Iterator[Figure]:
    path, feeds = optimised_files.onnx_path(name), zoo.inputs("minilm", 2)
    assert any(node.op_type == op for node in onnx.load(path).graph.node), f"{path} has no {op}"

    def run(session) -> Array:
        types = {port.name: port.type.removeprefix("tensor(")[:-1] for port in session.get_inputs()}
        return session.run(None, {key: x.astype(types[key]) for key, x in feeds.items()})[0]

    ours = run(open_model(path))
    if unrounded is None:
        # Left to optimise, it would round the activations before dequantised weights.
        yield Figure("error", error(ours, run(reference(path, optimise=False))), FP32_LIMIT)
    else:
        exact = run(reference(optimised_files.onnx_path(unrounded)))
        theirs = error(run(reference(path)), exact)
        yield Figure(f"error against {unrounded!r}", error(ours, exact), 1.5 * theirs)


def _speak(session) -> list[Array]:
    """The phonemes of a greeting, in three seeded voices."""
    ids = np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]])
    styles = np.random.default_rng(0).normal(0, 0.1, (3, 1, 256)).astype(np.float32)
    feeds = {"input_ids": ids, "speed": np.ones(1, np.float32)}
    return [session.run(None, feeds | {"style": style})[0][0] for style in styles]


def _spectrum(sound: Array) -> Array:
    frames = sound[: sound.size // 256 * 256].reshape(-1, 256) * np.hanning(256)
    return np.sqrt(np.mean(abs(np.fft.rfft(frames)) ** 2, 0))


def kokoro(open_model: Open) -> Iterator[Figure]:
    """By its mean spectrum: in ONNX Runtime too, a change of 1e-6 in the voice gives other samples."""
    path, exact = field_files.onnx_path("kokoro-int8"), _speak(reference(field_files.onnx_path("kokoro")))
    spoken = [_speak(opened(path)) for opened in (open_model, reference)]
    ours, theirs = (np.mean([error(_spectrum(a), _spectrum(b)) for a, b in zip(x, exact)]) for x in spoken)
    yield Figure("error of the spectrum against fp32", ours, 1.5 * theirs)
    yield Figure("error of the length", max(abs(a.size / b.size - 1) for a, b in zip(spoken[0], exact)), 0.1)


CHECKS: Checks = {name: partial(minilm, name, *settings) for name, settings in FILES.items()} | {
    "kokoro": kokoro
}

if __name__ == "__main__":
    sys.exit(main(CHECKS, "Compare optimised and quantised models with ONNX Runtime."))
