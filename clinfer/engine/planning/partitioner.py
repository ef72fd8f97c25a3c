"""Lowers a graph from a position as far as one plan can go."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from clinfer.engine.planning.symbolic_inputs import SymbolicInputs
from clinfer.engine.running.values import constant_result
from clinfer.ir.builder import Builder, with_size_writers
from clinfer.ir.cursor import Cursor
from clinfer.ir.extent import Extent, is_free, plain
from clinfer.ir.graph import Node
from clinfer.ir.layers import Network, Origin
from clinfer.ir.reference import evaluate
from clinfer.ir.size_arithmetic import (
    MOST_ELEMENTS,
    Element,
    NoFormulaError,
    addresses,
    evaluate_sizes,
    is_small,
)
from clinfer.ir.tensor import Array, DType, Tensor, Value
from clinfer.ir.values import Held, Item, Items, is_known
from clinfer.ops.folded import Folded
from clinfer.ops.lowering import Lowering, as_output
from clinfer.passes.uses import drop_dead
from clinfer.plan.segment import Computed, Counted, Labels, Listed, Passed, Position, Result, Source

_LONGEST_LABEL = 60
_MOST_CONTROL_ELEMENTS = 256  # elements; more are no shape, and are pinned


@dataclass(frozen=True)
class Partition:
    """A segment before it is scheduled. Its numbers are the extents of `symbolic.tracer`."""

    symbolic: SymbolicInputs
    network: Network  # it has no layers if the device has nothing to do
    inputs: tuple[Source, ...]
    results: tuple[tuple[str, Result], ...]
    control_flow: Position | None
    dead: tuple[str, ...]
    continuation: Position | None


class _CutError(Exception):
    """The node in hand needs a value that the layers before it must compute first."""


class Partitioner(Builder):
    def __init__(
        self, folded: Folded, cursor: Cursor, symbolic: SymbolicInputs, lacking: Collection[DType]
    ) -> None:
        super().__init__()
        self._symbolic, self._lacking = symbolic, lacking
        self._lowering = Lowering(self, folded, cursor, symbolic)
        self._writers: dict[Value, int] = {}
        self._controls: dict[Value, list[Element] | None] = {}
        self._makers: dict[str, Origin] = {}
        self._first_layer = 0  # of the node in hand
        self._on_host: bool | None = None  # settled by the first node that has work to do

    def _layers_behind(self, value: Value, known: Collection[Value] = ()) -> list[int]:
        self._writers.update((self.layers[i].output, i) for i in range(len(self._writers), len(self.layers)))
        found, waiting = set[int](), [value]
        while waiting:
            index = self._writers.get(value := waiting.pop())
            if index is not None and index not in found and value not in known:
                found.add(index)
                waiting += self.layers[index].sources()
        return sorted(found)

    def _element(self, value: Value, index: int) -> Element:
        if value in self._symbolic.inputs:
            return self._symbolic.element(value, index)
        if (flat := value.formulas or self._controls.get(value)) is None:
            raise NoFormulaError
        return flat[index]

    def formulas(self, tensor: Tensor) -> list[Element] | None:
        """The few numbers of a control input are followed back to inputs, whose elements become variables."""
        if tensor.value.data is not None or tensor.has_extents or tensor.size > _MOST_CONTROL_ELEMENTS:
            return None
        indices = self._layers_behind(tensor.value, self._controls)
        layers = [self.layers[index] for index in indices]
        # What earlier nodes make of float inputs is data: a cut is cheaper than a plan for each value.
        is_data = any(
            value.dtype.kind not in "biu" and value in self._symbolic.inputs
            for index in indices
            if index < self._first_layer
            for value in self.layers[index].sources()
        )
        try:
            if tensor.value.formulas is None and (is_data or not all(map(is_small, layers))):
                return None
            for layer in layers if tensor.value.formulas is None else ():
                self._controls[layer.output] = None
                self._controls[layer.output] = evaluate_sizes(layer, self._element)
            found = [self._element(tensor.value, at) for at in addresses(tensor)]
        except NoFormulaError:
            return None
        if self._symbolic.is_exact:
            return None if tensor.dtype.kind == "f" else [int(element) for element in found]
        return found

    def resolve(self, tensor: Tensor) -> Array:
        """What no formula gives is computed here, which pins all that it follows from."""
        indices = self._layers_behind(tensor.value)
        layers = with_size_writers([self.layers[index] for index in indices])
        read = {value for layer in layers for value in layer.sources()} & self._symbolic.inputs.keys()
        if read and indices[0] < self._first_layer:
            raise _CutError
        memory = {value: self._pinned(value, range(value.extent)) for value in read}
        if tensor.value in self._symbolic.inputs:
            memory[tensor.value] = self._pinned(tensor.value, addresses(tensor))
        elif not layers and tensor.value.formulas:
            memory[tensor.value] = np.array([int(size) for size in tensor.value.formulas], tensor.dtype)
        for layer in layers:
            memory[layer.output] = evaluate(layer, memory)
        return tensor.array(memory.get(tensor.value))

    def _pinned(self, value: Value, indices: Iterable[int]) -> Array:
        pinned = {index: self._symbolic.pin_element(value, index) for index in indices}
        flat = np.zeros(max(pinned) + 1, value.dtype)
        flat[list(pinned)] = list(pinned.values())
        return flat

    def _advance(self, node: Node) -> bool:
        """Lower the node, unless it must wait for the next plan."""
        lowering, self._first_layer = self._lowering, len(self.layers)
        try:
            results = lowering.attempt(node)
        except _CutError:
            return False
        on_host = lowering.needs_types(results, self._first_layer, self._lacking)
        # A view that the device could copy is work too, once it leaves the segment.
        is_view = (
            bool(self._lacking)
            and isinstance(results, list)
            and any(isinstance(x, Tensor) and not (is_known(x) or x.is_whole) for x in results)
        )
        if on_host or is_view or len(self.layers) > self._first_layer:
            if self._on_host not in (None, on_host):
                return False
            self._on_host = on_host
        lowering.accept(results)
        self._makers.update(dict.fromkeys(node.outputs, Origin(node.name, node.op)))
        return True

    def cut(self) -> Partition:
        lowering, cursor, scope = self._lowering, self._lowering.cursor, self._symbolic
        control_flow = None
        while node := cursor.node:
            scope.tracer.blamed = node.name
            if lowering.waits_for_run(node):
                # Concatenation is the device's work: the next plan takes the elements as inputs.
                control_flow = None if node.op == "ConcatFromSequence" else node
                break
            if not self._advance(node):
                break
        scope.tracer.blamed, position = "", cursor.position
        made = [name for name in scope if name not in scope.taken and cursor.needs(name)]
        leaving = {name: scope[name] for name in made if scope[name] is not lowering.folded.tensors.get(name)}
        outputs: dict[Value, tuple[int, str, Tensor]] = {}
        results = tuple((name, self._result(name, item, outputs)) for name, item in leaving.items())
        if control_flow is not None:
            cursor.advance()
        touched = dict.fromkeys(
            [*scope.taken, *((*control_flow.reads, *control_flow.outputs) if control_flow else ())]
        )
        dead = tuple(name for name in touched if not cursor.needs(name))
        network, inputs = self._network({port: tensor for _, port, tensor in outputs.values()})
        network = replace(network, is_last=control_flow is None and cursor.has_ended_model)
        continuation = cursor.position if cursor.node else None
        return Partition(
            scope, network, inputs, results, position if control_flow else None, dead, continuation
        )

    def _network(self, outputs: dict[str, Tensor]) -> tuple[Network, tuple[Source, ...]]:
        layers = tuple(with_size_writers(drop_dead(Network(tuple(self.layers), {}, outputs))))
        read = {value for layer in layers for value in layer.sources()}
        used = [found for value, found in self._symbolic.inputs.items() if value in read]
        ports = {f.source[0] + ("" if f.source[1] is None else f"[{f.source[1]}]"): f.tensor for f in used}
        assert len(ports) == len(used)
        return Network(layers, ports, outputs, self._lowering.computed()), tuple(f.source for f in used)

    def _labels(self, name: str, sizes: Iterable[int]) -> Labels:
        def label(place: int, size: int) -> str | None:
            if not isinstance(size := plain(size), Extent):
                return None
            text = self._symbolic.tracer.text(size.terms)
            return text if len(text) <= _LONGEST_LABEL else f"{name}[{place}]"

        return tuple(label(place, size) for place, size in enumerate(sizes))

    def _result(self, name: str, item: Item, outputs: dict[Value, tuple[int, str, Tensor]]) -> Result:
        if isinstance(item, Items):
            parts = (self._result(f"{name}[{place}]", x, outputs) for place, x in enumerate(item.tensors))
            return Listed(tuple(parts), item.dtype)
        if not isinstance(item, Tensor):
            return Passed((item.name, None)) if isinstance(item, Held) else None
        labels, value = self._labels(name, item.shape), item.value
        if item.is_constant:
            return constant_result(item.array())
        if item.size == 0:
            return Counted((), item.dtype, item.shape, labels, ())
        if value.formulas and value.dtype.kind != "f" and not item.has_extents and item.size <= MOST_ELEMENTS:
            elements = tuple(
                x if is_free(x) else int(x) for x in map(value.formulas.__getitem__, addresses(item))
            )
            return Counted(elements, item.dtype, item.shape, labels, self._labels(f"{name} holds ", elements))
        if item.is_whole and value in self._symbolic.inputs:
            return Passed(self._symbolic.inputs[value].source, item.shape, labels)
        tensor = as_output(self, item, (), (self._makers.get(name, Origin(name, "Identity")),))
        index = outputs.setdefault(tensor.value, (len(outputs), name, tensor))[0]
        return Computed(index, item.shape, labels)
