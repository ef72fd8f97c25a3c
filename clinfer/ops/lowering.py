"""Turns a graph's nodes into a layer list."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from clinfer.dtypes import is_bfloat16
from clinfer.errors import ClinferError, DeviceError, ModelError, UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, NotStaticError, check_size
from clinfer.ir.cursor import Block, BranchResult, Cursor
from clinfer.ir.extent import is_free
from clinfer.ir.graph import ENGINE_DOMAIN, Graph, Node, all_nodes
from clinfer.ir.layers import Layer, Map, Network, Origin
from clinfer.ir.size_arithmetic import MOST_ELEMENTS, addresses
from clinfer.ir.tensor import DType, Shape, Tensor, Value, allocate, constant
from clinfer.ir.values import Held, Item, is_known
from clinfer.ops import bfloat16, float8
from clinfer.ops.folded import Folded, folded_of
from clinfer.ops.registry import Operator, find, find_version
from clinfer.ops.widening import Operands, lower_widened, needs_widening

Results = list[Item | None] | Graph  # a graph is the branch that takes the node's place
_MOST_AXES = 32  # NumPy broadcasts no more
_FOR_ONE_CPU = tuple(
    f"com.microsoft.{op}" for op in ("nchwc.", "QLinearConv", "NhwcMaxPool", "NhwcFusedConv")
)
_SAVE_PORTABLY = (
    ". ONNX Runtime laid it out for one CPU, at the optimisation level 'all': "
    "save it at the extended level (ORT_ENABLE_EXTENDED), or use the original model"
)


def has_lowering(domain: str, op: str, opset: int) -> bool:
    """For the loader, which expands the function body of an operator that has none."""
    return find_version(domain, op, opset) is not None


def _faults(node: Node) -> list[str]:
    name = f"{node.domain}.{node.op}" if node.domain else node.op
    if (operator := find(node)) is None:
        return [f"{name} (opset {node.opset})"]
    return [f"attribute {a!r} of {name}" for a in node.attributes.keys() - operator.attributes]


def _refuse(missing: Sequence[str]) -> None:
    if missing:
        advice = _SAVE_PORTABLY if any(fault.startswith(_FOR_ONE_CPU) for fault in missing) else ""
        raise UnsupportedError(f"the model uses what clinfer does not support: {', '.join(missing)}{advice}")


def unsupported(graph: Graph) -> list[str]:
    """Every operator and attribute that an output needs and that cannot be lowered, once each."""
    return sorted({fault for node in all_nodes(graph) for fault in _faults(node)})


def require_supported(graph: Graph) -> None:
    folded = folded_of(graph)
    if not folded.is_supported:
        _refuse(unsupported(graph))
        folded.is_supported = True


def operator_of(node: Node) -> Operator:
    operator = find(node)
    if operator is None or not operator.attributes.issuperset(node.attributes):
        _refuse(_faults(node))
    assert operator is not None
    return operator


def _apply(g: Builder, node: Node, inputs: Sequence[Item | None]) -> Results:
    operator = operator_of(node)
    if operator.role not in ("sequence", "loop") and not all(isinstance(x, Tensor | None) for x in inputs):
        raise ModelError("it takes tensors, and is given a sequence or an empty optional")
    if node.op not in float8.TAKERS and operator.role == "device" and node.domain != ENGINE_DOMAIN:
        for x in inputs:
            if (
                isinstance(x, Tensor)
                and x.dtype.itemsize == 1
                and float8.is_float8(x.dtype)
                and not x.is_constant
            ):
                raise UnsupportedError(f"element type {x.dtype} can only be moved, cast and dequantised")
    if objection := operator.objection(len(inputs), tuple(node.attributes)):
        raise ModelError(f"its inputs or attributes are wrong: {objection}")

    def call(operands: Operands, attributes: Mapping[str, Any]) -> Any:
        result = operator.function(g, *operands, **attributes)
        return result if isinstance(result, list | tuple | Graph) else [result]

    try:
        with np.errstate(all="ignore"):
            if needs_widening(node, operator, inputs):
                result = lower_widened(g, node, operator, inputs, call)
            else:
                result = call(inputs, node.attributes)
    except (ArithmeticError, LookupError, ValueError, TypeError, AttributeError, AssertionError) as error:
        # No operator can foresee every way to break the specification. The cause stays attached.
        raise ModelError(f"it cannot work on these inputs ({type(error).__name__}: {error})") from error
    except MemoryError as error:
        raise DeviceError("the host ran out of memory") from error
    if isinstance(result, Graph):
        return result
    results = list(result)
    if any(node.outputs[len(results) :]):
        raise UnsupportedError(f"it asks for {len(node.outputs)} outputs, and there are {len(results)}")
    for tensor in results:
        if isinstance(tensor, Tensor):
            if tensor.rank > _MOST_AXES:
                raise UnsupportedError(f"its result has more than {_MOST_AXES} axes")
            if tensor.value.state is None:  # whose length must stay free even at 0
                check_size([size for size in tensor.shape if size], tensor.dtype)
    return results


@contextmanager
def blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except ClinferError as error:
        error.args = (f"node {node.name!r} ({node.op}): {error}",)
        raise


def lower_node(g: Builder, node: Node, scope: Mapping[str, Item]) -> Results:
    g.origins, g.opset, g.wanted = (Origin(node.name, node.op),), node.opset, tuple(map(bool, node.outputs))
    with blaming(node):
        return _apply(g, node, [scope[name] if name else None for name in node.inputs])


def uses_types(layers: Iterable[Layer], types: Collection[DType]) -> bool:
    return any(
        any(value.dtype in types for value in (layer.output, *layer.sources()))
        or any(node.dtype in types for node in ex.walk(layer.exprs()))
        for layer in layers
    )


def folded_value(graph: Graph, name: str) -> Tensor:
    """A value that follows from the weights alone, for a plan that starts after its node."""
    folded, waiting = folded_of(graph), [name]
    while waiting:
        if waiting[-1] in folded.tensors:
            waiting.pop()
            continue
        folded.makers = folded.makers or {out: node for node in all_nodes(graph) for out in node.outputs}
        node = folded.makers[waiting[-1]]
        if missing := [read for read in node.reads if read not in folded.tensors]:
            waiting += missing
        else:
            results = lower_node(Builder(), node, folded.tensors)
            assert isinstance(results, list)
            folded.remember(node, results)
            assert waiting[-1] in folded.tensors
    return folded.tensors[name]


def _follows_from_shapes(item: Item) -> bool:
    return is_known(item) or (
        isinstance(item, Tensor) and (item.value.from_sizes or item.value.data is not None)
    )


def _with_known_sizes(results: Results) -> Results:
    """The fixed sizes that a node has picked out of a shape are constants."""

    def known(x: Item | None) -> Item | None:
        if not isinstance(x, Tensor) or not x.value.formulas or x.has_extents or x.size > MOST_ELEMENTS:
            return x
        elements = [x.value.formulas[at] for at in addresses(x)]
        if x.dtype.kind == "f" or is_free(*elements):
            return x
        return constant(np.array([int(element) for element in elements], x.dtype).reshape(x.shape))

    return results if isinstance(results, Graph) else [known(result) for result in results]


class Lowering:
    """Nodes that wait to be lowered, and the values of those before them."""

    def __init__(self, g: Builder, folded: Folded, cursor: Cursor, scope: dict[str, Item]) -> None:
        self.g, self.folded, self.cursor, self.scope = g, folded, cursor, scope

    def waits_for_run(self, node: Node) -> bool:
        """Whether the node can only run between plans."""
        role, inputs = operator_of(node).role, (self.scope[name] for name in node.inputs if name)
        if role == "host":
            return not all(map(_follows_from_shapes, inputs))
        if role == "sequence":
            return node.op != "Identity" and any(isinstance(item, Held) for item in inputs)
        return role != "device"

    def attempt(self, node: Node) -> Results:
        """Append the node's layers, and leave the scope as it is."""
        g = self.g
        if node.subgraphs or isinstance(node, BranchResult) or not self.folded.feed(node, self.scope):
            return _with_known_sizes(lower_node(g, node, self.scope))
        if (results := self.folded.recall(node)) is not None:
            return results
        dequantized = len(g.dequantized)
        fresh = lower_node(g, node, self.scope)
        # The builder's note of a dequantised tensor would be missing the next time.
        if not isinstance(fresh, Graph) and len(g.dequantized) == dequantized:
            self.folded.remember(node, fresh)
        return fresh

    def accept(self, results: Results) -> None:
        """Go past the cursor's node."""
        if isinstance(results, Graph):
            self.cursor.enter(results)
            return
        assert self.cursor.node is not None
        self.scope.update((n, x) for n, x in zip(self.cursor.node.outputs, results) if n and x is not None)
        self.cursor.advance()

    def computed(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.scope.items() if isinstance(x, Tensor) and not is_known(x)}

    def needs_types(self, results: Results, first_layer: int, types: Collection[DType]) -> bool:
        """Whether a node's layers, or the copies that its views stand for, compute in one of `types`."""
        if not types or isinstance(results, Graph):
            return False
        tensors = [t for item in results for t in getattr(item, "tensors", [item]) if isinstance(t, Tensor)]
        moved = any(t.dtype in types and not (is_known(t) or t.is_whole or t.value.formulas) for t in tensors)
        return moved or uses_types(self.g.layers[first_layer:], types)


