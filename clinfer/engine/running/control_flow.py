"""Runs a node between plans: a loop, an operator on sequences, or one that belongs to the host."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from clinfer.engine.running.values import Labelled, RunValue, Scope, as_item, labels_of, on_host
from clinfer.errors import ClinferError, ModelError
from clinfer.ir.builder import Builder
from clinfer.ir.cursor import Block, Cursor
from clinfer.ir.graph import Graph, Node
from clinfer.ir.tensor import Array, DType, Shape, Tensor, allocate, constant
from clinfer.ir.values import Held, Item
from clinfer.ops.folded import folded_of
from clinfer.ops.lowering import Lowering, blaming, lower_node, operator_of
from clinfer.ops.onnx.control import Host
from clinfer.plan.segment import Constant, Counted, Position
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.stream import Stream


class Run(Protocol):
    """What a node needs of the run that reached it."""

    stream: Stream

    @property
    def graph(self) -> Graph: ...
    @property
    def root(self) -> Block: ...
    def folded(self, name: str) -> Tensor: ...
    def read(self, tensor: RunTensor) -> Array: ...
    def follow(self, position: Position, scope: Scope) -> None: ...
    def count_trips(self, taken: int, expected: int = 0) -> None: ...
    def finish_checks(self) -> None: ...
    def note_host(self, names: Sequence[str], op: str, reason: str) -> None: ...
    def generator(self, node: tuple[str, ...], seed: float | None) -> np.random.Generator: ...


class _HostRows:
    def __init__(self, g: Host) -> None:
        self._g, self._rows = g, list[Array]()

    def append(self, row: Tensor) -> None:
        self._rows.append(self._g.value(row))

    def stacked(self) -> Tensor:
        return constant(np.stack(self._rows))


class _DeviceRows:
    """Each row is copied at once, so that its own buffer serves the next trip."""

    def __init__(self, g: "_ControlFlow", first: RunTensor) -> None:
        self._g, self._stream, self._count = g, g.run.stream, 0
        self._all = self._stream.allocate((1, *first.shape), first.dtype)

    def append(self, row: Tensor) -> None:
        stream, value = self._stream, self._g.run_tensor(row)
        if self._count == self._all.shape[0]:
            earlier, self._all = self._all, stream.allocate((2 * self._count, *value.shape), value.dtype)
            stream.copy(earlier, stream.on_device(self._all).memory)
        stream.copy(value, stream.on_device(self._all).memory, self._count * value.nbytes)
        self._count += 1

    def stacked(self) -> Tensor:
        whole = as_item(self._all.reshaped((self._count, *self._all.shape[1:])))
        assert isinstance(whole, Tensor)
        return whole


class _ControlFlow(Host):
    def __init__(self, run: Run, node: Node, position: Position, scope: Scope) -> None:
        super().__init__()
        self.run, self._node, self._position = run, node, position
        self._outer = {name: scope[name] for name in node.reads if name in scope}

    def item(self, name: str) -> Item:
        return as_item(self._outer[name]) if name in self._outer else self.run.folded(name)

    def resolve(self, tensor: Tensor) -> Array:
        value = tensor.value.live
        assert isinstance(value, RunTensor)
        array = self.run.read(value)
        return array.reshape(tensor.shape) if tensor.is_whole else tensor.array(np.ravel(array))

    def run_tensor(self, tensor: Tensor) -> RunTensor:
        whole = tensor.value.live
        if not isinstance(whole, RunTensor) or not tensor.size:
            return on_host(self.value(tensor))
        if tensor.is_whole:
            return whole if whole.shape == tensor.shape else whole.reshaped(tensor.shape)
        if whole.host is None and tensor.dims in ([], [(tensor.size, 1)]):
            part = self.run.stream.allocate(tensor.shape, tensor.dtype)
            skip = tensor.offset * tensor.dtype.itemsize
            self.run.stream.copy(whole, self.run.stream.on_device(part).memory, 0, skip, part.nbytes)
            return part
        return on_host(self.resolve(tensor))

    def run_value(self, item: Item) -> RunValue:
        assert not isinstance(item, Held)
        return self.run_tensor(item) if isinstance(item, Tensor) else item

    def _varying(self, item: Item) -> RunValue:
        """A body must not be planned for the content of one trip."""
        value = self.run_value(item)
        if isinstance(value, RunTensor) and isinstance(value.origin, Constant | Counted):
            return value.reshaped(value.shape, Labelled(labels_of(value)))
        return value

    def _start(self, body: Graph) -> Position:
        return *self._position, next(n for n, graph in enumerate(self._node.subgraphs) if graph is body), 0

    def call(self, body: Graph, inputs: Sequence[Item]) -> list[Item]:
        self.run.count_trips(1)
        scope = self._outer | {port.name: self._varying(item) for port, item in zip(body.inputs, inputs)}
        self.run.follow(self._start(body), scope)
        return [as_item(scope[p.name]) if p.name in scope else self.run.folded(p.name) for p in body.outputs]

    def expect_trips(self, count: int) -> None:
        self.run.count_trips(0, count)

    def rows(self, first: Tensor) -> _HostRows | _DeviceRows:
        value = self.run_tensor(first)
        return _DeviceRows(self, value) if value.host is None and value.nbytes else _HostRows(self)

    def infer(self, body: Graph, inputs: Sequence[Item]) -> list[tuple[Shape, DType]]:
        def unknown(item: Item) -> Item:
            return allocate(item.shape, item.dtype) if isinstance(item, Tensor) else item

        scope = {port.name: unknown(item) for port, item in zip(body.inputs, inputs)}
        for name in self._node.reads:
            is_constant = isinstance(getattr(self._outer.get(name), "origin", None), Constant | Counted)
            item = self.item(name)
            scope[name] = constant(self.value(item)) if is_constant and isinstance(item, Tensor) else item
        lowering = Lowering(
            Builder(), folded_of(self.run.graph), Cursor(self.run.root, self._start(body)), scope
        )
        try:
            while (node := lowering.cursor.node) and not lowering.waits_for_run(node):
                lowering.accept(lowering.attempt(node))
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
        return self.run.generator(self._node.outputs, seed)


def run_control_flow(run: Run, position: Position, scope: Scope) -> None:
    """Adds the node's results to `scope`."""
    node = Cursor(run.root, position).node
    assert node is not None
    role, g = operator_of(node).role, _ControlFlow(run, node, position, scope)
    if role in ("host", "random"):
        run.note_host(
            [node.name], node.op, "it draws random numbers" if role == "random" else "it has no kernel"
        )
    results = lower_node(g, node, {name: g.item(name) for name in node.inputs if name})
    assert isinstance(results, list)
    if role == "loop":
        with blaming(node):
            run.finish_checks()
    like = scope.get(node.inputs[0]) if node.inputs else None
    for name, item in zip(node.outputs, results):
        if name and item is not None:
            value = scope[name] = g.run_value(item)
            if isinstance(value, RunTensor) and role == "host":
                value.origin = Labelled(tuple(f"{name}[{axis}]" for axis in range(len(value.shape))))
            elif isinstance(value, RunTensor) and role == "random" and isinstance(like, RunTensor):
                value.origin = Labelled(labels_of(like))
