"""Operators with subgraphs. A branch is lowered in place; a loop runs its body's plans once a trip."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from clinfer.errors import ModelError
from clinfer.ir.builder import Builder, check_size
from clinfer.ir.graph import Graph
from clinfer.ir.tensor import DType, Shape, Tensor, constant
from clinfer.ir.values import Item, Items, as_items, as_tensor
from clinfer.ops.onnx.repetition import Repetition
from clinfer.ops.onnx.sequences import gathered
from clinfer.ops.operands import BOOLS, as_scalar, integer, integers, require_kind, resized
from clinfer.ops.registry import normal_axis, operator


class Rows(Protocol):
    """Tensors of one shape and type, kept where they were computed."""

    def append(self, row: Tensor) -> None: ...

    def stacked(self) -> Tensor: ...


class Host(Builder, ABC):
    """The builder of a node that runs between plans. `value` gives any tensor's content."""

    @abstractmethod
    def call(self, body: Graph, inputs: Sequence[Item]) -> list[Item]:
        """Run one trip."""

    @abstractmethod
    def expect_trips(self, count: int) -> None:
        """Refuse at once a loop that is sure to pass the limit."""

    @abstractmethod
    def infer(self, body: Graph, inputs: Sequence[Item]) -> list[tuple[Shape, DType]]:
        """The shape and type of each output of a trip that does not happen."""

    @abstractmethod
    def rows(self, first: Tensor) -> Rows:
        """An empty stack for tensors like this one."""

    @abstractmethod
    def generator(self, seed: float | None) -> np.random.Generator:
        """This node's own, which goes on from one run to the next."""


def _is_true(g: Builder, condition: Item) -> bool:
    tensor = as_tensor(condition, "the condition")
    require_kind(BOOLS, tensor)
    return bool(g.sizes(as_scalar(tensor))[0])


def _require_arity(g: Builder, body: Graph, inputs: int, least_outputs: int, hidden_outputs: int = 0) -> None:
    if len(body.inputs) != inputs:
        raise ModelError(f"its subgraph takes {len(body.inputs)} inputs, and must take {inputs}")
    if len(body.outputs) - hidden_outputs < max(least_outputs, len(g.wanted)):
        raise ModelError(f"its subgraph gives only {len(body.outputs)} outputs")


