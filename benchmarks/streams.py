"""The engine's total rate over many streams, beside one stream in `generate`.

python -m benchmarks.streams FOLDER | 1b-4bit [--streams 1 8 32] [--device gpu --precision fp16]
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks import llama_cpp
from benchmarks.decoder_graphs import seeded_decoder
from benchmarks.decoders import PROMPT, Timed
from benchmarks.timing import print_header, print_row
from clinfer.files.model_folder import find_model
from clinfer.generation.continuation import Continuation
from clinfer.generation.generator import Generator
from clinfer.generation.sampling import Sampling


def total_rate(generator: Generator, streams: int, tokens: int, context: int = PROMPT) -> float:
    """Tokens a second, from when all prompts are read."""
    rng = np.random.default_rng()
    texts = [Continuation(rng.integers(100, 40000, context), Sampling(), 4096) for _ in range(streams)]
    for text in texts:
        generator.submit(text)
    while not all([text.take() for text in texts]):  # noqa: C419, since each must be emptied
        generator.step()
    start, made = time.perf_counter(), 0
    while made < streams * tokens:
        generator.step()
        made += sum(len(text.take()) for text in texts)
    seconds = time.perf_counter() - start
    for text in texts:
        generator.cancel(text)
    return made / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder, or a seeded shape")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--context", type=int, default=PROMPT)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--round-activations", action="store_true")
    parser.add_argument(
        "--llama-cpp", action="store_true", help="for a seeded shape; needs llama-batched-bench"
    )
    options = parser.parse_args()
    path = find_model(Path(options.model)) if Path(options.model).exists() else seeded_decoder(options.model)
    settings = {
        "round_activations": options.round_activations,
        "background": False,
        "awaits_megakernels": True,
    }
    timed = Timed(path, options.device, options.precision, **settings)
    paged = Generator(timed.model, timed.decoder, seats=max(*options.streams, 2))
    sides = [("generate", timed.generator, 1), *(("engine", paged, count) for count in options.streams)]
    for _, generator, count in sides:
        total_rate(generator, count, 40, options.context)
    turns = [
        [total_rate(generator, count, options.tokens, options.context) for _, generator, count in sides]
        for _ in range(options.turns)
    ]
    rates = [statistics.median(side) for side in zip(*turns)]
    print_header(["Path", "Streams", "Tokens/s", "Over `generate`"])
    for (name, _, count), rate in zip(sides, rates):
        print_row([name, count, f"{rate:.0f}", f"{rate / rates[0]:.2f}"])
    if options.llama_cpp:
        size, layers = options.model.split("-")[0], 0 if timed.model.engine.info.is_cpu else 99
        file = llama_cpp.seeded(size)
        theirs = llama_cpp.stream_rates(
            file, options.streams, options.context, options.tokens, "-ngl", layers
        )
        for count, rate in theirs.items():
            print_row(["llama.cpp", count, f"{rate:.0f}", f"{rate / rates[0]:.2f}"])
    print(f"\nclinfer ran on {timed.model.report()['device']}. {paged.objection}")


if __name__ == "__main__":
    main()
