"""Decoders whose rotary tables depend on the text's length, in each form that exporters write."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks.decoder_graphs import STYLES, Llama, save_decoder
from clinfer.engine.model import Model
from clinfer.generation import generator as generation
from clinfer.generation.decoder import find_decoder
from clinfer.generation.generator import Generator
from clinfer.generation.length_switches import LengthSwitches, find_length_switches
from clinfer.generation.sampling import Sampling
from clinfer.generation.settings import Settings
from clinfer.loader import load_graph
from tests.support.commands import assert_refused, clinfer, succeed
from tests.support.decoders import byte_ids, decoder_folder, write_json

LIMIT, ROWS, VOCABULARY = 20, 64, 264
TEXT = np.random.default_rng(0).integers(0, 256, 40).tolist()
_ROWS = "cos = Cos(angles) sin = Sin(angles)"
_TABLES = f"angles = Mul(rows, rates) {_ROWS}"
_LAST = "last = ReduceMax<keepdims=0>(position_ids)"
FORMS = {
    "branch": f"""long = Greater(length, limit)
        rates = If(long) <then_branch = a () => (float[8] x) {{ x = Identity(slow) }},
                          else_branch = b () => (float[8] y) {{ y = Identity(fast) }}> {_TABLES}""",
    "selection": f"""{_LAST} seen = Add(last, one) short = GreaterOrEqual(limit, seen)
        rates = Where(short, fast, slow) {_TABLES}""",
    "past and new": f"""past_shape = Shape(past_key) past = Gather(past_shape, two)
        new_shape = Shape(input_ids) new = Gather(new_shape, one) seen = Add(past, new)
        long = Less(limit, seen) rates = Where(long, slow, fast) {_TABLES}""",
    "moved positions": f"""{_LAST} long = GreaterOrEqual(last, limit) flag = Cast<to=7>(long)
        offset = Mul(flag, limit) moved = Add(offset, position_ids) angles = Identity(joined) {_ROWS}""",
    "joined": f"angles = Identity(joined) {_ROWS}",
    "gradual": f"""{_LAST} seen = Add(last, one) most = Max(seen, limit) real = Cast<to=1>(most)
        stretch = Div(real, real_limit) shrink = Pow(stretch, powers) rates = Mul(fast, shrink) {_TABLES}""",
    "frozen": f"rates = Identity(fast) {_TABLES}",
}
PROVIDERS = {"provider_options": [{"webgpu": {"multiRotaryCacheConcatOffset": str(LIMIT)}}]}
FACTORS = {"type": "longrope", "short_factor": [1] * 8, "long_factor": list(range(2, 10))}
CONFIG = {"rope_theta": 100, "original_max_position_embeddings": LIMIT, "rope_scaling": FACTORS}
STATED = {
    "joined": {
        "genai_config": {"model": {"context_length": ROWS, "decoder": {"session_options": PROVIDERS}}}
    },
    "frozen": {"config": CONFIG},
}


def rotary_model(form):
    past, present = (f"float[batch, 2, {size}, 16]" for size in ("past", "total"))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (int64[batch, new] input_ids, int64[batch, total] attention_mask, int64[batch, new] position_ids,
           {past} past_key, {past} past_value)
        => (float[batch, new, {VOCABULARY}] logits, {present} present_key, {present} present_value) {{
            shape = Shape(attention_mask) length = Gather(shape, one) total = Cast<to=6>(length)
            count = ReduceSum(attention_mask, axis) before = Sub(count, axis) ends = Cast<to=6>(before)
            {FORMS[form]}
            packed = Gather(table, input_ids)
            mixed, present_key, present_value = com.microsoft.GroupQueryAttention
                <num_heads=2, kv_num_heads=2, do_rotary=1>
                (packed, "", "", past_key, past_value, ends, total, cos, sin{", moved" * ("moved" in form)})
            logits = MatMul(mixed, head)
        }}""")
    rng, rows = np.random.default_rng(0), np.arange(ROWS)[:, None]
    fast = 100.0 ** (-np.arange(8) / 8)
    slow = fast / (2 + np.arange(8))
    floats = {"table": rng.normal(0, 1.5, (VOCABULARY, 96)), "head": rng.normal(0, 1, (32, VOCABULARY))}
    floats |= {"fast": fast, "slow": slow, "rows": rows, "real_limit": LIMIT, "powers": -np.linspace(1, 3, 8)}
    floats["joined"] = np.concatenate([rows[:LIMIT] * fast, rows * slow])
    weights = {name: np.asarray(array, np.float32) for name, array in floats.items()}
    for name, array in (weights | {"one": 1, "two": 2, "axis": [1], "limit": LIMIT}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model.SerializeToString()


def expected_tokens(form, prompt, count):
    """ONNX Runtime reads the whole text for each token; or, as transformers does for NTK, the prompt."""
    session = onnxruntime.InferenceSession(rotary_model("branch" if form in STATED else form))
    text, pasts = list(prompt), [np.zeros((1, 2, 0, 16), np.float32)] * 2
    for _ in range(count):
        start = pasts[0].shape[2]
        rows = {"input_ids": text[start:], "position_ids": range(start, len(text))}
        feeds = {name: np.array([row], np.int64) for name, row in rows.items()}
        feeds |= {"attention_mask": np.ones((1, len(text)), np.int64)}
        logits, *presents = session.run(None, feeds | dict(zip(("past_key", "past_value"), pasts)))
        pasts = presents if form == "gradual" else pasts
        text.append(int(logits[0, -1].argmax()))
    return text[len(prompt) :]


def switches_of(model):
    graph = load_graph(model)
    return find_length_switches(graph, find_decoder(graph))


@pytest.mark.parametrize("form", FORMS)
def test_the_switch_is_found_exactly(form):
    limits = () if form in STATED else (LIMIT,)
    assert switches_of(rotary_model(form)) == LengthSwitches(limits, form == "gradual")


@pytest.mark.parametrize("style", STYLES)
def test_an_ordinary_decoder_has_none(tmp_path, style):
    tiny = Llama(layers=1, width=32, heads=2, kv_heads=1, head_size=16, hidden=32, vocabulary=50, context=60)
    assert switches_of(save_decoder(tmp_path / "model.onnx", tiny, style)) == LengthSwitches()


QUICK = ("branch", "joined", "frozen", "gradual")
SLOW = [pytest.param(form, marks=pytest.mark.slow) for form in FORMS if form not in QUICK]


@pytest.mark.parametrize("form", [*QUICK, *SLOW])
def test_texts_that_cross_the_switch_either_way(tmp_path, monkeypatch, form):
    monkeypatch.setattr(generation, "PIECE", 8)
    monkeypatch.setattr(generation, "_BURST_SECONDS", 1000)
    write_json(tmp_path, **STATED.get(form, {}))
    with Model(rotary_model(form)) as model:
        generator = Generator(model, Settings(tmp_path / "model.onnx").decoder(model.outline))
        edited = TEXT[:3] + TEXT[4:]
        for text in (*(TEXT[:n] for n in (10, LIMIT - 3, 40, LIMIT + 1, LIMIT, 14, 33)), edited):
            assert list(generator.generate(text, Sampling(), 6)) == expected_tokens(form, text, 6), len(text)
        assert generator.is_in_place


@pytest.mark.slow
def test_a_warmed_folder_serves_long_texts_and_filters(tmp_path):
    folder, prompt = (
        decoder_folder(tmp_path / "tiny", rotary_model("joined")),
        "It was a dark and stormy night",
    )
    write_json(folder, **STATED["joined"])
    cache = ("--cache-dir", tmp_path / "cache")
    succeed("cache", "warm", folder, *cache)
    for length in (30, 17, 1):
        flags = (prompt[:length], "--raw", "--max-tokens", 6, "--json", "--require-cache", *cache)
        plain, penalised = (
            json.loads(succeed("generate", folder, *flags, "--repetition-penalty", penalty).out)["tokens"]
            for penalty in (1, 1.000001)
        )
        assert plain == penalised == expected_tokens("joined", byte_ids("<s>", flags[0].encode()), 6)


@pytest.mark.slow
def test_cached_plans_follow_the_folders_factors(tmp_path):
    folder, prompt = (
        decoder_folder(tmp_path / "tiny", rotary_model("frozen")),
        "It was a dark and stormy night",
    )
    expected = expected_tokens("frozen", byte_ids("<s>", prompt.encode()), 6)
    for factors in ([1] * 8, FACTORS["long_factor"]):
        write_json(folder, config=CONFIG | {"rope_scaling": FACTORS | {"long_factor": factors}})
        flags = ("--raw", "--max-tokens", 6, "--json", "--cache-dir", tmp_path / "cache")
        reply = json.loads(succeed("generate", folder, prompt, *flags).out)
        assert (reply["tokens"] == expected) == (factors != [1] * 8)


def test_an_export_that_cannot_get_its_long_tables_ends_where_they_start(tmp_path):
    folder = decoder_folder(tmp_path / "tiny", rotary_model("frozen"))
    write_json(folder, config=CONFIG | {"rope_theta": 500})
    assert_refused(clinfer("generate", folder, "x" * 30, "--raw"), f"context of {LIMIT}", "rotary tables")
