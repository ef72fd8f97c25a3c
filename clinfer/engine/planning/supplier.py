"""Gives a run the segment that it lacks: from the cache, or else newly planned."""

from dataclasses import dataclass

from clinfer.engine.device.executor import Engine
from clinfer.engine.planning.plan_cache import PlanCache
from clinfer.engine.running.loaded_segment import LoadedSegment, Target
from clinfer.engine.running.runner import START, Run
from clinfer.engine.running.values import Scope
from clinfer.plan.formulas import Register
from clinfer.plan.segment import Position, Source
from clinfer.runtime.memory import RunTensor


@dataclass(frozen=True)
class SegmentSupplier:
    target: Target
    cache: PlanCache | None = None
    is_exact: bool = False
    keeps_networks: bool = False

    def supply(self, run: Run, position: Position, scope: Scope) -> LoadedSegment:
        timings = run.runner.timings
        with timings.phase("load"):
            if self.cache and (loaded := self.cache.load(run, position, scope)):
                return loaded
        with timings.phase("import"):
            from clinfer.engine.planning.planner import Planner
            from clinfer.engine.planning.room import require_room
            from clinfer.engine.planning.symbolic_inputs import Freedom

        with timings.phase("compile"):
            if position == START and isinstance(engine := self.target, Engine):
                require_room(run.graph, run.root.nodes, run.route.fed, engine.options.precision, engine.info)
            planner = Planner(run.graph, run.root, position, scope, run.read, self.target)
            loaded = planner.plan(Freedom(self._varying(run, position, scope), is_exact=self.is_exact))
            run.runner.planned += 1
            if self.cache:
                self.cache.save(run, position, loaded)
        if not self.keeps_networks:
            loaded.network = loaded.tracer = None
        return loaded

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
