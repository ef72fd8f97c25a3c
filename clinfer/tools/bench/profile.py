"""Where a run's time goes on the device, from the timestamps of OpenCL events."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from clinfer.engine.device.executor import Engine
from clinfer.engine.model import Model
from clinfer.engine.running.runner import Trace
from clinfer.errors import DeviceError
from clinfer.ir.tensor import Array
from clinfer.plan.plan import Launch, LayerInfo, Plan
from clinfer.runtime.devices import driver_errors
from clinfer.runtime.executable import ResidentPlan
from clinfer.runtime.replay import Replay
from clinfer.runtime.stream import Stream
from clinfer.runtime.waiting import open_queue
from clinfer.tools.bench.held_runs import HeldRuns, KernelTimes
from clinfer.tools.bench.stages import layer_times

_MOST_RUNS = 200
UPLOAD, DOWNLOAD = -1, -2

Use = tuple[
    ResidentPlan, tuple[int, ...], Mapping[str, Array], int
]  # with its sizes, inputs, and how often it runs


@dataclass(frozen=True)
class LayerTime:
    name: str
    nodes: tuple[str, ...]
    ops: tuple[str, ...]
    kernel: str
    launches: int
    ms: float
    gflops_per_s: float
    gb_per_s: float


@dataclass(frozen=True)
class Profile:
    """Means over the middle half of the runs, so that the layers add up to `device_ms`."""

    device_ms: float  # in kernels
    idle_ms: float  # between one kernel's end and the next one's start
    enqueue_ms: float  # that the host spends launching
    upload_ms: float
    download_ms: float
    launches: int
    layers: list[LayerTime]
    timeline: list[tuple[int, float, float]]  # of a typical run: (layer or transfer, start, end) in µs


def uses_of_a_run(session: Model, feeds: Mapping[str, Array]) -> list[Use]:
    """What a run of the session asks of the device."""
    session.run(None, feeds, trace=(trace := Trace()))
    visits = trace.visits.values()
    return [
        (v.loaded.work, v.variables, v.feeds, v.count)
        for v in visits
        if isinstance(v.loaded.work, ResidentPlan)
    ]


@dataclass(frozen=True)
class _Run:
    """One use of one plan."""

    kernels: KernelTimes
    stamps: list[tuple[int, int, int]]  # (layer or transfer, start, end) in ns
    layer_ms: Array

    def transfer_ms(self, way: int) -> float:
        return sum(end - start for owner, start, end in self.stamps if owner == way) / 1e6


class Profiler:
    """Replays the device's share of a run, on a profiling queue. A loop's trips all get its first inputs."""

    def __init__(self, engine: Engine, uses: Sequence[Use]) -> None:
        with driver_errors("opening a profiling queue"):
            queue = open_queue(engine.device, engine.power, True)
        self._held = HeldRuns(engine.device, queue) if engine.device.info.quirks.costly_events else None
        self._event_scale = Fraction(engine.info.event_scale)  # a float would round the clock
        self._calls: list[tuple[Replay, Mapping[str, Array]]] = []
        self._layers: list[LayerInfo] = []
        self._repeats: list[int] = []
        self._owners: dict[Replay, list[int]] = {}  # each launch's layer, counted over all plans
        self._separate: dict[Replay, tuple[Sequence[Launch], int]] = {}  # and the number of its first layer
        for used, variables, feeds, count in uses:
            used.join_launches()
            twin = Replay(used.linked, Stream(engine.device, queue, engine.power), variables)
            self._calls += [(twin, feeds)] * count
            self._owners[twin] = [len(self._layers) + launch.layer for launch in twin.plan.launches]
            self._separate[twin] = used.plan.launches, len(self._layers)
            self._layers += twin.plan.layers
            self._repeats += [count] * len(twin.plan.layers)
        self._launch_owners = np.array([n for twin, _ in self._calls for n in self._owners[twin]], int)
        self._no_time = np.zeros(len(self._layers))
        self._runs: list[list[_Run]] = []

    @property
    def plans(self) -> list[Plan]:
        return [executable.plan for executable in self._owners]

    def forget(self) -> None:
        """Drop the runs so far. The first has more events than later ones, and must not count."""
        self._runs.clear()

    def run(self) -> None:
        self._runs = [*self._runs[-_MOST_RUNS:], [self._timed_run(*call) for call in self._calls]]

    def _timed_run(self, executable: Replay, feeds: Mapping[str, Array]) -> _Run:
        run = self._stamped_run(executable, feeds)
        if self._held is None:
            return run
        kernels = self._held.kernel_times(executable, feeds)
        return _Run(kernels, run.stamps, self._by_layer(executable, kernels.launch_ms))

    def _stamped_run(self, executable: Replay, feeds: Mapping[str, Array]) -> _Run:
        uploads = executable.upload(feeds)
        start = time.perf_counter()
        launches = executable.enqueue()
        enqueue_ms = (time.perf_counter() - start) * 1e3
        downloads: list[cl.Event] = []
        executable.download(launches, downloads)
        owners = [UPLOAD] * len(uploads) + self._owners[executable] + [DOWNLOAD] * len(downloads)
        with driver_errors("reading timestamps"):
            executable.queue.finish()
            events = (*uploads, *launches, *downloads)
            scale = self._event_scale
            stamps = [
                (owner, round(event.profile.start * scale), round(event.profile.end * scale))
                for owner, event in zip(owners, events)
            ]
        kernels = [(begin, end) for owner, begin, end in stamps if owner >= 0]
        idle_ms = sum(max(after[0] - before[1], 0) for before, after in pairwise(kernels)) / 1e6
        times = KernelTimes(np.array([end - begin for begin, end in kernels]) / 1e6, idle_ms, enqueue_ms)
        return _Run(times, stamps, self._by_layer(executable, times.launch_ms))

    def _by_layer(self, executable: Replay, launch_ms: Array) -> Array:
        (launches, first), times = self._separate[executable], self._no_time.copy()
        times[first : first + len(executable.plan.layers)] = layer_times(executable, launches, launch_ms)
        return times

    def time_layers(self) -> Array:
        """Each layer's milliseconds in one more run, timestamps included: enough to compare two plans."""
        if held := self._held:
            return sum(
                (self._by_layer(call[0], held.stamped_ms(*call)) for call in self._calls), self._no_time
            )
        return sum((self._stamped_run(*call).layer_ms for call in self._calls), self._no_time)

    def profile(self) -> Profile:
        ranked = sorted(self._runs, key=lambda runs: sum(run.kernels.launch_ms.sum() for run in runs))
        middle = ranked[len(ranked) // 4 : len(ranked) - len(ranked) // 4]

        def mean(part: Callable[[_Run], float]) -> float:
            return sum(part(run) for runs in middle for run in runs) / len(middle)

        layer_ms = np.mean([sum((run.layer_ms for run in runs), self._no_time) for runs in middle], axis=0)
        launches = np.bincount(self._launch_owners, minlength=len(self._layers))
        layers = []
        for info, repeats, count, ms in zip(
            self._layers, self._repeats, launches.tolist(), layer_ms.tolist()
        ):
            rate = repeats / ms / 1e6 if ms else 0.0
            rates = (info.flops * rate, info.traffic * rate)
            layers.append(LayerTime(info.name, info.nodes, info.ops, info.kernel, count, ms, *rates))
        stamps = [stamp for run in ranked[len(ranked) // 2] for stamp in run.stamps]
        origin = min((start for _, start, _ in stamps), default=0)
        return Profile(
            device_ms=float(layer_ms.sum()),
            idle_ms=mean(lambda run: run.kernels.idle_ms),
            enqueue_ms=mean(lambda run: run.kernels.enqueue_ms),
            upload_ms=mean(lambda run: run.transfer_ms(UPLOAD)),
            download_ms=mean(lambda run: run.transfer_ms(DOWNLOAD)),
            launches=len(self._launch_owners),
            layers=layers,
            timeline=[(owner, (start - origin) / 1e3, (end - origin) / 1e3) for owner, start, end in stamps],
        )


def write_trace(path: Path, profiles: Sequence[tuple[str, Profile]]) -> None:
    """One run of each titled profile, in the Trace Event format that Perfetto opens."""
    events: list[dict[str, Any]] = []
    for process, (title, profile) in enumerate(profiles, 1):
        events.append({"ph": "M", "pid": process, "name": "process_name", "args": {"name": title}})
        for thread, name in enumerate(("kernels", "transfers"), 1):
            events.append(
                {"ph": "M", "pid": process, "tid": thread, "name": "thread_name", "args": {"name": name}}
            )
        for owner, start, end in sorted(profile.timeline, key=lambda entry: entry[1]):
            event: dict[str, Any] = {"ph": "X", "pid": process, "ts": start, "dur": end - start}
            if owner < 0:
                event |= {"tid": 2, "cat": "transfer", "name": "upload" if owner == UPLOAD else "download"}
            else:
                layer = profile.layers[owner]
                details = {"kernel": layer.kernel, "nodes": layer.nodes, "ops": layer.ops}
                event |= {"tid": 1, "cat": "kernel", "name": layer.name, "args": details}
            events.append(event)
    try:
        path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), encoding="utf-8")
    except OSError as error:
        raise DeviceError(f"cannot write the trace {path}: {error.strerror}") from None
