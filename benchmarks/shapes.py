"""Programs whose shapes change, beside ONNX Runtime on the CPU.

python -m benchmarks.shapes [--device DEVICE] [new] [decode] [process]

new      a shape not seen before, after a dozen others
decode   SmolLM2-135M with its growing cache: time a token, and peak memory, in a process each
process  a whole process that speaks one new sentence with Piper, on a filled cache
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

import clinfer
from benchmarks import field_files, shape_feeds, zoo
from benchmarks.timing import print_header, print_row, relative_error
from clinfer.runtime.devices import choose_device

SEEN, NEW = 12, 9  # shapes
PAUSE = 0.25  # seconds, for the other side's threads to stop spinning
ERROR_LIMIT = 1e-3
PROGRAMS: dict[str, tuple[Callable, Callable, range]] = {
    "MiniLM, 5 to 256 tokens": (
        lambda: zoo.onnx_path("minilm", "published"),
        shape_feeds.sentence,
        range(5, 257),
    ),
    "PP-OCRv4 detection, sides of 320 to 960": (
        lambda: field_files.onnx_path("ppocr-det"),
        shape_feeds.page,
        range(shape_feeds.PAGES),
    ),
    "Piper, 31 to 251 phonemes": (
        lambda: field_files.onnx_path("piper"),
        shape_feeds.phonemes,
        range(31, 252, 2),
    ),
    "LSTM 128 wide, 250 to 4,000 steps": (
        lambda: shape_feeds.lstm(128, 128),
        lambda steps: shape_feeds.frames(steps, 1, 128),
        range(250, 4001),
    ),
}


def timed(session, feeds) -> tuple[float, np.ndarray]:
    time.sleep(PAUSE)
    start = time.perf_counter()
    outputs = session.run(None, feeds)
    return time.perf_counter() - start, outputs[0]


def new(options: argparse.Namespace) -> None:
    print_header(["Program", "clinfer, ms", "ONNX Runtime, ms", "Median ratio", "Largest", "Error"])
    medians = []
    for name, (model, feeds_of, sizes) in PROGRAMS.items():
        if options.only and options.only.lower() not in name.lower():
            continue
        sides = [clinfer.InferenceSession(model(), options.device), onnxruntime.InferenceSession(model())]
        rows = []
        for size in np.random.default_rng(options.seed).choice(sizes, SEEN + NEW, replace=False):
            feeds = feeds_of(int(size))
            (ours, actual), (theirs, expected) = (timed(side, feeds) for side in sides)
            rows.append((1e3 * ours, 1e3 * theirs, ours / theirs, relative_error(actual, expected)))
        ours, theirs, ratios, errors = zip(*rows[SEEN:])
        medians.append(statistics.median(ratios))
        times = (f"{statistics.median(side):.1f}" for side in (ours, theirs))
        print_row([name, *times, f"{medians[-1]:.2f}", f"{max(ratios):.2f}", f"{max(errors):.0e}"])
        if not max(errors) <= ERROR_LIMIT:
            sys.exit("the answers differ")
    print(f"\nThe median over the programs is {statistics.median(medians):.2f}.")


def child(side: str, program: str, options: argparse.Namespace, *arguments: object) -> tuple[float, dict]:
    command = [sys.executable, "-m", "benchmarks.shape_programs", side, options.device, program, *arguments]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True, env=env)
    return time.perf_counter() - start, json.loads(done.stdout)


def decode(options: argparse.Namespace) -> None:
    model, sides = field_files.folder("smollm2-optimum") / "model.onnx", ("clinfer", "onnxruntime")
    child("clinfer", "decode", options, model, 4)  # fills the cache
    rounds = [[child(side, "decode", options, model, 100)[1] for side in sides] for _ in range(3)]
    print_header(["Runtime", "Prompt, ms", "A token, ms", "Peak memory, MB"])
    for side, runs in zip(sides, zip(*rounds)):
        keys = ("prompt_ms", "token_ms", "peak_mb")
        print_row([side, *(f"{statistics.median(run[key] for run in runs):.1f}" for key in keys)])
    if any(ours["tokens"] != theirs["tokens"] for ours, theirs in rounds):
        sys.exit("the tokens differ")


def process(options: argparse.Namespace) -> None:
    model, sides = field_files.onnx_path("piper"), ("clinfer", "onnxruntime")
    for side in sides:
        child(side, "speak", options, model, 81)
    rounds = [[child(side, "speak", options, model, n)[0] for side in sides] for n in (61, 151, 45, 111, 97)]
    print_header(["Runtime", "Median process, s"])
    for side, times in zip(sides, zip(*rounds)):
        print_row([side, f"{statistics.median(times):.2f}"])


def main() -> None:
    parts = {"new": new, "decode": decode, "process": process}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all three")
    parser.add_argument("--device", default=os.environ.get("CLINFER_DEVICE", "cpu"), help="clinfer's device")
    parser.add_argument("--only", help="of `new`: the programs whose name has this text")
    parser.add_argument("--seed", type=int, default=0, help="of the shapes")
    parser.add_argument("--cache-dir", type=Path, help="default: an empty one")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in parts]:
        parser.error(f"no part {unknown[0]!r}; choose from {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CLINFER_CACHE_DIR"] = str(options.cache_dir or folder)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(folder, "bytecode"))
        for part in options.parts or parts:
            print(f"\n## {part}", flush=True)
            parts[part](options)
        device = choose_device(options.device).info.name
        print(f"\nclinfer ran on {device}; ONNX Runtime {onnxruntime.__version__} on the CPU.")


if __name__ == "__main__":
    main()
