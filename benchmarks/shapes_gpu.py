"""Changing shapes on an NVIDIA GPU: MiniLM over mixed lengths, and an LSTM beside cuDNN.

python -m benchmarks.shapes_gpu [--seeded] [minilm] [lstm]

Times are in fp32. cuDNN runs under CUDA graphs, with TF32 off unless `--tf32`.
"""

import argparse
import io
import statistics
import sys
import time
from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks import shape_feeds, zoo
from benchmarks.gpu import Graphed
from benchmarks.timing import launches_alone, median_ms, print_header, print_row, relative_error
from clinfer.engine.model import Model

LENGTHS = range(5, 129)
WIDTH, STEPS = 256, 200


def run_ms(session: Model, feeds: dict) -> float:
    start = time.perf_counter()
    session.run(None, feeds)
    return 1e3 * (time.perf_counter() - start)


def minilm(options: argparse.Namespace) -> None:
    path, rng = zoo.onnx_path("minilm", "torchscript", options.seeded), np.random.default_rng(0)
    model, feeds = zoo.torch_model("minilm", options.seeded), [shape_feeds.sentence(n) for n in LENGTHS]
    with Model(path, "gpu") as session:  # fills the cache
        for sentence in feeds:
            expected = model(*map(torch.from_numpy, sentence.values())).numpy()
            if not relative_error(session.run(None, sentence)[0], expected) <= 1e-4:
                sys.exit("the answers differ")
    session = Model(path, "gpu")
    for sentence in feeds[::11]:
        session.run(None, sentence)
    unseen = [run_ms(session, feeds[index]) for index in rng.permutation(len(feeds)) if index % 11]
    mixed, repeated = [], []
    for _ in range(5):
        mixed += [run_ms(session, feeds[index]) for index in rng.permutation(len(feeds))]
        repeated += [statistics.mean([run_ms(session, x) for _ in range(5)][1:]) for x in feeds]
    print_header(["MiniLM, 5 to 128 tokens", "Mean, ms", "Against repeated"])
    for name, times in (("Each length repeated", repeated), ("Mixed", mixed), ("Not seen before", unseen)):
        print_row([name, f"{np.mean(times):.3f}", f"{np.mean(times) / np.mean(repeated):.2f}"])
    print(f"\nclinfer ran on {session.report()['device']}.")


class Sequence(nn.LSTM):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)[0]


def lstm(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model, file = Sequence(WIDTH, WIDTH, num_layers=2, bidirectional=True).eval(), io.BytesIO()
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "steps", 1: "batch"}}}
    torch.onnx.export(model, (torch.zeros(STEPS, 1, WIDTH),), file, dynamo=False, **names)
    session, model = Model(file.getvalue(), "gpu"), model.cuda()
    sides = [f"{who}, {where}" for where in ("host", "device") for who in ("clinfer", "cuDNN", "Ratio")]
    print_header(["LSTM batch", *sides, "Error"])
    for batch in (1, 8, 32):
        feeds = shape_feeds.frames(STEPS, batch, WIDTH)
        graphed = Graphed(model, feeds, half=False)
        runs = [
            partial(session.run, None, feeds),
            graphed.host,
            launches_alone(session, feeds),
            graphed.device,
        ]
        error, times = relative_error(runs[0]()[0], runs[1]()), median_ms(runs, 0.5)
        cells = [f"{t:.2f}" for ours, theirs in (times[:2], times[2:]) for t in (ours, theirs, ours / theirs)]
        print_row([batch, *cells, f"{error:.0e}"])
        if not error <= (1e-2 if options.tf32 else 1e-4):
            sys.exit("the answers differ")
    print(f"\nclinfer ran on {session.report()['device']}; cuDNN on {torch.cuda.get_device_name()}.")


@torch.no_grad()
def main() -> None:
    parts = {"minilm": minilm, "lstm": lstm}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: both")
    parser.add_argument("--seeded", action="store_true", help="random weights; needs no network")
    parser.add_argument("--tf32", action="store_true", help="let cuDNN round its operands")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in parts]:
        parser.error(f"no part {unknown[0]!r}; choose from {', '.join(parts)}")
    torch.backends.cudnn.allow_tf32 = options.tf32
    for part in options.parts or parts:
        parts[part](options)


if __name__ == "__main__":
    main()
