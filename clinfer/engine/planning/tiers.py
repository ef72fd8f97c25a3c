"""Plans a segment on generic kernels where its final ones are not at hand, and replaces it once they are.

One generic segment serves a wide range of sizes. On a GPU that range takes several final ones, each planned
in the background when a run first meets its sizes.
"""

import threading
import warnings
from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from weakref import WeakValueDictionary

from clinfer.engine.background.generic import GenericPlan, generic_programs
from clinfer.engine.background.upgrades import Job, Upgrades
from clinfer.engine.device.executor import Engine
from clinfer.engine.device.weights import MissingWeightsError
from clinfer.engine.planning.plan_cache import PlanCache
from clinfer.engine.profile.calibration.record import with_calibration
from clinfer.engine.profile.tunings import load_tunings
from clinfer.engine.running.loaded_segment import LoadedSegment, Target, Work
from clinfer.engine.running.runner import Run
from clinfer.engine.running.values import Scope, match
from clinfer.errors import DeviceError, UnsupportedError
from clinfer.ir.layers import Network
from clinfer.ir.tensor import Array, DType
from clinfer.ir.tracer import Tracer
from clinfer.plan.plan import GENERIC, Plan
from clinfer.plan.segment import Position, Signature
from clinfer.runtime.executable import WorkGroupError
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.programs import BuildError
from clinfer.runtime.weights import WeightBlock
from clinfer.schedule.formulas import guards_of
from clinfer.schedule.generic.kernels import ARGUMENT_BYTES, usual_kernels
from clinfer.schedule.generic.layers import schedule_generic

Plans = Callable[[Run, Position, Scope, Target], LoadedSegment]
_LARGE_WEIGHTS = 256 << 20  # bytes that are slow to upload
_ROOM = 4  # the device's memory, in weights that are copied to it: a swap holds both tiers for a moment
_MOST_HELD_TWICE = 1 << 30  # bytes of them, if that memory is the host's too
_SPARE_BYTES = 1 << 12  # of an allocation; a final plan may split a state that comes closer to the limit
_RUNS_FOR_MEGAKERNELS = 32
_LARGEST_CONTROL = 1 << 20  # bytes of an input that planning may read


@dataclass(frozen=True)
class _Lowered:
    """The work of a segment that is yet to be scheduled."""

    network: Network
    tracer: Tracer
    plan = None

    def submit(self, *_: object) -> list[RunTensor]:
        raise NotImplementedError


@dataclass(frozen=True)
class _Lowering:
    """A target that goes no further."""

    engine: Engine

    @property
    def lacking(self) -> Collection[DType]:
        return self.engine.lacking

    def needs_exact_sizes(self) -> bool:
        return self.engine.needs_exact_sizes()

    def is_tuned(self, network: Network, /) -> bool:
        return self.engine.is_tuned(network)

    def compile(self, network: Network, tracer: Tracer, /) -> Work:
        return _Lowered(network, tracer)


def _copied(scope: Scope) -> Scope:
    """With no memory of the run's, which has ended by the time that it is read."""

    def copy(x: RunTensor) -> RunTensor:
        host = x.host
        if host is not None and host.flags.writeable:  # its caller may change it
            host = host.copy() if x.nbytes <= _LARGEST_CONTROL else None
        return RunTensor(x.shape, x.dtype, host, None, x.origin)

    return {name: copy(x) if isinstance(x, RunTensor) else x for name, x in scope.items()}


class _EndedRun(Run):
    def __init__(self, run: Run) -> None:
        tensors = ((name, x) for name, x in run.feeds.items() if isinstance(x, RunTensor))
        shapes: Scope = {name: RunTensor(x.shape, x.dtype) for name, x in tensors}
        super().__init__(run.runner, run.route, run.stream, shapes, None)

    def read(self, tensor: RunTensor) -> Array:
        if tensor.host is None:
            raise UnsupportedError("a plan depends on values that its run did not keep")
        return tensor.host


