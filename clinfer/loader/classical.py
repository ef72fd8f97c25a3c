"""Restates what scikit-learn's exporters write so that a device can run it.

Strings become their places in one table: they are coded where they enter, and spelled where they leave.
Work on their letters is the host's. A ZipMap at an output, or a DictVectorizer at an input, becomes that
port's `keys`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clinfer.errors import ModelError
from clinfer.ir.graph import ENGINE_DOMAIN, ML_DOMAIN, Graph, Node
from clinfer.ir.tensor import Array

_OWN = "\0"  # ends the names of the values that are added here
_STRING = 8  # in TensorProto.DataType
_LONG_LIST = 64  # numbers; as an array they are mapped from the cache, not parsed
_RESHAPES = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
# They move the elements of these inputs without looking at them.
_MOVERS = dict.fromkeys(
    [*_RESHAPES, "ArrayFeatureExtractor", "Compress", "Expand", "Gather", "GatherElements", "GatherND"],
    slice(1),
)
_MOVERS |= dict.fromkeys(["Slice", "Split", "Tile", "Transpose"], slice(1))
_MOVERS |= {"Concat": slice(None), "Where": slice(1, None)}
_MAKING_STRINGS = {"StringConcat", "StringNormalizer", "StringSplit", "Tokenizer"}  # as their first output
# For each attribute of strings: that of integers, and whether they are compared with the input.
_AS_INTEGERS = {
    "classlabels_strings": ("classlabels_int64s", False),
    "values_strings": ("values_int64s", False),
    "keys_strings": ("keys_int64s", True),
    "cats_strings": ("cats_int64s", True),
}


def _is_text(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.hasobject


def _constant_text(node: Node) -> Array | None:
    for name, value in node.attributes.items():
        if name in ("value_string", "value_strings") or _is_text(value):
            return np.array(value, object)
    return None


def _as_label_encoder(node: Node, takes_strings: bool) -> Node:
    """CategoryMapper and the first LabelEncoder map either way, by their input's type."""
    given = dict(node.attributes)
    if node.op == "CategoryMapper" or "classes_strings" in given:
        strings = given.pop("cats_strings", ()) or given.pop("classes_strings", ())
        numbers = given.pop("cats_int64s", tuple(range(len(strings))))
        given |= {"keys_strings": strings, "values_int64s": numbers} if takes_strings else {}
        given |= {} if takes_strings else {"keys_int64s": numbers, "values_strings": strings}
    for part in ("keys", "values"):
        if _is_text(given.get(f"{part}_tensor")):
            given[f"{part}_strings"] = tuple(given.pop(f"{part}_tensor").flat)
    if _is_text(given.get("default_tensor")):
        given["default_string"] = given.pop("default_tensor").flat[0]
    return replace(node, op="LabelEncoder", attributes=given)


class _Coder:
    def __init__(self, graph: Graph) -> None:
        self.initializers = dict(graph.initializers)
        self._table: dict[str, int] = {}
        self._fed = {
            port.name for port in graph.inputs if port.dtype == np.dtype(object) and not port.containers
        }
        self._given: set[str] = set()  # these may hold strings that the table lacks, so they keep their nodes
        self._codes: dict[str, str] = {}
        self._unspelled: dict[str, str] = {}  # with the name of the node that makes each
        for name, array in graph.initializers.items():
            if _is_text(array) and name not in self._fed:
                self._add_constant(name, array)

    def _add_constant(self, name: str, strings: Array) -> None:
        self._codes[name] = name + _OWN
        self.initializers |= {name: strings, self._codes[name]: self._coded(strings)}

    def _coded(self, strings: Any) -> Array:
        array = np.asarray(strings, object)
        codes = [self._table.setdefault(text, len(self._table)) for text in array.flat]
        return np.array(codes, np.int64).reshape(array.shape)

    def _giving_codes(self, node: Node, count: int = 1) -> Node:
        """For its first `count` outputs."""
        for name in filter(None, node.outputs[:count]):
            self._codes[name], self._unspelled[name] = name + _OWN, node.name
        return replace(node, outputs=tuple(self._codes.get(name, name) for name in node.outputs))

    def _spelled(self, names: list[str]) -> Iterator[Node]:
        for name in names:
            if maker := self._unspelled.pop(name, None):
                yield Node("SpellStrings", maker, (self._codes[name],), (name,), 1, {}, ENGINE_DOMAIN)

    def _with_integers(self, node: Node) -> Node:
        takes_strings = bool(node.inputs) and node.inputs[0] in self._codes
        if node.op in ("CategoryMapper", "LabelEncoder"):
            node = _as_label_encoder(node, takes_strings)
        given, wants_strings = dict(node.attributes), False
        default = given.pop("default_string", "_Unused")
        if "values_strings" in given:
            given["default_int64"] = int(self._coded(default))
        if "classlabels_ints" in given:
            given["classlabels_int64s"] = given.pop("classlabels_ints")
        for name, (other, is_compared) in _AS_INTEGERS.items():
            if strings := given.pop(name, ()):
                given[other] = self._coded(strings)
                wants_strings |= is_compared
                node = node if is_compared else self._giving_codes(node)
        if wants_strings != takes_strings:
            kinds = ("numbers", "strings")
            raise ModelError(
                f"node {node.name!r} ({node.op}) takes {kinds[wants_strings]}, not {kinds[takes_strings]}"
            )
        for name, value in given.items():
            if isinstance(value, tuple) and len(value) > _LONG_LIST and not isinstance(value[0], str):
                given[name] = np.array(value)
        return replace(self._on_codes(node), attributes=given)

    def _coding(self, name: str) -> Node:
        """For strings that the table may lack."""
        self._given.add(name)
        self._codes[name] = name + _OWN
        return Node("CodeStrings", name, (name,), (self._codes[name],), 1, {}, ENGINE_DOMAIN)

    def _on_codes(self, node: Node) -> Node:
        return replace(node, inputs=tuple(self._codes.get(name, name) for name in node.inputs))

    def _moved(self, node: Node, data: Sequence[str]) -> Iterator[Node]:
        """The device moves codes. The host moves strings that the table may lack, if a node reads them."""
        yield self._giving_codes(self._on_codes(node), len(node.outputs))
        if self._given.isdisjoint(data):
            return
        for name in filter(None, node.outputs):
            self._given.add(name)
            del self._unspelled[name]
        yield from self._spelled(list(node.reads))
        inner = {"op": node.op, "domain": node.domain, "opset": node.opset}
        given = inner | {"names": (*node.attributes,), "values": (*node.attributes.values(),)}
        on_host = Node("MoveStrings", node.name, node.inputs, node.outputs, 1, given, ENGINE_DOMAIN)
        yield node if node.op in _RESHAPES else on_host

    def _restated(self, node: Node) -> Iterator[Node]:
        data = node.inputs[_MOVERS.get(node.op, slice(None))]
        has_strings = bool(data) and all(name in self._codes for name in data)
        if has_strings and (node.op, node.attributes.get("to")) == ("Cast", _STRING):
            node = replace(node, op="Identity", attributes={})
        if has_strings and node.op in _MOVERS:
            yield from self._moved(node, data)
        elif has_strings and node.op == "Equal" and not self._given.issuperset(data):
            yield self._on_codes(node)
        elif node.op == "Constant" and (text := _constant_text(node)) is not None:
            self._add_constant(node.outputs[0], text)
        elif node.domain == ML_DOMAIN and node.op not in ("ZipMap", *_MOVERS):
            yield from _with_coupling_apart(self._with_integers(node))
        else:
            yield from self._spelled(list(node.reads))
            is_comparison = has_strings and node.op == "Equal"
            yield replace(node, op="EqualStrings", opset=1, domain=ENGINE_DOMAIN) if is_comparison else node
            if node.op in _MAKING_STRINGS and node.outputs and node.outputs[0]:
                yield self._coding(node.outputs[0])

    def nodes(self, graph: Graph) -> tuple[Node, ...]:
        nodes = [*map(self._coding, sorted(self._fed))]
        nodes += [restated for node in graph.nodes for restated in self._restated(node)]
        nodes += self._spelled([port.name for port in graph.outputs])
        table = {"table": tuple(self._table)}
        return tuple(
            replace(x, attributes=table) if x.op in ("CodeStrings", "SpellStrings") else x for x in nodes
        )


