"""Checks and times candidates on typical problems, in a helper process."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from clinfer.engine.device.executor import Engine
from clinfer.engine.profile.calibration.candidates import Candidate, Result
from clinfer.errors import ClinferError
from clinfer.ir.graph import Graph, Node, Port
from clinfer.ir.layers import Network
from clinfer.ir.reference import evaluate_network
from clinfer.ir.tensor import Array
from clinfer.ops.lowering import lower
from clinfer.plan.capabilities import INSTRUCTIONS
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.options import Options
from clinfer.runtime.devices import Device, choose_device, driver_errors
from clinfer.runtime.programs import Programs
from clinfer.runtime.replay import Replay

_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}  # of the largest value, for every element
_CORES_A_SAMPLE = 4
_BURST_SECONDS, _BURSTS, _MOST_RUNS = 0.02, 3, 200
_DISTINCT = 2  # samples; a batch repeats them, so that the reference is quick


@cache
def _problem(calibration: str) -> tuple[Graph, Array]:
    """A graph and its samples. The sizes are odd, so that the edges of tiles are checked too."""
    rng = np.random.default_rng(0)
    steps: list[tuple[str, list[Array], dict[str, Any]]]
    if calibration == "reduction":
        samples = rng.standard_normal((_DISTINCT, 197, 780), np.float32)
        steps = [("LayerNormalization", [samples[0, 0]], {}), ("Softmax", [], {})]
    elif calibration == "bytes":
        samples = rng.integers(0, 256, (_DISTINCT, 64, 27, 29), np.uint8)
        filters = rng.integers(-127, 128, (120, 64, 3, 3), np.int8)
        steps = [("ConvInteger", [filters, np.array(7, np.uint8)], {"pads": (1,) * 4})]
    else:
        samples = rng.standard_normal((_DISTINCT, 64, 27, 29), np.float32)
        steps = [
            ("Conv", [rng.standard_normal((120, 64, 3, 3), np.float32) / 24], {"pads": (1,) * 4}),
            ("Relu", [], {}),
            ("Conv", [rng.standard_normal((252, 120, 1, 1), np.float32) / 11], {}),
        ]
    if calibration == "halves":
        # Two channels cancel. Where they are large, a sum in halves must become infinite, to be mended.
        filters = steps[0][1][0]
        filters[:, 0], filters[:, 1], samples[:, :2] = 4, -4, 0
    if samples.ndim == 4:
        steps.append(("Transpose", [], {"perm": (0, 2, 3, 1)}))  # which needs no copy
    nodes, weights = [], dict[str, Array]()
    for index, (op, arrays, attributes) in enumerate(steps):
        weights |= (own := {f"{index}.{place}": array for place, array in enumerate(arrays)})
        nodes.append(Node(op, op, (str(index), *own), (str(index + 1),), 18, attributes))
    ports = Port("0", samples.dtype, None), Port(str(len(steps)), None, None)
    return Graph(tuple(nodes), ports[:1], ports[1:], weights, 18), samples


def _inputs(calibration: str) -> list[Array]:
    """All have the same answer. The last is the one that is timed."""
    samples = _problem(calibration)[1]
    if calibration != "halves":
        return [samples]
    large = samples.copy()
    large[:, :2, 9, 9] = 20000
    return [large, samples]


def _lowered(calibration: str, batch: int) -> Network:
    graph, samples = _problem(calibration)
    return lower(graph, {"0": ((batch, *samples.shape[1:]), samples.dtype)}, [graph.outputs[0].name])


@cache
def _expected(calibration: str) -> Array:
    (result,) = evaluate_network(_lowered(calibration, _DISTINCT), {"0": _problem(calibration)[1]}).values()
    return result


def _burst(replay: Replay, runs: int) -> tuple[float, float]:
    """Seconds for a run, by the wall clock and by the events."""
    start = time.perf_counter()
    events = [replay.enqueue() for _ in range(runs)]
    with driver_errors("timing kernels"):
        replay.queue.finish()
        seconds = time.perf_counter() - start
        return seconds / runs, (events[-1][-1].profile.end - events[0][0].profile.start) / 1e9 / runs


class Trial:
    def __init__(self, candidate: Candidate, device: Device, info: DeviceInfo, programs: Programs) -> None:
        is_special = candidate.name != "plain" and candidate.calibration in ("fp32", "fp16")
        disable = ("megakernel",) if is_special else ("megakernel", "matrix")
        options = Options(candidate.mem, candidate.precision, conv="direct", disable=disable)
        self._candidate, self._engine = candidate, Engine(device, options, profiling=True)
        self._engine.programs = programs
        self._engine.info = replace(info, winners=((candidate.calibration, candidate.name),))
        is_product = candidate.calibration in ("portable", "fp32", "fp16", "weights")
        self._problem = "products" if is_product else candidate.calibration
        self._order = np.arange(-(-info.cores // _CORES_A_SAMPLE)) % _DISTINCT
        self._network = _lowered(self._problem, len(self._order))

    def kernels(self) -> dict[str, str]:
        return self._engine.schedule(self._network).plan.first_kernels

    def _is_in(self, kernels: Sequence[str]) -> bool:
        """Where the device's limits rule a variant out, a plan takes another."""
        name = self._candidate.name
        if self._problem != "products" or name in ("plain", "image"):
            return True
        return any(x.startswith(f"gemm_{'matrix' if name in INSTRUCTIONS else name}_") for x in kernels)

    def _is_right(self, replay: Replay, samples: Array) -> bool:
        (actual,), expected = replay.run({"0": samples[self._order]}).values(), _expected(self._problem)
        tolerance = 0 if self._problem == "bytes" else _TOLERANCES[self._candidate.precision]
        limit = tolerance * np.abs(expected).max()
        return all(np.abs(got - expected[at]).max() <= limit for got, at in zip(actual, self._order))

    def run(self) -> Result:
        try:
            replay = self._engine.replay(self._engine.compile(self._network))
            if not self._is_in(list(replay.plan.kernels)):
                return Result(fault="it does not fit the device")
            if not all(self._is_right(replay, samples) for samples in _inputs(self._problem)):
                return Result(fault="its answer is wrong", is_wrong=True)
            runs = min(int(_BURST_SECONDS / _burst(replay, 1)[0]) + 1, _MOST_RUNS)
            seconds, by_events = min(_burst(replay, runs) for _ in range(_BURSTS))
        except ClinferError as error:
            return Result(fault=str(error).partition("\n")[0][:200])
        return Result(seconds, event_scale=seconds / by_events if by_events > 0 else 1.0)


def run_trials(
    index: int, candidates: Sequence[Candidate], compiles_together: bool
) -> Iterator[Result | None]:
    """None when the device is ready, and then a result for each candidate."""
    device = choose_device(index)
    programs = Programs(device)
    trials = [Trial(candidate, device, device.info, programs) for candidate in candidates]
    if compiles_together:
        with suppress(ClinferError):  # each trial then builds its own
            programs.prepare({name: source for trial in trials for name, source in trial.kernels().items()})
    yield None
    yield from map(Trial.run, trials)
