import io
import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from clinfer.generation.continuation import Drawn
from clinfer.tasks import conversation
from tests.support.commands import DIGITS, TIME_CAP, assert_refused, clinfer, command, succeed
from tests.support.decoders import (
    BEGIN,
    CONTEXT,
    END,
    START,
    byte_ids,
    decoder_folder,
    decoder_model,
    greedy_tokens,
    write_json,
)

MODEL = decoder_model()
PROMPT = byte_ids(BEGIN, b"Once upon")


@pytest.fixture
def folder(tmp_path):
    return decoder_folder(tmp_path / "tiny", MODEL)


def generate(*arguments):
    return json.loads(succeed("generate", *arguments, "--json").out)


def text_of(tokens):
    return bytes(token for token in tokens if token < 256).decode(errors="replace")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def script(monkeypatch, *replies):
    """Has the model say these bytes, or raise an exception among them. Returns the prompts that it gets."""
    prompts, waiting = [], list(replies)

    def speak(self, text):
        prompts.append(text.text)
        for token in waiting.pop(0):
            if not isinstance(token, int):
                raise token
            yield Drawn(token)

    monkeypatch.setattr(conversation.Generator, "follow", speak)
    return prompts


def test_greedy_tokens_are_onnxruntimes(folder):
    reply = generate(folder, "Once upon", "--raw", "--max-tokens", 12)
    assert reply["tokens"] == greedy_tokens(MODEL, PROMPT, 12) and len(set(reply["tokens"])) > 6
    assert reply["text"] == text_of(reply["tokens"])
    assert (reply["stop_reason"], reply["prompt_tokens"]) == ("max_tokens", len(PROMPT))
    assert reply["prompt_tokens_per_s"] > 0 and reply["tokens_per_s"] > 0 and reply["device"]


