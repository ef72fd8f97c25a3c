"""`clinfer embed` beside fastembed, as whole programs, on sentences of mixed length.

    python -m benchmarks.embed [--texts N] [--turns N] [--peer PYTHON]

Both read all-MiniLM-L6-v2 in fp32 from one folder, and fastembed has its default settings. `--peer` is a
Python that has fastembed. An untimed run of each comes first. The exit status is 1 if the vectors differ.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.programs.inputs import WORDS
from benchmarks.timing import print_header, print_row
from clinfer.files.hub import local_path

NAME, TOLERANCE = "Xenova/all-MiniLM-L6-v2", 1e-5
FASTEMBED = f"""
import sys, numpy
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

folder, lines, output = sys.argv[1:]
TextEmbedding.add_custom_model("{NAME}", PoolingType.MEAN, True, ModelSource(hf="{NAME}"), 384)
texts = open(lines).read().splitlines()
numpy.save(output, list(TextEmbedding("{NAME}", specific_model_path=folder).embed(texts)))
"""


def sentences(count: int, seed: int) -> list[str]:
    """From 3 words to 90, and 18 at the median."""
    rng = np.random.default_rng(seed)
    lengths = np.clip(rng.lognormal(np.log(18), 0.7, count), 3, 90).astype(int)
    clauses = (
        " ".join("{} {} {}{}{};".format(*map(rng.choice, WORDS)) for _ in range(n // 4 + 1)) for n in lengths
    )
    return [" ".join(text.split()[:length]) + "." for text, length in zip(clauses, lengths)]


def timed(command: list) -> tuple[float, float]:
    """Seconds on the clock, and of the processors."""
    started, before = time.perf_counter(), os.times()
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - started, sum(os.times()[2:4]) - sum(before[2:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--texts", type=int, default=5000)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--peer", default=sys.executable)
    options, further = parser.parse_known_args()
    folder, times, worst = local_path(f"hf:{NAME}").parents[1], [], 0.0
    with tempfile.TemporaryDirectory() as scratch:
        lines, ours, theirs = (Path(scratch, name) for name in ("lines.txt", "ours.npy", "theirs.npy"))
        own = [sys.executable, "-m", "clinfer", "embed", folder, "--lines", lines, "-o", ours, *further]
        for turn in range(options.turns + 1):
            lines.write_text("\n".join(sentences(options.texts, turn)))
            warming = [] if turn else ["--no-background"]
            times.append(
                [timed(own + warming), timed([options.peer, "-c", FASTEMBED, folder, lines, theirs])]
            )
            worst = max(worst, np.abs(np.load(ours) - np.load(theirs)).max())
    warm = np.array(times[1:])
    ratios = np.median(warm[:, 0] / warm[:, 1], axis=0)
    print_header(["Time", "clinfer, s", "fastembed, s", "Ratio", "Error"])
    for name, seconds, ratio in zip(("Clock", "Processors"), np.median(warm, axis=0).T, ratios):
        print_row([name, *(f"{figure:.2f}" for figure in (*seconds, ratio)), f"{worst:.0e}"])
    sys.exit(int(not worst <= TOLERANCE))


if __name__ == "__main__":
    main()
