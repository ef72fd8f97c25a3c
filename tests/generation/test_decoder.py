import numpy as np
import pytest

from clinfer.errors import ModelError
from clinfer.generation.decoder import find_decoder
from clinfer.ir.graph import Graph, Node, Port
from clinfer.loader import load_graph
from tests.support.decoders import decoder_model

IDS = {"input_ids": ("b", "n")}
LOGITS = {"logits": ("b", "n", 50)}


def outline(inputs, outputs, nodes=(), **shapes):
    def ports(side):
        return tuple(
            Port(name, np.dtype(np.float32 if len(shape) > 2 else np.int64), shape)
            for name, shape in side.items()
        )

    made = tuple(Node(op, out, tuple(reads), (out,), 18, dict(*rest)) for op, reads, out, *rest in nodes)
    return Graph(made, ports(inputs), ports(outputs), {n: np.ones(s) for n, s in shapes.items()}, 18)


def test_the_parts_of_an_export_are_found():
    decoder = find_decoder(load_graph(decoder_model()))
    names = [port.name for port in (decoder.tokens, decoder.mask, decoder.positions)]
    assert names == ["input_ids", "attention_mask", "position_ids"] and decoder.logits == "logits"
    found = [(cache.present, cache.empty_shape, cache.axis) for cache in decoder.caches]
    assert found == [("present.0.key", (1, 2, 0, 8), 2), ("present.0.value", (1, 2, 0, 8), 2)]


@pytest.mark.parametrize(
    ("past", "present", "shape", "empty", "axis"),
    [
        ("past_0", "present_0", (2, "b", 4, "past_seq_len", 8), (2, 1, 4, 0, 8), 3),
        ("past_0", "present_0", (2, None, 4, None, 8), (2, 1, 4, 0, 8), 3),
        ("past_key_3", "present_key_3", ("batch", 4, 8, "p"), (1, 4, 8, 0), 3),
        ("past_key_values.0.key", "present_key_values.0.key", (1, "p", 32), (1, 0, 32), 1),
        ("past_conv.0", "present_conv.0", ("b", 32, 3), (1, 32, 3), None),
    ],
)
def test_caches_are_known_by_their_usual_spellings(past, present, shape, empty, axis):
    (cache,) = find_decoder(outline(IDS | {past: shape}, LOGITS | {present: shape})).caches
    assert (cache.past.name, cache.present, cache.empty_shape, cache.axis) == (past, present, empty, axis)


@pytest.mark.parametrize(("reads", "width"), [(["p", "", "", "past_k"], 80), (["q", "k", "p", "past_k"], 16)])
def test_symbolic_heads_are_read_from_the_attention(reads, width):
    shape = ("b", "heads", "past_sequence_length", "kv_cache_dim")
    nodes = [
        ("MatMul", ["x", "w"], "p"),
        ("GroupQueryAttention", reads, "y", {"num_heads": 6, "kv_num_heads": 2}),
    ]
    graph = outline(IDS | {"past_k": shape}, LOGITS | {"present_k": shape}, nodes, w=(5, width))
    assert find_decoder(graph).caches[0].empty_shape == (1, 2, 0, 8)


@pytest.mark.parametrize(
    "masking",
    [
        [("Trilu", ["x"], "m")],
        [("Slice", ["triangle"], "m")],
        [("Range", ["x"], "r"), ("Unsqueeze", ["r"], "u"), ("LessOrEqual", ["r", "u"], "m")],
    ],
)
def test_a_causal_model_needs_no_cache(masking):
    graph = outline(IDS, LOGITS, [*masking, ("Softmax", ["m"], "logits")], triangle=(1, 1, 9, 9))
    assert find_decoder(graph).caches == ()


@pytest.mark.parametrize(
    ("inputs", "outputs", "words"),
    [
        (IDS, {"last_hidden_state": ("b", "n", 8)}, "no output 'logits'"),
        (IDS, {"logits": ("b", 2)}, "not one row for each token"),
        (IDS | {"encoder_hidden_states": ("b", "m", 8)}, LOGITS, "encoder-decoder"),
        ({"inputs_embeds": ("b", "n", 8)}, LOGITS, "another model"),
        ({"image": (1, 3, 8, 8)}, LOGITS, "no input 'input_ids'"),
        (IDS | {"style": ("b",)}, LOGITS, "'style'"),
        ({"input_ids": (1, 16)}, LOGITS, "text of any length"),
        (IDS | {"past": (1, 2, 7, 8)}, LOGITS | {"present": (1, 2, 8, 8)}, "fixed length"),
        (IDS | {"past": ("b", "h", "p", 8)}, LOGITS | {"present": ("b", "h", "t", 8)}, "no known size"),
    ],
)
def test_other_models_are_refused_with_the_reason(inputs, outputs, words):
    with pytest.raises(ModelError, match=f"no decoder.*{words}"):
        find_decoder(outline(inputs, outputs))


def test_a_masked_language_model_is_refused():
    nodes = [("Range", ["x"], "r"), ("GreaterOrEqual", ["r", "zero"], "m"), ("Softmax", ["m"], "logits")]
    with pytest.raises(ModelError, match="no causal mask"):
        find_decoder(outline(IDS, LOGITS, nodes, zero=()))
