"""Extends an encoder's graph, so that the device gives one vector for each text."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256

import numpy as np

from clinfer.errors import ModelError, UnsupportedError
from clinfer.files.safetensors import read_safetensors
from clinfer.ir.graph import Graph, Node, Port, needed_nodes
from clinfer.ir.tensor import Array
from clinfer.tasks.embedding_settings import Module

_OPSET, _FLOAT = 18, 1
_ACTIVATIONS = {"Identity": "Identity", "Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid", "GELU": "Gelu"}
_POOLED = "sentence_embedding"
_UNPOOLED = ("token_embeddings", "last_hidden_state")


def token_weights(mode: str, lengths: Array, width: int, skipped: Array) -> Array:
    """Each token's share in its text's vector, as [text, token, 1]. A text's first `skipped` have none."""
    place, end = np.arange(width), lengths[:, None]
    weights = ((place >= skipped) & (place < end)).astype(np.float32)
    if mode in ("cls", "lasttoken"):
        weights *= place == (skipped if mode == "cls" else end - 1)
    elif mode != "max":
        weights *= place + 1 if mode == "weightedmean" else 1
        total = np.maximum(weights.sum(axis=1, keepdims=True), 1)
        weights /= np.sqrt(total) if mode == "mean_sqrt_len_tokens" else total
    return weights[..., None]


def pooled_output(graph: Graph) -> Port | None:
    """The output in which the model has pooled for itself. BERT's pooler_output is no such thing."""
    if own := next((port for port in graph.outputs if port.name == _POOLED), None):
        return own
    matrices = [port for port in graph.outputs if len(port.shape or ()) == 2 and port.name != "logits"]
    return matrices[0] if len(matrices) == 1 and not _token_output(graph) else None


def _token_output(graph: Graph) -> Port | None:
    named = (port for port in graph.outputs if port.name in _UNPOOLED)
    shaped = (x for x in graph.outputs if x.name != "logits" and (x.shape is None or len(x.shape) == 3))
    return next(named, None) or next(shaped, None)


def unnormalized(graph: Graph, name: str) -> str:
    """The value that the graph scales to length 1 to make `name`, if it does."""
    node = next((node for node in graph.nodes if name in node.outputs), None)
    if node and node.op in ("Identity", "Cast"):
        return unnormalized(graph, node.inputs[0])
    if node and node.op == "Div":
        is_by_own_norm = any(node.inputs[0] in x.inputs for x in needed_nodes(graph.nodes, node.inputs[1:]))
        return node.inputs[0] if is_by_own_norm else name
    return node.inputs[0] if node and node.op == "LpNormalization" else name


class Head:
    """The nodes that follow the encoder. Its `result` is named for all of them, since plans go by names."""

    def __init__(self) -> None:
        self.result = ""
        self.weights: dict[str, Port] = {}  # the input that each way of pooling takes from `token_weights`
        self._nodes: list[Node] = []
        self._constants: dict[str, Array] = {}

    def _constant(self, array: Array) -> str:
        name = _named(array.shape, sha256(array.tobytes()).hexdigest())
        self._constants[name] = array
        return name

    def _node(self, op: str, *inputs: str, **attributes: object) -> str:
        output, opset = _named(op, inputs, attributes), 20 if op == "Gelu" else _OPSET
        if not any(node.outputs == (output,) for node in self._nodes):
            self._nodes.append(Node(op, f"pooling:{op}", inputs, (output,), opset, attributes))
        return output

    def take(self, pooled: str) -> None:
        self.result = self._node("Cast", pooled, to=_FLOAT)

    def pool(self, graph: Graph, modes: Sequence[str]) -> None:
        if not (port := _token_output(graph)):
            names = ", ".join(repr(port.name) for port in graph.outputs[:5])
            raise ModelError(
                f"the model has no vector for each token to pool: it gives {names}. "
                "Export it with --task feature-extraction"
            )
        tokens, axis = self._node("Cast", port.name, to=_FLOAT), self._constant(np.array([1], np.int64))
        parts = []
        for mode in modes:
            weights = self.weights[mode] = Port(
                f"pooling:{mode}", np.dtype(np.float32), ("texts", "tokens", 1)
            )
            counts = self._node("Greater", weights.name, self._constant(np.zeros((), np.float32)))
            absent = self._constant(np.array(-np.inf if mode == "max" else 0, np.float32))
            shares = self._node("Where", counts, self._node("Mul", tokens, weights.name), absent)
            parts.append(self._node("ReduceMax" if mode == "max" else "ReduceSum", shares, axis, keepdims=0))
        self.result = self._node("Concat", *parts, axis=1)

    def squash(self) -> None:
        self.result = self._node("Sigmoid", self.result)

    def normalize(self) -> None:
        norm = self._node("ReduceL2", self.result, self._constant(np.array([1], np.int64)))
        least = self._constant(np.array(1e-12, np.float32))
        self.result = self._node("Div", self.result, self._node("Max", norm, least))

    def apply(self, module: Module) -> None:
        ends = {module.config.get(f"module_{end}_name") or _POOLED for end in ("input", "output")}
        if module.kind not in ("Dense", "LayerNorm", "Normalize", "Dropout") or ends != {_POOLED}:
            raise UnsupportedError(f"the model's folder has a {module.kind} module that clinfer cannot apply")
        if module.kind == "Normalize":
            self.normalize()
        elif module.kind != "Dropout":
            path = module.folder / "model.safetensors"
            weights = {name: self._constant(array) for name, array in read_safetensors(path).items()}
            try:
                if module.kind == "Dense":
                    self._dense(module, weights)
                else:
                    inputs = self.result, weights["norm.weight"], weights["norm.bias"]
                    self.result = self._node("LayerNormalization", *inputs)
            except KeyError as error:
                raise ModelError(f"{path} lacks the tensor {error}") from None

    def _dense(self, module: Module, weights: dict[str, str]) -> None:
        activation = str(module.config.get("activation_function", "Tanh")).rpartition(".")[2]
        if activation not in _ACTIVATIONS:
            raise UnsupportedError(f"{module.folder} has the activation {activation}, which clinfer lacks")
        x, bias = self.result, [weights["linear.bias"]] if module.config.get("bias", True) else []
        product = self._node("Gemm", x, weights["linear.weight"], *bias, transB=1)
        self.result = self._node(_ACTIVATIONS[activation], product)
        if module.config.get("use_residual"):
            if projection := weights.get("residual.weight"):
                x = self._node("Gemm", x, projection, transB=1)
            self.result = self._node("Add", self.result, x)

    def added_to(self, graph: Graph) -> Graph:
        return replace(
            graph,
            nodes=(*graph.nodes, *self._nodes),
            inputs=(*graph.inputs, *self.weights.values()),
            outputs=(Port(self.result, np.dtype(np.float32), (None, None)),),
            initializers=graph.initializers | self._constants,
        )


def _named(*description: object) -> str:
    return f"pooling:{sha256(repr(description).encode()).hexdigest()[:24]}"