@operator("If")
def branch(g: Builder, condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> Graph:
    for body in (then_branch, else_branch):
        _require_arity(g, body, 0, 0)
    return then_branch if _is_true(g, condition) else else_branch


class _Stack:
    """One output's value in each trip."""

    def __init__(self, g: Host) -> None:
        self._g, self.count = g, 0

    def add(self, item: Item) -> None:
        row = as_tensor(item, "a scan output")
        if not self.count:
            self._first, self._rows = (row.shape, row.dtype), self._g.rows(row)
        if (row.shape, row.dtype) != self._first:
            before, after = (
                f"{dtype} {list(shape)}" for shape, dtype in (self._first, (row.shape, row.dtype))
            )
            raise ModelError(f"a scan output changes from {before} to {after}")
        self.count += 1
        check_size((self.count, *row.shape), row.dtype)
        self._rows.append(row)

    def whole(self) -> Tensor:
        return self._rows.stacked()


def _stacked(g: Host, stacks: Sequence[_Stack], body: Graph, inputs: Sequence[Item]) -> list[Tensor]:
    """`stacks` belong to the body's last outputs, and `inputs` are like those of a trip."""
    if not stacks or stacks[0].count:
        return [stack.whole() for stack in stacks]
    return [constant(np.empty((0, *shape), dtype)) for shape, dtype in g.infer(body, inputs)[-len(stacks) :]]


@operator("Loop", role="loop")
def loop(
    g: Host, trips: Item | None = None, condition: Item | None = None, *initial: Item, body: Graph
) -> list[Item]:
    _require_arity(g, body, 2 + len(initial), len(initial), 1)
    most = 2**63 - 1 if trips is None else integer(g, as_tensor(trips, "the trip count"))
    is_counted = condition is None and trips is not None  # the specification then ignores the body's
    going = condition is None or _is_true(g, condition)
    # Older files declare these two with one axis.
    counter_shape, flag_shape = ((1,) * len(port.shape or ()) for port in body.inputs[:2])
    flag: Item = constant(np.ones(flag_shape, bool))
    state, stacks = list(initial), [_Stack(g) for _ in body.outputs[1 + len(initial) :]]
    trip, repetition = 0, Repetition(g, body)
    while going and trip < most:
        if (trip == 1) if is_counted else repetition.is_endless(trip, state):
            g.expect_trips(most - trip)
        flag, *results = g.call(body, [constant(np.full(counter_shape, trip, np.int64)), flag, *state])
        going, state, trip = is_counted or _is_true(g, flag), results[: len(state)], trip + 1
        for stack, row in zip(stacks, results[len(state) :]):
            stack.add(row)
    return [*state, *_stacked(g, stacks, body, [constant(np.zeros(counter_shape, np.int64)), flag, *state])]


def _row(x: Tensor, index: int) -> Tensor:
    return x.slice(0, index, 1).viewed(x.shape[1:])


def _reversed(x: Tensor, direction: int) -> Tensor:
    if direction not in (0, 1):
        raise ModelError(f"a direction is {direction}, not 0 or 1")
    return x.slice(0, x.shape[0] - 1, x.shape[0], -1) if direction and x.size else x


def _each(values: Sequence[int] | None, count: int, name: str) -> Sequence[int]:
    if values is not None and len(values) != count:
        raise ModelError(f"{name} has {len(values)} entries, and must have {count}")
    return values or [0] * count


def _length(tensors: Sequence[Tensor], role: str) -> int:
    lengths = {tensor.shape[0] if tensor.rank else None for tensor in tensors}
    length = lengths.pop()
    if lengths or length is None:
        raise ModelError(f"its inputs differ in {role}: {[list(tensor.shape) for tensor in tensors]}")
    return length


def _scan(
    g: Host, body: Graph, initial: Sequence[Item], scanned: Sequence[Tensor]
) -> tuple[list[Item], list[Tensor]]:
    """Forwards, along the first axis."""
    state, stacks = list(initial), [_Stack(g) for _ in body.outputs[len(initial) :]]
    length = _length(scanned, "length")
    g.expect_trips(length)
    for index in range(length):
        results = g.call(body, [*state, *(_row(x, index) for x in scanned)])
        state = results[: len(state)]
        for stack, row in zip(stacks, results[len(state) :]):
            stack.add(row)
    rows = [constant(0, x.dtype).expand(x.shape[1:]) for x in scanned]
    return state, _stacked(g, stacks, body, [*state, *rows])


def _scan_inputs(
    g: Host, body: Graph, inputs: Sequence[Item], count: int
) -> tuple[list[Tensor], list[Tensor]]:
    if not 0 < count <= len(inputs):
        raise ModelError(f"num_scan_inputs is {count}, and there are {len(inputs)} inputs")
    _require_arity(g, body, len(inputs), len(inputs) - count)
    tensors = [as_tensor(item, "every input") for item in inputs]
    return tensors[:-count], tensors[-count:]


@operator("Scan", 9, role="loop")
def scan(
    g: Host,
    *inputs: Item,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> list[Item]:
    initial, scanned = _scan_inputs(g, body, inputs, num_scan_inputs)
    axes = _each(scan_input_axes, len(scanned), "scan_input_axes")
    directions = _each(scan_input_directions, len(scanned), "scan_input_directions")
    scanned = [
        _reversed(x.move_axis(normal_axis(a, x.rank), 0), d) for x, a, d in zip(scanned, axes, directions)
    ]
    state, stacked = _scan(g, body, initial, scanned)
    axes = _each(scan_output_axes, len(stacked), "scan_output_axes")
    directions = _each(scan_output_directions, len(stacked), "scan_output_directions")
    return [
        *state,
        *(_reversed(y, d).move_axis(0, normal_axis(a, y.rank)) for y, a, d in zip(stacked, axes, directions)),
    ]


@operator("Scan", 8, role="loop")
def scan_8(
    g: Host,
    lengths: Item | None,
    *inputs: Item,
    body: Graph,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
) -> list[Item]:
    """Every input has a batch axis first, and each sample is scanned alone."""
    initial, scanned = _scan_inputs(g, body, inputs, num_scan_inputs)
    directions = _each(directions, len(scanned), "directions")
    batch = _length([*initial, *scanned], "batch size")
    if batch == 0:
        raise ModelError("the batch is empty")
    longest = _length([_row(x, 0) for x in scanned], "length")
    given = None if lengths is None else integers(g, as_tensor(lengths, "sequence_lens"))
    g.expect_trips(batch)
    stacks = [_Stack(g) for _ in body.outputs]
    for sample, length in enumerate(
        [longest] * batch if given is None else _each(given, batch, "sequence_lens")
    ):
        parts = [_reversed(_row(x, sample).slice(0, 0, length), d) for x, d in zip(scanned, directions)]
        state, stacked = _scan(g, body, [_row(x, sample) for x in initial], parts)
        for y in stacked:
            filled = np.zeros(resized(y.shape, 0, longest), y.dtype)
            filled[:length] = g.value(y)
            state.append(constant(filled))
        for stack, item in zip(stacks, state):
            stack.add(item)
    return [stack.whole() for stack in stacks]


@operator("SequenceMap", 17, role="loop")
def sequence_map(g: Host, first: Item, *others: Item, body: Graph) -> list[Items]:
    _require_arity(g, body, 1 + len(others), 0)
    count = len(as_items(first).tensors)
    if any(isinstance(other, Items) and len(other.tensors) != count for other in others):
        raise ModelError("its sequences differ in length")
    trips = [
        g.call(body, [item.tensors[index] if isinstance(item, Items) else item for item in (first, *others)])
        for index in range(count)
    ]
    return [gathered([trip[place] for trip in trips], port.dtype) for place, port in enumerate(body.outputs)]
