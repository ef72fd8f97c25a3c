"""A small model of odd sizes and seeded values for each kind of work that kernel variants do."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from clinfer.generation.filters import Filters
from clinfer.ir.graph import ENGINE_DOMAIN
from clinfer.ir.layers import Network
from clinfer.ir.tensor import Array
from clinfer.loader import load_graph
from clinfer.ops.lowering import lower
from clinfer.schedule.scheduler import VARIANTS

GENERATION = "generation"  # stands for the domain that no file can name


class Sample:
    """Every node's result that `output` marks is compared."""

    def __init__(self) -> None:
        self.feeds: dict[str, Array] = {}
        self._rng = np.random.default_rng(0)
        self._nodes: list[Any] = []
        self._weights: list[Any] = []
        self._outputs: list[str] = []

    def feed(self, array: Array) -> str:
        self.feeds[name := f"input{len(self.feeds)}"] = array
        return name

    def normal(self, *shape: int) -> str:
        return self.feed(self._rng.standard_normal(shape, np.float32))

    def constant(self, array: Array) -> str:
        self._weights.append(numpy_helper.from_array(array, name := f"weight{len(self._weights)}"))
        return name

    def weight(self, *shape: int) -> str:
        return self.constant(self._rng.standard_normal(shape, np.float32) / 8)

    def random_bytes(self, *shape: int) -> Array:
        return self._rng.integers(0, 256, shape, np.uint8)

    def op(self, op: str, *inputs: str, results: int = 1, **attributes: Any) -> str:
        names = [f"{op}{len(self._nodes)}_{index}" for index in range(results)]
        self._nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0]

    def output(self, name: str) -> None:
        self._outputs.append(name)

    def network(self) -> Network:
        graph = load_graph(self.serialise())
        nodes = tuple(replace(n, domain=ENGINE_DOMAIN) if n.domain == GENERATION else n for n in graph.nodes)
        specs = {name: (array.shape, array.dtype) for name, array in self.feeds.items()}
        return lower(replace(graph, nodes=nodes), specs, self._outputs)

    def serialise(self) -> bytes:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self._outputs]
        graph = helper.make_graph(self._nodes, "check", inputs, outputs, self._weights)
        opsets = [helper.make_opsetid(*opset) for opset in (("", 18), ("com.microsoft", 1), (GENERATION, 1))]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        data: bytes = model.SerializeToString()
        return data


def _map(m: Sample) -> None:
    # With two readers the sum is stored, and so lies in an image or in halves.
    total = m.op("Tanh", m.op("Add", m.normal(3, 37, 20), m.weight(20)))
    m.output(m.op("Erf", m.op("Transpose", total, perm=[1, 0, 2])))
    m.output(m.op("Sigmoid", m.op("Gather", total, m.feed(np.array([36, 0, 5], np.int32)), axis=1)))


def _convolution(m: Sample) -> None:
    hidden = m.op("Conv", m.normal(2, 5, 13, 11), m.weight(22, 5, 3, 3), m.weight(22), pads=[1, 0, 1, 1])
    m.output(m.op("Relu", hidden))


def _wide_convolution(m: Sample) -> None:
    m.output(m.op("Conv", m.normal(1, 27, 26, 25), m.weight(22, 27, 3, 3), m.weight(22), pads=[1, 0, 1, 1]))
    x, weight = m.feed(m.random_bytes(1, 27, 13, 12)), m.constant(m.random_bytes(22, 27, 3, 3))
    m.output(m.op("ConvInteger", x, weight, m.constant(np.array(7, np.uint8)), pads=[1, 0, 1, 1]))


def _grouped_convolution(m: Sample) -> None:
    m.output(m.op("Conv", m.normal(2, 40, 9, 7), m.weight(20, 8, 3, 3), group=5, pads=[1, 0, 1, 1]))


def _first_convolution(m: Sample) -> None:
    x, weight = m.normal(2, 3, 9, 107), m.weight(22, 3, 3, 3)
    m.output(m.op("Conv", x, weight, strides=[2, 2], pads=[1, 1, 0, 1]))


def _separable_convolution(m: Sample) -> None:
    """Tall enough for dozens of cores to share its expansion."""
    wide = m.op("Relu", m.op("Conv", m.normal(1, 10, 801, 17), m.weight(42, 10, 1, 1), m.weight(42)))
    filtered = m.op("Conv", wide, m.weight(42, 1, 3, 3), group=42, strides=[2, 2], pads=[1, 1, 0, 1])
    m.output(m.op("Conv", m.op("Relu", filtered), m.weight(22, 42, 1, 1)))


def _matrices(rows: int, depth: int) -> Callable[[Sample], None]:
    def build(m: Sample) -> None:
        hidden = m.op("Relu", m.op("MatMul", m.normal(rows, depth), m.weight(depth, 76)))
        m.output(m.op("MatMul", hidden, m.weight(76, 35)))

    return build


