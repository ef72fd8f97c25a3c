"""The meaning of each layer in NumPy. It folds constants, and tests compare kernels with it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np

from clinfer.errors import InputError
from clinfer.ir.expr import FLOAT_FUNCTIONS, Expr, compute_type, walk
from clinfer.ir.layers import Attention, Conv, Layer, MatMul, Network, Normalize, Pool, Reduce, Window
from clinfer.ir.tensor import POSITIONS, Array, DType, Tensor, Value

Memory = Mapping[Value, Array]  # the flat content of each value that is not a constant


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), dtype=x.dtype)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in FLOAT_FUNCTIONS - {"erf"}},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod},
    **{"min": np.minimum, "max": np.maximum, "neg": np.negative, "abs": np.abs, "pow": np.power},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shl": np.left_shift, "shr": np.right_shift, "erf": _erf, "where": np.where},
    **{"lt": np.less, "le": np.less_equal, "eq": np.equal, "multiply_add": lambda a, b, c: a * b + c},
}
COMBINE: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def identity(op: str, dtype: DType) -> float:
    """What a reduction of nothing gives."""
    if op in ("sum", "prod"):
        return int(op == "prod")
    if dtype.kind == "f":
        return -math.inf if op == "max" else math.inf
    if dtype.kind == "b":
        return op == "min"
    return np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max


def fetch(tensor: Tensor, memory: Memory) -> Array:
    if tensor.value is POSITIONS:
        grids = np.indices(tensor.shape, np.int32, sparse=True)
        counted = sum((grid * stride for grid, stride in zip(grids, tensor.strides)), np.int32(tensor.offset))
        return np.broadcast_to(counted, tensor.shape)
    return tensor.array(memory.get(tensor.value)).astype(compute_type(tensor.dtype), copy=False)


def apply_operation(node: Expr, args: Sequence[Any]) -> Array:
    """For a node that depends on its arguments alone."""
    if node.op == "cast":
        result = args[0].astype(node.dtype)
    elif node.op == "bitcast":
        result = args[0].astype(node.args[0].dtype).view(node.dtype)
    else:
        result = _FUNCTIONS[node.op](*args)
    return np.asarray(result).astype(compute_type(node.dtype), copy=False)


def evaluate_expr(
    root: Expr, size: int, memory: Memory, own: Array | None = None, statistics: Sequence[Array] = ()
) -> Array:
    """`root` for each of `size` elements. `own` is the flat accumulator."""
    results: dict[Expr, Any] = {}
    for node in walk([root]):
        args = [results[arg] for arg in node.args]
        match node.op:
            case "literal" | "argument":
                result = node.payload
            case "load":
                result = fetch(node.payload, memory).reshape(-1)
            case "read":
                result = np.take(memory.get(node.payload, node.payload.data), args[0], mode="clip")
            case "check":
                if not np.all(args[1]):
                    raise InputError(node.payload)
                result = args[0]
            case "accumulator":
                result = own
            case "statistic" | "operand":
                result = statistics[node.payload]
            case "size":
                result = int(node.payload)
            case _:
                result = apply_operation(node, args)
        results[node] = np.asarray(result).astype(compute_type(node.dtype), copy=False)
    return np.broadcast_to(results[root], (size,))


@singledispatch
def own_result(layer: Layer, memory: Memory) -> Array | None:
    """What the layer's `accumulator` stands for. Each kind of layer registers its own."""
    return None


def _combine(op: str, rows: Array) -> Array:
    wide = np.float64 if rows.dtype.kind == "f" else rows.dtype
    return np.asarray(COMBINE[op].reduce(rows, axis=1, dtype=wide), rows.dtype)


@own_result.register
def _reduce(layer: Reduce, memory: Memory) -> Array:
    terms = evaluate_expr(layer.term, layer.output.size * layer.steps, memory)
    return _combine(layer.op, terms.reshape(-1, layer.steps))


@own_result.register
def _matmul(layer: MatMul, memory: Memory) -> Array:
    product: Array = fetch(layer.a, memory) @ fetch(layer.b, memory)
    return product if layer.scale is None else product * layer.scale.array()


