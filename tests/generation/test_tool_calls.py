"""The spelling of calls is learned from templates in the styles of several families of models."""

import json
from itertools import combinations
from pathlib import Path

import pytest

from clinfer.errors import InputError
from clinfer.generation.json_schema import SchemaGuide
from clinfer.generation.settings import Settings
from clinfer.generation.template import ChatTemplate
from clinfer.generation.tokenizer import TextStream, Tokenizer
from clinfer.generation.tool_calls import Tools, find_call_format, guide_calls
from clinfer.tasks.prompter import Prompter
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

CALLS = [("add", {"n": 1}), ("add_up", {"n": 22})]
SCHEMA = {"properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
TOOLS = [{"name": name, "parameters": SCHEMA} for name, _ in CALLS]
# What each writes for the calls `c` of a message, and what a model then says for CALLS.
STYLES = {
    "tags": (
        "{% for f in c %}{{ '' if loop.first else '\\n' }}<call>\n{{ f | tojson }}\n</call>{% endfor %}",
        '<call>\n{"name": "add", "arguments": {"n": 1}}\n</call>\n'
        '<call>\n{"name": "add_up", "arguments": {"n": 22}}\n</call>',
    ),
    "bare": (
        "{{ raise_exception('one only') if c[1] }}"
        "{{ {'name': c[0].name, 'parameters': c[0].arguments} | tojson }}",
        '{"name": "add", "parameters": {"n": 1}}',
    ),
    "list": (
        "<s>{{ c | tojson }}",
        '<s>[{"name": "add", "arguments": {"n": 1}}, {"name": "add_up", "arguments": {"n": 22}}]',
    ),
    "keys": (
        "{% for f in c %}<call {{ f.name }}>\n{% for k, v in f.arguments.items() %}"
        "<key {{ k }}>{{ v }}</key>\n{% endfor %}</call>{% endfor %}",
        "<call add>\n<key n>1</key>\n</call><call add_up>\n<key n>22</key>\n</call>",
    ),
    "tokens": (
        "{% for f in c %}<s>{{ f.name }}{% for k, v in f.arguments.items() %}"
        "<s>{{ k }}={{ v }}<|im_start|>{% endfor %}.{% endfor %}",
        "<s>add<s>n=1<|im_start|>.<s>add_up<s>n=22<|im_start|>.",
    ),
    "keywords": (
        "<s>[{% for f in c %}{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson }}"
        "{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]",
        "<s>[add(n=1), add_up(n=22)]",
    ),
    "texts": (
        "{% for f in c %}{{ '<s>' + f.name + '<|im_start|>' + f.arguments }}{% endfor %}",
        '<s>add<|im_start|>{"n": 1}<s>add_up<|im_start|>{"n": 22}',
    ),
}


def template(calls):
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role + ':' + m.content }}{% if m.tool_calls %}"
        "{% set c = m.tool_calls | map(attribute='function') | list %}" + calls + "{% endif %}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )
    return ChatTemplate(source, Path("template"), {})


