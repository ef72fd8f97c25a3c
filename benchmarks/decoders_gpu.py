"""Seeded decoders on an NVIDIA GPU beside PyTorch in fp16: rates, launches, memory and long contexts.

python -m benchmarks.decoders_gpu [--no-peer] [--long] [135m-fp16] [1b-fp16] [1b-4bit] [8b-4bit]
"""

import argparse
import statistics
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.decoder_graphs import SHAPES, seeded_decoder
from benchmarks.decoders import Timed, long_context_cells, resident_megabytes
from benchmarks.timing import print_header, print_row

NAMES = ("135m-fp16", "1b-fp16", "1b-4bit")
PROMPT, TOKENS = 16, 200


def prepared(name: str, precision: str) -> Path:
    """Saved, planned and compiled."""
    path = seeded_decoder(name)
    timed = Timed(path, "gpu", precision)
    for length in (PROMPT, 512):
        timed.seconds_a_token(length, 2)
    timed.model.close()
    return path


def compile_peer(size: str) -> None:
    """Fills PyTorch's cache."""
    from benchmarks.decoder_torch import GraphedDecoder

    GraphedDecoder(SHAPES[size], 256)


def long_run_cells(timed: Timed) -> list[str]:
    tokens, memory = timed.start(PROMPT, 2000), []
    for index, _ in enumerate(tokens):
        if index == 2:
            before = timed.model.engine.programs.compiled, timed.generator.plans
        if index in (200, 1999):
            memory.append(f"{resident_megabytes():.0f}")
    after = timed.model.engine.programs.compiled, timed.generator.plans
    return [" to ".join(memory), str(sum(after) - sum(before))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--no-peer", action="store_true", help="PyTorch takes minutes to compile")
    parser.add_argument("--long", action="store_true", help="also time long replies and contexts")
    parser.add_argument("--precision", default="fp16", help="the files and the peer are in halves")
    options = parser.parse_args()
    sizes = [] if options.no_peer else sorted({name.split("-")[0] for name in options.names})
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        compiling = pool.map(compile_peer, sizes)
        paths = dict(
            zip(options.names, pool.map(prepared, options.names, [options.precision] * len(options.names)))
        )
        list(compiling)
    peers = {}
    if sizes:
        import torch

        from benchmarks.decoder_torch import GraphedDecoder

        peers = {size: GraphedDecoder(SHAPES[size], 256) for size in sizes}
        print(f"PyTorch {torch.__version__} runs on {torch.cuda.get_device_name()}.")
    rates, rest = [], []
    for name, path in paths.items():
        timed, peer = Timed(path, "gpu", options.precision), peers.get(name.split("-")[0])
        turns = [
            (timed.seconds_a_token(PROMPT, TOKENS), peer.seconds_a_token(PROMPT, TOKENS) if peer else np.nan)
            for _ in range(7)
        ]
        own, theirs = map(statistics.median, zip(*turns))
        launches, read = timed.generator.launches, timed.bytes_a_token(PROMPT + TOKENS // 2)
        prompt = min(timed.prompt_seconds(512) for _ in range(4))
        figures = [f"{1 / own:.0f}", f"{1 / theirs:.0f}", f"{theirs / own:.2f}", f"{read / own / 1e9:.0f}"]
        rates.append([name, *figures, launches, f"{512 / prompt:.0f}"])
        rest += [[name, *long_run_cells(timed), *long_context_cells(timed)]] if options.long else []
        device = timed.model.report()["device"]
        timed.model.close()
    print_header(["Model", "Tokens/s", "PyTorch fp16", "Ratio", "GB/s", "Launches", "Prompt tokens/s"])
    for row in rates:
        print_row(row)
    if rest:
        print_header(["Model", "Host MB, tokens 200 to 2,000", "Later compiles", *Timed.LONG_CONTEXT_TITLES])
    for row in rest:
        print_row(row)
    print(f"\nclinfer ran on {device}.")


if __name__ == "__main__":
    main()
