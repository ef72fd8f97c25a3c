"""Follows a graph from segment to segment, planning only those that no run has taken before.

A model without control flow, host nodes or sizes that depend on data is the case of one segment.
"""

import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from clinfer import limits
from clinfer.engine.running.loaded_segment import LoadedSegment, OnHost
from clinfer.engine.running.shortcut import Shortcut
from clinfer.engine.running.values import (
    Labelled,
    RunValue,
    Scope,
    as_item,
    delivered,
    element_of,
    match,
    on_host,
    source_of,
)
from clinfer.engine.timings import Timings
from clinfer.errors import ModelError, UnsupportedError
from clinfer.ir.cursor import Block
from clinfer.ir.graph import Graph, Port
from clinfer.ir.tensor import Array, Tensor
from clinfer.ir.values import Items, Nothing
from clinfer.plan.formulas import resolved
from clinfer.plan.plan import Plan
from clinfer.plan.segment import Computed, Position
from clinfer.runtime.executable import ResidentPlan
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.stream import Stream

START: Position = (0,)
_MOST_SEGMENTS = 64  # at one position
_MOST_ROUTES = 64

Match = tuple[LoadedSegment, tuple[int, ...], list[int]]  # with its variables and its results' registers


@dataclass
class Visit:
    """A plan that a run used, at one size. `feeds` are the inputs of its first use."""

    loaded: LoadedSegment
    variables: tuple[int, ...]
    feeds: dict[str, Array]
    count: int = 0


@dataclass
class Trace:
    """What one run did, in order. `host_nodes` names the nodes that NumPy computed."""

    visits: dict[tuple[LoadedSegment, tuple[int, ...]], Visit] = field(default_factory=dict)
    host_nodes: list[str] = field(default_factory=list)

    @property
    def plans(self) -> list[Plan]:
        return [v.loaded.segment.plan.at(v.variables) for v in self.visits.values() if v.loaded.segment.plan]


@dataclass(eq=False)
class Route:
    """The segments of the runs that ask for the same outputs, and feed the same inputs."""

    wanted: tuple[str, ...]
    fed: tuple[str, ...]
    segments: dict[Position, tuple[LoadedSegment, ...]] = field(default_factory=dict)
    root: Block | None = None


class Supplier(Protocol):
    """Where a runner gets the segments that it lacks."""

    def supply(self, run: "Run", position: Position, scope: Scope) -> LoadedSegment: ...

    def remember(self, run: "Run") -> None:
        """The run needed a supply, and has ended well."""

    def join_launches(self, resident: ResidentPlan) -> None:
        """It has earned its megakernels."""


def _labels(port: Port) -> Labelled | None:
    if port.shape is None or port.containers:
        return None
    sizes = enumerate(port.shape)
    return Labelled(tuple(None if isinstance(s, int) else s or f"{port.name}[{axis}]" for axis, s in sizes))