def test_a_conversation_keeps_its_turns(folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffone\r\n\ntwo"))
    lines = succeed("generate", folder, "--system", "Be", "--max-tokens", 3, "--json").out.splitlines()
    first, second = map(json.loads, lines)
    start = byte_ids(BEGIN, START, b"system\nBe", END, START, b"user\none", END, START)
    assert first["tokens"] == greedy_tokens(MODEL, start + byte_ids(b"assistant:"), 3)
    rest = byte_ids(
        f"assistant\n{first['text']}".encode(), END, START, b"user\ntwo", END, START, b"assistant:"
    )
    assert second["tokens"] == greedy_tokens(MODEL, start + rest, 3)


@pytest.mark.posix
def test_a_hub_snapshot_of_links_works_by_folder_and_by_file(folder, tmp_path):
    snapshot = tmp_path / "snapshot"
    (snapshot / "onnx").mkdir(parents=True)
    for index, file in enumerate(list(folder.iterdir())):
        link = snapshot / ("onnx" if file.suffix == ".onnx" else "") / file.name
        link.symlink_to(file.rename(folder / f"blob{index}"))
    for given in (snapshot, snapshot / "onnx" / "model.onnx"):
        reply = generate(given, "Once upon", "--raw", "--max-tokens", 2)
        assert reply["tokens"] == greedy_tokens(MODEL, PROMPT, 2)


def test_a_stop_token_or_the_context_ends_a_reply(folder):
    expected = greedy_tokens(MODEL, PROMPT, 5)
    write_json(folder, config={"max_position_embeddings": len(PROMPT) + 5})
    result = succeed("generate", folder, "Once upon", "--raw", "--json")
    reply = json.loads(result.out)
    assert (reply["tokens"], reply["stop_reason"]) == (expected, "context") and "context of 15" in result.err
    write_json(folder, generation_config={"eos_token_id": [999, expected[3]]})
    reply = generate(folder, "Once upon", "--raw")
    assert (reply["tokens"], reply["stop_reason"]) == (expected[: expected.index(expected[3])], "stop_token")


def test_the_last_position_can_be_reached(folder):
    prompt = "ab" * (CONTEXT // 2 - 2)
    reply = generate(folder, prompt, "--raw", "--max-tokens", 50)
    assert reply["tokens"] == greedy_tokens(MODEL, byte_ids(BEGIN, prompt.encode()), 3)


def test_a_seed_repeats_its_sample(folder):
    def sample(*flags):
        return generate(folder, "Once upon", "--raw", "--max-tokens", 8, "--temperature", 5, *flags)["tokens"]

    assert sample("--seed", 1) == sample("--seed", 1) != sample("--seed", -2)
    assert sample("--top-k", 1) == greedy_tokens(MODEL, PROMPT, 8)


def test_the_folders_settings_shape_the_reply(folder):
    def reply(*flags, **stated):
        write_json(folder, generation_config=stated)
        return generate(folder, "Once upon", "--raw", *flags)

    stated = {"eos_token_id": 9, "sequence_bias": [[[9], 200.0], [[65], 99.0], [[66], 90.0]]}
    assert reply(**stated, min_new_tokens=3)["text"] == "AAA"
    assert reply("--repetition-penalty", 9, **stated, min_length=len(PROMPT) + 2)["text"] == "AB"
    assert reply(max_length=len(PROMPT) + 2)["tokens"] == greedy_tokens(MODEL, PROMPT, 2)
    assert len(reply("--max-tokens", 3, max_length=2)["tokens"]) == 3
    for key, value in {"max_length": 2, "forced_eos_token_id": 999, "num_beams": 2}.items():
        write_json(folder, generation_config={key: value})
        assert_refused(clinfer("generate", folder, "hi"), key)


def test_stop_strings(folder, monkeypatch):
    def reply(said, *flags):
        script(monkeypatch, said)
        found = generate(folder, "so", "--raw", *flags)
        return found["text"], len(found["tokens"]), found["stop_reason"]

    said = "one, twö, three".encode()
    assert reply(said, "--stop", "ö,", "--stop", "three", "--stop", "one!") == ("one, tw", 10, "stop_string")
    assert reply([*b"ab", *byte_ids(END), *b"c"], "--stop", END) == ("ab", 3, "stop_string")
    assert reply(b"abc", "--stop", "cd", "--max-tokens", 3) == ("abc", 3, "max_tokens")
    write_json(folder, generation_config={"stop_strings": [", ", "so!"]})
    assert reply(said) == ("one, ", 5, "stop_string")
    assert reply(b"!no") == ("!", 1, "stop_string")


def test_generated_text_cannot_drive_the_terminal(folder, monkeypatch):
    said = "a\x1b[2J\r\x07\x9b\u202e\n\té🙂"
    script(monkeypatch, said.encode(), said.encode())
    shown = succeed("generate", folder, "hi", "--max-tokens", 50).out
    assert shown == "a\\x1b[2J\\r\\x07\\x9b\\u202e\n\té🙂\n"
    assert generate(folder, "hi")["text"] == said


def test_compiling_is_not_announced_within_a_line_of_text():
    script = (
        "import logging; from clinfer.cli import lifetime, terminal; lifetime.show_compile_progress()\n"
        "for piece in ('The', '', ' end\\n'):\n"
        "    terminal.show_text(piece)\n"
        "    logging.getLogger('clinfer.compile').info('compiling', extra={'kernels': 50})"
    )
    shown = subprocess.check_output([sys.executable, "-c", script], stderr=subprocess.STDOUT, text=True)
    assert shown == "The end\ncompiling\n"


def test_ctrl_c_keeps_the_text_so_far(folder, monkeypatch):
    script(monkeypatch, [*b"so", KeyboardInterrupt])
    result = clinfer("generate", folder, "hi", "--json")
    assert result.status == 130 and json.loads(result.out)["text"] == "so"


def test_a_live_conversation_survives_ctrl_c_and_a_long_turn(folder, monkeypatch):
    prompts = script(monkeypatch, [*b"so", KeyboardInterrupt], b"fine")
    monkeypatch.setattr(sys, "stdin", Terminal(f"one\n{'long' * CONTEXT}\ntwo\n"))
    result = succeed("generate", folder, "--max-tokens", 9)
    assert result.out == "so\nfine\n" and "no room" in result.err
    assert text_of(prompts[1]) == "user\noneassistant\nsouser\ntwoassistant:"


@pytest.mark.posix
def test_ctrl_c_ends_the_wait_for_a_turn(folder):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command("generate", folder, "--max-tokens", 1, "--json"), **pipes) as child:
        child.stdin.write(b"hi\n")
        child.stdin.flush()
        assert len(json.loads(child.stdout.readline())["tokens"]) == 1
        child.send_signal(signal.SIGINT)
        assert child.wait(TIME_CAP) == 130 and b"Traceback" not in child.stderr.read()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["x" * CONTEXT], f"context of {CONTEXT}"),
        ([""], "empty"),
        ([], "empty"),
        (["\udcff"], "not UTF-8"),
        (["hi", "--raw", "--system", "Be"], "--system"),
        (["hi", "--temperature", -1], "--temperature"),
        (["hi", "--temperature", np.nan], "--temperature"),
        (["hi", "--top-p", 0], "--top-p"),
        (["hi", "--top-p", 1.5], "--top-p"),
        (["hi", "--top-k", -1], "--top-k"),
        (["hi", "--min-p", 1.5], "--min-p"),
        (["hi", "--repetition-penalty", 0], "--repetition-penalty"),
        (["hi", "--stop", ""], "--stop"),
        (["hi", "--ignore", "beams"], "num_beams"),
        (["hi", "--max-tokens", 0], "--max-tokens"),
    ],
)
def test_a_bad_request_is_refused(folder, monkeypatch, arguments, words):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n"))
    assert_refused(clinfer("generate", folder, *arguments), words)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", None, "tokenizer.json is missing"),
        ("tokenizer.json", b'{"model": ', "tokenizer.json is damaged"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "LFS"),
        ("config.json", b"[1", "config.json is damaged"),
        ("config.json", b'{"eos_token_id": "2"}', "eos_token_id"),
        ("config.json", b'{"n_positions": -4}', "n_positions"),
        ("chat_template.jinja", b"{% for %}", "chat_template.jinja is damaged"),
        ("model.onnx", DIGITS.read_bytes(), "no decoder"),
        ("model.onnx", decoder_model(vocabulary=200), "only 200 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_folder_is_refused(folder, name, content, words):
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    assert_refused(clinfer("generate", folder, "hi"), words)


def test_a_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert_refused(clinfer("generate", folder, "hi"), "tokenizers", "clinfer[generate]")
