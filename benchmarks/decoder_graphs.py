"""Llama decoders with seeded weights, spelled as each exporter does; and the builder's later kinds."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks import zoo

STYLES = ("builder", "concat", "attention")  # GroupQueryAttention, plain operators, the standard Attention
BLOCK = 32
_POOL = 1 << 24  # larger weights repeat their random numbers, from another start each


@dataclass(frozen=True)
class Llama:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    vocabulary: int
    context: int = 8192
    # The rest are for the builder's style.
    mixers: tuple[str, ...] = ("full",)  # which the layers take in turn: full, window, conv or delta
    window: int = 128
    has_sinks: bool = False
    has_byte_cache: bool = False
    experts: int = 0  # of which a token takes `chosen`, each as wide as `hidden`
    chosen: int = 4
    chooses_itself: bool = False  # with nodes before the experts', as LFM2 does


SHAPES = {
    "135m": Llama(30, 576, 9, 3, 64, 1536, 49152),
    "1b": Llama(16, 2048, 32, 8, 64, 8192, 128256),
    "8b": Llama(32, 4096, 32, 8, 128, 14336, 128256),
}


class _Writer:
    def __init__(self, shape: Llama, dtype: type, bits: int) -> None:
        self.shape, self.dtype, self.bits = shape, np.dtype(dtype), bits
        self.nodes, self.arrays, self.rng = [], {}, np.random.default_rng(0)
        self._pool = self.rng.standard_normal(min(_POOL, 4 * shape.width * shape.vocabulary), np.float32)

    def op(self, op: str, *inputs: object, outputs: int | list[str] = 1, **attributes: object):
        """An input that is no name becomes an initializer."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        made = (
            outputs if isinstance(outputs, list) else [f"{op}{len(self.nodes)}.{n}" for n in range(outputs)]
        )
        self.nodes.append(helper.make_node(op, names, made, f"{op}{len(self.nodes)}", **attributes))
        return made[0] if len(made) == 1 else made

    def microsoft(self, op: str, *inputs: object, **attributes: object):
        return self.op(op, *inputs, domain="com.microsoft", **attributes)

    def constant(self, array: object) -> str:
        self.arrays[name := f"weight{len(self.arrays)}"] = np.asarray(array)
        return name

    def normal(self, deviation: float, *shape: int) -> np.ndarray:
        start = self.rng.integers(len(self._pool) // 2)
        numbers = self._pool[start:][: np.prod(shape)] * np.float32(deviation)
        return np.resize(numbers.astype(self.dtype), shape)

    def _packed(self, depth: int, *cols: int) -> list[np.ndarray]:
        blocks = -(-depth // BLOCK)
        count = np.prod(cols) * blocks * BLOCK * self.bits // 8
        codes = np.resize(np.frombuffer(self.rng.bytes(min(count, 4 * _POOL)), np.uint8), count)
        return [codes.reshape(*cols, -1), self.normal(3.5 / 2**self.bits * depth**-0.5, *cols, blocks)]

    def linear(self, x: str, depth: int, cols: int, **names: list[str]) -> str:
        if not self.bits:
            return self.op("MatMul", x, self.normal(depth**-0.5, depth, cols), **names)
        codes, scales = self._packed(depth, cols)
        sizes = {"K": depth, "N": cols, "bits": self.bits, "block_size": BLOCK}
        return self.microsoft("MatMulNBits", x, codes.reshape(*scales.shape, -1), scales, **sizes, **names)

    def norm(self, x: str, style: str) -> str:
        gain = 1 + self.normal(0.1, self.shape.width)
        if style != "concat":
            op = "SimplifiedLayerNormalization" if style == "builder" else "RMSNormalization"
            return self.op(op, x, gain, epsilon=1e-5)
        mean = self.op("ReduceMean", self.op("Mul", x, x), [-1])
        return self.op(
            "Mul", self.op("Div", x, self.op("Sqrt", self.op("Add", mean, self.dtype.type(1e-5)))), gain
        )

    def feed_forward(self, x: str) -> str:
        s = self.shape
        gate, up = (self.linear(x, s.width, s.hidden) for _ in range(2))
        gated = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.linear(gated, s.hidden, s.width)

    def mixture(self, x: str) -> str:
        s, inputs = self.shape, []
        logits = self.op("Reshape", self.linear(x, s.width, s.experts), [-1, s.experts])
        if s.chooses_itself:
            scores = self.op("Sigmoid", logits)
            _, chosen = self.op(
                "TopK", self.op("Add", scores, self.normal(0.1, s.experts)), [s.chosen], outputs=2
            )
            picked = self.op("GatherElements", scores, chosen, axis=1)
            total = self.op("ReduceSum", picked, [-1])
            factor = self.op("Div", total, self.op("Add", total, self.dtype.type(1e-6)))
            never = numpy_helper.from_array(np.array([-1e4], self.dtype))
            background = self.op("ConstantOfShape", self.op("Shape", scores), value=never)
            logits = self.op("ScatterElements", background, chosen, self.op("Log", picked), axis=1)
        for depth, cols in ((s.width, 2 * s.hidden), (s.hidden, s.width)):
            sizes = (s.experts, cols)
            inputs += [
                *(self._packed(depth, *sizes) if self.bits else [self.normal(depth**-0.5, *sizes, depth)]),
                "",
            ]
        form = {
            "activation_type": "swiglu",
            "swiglu_fusion": 1,
            "normalize_routing_weights": 1,
            "k": s.chosen,
        }
        form |= {"expert_weight_bits": self.bits, "block_size": BLOCK} if self.bits else {}
        y = self.microsoft("QMoE" if self.bits else "MoE", x, logits, *inputs, **form)
        return self.op("Mul", y, factor) if s.chooses_itself else y


class _Attention:
    """What all layers share, and each style's way from the normalised input to the heads' results."""

    def __init__(self, w: _Writer, style: str) -> None:
        self.w, s = w, w.shape
        angles = np.outer(np.arange(s.context), 1e4 ** -(np.arange(0, s.head_size, 2) / s.head_size))
        self.tables = [w.constant(table(angles).astype(w.dtype)) for table in (np.cos, np.sin)]
        total = w.op("Gather", w.op("Shape", "attention_mask"), 1)
        if style == "builder":
            last = w.op("Sub", w.op("ReduceSum", "attention_mask", [1]), [1])
            self.lengths = [w.op("Cast", x, to=TensorProto.INT32) for x in (last, total)]
            return
        past = w.op("Sub", total, w.op("Gather", w.op("Shape", "input_ids"), 1))
        queries = w.op("Unsqueeze", w.op("Range", past, total, 1), [1])
        is_earlier = w.op("LessOrEqual", w.op("Range", 0, total, 1), queries)
        is_real = w.op("Cast", w.op("Unsqueeze", "attention_mask", [1, 2]), to=TensorProto.BOOL)
        self.mask = w.op("Where", w.op("And", is_earlier, is_real), w.dtype.type(0), w.dtype.type(-np.inf))
        halves = [w.op("Unsqueeze", w.op("Gather", table, "position_ids"), [1]) for table in self.tables]
        self.cos, self.sin = (w.op("Concat", half, half, axis=3) for half in halves)

    def builder(self, x: str, pasts: list[str], presents: list[str], **form: int) -> str:
        w, s = self.w, self.w.shape
        packed = w.linear(x, s.width, (s.heads + 2 * s.kv_heads) * s.head_size)
        inputs, outputs = [packed, "", "", *pasts, *self.lengths, *self.tables], [f"{x}.heads", *presents]
        inputs += ["", "", w.normal(2, s.heads) if s.has_sinks else ""] * (s.has_sinks or s.has_byte_cache)
        form |= {"num_heads": s.heads, "kv_num_heads": s.kv_heads}
        if s.has_byte_cache:
            inputs += [*w.rng.uniform(0.02, 0.04, (2, s.kv_heads * s.head_size)).astype(np.float32)]
            form |= {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "kv_cache_bit_width": 8}
        return w.microsoft("GroupQueryAttention", *inputs, outputs=outputs, do_rotary=1, **form)[0]

    def window(self, x: str, pasts: list[str], presents: list[str]) -> str:
        return self.builder(x, pasts, presents, local_window_size=self.w.shape.window, sliding_window_cache=1)

    def conv(self, x: str, pasts: list[str], presents: list[str], parts: int = 1) -> str:
        w, s = self.w, self.w.shape
        channels = parts * s.heads * s.head_size
        signal = w.op("Transpose", w.linear(x, s.width, channels), perm=[0, 2, 1])
        inputs, outputs = (
            [signal, w.normal(0.5, channels, 1, 4), "", pasts[0]],
            [f"{x}.filtered", presents[0]],
        )
        y, _ = w.microsoft("CausalConvWithState", *inputs, outputs=outputs, activation="silu")
        return w.op("Transpose", y, perm=[0, 2, 1])

    def delta(self, x: str, pasts: list[str], presents: list[str]) -> str:
        w, s = self.w, self.w.shape
        *keys, v = w.op("Split", self.conv(x, pasts, presents, 3), outputs=3, axis=2, num_outputs=3)
        units = (w.op("LpNormalization", w.op("Reshape", y, [0, 0, s.heads, -1])) for y in keys)
        q, k = (w.op("Reshape", y, [0, 0, -1]) for y in units)
        a, b = (w.linear(x, s.width, s.heads) for _ in range(2))
        bias, scale = np.float32([[0], [-0.1]]).repeat(s.heads, 1)
        gates = w.microsoft("LinearAttentionGate", a, bias, scale, b, outputs=2)
        form = {"q_num_heads": s.heads, "kv_num_heads": s.heads, "outputs": [f"{x}.heads", presents[1]]}
        y, _ = w.microsoft("LinearAttention", q, k, v, pasts[1], *gates, **form)
        gain, gate = 1 + w.normal(0.1, s.head_size), w.linear(x, s.width, s.heads * s.head_size)
        return w.microsoft("GatedRMSNorm", y, gain, gate)

    def _heads(self, x: str) -> list[str]:
        w, s = self.w, self.w.shape
        flat = [w.linear(x, s.width, count * s.head_size) for count in (s.heads, s.kv_heads, s.kv_heads)]
        return [
            w.op("Transpose", w.op("Reshape", y, [0, 0, -1, s.head_size]), perm=[0, 2, 1, 3]) for y in flat
        ]

    def _merged(self, y: str) -> str:
        return self.w.op("Reshape", self.w.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])

    def attention(self, x: str, pasts: list[str], presents: list[str]) -> str:
        w, (*turning, v) = self.w, self._heads(x)
        q, k = (w.op("RotaryEmbedding", y, *self.tables, "position_ids") for y in turning)
        return self._merged(
            w.op("Attention", q, k, v, self.mask, *pasts, outputs=[f"{x}.heads", *presents])[0]
        )

    def concat(self, x: str, pasts: list[str], presents: list[str]) -> str:
        w, s, (q, k, v) = self.w, self.w.shape, self._heads(x)

        def turned(y: str) -> str:
            first, second = w.op("Split", y, outputs=2, axis=3, num_outputs=2)
            across = w.op("Concat", w.op("Neg", second), first, axis=3)
            return w.op("Add", w.op("Mul", y, self.cos), w.op("Mul", across, self.sin))

        def repeated(y: str) -> str:
            copies = w.op("Expand", w.op("Unsqueeze", y, [2]), [1, 1, s.heads // s.kv_heads, 1, 1])
            return w.op("Reshape", copies, [0, s.heads, -1, s.head_size])

        q, k = turned(q), turned(k)
        k, v = (
            repeated(w.op("Concat", past, new, outputs=[present], axis=2))
            for past, new, present in zip(pasts, (k, v), presents)
        )
        products = w.op("MatMul", q, w.op("Transpose", k, perm=[0, 1, 3, 2]))
        scores = w.op("Add", w.op("Mul", products, w.dtype.type(s.head_size**-0.5)), self.mask)
        return self._merged(w.op("MatMul", w.op("Softmax", scores), v))


def _states(shape: Llama, mixer: str, length: str) -> dict[str, list[int | str]]:
    """The shapes of what a layer carries from run to run, less the batch."""
    channels = shape.heads * shape.head_size
    if mixer == "conv":
        return {"conv": [channels, 3]}
    if mixer == "delta":
        return {"conv": [3 * channels, 3], "recurrent": [shape.heads, shape.head_size, shape.head_size]}
    tokens = f"{length}_{'sliding' if mixer == 'window' else 'sequence'}_length"
    return {name: [shape.kv_heads, tokens, shape.head_size] for name in ("key", "value")}


def save_decoder(path: Path, shape: Llama, style: str, dtype: type = np.float32, bits: int = 0) -> Path:
    """Large weights go in a file beside it."""
    w = _Writer(shape, dtype, bits)
    attention, floats = _Attention(w, style), helper.np_dtype_to_tensor_dtype(w.dtype)
    port = helper.make_tensor_value_info
    lengths = {"input_ids": "sequence_length", "attention_mask": "total_sequence_length"}
    lengths |= {"position_ids": "sequence_length"} if style != "builder" else {}
    inputs = [port(name, TensorProto.INT64, ["batch_size", length]) for name, length in lengths.items()]
    outputs = [port("logits", floats, ["batch_size", "sequence_length", shape.vocabulary])]
    x = w.op("Gather", w.normal(1, shape.vocabulary, shape.width), "input_ids")
    for layer in range(shape.layers):
        mixer, names = shape.mixers[layer % len(shape.mixers)], []
        for ports, prefix, length in ((inputs, "past_key_values", "past"), (outputs, "present", "total")):
            states = _states(shape, mixer, length)
            kind = TensorProto.INT8 if shape.has_byte_cache and "key" in states else floats
            names.append([f"{prefix}.{layer}.{name}" for name in states])
            ports += [
                port(name, kind, ["batch_size", *sizes]) for name, sizes in zip(names[-1], states.values())
            ]
        heads = getattr(attention, style if mixer == "full" else mixer)(w.norm(x, style), *names)
        x = w.op("Add", x, w.linear(heads, shape.heads * shape.head_size, shape.width))
        x = w.op("Add", x, (w.mixture if shape.experts else w.feed_forward)(w.norm(x, style)))
    w.linear(w.norm(x, style), shape.width, shape.vocabulary, outputs=["logits"])

    tensors = []
    with path.with_suffix(".data").open("wb") as file:
        for name, array in w.arrays.items():
            if array.nbytes < 1024:
                tensors.append(numpy_helper.from_array(array, name))
                continue
            code = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensors.append(TensorProto(name=name, dims=array.shape, data_type=code, data_location="EXTERNAL"))
            place = {"location": Path(file.name).name, "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                tensors[-1].external_data.add(key=key, value=str(value))
            array.tofile(file)
    opsets = [
        helper.make_opsetid("", 21 if style == "builder" else 23),
        helper.make_opsetid("com.microsoft", 1),
    ]
    graph = helper.make_graph(w.nodes, "llama", inputs, outputs, tensors)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def seeded_decoder(name: str) -> Path:
    """Such as 1b-4bit or 135m-fp16."""
    size, form = name.split("-")

    def save(folder: Path) -> None:
        folder.mkdir()
        save_decoder(folder / "model.onnx", SHAPES[size], "builder", np.float16, 4 * (form == "4bit"))

    return zoo.made_once(f"llama-{name}", save) / "model.onnx"
