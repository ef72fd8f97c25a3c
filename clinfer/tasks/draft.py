"""A reply while it is written. Tokens are pushed into it, and it gives their text."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from clinfer.generation.continuation import Continuation, Drawn
from clinfer.generation.json_schema import Guide
from clinfer.generation.stop_strings import StopStrings
from clinfer.generation.tokenizer import TextStream
from clinfer.generation.tool_calls import Call, CallReader


class Piece(NamedTuple):
    text: str
    drawn: list[Drawn]  # without the stop token
    stop_reason: str | None = None  # in the last piece: stop_token, stop_string, max_tokens or context
    calls: Sequence[Call] = ()  # likewise


@dataclass(eq=False)
class Draft:
    continuation: Continuation
    prepare: Callable[[], None]  # the work on the device that must come before its first step
    prompt_tokens: int
    limit: str  # the reason to stop at the continuation's end
    stop_tokens: Collection[int]
    stop_strings: StopStrings
    stream: TextStream
    guide: Guide | None
    reader: CallReader | None
    tokens: list[int] = field(default_factory=list)

    def _shown(self, token: int) -> str:
        text, special = self.stream.add(token), self.stream.tokenizer.special_spelling(token)
        if self.reader:
            text, special = self.reader.add(text, special), ""
        return self.stop_strings.add(text, special)

    def add(self, drawn: Sequence[Drawn], is_last: bool = False) -> Piece:
        """Once a piece has a `stop_reason`, the continuation is of no further use."""
        text, kept = "", list[Drawn]()
        for each in drawn:
            if each.token in self.stop_tokens:
                return self._ended(text, kept, "stop_token")
            kept.append(each)
            self.tokens.append(each.token)
            text += self._shown(each.token)
            if self.stop_strings.is_met:
                return Piece(text, kept, "stop_string")
        if not is_last:
            return Piece(text, kept)
        is_complete = self.guide and self.guide.is_complete_after(self.tokens)
        return self._ended(text, kept, "stop_token" if is_complete else self.limit)

    def take(self) -> Piece:
        """What the continuation has gained."""
        return self.add(self.continuation.take(), self.continuation.is_done)

    def _ended(self, text: str, drawn: list[Drawn], reason: str) -> Piece:
        rest, calls = self.reader.finish(self.stream.finish()) if self.reader else (self.stream.finish(), [])
        text += self.stop_strings.finish(rest)
        return Piece(text, drawn, "stop_string" if self.stop_strings.is_met else reason, calls)
