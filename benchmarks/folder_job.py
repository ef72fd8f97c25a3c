"""A folder job's throughput against `clinfer bench`, and its memory at ten times the files.

    python -m benchmarks.folder_job [--model resnet18] [--files 2000] [--batch N] [--device D]

A job is timed from the start of its process to the end, with a warm cache. Its files are links to 64 distinct
ones, so they come from the page cache and the disk is not measured.
On a GPU the start is much of a small job: `--files 20000 --seconds 1 --no-memory` is a short run.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import print_header, print_row
from clinfer.files import load_feeds
from clinfer.files.preprocessing import parse_preprocessing
from clinfer.ir.graph import Port
from clinfer.runtime.process import usable_cores

DISTINCT = 64
SHAPE = (1, 3, 224, 224)
PHOTO = (500, 375)  # the commonest size in ImageNet
LEAST_SHARE, MOST_GROWTH = 0.8, 1.1


@dataclass
class Finished:
    report: dict
    seconds: float
    peak_mib: float


def clinfer(*arguments: object) -> Finished:
    line = [sys.executable, "-m", "clinfer", *map(str, arguments), "--json"]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        child = subprocess.Popen(line, stdout=out, stderr=err)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if child.returncode:
            sys.exit(err.read())
        return Finished(
            json.load(out), seconds, usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)
        )


def write_samples(folder: Path, suffix: str) -> list[Path]:
    rng, paths = np.random.default_rng(0), [folder / f"{index}{suffix}" for index in range(DISTINCT)]
    for path in paths:
        if suffix == ".npy":
            np.save(path, rng.standard_normal(SHAPE, np.float32))
        else:  # smooth shapes under grain, which compress about as a photograph does
            shapes = Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).resize(PHOTO)
            grainy = np.asarray(shapes) + rng.normal(0, 12, (*PHOTO[::-1], 1))
            Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return paths


def run_job(samples: list[Path], count: int, model: str, options: list[object]) -> Finished:
    with tempfile.TemporaryDirectory(dir=samples[0].parent) as scratch:
        source = Path(scratch, "in")
        source.mkdir()
        for index in range(count):
            os.link(samples[index % DISTINCT], source / f"{index}{samples[0].suffix}")
        finished = clinfer("run", model, source, "-o", Path(scratch, "out"), *options)
    if finished.report["files"]["done"] != count:
        sys.exit(f"the job did not run every file: {finished.report['files']}")
    return finished


def _decode(samples: list[Path], seconds: float, start: Barrier, rates: "SimpleQueue[float]") -> None:
    ports, steps = [Port("x", np.dtype(np.float32), SHAPE)], parse_preprocessing("imagenet")
    load_feeds(ports, samples[:1], preprocessing=steps)
    start.wait()
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        load_feeds(ports, [samples[count % DISTINCT]], preprocessing=steps)
        count += 1
    rates.put(count / elapsed)


def decoding_rate(samples: list[Path], seconds: float) -> float:
    """Files a second that a process on every core reads and preprocesses, once all have started."""
    context = multiprocessing.get_context("spawn")
    arguments = (
        samples,
        seconds,
        context.Barrier(usable_cores(), timeout=60),
        (rates := context.SimpleQueue()),
    )
    processes = [context.Process(target=_decode, args=arguments) for _ in range(usable_cores())]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit("a decoding process failed")
    return sum(rates.get() for _ in processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="resnet18", help="one that takes batch x 3 x 224 x 224")
    parser.add_argument("--files", type=int, default=2000)
    parser.add_argument("--batch", type=int, help="default: the job's own")
    parser.add_argument("--device")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--seconds", type=float, default=5, help="for each run of bench, and of decoding")
    parser.add_argument("--no-memory", action="store_true", help="leave out the job of ten times the files")
    given = parser.parse_args()
    shared = ["--precision", given.precision, *(["--device", given.device] if given.device else [])]
    options = [*shared, *(["--batch", given.batch] if given.batch else [])]

    with tempfile.TemporaryDirectory() as scratch:
        arrays, photos = (write_samples(Path(scratch), suffix) for suffix in (".npy", ".jpg"))
        warming = run_job(arrays, max(DISTINCT, given.batch or 0), given.model, options).report
        shape = "x".join(map(str, (warming["batch"], *SHAPE[1:])))

        def bench() -> float:
            report = clinfer(
                "bench", given.model, "--shape", shape, "--seconds", given.seconds, *shared
            ).report
            return 1000 * warming["batch"] / report["results"][0]["median_ms"]

        before = bench()
        jobs = {".npy": run_job(arrays, given.files, given.model, options)}
        after = bench()
        jobs["JPEG"] = run_job(photos, given.files, given.model, [*options, "--preset", "imagenet"])
        if not given.no_memory:
            jobs[".npy, ten times"] = run_job(arrays, 10 * given.files, given.model, options)
        decoding = decoding_rate(photos, given.seconds)
        photo_size = np.mean([path.stat().st_size for path in photos]) / 1000

    limit = (before + after) / 2
    print(f"{given.model} in {given.precision} at batch {warming['batch']} on {warming['device']}")
    print(f"bench: {before:.1f} pictures a second before the first job, {after:.1f} after it")
    print(f"JPEGs are {PHOTO[0]}x{PHOTO[1]}, {photo_size:.0f} kB")
    print(f"{usable_cores()} processes that do nothing else decode {decoding:.0f} of them a second")
    print_header(["Input", "Files", "Files/s", "Of bench", "Of decoding", "Peak MiB of a process"])
    shares = {}
    for kind, job in jobs.items():
        count = job.report["files"]["done"]
        shares[kind] = count / job.seconds / limit
        alone = f"{count / job.seconds / decoding:.0%}" if kind == "JPEG" else ""
        print_row(
            [kind, count, f"{count / job.seconds:.1f}", f"{shares[kind]:.0%}", alone, f"{job.peak_mib:.0f}"]
        )

    devices = clinfer("devices", *shared[2:]).report
    if devices["devices"][devices["default"]]["kind"] == "cpu" and shares[".npy"] < LEAST_SHARE:
        sys.exit(f"missed: on a CPU the .npy job should reach {LEAST_SHARE:.0%} of bench")
    if not given.no_memory and jobs[".npy, ten times"].peak_mib > MOST_GROWTH * jobs[".npy"].peak_mib:
        sys.exit("missed: memory grows with the number of files")


if __name__ == "__main__":
    main()
