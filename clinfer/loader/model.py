"""Restates a model as a Graph: checked, in order, with functions expanded and every name unique."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from clinfer import limits
from clinfer.errors import ModelError, UnsupportedError
from clinfer.ir.graph import Graph, Node, Port
from clinfer.ir.tensor import Array
from clinfer.loader import schemas
from clinfer.loader.classical import restate_classical
from clinfer.loader.file import read_model_apart
from clinfer.loader.order import in_dependency_order
from clinfer.loader.tensors import TensorReader, are_identical, element_type

HasLowering = Callable[[str, str, int], bool]  # of a domain, an operator and an opset
FunctionKey = tuple[str, str, str]


def load_graph(source: Path | bytes, has_lowering: HasLowering | None = None) -> Graph:
    """A standard operator that fails `has_lowering` gives way to its function body, if it has one."""
    model, taken = read_model_apart(source)
    tensors = TensorReader(None if isinstance(source, bytes) else source, taken)
    reader = _Reader(model, tensors, has_lowering)
    reader.count(model.graph.node, 0)
    graph = reader.graph(model.graph, _Scope(ChainMap(), _opsets(model.opset_import)))
    if not graph.outputs:
        raise ModelError("the model has no outputs")
    external = tuple(tensors.external_files)
    return restate_classical(
        replace(graph, initializers=reader.initializers, external_files=external, metadata=_metadata(model))
    )


def _metadata(model: onnx.ModelProto) -> dict[str, Any]:
    return {
        "producer_name": model.producer_name,
        "graph_name": model.graph.name,
        "domain": model.domain,
        "description": model.doc_string,
        "graph_description": model.graph.doc_string,
        "version": model.model_version,
        "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
    }


def _text(stored: str | bytes) -> str:
    """The parser hands over a name that is not UTF-8 as bytes."""
    try:
        return stored if isinstance(stored, str) else stored.decode()
    except UnicodeDecodeError:
        raise ModelError(f"the model is damaged: {stored[:40]!r} is not UTF-8 text") from None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _opsets(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in entries}


def _port(name: str, declared: onnx.TypeProto) -> Port:
    containers = []
    while (kind := declared.WhichOneof("value")) in ("optional_type", "sequence_type", "map_type"):
        containers.append(kind.removesuffix("_type"))
        declared = declared.map_type.value_type if kind == "map_type" else getattr(declared, kind).elem_type
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(f"{name!r} is of the kind {kind}, which is not supported")
    tensor = declared.tensor_type
    dtype = element_type(tensor.elem_type, repr(name)) if tensor.elem_type else None
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _text(dim.dim_param) or None
        for dim in tensor.shape.dim
    )
    return Port(name, dtype, sizes if tensor.HasField("shape") else None, tuple(containers))


def subgraphs_of(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


@dataclass(frozen=True)
class _Scope:
    names: ChainMap[str, str]  # from the file's name to the unique one
    opsets: Mapping[str, int]
    prefix: str = ""  # for the names of nodes; empty in the outermost graph
    depth: int = 0
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the function being expanded
    in_function: bool = False

    def find(self, name: str, reader: str) -> str:
        if name and name not in self.names:
            raise ModelError(f"{reader} {name!r}, which nothing defines")
        return name and self.names[name]


class _Reader:
    def __init__(self, model: onnx.ModelProto, tensors: TensorReader, has_lowering: HasLowering | None):
        self._model, self._tensors, self._has_lowering = model, tensors, has_lowering
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._sizes: dict[FunctionKey, int | None] = {}
        self._taken: set[str] = set()
        self.initializers: dict[str, Array] = {}

    def _local_function(self, node: NodeProto) -> FunctionKey | None:
        key = (_domain(node.domain), node.op_type, node.overload) if self._functions else None
        return key if key in self._functions else None

    def count(self, nodes: Sequence[NodeProto], depth: int) -> int:
        """The number of nodes once functions are expanded, found without expanding them."""
        limits.NESTING.check(depth, "the model")
        limits.NODES.check(total := len(nodes), "the model")
        for node in nodes:
            total += sum(self.count(graph.node, depth + 1) for graph in subgraphs_of(node))
            if key := self._local_function(node):
                if key not in self._sizes:
                    self._sizes[key] = None
                    self._sizes[key] = self.count(self._functions[key].node, depth + 1)
                if (size := self._sizes[key]) is None:
                    raise ModelError(f"function {node.op_type!r} calls itself")
                total += size
        limits.NODES.check(total, "the model")
        return total

    def _define(self, name: str, scope: _Scope) -> str:
        if _text(name) in scope.names.maps[0]:
            raise ModelError(f"the value {name!r} is defined twice")
        unique = name
        while unique in self._taken:
            unique = f"{unique}#{len(self._taken)}"
        self._taken.add(unique)
        scope.names[name] = unique
        return unique

    def _initialize(self, name: str, array: Array, scope: _Scope) -> None:
        if name not in scope.names.maps[0]:
            self.initializers[self._define(name, scope)] = array
        elif not are_identical(array, self.initializers[scope.names[name]]):
            raise ModelError(f"the initializer {name!r} is stored twice, with different contents")

    def graph(self, proto: GraphProto, scope: _Scope) -> Graph:
        limits.NESTING.check(scope.depth, "the model")
        for tensor in proto.initializer:
            self._initialize(tensor.name, self._tensors.dense(tensor), scope)
        for sparse in proto.sparse_initializer:
            self._initialize(sparse.values.name, self._tensors.sparse(sparse), scope)
        defaults = dict(scope.names.maps[0])
        inputs = [
            _port(defaults.pop(info.name, "") or self._define(info.name, scope), info.type)
            for info in proto.input
        ]
        if scope.depth:  # old files list a subgraph's initializers among its inputs
            inputs = [port for port in inputs if port.name not in self.initializers]
        nodes = in_dependency_order(self._nodes(proto.node, scope))
        outputs = [_port(scope.find(info.name, "a graph returns"), info.type) for info in proto.output]
        if not all(port.name for port in (*inputs, *outputs)):
            raise ModelError("an input or output of a graph has no name")
        return Graph(nodes, tuple(inputs), tuple(outputs), {}, scope.opsets.get("", 0))

    def _nodes(self, protos: Sequence[NodeProto], scope: _Scope) -> list[Node]:
        # All at once, because nodes may be out of order, and so that outer names are never the changed ones.
        for proto in protos:
            for name in filter(None, proto.output):
                self._define(name, scope)
        nodes = []
        for index, proto in enumerate(protos):
            name = _text(proto.name)
            if scope.in_function or not name:
                name = scope.prefix + (name or f"{_text(proto.op_type)}_{index}")
            nodes += self._node(proto, name, scope)
        return nodes

    def _node(self, proto: NodeProto, name: str, scope: _Scope) -> list[Node]:
        domain, op = _domain(proto.domain), _text(proto.op_type)
        subject = f"node {name!r} ({op})"
        inputs = [scope.find(value, f"{subject} reads") for value in proto.input]
        while inputs and not inputs[-1]:
            inputs.pop()
        outputs = tuple(value and scope.names[value] for value in proto.output)
        attributes: dict[str, AttributeProto] = {}
        for attribute in proto.attribute:
            given = scope.arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            if given is not None:
                attributes[_text(attribute.name)] = given
        node = partial(Node, op, name, tuple(inputs), outputs, domain=domain)
        if key := self._local_function(proto):
            return self._expand(self._functions[key], node(0), attributes, scope)
        imported = scope.opsets.get(domain, schemas.IMPLIED_OPSETS.get(domain, 1))
        opset = schemas.effective_opset(domain, op, imported)
        try:
            schema = schemas.find_schema(domain, op, opset)
            if schema is not None:
                schemas.check_node(schema, inputs, outputs, attributes)
            if schema is not None and self._has_lowering and not self._has_lowering(domain, op, opset):
                types = [self._type(value, scope) for value in proto.input]
                if body := schemas.function_body(schema, opset, proto, types):
                    return self._expand(body, node(0), attributes, scope)
            values = {key: self._attribute(key, value, name, scope) for key, value in attributes.items()}
        except ModelError as error:
            raise type(error)(f"{subject}: {error}") from None
        return [node(opset, values)]

    def _attribute(self, name: str, attribute: AttributeProto, node: str, scope: _Scope) -> Any:
        match attribute.type:
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.STRING:
                return _text(attribute.s)
            case AttributeProto.FLOATS:
                return tuple(attribute.floats)
            case AttributeProto.INTS:
                return tuple(attribute.ints)
            case AttributeProto.STRINGS:
                return tuple(map(_text, attribute.strings))
            case AttributeProto.TENSOR:
                return self._tensors.dense(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                names, depth = scope.names.new_child(), scope.depth + 1
                return self.graph(attribute.g, replace(scope, names=names, prefix=f"{node}/", depth=depth))
            case AttributeProto.TYPE_PROTO:
                port = _port(name, attribute.tp)
                return (*port.containers, str(port.dtype))
        raise ModelError(f"attribute {name!r} has no type that an operator takes")

    def _expand(
        self, function: FunctionProto, call: Node, attributes: Mapping[str, AttributeProto], outer: _Scope
    ) -> list[Node]:
        subject = f"function {function.name!r}"
        limits.NESTING.check(outer.depth + 1, "the model")
        if len(call.inputs) > len(function.input) or any(call.outputs[len(function.output) :]):
            raise ModelError(f"node {call.name!r} has more inputs or outputs than {subject}")
        passed = dict.fromkeys(function.input, "") | dict(zip(function.input, call.inputs))
        scope = _Scope(
            # A graph given as an attribute may read the caller's values.
            ChainMap(
                passed, *(outer.names.maps if any(a.HasField("g") for a in attributes.values()) else ())
            ),
            {**outer.opsets, **_opsets(function.opset_import)},
            f"{call.name}/",
            outer.depth + 1,
            {**{default.name: default for default in function.attribute_proto}, **attributes},
            in_function=True,
        )
        nodes = self._nodes(function.node, scope)
        for formal, actual in zip(function.output, call.outputs):
            if actual:
                result = scope.find(formal, f"{subject} returns")
                nodes.append(Node("Identity", call.name, (result,), (actual,), schemas.LATEST_OPSET))
        return nodes

    def _type(self, name: str, scope: _Scope) -> onnx.TypeProto | None:
        return onnx.TypeProto() if not name else None if scope.in_function else self._types.get(name)

    @cached_property
    def _types(self) -> dict[str, onnx.TypeProto]:
        """Inferred on first use, since that copies the model and few operators need it."""
        for domain in schemas.IMPLIED_OPSETS.keys() - _opsets(self._model.opset_import).keys():
            self._model.opset_import.add(domain=domain, version=schemas.IMPLIED_OPSETS[domain])
        try:
            graphs = [onnx.shape_inference.infer_shapes(self._model).graph]
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
            raise ModelError(f"the types of its inputs cannot be inferred: {error}") from None
        types = {}
        for graph in graphs:
            graphs += [subgraph for node in graph.node for subgraph in subgraphs_of(node)]
            for tensor in graph.initializer:
                types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            types |= {info.name: info.type for info in (*graph.input, *graph.value_info, *graph.output)}
        return types
