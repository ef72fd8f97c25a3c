"""A seeded decoder of a few nodes, tokenizers for it, and a folder that holds them as an exporter would."""

import json

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support.graphs import run_onnxruntime

WIDTH, HEADS, CONTEXT = 16, 2, 96
START, END, BEGIN = SPECIALS = ("<|im_start|>", "<|im_end|>", "<s>")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
VOCABULARY = 264  # a few rows more than either tokenizer has


def decoder_model(total="past + new", vocabulary=VOCABULARY, seed=0, context=CONTEXT):
    """Embeddings, one causal attention whose cache is spelled with Concat, and a projection."""
    rng, size = np.random.default_rng(seed), WIDTH // HEADS
    shapes = {"table": (vocabulary, WIDTH), "places": (context, WIDTH), "head": (WIDTH, vocabulary)}
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    weights |= {f"w{part}": rng.standard_normal((WIDTH, WIDTH), np.float32) / 6 for part in "qkv"}
    weights |= {"split": [0, 0, HEADS, size], "join": [0, 0, WIDTH], "middle": [1, 2], "odd": [1, 3]}
    weights |= {"one": 1, "zero": 0, "far": np.float32(-1e9)}
    nodes = []

    def op(kind, *inputs, name=None, **attributes):
        nodes.append(helper.make_node(kind, inputs, [name or f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    x = op("Add", op("Gather", "table", "input_ids"), op("Gather", "places", "position_ids"))
    q, k, v = (
        op("Transpose", op("Reshape", op("MatMul", x, f"w{part}"), "split"), perm=[0, 2, 1, 3])
        for part in "qkv"
    )
    k = op("Concat", "past_key_values.0.key", k, axis=2, name="present.0.key")
    v = op("Concat", "past_key_values.0.value", v, axis=2, name="present.0.value")
    columns = op("Range", "zero", op("Gather", op("Shape", "attention_mask"), "one"), "one")
    present = op("Cast", op("Unsqueeze", "attention_mask", "middle"), to=TensorProto.BOOL)
    seen = op("And", op("LessOrEqual", columns, op("Unsqueeze", "position_ids", "odd")), present)
    scores = op("Where", seen, op("MatMul", q, op("Transpose", k, perm=[0, 1, 3, 2])), "far")
    mixed = op("Transpose", op("MatMul", op("Softmax", scores), v), perm=[0, 2, 1, 3])
    op("MatMul", op("Add", x, op("Reshape", mixed, "join")), "head", name="logits")

    def ports(kind, shape, *names):
        return [helper.make_tensor_value_info(name, kind, ["batch", *shape]) for name in names]

    inputs = [
        *ports(TensorProto.INT64, ["new"], "input_ids"),
        *ports(TensorProto.INT64, [total], "attention_mask"),
        *ports(TensorProto.INT64, ["new"], "position_ids"),
        *ports(TensorProto.FLOAT, [HEADS, "past", size], "past_key_values.0.key", "past_key_values.0.value"),
    ]
    outputs = [
        *ports(TensorProto.FLOAT, ["new", vocabulary], "logits"),
        *ports(TensorProto.FLOAT, [HEADS, total, size], "present.0.key", "present.0.value"),
    ]
    constants = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    return model.SerializeToString()


def reference_logits(model, ids):
    """ONNX Runtime's, for the whole text at once."""
    feeds = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "position_ids": [range(len(ids))]}
    feeds = {name: np.array(rows, np.int64) for name, rows in feeds.items()}
    empty = np.zeros((1, HEADS, 0, WIDTH // HEADS), np.float32)
    feeds |= {"past_key_values.0.key": empty, "past_key_values.0.value": empty}
    return run_onnxruntime(model, feeds)[0]


def greedy_tokens(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(reference_logits(model, ids)[0, -1].argmax()))
    return ids[len(prompt) :]


def _tokenizer(vocabulary, merges, **stages):
    """Ids 0 to 255 are the bytes, and the special tokens follow. A text starts with BEGIN."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    pieces = [*vocabulary[:256], *SPECIALS, *vocabulary[256:]]
    first, text = {"SpecialToken": {"id": BEGIN, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 256 + n, "content": token, **flags} for n, token in enumerate(SPECIALS)],
        "model": {
            "type": "BPE",
            "vocab": {piece: number for number, piece in enumerate(pieces)},
            "merges": merges,
            "byte_fallback": "<0x00>" in pieces,
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first, text],
            "pair": [first, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {BEGIN: {"id": BEGIN, "ids": [258], "tokens": [BEGIN]}},
        },
        **stages,
    }


def byte_tokenizer():
    """As GPT-2's, with no merges."""
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    letters = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return _tokenizer(letters, [], pre_tokenizer=stage, decoder=stage)


def piece_tokenizer():
    """As Llama 2's: a word's space belongs to its first token, and decoding strips the text's first space."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return _tokenizer(
        pieces,
        [["▁", "a"]],
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        decoder={"type": "Sequence", "decoders": decoders},
    )


def byte_ids(*parts):
    """What `byte_tokenizer` makes of special tokens, and of bytes that are text."""
    return [n for part in parts for n in (part if isinstance(part, bytes) else [256 + SPECIALS.index(part)])]


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def decoder_folder(folder, model=None):
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model or decoder_model())
    config = {"bos_token": BEGIN, "chat_template": TEMPLATE}
    write_json(folder, tokenizer=byte_tokenizer(), tokenizer_config=config)
    return folder


def word_tokenizer(words):
    """As BERT frames texts. The third and fourth words are [CLS] and [SEP]."""

    def part(kind, name, number):
        return {kind: {"id": name, "type_id": number}}

    single = [part("SpecialToken", "[CLS]", 0), part("Sequence", "A", 0), part("SpecialToken", "[SEP]", 0)]
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, part("Sequence", "B", 1), part("SpecialToken", "[SEP]", 1)],
            "special_tokens": {x: {"id": x, "ids": [words.index(x)], "tokens": [x]} for x in words[2:4]},
        },
        "model": {"type": "WordLevel", "vocab": {w: n for n, w in enumerate(words)}, "unk_token": "[UNK]"},
    }