def _with_coupling_apart(node: Node) -> Iterator[Node]:
    """An SVM's probabilities come from an iteration, which is the host's; its kernel is the device's."""
    given = dict(node.attributes)
    if node.op != "SVMClassifier" or not len(given.get("prob_a", ())) or len(node.outputs) < 2:
        yield node
        return
    own: dict[str, Any] = {
        name: given.pop(name) for name in ("prob_a", "prob_b", "post_transform") if name in given
    }
    margins = node.outputs[1] + _OWN
    yield replace(node, outputs=(node.outputs[0], margins), attributes=given)
    yield Node("CouplePairs", node.name, (margins,), node.outputs[1:], 1, own, ENGINE_DOMAIN)


def _with_keyed_outputs(graph: Graph) -> Graph:
    makers, outputs = {name: node for node in graph.nodes for name in node.outputs}, []
    for port in graph.outputs:
        node = makers.get(port.name)
        while node is not None and node.op == "Identity":
            node = makers.get(node.inputs[0])
        if node is not None and (node.domain, node.op) == (ML_DOMAIN, "ZipMap"):
            keys = node.attributes.get("classlabels_strings") or node.attributes.get("classlabels_int64s", ())
            port = replace(
                port, dtype=np.dtype(np.float32), shape=(None, len(keys)), containers=(), keys=keys
            )
        outputs.append(port)
    return replace(graph, outputs=tuple(outputs))


def _with_keyed_inputs(graph: Graph) -> Graph:
    """A dictionary is fed as a row with a column for each key, and a DictVectorizer picks its own."""
    nodes, inputs, places = list(graph.nodes), list(graph.inputs), dict[str, Array]()
    for number, port in enumerate(graph.inputs):
        readers = {at: node for at, node in enumerate(graph.nodes) if port.name in node.reads}
        if port.containers != ("map",) or {node.op for node in readers.values()} != {"DictVectorizer"}:
            continue
        keys: dict[int | str, int] = {}
        for at, node in readers.items():
            if len(node.attributes) != 1:
                raise ModelError(f"node {node.name!r} (DictVectorizer) needs exactly one vocabulary")
            (vocabulary,) = node.attributes.values()
            places[name := node.outputs[0] + _OWN * 2] = np.array(
                [keys.setdefault(key, len(keys)) for key in vocabulary], np.int64
            )
            nodes[at] = Node("Gather", node.name, (port.name, name), node.outputs, 13, {"axis": 1})
        inputs[number] = replace(port, shape=(None, len(keys)), containers=(), keys=(*keys,), is_map=True)
    return replace(graph, nodes=tuple(nodes), inputs=tuple(inputs), initializers=graph.initializers | places)


def restate_classical(graph: Graph) -> Graph:
    has_strings = any(port.dtype == np.dtype(object) for port in graph.inputs)
    if not has_strings and not any(node.domain == ML_DOMAIN for node in graph.nodes):
        return graph
    graph = _with_keyed_inputs(graph)
    coder = _Coder(graph)
    return replace(_with_keyed_outputs(graph), nodes=coder.nodes(graph), initializers=coder.initializers)
