"""The builder leaves the size of a cache's heads a symbol, and gives some models three positions a token."""

import numpy as np
import pytest

from clinfer.errors import ModelError
from clinfer.generation.decoder import find_decoder
from clinfer.ir.graph import Graph, Node, Port
from clinfer.tools.inputs.decoders import decoder_shapes

FLOAT, LONG = np.dtype(np.float32), np.dtype(np.int64)
ARRAYS = {
    "wide": np.zeros((8, 192)),
    "narrow": np.zeros((8, 48)),
    "gain": np.zeros(24),
    "parts": np.array([96, 48, 48]),
    "rows": np.array([0, -1, 48]),
}


def node(op, inputs, outputs, **attributes):
    return Node(op, op, tuple(inputs.split(",")), tuple(outputs.split(",")), 1, attributes)


def decoder_graph(nodes, given="q,k,v", more=(), **attributes):
    """Four heads of 24 share two."""
    pasts = [Port(f"past.{x}", FLOAT, ("batch", 2, "past_length", "kv_cache_dim")) for x in "kv"]
    attributes |= {"num_heads": 4, "kv_num_heads": 2}
    last = node("GroupQueryAttention", f"{given},past.k,past.v", "logits,present.k,present.v", **attributes)
    inputs = (Port("input_ids", LONG, ("batch", "new")), *pasts, *more)
    return Graph((*nodes, last), inputs, tuple(Port(x, FLOAT, None) for x in last.outputs), ARRAYS, 21)


PACKED = [node("MatMul", "x,wide", "q")]


@pytest.mark.parametrize(
    ("nodes", "given"),
    [
        (PACKED, "q,,"),
        ([node("MatMulNBits", "x", "y", N=192), node("Add", "y,gain", "q")], "q,,"),
        ([node("Split", "x,parts", "q,k,v", axis=-1)], "q,k,v"),
        ([node("Reshape", "x,rows", "y"), node("MRotaryEmbedding", "y", "k")], "q,k,v"),
        ([node("DequantizeLinear", "narrow", "w"), node("MatMul", "x,w", "v")], "q,k,v"),
    ],
)
def test_it_follows_from_whatever_makes_the_heads(nodes, given):
    assert {c.empty_shape for c in find_decoder(decoder_graph(nodes, given)).caches} == {(1, 2, 0, 24)}


def test_a_4_bit_cache_has_half_as_many_bytes():
    graph = decoder_graph(PACKED, "q,,", kv_cache_bit_width=4)
    assert find_decoder(graph).caches[0].empty_shape[3] == 12


def test_three_positions_for_each_token():
    graph = decoder_graph(PACKED, "q,,", [Port("position_ids", LONG, (3, "batch", "new"))])
    assert decoder_shapes(graph, find_decoder(graph), {}, {"new": 5})[0]["position_ids"] == (3, 1, 5)


def test_refusals():
    with pytest.raises(ModelError, match="have no known size"):
        find_decoder(decoder_graph([]))
    with pytest.raises(ModelError, match="without use_paged_attention"):
        find_decoder(decoder_graph(PACKED, "q,,", [Port("block_table", LONG, None)]))
