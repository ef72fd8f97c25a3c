"""Other people's packages under `clinfer exec`, beside ONNX Runtime: their answers, and their whole times.

    python -m benchmarks.programs [--first] [--turns N] [NAME...]

Two runs fill the cache, and each timed run has inputs that no earlier one had. With --first, it times first
starts instead: from an empty cache, and from one in which another model has run. OCR then reads one page.
The exit status is 1 if an answer differs.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.first_answer import AS_USERS_DO, TASKS, wait_for_compilers
from benchmarks.programs.inputs import make_inputs
from benchmarks.timing import print_header, print_row

NAMES = ("ocr", "speak", "embed", "transcribe", "continue_text")
WARMING, TOLERANCE = 2, 1e-3


def timed(launcher: list[str], name: str, inputs: Path, settings: dict | None = None) -> tuple[float, dict]:
    answers, start = inputs.with_suffix(".answers"), time.perf_counter()
    command = [sys.executable, *launcher, Path(__file__).with_name(f"{name}.py"), inputs, answers]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (settings or {}))
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, json.loads(answers.read_text())


def under_clinfer(cache: Path) -> list[str]:
    return ["-m", "clinfer", "exec", "--cache-dir", str(cache)]


def error_of(name: str, found: dict, expected: dict) -> float:
    if found["exact"] != expected["exact"] or not expected["exact"]:
        sys.exit(f"{name}: {found['exact']} is not {expected['exact']}")
    if not (error := np.abs(np.subtract(found["close"], expected["close"])).max(initial=0)) <= TOLERANCE:
        sys.exit(f"{name}: an error of {error:.0e}")
    return float(error)


def compare_warm(name: str, all_inputs: list[Path], cache: Path) -> None:
    times, worst = [], 0.0
    for turn, inputs in enumerate(all_inputs):
        ours, found = timed(under_clinfer(cache), name, inputs, {} if turn < WARMING else AS_USERS_DO)
        theirs, expected = timed([], name, inputs)
        times.append((ours, theirs))
        worst = max(worst, error_of(name, found, expected))
    warm = times[WARMING:]
    ratio = median(ours / theirs for ours, theirs in warm)
    print_row([name, *(f"{median(seconds):.1f}" for seconds in zip(*warm)), f"{ratio:.2f}", f"{worst:.0e}"])


def compare_first(name: str, inputs: Path, cache: Path, used: Path) -> None:
    theirs, expected = min((timed([], name, inputs) for _ in range(2)), key=lambda pair: pair[0])
    cells, worst = [name, f"{theirs:.1f}"], 0.0
    for allowed in (theirs + 5, 2 * theirs + 1):
        ours, found = timed(under_clinfer(cache), name, inputs)
        cells += [f"{ours:.1f}", f"{allowed:.1f}"]
        worst = max(worst, error_of(name, found, expected))
        for task in cache.glob(TASKS):  # so that its compilers leave the cores to the next
            task.unlink(missing_ok=True)
        wait_for_compilers(cache)
        shutil.rmtree(cache)
        shutil.copytree(used, cache)
    print_row([*cells, f"{worst:.0e}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--first", action="store_true")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        all_inputs = [
            Path(scratch, f"{seed}.json") for seed in range(1 if options.first else WARMING + options.turns)
        ]
        for seed, path in enumerate(all_inputs):
            path.write_text(json.dumps(make_inputs(Path(scratch), seed, 1 if options.first else 3)))
        if not options.first:
            print_header(["Program", "Warm, s", "ONNX Runtime", "Ratio", "Error"])
            for name in options.names:
                compare_warm(name, all_inputs, Path(scratch, name))
            return
        os.environ.update(AS_USERS_DO)
        another = [
            sys.executable,
            "-m",
            "clinfer",
            "run",
            "digits",
            "--cache-dir",
            used := Path(scratch, "used"),
        ]
        subprocess.run(another, check=True, capture_output=True)
        wait_for_compilers(used)
        print_header(
            ["Program", "ONNX Runtime, s", "Empty cache", "Allowed", "After another", "Allowed", "Error"]
        )
        for name in options.names:
            compare_first(name, all_inputs[0], Path(scratch, name), used)


if __name__ == "__main__":
    main()
