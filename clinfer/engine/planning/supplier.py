"""Gives a run the segment that it lacks: from the cache, or else newly planned."""

from dataclasses import dataclass

from clinfer.engine.planning.plan_cache import PlanCache
from clinfer.engine.running.loaded_segment import Step, Target
from clinfer.engine.running.runner import Run
from clinfer.engine.running.values import Scope
from clinfer.plan.formulas import Register
from clinfer.plan.segment import Position, Source
from clinfer.runtime.memory import LiveTensor


@dataclass(frozen=True)
class SegmentSupplier:
    target: Target
    cache: PlanCache | None = None
    is_exact: bool = False
    keeps_networks: bool = False

    def supply(self, run: Run, position: Position, scope: Scope) -> Step:
        timings = run.runner.timings
        with timings.phase("load"):
            if self.cache and (step := self.cache.load(run, position, scope)):
                return step
        with timings.phase("import"):
            from clinfer.engine.planning.planner import Planner
            from clinfer.engine.planning.symbolic_inputs import Freedom

        with timings.phase("compile"):
            planner = Planner(run.graph, run.root, position, scope, run.read, self.target)
            step = planner.plan(Freedom(self._varying(run, position, scope), is_exact=self.is_exact))
            run.runner.planned += 1
            if self.cache:
                self.cache.save(run, position, step)
        if not self.keeps_networks:
            step.network = step.tracer = None
        return step

    def remember(self, run: Run) -> None:
        if self.cache:
            self.cache.remember(run)

    def _varying(self, run: Run, position: Position, scope: Scope) -> set[tuple[Source, int]]:
        """The axes whose size differs from what an earlier step here was made for."""
        signatures = [step.segment.signature for step in run.route.steps.get(position, ())]
        signatures += self.cache.signatures(run, position) if self.cache else []
        return {
            (operand.source, axis)
            for signature in signatures
            for operand in signature.operands
            if operand.source[1] is None and isinstance(live := scope.get(operand.source[0]), LiveTensor)
            for axis, (then, now) in enumerate(zip(operand.shape, live.shape))
            if isinstance(then, Register) or then != now
        }
