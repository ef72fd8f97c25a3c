"""Calls of tools. Their spelling is learned from the chat template, by having it write some."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from clinfer.errors import InputError, ModelError
from clinfer.generation.json_schema import Guide, Schema, SchemaGuide, check_size, lark_rule
from clinfer.generation.stop_strings import StopStrings
from clinfer.generation.template import ChatTemplate
from clinfer.generation.tokenizer import TextStream, Tokenizer
from clinfer.generation.tool_arguments import (
    NUMBERS,
    TEXTS,
    AsJson,
    KeyByKey,
    Parameters,
    Speller,
    json_text,
    loosened,
)

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_LARGEST_GRAMMAR = 4 << 20  # characters
_NAME, _SAID = "probe_name", "probe words"
_PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": ""} for key in TEXTS}}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A tool", "parameters": _PARAMETERS}}
_JSON = r"\s*".join(map(re.escape, re.findall(r'"\w+"|\S', json_text(TEXTS))))


class Call(NamedTuple):
    name: str
    arguments: str  # JSON, unless the reply was cut short


@dataclass(frozen=True)
class Tools:
    functions: Sequence[Mapping[str, Any]]  # each with a name, and perhaps a description and parameters
    is_required: bool = False  # the reply must be a call
    chosen: str | None = None  # the only one that may be called
    allows_several: bool = True


@dataclass(frozen=True)
class CallFormat:
    """`opening`, a name and `arguments`; further calls, each after `separator`; then `closing`."""

    opening: str
    arguments: AsJson | KeyByKey
    closing: str
    takes_text: bool  # the template wants a call's arguments as JSON, and not as a mapping
    separator: str  # empty if a reply has room for one call only

    def shown(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """As the template wants it."""
        if not (self.takes_text and message.get("tool_calls")):
            return message
        calls = [
            {**call, "function": {**call["function"], "arguments": json_text(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
        return {**message, "tool_calls": calls}


def _written_calls(template: ChatTemplate, endings: Collection[str], count: int, arguments: Any) -> str:
    """What the model would write itself. Empty if the template refuses."""
    question = {"role": "user", "content": "A question"}

    def after_question(**reply: Any) -> str:
        messages = [question, {"role": "assistant", **reply}]
        return template.render(messages, tools=[_TOOL], add_generation_prompt=False)

    function = {"name": _NAME, "arguments": arguments}
    calls = [{"id": f"call0000{n}", "type": "function", "function": function} for n in range(count)]
    with suppress(ModelError):
        whole = after_question(content="", tool_calls=calls)
        starts = after_question(content=_SAID).partition(_SAID)[0], template.render([question], tools=[_TOOL])
        text = next((whole.removeprefix(start) for start in starts if whole.startswith(start)), "")
        return text[: min((text.index(end) for end in endings if end in text), default=None)].strip()
    return ""


def find_call_format(template: ChatTemplate, endings: Collection[str]) -> CallFormat:
    """`endings` spell the stop tokens."""
    write = partial(_written_calls, template, endings)
    takes_text = not re.search(r"(?<!')probe_key", write(1, TEXTS))  # it fails, or writes Python's dict
    probe = json_text(TEXTS) if takes_text else TEXTS
    opening, _, rest = write(1, probe).partition(_NAME)
    learned: tuple[AsJson | KeyByKey, str] | None
    if found := re.fullmatch(f"(.*?){_JSON}(.*)", rest, re.DOTALL):
        learned = AsJson(found[1]), found[2]
    else:
        numbers, nothing = (write(1, arguments).partition(_NAME)[2] for arguments in (NUMBERS, {}))
        learned = KeyByKey.learned(numbers, rest, nothing)
    if not (learned and opening) or _NAME in rest:
        raise InputError("the model takes no tools: its chat template writes no calls that can be read")
    arguments, closing = learned
    first, two = opening + _NAME + rest.removesuffix(closing), write(2, probe)
    separator = two.removeprefix(first).partition(_NAME)[0] if two.count(_NAME) == 2 else ""
    return CallFormat(opening, arguments, closing, takes_text, separator if two.startswith(first) else "")


class CallReader:
    """Parts a reply's text from the calls that follow it."""

    def __init__(self, form: CallFormat, schemas: Mapping[str, Parameters], tokenizer: Tokenizer) -> None:
        self._form, self._schemas = form, schemas
        tokens = (n for n, spelling in tokenizer.added.items() if form.opening.startswith(spelling))
        self.token = max(tokens, key=lambda n: len(tokenizer.added[n]), default=None)
        self.mark = form.opening.split()[0] if self.token is None else tokenizer.added[self.token]
        # A call that is bare JSON is one only at the reply's start.
        self._must_lead = self.token is None and self.mark[0] in "{["
        self._watch, self._spelled = StopStrings([self.mark], are_shown=False), ""
        self._is_prose = False

    @property
    def written(self) -> str:
        """The calls so far, from the `mark` on."""
        return self._spelled[self._spelled.index(self.mark) :] if self._watch.is_met else ""

    def add(self, text: str, special: str = "") -> str:
        """The part that is the reply's own text."""
        if self._is_prose:
            return text
        self._spelled += text + special
        if self._watch.is_met:
            return ""
        if self._must_lead and not self.mark.startswith(self._spelled.lstrip()[: len(self.mark)]):
            self._is_prose = True
            return self._watch.finish("") + text
        return self._watch.add(text, special)

    def finish(self, text: str) -> tuple[str, list[Call]]:
        """The rest of the text, and the calls."""
        text, calls = self.add(text), list[Call]()
        form, rest, lead = self._form, self.written, self._form.opening
        while lead and (
            name := max((x for x in self._schemas if rest.startswith(lead + x)), key=len, default="")
        ):
            followers = form.closing, form.separator or form.closing
            arguments, rest = form.arguments.read(rest[len(lead + name) :], self._schemas[name], followers)
            calls.append(Call(name, arguments))
            lead = form.separator
        return text + ("" if calls else self.written or self._watch.finish("")), calls