class Tiers:
    """Serves one engine."""

    def __init__(self, engine: Engine, upgrades: Upgrades) -> None:
        self.engine, self.upgrades = engine, upgrades
        self._blocks: WeakValueDictionary[str, WeightBlock] = WeakValueDictionary()
        self._works = engine.info.max_parameters >= ARGUMENT_BYTES and not any(
            name.startswith(GENERIC) for name in engine.info.failed_kernels
        )

    def _looks_for_final(self) -> bool:
        """Whether generic kernels would cost more than it does to see if they are needed."""
        engine = self.engine
        if sum(block.memory.capacity for block in engine.final_blocks()) > _LARGE_WEIGHTS:
            return True
        return not engine.is_new and not engine.programs.are_cached(usual_kernels(engine.info))

    def _generic(self, network: Network, tracer: Tracer) -> GenericPlan | None:
        """None if the model must wait for its final plan, which says what is wrong, if anything."""
        engine = self.engine
        info = replace(engine.info, max_allocation=engine.info.max_allocation - _SPARE_BYTES)
        try:
            scheduled = schedule_generic(network, info, engine.options, tracer, engine.widened.names)
            places = [x.place for x in scheduled.plan.inputs] + [x.place for x in scheduled.plan.layers]
            if any(place and place.rest for place in places):  # under the true limit, its parts would differ
                return None
            room = min(info.global_memory // _ROOM, _MOST_HELD_TWICE if info.unified_memory else inf)
            if not engine.reads_in_place and scheduled.plan.bytes_of("weights") > room:
                return None
            engine.programs.adopt(generic_programs(engine, engine.store).result())
            engine.programs.prepare(scheduled.plan.kernels)
            return GenericPlan(scheduled, engine, self._blocks)
        except BuildError as error:
            self._works = False
            warnings.warn(f"waiting for the final kernels, since {error}", stacklevel=1)
        except (DeviceError, UnsupportedError):
            pass
        return None

    def calibrate(self) -> Job:
        engine = self.engine

        def is_over() -> bool:
            assert engine.store
            try:
                if engine.lacks_calibration:
                    info = with_calibration(engine.info, load_tunings(engine.store.root, engine.info))
                    engine.info, engine.lacks_calibration = info, info is engine.info
                if engine.lacks_calibration:
                    self.upgrades.request_calibration()
            except DeviceError as error:
                engine.lacks_calibration = False
                warnings.warn(f"using the shipped choices: {error}", stacklevel=1)
            return not engine.lacks_calibration

        if engine.lacks_calibration:
            yield is_over

    def first_work(self, network: Network, tracer: Tracer, looks: bool) -> tuple[Work, Network | None]:
        """If it is generic, with the network that its final plan is to be made from."""
        engine, network = self.engine, self.engine.optimised(network)
        scheduled = engine.schedule_optimised(network, tracer) if looks else None
        is_compiled = scheduled and engine.programs.are_cached(scheduled.plan.first_kernels)
        if self._works and not is_compiled and (generic := self._generic(network, tracer)):
            return generic, network
        return engine.compile_optimised(network, tracer, scheduled), None

    def plan(
        self, plans: Plans, cache: PlanCache | None, run: Run, position: Position, scope: Scope, looks: bool
    ) -> LoadedSegment:
        """With `looks`, its final kernels are likely to be in the cache."""
        if not (looks := looks or self._looks_for_final()) and self._works:
            generic_programs(self.engine, self.engine.store)
        target = _First(self.engine, self, looks)
        with self.upgrades.held_up():
            loaded = plans(run, position, scope, target)
        if isinstance(loaded.work, GenericPlan):
            self.engine.start_probe()  # which needs a thread, and none can start once the program ends
            loaded.on_use = Replacer(self, plans, cache, loaded, target.found[-1])
        elif loaded.work and self.engine.lacks_calibration:  # for later plans
            self.upgrades.add(self.calibrate())
        return loaded


@dataclass(frozen=True)
class _First(_Lowering):
    tiers: Tiers
    looks: bool
    found: list[_Lowered] = field(default_factory=list)

    def compile(self, network: Network, tracer: Tracer, /) -> Work:
        work, optimised = self.tiers.first_work(network, tracer, self.looks)
        self.found[:] = [_Lowered(optimised, tracer)] if optimised else []
        return work


class Replacer:
    """Hears of each run of one generic segment, and sees that a final one for its sizes is on the way.

    Without a `generic` one, it hears of runs that are not made until they have a final one.
    """

    def __init__(
        self,
        tiers: Tiers,
        plans: Plans,
        cache: PlanCache | None,
        generic: LoadedSegment | None = None,
        first: _Lowered | None = None,
    ) -> None:
        self._engine, self._upgrades, self._plans, self._cache = tiers.engine, tiers.upgrades, plans, cache
        self._tiers, self._first = tiers, first
        self._segment = generic.segment if generic else None
        self._work = generic.work if generic and isinstance(generic.work, GenericPlan) else None
        self._coming: list[Signature] = []  # or given up
        self._is_planning, self._runs, self._lock = False, 0, threading.Lock()

    def __call__(self, run: Run, position: Position, scope: Scope) -> None:
        with self._lock:
            self._runs += 1
            if self._is_planning or any(_serves(signature, scope, run) for signature in list(self._coming)):
                return
            self._is_planning = True
        if self._work:
            self._work.hold()
        self._upgrades.add(self._replace(_EndedRun(run), position, _copied(scope)))

    def _replace(self, run: Run, position: Position, scope: Scope) -> Job:
        """If it fails, the generic plan stays loaded, and those sizes are not tried again."""
        yield from self._tiers.calibrate()
        found = run.find(position, scope)
        if found and found[0].on_use is None:  # it came just after the run had looked
            self._is_planning = False
        else:
            final = self._cached(run, position, scope) or (yield from self._planned(run, position, scope))
            is_whole = self._segment is not None and final.segment.signature == self._segment.signature
            if not self._engine.widened.outdate(final.segment.plan):
                run.runner.insert(run.route, position, final, lambda x: is_whole and x.work is self._work)
            self._coming.remove(final.segment.signature)
        if self._work:
            self._work.let_go()

    def _expect(self, signature: Signature) -> None:
        self._coming.append(signature)
        self._is_planning = False

    def _cached(self, run: Run, position: Position, scope: Scope) -> LoadedSegment | None:
        with suppress(MissingWeightsError):
            if self._cache and not self._first and (loaded := self._cache.load(run, position, scope, False)):
                self._expect(loaded.segment.signature)
                return loaded
        return None

    def _planned(
        self, run: Run, position: Position, scope: Scope
    ) -> Generator[Callable[[], bool], None, LoadedSegment]:
        engine, segment, lowered, self._first = self._engine, self._segment, self._first, None
        if lowered is None or segment is None:
            with run.runner.lock:
                loaded = self._plans(run, position, scope, _Lowering(engine))
            assert isinstance(loaded.work, _Lowered)
            segment, lowered = (
                loaded.segment,
                replace(loaded.work, network=engine.optimised(loaded.work.network)),
            )
        limit = engine.info.max_work_group
        while True:
            scheduled = engine.schedule_optimised(lowered.network, lowered.tracer, limit)
            signature = replace(segment.signature, guards=guards_of(lowered.tracer))
            final = LoadedSegment(replace(segment, plan=scheduled.plan, signature=signature), None)
            self._save(run, position, final)  # so that the next process looks for its kernels
            self._expect(signature)
            yield partial(self._has_kernels, scheduled.plan)
            self._upgrades.require_open()
            contents = {key: partial(self._unless_closing, make) for key, make in scheduled.contents.items()}
            try:
                final.work = engine.load(scheduled.plan, contents)
            except WorkGroupError as error:
                if not 0 < error.limit < limit:
                    raise
                limit = error.limit
                self._coming.remove(signature)
                continue
            self._save(run, position, final)
            return final

    def _save(self, run: Run, position: Position, final: LoadedSegment) -> None:
        if self._cache:
            self._cache.save(run, position, final)

    def _has_kernels(self, plan: Plan) -> bool:
        are_there = self._upgrades.has_kernels(plan.first_kernels)
        if not are_there and self._runs > _RUNS_FOR_MEGAKERNELS:
            with suppress(DeviceError):  # the plan itself will ask again, and report it
                self._upgrades.has_kernels(plan.megakernel_sources)
        return are_there

    def _unless_closing(self, make: Callable[[], Array]) -> Array:
        self._upgrades.require_open()
        return make()


def _serves(signature: Signature, scope: Scope, run: Run) -> bool:
    variables = match(signature, scope, run.read)
    return variables is not None and signature.guards.hold(variables)