def as_output(
    g: Builder, tensor: Tensor, taken: Container[Value], origins: tuple[Origin, ...] = ()
) -> Tensor:
    """`tensor` as the whole of a dense value that a layer fills, and that is not `taken`."""
    value = tensor.value
    is_written = value.data is None and value.state is None and value not in taken and not value.has_gaps
    if tensor.size == 0 or (
        tensor.is_whole and is_written and (value.formulas is None or value.dtype.kind == "f")
    ):
        return tensor
    result = allocate(tensor.shape, tensor.dtype)
    load = bfloat16.load if is_bfloat16(tensor.dtype) else ex.load
    g.layers.append(Map(output=result.value, expr=load(tensor), origins=origins))
    return result


def lower(
    graph: Graph, feeds: Mapping[str, tuple[Shape, DType]], wanted: list[str], lacking: Collection[DType] = ()
) -> Network:
    """The layers that compute the `wanted` tensors from inputs of these shapes and types.

    It raises NotStaticError if that takes several plans, or the host, as a type that is `lacking` does.
    """
    require_supported(graph)
    g, folded = Builder(), folded_of(graph)
    inputs = {name: allocate(shape, dtype) for name, (shape, dtype) in feeds.items()}
    lowering = Lowering(g, folded, Cursor(Block(graph, wanted)), {**folded.initializers, **inputs})
    while node := lowering.cursor.node:
        if lowering.waits_for_run(node):
            raise NotStaticError(f"node {node.name!r} ({node.op}) runs between plans")
        lowering.accept(lowering.attempt(node))
    outputs: dict[str, Tensor] = {}
    taken = {tensor.value for tensor in inputs.values()}
    for name in wanted:
        if not isinstance(tensor := lowering.scope[name], Tensor):
            raise NotStaticError(f"output {name!r} is not a tensor")
        outputs[name] = as_output(g, tensor, taken)
        taken.add(outputs[name].value)
    if lacking and uses_types(g.layers, lacking):
        raise NotStaticError("the model computes in a type that the device lacks")
    return Network(tuple(g.layers), inputs, outputs, lowering.computed(), is_last=True)
