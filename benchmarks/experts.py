"""A mixture of 4 of 32 experts beside a dense decoder with as many active weights.

    python -m benchmarks.experts [--device gpu] [--precision fp16] [--layers N] [--chooses-itself]

Both are seeded, in 4 bits, with layers as large as LFM2-8B-A1B's.
The vocabulary is small, so that the layers take the time.
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.decoder_graphs import Llama, save_decoder
from benchmarks.decoders import Timed

MIXTURE = Llama(3, 2048, 32, 8, 64, hidden=1792, vocabulary=4096, experts=32, chosen=4)
LIMIT, ROUNDS, PROMPT, LONG_PROMPT = 1.3, 5, 16, 256


class Small(Timed):
    def start(self, length: int, count: int):
        return self.tokens(self._rng.integers(0, MIXTURE.vocabulary, length).tolist(), count)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument(
        "--layers", type=int, help="default: 3 on a CPU; else 8, or the host would set the pace"
    )
    parser.add_argument("--hidden", type=int, default=MIXTURE.hidden, help="the width of an expert")
    parser.add_argument(
        "--chooses-itself", action="store_true", help="route as LFM2 does, and not as gpt-oss"
    )
    options = parser.parse_args()
    layers = options.layers or (MIXTURE.layers if options.device == "cpu" else 8)
    mixture = replace(MIXTURE, layers=layers, hidden=options.hidden, chooses_itself=options.chooses_itself)
    shapes = {
        "experts": mixture,
        "dense": replace(mixture, experts=0, hidden=mixture.chosen * mixture.hidden),
    }
    with tempfile.TemporaryDirectory() as scratch:
        sides = {}
        for name, shape in shapes.items():
            path = save_decoder(Path(scratch, f"{name}.onnx"), shape, "builder", np.float16, bits=4)
            sides[name] = Small(path, options.device, options.precision, background=False)
            sides[name].seconds_a_token(PROMPT, 8)
            sides[name].prompt_seconds(LONG_PROMPT)
        count = 40 if sides["dense"].model.engine.info.is_cpu else 400
        rounds = [
            [
                (side.seconds_a_token(PROMPT, count), side.prompt_seconds(LONG_PROMPT))
                for side in sides.values()
            ]
            for _ in range(ROUNDS)
        ]
    ratios = []
    for index, title in enumerate(("A token", f"A prompt of {LONG_PROMPT}")):
        ours, dense = (1e3 * statistics.median(times[index] for times in side) for side in zip(*rounds))
        ratios.append(ours / dense)
        print(f"{title}: {ours:.3f} ms with experts, {dense:.3f} ms dense; {ratios[-1]:.2f} times")
    return int(ratios[0] > LIMIT)


if __name__ == "__main__":
    raise SystemExit(main())
