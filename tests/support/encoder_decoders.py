"""A seeded encoder-decoder model of a few nodes, for text or for sound, in optimum's layouts."""

import json
from functools import cache

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tests.support.decoders import byte_tokenizer, write_json

WIDTH, HEADS, PLACES = 32, 2, 48
FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
# Whisper's tokens follow the 256 bytes.
WHISPER_TOKENS = (
    *("endoftext", "startoftranscript", "en", "de", "fr", "translate", "transcribe"),
    *("startoflm", "startofprev", "nospeech", "notimestamps"),
)
WHISPER = {name: 256 + at for at, name in enumerate(WHISPER_TOKENS)}
FRAMES, FIRST_TIMESTAMP = 400, 256 + len(WHISPER_TOKENS)
VOCABULARY = FIRST_TIMESTAMP + FRAMES // 2 + 1
END, START = 257, 256  # of a text
CACHES = [f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]


class _Graph:
    def __init__(self, prefix):
        self.nodes, self._prefix = [], prefix

    def __call__(self, kind, *inputs, name=None, **attributes):
        output = name or f"{self._prefix}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def heads(self, x, weights, name=None):
        return self(
            "Transpose", self("Reshape", self("MatMul", x, weights), "split"), perm=[0, 2, 1, 3], name=name
        )

    def attend(self, x, weights, k, v, seen=None):
        scores = self("MatMul", self.heads(x, weights), self("Transpose", k, perm=[0, 1, 3, 2]))
        shares = self("Softmax", self("Where", seen, scores, "far") if seen else scores)
        mixed = self("Transpose", self("MatMul", shares, v), perm=[0, 2, 1, 3])
        return self("Add", x, self("Reshape", mixed, "join"))

    def length(self, x, axis):
        return self("Gather", self("Shape", x), axis)


