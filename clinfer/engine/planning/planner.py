"""Makes the segment for a position: for as wide a range of shapes as its operators allow."""

import logging
import warnings
from collections.abc import Mapping
from dataclasses import replace

from clinfer.engine.planning.partitioner import Partition, Partitioner
from clinfer.engine.planning.symbolic_inputs import Freedom, SymbolicInputs
from clinfer.engine.running.loaded_segment import LoadedSegment, OnHost, Target, Work
from clinfer.engine.running.values import Read, RunValue
from clinfer.errors import ClinferError
from clinfer.ir.cursor import Block, Cursor
from clinfer.ir.graph import Graph
from clinfer.ir.tracer import Tracer
from clinfer.ops.folded import folded_of
from clinfer.ops.lowering import require_supported, uses_types
from clinfer.plan.segment import Position, Segment, Signature
from clinfer.runtime.programs import BuildError, NotCachedError
from clinfer.schedule.formulas import guards_of, with_registers

log = logging.getLogger("clinfer.plan")


class _NeedsExactSizes(Exception):
    """The host computes the segment, and NumPy knows no free size."""


class Planner:
    """Serves one position, and the values that a run has there."""

    def __init__(
        self,
        graph: Graph,
        root: Block,
        position: Position,
        scope: Mapping[str, RunValue],
        read: Read,
        target: Target,
    ) -> None:
        require_supported(graph)
        self._graph, self._root, self._position = graph, root, position
        self._scope, self._read, self._target = scope, read, target
        self._tracer = Tracer()  # of the latest attempt
        self._pins: dict[str, str] = {}
        self._attempts: list[SymbolicInputs] = []

    def plan(self, freedom: Freedom) -> LoadedSegment:
        try:
            return self._free_or_exact(freedom)
        finally:
            for symbolic in self._attempts:
                symbolic.release()

    def _free_or_exact(self, freedom: Freedom) -> LoadedSegment:
        """Where free sizes are refused, exact ones give either a right plan or the model's own error."""
        if freedom.is_exact:
            return self._loaded(self._partition(freedom))
        try:
            return self._loaded(self._widest(freedom))
        except (BuildError, NotCachedError):
            raise
        except (_NeedsExactSizes, ClinferError) as refusal:
            if not self._tracer.variables:
                raise
            blamed, cause = self._tracer.blamed, repr(refusal.__cause__) if refusal.__cause__ else None
            log.debug("planning for exact sizes because of %r", blamed, exc_info=True)
            names = (self._tracer.atoms[index].name for index in self._tracer.variables)
            self._pins = dict.fromkeys(names, blamed) | self._pins
        loaded = self._loaded(self._partition(Freedom(is_exact=True)))
        if cause:  # lowering took a Python error for the model's, yet the model is sound
            warnings.warn(
                f"each shape needs its own plan, because of a bug in clinfer at node {blamed!r}: {cause}",
                stacklevel=1,
            )
        return loaded

    def _partition(self, freedom: Freedom) -> Partition:
        cursor = Cursor(self._root, self._position)
        first = cursor.node
        opened = first.inputs[0] if first and first.op == "ConcatFromSequence" else None
        symbolic = SymbolicInputs(self._graph, self._scope, self._read, freedom, opened)
        self._tracer = symbolic.tracer
        self._attempts.append(symbolic)
        return Partitioner(folded_of(self._graph), cursor, symbolic, self._target.lacking).cut()

    def _widest(self, freedom: Freedom) -> Partition:
        if self._target.needs_exact_sizes():
            exact = self._partition(Freedom(is_exact=True))
            if self._target.is_tuned(exact.network):
                return exact
        while True:
            partition = self._partition(freedom)
            symbolic = partition.symbolic
            # A size that is pinned anyway should be known from the start, so that more folds.
            if not (pinned := symbolic.size_labels & symbolic.tracer.fixed_names()):
                return partition
            self._pins |= {label: symbolic.tracer.pins.get(label, "") for label in pinned}
            freedom = replace(freedom, fixed={*freedom.fixed, *pinned})

    def _loaded(self, partition: Partition) -> LoadedSegment:
        network, symbolic, tracer = partition.network, partition.symbolic, partition.symbolic.tracer
        work: Work | None = None
        if self._target.lacking and uses_types(network.layers, self._target.lacking):
            if tracer.variables and not symbolic.is_exact:
                raise _NeedsExactSizes
            origins = list(dict.fromkeys(origin for layer in network.layers for origin in layer.origins))
            missing = next(dtype for dtype in self._target.lacking if uses_types(network.layers, [dtype]))
            work = OnHost(network, origins, f"the device lacks {missing}")
        elif network.layers:
            work = self._target.compile(network, tracer)
        results, formulas = with_registers(partition.results, tracer)
        signature = Signature(symbolic.operands(), len(tracer.variables), guards_of(tracer))
        segment = Segment(
            signature,
            work.plan if work else None,
            partition.inputs,
            results,
            formulas,
            partition.control_flow,
            partition.dead,
            partition.continuation,
        )
        return LoadedSegment(segment, work, network, tracer, self._pins | tracer.pins, symbolic.fixed_sizes)