class _WaitingGuide(Guide):
    """Leaves the model free until it starts a call."""

    def __init__(
        self, matcher: "LLMatcher", words: "LLTokenizer", reader: CallReader, own: Tokenizer
    ) -> None:
        super().__init__(matcher)
        self._words, self._reader, self._stream = words, reader, TextStream(own)
        self.is_binding = self._has_looked = False

    def _follow(self, token: int) -> None:
        if self.is_binding:
            super()._follow(token)
        elif not self._has_looked:
            reader = self._reader
            reader.add(self._stream.add(token), self._stream.tokenizer.special_spelling(token))
            if written := reader.written:
                first = [] if reader.token is None else [reader.token]
                tokens = first + self._words.greedy_tokenize(written[len(reader.mark) if first else 0 :])
                self._has_looked = True
                self.is_binding = self._matcher.try_consume_tokens(tokens) == len(tokens)


def _parameters(function: Mapping[str, Any]) -> Parameters:
    schema = {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}
    if schema["type"] != "object":
        raise InputError(f"the parameters of {function['name']} must have the type object")
    check_size(schema)
    return schema


def guide_calls(
    form: CallFormat, tools: Tools, schema: Schema | None, guides: SchemaGuide, tokenizer: Tokenizer
) -> tuple[Guide, CallReader]:
    """A call names a tool, and its arguments follow that tool's schema. Other replies follow `schema`."""
    functions = [x for x in tools.functions if tools.chosen in (None, x["name"])]
    if not functions:
        raise InputError(f"tool_choice names {tools.chosen!r:.80}, which is not among the tools")
    spelled = Speller({text: n for n, text in tokenizer.added.items() if guides.words.is_special_token(n)})
    schemas = {function["name"]: _parameters(function) for function in functions}
    strict = {function["name"] for function in functions if function.get("strict")}
    allows_several = tools.allows_several and not tools.chosen and form.separator
    further = f"({spelled(form.separator)} call)*" if allows_several else ""
    may_answer = schema is not None and not tools.is_required

    def compiled(names: Collection[str]) -> "LLMatcher":
        rules = [
            f"start: calls {'| answer' if may_answer else ''}",
            f"calls: {spelled(form.opening)} call {further} {spelled(form.closing)}",
            f"call: {' | '.join(f'{spelled(name)} tool{n}' for n, name in enumerate(names))}",
            *([] if schema is None else [lark_rule("answer", schema)]),
        ]
        size = 0
        for n, name in enumerate(names):
            for rule in form.arguments.rules(f"tool{n}", schemas[name], spelled, name in strict):
                rules.append(rule)
                if (size := size + len(rule)) > _LARGEST_GRAMMAR:
                    raise InputError("the tools' schemas are too large")
        return guides.matcher("\n".join(rules))

    try:
        matcher = compiled(schemas)
    except InputError:
        for name in schemas.keys() - strict:
            try:
                compiled([name])
            except InputError:
                schemas[name] = loosened(schemas[name])
        matcher = compiled(schemas)
    readers = [CallReader(form, schemas, tokenizer) for _ in range(2)]
    if tools.is_required or may_answer:
        return Guide(matcher), readers[0]
    return _WaitingGuide(matcher, guides.words, readers[1], tokenizer), readers[0]
