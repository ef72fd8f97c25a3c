"""A segment that is ready to run, and what it runs on."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from clinfer.engine.running.values import on_host
from clinfer.ir.tensor import DType
from clinfer.plan.plan import Plan
from clinfer.plan.segment import Segment
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.stream import Stream

if TYPE_CHECKING:
    from clinfer.ir.layers import Network, Origin
    from clinfer.ir.tracer import Tracer

_MOST_KEPT = 1024


class Work(Protocol):
    @property
    def plan(self) -> Plan | None: ...

    def submit(
        self, stream: Stream, variables: tuple[int, ...], inputs: Sequence[RunTensor], /
    ) -> list[RunTensor]: ...


class Target(Protocol):
    """Where networks run."""

    @property
    def lacking(self) -> Collection[DType]:
        """Nodes that compute in these types go to the host."""

    def needs_exact_sizes(self) -> bool:
        """Whether to ask `is_tuned` of each segment at today's sizes."""

    def is_tuned(self, network: "Network", /) -> bool: ...

    def compile(self, network: "Network", tracer: "Tracer", /) -> Work: ...


@dataclass(frozen=True)
class OnHost:
    """Layers of fixed sizes that NumPy computes."""

    network: "Network"
    nodes: Sequence["Origin"] = ()
    reason: str = ""
    plan = None

    def submit(
        self, stream: Stream, variables: tuple[int, ...], inputs: Sequence[RunTensor], /
    ) -> list[RunTensor]:
        from clinfer.ir.reference import evaluate_network

        if any(tensor.host is None for tensor in inputs):
            stream.fetch(inputs)
        feeds = {name: x.host for name, x in zip(self.network.inputs, inputs) if x.host is not None}
        return [on_host(array) for array in evaluate_network(self.network, feeds).values()]


@dataclass(eq=False)
class LoadedSegment:
    segment: Segment
    work: Work | None
    network: "Network | None" = None  # as lowering left it; only tools keep it, and the tracer
    tracer: "Tracer | None" = None
    pins: dict[str, str] = field(default_factory=dict)  # the node to blame for each size that is not free
    fixed_sizes: dict[str, int] = field(default_factory=dict)
    last_used: int = 0
    on_use: Callable[..., None] | None = None  # of a generic one: it gets the run, the position and the scope
    _registers: dict[tuple[int, ...], list[int] | None] = field(default_factory=dict)

    def registers(self, variables: tuple[int, ...]) -> list[int] | None:
        """Those of the results; None if a guard fails."""
        try:
            return self._registers[variables]
        except KeyError:
            if len(self._registers) >= _MOST_KEPT:
                self._registers.clear()
            holds = self.segment.signature.guards.hold(variables)
            found = self._registers[variables] = self.segment.formulas.evaluate(variables) if holds else None
            return found
