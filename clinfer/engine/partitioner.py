"""Lowers a graph from a point as far as one plan can go."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from clinfer.engine.steps import Continuation, Guard, Live, OnHost, Runnable, Segment, Source, Work
from clinfer.errors import UnsupportedError
from clinfer.ir.builder import Builder
from clinfer.ir.graph import Node, free_names
from clinfer.ir.layers import Layer, Network, Origin
from clinfer.ir.tensor import Array, DType, Tensor, Value, allocate, constant
from clinfer.ir.values import Held, Item, Items, is_known
from clinfer.ops.folded import Folded
from clinfer.ops.lowering import Lowering, as_output, operator_of, uses_types
from clinfer.passes.uses import drop_dead
from clinfer.plan.device_info import DeviceInfo

_SHAPE_ARITHMETIC = 64  # the most elements in a tensor that counts as that


def lacking_types(device: DeviceInfo) -> tuple[DType, ...]:
    names = ["float64"] * (not device.has_fp64) + ["int64", "uint64"] * (not device.has_int64)
    return tuple(map(np.dtype, names))


@dataclass(frozen=True)
class Target:
    """Where plans run."""

    compile: Callable[[Network], Runnable]
    lacking: Collection[DType] = ()  # nodes that compute in these types go to the host
    no_host: bool = False

    def allow_host(self, origin: Origin, reason: str) -> None:
        if self.no_host:
            raise UnsupportedError(
                f"node {origin.name!r} ({origin.op}) must run on the host, since {reason}, "
                "and --no-host forbids that"
            )


class _CutError(Exception):
    """The node in hand needs a value that the layers before it must compute first."""


def _is_shape_arithmetic(network: Network) -> bool:
    """A few integers that the host holds already are not worth a trip to the device."""
    return all(x.dtype.kind != "f" and x.size <= _SHAPE_ARITHMETIC for x in network.inputs.values()) and all(
        layer.flops <= _SHAPE_ARITHMETIC for layer in network.layers
    )


class Partitioner(Builder):
    """`ask` answers a question for the run in progress, and files it for later ones."""

    def __init__(
        self, target: Target, folded: Folded, point: Continuation, live: Live, ask: Callable[[Guard], Array]
    ) -> None:
        super().__init__()
        self._target, self._point, self._ask = target, point, ask
        self._inputs: dict[Value, tuple[Tensor, Source]] = {}
        self._answers: dict[Tensor, Array] = {}
        self._makers: dict[str, Origin] = {}
        self._first_layer = 0  # of the node in hand
        self._on_host: bool | None = None  # settled by the first node that has work to do
        scope = dict(point.known) | {name: self._stand_in(name, live[name]) for name in point.needs}
        self._lowering = Lowering(self, folded, point.nodes, scope)

    def _input(self, like: Tensor, source: Source) -> Tensor:
        if like.size == 0:
            return constant(np.empty(like.shape, like.dtype))
        tensor = allocate(like.shape, like.dtype)
        self._inputs[tensor.value] = tensor, source
        return tensor

    def _stand_in(self, name: str, item: Item) -> Item:
        if isinstance(item, Items) and name == self._point.opened:
            return Items(tuple(self._input(x, (name, i)) for i, x in enumerate(item.tensors)), item.dtype)
        if isinstance(item, Items):
            return Held(name)
        return self._input(item, (name, None)) if isinstance(item, Tensor) else item

    def _network(self, outputs: dict[str, Tensor]) -> tuple[Network, dict[str, Source]]:
        layers = tuple(drop_dead(Network(tuple(self.layers), {}, outputs)))
        read = {value for layer in layers for value in layer.sources()} | {x.value for x in outputs.values()}
        inputs, sources = {}, {}
        for value, (tensor, (name, place)) in self._inputs.items():
            if value in read:
                port = name if place is None else f"{name}[{place}]"
                inputs[port], sources[port] = tensor, (name, place)
        return Network(layers, inputs, outputs, self._lowering.computed()), sources

    def _work(self, outputs: dict[str, Tensor]) -> Work:
        network, sources = self._network(outputs)
        lacking = self._target.lacking
        if not (lacking and uses_types(network.layers, lacking)):
            return Work(network, self._target.compile(network), sources)
        origins = list(dict.fromkeys(origin for layer in network.layers for origin in layer.origins))
        missing = next(dtype for dtype in lacking if uses_types(network.layers, [dtype]))
        self._target.allow_host(origins[0], f"the device lacks {missing}")
        return Work(network, OnHost(network), sources, tuple(origin.name for origin in origins))

    def resolve(self, tensor: Tensor) -> Array:
        if tensor not in self._answers:
            network, sources = self._network({"": tensor})
            earlier: set[Layer] = set(self.layers[: self._first_layer])
            if not network.layers or _is_shape_arithmetic(network):
                work = Work(network, OnHost(network), sources)
            elif earlier.isdisjoint(network.layers):
                work = self._work({"": as_output(self, tensor, [], self.origins)})
            else:
                raise _CutError
            self._answers[tensor] = self._ask(Guard(work))
        return self._answers[tensor]

    def _advance(self, node: Node) -> bool:
        """Lower the node, unless it must wait for the next plan."""
        lowering, self._first_layer = self._lowering, len(self.layers)
        try:
            results = lowering.attempt(node)
        except _CutError:
            return False
        on_host = lowering.needs_types(results, self._first_layer, self._target.lacking)
        # A view that the device could copy is work too, once it leaves the segment.
        is_view = isinstance(results, list) and any(
            isinstance(x, Tensor) and not (is_known(x) or x.is_whole) for x in results
        )
        if on_host or is_view or len(self.layers) > self._first_layer:
            if self._on_host not in (None, on_host):
                return False
            self._on_host = on_host
        lowering.accept(results)
        self._makers.update(dict.fromkeys(node.outputs, Origin(node.name, node.op)))
        return True

    def cut(self) -> Segment:
        lowering = self._lowering
        between = None
        while lowering.pending:
            node = lowering.pending[0]
            if lowering.waits_for_run(node):
                # Concatenation is the device's work: the next plan takes the elements as inputs.
                between = None if node.op == "ConcatFromSequence" else node
                break
            if not self._advance(node):
                break
        if between is not None and (role := operator_of(between).role) in ("host", "random"):
            reason = "it draws random numbers" if role == "random" else "it has no kernel"
            self._target.allow_host(Origin(between.name, between.op), reason)
        names = free_names(list(lowering.pending), self._point.wanted)
        known = {name: lowering.scope[name] for name in names if is_known(lowering.scope[name])}
        work, results, passed = self._finish({n: lowering.scope[n] for n in names if n not in known})
        rest = Continuation(tuple(lowering.pending)[between is not None :], self._point.wanted, known)
        return Segment(work, results, passed, between, rest)

    def _finish(
        self, leaving: Mapping[str, Item]
    ) -> tuple[Work | None, dict[str, Item], dict[Value, Source]]:
        outputs: dict[str, Tensor] = {}
        passed: dict[Value, Source] = {}
        stored: set[Value] = set()

        def leave(tensor: Tensor, name: str, port: str) -> Tensor:
            if is_known(tensor):
                return tensor
            if tensor.is_whole and tensor.value in self._inputs:
                passed[tensor.value] = self._inputs[tensor.value][1]
                return tensor
            result = as_output(self, tensor, [], (self._makers.get(name, Origin(name, "Identity")),))
            if result.value not in stored:
                stored.add(result.value)
                outputs[port if port not in outputs else f"{port}#{len(outputs)}"] = result
            return result

        results = dict(leaving)
        for name, item in leaving.items():
            if isinstance(item, Tensor):
                results[name] = leave(item, name, name)
            elif isinstance(item, Items):
                tensors = tuple(leave(x, name, f"{name}[{place}]") for place, x in enumerate(item.tensors))
                results[name] = Items(tensors, item.dtype)
        return self._work(outputs) if outputs else None, results, passed
