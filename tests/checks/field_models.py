"""Compares published models with ONNX Runtime, under both storages.

    python -m tests.checks.field_models [--mem MEM] [--device DEVICE] [NAME...]

`benchmarks.field_files` makes the files that are missing, which for some needs PyTorch.
The exit status is 1 if a figure is over its limit.
"""

import argparse
import ctypes
import gc
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import clinfer
from benchmarks import field_files, zoo
from benchmarks.shape_feeds import picture
from clinfer.errors import ClinferError

Array = NDArray[Any]
Open = Callable[[Path], Any]
FP32_LIMIT = 1e-4
PROMPT = (464, 2106, 286, 262, 4876, 15533)  # any tokens would do


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    limit: float


Checks = dict[str, Callable[[Open], Iterator[Figure]]]


def reference(path: Path, optimise: bool = True) -> Any:
    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Without VNNI, its fast integer sums saturate, which would flatter the comparison.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def error(actual: Array, expected: Array) -> float:
    """Relative, in the L2 norm."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return np.inf
    wide = expected.astype(np.float64)
    return float(np.linalg.norm(actual - wide) / np.linalg.norm(wide))


def worst_error(ours: Any, theirs: Any, feeds: dict[str, Array]) -> float:
    return float(np.max([error(*pair) for pair in zip(ours.run(None, feeds), theirs.run(None, feeds))]))


def whisper(open_model: Open) -> Iterator[Figure]:
    path = field_files.onnx_path("whisper-encoder")
    feeds = {"input_features": np.random.default_rng(0).normal(0, 0.5, (1, 80, 3000)).astype(np.float32)}
    yield Figure("error", worst_error(open_model(path), reference(path), feeds), FP32_LIMIT)


def detr(open_model: Open) -> Iterator[Figure]:
    path = field_files.onnx_path("detr")
    feeds = {"pixel_values": zoo.inputs("resnet50", 1)["input"].repeat(2, 2).repeat(2, 3)[:, :, :320, :416]}
    yield Figure("error", worst_error(open_model(path), reference(path), feeds), FP32_LIMIT)


def text_detector(open_model: Open) -> Iterator[Figure]:
    path = field_files.onnx_path("ppocr-det")
    ours, theirs = open_model(path), reference(path)
    for height, width in ((160, 224), (320, 320), (480, 736)):
        feeds = {"x": picture(height, width)}
        yield Figure(f"error at {height}×{width}", worst_error(ours, theirs, feeds), FP32_LIMIT)


def _generate(session: Any, count: int) -> tuple[list[int], Array]:
    """The greedy tokens, and the logits that chose them."""
    names = [port.name for port in session.get_inputs() if port.name.startswith("past")]
    past = [np.zeros((1, 12, 0, 64), np.float32) for _ in names]
    tokens, scores = list(PROMPT), []
    for _ in range(count):
        seen = past[0].shape[2]
        feeds = {
            "input_ids": np.array([tokens[seen:]], np.int64),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, len(tokens), dtype=np.int64)[None],
        }
        logits, *past = session.run(None, feeds | dict(zip(names, past)))
        scores.append(logits[0, -1])
        tokens.append(int(scores[-1].argmax()))
    return tokens[len(PROMPT) :], np.array(scores)


def language_model(open_model: Open) -> Iterator[Figure]:
    path = field_files.onnx_path("distilgpt2")
    (tokens, logits), (expected, expected_logits) = (_generate(o(path), 32) for o in (open_model, reference))
    yield Figure("tokens of 32 that differ", sum(a != b for a, b in zip(tokens, expected)), 0)
    yield Figure("error of the logits", error(logits, expected_logits), FP32_LIMIT)


def _listen(session: Any) -> tuple[Array, Array]:
    """The chance of speech in 100 chunks of a vowel-like sound that comes and goes, and the states."""
    time = np.arange(100 * 512 + 64) / 16000
    phase = 2 * np.pi * np.cumsum(130 + 25 * np.sin(9 * time)) / 16000
    voice = sum(np.sin(k * phase) / (1 + ((k - 5 - 2 * np.sin(20 * time)) / 2) ** 2) for k in range(1, 25))
    noise = np.random.default_rng(0).normal(0, 0.005, time.shape)
    sound = (0.1 * voice * np.maximum(np.sin(8 * time), 0) + noise).astype(np.float32)
    state, chances, states = np.zeros((2, 1, 128), np.float32), [], []
    for start in range(0, 100 * 512, 512):
        feeds = {"input": sound[None, start : start + 576], "state": state, "sr": np.array(16000, np.int64)}
        chance, state = session.run(None, feeds)
        chances.append(chance)
        states.append(state)
    return np.array(chances), np.array(states)


def voice_detector(open_model: Open) -> Iterator[Figure]:
    path = field_files.onnx_path("silero-vad")
    for what, ours, theirs in zip(("chances", "states"), _listen(open_model(path)), _listen(reference(path))):
        yield Figure(f"error of the {what}", error(ours, theirs), FP32_LIMIT)


def quantized(name: str, original: str, exporter: str, open_model: Open) -> Iterator[Figure]:
    path, feeds = field_files.onnx_path(name), zoo.inputs(original, 2)
    exact = reference(zoo.onnx_path(original, exporter)).run(None, feeds)[0]
    ours, theirs = (error(opened(path).run(None, feeds)[0], exact) for opened in (open_model, reference))
    yield Figure("error against fp32", ours, 1.5 * theirs)


def _resident_mib() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def every_length(open_model: Open) -> Iterator[Figure]:
    """The second pass over the lengths meets the same sizes, so any growth in it is a leak."""
    path = zoo.onnx_path("minilm", "published")
    ours, theirs, rng = open_model(path), reference(path), np.random.default_rng(0)

    def feeds(length: int) -> dict[str, Array]:
        ids = rng.integers(1000, zoo.VOCABULARY, (1, length))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}

    errors = [worst_error(ours, theirs, feeds(1))]
    first = ours._sess.model.report()["programs_compiled"]
    errors += [worst_error(ours, theirs, feeds(length)) for length in range(2, 257)]
    yield Figure("worst error", float(np.max(errors)), FP32_LIMIT)
    yield Figure(
        "programs after the first length", ours._sess.model.report()["programs_compiled"] - first, 10
    )
    before = _resident_mib()
    for length in range(193, 257):
        ours.run(None, feeds(length))
    yield Figure(f"MiB added to {before:.0f} by 64 more plans", _resident_mib() - before, 16)


CHECKS: Checks = {
    "silero-vad": voice_detector,
    "ppocr-det": text_detector,
    "whisper-encoder": whisper,
    "distilgpt2": language_model,
    "detr": detr,
    "minilm-int8": partial(quantized, "minilm-int8", "minilm", "published"),
    "resnet50-qdq": partial(quantized, "resnet50-qdq", "resnet50", "torchscript"),
    "resnet50-qoperator": partial(quantized, "resnet50-qoperator", "resnet50", "torchscript"),
    "minilm-lengths": every_length,
}


def main(checks: Checks, description: str) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(checks)}")
    parser.add_argument("--mem", action="append", choices=("buffer", "image"), help="default: both")
    parser.add_argument("--device")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in checks]:
        parser.error(f"no model {unknown[0]!r}; choose from {', '.join(checks)}")
    failures = 0
    for name in options.names or checks:
        for mem in options.mem or ("buffer", "image"):
            # With no cache, so that the count of programs is that of a first start.
            settings = {"device": options.device, "mem": mem, "use_cache": False, "no_host": True}
            try:
                for figure in checks[name](partial(clinfer.InferenceSession, **settings)):
                    holds = figure.value <= figure.limit
                    failures += not holds
                    verdict = f"{figure.value:.3g} (limit {figure.limit:.3g}) {'ok' if holds else 'FAILED'}"
                    print(f"{name}, {mem}: {figure.what} {verdict}", flush=True)
            except ClinferError as refusal:
                failures += 1
                print(f"{name}, {mem}: FAILED: {refusal}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(CHECKS, "Compare published models with ONNX Runtime."))
