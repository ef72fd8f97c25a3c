"""What tuning gains, image against buffer, direct against im2col, and `bench` against a stopwatch.

    python -m benchmarks.tuning [--seeded] [--only PART] [--budget SECONDS] [--batch N] [NAME...]

It works in a cache of its own, and exits 1 if a tuned plan is slower than the default beyond noise,
if `bench` is more than 15% from the stopwatch, or if two variants disagree.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import zoo
from benchmarks.timing import launches_alone, median_ms, print_header, print_row
from clinfer.ir.tensor import Array
from clinfer.runtime.devices import choose_device
from clinfer.tools.bench.timing import Effort, bench
from clinfer.tools.shared.setup import Setup
from clinfer.tools.shared.stopwatch import is_faster, time_in_turns
from clinfer.tools.tune.tuner import tune

HEADERS = {
    "tuning": [
        "Model",
        "Default ms",
        "Tuned ms",
        "Gain",
        "Candidates",
        "Choices kept",
        "Slower beyond noise",
    ],
    "storage": ["Model", "Buffer ms", "Image ms", "Image / buffer"],
    "method": ["Model", "Direct ms", "im2col ms", "im2col / direct"],
    "truth": [
        "Model",
        "bench ms",
        "Stopwatch ms",
        "Difference",
        "Stopwatch before",
        "Stopwatch after",
        "Layers ms",
        "Idle ms",
        "Launches by stopwatch ms",
        "Bound by",
    ],
}
PARTS = ("variants", "stopwatch", "tuning")
NOISE = 0.03
MOST_DIFFERENCE = 0.15

Feeds = dict[str, Array]
Rows = dict[str, list[list[str]]]


def stopwatch(run: Callable[[], object], seconds: float) -> list[float]:
    """A plain loop, which shares no code with `bench`."""
    times: list[float] = []
    while not times or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def compare_variants(name: str, setup: Setup, feeds: Feeds, seconds: float, rows: Rows) -> bool:
    variants = {"buffer": replace(setup, mem="buffer")}
    if choose_device(setup.device).info.has_images:
        variants["image"] = replace(setup, mem="image")
    if any(node.op == "Conv" for node in setup.outline().nodes):
        variants["im2col"] = replace(setup, mem="buffer", conv="im2col")
        variants["direct"] = replace(setup, mem="buffer", conv="direct")
    results = dict(
        zip(variants, bench(list(variants.values()), feeds, Effort(seconds, warmup=1, starts=False)))
    )
    for table, first, second in (("storage", "buffer", "image"), ("method", "direct", "im2col")):
        if other := results.get(second):
            base = results[first].median_ms
            rows[table].append(
                [name, f"{base:.2f}", f"{other.median_ms:.2f}", f"{other.median_ms / base:.2f}"]
            )
    return all(result.agrees for result in results.values())


def check_bench(name: str, setup: Setup, feeds: Feeds, seconds: float, rows: Rows) -> bool:
    """The stopwatch has a session of its own, and takes a turn after each of `bench`'s.

    It also runs before and after, alone. Those two show how far the host drifts, and would expose
    a `bench` that slowed the whole process. Another times the launches alone, against the profile.
    """
    with setup.session() as session:
        run, launches = partial(session.run, None, feeds), launches_alone(session, feeds)
        run()
        before, watches, launch_times = stopwatch(run, seconds / 2), [], []

        def take_turn() -> None:
            watches.extend(stopwatch(run, seconds / 10))
            launch_times.extend(median_ms([launches], seconds / 20))

        (result,) = bench([setup], feeds, Effort(seconds, starts=False), after_turn=take_turn)
        after = stopwatch(run, seconds / 2)
    watched, *alone = (1e3 * statistics.median(times) for times in (watches, before, after))
    difference, layers = result.median_ms / watched - 1, sum(layer.ms for layer in result.profile.layers)
    parts = (layers, result.profile.idle_ms, statistics.median(launch_times))
    times = [f"{ms:.2f}" for ms in (result.median_ms, watched, *alone, *parts)]
    rows["truth"].append([name, *times[:2], f"{difference:+.1%}", *times[2:], result.bound_by])
    return abs(difference) <= MOST_DIFFERENCE


def check_tuning(name: str, setup: Setup, feeds: Feeds, seconds: float, rows: Rows, budget: float) -> bool:
    run_default = partial(setup.session().run, None, feeds)
    run_default()
    outcome = tune(setup, feeds, budget)
    run_tuned = partial(setup.session().run, None, feeds)
    run_tuned()
    before, after = time_in_turns([run_default, run_tuned], seconds)
    slower = is_faster(before, after, NOISE)
    times = [f"{before.median * 1e3:.2f}", f"{after.median * 1e3:.2f}", f"{before.median / after.median:.2f}"]
    counts = [str(outcome.tried), str(len(outcome.winners) * outcome.kept)]
    rows["tuning"].append([name, *times, *counts, "yes" if slower else "no"])
    Path(outcome.file).unlink()  # the next model's default must be untuned
    return not slower


def measure(name: str, setup: Setup, options: argparse.Namespace, rows: Rows) -> bool:
    """Add the model's rows, and say whether all its checks held."""
    setup.start_drivers()
    on_cpu = choose_device(setup.device).info.is_cpu
    feeds, seconds = zoo.inputs(name, options.batch), options.seconds or (3.0 if on_cpu else 0.6)
    parts = {
        "variants": compare_variants,
        "stopwatch": check_bench,
        "tuning": partial(check_tuning, budget=options.budget or (60.0 if on_cpu else 20.0)),
    }
    held = [parts[part](name, setup, feeds, seconds, rows) for part in options.only or PARTS]
    return all(held)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Measure tuning and the instruments on the reference models."
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(zoo.NAMES)}")
    parser.add_argument("--seeded", action="store_true", help="random weights; needs no network")
    parser.add_argument("--budget", type=float, help="seconds of tuning a model; default 60, or 20 on a GPU")
    parser.add_argument("--seconds", type=float, help="of timing a variant; default 3, or 0.6 on a GPU")
    parser.add_argument("--only", action="append", choices=PARTS, help="repeatable; default: all")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--precision", default="fp32", choices=("fp32", "fp16"))
    parser.add_argument("--device")
    options = parser.parse_args()
    rows: Rows = {table: [] for table in HEADERS}
    failed = []
    with tempfile.TemporaryDirectory(prefix="clinfer-tuning-") as cache:
        try:
            for name in options.names or zoo.NAMES:
                path, start = zoo.onnx_path(name, seeded=options.seeded), time.perf_counter()
                setup = Setup(path, device=options.device, precision=options.precision, cache_dir=Path(cache))
                if not measure(name, setup, options, rows):
                    failed.append(name)
                print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
        finally:
            for table, header in HEADERS.items():
                if rows[table]:
                    print_header(header)
                for row in rows[table]:
                    print_row(row)
        print(f"\n{choose_device(options.device).info.name}, {options.precision}, batch {options.batch}")
    if failed:
        sys.exit(f"a check failed for {', '.join(failed)}")


if __name__ == "__main__":
    main()