def _packed(m: Sample, a: str, depth: int, cols: int) -> str:
    blocks = -(-depth // 32)
    codes = m.constant(m.random_bytes(cols, blocks, 16))
    zeros = m.constant(m.random_bytes(cols, -(-blocks // 2)))
    sizes = {"K": depth, "N": cols, "block_size": 32}
    return m.op("MatMulNBits", a, codes, m.weight(cols, blocks), zeros, domain="com.microsoft", **sizes)


def _one_row(m: Sample) -> None:
    row = m.op("LayerNormalization", m.normal(1, 150), m.weight(150))
    gated = m.op(
        "Mul", m.op("Sigmoid", m.op("MatMul", row, m.weight(150, 70))), m.op("MatMul", row, m.weight(150, 70))
    )
    m.output(_packed(m, gated, 70, 45))


def _one_row_of_nibbles(m: Sample) -> None:
    m.output(_packed(m, m.op("LayerNormalization", m.normal(1, 1216), m.weight(1216)), 1216, 77))


def _megakernel(m: Sample) -> None:
    x = m.normal(1, 96)
    for _ in range(3):
        x = m.op("Add", x, m.op("MatMul", m.op("Tanh", x), m.weight(96, 96)))
    form: dict[str, Any] = {"slot": "cache", "shape": [0, 96], "axis": 0, "dtype": "float32"}
    past = m.op("Past", m.constant(np.array(0)), domain=GENERATION, **form)
    m.output(m.op("Add", x, m.op("Cast", m.op("Size", m.op("Concat", past, x, axis=0)), to=1)))


def _sampling(m: Sample) -> None:
    logits, texts = m.normal(3, 3001), np.arange(18000).reshape(3, -1) % 2900
    biases: dict[tuple[int, ...], float] = {(token,): token % 3 - 1.0 for token in range(2000, 3001)}
    rules = Filters(repetition_penalty=1.5, no_repeat_ngram_size=2, sequence_bias=biases).rules(6000)
    assert rules is not None
    inputs = (
        m.feed(np.array([[0, 0, 1, 0], [0.8, 30, 0.9, 0.1], [2, 0, 1, 0]], np.float32)),
        m.feed(np.array([[3, 4], [5, 6], [7, 8]], np.int32)),
        m.constant(np.array(6000)),
        m.feed(np.array([0, 5, 4000], np.int32)),
    )
    for filters in ((), (m.feed(texts.astype(np.int32)), m.feed(rules))):
        m.output(m.op("Sample", logits, *inputs, *filters, domain=GENERATION, dtype="int32"))


def _products(m: Sample) -> None:
    m.output(_packed(m, m.normal(9, 70), 70, 45))
    _convolution(m)
    _matrices(45, 1100)(m)  # deep enough for a GPU to split the sums


def _halves(m: Sample) -> None:
    hidden = m.op("Tanh", m.op("MatMul", m.normal(300, 20), m.weight(20, 272)))
    m.output(m.op("MatMul", m.op("Relu", m.op("MatMul", hidden, m.weight(272, 300))), m.weight(300, 9)))
    _attention(m)


def _few_rows(m: Sample) -> None:
    for rows in (3, 29):
        hidden = m.op("Tanh", m.op("MatMul", m.normal(rows, 20), m.weight(20, 1120)))
        m.output(_packed(m, hidden, 1120, 77))


def _rounded(m: Sample) -> None:
    for rows in (1, 300):
        m.output(_packed(m, m.normal(rows, 530), 530, 301))


def _integers(m: Sample) -> None:
    left, right = m.random_bytes(19, 150), m.random_bytes(150, 21).view(np.int8)
    m.output(m.op("MatMulInteger", m.feed(left), m.constant(right), m.constant(np.array(7, np.uint8))))


def _products_and_integers(m: Sample) -> None:
    _products(m)
    _integers(m)
    # Large enough for a Hopper's warpgroups.
    hidden = m.op("Relu", m.op("MatMul", m.normal(2100, 520), m.weight(520, 776)))
    m.output(m.op("MatMul", hidden, m.weight(776, 520)))


def _windows(m: Sample) -> None:
    filtered = m.op("Conv", m.normal(2, 10, 15, 13), m.weight(10, 1, 3, 3), group=10, pads=[1, 1, 1, 1])
    m.output(m.op("MaxPool", filtered, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]))


def _rows(m: Sample) -> None:
    m.output(m.op("Softmax", m.op("LayerNormalization", m.normal(7, 300), m.weight(300), m.weight(300))))


def _columns(m: Sample) -> None:
    m.output(m.op("ReduceMean", m.normal(3, 150, 22), m.constant(np.array([1]))))


def _doubled_picture(m: Sample) -> None:
    doubled = m.op("Resize", m.normal(1, 5, 33, 32), "", m.constant(np.array([1, 1, 2, 2], np.float32)))
    m.output(m.op("Conv", doubled, m.weight(8, 5, 3, 3), pads=[1] * 4))


def _group_norm(m: Sample) -> None:
    picture = m.op("MaxPool", m.normal(2, 24, 19, 21), kernel_shape=[1, 1])
    m.output(m.op("InstanceNormalization", picture, m.weight(24), m.weight(24)))


def _attention(m: Sample, queries: int = 37, keys: int = 70) -> None:
    # Unlike inputs, these may lie in images and be made of halves.
    q, k, v = (m.op("Tanh", m.normal(1, 3, tokens, 32)) for tokens in (queries, keys, keys))
    scores = m.op("MatMul", q, m.op("Transpose", k, perm=[0, 1, 3, 2]))
    shares = m.op("Softmax", m.op("Mul", scores, m.constant(np.array(0.2, np.float32))))
    m.output(m.op("MatMul", shares, v))


def _recurrence(m: Sample) -> None:
    # Wide enough for several cores or work-groups to share it.
    m.output(
        m.op("LSTM", m.normal(9, 1, 5), m.weight(1, 4 * 130, 5), m.weight(1, 4 * 130, 130), hidden_size=130)
    )


def _linear_attention(m: Sample) -> None:
    q, k = (m.op("LpNormalization", m.normal(2, 7, 2 * 37)) for _ in range(2))
    gates = m.op("Neg", m.op("Sigmoid", m.normal(2, 7, 4))), m.op("Sigmoid", m.normal(2, 7, 4))
    inputs = q, k, m.normal(2, 7, 4 * 42), m.normal(2, 4, 37, 42), *gates
    m.output(
        m.op("LinearAttention", *inputs, results=2, domain="com.microsoft", q_num_heads=2, kv_num_heads=4)
    )


def _experts(m: Sample, token_counts: tuple[int, ...] = (1, 45)) -> None:
    first = [m.constant(m.random_bytes(5, 72, 48)), m.weight(5, 72, 3), m.weight(5, 72)]
    second = [m.constant(m.random_bytes(5, 96, 18)), m.weight(5, 96, 2), m.weight(5, 96)]
    form: dict[str, Any] = {"activation_type": "swiglu", "swiglu_fusion": 1, "block_size": 32, "k": 2}
    for tokens in token_counts:
        x, logits = m.op("Tanh", m.normal(tokens, 96)), m.normal(tokens, 5)
        m.output(m.op("QMoE", x, logits, *first, *second, domain="com.microsoft", **form))


def _prefix(m: Sample) -> None:
    m.output(m.op("CumSum", m.normal(5, 77), m.constant(np.array(1))))


def _sort(m: Sample) -> None:
    m.output(m.op("TopK", m.normal(3, 75), m.constant(np.array([40])), results=2))


def _selection(m: Sample) -> None:
    for count in (3, 70):
        m.output(m.op("TopK", m.normal(2, 2501), m.constant(np.array([count])), results=2))


def _scatter(m: Sample) -> None:
    rows = m.feed(np.array([[4, 0, 8, 2, 2], [1, 7, 3, 6, 2]], np.int32))
    m.output(m.op("ScatterElements", m.normal(9, 5), rows, m.normal(2, 5), reduction="add"))


def _replacement(m: Sample) -> None:
    rows = m.feed(np.array([[4, 0, 8, 2, 2], [1, 7, 3, 6, 2]], np.int32))
    m.output(m.op("ScatterElements", m.normal(9, 5), rows, m.normal(2, 5)))


def _scatters(m: Sample) -> None:
    _scatter(m)
    _replacement(m)


# A variant names the one that reaches it. The trials go in this order: the others use `map` to lay out their
# inputs, products add floats if halves have failed, and im2col follows the products that it needs.
SAMPLES: dict[str, Callable[[Sample], None]] = {
    "map": _map,
    "rows": _rows,
    "columns": _columns,
    "windows": _windows,
    "group norm": _group_norm,
    "doubled picture": _doubled_picture,
    "prefix": _prefix,
    "sort": _sort,
    "scatter": _scatter,
    "replacement": _replacement,
    "selection": _selection,
    "scatters": _scatters,
    "halves": _halves,
    "products": _products,
    "two rows": _matrices(2, 300),
    "products and integers": _products_and_integers,
    "integers": _integers,
    "one row": _one_row,
    "one row of nibbles": _one_row_of_nibbles,
    "few rows": _few_rows,
    "rounded": _rounded,
    "convolution": _convolution,
    "wide convolution": _wide_convolution,
    "grouped convolution": _grouped_convolution,
    "first convolution": _first_convolution,
    "separable convolution": _separable_convolution,
    "recurrence": _recurrence,
    "linear attention": _linear_attention,
    "routing": partial(_experts, token_counts=(1,)),
    "experts": _experts,
    "few queries": partial(_attention, queries=2, keys=700),
    "attention": _attention,
    "sampling": _sampling,
    "decode step": _megakernel,
}


def sample_for(variant: str) -> Sample:
    SAMPLES[VARIANTS[variant].sample](sample := Sample())
    return sample
