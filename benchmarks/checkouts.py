"""This checkout against another one, such as the last release: what a change costs or gains.

    git worktree add ../before COMMIT
    python -m benchmarks.checkouts ../before [--device gpu] [--batch 1 32] [--precision fp32 fp16] [NAME...]

Each side of each row has a process of its own. They compile at once, and are then timed in turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks import zoo
from benchmarks.timing import launches_alone, median_ms, print_header, print_row

HERE = Path(__file__).resolve().parent.parent


def sides(name: str, precision: str, device: str, batches: list[int]) -> dict:
    """What to time, by the rest of its row's title."""
    from benchmarks.cpu import FIELD_FEEDS, case
    from clinfer.engine.model import Model

    path, feeds = case(name, seeded=True)
    session, timed = Model(path, device, precision=precision), {}
    for batch in [1] if name in FIELD_FEEDS else batches:
        feeds = feeds if name in FIELD_FEEDS else zoo.inputs(name, batch)
        timed[f"batch {batch}"] = run = partial(session.run, None, feeds)
        for _ in range(3):
            run()
        if device == "gpu":
            timed[f"batch {batch} without transfers"] = launches_alone(session, feeds)
    print(f"{name} ran on {session.report()['device']}, from {Path.cwd()}", file=sys.stderr)
    return timed


def serve(*settings) -> None:
    """Runs with one checkout's packages. Each line of input asks for so many seconds of timing."""
    timed = sides(*settings)
    print(flush=True)
    for line in sys.stdin:
        print(json.dumps(dict(zip(timed, median_ms(list(timed.values()), float(line), turns=1)))), flush=True)


def started(checkout: Path, *settings) -> subprocess.Popen:
    code = f"import runpy; runpy.run_path({__file__!r})['serve'](*{settings!r})"
    shared = {"CLINFER_ZOO": os.environ.get("CLINFER_ZOO") or str(HERE / "build" / "zoo")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, "-c", code], cwd=checkout, env=os.environ | shared, **pipes)
    server.stdout.readline()
    return server


def ask(server: subprocess.Popen, seconds: float) -> dict:
    print(seconds, file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("names", nargs="*", default=zoo.ALL_NAMES)
    parser.add_argument("--device", default="cpu", choices=["cpu", "gpu"])
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--precision", nargs="+", default=["fp32"])
    parser.add_argument("--seconds", type=float, default=3, help="for each side of each row")
    parser.add_argument("--turns", type=int, default=12)
    options = parser.parse_args()
    cases, ratios = list(product(options.precision, options.names)), {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        starts = [
            [
                pool.submit(started, x, name, precision, options.device, options.batch)
                for x in (options.other, HERE)
            ]
            for precision, name in cases
        ]
    print_header(["Model", "Run", "Other, ms", "This, ms", "Ratio"])
    for (precision, name), pair in zip(cases, starts):
        servers = [start.result() for start in pair]
        turns = [[ask(x, options.seconds / options.turns) for x in servers] for _ in range(options.turns)]
        for title in turns[0][0]:
            before, after = (statistics.median(turn[side][title] for turn in turns) for side in (0, 1))
            ratio = statistics.median(new[title] / old[title] for old, new in turns)
            ratios.setdefault(f"{precision}, {title}", []).append(ratio)
            print_row([name, f"{precision}, {title}", f"{before:.3f}", f"{after:.3f}", f"{ratio:.3f}"])
        for server in servers:
            server.communicate()
    for title, each in ratios.items():
        print(f"{title}: geometric mean {statistics.geometric_mean(each):.3f}")


if __name__ == "__main__":
    main()