class Runner:
    """Serves one graph, and any number of runs at once. A cached plan never calls `graph`."""

    def __init__(
        self,
        graph: Callable[[], Graph],
        inputs: Iterable[Port],
        supplier: Supplier,
        *,
        no_host: bool = False,
        timings: Timings | None = None,
    ) -> None:
        self.graph, self.supplier, self.no_host, self.timings = graph, supplier, no_host, timings or Timings()
        self.is_derived = True  # its graph is not the model's own, so `cache warm` cannot repeat its runs
        self.host_nodes: dict[str, None] = {}  # of all runs so far, in order
        self.planned = 0  # segments
        self.mem: str | None = None  # of the latest plan
        self.tiers: set[str] = set()  # of the latest run's kernels
        self.seed: int | None = None  # for the nodes that draw random numbers, and have none of their own
        self.generators: dict[tuple[str, ...], np.random.Generator] = {}
        self.lock = threading.RLock()  # for planning
        self._labels = {port.name: _labels(port) for port in inputs}
        self._routes: dict[object, Route] = {}
        self.clock = itertools.count(1)  # of the uses of segments

    @property
    def segments(self) -> list[LoadedSegment]:
        return [
            loaded
            for route in self._routes.values()
            for segments in route.segments.values()
            for loaded in segments
        ]

    def start(
        self, feeds: Mapping[str, Any], wanted: Sequence[str], stream: Stream, trace: Trace | None = None
    ) -> "Run":
        """A feed is an array, a run's tensor, a list for a sequence, or None for an empty optional."""
        key = (tuple(wanted), tuple(feeds))
        if (route := self._routes.get(key)) is None:
            with self.lock:
                if len(self._routes) >= _MOST_ROUTES:
                    del self._routes[next(iter(self._routes))]
                route = self._routes.setdefault(key, Route(*key))
        scope = {name: _fed(given, self._labels.get(name)) for name, given in feeds.items()}
        return Run(self, route, stream, scope, trace)

    def insert(
        self,
        route: Route,
        position: Position,
        loaded: LoadedSegment,
        replaces: Callable[[LoadedSegment], bool] = lambda _: False,
    ) -> None:
        """Generic segments come last, so that a run takes one only where no final one serves."""
        with self.lock:
            segments = [other for other in route.segments.get(position, ()) if not replaces(other)]
            if len(segments) >= _MOST_SEGMENTS:
                segments.remove(min(segments, key=lambda other: other.last_used))
            route.segments[position] = tuple(sorted((*segments, loaded), key=lambda x: bool(x.on_use)))

    def retire(self, is_outdated: Callable[[Plan | None], bool]) -> list[LoadedSegment]:
        with self.lock:
            retired = [loaded for loaded in self.segments if is_outdated(loaded.segment.plan)]
            for route in self._routes.values():
                route.segments = {
                    at: tuple(x for x in segments if x not in retired)
                    for at, segments in route.segments.items()
                }
        return retired

    def release(self) -> None:
        self._routes.clear()


def _fed(given: Any, labels: Labelled | None) -> RunValue:
    if isinstance(given, np.ndarray):
        return on_host(given, labels)
    if isinstance(given, RunTensor):
        return given.reshaped(given.shape, labels)
    if given is None:
        return Nothing()
    tensors = tuple(tensor for array in given if isinstance(tensor := as_item(on_host(array)), Tensor))
    if len(types := {tensor.dtype for tensor in tensors}) > 1:
        raise ModelError(f"a sequence cannot hold both {' and '.join(sorted(map(str, types)))}")
    return Items(tensors, next(iter(types), None))


