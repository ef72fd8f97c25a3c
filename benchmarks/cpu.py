"""clinfer on a CPU device against ONNX Runtime: batch 1, fp32, host array in to host array out.

python -m benchmarks.cpu [--seeded] [NAME...]
"""

import argparse
import statistics
import sys

import onnxruntime

from benchmarks import zoo
from benchmarks.timing import median_ms, print_header, print_row, relative_error
from clinfer.engine.model import Model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=zoo.NAMES)
    parser.add_argument("--seeded", action="store_true", help="random weights; needs no network")
    parser.add_argument("--device", default="cpu", help="clinfer's device")
    parser.add_argument("--seconds", type=float, default=3, help="for each side of each row")
    options = parser.parse_args()
    ratios, worst = [], 0.0
    print_header(["Model", "clinfer, ms", "ONNX Runtime, ms", "Ratio", "Error"])
    for name in options.names:
        exporter = "published" if "published" in zoo.exporters(name, options.seeded) else "torchscript"
        path, feeds = zoo.onnx_path(name, exporter, options.seeded), zoo.inputs(name, 1)
        ours = Model(path, options.device)
        theirs = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        sides = [
            lambda session=session, feeds=feeds: session.run(None, feeds)[0] for session in (ours, theirs)
        ]
        error = relative_error(sides[0](), sides[1]())
        our_ms, their_ms = median_ms(sides, options.seconds, pause=0.3)
        ratios.append(our_ms / their_ms)
        worst = error if not error <= worst else worst
        print_row([name, f"{our_ms:.2f}", f"{their_ms:.2f}", f"{ratios[-1]:.2f}", f"{error:.1e}"])
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}.")
    print(f"clinfer ran on {ours.report()['device']}; ONNX Runtime {onnxruntime.__version__} on the CPU.")
    if not worst <= 1e-4:
        sys.exit("an error is above 1e-4")


if __name__ == "__main__":
    main()
