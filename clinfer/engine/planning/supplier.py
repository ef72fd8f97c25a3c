"""Gives a run the segment that it lacks: from the cache, or else newly planned."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

from clinfer.engine.device.executor import Engine
from clinfer.engine.device.weights import MissingWeightsError
from clinfer.engine.planning.plan_cache import PlanCache
from clinfer.engine.running.loaded_segment import LoadedSegment, Target
from clinfer.engine.running.runner import START, Route, Run
from clinfer.engine.running.values import Scope
from clinfer.plan.formulas import Register
from clinfer.plan.segment import Position, Source
from clinfer.runtime.executable import ResidentPlan
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.process import seldom_collecting

if TYPE_CHECKING:
    from clinfer.engine.background.upgrades import Upgrades
    from clinfer.engine.planning.tiers import Replacer, Tiers


@dataclass
class SegmentSupplier:
    target: Target
    cache: PlanCache | None = None
    is_exact: bool = False
    keeps_networks: bool = False
    has_tiers: bool = False  # it gives generic kernels where final ones would have to be compiled
    awaits_megakernels: bool = True
    may_outlive: bool = False  # the processes that compile for it
    _upgrades: "Upgrades | None" = None
    _optional: "dict[Route, Replacer]" = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def _engine(self) -> Engine:
        assert isinstance(self.target, Engine)
        return self.target

    @property
    def upgrades(self) -> "Upgrades":
        from clinfer.engine.background.upgrades import Upgrades

        with self._lock:
            self._upgrades = self._upgrades or Upgrades(
                self._engine.programs, self._engine.store, self.may_outlive
            )
        return self._upgrades

    @cached_property
    def _tiers(self) -> "Tiers":
        from clinfer.engine.planning.tiers import Tiers

        return Tiers(self._engine, self.upgrades)

    def supply(self, run: Run, position: Position, scope: Scope) -> LoadedSegment:
        timings, has_kernels = run.runner.timings, False
        try:
            with timings.phase("load"):
                if self.cache and (loaded := self.cache.load(run, position, scope, not self.has_tiers)):
                    return loaded
        except MissingWeightsError:
            has_kernels = True
        with timings.phase("compile"), seldom_collecting():
            if self.has_tiers:
                loaded = self._tiers.plan(self._plan, self.cache, run, position, scope, has_kernels)
            else:
                loaded = self._plan(run, position, scope, self.target)
            run.runner.planned += 1
            if self.cache:
                self.cache.save(run, position, loaded)
        if not self.keeps_networks:
            loaded.network = loaded.tracer = None
        return loaded

    def is_ready(self, run: Run) -> bool:
        """For a run that can be done without. With tiers it must have final kernels, which this asks for."""
        scope, route = dict(run.feeds), run.route
        if not self.has_tiers or run.find(START, scope):
            return True
        if route not in self._optional:
            with suppress(MissingWeightsError), run.runner.timings.phase("load"):
                if self.cache and (loaded := self.cache.load(run, START, scope, False)):
                    run.runner.insert(route, START, loaded)
                    return True
            from clinfer.engine.planning.tiers import Replacer

            self._optional[route] = Replacer(self._tiers, self._plan, self.cache)
        self._optional[route](run, START, scope)
        return False

    def _plan(self, run: Run, position: Position, scope: Scope, target: Target) -> LoadedSegment:
        with run.runner.timings.phase("import"):
            from clinfer.engine.planning.planner import Planner
            from clinfer.engine.planning.room import require_room
            from clinfer.engine.planning.symbolic_inputs import Freedom

        if position == START and isinstance(engine := self.target, Engine):
            require_room(run.graph, run.root.nodes, run.route.fed, engine.options.precision, engine.info)
        planner = Planner(run.graph, run.root, position, scope, run.read, target)
        return planner.plan(Freedom(self._varying(run, position, scope), is_exact=self.is_exact))

    def join_launches(self, resident: ResidentPlan) -> None:
        """Now if its megakernels are compiled, and else once they are."""
        engine, sources = self._engine, resident.plan.megakernel_sources
        if self.awaits_megakernels or engine.programs.are_cached(sources):
            with self._lock:
                resident.join_launches(engine.timings.phase("compile"))
            return

        def join() -> Iterator[Callable[[], bool]]:
            try:
                yield partial(upgrades.has_kernels, sources)
                upgrades.require_open()
                resident.join_launches()
            finally:
                resident.has_deferred_megakernels = False

        resident.is_joining, upgrades = True, self.upgrades
        upgrades.add(join())

    def stop(self, waits: bool = True) -> None:
        """Load nothing more in the background."""
        if self._upgrades:
            self._upgrades.stop(waits)
        self._optional.clear()

    def remember(self, run: Run) -> None:
        if self.cache:
            self.cache.remember(run)

    def _varying(self, run: Run, position: Position, scope: Scope) -> set[tuple[Source, int]]:
        """The axes whose size differs from what an earlier segment here was made for."""
        signatures = [loaded.segment.signature for loaded in run.route.segments.get(position, ())]
        signatures += self.cache.signatures(run, position) if self.cache else []
        return {
            (operand.source, axis)
            for signature in signatures
            for operand in signature.operands
            if operand.source[1] is None and isinstance(value := scope.get(operand.source[0]), RunTensor)
            for axis, (then, now) in enumerate(zip(operand.shape, value.shape))
            if isinstance(then, Register) or then != now
        }
