"""The five reference models against ONNX Runtime, from every exporter, in both storages and precisions.

python -m tests.checks.accuracy [--seeded] [--device DEVICE] [--jobs N] [NAME...]
"""

import argparse
import multiprocessing
import sys
from itertools import product

import numpy as np
import onnxruntime

from benchmarks import zoo
from benchmarks.timing import print_header, print_row, relative_error
from clinfer.engine.model import Model

LIMITS = {"fp32": 1e-4, "fp16": 1e-2}
VARIANTS = list(product(LIMITS, ("buffer", "image")))


def errors(job: tuple[str, str, argparse.Namespace]) -> tuple[str, list[float]]:
    """The device, and the worst relative L2 error of each variant over the batch sizes."""
    name, exporter, options = job
    path = zoo.onnx_path(name, exporter, options.seeded)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    reference = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    batches = [zoo.inputs(name, batch) for batch in options.batch]
    cases = [(feeds, reference.run(None, feeds)[0]) for feeds in batches]
    worst = []
    for precision, mem in VARIANTS:
        with Model(path, options.device, mem, precision, no_host=True) as session:
            worst.append(np.max([relative_error(session.run(None, feeds)[0], y) for feeds, y in cases]))
            device = session.report()["device"]
    return device, worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=zoo.NAMES)
    parser.add_argument("--seeded", action="store_true", help="random weights; needs no network")
    parser.add_argument("--device")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    jobs = [(n, exporter, options) for n in options.names for exporter in zoo.exporters(n, options.seeded)]
    print_header(["Model", "Exporter", *(f"{precision}, {mem}" for precision, mem in VARIANTS)])
    failed, devices = False, set()
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        for (name, exporter, _), (device, worst) in zip(jobs, pool.imap(errors, jobs)):
            print_row([name, exporter, *(f"{error:.1e}" for error in worst)])
            failed |= not all(error <= LIMITS[precision] for error, (precision, _) in zip(worst, VARIANTS))
            devices.add(device)
    print(f"\nclinfer ran on {', '.join(devices)}, with no node on the host.")
    if failed:
        sys.exit("an error is above its limit")


if __name__ == "__main__":
    main()