@pytest.fixture
def follow(tmp_path):
    write_json(tmp_path, tokenizer=byte_tokenizer())
    tokenizer, guides = (
        Tokenizer(tmp_path / "tokenizer.json"),
        SchemaGuide(tmp_path / "tokenizer.json", byte_ids(END)),
    )

    def follow(style, said, tools=Tools(TOOLS), schema=None):  # noqa: B008
        """The text and the calls, or None if the guide forbids a token."""
        form = find_call_format(template(STYLES[style][0]), [END])
        (guide, reader), text, tokens = (
            guide_calls(form, tools, schema, guides, tokenizer),
            "",
            tokenizer.encode(said),
        )
        stream = TextStream(tokenizer)
        for at, token in enumerate(tokens):
            if guide.is_complete_after(tokens[:at]) or (
                (bits := guide.allowed()) and not bits[token // 8] >> token % 8 & 1
            ):
                return None
            text += reader.add(stream.add(token), tokenizer.special_spelling(token))
        rest, calls = reader.finish("")
        return text + rest, [tuple(call) for call in calls]

    return follow


@pytest.mark.parametrize("style", STYLES)
def test_calls_are_guided_and_read(follow, style):
    said = STYLES[style][1]
    calls = [(name, json.dumps(arguments)) for name, arguments in CALLS[: said.count("add")]]
    assert follow(style, said) == follow(style, said, Tools(TOOLS, is_required=True)) == ("", calls)
    assert follow(style, f"Wait. {said}") == ((f"Wait. {said}", []) if style == "bare" else ("Wait. ", calls))
    assert follow(style, said[: said.index("1")]) in [("", [("add", cut)]) for cut in ('{"n": ', "{")]
    for prose in ("No call <ca", '{"na', '{"other": 1}'):
        assert follow(style, prose) == (prose, [])
    assert follow(style, "No call", Tools(TOOLS, is_required=True)) is None
    assert follow(style, said.replace("add", "sub")) is follow(style, said.replace("1", "true")) is None
    assert (follow(style, said, Tools(TOOLS, allows_several=False)) is None) == (len(calls) > 1)
    assert follow(style, said, schema={"const": 5}) == ("", calls)
    assert (
        follow(style, "5", schema={"const": 5}) == ("5", [])
        and follow(style, "6", schema={"const": 5}) is None
    )


@pytest.mark.parametrize("style", ["tags", "keys", "tokens", "keywords"])
def test_what_a_template_writes_is_read_back(follow, style):
    kinds = {
        "t": {"type": "string"},
        "to": {"type": "string", "enum": ["a", "ab"]},
        "l": {"$ref": "#/$defs/l"},
    }
    schema = {"properties": kinds, "$defs": {"l": {"type": "array"}}}
    tools, values = (
        Tools([{"name": "add", "parameters": schema}]),
        {"t": '1\n"é" </k', "to": "ab", "l": [1, 2]},
    )
    for keys in (keys for count in range(4) for keys in combinations(values, count)):
        function = {"name": "add", "arguments": {key: values[key] for key in keys}}
        message = {"role": "", "content": "", "tool_calls": [{"function": function}] * 2}
        said = template(STYLES[style][0]).render([message]).partition(":")[2].partition(END)[0]
        text, calls = follow(style, said, tools)
        assert (text, [json.loads(x) for _, x in calls]) == ("", [function["arguments"]] * 2)
        assert "to" not in keys or follow(style, said.replace("ab", "b"), tools) is None


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(follow):
    loose = {"name": "add", "parameters": {"properties": {"n": {"uniqueItems": True}}}}
    assert follow("bare", STYLES["bare"][1], Tools([loose])) == ("", [("add", '{"n": 1}')])
    with pytest.raises(InputError, match="uniqueItems"):
        follow("bare", "", Tools([loose | {"strict": True}]))


def test_a_template_without_calls_is_refused():
    with pytest.raises(InputError, match="takes no tools"):
        find_call_format(ChatTemplate(TEMPLATE, Path("template"), {}), [END])


def test_earlier_calls_take_the_form_that_the_template_wants(tmp_path):
    def shown(source):
        write_json(tmp_path, tokenizer=byte_tokenizer(), tokenizer_config={"chat_template": source})
        tokenizer, settings = Tokenizer(tmp_path / "tokenizer.json"), Settings(tmp_path / "model.onnx")
        calls = [{"function": {"name": "add", "arguments": {"n": 1}}}]
        prompter = Prompter(tokenizer, settings, byte_ids(END), None, None)
        (message,) = prompter.with_calls([{"role": "assistant", "content": "", "tool_calls": calls}])
        return message["tool_calls"][0]["function"]["arguments"]

    assert [shown(template(STYLES[x][0]).source) for x in ("tags", "texts")] == [{"n": 1}, '{"n": 1}']
    with pytest.raises(InputError, match="takes no tools"):
        shown(TEMPLATE)


def test_a_tokens_bytes(tmp_path):
    write_json(tmp_path, letters=byte_tokenizer(), pieces=piece_tokenizer())
    letters, pieces = (Tokenizer(tmp_path / f"{name}.json") for name in ("letters", "pieces"))
    for tokenizer in (letters, pieces):
        assert b"".join(map(tokenizer.bytes_of, range(257))) == bytes(range(256)) + START.encode()
    assert (pieces.bytes_of(pieces.id_of("▁a")), letters.bytes_of(263)) == (b" a", b"")


def test_a_suffix_makes_a_gap_to_fill(tmp_path):
    spec, marks = byte_tokenizer(), [f"<|fim_{part}|>" for part in ("prefix", "suffix", "middle")]
    spec["added_tokens"] += [
        spec["added_tokens"][0] | {"id": 259 + n, "content": mark, "special": False}
        for n, mark in enumerate(marks)
    ]
    write_json(tmp_path, tokenizer=spec)
    prompter = Prompter(
        Tokenizer(tmp_path / "tokenizer.json"), Settings(tmp_path / "model.onnx"), (), None, None
    )
    assert prompter.of_text("a", marks[2]).tokens == [*byte_ids(BEGIN), 259, 97, 260, *marks[2].encode(), 261]
