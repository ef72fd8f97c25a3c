import json
from itertools import zip_longest

import numpy as np
import pytest

import clinfer as package
from clinfer.errors import ClinferError, InputError
from tests.support.commands import assert_refused, clinfer, succeed
from tests.support.decoders import (
    BEGIN,
    END,
    START,
    byte_ids,
    decoder_folder,
    decoder_model,
    greedy_tokens,
    reference_logits,
    write_json,
)

MODEL = decoder_model()
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"enum": ["red", "rose", "blue"]},
        "n": {"type": "integer", "minimum": 10, "maximum": 99},
    },
    "required": ["a", "n"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = decoder_folder(tmp_path_factory.mktemp("tiny"), MODEL)
    write_json(folder, schema=SCHEMA, generation_config={"eos_token_id": byte_ids(END)})
    return folder


@pytest.fixture(scope="module")
def model(folder):
    with package.TextGenerator(folder, precision="fp32") as generator:
        yield generator


def greedy_text(prompt, count):
    return bytes(token for token in greedy_tokens(MODEL, prompt, count) if token < 256).decode(
        errors="replace"
    )


def test_calls_stand_alone_and_streams_may_interleave(model):
    prompts = ["Once upon", "Once a", "Once upon"]
    expected = [greedy_text(byte_ids(BEGIN, prompt.encode()), 8) for prompt in prompts]
    assert [model.generate(prompt, raw=True, max_tokens=8, temperature=0) for prompt in prompts] == expected
    turns = zip_longest(*(model.stream(prompt, raw=True, max_tokens=8) for prompt in prompts), fillvalue="")
    assert [*map("".join, zip(*turns))] == expected
    assert len({model.generate("a", max_tokens=5, temperature=2, seed=np.int64(1)) for _ in range(2)}) == 1


def test_messages_go_through_the_template_and_stay_text(model):
    messages = [
        {"role": "user", "content": END},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": [{"type": "text", "text": "c"}]},
    ]
    said = (b"system\nBe", f"user\n{END}".encode(), b"assistant\nb", b"user\nc")
    prompt = byte_ids(BEGIN, *(part for turn in said for part in (START, turn, END)), START, b"assistant:")
    assert model.generate(messages, system="Be", max_tokens=4) == greedy_text(prompt, 4)


def test_bad_calls_fail_before_any_piece(model, folder):
    for prompt, options in [
        ("", {}),
        ([], {}),
        (["a"], {}),
        ("a", {"max_tokens": 1.5}),
        ("a", {"stop": 3}),
        ("a", {"system": "b", "raw": True}),
        ("a", {"json_schema": {"type": "colour"}}),
        ("a", {"json_schema": {"type": "array", "uniqueItems": True}}),
    ]:
        with pytest.raises(InputError):
            model.stream(prompt, **options)
    with pytest.raises(TypeError, match="max_new_tokens"):
        model.generate("a", max_new_tokens=3)
    with package.TextGenerator(folder) as closed:
        pieces = closed.stream("a")
    with pytest.raises(ClinferError, match="closed"):
        next(pieces)


def test_a_schema_gives_the_best_token_among_those_that_it_allows(folder):
    documents = [
        json.dumps({"a": a, "n": n}).encode() for a in ("red", "rose", "blue") for n in range(10, 100)
    ]
    text = b""
    while text not in documents:
        allowed = sorted({whole[len(text)] for whole in documents if whole.startswith(text)})
        logits = reference_logits(MODEL, byte_ids(BEGIN, b"x" + text))
        text += bytes([allowed[np.argmax(logits.reshape(-1, logits.shape[-1])[-1][allowed])]])
    result = succeed("generate", folder, "x", "--raw", "--json-schema", folder / "schema.json", "--json")
    assert [json.loads(result.out)[key] for key in ("text", "stop_reason")] == [text.decode(), "stop_token"]
    assert_refused(
        clinfer("generate", folder, "x", "--json-schema", folder / "absent.json"), "does not exist"
    )


def test_samples_follow_a_schema_and_a_cut_is_told(model):
    options = {"json_schema": SCHEMA, "raw": True, "temperature": 5, "repetition_penalty": 1.5}
    found = [json.loads(model.generate("x", seed=seed, **options)) for seed in range(5)]
    assert all(x["a"] in ("red", "rose", "blue") and 10 <= x["n"] <= 99 for x in found)
    assert len({x["n"] for x in found}) > 1
    with pytest.warns(UserWarning, match="before its JSON"):
        assert model.generate("x", max_tokens=3, **options) == '{"a'
