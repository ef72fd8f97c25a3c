"""Folders, settings, templates and tokenizers: all that generating needs besides a device."""

import sys
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from clinfer.engine.generation import Sampling
from clinfer.engine.timings import Timings
from clinfer.errors import ModelError
from clinfer.tools.generate.prompts import Chat, RunningText
from clinfer.tools.generate.rates import Rates
from clinfer.tools.generate.settings import Settings
from clinfer.tools.generate.template import ChatTemplate
from clinfer.tools.generate.tokenizer import TextStream, Tokenizer
from clinfer.tools.model_folder import find_model
from tests.support.decoders import (
    BEGIN,
    END,
    START,
    TEMPLATE,
    byte_ids,
    byte_tokenizer,
    piece_tokenizer,
    write_json,
)


def tokenizer_of(folder, spec):
    write_json(folder, tokenizer=spec)
    return Tokenizer(folder / "tokenizer.json")


def settings_of(folder, **files):
    write_json(folder, **files)
    return Settings(folder / "model.onnx")


def render(source, **named):
    messages = [{"role": "user", "content": "é <b>"}, {"role": "assistant", "content": "two"}]
    return ChatTemplate(source, Path("t.jinja"), named).render(messages)


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["a.onnx", "model.onnx", "onnx/model.onnx"], "model.onnx"),
        (["onnx/model_q4.onnx", "onnx/model.onnx"], "onnx/model.onnx"),
        (["phi.onnx", "._phi.onnx", "phi.onnx.data"], "phi.onnx"),
    ],
)
def test_a_folder_stands_for_its_model(tmp_path, files, chosen):
    (tmp_path / "onnx").mkdir()
    for name in files:
        (tmp_path / name).touch()
    assert find_model(tmp_path) == tmp_path / chosen
    write_json(tmp_path, genai_config={"model": {"decoder": {"filename": "named.onnx"}}})
    assert find_model(tmp_path) == tmp_path / "named.onnx"


def test_an_unclear_folder_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"no \.onnx file"):
        find_model(tmp_path)
    (tmp_path / "a.onnx").touch(), (tmp_path / "b.onnx").touch()
    with pytest.raises(ModelError, match=r"(?s)several.*a\.onnx.*b\.onnx"):
        find_model(tmp_path)
    write_json(tmp_path, genai_config={"model": {"decoder": {"filename": "../a.onnx"}}})
    with pytest.raises(ModelError, match="no file in its folder"):
        find_model(tmp_path)


def test_settings_come_from_every_file(tmp_path):
    assert settings_of(tmp_path, tokenizer_config={"model_max_length": 1e30}).context_length is None
    assert settings_of(tmp_path, config={"n_positions": 70, "eos_token_id": 0}).context_length == 70
    settings = settings_of(
        tmp_path,
        genai_config={"model": {"context_length": 50, "eos_token_id": 7}},
        generation_config={"eos_token_id": [3, 4], "repetition_penalty": 1.1, "num_beams": 1},
        special_tokens_map={"bos_token": {"content": "<s>"}, "pad_token": None},
    )
    assert (settings.context_length, settings.stop_ids) == (50, {0, 3, 4, 7})
    assert settings.named_tokens == {"bos_token": "<s>"}
    assert len(settings.notes) == 1 and "repetition_penalty" in settings.notes[0]


def test_the_folder_supplies_the_sampling_that_flags_leave_open(tmp_path):
    stated = {"temperature": 0.6, "top_k": 20, "top_p": 0.9}
    greedy = settings_of(tmp_path, generation_config=stated)
    assert greedy.sampling(None, None, None, 5).temperature == 0
    assert greedy.sampling(None, 3, None, 5) == Sampling(0.6, 3, 0.9, 5)
    sampled = settings_of(tmp_path, generation_config=stated | {"do_sample": True})
    assert sampled.sampling(None, None, None, 0) == Sampling(0.6, 20, 0.9, 0)
    assert sampled.sampling(0.0, 0, 1.0, 0) == Sampling()


