"""Calls of tools. Their spelling is learned from the chat template, by having it write some."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from clinfer.errors import InputError, ModelError
from clinfer.generation.json_schema import Guide, Schema, SchemaGuide, lark_rule
from clinfer.generation.stop_strings import StopStrings
from clinfer.generation.template import ChatTemplate
from clinfer.generation.tokenizer import TextStream, Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_NAME, _SAID, _ARGUMENTS = "probe_name", "probe words", {"probe_key": "probe_value"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key"}}}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A tool", "parameters": _PARAMETERS}}
_CALL = rf'{_NAME}(.*?)\{{\s*"probe_key":\s*"probe_value"\s*\}}'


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
    """`opening`, a name, `middle` and JSON; further calls, each after `separator`; then `closing`."""

    opening: str
    middle: str
    closing: str
    takes_text: bool  # the template wants a call's arguments as JSON, and not as a mapping
    separator: str | None = None  # None if a reply has room for one call only

    def shown(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """As the template wants it."""
        if not (self.takes_text and message.get("tool_calls")):
            return message
        calls = [
            {**call, "function": {**call["function"], "arguments": _text(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
        return {**message, "tool_calls": calls}


def _text(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False)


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
    for arguments in (_ARGUMENTS, _text(_ARGUMENTS)):
        one, two = (_written_calls(template, endings, count, arguments) for count in (1, 2))
        if found := re.fullmatch(f"(.+?){_CALL}(.*)", one, re.DOTALL):
            form = CallFormat(found[1], found[2], found[3], isinstance(arguments, str))
            several = re.match(f".+?{_CALL}(.+?){_CALL}", two, re.DOTALL)
            return replace(form, separator=several[2]) if several else form
    raise InputError("the model takes no tools: its chat template writes no calls with JSON arguments")


class CallReader:
    """Parts a reply's text from the calls that follow it."""

    def __init__(self, form: CallFormat, names: Collection[str], tokenizer: Tokenizer) -> None:
        self._form, self._names = form, names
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
        rest, lead = self.written, self._form.opening
        names, middle = "|".join(map(re.escape, self._names)), re.escape(self._form.middle)
        while lead and (found := re.match(f"{re.escape(lead)}({names}){middle}(?={{|$)", rest)):
            rest, end = rest[found.end() :], None
            with suppress(ValueError, RecursionError):
                end = json.JSONDecoder().raw_decode(rest)[1]
            calls.append(Call(found[1], rest[:end]))
            rest, lead = rest[end:] if end else "", self._form.separator or ""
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


def guide_calls(
    form: CallFormat, tools: Tools, schema: Schema | None, guides: SchemaGuide, tokenizer: Tokenizer
) -> tuple[Guide, CallReader]:
    """A call names a tool, and its arguments follow that tool's schema. Other replies follow `schema`."""
    functions = [x for x in tools.functions if tools.chosen in (None, x["name"])]
    if not functions:
        raise InputError(f"tool_choice names {tools.chosen!r:.80}, which is not among the tools")
    specials = {text: n for n, text in tokenizer.added.items() if guides.words.is_special_token(n)}
    pattern = f"({'|'.join(map(re.escape, sorted(specials, key=len, reverse=True))) or '(?!)'})"

    def spelled(text: str) -> str:
        parts = filter(None, re.split(pattern, text))
        return " ".join(f"<[{specials[part]}]>" if part in specials else _text(part) for part in parts)

    def arguments(function: Mapping[str, Any]) -> Schema:
        wanted = {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}
        if wanted["type"] != "object":
            raise InputError(f"the parameters of {function['name']} must have the type object")
        try:
            guides.guide(wanted)
        except InputError as error:
            if function.get("strict"):
                raise InputError(f"in the parameters of {function['name']}, {error}") from None
            return {"type": "object"}
        return wanted

    allows_several = tools.allows_several and not tools.chosen and form.separator
    further = f"({spelled(form.separator or '')} call)*" if allows_several else ""
    may_answer = schema is not None and not tools.is_required
    calls = (f"{_text(x['name'])} {spelled(form.middle)} tool{n}" for n, x in enumerate(functions))
    rules = [
        f"start: calls {'| answer' if may_answer else ''}",
        f"calls: {spelled(form.opening)} call {further} {spelled(form.closing)}",
        f"call: {' | '.join(calls)}",
        *(lark_rule(f"tool{n}", arguments(function)) for n, function in enumerate(functions)),
        *([] if schema is None else [lark_rule("answer", schema)]),
    ]
    matcher, names = guides.matcher("\n".join(rules)), [function["name"] for function in functions]
    readers = [CallReader(form, names, tokenizer) for _ in range(2)]
    if tools.is_required or may_answer:
        return Guide(matcher), readers[0]
    return _WaitingGuide(matcher, guides.words, readers[1], tokenizer), readers[0]
