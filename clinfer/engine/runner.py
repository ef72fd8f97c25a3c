"""Follows a graph's segments, lowering only those that no earlier run has taken."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from clinfer import limits
from clinfer.engine.partitioner import Partitioner, Target
from clinfer.engine.steps import Continuation, Guard, Live, OnHost, Runnable, Segment, Work
from clinfer.errors import ClinferError, ModelError
from clinfer.ir.builder import Builder
from clinfer.ir.graph import Graph, Node
from clinfer.ir.layers import Network
from clinfer.ir.tensor import Array, DType, Shape, Tensor, allocate, constant
from clinfer.ir.values import Item, Items, Nothing
from clinfer.ops.folded import folded_of
from clinfer.ops.lowering import Lowering, lower_node, operator_of, require_supported
from clinfer.ops.onnx.control import Host
from clinfer.ops.onnx.sequences import gathered
from clinfer.plan.plan import Plan

_SPARE_STEPS = 64  # kept besides those of the latest run
_MOST_STEPS = 2048
_MOST_BYTES = 1 << 30  # of activations in the plans that are kept


@dataclass
class Visit:
    """A plan that a run used. `feeds` are the inputs of its first use."""

    network: Network  # as lowering left it
    runnable: Runnable
    feeds: dict[str, Array]
    count: int = 0


@dataclass
class Trace:
    """What one run did. The names in `host_nodes` are those of nodes that NumPy computed."""

    outputs: dict[str, Any] = field(default_factory=dict)
    visits: dict[Work, Visit] = field(default_factory=dict)  # in the order of first use
    host_nodes: list[str] = field(default_factory=list)

    @property
    def plans(self) -> list[Plan]:
        return [plan for visit in self.visits.values() if (plan := _plan(visit.runnable)) is not None]


def _plan(runnable: Runnable) -> Plan | None:
    plan: Plan | None = getattr(runnable, "plan", None)
    return plan


def _footprint(step: Guard | Segment) -> int:
    plan = step.work and _plan(step.work.runnable)
    return plan.bytes_of("activations", "image") if plan else 0


def _live(given: Any) -> Item:
    if given is None:
        return Nothing()
    return gathered([constant(x) for x in given]) if isinstance(given, list) else constant(given)


def _owned(item: Item) -> Any:
    if isinstance(item, Items):
        return [_owned(tensor) for tensor in item.tensors]
    return item.array().copy() if isinstance(item, Tensor) else None


class Runner:
    """Serves one graph, one run at a time. `compile` readies a network; `OnHost` needs no device."""

    def __init__(
        self,
        graph: Graph,
        compile: Callable[[Network], Runnable] = OnHost,
        lacking: Collection[DType] = (),
        no_host: bool = False,
        most_bytes: int = _MOST_BYTES,
    ) -> None:
        require_supported(graph)
        self.graph, self.folded = graph, folded_of(graph)
        self.host_nodes: dict[str, None] = {}  # of all runs so far, in order
        self.lowered = 0  # segments
        self.generators: dict[tuple[str, ...], np.random.Generator] = {}
        self._target, self._most_bytes = Target(compile, lacking, no_host), min(most_bytes, _MOST_BYTES)
        self._starts: OrderedDict[Hashable, Continuation] = OrderedDict()
        self._steps: OrderedDict[Hashable, Guard | Segment] = OrderedDict()
        self._bytes = 0
        self._used: set[Guard | Segment] = set()  # by this run, of those that are kept
        self._trips = 0
        self._trace: Trace | None = None

    @property
    def kept(self) -> int:
        return len(self._steps)

    def run(
        self, feeds: Mapping[str, Any], wanted: Sequence[str], trace: Trace | None = None
    ) -> dict[str, Any]:
        """A feed or an output is an array, a list of arrays for a sequence, or None for an empty optional."""
        key = (tuple(wanted), tuple(feeds))
        if key not in self._starts:
            known = {name: x for name, x in self.folded.initializers.items() if name not in feeds}
            self._starts[key] = Continuation.start(self.graph, tuple(wanted), known)
            if len(self._starts) > _SPARE_STEPS:
                self._starts.popitem(last=False)
        self._trips, self._trace = 0, trace
        try:
            results = self.follow(self._starts[key], {name: _live(given) for name, given in feeds.items()})
        finally:
            self._trim(len(self._used) + _SPARE_STEPS)
            self._used, self._trace = set(), None
        return {name: _owned(item) for name, item in zip(wanted, results)}

    def release(self) -> None:
        """Let go of every plan and of the folded."""
        self._trim(0)
        self._starts.clear()
        del self.graph, self.folded

    def follow(self, point: Continuation, live: Live) -> list[Item]:
        """The values that `point` wants."""
        while True:
            segment = self._segment(point, live)
            outputs = {} if segment.work is None else self._perform(segment.work, live)
            values, point = segment.deliver(live, outputs), segment.rest
            if segment.between is not None:
                values |= self._between(segment, segment.between, values)
            live = values
            if not point.nodes:
                return [point.known[name] if name in point.known else live[name] for name in point.wanted]

    def count_trips(self, taken: int, expected: int = 0) -> None:
        self._trips += taken
        limits.LOOP_TRIPS.check(self._trips + expected, "the run")

    def _note_host(self, names: Sequence[str]) -> None:
        self.host_nodes.update(dict.fromkeys(names))
        if self._trace is not None:
            self._trace.host_nodes += [name for name in names if name not in self._trace.host_nodes]

    def _perform(self, work: Work, live: Live) -> dict[str, Array]:
        feeds = work.feeds(live)
        self._note_host(work.host_nodes)
        if self._trace is not None and not isinstance(work.runnable, OnHost):
            self._trace.visits.setdefault(work, Visit(work.network, work.runnable, feeds)).count += 1
        return work.runnable.run(feeds)

    def _between(self, segment: Segment, node: Node, live: Live) -> dict[str, Item]:
        if operator_of(node).role in ("host", "random"):
            self._note_host([node.name])
        scope = {
            name: segment.rest.known[name] if name in segment.rest.known else live[name]
            for name in node.reads
        }
        results = lower_node(_Host(self, segment, scope), node, scope)
        assert isinstance(results, list)
        return {name: item for name, item in zip(node.outputs, results) if name and item is not None}

    def _segment(self, point: Continuation, live: Live) -> Segment:
        start: tuple[Hashable, ...] = (point, point.signature(live))
        key, answers = start, []
        while (step := self._steps.get(key)) is not None:
            self._steps.move_to_end(key)
            self._used.add(step)
            if isinstance(step, Segment):
                return step
            answers.append(self._perform(step.work, live)[""])
            key = (*key, answers[-1].tobytes())
        key = start

        def ask(question: Guard) -> Array:
            # Lowering asks the same questions again, as far as the answers are the same.
            nonlocal key
            if answers:
                answer = answers.pop(0)
            else:
                self._keep(key, question)
                answer = self._perform(question.work, live)[""]
            key = (*key, answer.tobytes())
            return answer

        segment = Partitioner(self._target, self.folded, point, live, ask).cut()
        self.lowered += 1
        self._keep(key, segment)
        return segment

    def _keep(self, key: Hashable, step: Guard | Segment) -> None:
        if key in self._steps:  # it outlived a question before it
            self._drop(key)
        self._steps[key] = step
        self._used.add(step)
        self._bytes += _footprint(step)
        self._trim(_MOST_STEPS)

    def _drop(self, key: Hashable) -> None:
        step = self._steps.pop(key)
        self._bytes -= _footprint(step)
        self._used.discard(step)

    def _trim(self, most: int) -> None:
        while len(self._steps) > most or (self._bytes > self._most_bytes and len(self._steps) > 1):
            self._drop(next(iter(self._steps)))


class _Host(Host):
    def __init__(self, runner: Runner, segment: Segment, scope: Live) -> None:
        super().__init__()
        self._runner, self._segment, self._scope = runner, segment, scope

    def _start(self, body: Graph) -> Continuation:
        bodies = self._segment.bodies
        if id(body) not in bodies:
            bodies[id(body)] = Continuation.start(
                body, tuple(port.name for port in body.outputs), self._segment.rest.known
            )
        return bodies[id(body)]

    def _with(self, body: Graph, inputs: Sequence[Item]) -> dict[str, Item]:
        return {**self._scope, **{port.name: item for port, item in zip(body.inputs, inputs)}}

    def call(self, body: Graph, inputs: Sequence[Item]) -> list[Item]:
        self._runner.count_trips(1)
        return self._runner.follow(self._start(body), self._with(body, inputs))

    def expect_trips(self, count: int) -> None:
        self._runner.count_trips(0, count)

    def infer(self, body: Graph, inputs: Sequence[Item]) -> list[tuple[Shape, DType]]:
        point, given = self._start(body), self._with(body, inputs)
        scope = {n: allocate(x.shape, x.dtype) if isinstance(x, Tensor) else x for n, x in given.items()}
        lowering = Lowering(Builder(), self._runner.folded, point.nodes, scope | point.known)
        try:
            while lowering.pending and not lowering.waits_for_run(lowering.pending[0]):
                lowering.accept(lowering.attempt(lowering.pending[0]))
        except ClinferError:
            pass  # A trip that does not happen may be impossible; the declarations then serve.
        found = []
        for port in body.outputs:
            if isinstance(tensor := lowering.scope.get(port.name), Tensor):
                found.append((tensor.shape, tensor.dtype))
            elif port.dtype is not None:
                found.append((tuple(s if isinstance(s, int) else 0 for s in port.shape or ()), port.dtype))
            else:
                raise ModelError(f"it makes no trip, and nothing declares the type of {port.name!r}")
        return found

    def generator(self, seed: float | None) -> np.random.Generator:
        assert self._segment.between is not None
        generators, node = self._runner.generators, self._segment.between.outputs
        if node not in generators:
            generators[node] = np.random.default_rng(
                None if seed is None else np.float32(seed).view(np.uint32)
            )
        return generators[node]


@dataclass(frozen=True)
class DynamicRun:
    """Stands where a session would keep one executable."""

    runner: Runner
    wanted: tuple[str, ...]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self.runner.run(feeds, self.wanted)

    def run_in_stages(self, feeds: Mapping[str, Any], phase: object) -> dict[str, Any]:
        """Transfers lie between the plans, so they have no phases of their own."""
        return self.run(feeds)

    def trace(self, feeds: Mapping[str, Any]) -> Trace:
        """Run, and list the plans and host nodes that this run took."""
        trace = Trace()
        trace.outputs = self.runner.run(feeds, self.wanted, trace)
        return trace
