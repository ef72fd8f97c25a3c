"""The statically quantised ResNet-50: on a GPU beside its fp16 self, and on a CPU beside ONNX Runtime.

python -m benchmarks.quantised [--seeded] [--device gpu]
"""

import argparse
import sys
from functools import partial

import onnxruntime

from benchmarks import field_files, zoo
from benchmarks.timing import launches_alone, median_ms, print_header, print_row, relative_error
from clinfer.engine.model import Model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeded", action="store_true", help="random weights; needs no network")
    parser.add_argument("--device")
    parser.add_argument("--seconds", type=float, default=2)
    options = parser.parse_args()
    floats = zoo.onnx_path("resnet50", "torchscript", options.seeded)
    path = field_files.onnx_path("resnet50-qdq" + "-seeded" * options.seeded)
    model, peer = Model(path, options.device), onnxruntime.InferenceSession(path)
    on_cpu = model.engine.info.is_cpu
    halves = None if on_cpu else Model(floats, options.device, precision="fp16")
    titles = (
        ["ONNX Runtime", "Ratio"]
        if on_cpu
        else ["fp16", "Ratio", "8 bits, on device", "fp16, on device", "Ratio"]
    )
    print_header(["Batch", "8 bits", *titles])
    for batch in (1,) if on_cpu else (1, 32):
        feeds = zoo.inputs("resnet50", batch)
        exact = onnxruntime.InferenceSession(floats).run(None, feeds)[0]
        own, theirs = (relative_error(side.run(None, feeds)[0], exact) for side in (model, peer))
        if not own <= 1.5 * theirs:
            sys.exit(f"the error is {own:.3g}, and ONNX Runtime's {theirs:.3g}")
        pairs = [[partial(side.run, None, feeds) for side in (model, halves or peer)]]
        pairs += [[launches_alone(side, feeds) for side in (model, halves)]] if halves else []
        times = [median_ms(pair, options.seconds, 0.2 * on_cpu) for pair in pairs]
        print_row([batch, *(f"{figure:.2f}" for a, b in times for figure in (a, b, a / b))])
    print(f"\nclinfer ran on {model.report()['device']}.")


if __name__ == "__main__":
    main()
