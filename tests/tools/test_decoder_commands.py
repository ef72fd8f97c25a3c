"""The commands that make up inputs, on a decoder."""

import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.decoder_graphs import Llama, save_decoder
from clinfer.cache.store import Store
from clinfer.errors import InputError
from clinfer.generation.tables import index_limits
from clinfer.ir.graph import Graph, Node, Port
from clinfer.loader import load_graph
from clinfer.tools.cache.warm import remembered
from clinfer.tools.inputs.shapes import gather_feeds, resolve_shapes
from tests.support.commands import assert_near, assert_refused, clinfer, succeed
from tests.support.decoders import (
    BEGIN,
    CONTEXT,
    VOCABULARY,
    decoder_folder,
    decoder_model,
    reference_logits,
    write_json,
)


@pytest.fixture
def folder(tmp_path):
    return decoder_folder(tmp_path / "tiny")


@pytest.mark.parametrize("total", ["past + new", "total_sequence_length", "past + 1"])
@pytest.mark.parametrize(
    ("dims", "batch", "past", "new"),
    [
        (["new=7"], 1, 0, 7),
        (["past=9", "batch=3"], 3, 9, 1),
        (["past=9", "new=4"], 1, 9, 4),
        (["{}=20"], 1, 19, 1),
        (["{}=20", "new=5"], 1, 15, 5),
        (["{}=20", "past=2"], 1, 2, 18),
    ],
)
def test_made_up_inputs_agree_with_each_other(total, dims, batch, past, new):
    feeds, _, _ = gather_feeds(load_graph(decoder_model(total)), dims=[flag.format(total) for flag in dims])
    assert feeds["input_ids"].shape == (batch, new) and feeds["input_ids"].max() < VOCABULARY
    assert feeds["attention_mask"].tolist() == [[1] * (past + new)] * batch
    assert feeds["position_ids"].tolist() == [list(range(past, past + new))] * batch
    assert feeds["past_key_values.0.key"].shape == (batch, 2, past, 8)


@pytest.mark.parametrize(("total", "past", "new"), [("past + new", 0, 32), ("past + 1", 31, 1)])
def test_the_default_is_a_prompt_unless_the_export_is_for_one_token(total, past, new):
    feeds, notes, _ = gather_feeds(load_graph(decoder_model(total)))
    assert feeds["position_ids"].tolist() == [list(range(past, past + new))]
    assert f"guessed past={past}; set it with --dim past=N" in notes


def test_one_symbol_may_stand_for_both_the_tokens_and_the_mask():
    feeds, _, _ = gather_feeds(load_graph(decoder_model("new")), dims=["new=3", "past=4"])
    assert feeds["attention_mask"].shape == (1, 7)


def test_an_export_for_one_token_gets_a_past():
    graph = load_graph(decoder_model("total"))
    ports = [replace(p, shape=("batch", 1)) if p.name.endswith("_ids") else p for p in graph.inputs]
    graph = replace(graph, inputs=tuple(ports))
    assert gather_feeds(graph)[0]["position_ids"].tolist() == [[31]]
    with pytest.raises(InputError, match="mask's length"):
        gather_feeds(graph, dims=["total=9", "past=2"])


@pytest.mark.parametrize("dims", [["total=9", "past=2", "new=2"], ["total=3", "new=4"], ["new=0"]])
def test_sizes_that_contradict_each_other_are_refused(dims):
    with pytest.raises(InputError, match=r"mask's length|do not add up"):
        gather_feeds(load_graph(decoder_model("total")), dims=dims)


def test_a_symbol_that_is_a_sum_follows_its_terms_in_any_model():
    ports = [Port(name, np.dtype(np.float32), (1, name)) for name in ("a + b + 1", "a", "b")]
    assert resolve_shapes(ports, None, ["a=3"])[0]["a + b + 1"][0] == (1, 132)


@pytest.mark.parametrize(
    "nodes",
    [
        [Node("GatherBlockQuantized", "", ("table", "ids", "scales"), ("y",), 1, {}, "com.microsoft")],
        [Node("DequantizeLinear", "", ("table",), ("t",), 21), Node("Gather", "", ("t", "ids"), ("y",), 21)],
    ],
)
def test_ids_stay_within_a_quantised_table(nodes):
    ids, y = (Port(name, np.dtype(np.int64), None) for name in ("ids", "y"))
    assert index_limits(Graph(tuple(nodes), (ids,), (y,), {"table": np.ones((9, 4))}, 21)) == {"ids": 9}


def test_run_needs_only_the_tokens(folder, tmp_path):
    np.save(tmp_path / "ids.npy", [[5, 200, 17, 3]])
    succeed("run", folder, tmp_path / "ids.npy", "-o", tmp_path / "out.npz")
    assert_near(np.load(tmp_path / "out.npz")["logits"], reference_logits(decoder_model(), [5, 200, 17, 3]))
    assert_refused(clinfer("run", folder, tmp_path / "ids.npy", "--dim", "past=3"), "past_key_values.0.key")


def test_the_instruments_need_no_flags(folder):
    assert "logits" in succeed("run", folder).out
    assert json.loads(succeed("inspect", folder, "--json").out)["runnable"]
    assert json.loads(succeed("verify", folder / "model.onnx", "--json").out)["agrees"]


def test_bench_gives_both_rates(folder):
    (row,) = json.loads(succeed("bench", folder, "--runs", 1, "--json").out)["results"]
    assert row["prompt_tokens"] + row["new_tokens"] == CONTEXT
    assert row["prompt_tokens_per_s"] > 0 and row["tokens_per_s"] > 0


def test_generate_is_remembered_for_a_bare_warm(folder):
    succeed("generate", folder, "hi", "--max-tokens", 1)
    asked = [request for _, request in remembered(Store(None)) if request.model == str(folder / "model.onnx")]
    assert any(request.inputs is None for request in asked)


def test_warming_a_decoder_makes_the_plans_for_generating(folder):
    (result,) = json.loads(succeed("cache", "warm", folder, "--json").out)["results"]
    assert result["plans"] >= 3 and "not ready" not in str(result["notes"])  # a run, a prompt, a token


@pytest.mark.slow
@pytest.mark.parametrize(("style", "bits"), [("builder", 4), ("concat", 0)])
def test_a_warmed_decoder_generates_without_compiling(folder, tmp_path, style, bits):
    shape = Llama(
        layers=1, width=64, heads=4, kv_heads=2, head_size=16, hidden=96, vocabulary=264, context=99
    )
    save_decoder(folder / "model.onnx", shape, style, bits=bits)
    write_json(folder, config={"max_position_embeddings": shape.context})
    cache = ("--cache-dir", tmp_path / "cache")
    assert_refused(clinfer("generate", folder, "hi", "--require-cache", *cache), "cache")
    assert "not ready" not in succeed("cache", "warm", folder, *cache).err
    for flags in (["a", "--raw"], ["b" * 50, "--top-k", 4, "--top-p", 0.9], [BEGIN, "--raw"]):
        assert json.loads(succeed("generate", folder, *flags, "--require-cache", "--json", *cache).out)[
            "tokens"
        ]