def _taps(x: Array, window: Window, fill: float) -> Iterator[tuple[int, int, Array]]:
    """The pixels under each tap of the window, for every output position."""
    spans = [(out - 1) * stride + 1 for out, stride in zip(window.output, window.strides)]
    after = [span + (size - 1) * step for span, size, step in zip(spans, window.size, window.dilations)]
    padded = np.pad(x, [(0, 0), *zip(window.pads, after), (0, 0)], constant_values=fill)
    for tap_y, tap_x in np.ndindex(window.size):
        shifted = padded[:, tap_y * window.dilations[0] :, tap_x * window.dilations[1] :]
        yield tap_y, tap_x, shifted[:, : spans[0] : window.strides[0], : spans[1] : window.strides[1]]


@own_result.register
def _conv(layer: Conv, memory: Memory) -> Array:
    weight = fetch(layer.weight, memory)
    weight = weight.reshape(layer.groups, -1, *weight.shape[1:])
    total = np.zeros(
        (layer.groups, layer.output.size // layer.weight.shape[0], weight.shape[1]), weight.dtype
    )
    for tap_y, tap_x, pixels in _taps(fetch(layer.x, memory), layer.window, 0):
        grouped = pixels.reshape(-1, layer.groups, weight.shape[-1]).swapaxes(0, 1)
        total += grouped @ weight[:, :, tap_y, tap_x].swapaxes(1, 2)
    result = total.swapaxes(0, 1).reshape(-1, layer.weight.shape[0])
    return result if layer.scale is None else result * layer.scale.array()


@own_result.register
def _pool(layer: Pool, memory: Memory) -> Array:
    x = fetch(layer.x, memory)
    x = x if x.dtype.kind == "f" else x.astype(np.float32)
    result = np.asarray(identity(layer.op, x.dtype), x.dtype)
    for _, _, pixels in _taps(x, layer.window, identity(layer.op, x.dtype)):
        result = COMBINE[layer.op](result, pixels)
    return result


@own_result.register
def _attention(layer: Attention, memory: Memory) -> Array:
    def tokens_of(x: Tensor) -> Array:
        if layer.rows is None:
            return fetch(x, memory)
        pool = fetch(replace(x, shape=(1, x.shape[1], x.value.rows, x.shape[3])), memory)[0]
        return np.asarray(pool[:, fetch(layer.rows, memory)]).swapaxes(0, 1)

    k, v = (tokens_of(x).repeat(layer.q.shape[1] // x.shape[1], axis=1) for x in (layer.k, layer.v))
    products = fetch(layer.q, memory) @ k.swapaxes(2, 3)
    scores = evaluate_expr(layer.score, products.size, memory, products.reshape(-1)).reshape(products.shape)
    top = scores.max(axis=3, keepdims=True)
    weights = np.exp(scores - top)
    weights /= weights.sum(axis=3, keepdims=True)
    if layer.span:
        ends = evaluate_expr(layer.span[1], top.size, memory).reshape(top.shape)[:, :, -1:]
        weights = np.where(top == -np.inf, 0, weights)
        v = np.where(np.arange(v.shape[2])[:, None] < ends, v, 0)
    if layer.zero_undefined:
        weights[np.isnan(weights)] = 0
    return np.asarray(weights @ v).swapaxes(1, 2)


def evaluate(layer: Layer, memory: Memory) -> Array:
    """The flat content of the layer's output, padding included."""
    output = layer.output
    with np.errstate(all="ignore"):
        statistics: list[Array] = []
        if isinstance(layer, Normalize):
            for op, term in zip(layer.ops, layer.terms):
                terms = evaluate_expr(term, output.size, memory, None, statistics)
                statistics.append(np.repeat(_combine(op, terms.reshape(-1, layer.length)), layer.length))
        own = own_result(layer, memory)
        elements = evaluate_expr(
            layer.expr, output.size, memory, None if own is None else own.reshape(-1), statistics
        )
        stored = np.zeros((output.rows, output.pitch), output.dtype)
        stored[:, : output.cols] = elements.reshape(output.rows, output.cols)
    return stored.reshape(-1)


def evaluate_network(network: Network, feeds: Mapping[str, Array]) -> dict[str, Array]:
    memory = {tensor.value: np.ravel(feeds[name]) for name, tensor in network.inputs.items()}
    for layer in network.layers:
        memory[layer.output] = evaluate(layer, memory)
    return {name: tensor.array(memory.get(tensor.value)).copy() for name, tensor in network.outputs.items()}
