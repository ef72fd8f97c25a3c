"""Turns texts and messages into the tokens that one model reads."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from clinfer.errors import InputError
from clinfer.generation.prompts import Chat, RunningText
from clinfer.generation.settings import Settings
from clinfer.generation.source_text import SourceText
from clinfer.generation.template import ChatTemplate
from clinfer.generation.tokenizer import Tokenizer
from clinfer.generation.tool_calls import CallFormat, Tools, find_call_format

_CHARACTERS_PER_TOKEN = 32  # more than any real text has
_USUAL_CONTEXT = 1 << 15  # tokens; a prompt within so many is always tokenized
_GAP_SPELLINGS = ("<|fim_{}|>", "<fim_{}>", "<fim-{}>")

Messages = Sequence[Mapping[str, Any]]


class Prompt(NamedTuple):
    tokens: list[int]
    is_continued: bool = False  # the reply's first token goes on from its text


def _lone_text(messages: Messages) -> str:
    if [message["role"] for message in messages] != ["user"]:
        raise InputError("messages need a chat template: the model's folder has none, or raw was given")
    return str(messages[0]["content"])


class Prompter:
    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: Settings,
        stops: Collection[int],
        context: int | None,
        vocabulary: int | None,
    ) -> None:
        self._tokenizer, self._settings, self._stops = tokenizer, settings, stops
        self._vocabulary, self._has_encoder = vocabulary, settings.has_encoder
        self._most_characters = _CHARACTERS_PER_TOKEN * max(context or 4 * _USUAL_CONTEXT, _USUAL_CONTEXT)

    @cached_property
    def template(self) -> ChatTemplate | None:
        found = self._settings.chat_template()
        return ChatTemplate(*found, self._settings.named_tokens) if found else None

    @cached_property
    def call_format(self) -> CallFormat:
        if not self.template:
            raise InputError("the model takes no tools: its folder has no chat template")
        endings = [spelling for number, spelling in self._tokenizer.added.items() if number in self._stops]
        return find_call_format(self.template, endings)

    def chat(self, system: str | None = None) -> Chat | None:
        return Chat(self._tokenizer, self.template, self._stops, system) if self.template else None

    def plain(self, system: str | None = None) -> SourceText | RunningText:
        return (SourceText if self._has_encoder else RunningText)(self._tokenizer, system)

    def _check_size(self, characters: int) -> None:
        """Before the tokenizer spends its time and memory."""
        if characters > self._most_characters:
            raise InputError(f"the prompt has {characters:,} characters, which leaves no room for a reply")

    def check_ids(self, tokens: Iterable[int], subject: str) -> None:
        if self._vocabulary and (largest := max(tokens, default=0)) >= self._vocabulary:
            raise InputError(f"{subject} has the id {largest}, and the model has {self._vocabulary:,} tokens")

    def of_tokens(self, tokens: list[int]) -> Prompt:
        self.check_ids(tokens, "the prompt")
        return Prompt(tokens, not self._has_encoder)

    def of_text(self, text: str, suffix: str = "") -> Prompt:
        """Special tokens stay text. With a `suffix`, the reply fills the gap between the two."""
        self._check_size(len(text) + len(suffix))
        tokenizer = self._tokenizer
        if not suffix:
            return Prompt(tokenizer.encode_as_text(text), not self._has_encoder)
        marks = ([form.format(part) for part in ("prefix", "suffix", "middle")] for form in _GAP_SPELLINGS)
        if not (found := next((x for x in marks if {*x} <= {*tokenizer.added.values()}), None)):
            raise InputError("the model takes no suffix: its tokenizer has no tokens for filling a gap")
        guarded = tokenizer.special | {*found}
        whole = "".join(mark + tokenizer.quote(x, guarded) for mark, x in zip(found, (text, suffix, "")))
        return Prompt([*tokenizer.frame[0], *tokenizer.encode(whole, guarded=guarded)], True)

    def of_own_framing(self, messages: Messages) -> Prompt:
        """With no template. Special tokens count."""
        text = _lone_text(messages)
        return Prompt(self.plain().tokens_for(text) if text.strip() else [], not self._has_encoder)

    def with_calls(self, messages: Messages) -> Messages:
        """Their calls of tools, as the template takes them. One that would leave them out is refused."""
        if any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
            return [*map(self.call_format.shown, messages)]
        return messages

    def of_messages(self, messages: Messages, tools: Tools | None = None, /, **variables: Any) -> Prompt:
        """Special tokens stay text. The `variables` are for the template."""
        self._check_size(len(repr(messages)))
        if unknown := [x for x in variables if not self.template or x not in self.template.source]:
            raise InputError(f"the model's chat template takes no {unknown[0]}")
        if tools:
            shown = ({key: x[key] for key in x if key != "strict"} for x in tools.functions)
            variables["tools"] = [{"type": "function", "function": function} for function in shown]
        if not any(message["content"].strip() for message in messages):
            return Prompt([])
        if chat := self.chat():
            return Prompt(chat.tokens_for_messages(messages, **variables))
        return self.of_text(_lone_text(messages))
