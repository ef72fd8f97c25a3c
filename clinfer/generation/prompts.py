"""The tokens that a model is given for each turn of a conversation."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from clinfer.errors import InputError
from clinfer.generation.template import ChatTemplate
from clinfer.generation.tokenizer import Tokenizer


class Chat:
    """Turns in the folder's template. What either side says is text, whatever tokens it spells."""

    continues_text = False

    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate, stops: Collection[int], system: str | None
    ) -> None:
        self._tokenizer, self._template = tokenizer, template
        added = tokenizer.added
        self._ending = tokenizer.special | {added[number] for number in stops if number in added}
        # Some tokenizers do not call the template's role markers special.
        markers = {text for text in added.values() if len(text.strip()) > 1 and text in template.source}
        self._guarded = self._ending | markers
        self._messages = [] if system is None else [self._message("system", system)]

    def _message(self, role: str, text: str) -> dict[str, str]:
        # A reply keeps markers such as <think>, which the template may look for.
        hidden = self._ending if role == "assistant" else self._guarded
        return {"role": role, "content": self._tokenizer.quote(text, hidden)}

    def _quoted(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._quoted(key): self._quoted(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self._quoted, value)]
        return self._tokenizer.quote(value, self._guarded) if isinstance(value, str) else value

    def tokens_for(self, prompt: str) -> list[int]:
        return self.tokens_for_messages([{"role": "user", "content": prompt}])

    def tokens_for_messages(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> list[int]:
        """The template writes the first token itself, if the model has one."""
        new = [
            self._quoted(x) | {"content": self._message(x["role"], x["content"])["content"]} for x in messages
        ]
        text = self._template.render([*self._messages, *new], **self._quoted(variables))
        return self._tokenizer.encode(text, guarded=self._guarded)

    def remember(self, prompt: str, reply: str) -> None:
        self._messages += [self._message("user", prompt), self._message("assistant", reply)]


class RunningText:
    """The model continues the text so far. Special tokens count, since the user does the framing."""

    continues_text = True

    def __init__(self, tokenizer: Tokenizer, system: str | None) -> None:
        if system is not None:
            raise InputError(
                "--system needs a chat template: the model's folder has none, or --raw was given"
            )
        self._tokenizer, self._text = tokenizer, ""

    def tokens_for(self, prompt: str) -> list[int]:
        bare, framed = (self._tokenizer.encode(self._text + prompt, is_framed=f) for f in (False, True))
        repeats_start = bare and framed[:2] == [bare[0], bare[0]] and framed[: len(bare)] != bare
        return framed[1:] if repeats_start else framed

    def remember(self, prompt: str, reply: str) -> None:
        self._text += f"{prompt}{reply}\n"
