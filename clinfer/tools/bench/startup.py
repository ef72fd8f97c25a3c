"""Times a start as a user meets it: a new process, from its launch to the first outputs."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from clinfer.cache.drivers import CACHE_VARIABLES
from clinfer.errors import DeviceError
from clinfer.ir.tensor import Array
from clinfer.resources import PACKAGE
from clinfer.tools.shared.setup import Setup

_CHILD = """
import json, sys, time
request = json.loads(sys.argv[1])
sys.path.append(request["path"])
import numpy
from clinfer.engine.model import Model
feeds = {name: numpy.load(file) for name, file in request["feeds"].items()}
session = Model(request["model"], **request["options"])
for port in session.inputs:
    if port.name in feeds and feeds[port.name].dtype.kind == "V":  # a file cannot name bfloat16
        feeds[port.name] = feeds[port.name].view(port.dtype)
session.run(None, feeds)
print(json.dumps([time.time(), session.report()["programs_compiled"]]))
"""


@dataclass(frozen=True)
class Starts:
    cold_ms: float | None = None
    warm_ms: float | None = None


def _start(setup: Setup, files: Mapping[str, str], environment: Mapping[str, str]) -> tuple[float, bool]:
    """The milliseconds, and whether anything was compiled."""
    options = asdict(setup)
    request = {"model": options.pop("model"), "options": options, "feeds": files, "path": PACKAGE.parent}
    # -P keeps the current folder's files from standing in for modules.
    command = [sys.executable, "-P", "-c", _CHILD, json.dumps(request, default=os.fspath)]
    launched = time.time()
    child = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})
    if child.returncode:
        reason = (child.stderr.strip().splitlines() or [f"status {child.returncode}"])[-1]
        raise DeviceError(f"the process that times a start failed: {reason}")
    finished, compiled = json.loads(child.stdout.splitlines()[-1])
    return (finished - launched) * 1e3, compiled > 0


def time_starts(setup: Setup, feeds: Mapping[str, Array], cold: bool) -> Starts:
    """The warm start, from a cache that has the model; with `cold`, also one with every cache empty."""
    if not all(isinstance(feed, np.ndarray) for feed in feeds.values()):
        return Starts()  # a sequence has no file to reach the new process in
    with tempfile.TemporaryDirectory(prefix="clinfer-start-") as scratch:
        folder = Path(scratch)
        files = {name: str(folder / f"{index}.npy") for index, name in enumerate(feeds)}
        for name, array in feeds.items():
            np.save(files[name], array.astype(str) if array.dtype.kind == "O" else array)
        if isinstance(setup.model, bytes):
            (folder / "model.onnx").write_bytes(setup.model)
            setup = replace(setup, model=folder / "model.onnx")
        cold_ms = warm_ms = None
        if cold:
            empty = replace(setup, cache_dir=folder / "cache", require_cache=False)
            cold_ms, _ = _start(empty, files, {name: str(folder / name) for name in CACHE_VARIABLES})
        if setup.use_cache:
            ms, compiled = _start(setup, files, {})
            warm_ms = None if compiled else ms
        return Starts(cold_ms, warm_ms)
