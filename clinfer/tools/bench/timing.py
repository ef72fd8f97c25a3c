"""Times a model from host arrays to host arrays, under one setup or several in turns."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from clinfer.errors import ClinferError, InputError
from clinfer.ir.tensor import Array
from clinfer.plan.plan import weight_bytes
from clinfer.runtime.devices import all_devices, choose_device
from clinfer.tools.bench.generation import GenerationRates
from clinfer.tools.bench.profile import Profile, Profiler, uses_of_a_run
from clinfer.tools.bench.sizes import ChangingSizes
from clinfer.tools.bench.startup import Starts, time_starts
from clinfer.tools.shared.agreement import Tolerance, compare_outputs
from clinfer.tools.shared.setup import Setup, uses_halves
from clinfer.tools.shared.stopwatch import Samples, is_faster, time_in_turns, time_ratio

if TYPE_CHECKING:
    from clinfer.tools.bench.peer import Peer, Rivalry

_EVERY = {"mem": ("buffer", "image"), "precision": ("fp32", "fp16"), "conv": ("direct", "im2col")}
_FEW_RUNS = 10


@dataclass(frozen=True)
class Effort:
    seconds: float = 2.0  # of timed runs, for each setup
    runs: int | None = None  # instead of `seconds`
    warmup: int = 3
    starts: bool = True
    cold: bool = False


@dataclass
class Result:
    model: str
    device: str
    device_index: int
    mem: str
    precision: str
    conv: str
    inputs: dict[str, tuple[int, ...]]
    runs: int
    median_ms: float
    p90_ms: float
    p99_ms: float
    min_ms: float
    spread: float
    runs_per_s: float
    host_cpu_percent: float  # of one core; on a CPU device it includes the kernels
    memory_bytes: int
    weight_bytes: int
    host_nodes: list[str]
    cold_start_ms: float | None
    warm_start_ms: float | None
    bound_by: str  # kernels, launches, transfers or host
    noisy: bool
    profile: Profile
    samples: Samples
    dims: dict[str, str] = field(default_factory=dict)  # the values of --dim that tell rows apart
    agrees: bool = True  # with the first setup's outputs
    relative_error: float | None = None
    notes: list[str] = field(default_factory=list)
    generation: GenerationRates | None = None  # of a decoder
    against: "Rivalry | None" = None

    def as_record(self, layers: bool) -> dict[str, Any]:
        nested = ("profile", "samples", "generation", "against")
        record = {name: value for name, value in vars(self).items() if name not in nested}
        record |= asdict(self.generation) if self.generation else {}
        record |= {"against": asdict(self.against)} if self.against else {}
        left_out = ("timeline",) if layers else ("timeline", "layers")
        return record | {name: value for name, value in asdict(self.profile).items() if name not in left_out}


def expand(model: str, keywords: Mapping[str, Any]) -> tuple[list[Setup], list[str]]:
    """A setup for each combination that `all` stands for, and why any was left out."""
    every = {name: values for name, values in _EVERY.items() if keywords.get(name) == "all"}
    setup = Setup(model, **{name: value for name, value in keywords.items() if name not in every})
    setup.start_drivers()
    skipped = []
    if setup.device == "all":
        skipped = [f"skipped {d.info.name}: {fault}" for d in all_devices() if (fault := d.fault())]
        devices = [device for device in all_devices() if not device.fault()] or [choose_device("")]
    else:
        devices = [choose_device(setup.device)]
    axes = [every.get(name, [getattr(setup, name)]) for name in _EVERY]
    setups = []
    for device, mem, precision, conv in itertools.product(devices, *axes):
        if mem == "image" and not device.info.has_images and ("mem" in every or setup.device == "all"):
            skipped.append(f"skipped images on {device.info.name}, which has none")
        else:
            setups.append(replace(setup, device=device.index, mem=mem, precision=precision, conv=conv))
    if not setups:
        raise ClinferError(skipped[-1])
    return setups, list(dict.fromkeys(skipped))


def diagnose(median_ms: float, profile: Profile) -> tuple[str, str]:
    """What sets the time, and a sentence if it is not the kernels."""
    transfers, rest = profile.upload_ms + profile.download_ms, median_ms - profile.device_ms
    launching = min(max(profile.idle_ms, profile.enqueue_ms - profile.device_ms), rest)
    if transfers > max(0.3 * median_ms, launching):
        return "transfers", f"bound by transfers: they take {transfers:.2f} of {median_ms:.2f} ms"
    if launching > 0.25 * median_ms:
        busy = f"{profile.launches} kernels take only {profile.device_ms:.2f} of {median_ms:.2f} ms"
        return "launches", f"bound by launches: {busy}; a larger batch would use the device better"
    if rest > 0.5 * median_ms:
        return "host", f"bound by the host: kernels take only {profile.device_ms:.2f} of {median_ms:.2f} ms"
    return "kernels", ""


class _Contestant:
    def __init__(
        self, setup: Setup, feeds: Mapping[str, Array], effort: Effort, sizes: ChangingSizes | None
    ) -> None:
        self.setup, self.session, self._feeds, self._sizes = setup, setup.session(), feeds, sizes
        self._rng = np.random.default_rng(0)  # every setup meets the same sizes
        self.outputs = dict(zip((output.name for output in self.session.outputs), self.run()))
        self.profiler = Profiler(self.session.engine, uses_of_a_run(self.session, feeds))
        self.starts = time_starts(setup, feeds, effort.cold) if effort.starts else Starts()

    def run(self) -> list[Any]:
        return self.session.run(None, self._feeds)

    def draw(self) -> None:
        if self._sizes:
            self._feeds = self._sizes.drawn(self._rng)

    def warm_up(self, runs: int) -> None:
        for feeds in self._sizes.spread() if self._sizes else ():
            self.session.run(None, feeds)
        # A GPU takes some time under load to raise its clocks.
        until, done = time.perf_counter() + 0.05 * (runs > 0), 0
        while done < runs or time.perf_counter() < until:
            self.run()
            done += 1
        self.profiler.run()
        self.profiler.forget()

    def result(self, feeds: Mapping[str, Array], samples: Samples) -> Result:
        report, profile, times = self.session.report(), self.profiler.profile(), samples.times
        plans = self.profiler.plans
        weights = weight_bytes(plans)
        bound_by, diagnosis = diagnose(samples.median * 1e3, profile)
        notes = {
            diagnosis: bool(diagnosis),
            f"too noisy to compare: the middle half of the runs spans {samples.spread:.0%} of the median": (
                samples.is_noisy and not self._sizes
            ),
            f"only {len(times)} runs: raise --seconds before trusting p90 or p99": len(times) < _FEW_RUNS,
            f"{len(report['host_nodes'])} nodes run on the host": bool(report["host_nodes"]),
        }
        return Result(
            model=self.setup.title,
            device=report["device"],
            device_index=self.session.engine.device.index,
            mem=plans[0].mem if plans else report["mem"],
            precision=self.setup.precision,
            conv=self.setup.conv,
            inputs={name: np.shape(array) for name, array in feeds.items()},
            runs=len(times),
            median_ms=samples.median * 1e3,
            p90_ms=samples.percentile(90) * 1e3,
            p99_ms=samples.percentile(99) * 1e3,
            min_ms=min(times) * 1e3,
            spread=samples.spread,
            runs_per_s=len(times) / sum(times),
            host_cpu_percent=100 * samples.cpu_seconds / sum(times),
            memory_bytes=weights + max((plan.working_bytes for plan in plans), default=0),
            weight_bytes=weights,
            host_nodes=list(report["host_nodes"]),
            cold_start_ms=self.starts.cold_ms,
            warm_start_ms=self.starts.warm_ms,
            bound_by=bound_by,
            noisy=samples.is_noisy and not self._sizes,
            profile=profile,
            samples=samples,
            notes=[note for note, applies in notes.items() if applies],
        )


def _largest_error(
    result: Result, own: _Contestant, expected: Mapping[str, Any], half: bool, whose: str, advice: str
) -> tuple[bool, float]:
    """With whether the outputs agree. The result notes those that do not."""
    found = compare_outputs(own.outputs, expected, Tolerance(half or uses_halves(own.session)))
    faults = [f"output {x.name!r} disagrees with {whose}'s: {x.problem}" for x in found if not x.agrees]
    result.notes += [f"{fault}; `clinfer verify` {advice}" for fault in faults]
    result.agrees &= not faults
    return not faults, max((comparison.relative_error or 0.0 for comparison in found), default=0.0)


def _check_agreement(result: Result, own: _Contestant, first: _Contestant) -> None:
    half = uses_halves(first.session)
    _, result.relative_error = _largest_error(
        result, own, first.outputs, half, "the first row", "names the layer"
    )


def _add_rivalry(result: Result, own: _Contestant, peer: "Peer", samples: Samples) -> None:
    from clinfer.tools.bench.peer import Rivalry

    advice = "tells a fault from a quantised model's rounding"
    ratio, _ = time_ratio(result.samples, samples)
    agreement = _largest_error(result, own, peer.outputs, False, peer.name, advice)
    result.against = Rivalry(peer.name, peer.provider, 1e3 * samples.median, ratio, *agreement)


def bench(
    setups: Sequence[Setup],
    feeds: Mapping[str, Array],
    effort: Effort | None = None,
    progress: Callable[[str], None] = lambda message: None,
    after_turn: Callable[[], None] = lambda: None,
    sizes: ChangingSizes | None = None,
    peer: "Peer | None" = None,
) -> list[Result]:
    """A result for each setup of one model. The times are those of `Model.run` itself.

    `after_turn` lets a caller time something else under the same conditions. With `sizes`, each timed run has
    other inputs, and `feeds` serve only the profile and the comparison of outputs.
    """
    effort = effort or Effort()
    if (
        not 0 < effort.seconds < float("inf")
        or effort.warmup < 0
        or (effort.runs is not None and effort.runs < 1)
    ):
        raise InputError("--seconds and --runs must be above zero, and --warmup may not be negative")
    contestants = []
    for number, setup in enumerate(setups, 1):
        progress(f"{setup.title}: preparing" + (f" {number} of {len(setups)}" if len(setups) > 1 else ""))
        contestants.append(_Contestant(setup, feeds, effort, sizes))
    progress(f"{setups[0].title}: timing")
    for contestant in contestants:
        contestant.warm_up(effort.warmup)

    def between_turns() -> None:
        after_turn()
        # Timestamps slow a GPU's launches, so they come from runs of their own, between the turns.
        for contestant in contestants:
            until = time.perf_counter() + min(effort.seconds / 50, 0.02)
            contestant.profiler.run()
            while time.perf_counter() < until:
                contestant.profiler.run()

    calls, draws = [c.run for c in contestants], [c.draw for c in contestants if sizes]
    rng = np.random.default_rng(0)
    if peer:
        calls.append(peer.run)
        draws += [lambda: peer.feeds.update(sizes.drawn(rng))] if sizes else []
        for _ in range(effort.warmup):
            peer.run()
    timed = time_in_turns(calls, effort.seconds, effort.runs, between_turns, draws)
    results = [contestant.result(feeds, samples) for contestant, samples in zip(contestants, timed)]
    for result, contestant in zip(results[1:], contestants[1:]):
        _check_agreement(result, contestant, contestants[0])
    for result, contestant in zip(results, contestants):
        if peer:
            _add_rivalry(result, contestant, peer, timed[-1])
        contestant.session.close()
    ranked = sorted((result for result in results if result.agrees), key=lambda result: result.median_ms)
    if len(ranked) > 1 and not is_faster(ranked[0].samples, ranked[1].samples):
        ranked[0].notes.append("its lead over the next fastest is within the noise")
    return results
