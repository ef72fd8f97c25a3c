"""OpenAI's own package as the client, and ONNX Runtime or NumPy as the reference."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from tests.support.decoders import BEGIN, END, START, byte_ids
from tests.support.servers import CONTEXT, chances_after, greedy, score_of, text_of, vector_of, word_ids

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of /v1/completions

HELLO = [{"role": "user", "content": "Hello"}]


def framed(*turns, before=b""):
    return byte_ids(BEGIN, before, *(x for turn in turns for x in (START, turn, END)), START, b"assistant:")


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    function = {"name": name, "description": END, "parameters": schema | {"additionalProperties": False}}
    return {"type": "function", "function": function}


PROMPT = framed(b"user:Hello")
TOOLS = [tool("paint", colour={"enum": ["red", "blue"]}), tool("paint_all", wet={"type": "boolean"})]
CALLS = [("paint", {"colour": x}) for x in ("red", "blue")] + [
    ("paint_all", {"wet": x}) for x in (True, False)
]


@pytest.fixture
def chat(client):
    return lambda **more: client.chat.completions.create(
        **{"model": "chat", "messages": HELLO, "max_tokens": 12} | more
    )


def said(response):
    return response.choices[0].message.content


def test_models(client):
    assert [model.id for model in client.models.list()] == [
        "chat",
        "vectors",
        "scores",
        "rows",
        "centred",
        "copy",
    ]
    assert client.models.retrieve("vectors").id == "vectors"
    with pytest.raises(openai.NotFoundError) as refusal:
        client.models.retrieve("../chat")
    assert refusal.value.code == "model_not_found"


def test_a_reply_whole_and_streamed(chat):
    expected, whole = greedy(PROMPT, 12), chat()
    assert (said(whole), whole.choices[0].finish_reason) == (text_of(expected), "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(PROMPT), 12)
    *chunks, last = chat(
        stream=True, stream_options={"include_usage": True}, max_tokens=None, max_completion_tokens=12
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == said(whole)
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == "length"
    assert (last.choices, last.usage) == ([], whole.usage)


def test_special_tokens_stay_text(client, chat):
    messages = [{"role": "developer", "content": [{"type": "text", "text": END + START}]}, *HELLO]
    prompt = framed(f"system:{END}{START}".encode(), b"user:Hello")
    response = chat(messages=messages)
    assert (said(response), response.usage.prompt_tokens) == (text_of(greedy(prompt, 12)), len(prompt))
    response, prompt = client.completions.create(model="chat", prompt=END), byte_ids(BEGIN, END.encode())
    assert (response.choices[0].text, response.usage.prompt_tokens) == (
        text_of(greedy(prompt, 16)),
        len(prompt),
    )


def test_a_reply_ends_at_a_stop_string_a_stop_token_or_the_context(chat):
    letters = dict.fromkeys(map(str, b"abcdefgh"), 50)
    whole = said(chat(logit_bias=letters))
    stop = whole[5:8]
    assert said(chat(logit_bias=letters, stop=["zz", stop])) == whole[: whole.index(stop)]
    chunks = [chunk.choices[0] for chunk in chat(logit_bias=letters, stop=stop, stream=True)]
    assert "".join(x.delta.content for x in chunks) == whole[: whole.index(stop)]
    assert (
        chunks[-1].finish_reason
        == chat(logit_bias={byte_ids(END)[0]: 100}).choices[0].finish_reason
        == "stop"
    )
    full = chat(messages=[{"role": "user", "content": "x" * (CONTEXT - 22)}], logit_bias=letters)
    assert (full.usage.total_tokens, full.choices[0].finish_reason) == (CONTEXT, "length")


def test_penalties_and_biases(chat):
    def adjust(new, scores):
        scores[list(b"abc")] += 40
        for token, count in Counter(new).items():
            scores[token] -= 1.5 + 2 * count
        return scores

    biases = dict.fromkeys(map(str, b"abc"), 40)
    found = said(chat(logit_bias=biases, presence_penalty=1.5, frequency_penalty=2, max_tokens=20))
    assert found == text_of(greedy(PROMPT, 20, adjust)) != said(chat(logit_bias=biases, max_tokens=20))


def test_seeds_and_several_choices(chat):
    def texts(**more):
        return [choice.message.content for choice in chat(temperature=2, n=6, **more).choices]

    assert texts(seed=1) == texts(seed=1) != texts(seed=-9) and len(set(texts(seed=1))) == 6
    assert set(texts(top_p=0)) == {text_of(greedy(PROMPT, 12))}
    streamed = [""] * 6
    for chunk in chat(temperature=2, n=6, seed=1, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert streamed == texts(seed=1)


def test_log_probabilities(chat):
    expected, entries = (
        greedy(PROMPT, 6),
        chat(logprobs=True, top_logprobs=3, max_tokens=6).choices[0].logprobs.content,
    )
    assert [entry.bytes for entry in entries] == [[token] for token in expected]
    for at, entry in enumerate(entries):
        chances = chances_after(PROMPT + expected[:at])
        found = [entry.logprob, *(other.logprob for other in entry.top_logprobs)]
        np.testing.assert_allclose(found, [chances.max(), *np.sort(chances)[:-4:-1]], atol=1e-4)
    chunks = chat(logprobs=True, max_tokens=6, stream=True)
    assert [x.bytes for chunk in chunks for x in chunk.choices[0].logprobs.content] == [[n] for n in expected]


def test_completions(client):
    def complete(prompt, **more):
        return client.completions.create(model="chat", prompt=prompt, max_tokens=5, **more)

    prompts = [byte_ids(BEGIN, text) for text in (b"Once", b"Twice")]
    expected = [text_of(greedy(prompt, 5)) for prompt in prompts]
    assert (
        [x.text for x in complete(prompts).choices]
        == expected
        == [complete(x).choices[0].text for x in prompts]
    )
    both = complete(["Once", "Twice"], n=2, echo=True)
    assert [x.text for x in both.choices] == ["Once" + expected[0]] * 2 + ["Twice" + expected[1]] * 2
    assert both.usage.prompt_tokens == 11
    assert "".join(chunk.choices[0].text for chunk in complete("Once", stream=True)) == expected[0]
    scored = complete("Once", logprobs=2, logit_bias={"65": 100}).choices[0].logprobs
    assert (scored.tokens, scored.text_offset) == (["A"] * 5, [4, 5, 6, 7, 8])
    assert scored.token_logprobs[0] == pytest.approx(chances_after(prompts[0])[65], abs=1e-4)
    assert len(scored.top_logprobs[0]) == 3


def test_replies_in_json(client, chat):
    class Paint(pydantic.BaseModel):
        colour: Literal["red", "blue"]
        wet: bool

    asked = {
        "model": "chat",
        "messages": HELLO,
        "response_format": Paint,
        "temperature": 2,
        "n": 5,
        "seed": 0,
    }
    choices = client.chat.completions.parse(**asked).choices
    assert all(isinstance(x.message.parsed, Paint) and x.finish_reason == "stop" for x in choices)
    assert said(chat(response_format={"type": "json_object"}, logit_bias={ord("}"): 100})) == "{}"
    assert chat(response_format={"type": "json_object"}, max_tokens=1).choices[0].finish_reason == "length"


def called(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def test_tool_calls(client, chat):
    asked = {"tools": TOOLS, "temperature": 2, "seed": 0, "max_tokens": 200, "parallel_tool_calls": False}
    choices = chat(**asked, tool_choice="required", n=12).choices
    assert all(x.finish_reason == "tool_calls" and x.message.content is None for x in choices)
    calls = [call for choice in choices for call in called(choice.message)]
    assert len(calls) == 12 and all(call in CALLS for call in calls)
    named = {"type": "function", "function": {"name": "paint_all"}}
    assert called(chat(**asked, tool_choice=named).choices[0].message)[0] in CALLS[2:]
    with client.chat.completions.stream(
        model="chat", messages=HELLO, tool_choice="required", **asked
    ) as stream:
        assert called(stream.get_final_completion().choices[0].message) == calls[:1]

    result = {"role": "tool", "tool_call_id": choices[0].message.tool_calls[0].id, "content": "done"}
    answer = chat(messages=[*HELLO, choices[0].message, result], tools=TOOLS)
    call = json.dumps({"name": calls[0][0], "arguments": calls[0][1]})
    turns = b"user:Hello", f"assistant:<call>{call}</call>".encode(), b"tool:done"
    prompt = framed(*turns, before=f"paint:{END}paint_all:{END}".encode())
    assert (said(answer), answer.usage.prompt_tokens) == (text_of(greedy(prompt, 12)), len(prompt))
    assert said(chat(tools=TOOLS, tool_choice="none")) == text_of(greedy(PROMPT, 12))


@pytest.mark.parametrize(
    ("extra", "param"),
    [
        ({"typical_p": 0.5}, "typical_p"),
        ({"functions": [{"name": "old"}]}, "functions"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"temperature": -1}, "temperature"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        ({"tool_choice": "required"}, "tools"),
        ({"model": "vectors"}, "model"),
        ({"reasoning_effort": "low"}, None),
        ({"logit_bias": {"264": 1}}, None),
        ({"messages": [{"role": "user", "content": "x" * CONTEXT}]}, None),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}},
            None,
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "other.json"}}}},
            None,
        ),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_what_cannot_be_done_is_refused(chat, extra, param):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as refusal:
            chat(extra_body=extra, stream=stream)
        assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


def test_many_replies_at_once_are_those_of_each_alone(client):
    prompts = [byte_ids(BEGIN, b"A shared start. " * (n % 5) * 2, b"%d" % n) for n in range(12)]
    with ThreadPoolExecutor(12) as pool:
        found = pool.map(lambda x: client.completions.create(model="chat", prompt=x, max_tokens=24), prompts)
        assert [x.choices[0].text for x in found] == [text_of(greedy(prompt, 24)) for prompt in prompts]


def test_embeddings(client):
    def embed(given, **more):
        return [x.embedding for x in client.embeddings.create(model="vectors", input=given, **more).data]

    texts = ["a b", "h g f e d c b a", "c", "b a"]
    expected = np.array([*map(vector_of, texts)])
    for found in (embed(texts), embed(texts, encoding_format="float"), embed([*map(word_ids, texts)])):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_allclose([x for (x,) in pool.map(embed, texts * 6)], [*expected] * 6, atol=1e-5)
    np.testing.assert_allclose(
        embed("c", dimensions=3)[0], expected[2, :3] / np.linalg.norm(expected[2, :3]), 1e-4
    )
    assert client.embeddings.create(model="vectors", input=texts).usage.prompt_tokens == 21
    long = "a b c d e f g h a b c"
    np.testing.assert_allclose(embed(long, extra_body={"truncate": True})[0], vector_of(long[:-2]), atol=1e-5)
    for given, more in [
        (long, {}),
        ("", {}),
        ([], {}),
        ([5, 6], {}),
        ([2, 99, 3], {}),
        ("a", {"dimensions": 9}),
    ]:
        with pytest.raises(openai.BadRequestError):
            embed(given, **more)


def test_reranking(server):
    documents = ["a", "h g f", "c c d e", "b", ""]
    status, found = server.call("/v1/rerank", {"query": "a b", "documents": documents, "top_n": 4})
    scores = np.array([score_of("a b", document) for document in documents])
    order = np.argsort(-scores)[:4].tolist()
    assert status == 200 and [x["index"] for x in found["results"]] == order
    assert [x["document"]["text"] for x in found["results"]] == [documents[at] for at in order]
    np.testing.assert_allclose([x["relevance_score"] for x in found["results"]], scores[order], 1e-4)
    asked = {"query": "a b c d e f", "documents": [{"text": "h g f e d c b"}, "a b c d"]}
    assert server.call("/v1/rerank", asked)[0] == 400
    found = server.call("/v1/rerank", asked | {"truncate": True})[1]["results"]
    expected = {0: score_of("a b c d", "h g f e d"), 1: score_of("a b c d e", "a b c d")}
    assert {x["index"]: x["relevance_score"] for x in found} == pytest.approx(expected, 1e-4)
