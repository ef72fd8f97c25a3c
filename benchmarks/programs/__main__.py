"""Other people's packages under `clinfer exec`, beside ONNX Runtime: their answers, and their whole times.

    python -m benchmarks.programs [--turns N] [NAME...]

The first start has an empty cache, and OCR then reads one page. Two more runs fill the cache.
Each timed run has inputs that no earlier one had. The exit status is 1 if an answer differs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.programs.inputs import make_inputs
from benchmarks.timing import print_header, print_row

NAMES = ("ocr", "speak", "embed", "transcribe", "continue_text")
WARMING, TOLERANCE = 3, 1e-3


def timed(launcher: list[str], name: str, inputs: Path) -> tuple[float, dict]:
    answers, start = inputs.with_suffix(".answers"), time.perf_counter()
    command = [sys.executable, *launcher, Path(__file__).with_name(f"{name}.py"), inputs, answers]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, json.loads(answers.read_text())


def compare(name: str, all_inputs: list[Path], cache: Path) -> list[str]:
    times, faults, worst = [], [], 0.0
    for inputs in all_inputs:
        ours, found = timed(["-m", "clinfer", "exec", "--cache-dir", str(cache)], name, inputs)
        theirs, expected = timed([], name, inputs)
        times.append((ours, theirs))
        if found["exact"] != expected["exact"] or not expected["exact"]:
            faults.append(f"{name}: {found['exact']} is not {expected['exact']}")
        else:
            worst = max(worst, np.abs(np.subtract(found["close"], expected["close"])).max(initial=0))
    warm = times[WARMING:]
    figures = [times[0][0], times[1][0], *map(median, zip(*warm))]
    ratio = median(ours / theirs for ours, theirs in warm)
    print_row([name, *(f"{seconds:.1f}" for seconds in figures), f"{ratio:.2f}", f"{worst:.0e}"])
    return faults + [f"{name}: an error of {worst:.0e}"] * (not worst <= TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        all_inputs = [Path(scratch, f"{seed}.json") for seed in range(WARMING + options.turns)]
        for seed, path in enumerate(all_inputs):
            path.write_text(json.dumps(make_inputs(Path(scratch), seed, 3 if seed else 1)))
        print_header(["Program", "First start, s", "Second", "Warm", "ONNX Runtime", "Ratio", "Error"])
        faults = [x for name in options.names for x in compare(name, all_inputs, Path(scratch, name))]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
