"""How soon ResNet-50 answers, and what waiting for it costs.

python -m benchmarks.startup [--seeded] [--device DEVICE] [warm] [cold] [power]

warm   a whole `clinfer run` on a filled cache, against a script that uses ONNX Runtime
cold   the same with every cache empty, against tinygrad's OpenCL backend on the same device
power  the time and the processor use of a long run, in each power mode
"""

import argparse
import importlib.metadata
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import startup_peers, zoo
from benchmarks.first_answer import AS_USERS_DO, wait_for_compilers
from benchmarks.timing import print_header, print_row, relative_error, replay_of
from clinfer.cache.drivers import CACHE_VARIABLES
from clinfer.engine.model import Model
from clinfer.runtime.replay import Replay

MODEL = "resnet50"
LONG_RUN = 0.05  # seconds


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder
        self.model, self.input = zoo.onnx_path(MODEL, seeded=options.seeded), folder / "input.npy"
        np.save(self.input, zoo.inputs(MODEL, 1)["input"])
        # An installed package has its bytecode, and a checkout may not: give every side the same.
        unset = (*CACHE_VARIABLES, "PYTHONDONTWRITEBYTECODE")
        self.env = {name: value for name, value in os.environ.items() if name not in unset}
        self.env |= {
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
            "CLINFER_CACHE_DIR": str(folder / "warm"),
        }
        self.driver = self.start_driver()[1]

    def process(self, *arguments: object, **env: str) -> tuple[float, dict[str, Any]]:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *map(str, arguments)], env=self.env | env, capture_output=True, text=True
        )
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(f"a process failed with status {done.returncode}:\n{done.stderr[-3000:]}")
        return seconds, json.loads(done.stdout[done.stdout.index("{") :])

    def start_driver(self) -> tuple[float, dict[str, Any]]:
        return self.process("-c", startup_peers.DRIVER, self.options.device)

    def clinfer(self, **env: str) -> tuple[float, dict[str, Any]]:
        flags = ["-o", self.folder / "ours.npy", "--device", self.driver["index"], "--json"]
        return self.process("-m", "clinfer", "run", self.model, self.input, *flags, **env)

    def peer(self, script: str, *more: str, **env: str) -> tuple[float, dict[str, Any]]:
        return self.process("-c", script, self.model, self.input, self.folder / "theirs.npy", *more, **env)

    def report(self, sides: dict[str, list[tuple[float, dict[str, Any]]]]) -> None:
        """The first side is clinfer, and the second its peer."""
        print_header(["Process", "Ran on", "Median, s", "Range, s"])
        medians = []
        for name, runs in sides.items():
            times = [seconds for seconds, _ in runs]
            medians.append(statistics.median(times))
            print_row(
                [name, runs[0][1]["device"], f"{medians[-1]:.3f}", f"{min(times):.3f} to {max(times):.3f}"]
            )
        ours = [report for _, report in sides["clinfer"]]
        phases = {
            name: statistics.median(r["timings_ms"][name] for r in ours) for name in ours[0]["timings_ms"]
        }
        error = relative_error(np.load(self.folder / "ours.npy"), np.load(self.folder / "theirs.npy"))
        print(
            f"\nclinfer takes {medians[0] / medians[1]:.2f} of its peer's time; they differ by {error:.1e}."
        )
        print(f"Programs compiled: {max(report['programs_compiled'] for report in ours)}.")
        print("In clinfer, ms: " + ", ".join(f"{name} {ms:.0f}" for name, ms in phases.items()) + ".")
        if not error <= 1e-3:
            sys.exit("the answers differ")

    def warm(self) -> None:
        if not (peer := installed("onnxruntime")):
            return
        self.clinfer()  # waits for its final kernels
        sides = {
            "clinfer": partial(self.clinfer, **AS_USERS_DO),
            peer: lambda: self.peer(startup_peers.ONNXRUNTIME),
            "Python, pyopencl and the driver alone": self.start_driver,
        }
        rounds = [[side() for side in sides.values()] for _ in range(2 + self.options.rounds)][2:]
        self.report(dict(zip(sides, map(list, zip(*rounds)))))
        own = statistics.median(driver["seconds"] for *_, (_, driver) in rounds)
        print(f"The driver's own start-up, to a first queue: {own:.3f} s.")

    def cold(self) -> None:
        if not (peer := installed("tinygrad")):
            return
        for modules in (
            "clinfer.cli, clinfer.tools.cache.warm, clinfer.loader, clinfer.ops.lowering, "
            "clinfer.schedule.scheduler",
            "tinygrad.nn.onnx, tinygrad.runtime.ops_cl",
        ):
            self.process("-c", f"import {modules}; print('{{}}')", DEV="CL")  # only to write their bytecode
        loader = {"DEV": "CL", "OPENCL_PATH": self.driver["loader"], "PYOPENCL_HOME": self.driver["home"]}
        # pyopencl's loader finds the embedded PoCL beside itself.
        folders = [os.path.dirname(self.driver["loader"]), os.environ.get("LD_LIBRARY_PATH")]
        loader["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        ours, theirs = [], []
        for _ in range(self.options.cold_rounds):
            empty = Path(tempfile.mkdtemp(dir=self.folder))
            ours.append(
                self.clinfer(CLINFER_CACHE_DIR=str(empty / "ours"), XDG_CACHE_HOME=str(empty), **AS_USERS_DO)
            )
            wait_for_compilers(empty / "ours")
            caches = {name: str(empty / name) for name in (*CACHE_VARIABLES, "XDG_CACHE_HOME", "CACHEDB")}
            theirs.append(self.peer(startup_peers.TINYGRAD, json.dumps(self.driver), **loader, **caches))
        self.report({"clinfer": ours, peer: theirs})
        if ours[0][1]["device"] != theirs[0][1]["device"]:
            sys.exit("the two ran on different devices")

    def power(self) -> None:
        sessions = {
            mode: Model(self.model, self.driver["index"], cache_dir=self.folder / "warm", power=mode)
            for mode in ("high", "normal", "low")
        }
        batch = 1
        while True:  # until the wait alone is long
            feeds = zoo.inputs(MODEL, 1)
            feeds = {name: array.repeat(batch, axis=0) for name, array in feeds.items()}
            timed_run(
                replay := replay_of(sessions["high"], feeds), feeds
            )  # a first run waits in its launches
            if (wait := timed_run(replay, feeds)[1]) >= LONG_RUN:
                break
            batch = math.ceil(batch * min(1.1 * LONG_RUN / wait, 16))
        samples: dict[str, list[tuple[float, float, float]]] = {mode: [] for mode in sessions}
        replays = {mode: replay_of(session, feeds) for mode, session in sessions.items()}
        for _ in range(2 + 4 * self.options.rounds):
            for mode, replay in replays.items():
                samples[mode].append(timed_run(replay, feeds))
        print_header(["Mode", "Run, ms", "Against high", "Wait, ms", "Share of a core while waiting"])
        least = statistics.median(run for run, _, _ in samples["high"][2:])
        for mode, rows in samples.items():
            runs, waits, used = zip(*rows[2:])
            run, wait = statistics.median(runs), statistics.median(waits)
            cells = [f"{1e3 * run:.2f}", f"{run / least - 1:+.1%}", f"{1e3 * wait:.2f}"]
            print_row([mode, *cells, f"{sum(used) / sum(waits):.1%}"])
        print(f"\nBatch {batch}, on {sessions['low'].report()['device']}. The share is the whole process's,")
        print("so on a CPU device it includes the kernels.")


def timed_run(replay: Replay, feeds: dict[str, Any]) -> tuple[float, float, float]:
    """Seconds of the whole run, of its wait, and of processor time during that wait."""
    start = time.perf_counter()
    replay.upload(feeds)
    launched = replay.start()
    waiting, used = time.perf_counter(), time.process_time()
    replay.download(launched)
    end = time.perf_counter()
    return end - start, end - waiting, time.process_time() - used


def installed(package: str) -> str | None:
    """Its name and version."""
    if importlib.util.find_spec(package) is None:
        print(f"Skipped: it needs `pip install {package}`.")
        return None
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return package


def main() -> None:
    parts = {"warm": Bench.warm, "cold": Bench.cold, "power": Bench.power}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all three")
    parser.add_argument("--seeded", action="store_true", help="random weights; needs no network")
    parser.add_argument("--device", default=os.environ.get("CLINFER_DEVICE", ""), help="clinfer's device")
    parser.add_argument(
        "--rounds", type=int, default=9, help="of warm starts; power takes four times as many"
    )
    parser.add_argument("--cold-rounds", type=int, default=1)
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in parts]:
        parser.error(f"no part {unknown[0]!r}; choose from {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        print(f"{bench.model.name} on {bench.driver['device']}, driver {bench.driver['driver']}.")
        for part in options.parts or parts:
            print(f"\n## {part}\n", flush=True)
            parts[part](bench)


if __name__ == "__main__":
    main()