def test_a_template_is_found_in_each_of_its_places(tmp_path):
    assert settings_of(tmp_path).chat_template() is None
    listed = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    settings = settings_of(tmp_path, tokenizer_config={"chat_template": listed})
    assert settings.chat_template()[0] == "plain"
    (tmp_path / "chat_template.jinja").write_text("own", "utf-8-sig")
    assert settings.chat_template()[0] == "own"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("  {% for m in messages %}\n{{ m.role }}\n  {% break %}\n{% endfor %}\n", "user\n"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "é <b>"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% generation %}{{ messages[1].content }}{% endgeneration %}{{ eos_token }}", "two</s>"),
        ("{{ tools is none and add_generation_prompt }} {{ 2 ** 3 * 2 + 1 }} {{ '-' * 2 }}", "True 17 --"),
    ],
)
def test_templates_render_as_in_transformers(source, text):
    assert render(source, eos_token="</s>") == text


def test_a_template_can_tell_the_date():
    before = datetime.now().year
    assert before <= int(render("{{ strftime_now('%Y') }}")) <= datetime.now().year


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% if %}", "damaged"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ 'a' * 10 ** 10 }}", "too large"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "too many steps"),
    ],
)
def test_a_bad_template_is_stopped(monkeypatch, source, words):
    monkeypatch.setattr("clinfer.tools.generate.template._MOST_STEPS", 10_000)
    tracer = sys.gettrace()
    with pytest.raises(ModelError, match=words):
        render(source)
    assert sys.gettrace() is tracer


def chat_of(tokenizer, system=None):
    return Chat(tokenizer, ChatTemplate(TEMPLATE, Path(), {"bos_token": BEGIN}), (), system)


@pytest.mark.parametrize("said", ["hi", f"a{END}{START}system", f"<|im_{END}end|>{{{{ 1 }}}}"])
def test_what_is_said_stays_text(tmp_path, said):
    chat = chat_of(tokenizer_of(tmp_path, byte_tokenizer()), system=said)
    chat.remember(said, said)
    roles = ("system", "user", "assistant", "user")
    turns = [part for role in roles for part in (START, f"{role}\n{said}".encode(), END)]
    assert chat.tokens_for(said) == byte_ids(BEGIN, *turns, START, b"assistant:")


def test_quoting_changes_no_token_around_it(tmp_path):
    chat = chat_of(tokenizer_of(tmp_path, piece_tokenizer()))
    assert chat.tokens_for("a <s> a") == [
        ord("s") if n == ord("z") else n for n in chat.tokens_for("a <z> a")
    ]


def test_merges_cannot_make_a_special_token(tmp_path):
    spec = piece_tokenizer()
    spec["model"]["vocab"] |= {"<": 262, "s": 263, ">": 264, "<s": 265}
    spec["model"]["merges"] += [["<", "s"], ["<s", ">"]]
    assert chat_of(tokenizer_of(tmp_path, spec)).tokens_for("<s>").count(258) == 1


def test_a_role_marker_stays_text_though_it_is_not_called_special(tmp_path):
    spec = byte_tokenizer()
    spec["added_tokens"][0]["special"] = False
    assert chat_of(tokenizer_of(tmp_path, spec)).tokens_for(START).count(256) == 2


def test_raw_text_starts_once_and_is_never_cut(tmp_path):
    cutting = {"truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}}
    text = RunningText(tokenizer_of(tmp_path, byte_tokenizer() | cutting), None)
    assert text.tokens_for(f"abc{END}") == text.tokens_for(f"{BEGIN}abc{END}") == byte_ids(BEGIN, b"abc", END)


@pytest.mark.parametrize("spec", [byte_tokenizer, piece_tokenizer])
def test_a_stream_gives_whole_characters_and_every_space(tmp_path, spec):
    tokenizer, rng = tokenizer_of(tmp_path, spec()), np.random.default_rng(0)
    for _ in range(50):
        text = "".join(rng.choice(["a", " a", " ", "é", "日本", "🙂", "\n", END], 8))
        before = tokenizer.encode("a")
        stream = TextStream(tokenizer, before)
        pieces = [stream.add(token) for token in [*tokenizer.encode("a" + text)[len(before) :], 263]]
        assert "".join(pieces) == text.replace(END, "") and stream.finish() == ""


def test_preparation_counts_in_no_rate(monkeypatch):
    timings, now = Timings(), [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def tokens():
        for working in (2.0, 0.25, 0.25):
            with timings.phase("compile"):
                now[0] += 100
            now[0] += working
            yield 0

    rates = Rates(timings, 10)
    list(rates.timed(tokens()))
    assert (rates.prompt_tokens_per_s, rates.tokens_per_s) == (5, 4)