class Run:
    """One run in flight."""

    last_taken: tuple[LoadedSegment, tuple[int, ...], list[int]]

    def __init__(
        self, runner: Runner, route: Route, stream: Stream, feeds: Scope, trace: Trace | None
    ) -> None:
        self.runner, self.route, self.stream, self.feeds, self._trace = runner, route, stream, feeds, trace
        self.in_stages = False  # waits after each stage, so as to time them apart
        self.is_repeated = False  # the last one had the same shapes
        self.trips = self.segments_taken = 0
        self.depends_on_values = False  # whether the values of the inputs had a say in its segments
        self._has_added = self._has_lent = False
        self._tiers: set[str] = set()

    @property
    def graph(self) -> Graph:
        with self.runner.lock:
            return self.runner.graph()

    @property
    def root(self) -> Block:
        if self.route.root is None:
            self.route.root = Block(self.graph, self.route.wanted)
        return self.route.root

    def folded(self, name: str) -> Tensor:
        from clinfer.ops.lowering import folded_value

        with self.runner.lock:
            return folded_value(self.graph, name)

    def read(self, tensor: RunTensor) -> Array:
        if tensor.host is None:
            self.stream.fetch([tensor])
        assert tensor.host is not None
        return tensor.host

    def count_trips(self, taken: int, expected: int = 0) -> None:
        self.trips += taken
        limits.LOOP_TRIPS.check(self.trips + expected, "the run")

    def finish_checks(self) -> None:
        if self.stream is not None and self.stream.has_checks:
            self.stream.finish()

    def note_host(self, names: Sequence[str], op: str, reason: str) -> None:
        if self.runner.no_host:
            raise UnsupportedError(
                f"node {names[0]!r} ({op}) must run on the host, since {reason}, and --no-host forbids that"
            )
        self.runner.host_nodes.update(dict.fromkeys(names))
        if self._trace is not None:
            self._trace.host_nodes += [name for name in names if name not in self._trace.host_nodes]

    def generator(self, node: tuple[str, ...], seed: float | None) -> np.random.Generator:
        """For the node with these outputs. It goes on from run to run."""
        generators, shared = self.runner.generators, self.runner.seed
        if node not in generators:
            usual = None if shared is None else [shared % 2**64, *repr(node).encode()]
            generators[node] = np.random.default_rng(
                usual if seed is None else np.float32(seed).view(np.uint32)
            )
        return generators[node]

    def _phase(self, name: str) -> AbstractContextManager[None]:
        return self.runner.timings.phase(name) if self.in_stages else nullcontext()

    def outputs(self, on_device: Collection[str] = ()) -> list[Any]:
        """Each is an array that the caller owns, a list of them or None; or else a tensor of its own."""
        if self.stream is not None:
            for x in self.feeds.values():
                if isinstance(x, RunTensor) and x.lease is None and x.host is not None:
                    x.lease = self.stream.holder_of(x.host)
        self.follow(START, scope := dict(self.feeds))
        results: list[Any] = []
        fetched: list[RunTensor] = []
        taken = {x.lease for x in self.feeds.values() if isinstance(x, RunTensor)}
        for name in self.route.wanted:
            value = scope[name] if name in scope else on_host(self.folded(name).array())
            if name in on_device:
                results.append(self._alone_on_device(name, value, taken))
            elif isinstance(value, Items):
                results.append([*map(element_of, value.tensors)])
                fetched += results[-1]
            else:
                results.append(value)
                fetched += [value] if isinstance(value, RunTensor) else []
        if self.stream is not None:
            with self._phase("download"):
                lent = self.stream.worth_lending(fetched, taken, self.is_repeated)
                self.stream.fetch(fetched, lent)
                self._has_lent = bool(lent)
        if self._has_added and not self.runner.is_derived:
            self.runner.supplier.remember(self)
        return [x if name in on_device else self._owned(x) for name, x in zip(self.route.wanted, results)]

    def shortcut(self) -> Shortcut | None:
        """For further runs like this one, which has ended."""
        if self.segments_taken != 1 or self._has_lent:  # a shortcut keeps its buffers
            return None
        loaded, variables, registers = self.last_taken
        segment, work = loaded.segment, loaded.work
        if (
            not isinstance(work, ResidentPlan)
            or work.has_deferred_megakernels
            or segment.control_flow is not None
        ):
            return None
        controls = {
            x.source[0]: self.read(value).tobytes()
            for x in segment.signature.operands
            if x.elements and isinstance(value := self.feeds[x.source[0]], RunTensor)
        }
        found = map(dict(segment.results).get, self.route.wanted)
        results = {x.output: resolved(x.shape, registers) for x in found if isinstance(x, Computed)}
        names = [name for name, _ in segment.inputs if name in self.feeds]
        is_whole = len(results) == len(self.route.wanted) and len(names) == len(work.plan.inputs)
        return Shortcut(work.linked, variables, names, results, controls) if is_whole else None

    def _owned(self, result: object) -> Any:
        if not isinstance(result, RunTensor):
            return [*map(self._owned, result)] if isinstance(result, list) else None
        is_private, result.is_private = result.is_private, False
        return self.read(result) if is_private else self.read(result).copy()

    def _alone_on_device(self, name: str, value: RunValue, taken: set[Any]) -> RunTensor:
        """Its owner may overwrite it, so it shares its memory with no input and no other output."""
        if not isinstance(value, RunTensor) or value.dtype.hasobject:
            raise UnsupportedError(
                f"output {name!r} is no tensor of numbers, so it cannot stay on the device"
            )
        if value.lease is not None and value.lease not in taken:
            taken.add(value.lease)
            return RunTensor(value.shape, value.dtype, None, value.lease)
        copy = self.stream.allocate(value.shape, value.dtype)
        self.stream.copy(value, self.stream.on_device(copy).memory)
        return copy

    def follow(self, position: Position | None, scope: Scope) -> None:
        """Until the end of the graph or loop body, whose outputs are then in `scope`."""
        while position is not None:
            if self.stream is not None and self.stream.check:
                self.stream.check()
            self.last_taken = self.find(position, scope) or self.add(position, scope)
            loaded, variables, registers = self.last_taken
            self.segments_taken += 1
            segment, loaded.last_used = loaded.segment, next(self.runner.clock)
            self.depends_on_values |= segment.depends_on_values
            if loaded.on_use:
                loaded.on_use(self, position, scope)
            outputs = self._perform(loaded, variables, scope) if loaded.work else ()
            scope.update(
                [(name, delivered(result, scope, outputs, registers)) for name, result in segment.results]
            )
            if segment.control_flow is not None:
                from clinfer.engine.running.control_flow import run_control_flow

                run_control_flow(self, segment.control_flow, scope)
            for name in segment.dead:
                scope.pop(name, None)
            position = segment.continuation

    def _perform(self, loaded: LoadedSegment, variables: tuple[int, ...], scope: Scope) -> list[RunTensor]:
        assert loaded.work is not None
        inputs = [
            x for source in loaded.segment.inputs if isinstance(x := source_of(scope, source), RunTensor)
        ]
        if (plan := loaded.segment.plan) is None:
            if isinstance(host := loaded.work, OnHost):
                self.note_host([node.name for node in host.nodes], host.nodes[0].op, host.reason)
            return loaded.work.submit(self.stream, variables, inputs)
        self._tiers |= plan.tiers
        self.runner.mem, self.runner.tiers = plan.mem, self._tiers
        work = loaded.work
        if (
            isinstance(work, ResidentPlan)
            and work.has_deferred_megakernels
            and not work.is_joining
            and work.earns_megakernels(variables)
        ):
            self.runner.supplier.join_launches(work)
        if self._trace is not None:
            if (loaded, variables) not in self._trace.visits:
                feeds = {port.name: self.read(tensor) for port, tensor in zip(plan.inputs, inputs)}
                self._trace.visits[loaded, variables] = Visit(loaded, variables, feeds)
            self._trace.visits[loaded, variables].count += 1
        if not self.in_stages or self.trips:
            return loaded.work.submit(self.stream, variables, inputs)
        with self._phase("upload"):
            for tensor in inputs:
                self.stream.on_device(tensor)
            self.stream.finish()
        outputs = loaded.work.submit(self.stream, variables, inputs)
        self.stream.finish()
        return outputs

    def find(self, position: Position, scope: Scope) -> Match | None:
        """The first segment whose signature and guards hold."""
        for loaded in self.route.segments.get(position, ()):
            variables = match(loaded.segment.signature, scope, self.read)
            if variables is not None and (registers := loaded.registers(variables)) is not None:
                return loaded, variables, registers
        return None

    def add(self, position: Position, scope: Scope) -> Match:
        runner, route = self.runner, self.route
        with runner.lock:
            if found := self.find(position, scope):  # another thread has added it meanwhile
                return found
            loaded = runner.supplier.supply(self, position, scope)
            self._has_added = True
            runner.insert(route, position, loaded)
            found = self.find(position, scope)
        assert found is not None, "a plan's guards must hold for the sizes that it was made for"
        return found