def _weights(bands):
    rng = np.random.default_rng(0)
    shapes = {"table": (VOCABULARY, WIDTH), "places": (PLACES, WIDTH), "head": (WIDTH, VOCABULARY)}
    shapes |= {f"w{side}{part}": (WIDTH, WIDTH) for side in ("", "x") for part in "qkv"}
    scales = {"table": 1, "places": 1, "head": 0.3, "wxv": 0.5}
    weights = {n: rng.standard_normal(shape, np.float32) * scales.get(n, 0.12) for n, shape in shapes.items()}
    weights["hearing"] = rng.standard_normal((bands, WIDTH), np.float32) / 12
    weights["bias"] = np.zeros(VOCABULARY, np.float32)
    weights["bias"][[END, START, WHISPER["nospeech"]]] = 6, 5, -30  # so that texts end, and sounds are speech
    if bands:  # so that text and timestamps alternate
        weights["bias"][FIRST_TIMESTAMP:] = 3 - np.linspace(0, 12, VOCABULARY - FIRST_TIMESTAMP)
        weights["bias"][WHISPER["endoftext"]] = 1
    weights |= {"split": [0, 0, HEADS, WIDTH // HEADS], "join": [0, 0, WIDTH], "last": [1], "inner": [1, 2]}
    return weights | {"zero": 0, "one": 1, "two": 2, "far": np.float32(-1e9)}


def _port(name, kind, *shape):
    return helper.make_tensor_value_info(name, kind, ["batch", *shape])


def _cache_ports(prefix, names, length):
    return [
        _port(prefix + name, FLOAT, HEADS, "source" if "encoder" in name else length, WIDTH // HEADS)
        for name in names
    ]


def _model(nodes, inputs, outputs, bands):
    inner = [n for node in nodes for x in node.attribute if x.HasField("g") for n in x.g.node]
    read = {name for node in (*nodes, *inner) for name in node.input}
    constants = [numpy_helper.from_array(np.asarray(x), n) for n, x in _weights(bands).items() if n in read]
    graph = helper.make_graph(nodes, "part", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    return model.SerializeToString()


def _encoder(bands):
    op = _Graph("e")
    if bands:
        x = op("MatMul", op("Transpose", "input_features", perm=[0, 2, 1]), "hearing")
        inputs = [_port("input_features", FLOAT, bands, FRAMES)]
    else:
        places = op("Range", "zero", op.length("attention_mask", "one"), "one")
        x = op("Add", op("Gather", "table", "input_ids"), op("Gather", "places", places))
        inputs = [_port(name, INT64, "source") for name in ("input_ids", "attention_mask")]
    op("Tanh", x, name="last_hidden_state")
    return _model(op.nodes, inputs, [_port("last_hidden_state", FLOAT, "source", WIDTH)], bands)


def _decoder(has_past, has_mask, out, copies_cache=False):
    """Its outputs' names start with `out`. As in an export, only the first decoder is causal."""
    op = _Graph(f"d{has_past}")
    past = op.length("past_key_values.0.decoder.key", "two") if has_past else "zero"
    places = op("Range", past, op("Add", past, op.length("input_ids", "one")), "one")
    x = op("Add", op("Gather", "table", "input_ids"), op("Gather", "places", places))
    own, cross = [], []
    for name, weights in zip(CACHES, ("wk", "wv", "wxk", "wxv")):
        old, new = f"past_key_values.{name}", f"{out}present.{name}"
        if "encoder" in name:
            cross.append(
                op("Identity", old, name=new) if has_past else op.heads("encoder_hidden_states", weights, new)
            )
        elif has_past:
            old = op("Max", old, "far") if copies_cache else old
            own.append(op("Concat", old, op.heads(x, weights), axis=2, name=new))
        else:
            own.append(op.heads(x, weights, new))
    x = op.attend(
        x, "wq", *own, None if has_past else op("LessOrEqual", places, op("Unsqueeze", places, "last"))
    )
    seen = has_mask and op("Cast", op("Unsqueeze", "encoder_attention_mask", "inner"), to=TensorProto.BOOL)
    op("Add", op("MatMul", op.attend(x, "wxq", *cross, seen), "head"), "bias", name=f"{out}logits")
    return op.nodes


@cache
def parts(bands=0):
    """By the stems of their files. `bands` is for a model of sound. "copied" cannot append in place."""
    has_mask = not bands
    common = [
        _port("input_ids", INT64, "new"),
        *[_port("encoder_attention_mask", INT64, "source")] * has_mask,
    ]
    states = [_port("encoder_hidden_states", FLOAT, "source", WIDTH)]
    pasts = _cache_ports("past_key_values.", CACHES, "past")

    def outputs(out="", names=CACHES):
        return [
            _port(f"{out}logits", FLOAT, "new", VOCABULARY),
            *_cache_ports(f"{out}present.", names, "total"),
        ]

    branches = {
        f"{name}_branch": helper.make_graph(_decoder(name == "then", has_mask, name), name, [], outputs(name))
        for name in ("then", "else")
    }
    choice = helper.make_node("If", ["use_cache_branch"], [port.name for port in outputs()], **branches)
    flag = helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])
    first, later, copied = (_decoder(n > 0, has_mask, "", n > 1) for n in range(3))
    return {
        "encoder_model": _encoder(bands),
        "decoder_model": _model(first, common + states, outputs(), bands),
        "decoder_with_past_model": _model(later, common + pasts, outputs(names=CACHES[:2]), bands),
        "decoder_model_merged": _model([choice], [*common, *states, *pasts, flag], outputs(), bands),
        "uncached": _model(first, common + states, outputs(names=()), bands),
        "copied": _model(copied, common + pasts, outputs(names=CACHES[:2]), bands),
    }


LAYOUTS = {
    "merged": {"decoder_model_merged": "decoder_model_merged"},
    "split": {"decoder_model": "decoder_model", "decoder_with_past_model": "decoder_with_past_model"},
    "uncached": {"decoder_model": "uncached"},
    "copied": {"decoder_model": "decoder_model", "decoder_with_past_model": "copied"},
}


def _write_parts(folder, layout, bands):
    (folder / "onnx").mkdir(parents=True)
    for stem, part in ({"encoder_model": "encoder_model"} | LAYOUTS[layout]).items():
        (folder / "onnx" / f"{stem}.onnx").write_bytes(parts(bands)[part])


def text_folder(folder, layout="merged", **settings):
    """Its tokenizer gives 258, and then the text's bytes."""
    _write_parts(folder, layout, 0)
    settings = {"decoder_start_token_id": START, "eos_token_id": END} | settings
    write_json(folder, tokenizer=byte_tokenizer(), config={"max_position_embeddings": PLACES})
    write_json(folder, generation_config=settings)
    return folder


def whisper_folder(folder, bands=80, **settings):
    _write_parts(folder, "merged", bands)
    tokenizer = json.loads(json.dumps(byte_tokenizer())) | {"post_processor": None}
    flags, vocabulary = tokenizer["added_tokens"][0], tokenizer["model"]["vocab"]
    tokenizer["added_tokens"] = [flags | {"id": n, "content": f"<|{name}|>"} for name, n in WHISPER.items()]
    tokenizer["model"]["vocab"] = {piece: number for piece, number in vocabulary.items() if number < 256}
    usual = {
        "is_multilingual": True,
        "max_initial_timestamp_index": 50,
        "suppress_tokens": [*range(257, 266)],
    }
    write_json(folder, tokenizer=tokenizer, config={"model_type": "whisper", "max_target_positions": PLACES})
    write_json(folder, generation_config=usual | settings)
    return folder


@cache
def _session(part, bands):
    return onnxruntime.InferenceSession(parts(bands)[part])


def reference(source):
    """From a text to ONNX Runtime's logits after it, with no cache. `source` is tokens or a spectrogram."""
    source = np.array([source])
    bands, ones = source.shape[1] if source.ndim == 3 else 0, np.ones(source.shape[:2], np.int64)
    feeds = {"input_features": source} if bands else {"input_ids": source, "attention_mask": ones}
    given = {"encoder_hidden_states": _session("encoder_model", bands).run(None, feeds)[0]}
    given |= {} if bands else {"encoder_attention_mask": ones}
    return lambda text: _session("uncached", bands).run(None, given | {"input_ids": np.array([text])})[0][
        0, -1
    ]


def log_softmax(scores):
    return scores - np.logaddexp.reduce(scores.astype(np.float64))


def searched(scores_after, prompt, most, beams, end, length_penalty=1.0, early_stopping=False):
    """Beam search as textbooks have it, over the whole vocabulary. One beam is greedy."""
    alive, ended = [(0.0, list(prompt))], []
    for length in range(1, most + 1):
        longer = [
            (s + x, [*text, n]) for s, text in alive for n, x in enumerate(scores_after(text)) if x > -np.inf
        ]
        longer.sort(key=lambda pair: -pair[0])
        over = [(s, text) for s, text in longer[:beams] if text[-1] == end or length == most]
        ended = sorted(ended + [(s / length**length_penalty, text) for s, text in over], reverse=True)[:beams]
        alive = [(s, text) for s, text in longer[: 2 * beams] if text[-1] != end][:beams]
        hoped = (
            alive[0][0] / (most if early_stopping == "never" else length) ** length_penalty
            if alive
            else -np.inf
        )
        if len(ended) == beams and (beams == 1 or early_stopping is True or hoped <= ended[-1][0]):
            break
    return ended[0][1][len(prompt) :]
