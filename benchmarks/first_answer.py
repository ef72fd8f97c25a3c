"""How soon a new model answers, whether any later run stalls, and when the final kernels take over.

python -m benchmarks.first_answer [--device DEVICE] [--seconds S] [--together] [--models A,B] [PART...]

new     from opening a session to its first answer, where only another model has run before
stalls  runs for some seconds from an empty cache, at a fixed shape and at changing ones
short   a first start that waits for its final kernels; and when a program that ran once has them

Each is a process of its own, with seeded weights. The exit status is 1 if the two tiers' answers differ.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import zoo
from benchmarks.timing import print_header, print_row

TOLERANCE = 1e-4
TASKS = "*/backlog/*/[0-9]*"  # in a cache
AS_USERS_DO = {"CLINFER_BACKGROUND": "1", "CLINFER_AWAIT_MEGAKERNELS": "0", "CLINFER_PROGRESS": "0"}


def feeds_of(name: str, size: int) -> dict[str, Any]:
    """`size` is the batch, or an eighth of the tokens."""
    if name != "minilm":
        return {key: array.repeat(size, axis=0) for key, array in zoo.inputs(name, 1).items()}
    return {key: np.ascontiguousarray(x[:, : 8 * size]) for key, x in zoo.inputs(name, 1).items()}


def measure(name: str, seconds: float, sizes: list[int]) -> dict[str, Any]:
    """In the process that is measured."""
    from clinfer.engine.model import Model

    path, feeds = zoo.onnx_path(name, seeded=True), [feeds_of(name, size) for size in sizes]
    opened, times, last_generic = time.perf_counter(), list[float](), 0
    with Model(path) as model:
        first = model.run(None, feeds[0])[0]
        report = {"first": time.perf_counter() - opened, **model.report()}
        ends = [report["first"]]
        while ends[-1] < report["first"] + seconds:
            started = time.perf_counter()
            model.run(None, feeds[(len(times) + 1) % len(feeds)])
            times.append(time.perf_counter() - started)
            ends.append(time.perf_counter() - opened)
            last_generic = last_generic if model.kernels == "final" else len(times)
        if not times:
            return report
        error = np.abs(model.run(None, feeds[0])[0] - first).max() / np.abs(first).max()
    rounds = [sum(times[at : at + 16]) for at in range(0, len(times) - 15, 16)] or [0.0]
    is_final = last_generic + len(feeds) < len(times)
    at_speed = next(at for at, x in enumerate(rounds) if x <= 1.15 * statistics.median(rounds[-5:]))
    return report | {
        "generic": statistics.median(times[: max(last_generic, 1)]),
        "median": statistics.median(times),
        "longest": max(times),
        "longest_at": ends[times.index(max(times))],
        "final": ends[last_generic] if is_final else None,
        "at_speed": ends[max(16 * at_speed, last_generic)] if is_final else None,
        "error": float(error),
    }


def has_compilers(cache: Path) -> bool:
    """Whether a process is at work on its backlog."""
    from clinfer.cache.backlog import Backlog
    from clinfer.cache.store import BACKLOG, Store

    store = Store(cache)
    seats = store.folder.glob(f"{BACKLOG}/*/seat-*")
    return any(not Backlog(store, x.parent.name).is_free(x.name.removeprefix("seat-")) for x in seats)


def wait_for_compilers(cache: Path) -> None:
    latest = time.monotonic() + 120
    while has_compilers(cache) or (any(cache.glob(TASKS)) and time.monotonic() < latest):
        time.sleep(0.2)


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder, self.names = options, folder, options.models.split(",")
        self.env = os.environ | AS_USERS_DO | {"CLINFER_DEVICE": options.device}

    def empty_cache(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def process(self, cache: Path, *arguments: str, **env: str) -> str:
        env = self.env | {"CLINFER_CACHE_DIR": str(cache)} | env
        done = subprocess.run([sys.executable, *arguments], env=env, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            sys.exit(f"a process failed with status {done.returncode}")
        return done.stdout

    def measure(self, cache: Path, name: str, seconds: float = 0, sizes: Any = None, **env: str) -> Any:
        call = f"measure{(name, seconds, sizes or [16 if name == 'minilm' else 1])!r}"
        script = f"from benchmarks.first_answer import *; print(json.dumps({call}))"
        return json.loads(self.process(cache, "-c", script, **env))

    def new(self) -> None:
        self.process(cache := self.empty_cache(), "-m", "clinfer", "run", "digits")
        print_header(["Model", "First answer, s", "Kernels", "Of which, ms"])
        for name in self.names:
            found = self.measure(cache, name)
            phases = ", ".join(f"{phase} {ms:.0f}" for phase, ms in found["timings_ms"].items())
            print_row([name, f"{found['first']:.2f}", found["kernels"], phases])
        self.process(cache, "-m", "clinfer", "cache", "clear")  # which ends its compilers
        wait_for_compilers(cache)

    def stalls(self) -> None:
        def row(name: str, sizes: list[int] | None) -> list[str]:
            found = self.measure(cache := self.empty_cache(), name, self.options.seconds, sizes)
            self.process(cache, "-m", "clinfer", "cache", "clear")
            if not found["error"] <= TOLERANCE:
                sys.exit(f"the tiers differ by {found['error']:.1e} on {name}")
            seconds = [
                f"{found[key]:.1f}" if found[key] else "never"
                for key in ("first", "final", "at_speed", "longest_at")
            ]
            times = [found["generic"], found["median"], found["longest"], 10 * found["median"] + 0.25]
            shapes = "changing" if sizes else "fixed"
            return [name, shapes, *seconds, *(f"{1e3 * x:.1f}" for x in times), f"{found['error']:.0e}"]

        changing = {
            name: [2, 5, 16, 3, 9, 4, 12, 7] if name == "minilm" else [2, 3, 5, 4] for name in self.names
        }
        cases = [(name, sizes) for name in self.names for sizes in (None, changing[name])]
        moments = ["First answer, s", "Final kernels", "Final speed", "Longest run"]
        print_header(["Model", "Shapes", *moments, "Generic, ms", "Median", "Longest", "Allowed", "Error"])
        with ThreadPoolExecutor(len(cases) if self.options.together else 1) as pool:
            for cells in pool.map(lambda case: row(*case), cases):
                print_row(cells)

    def short(self) -> None:
        print_header(
            ["Model", "With --no-background, s", "Without", "Compilers end after", "Then", "Compiled"]
        )
        for name in self.names:
            waiting = self.measure(self.empty_cache(), name, CLINFER_BACKGROUND="0")
            once, ended = self.measure(cache := self.empty_cache(), name), time.perf_counter()
            wait_for_compilers(cache)
            seconds = waiting["first"], once["first"], time.perf_counter() - ended
            again = self.measure(cache, name)
            print_row(
                [name, *(f"{x:.1f}" for x in seconds), again["kernels"], str(again["programs_compiled"])]
            )


def main() -> None:
    parts = {"new": Bench.new, "stalls": Bench.stalls, "short": Bench.short}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all three")
    parser.add_argument("--device", default=os.environ.get("CLINFER_DEVICE", ""))
    parser.add_argument("--models", default="resnet50,minilm")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--together", action="store_true", help="all rows of `stalls` at once, on many cores")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in parts]:
        parser.error(f"no part {unknown[0]!r}; choose from {', '.join(parts)}")
    for name in options.models.split(","):
        zoo.onnx_path(name, seeded=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for part in options.parts or parts:
            print(f"\n## {part}\n", flush=True)
            parts[part](Bench(options, Path(folder)))


if __name__ == "__main__":
    main()
