"""Prompts in, replies out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from clinfer.engine.decoder import find_decoder
from clinfer.engine.generation import Generator, Sampling
from clinfer.engine.model import Model
from clinfer.errors import InputError, ModelError
from clinfer.tools.generate.prompts import Chat, RunningText
from clinfer.tools.generate.rates import Rates
from clinfer.tools.generate.settings import Settings
from clinfer.tools.generate.template import ChatTemplate
from clinfer.tools.generate.tokenizer import TextStream, Tokenizer
from clinfer.tools.model_folder import beside
from clinfer.tools.tables import longest_text, vocabulary

_MOST_WITHOUT_CONTEXT = 4096  # new tokens, when nothing else would end a reply that rambles


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[int]  # without the stop token
    stop_reason: str  # stop_token, max_tokens, context or interrupted
    prompt_tokens: int  # of the whole conversation so far
    prompt_tokens_per_s: float | None
    tokens_per_s: float | None


class Conversation:
    def __init__(
        self, session: Model, model: Path, settings: Settings, system: str | None, raw: bool
    ) -> None:
        graph = session.outline
        decoder = find_decoder(graph)
        self._session, self._settings = session, settings
        self._tokenizer = tokenizer = Tokenizer(beside(model, "tokenizer.json"))
        named = settings.named_tokens
        spelled = (tokenizer.id_of(named.get(key)) for key in ("eos_token", "eot_token"))
        self._stops = settings.stop_ids | {number for number in spelled if number is not None}
        self._prompts: Chat | RunningText
        if found := (not raw and settings.chat_template()):
            self._prompts = Chat(tokenizer, ChatTemplate(*found, named), self._stops, system)
        else:
            self._prompts = RunningText(tokenizer, system)
        self.context_length = longest_text(graph, decoder, settings.context_length)
        self._vocabulary, self._has_cache = vocabulary(graph, decoder), bool(decoder.caches)
        self._generator = Generator(session, decoder)
        self._read: list[int] = []  # the tokens in the model's cache
        self._turns = 0

    def _tokens_for(self, prompt: str) -> list[int]:
        tokens = self._prompts.tokens_for(prompt) if prompt.strip() else []
        if not tokens:
            raise InputError("the prompt is empty")
        if self._vocabulary and max(tokens) >= self._vocabulary:
            raise ModelError(
                f"the tokenizer gives the id {max(tokens)}, and the model has only {self._vocabulary:,} "
                "tokens: they do not belong together"
            )
        if self.context_length and len(tokens) >= self.context_length:
            raise InputError(
                f"the {'conversation' if self._turns else 'prompt'} has {len(tokens):,} tokens, "
                f"which leaves no room for a reply in the model's context of {self.context_length:,}"
            )
        return tokens

    def _unread(self, tokens: Sequence[int]) -> int:
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(tokens[:-1], self._read)))
        return len(tokens) - shared * self._has_cache

    def reply(
        self, prompt: str, sampling: Sampling, max_tokens: int | None, write: Callable[[str], None]
    ) -> Reply:
        """Gives `write` the text as it comes. Ctrl-C ends the reply where it is."""
        tokens = self._tokens_for(prompt)
        room = self.context_length and self.context_length - len(tokens)
        most = max_tokens or self._settings.max_new_tokens or room or _MOST_WITHOUT_CONTEXT
        is_cut = bool(room and room <= most and room != max_tokens)
        reason, most = "context" if is_cut else "max_tokens", min(most, room or most)
        stream = TextStream(self._tokenizer, tokens if self._prompts.continues_text else ())
        rates = Rates(self._session.timings, self._unread(tokens))
        sampling = replace(sampling, seed=sampling.seed + self._turns)
        new, pieces = [], []
        try:
            for token in rates.timed(self._generator.generate(tokens, sampling, most)):
                if token in self._stops:
                    reason = "stop_token"
                    break
                new.append(token)
                pieces.append(stream.add(token))
                write(pieces[-1])
            pieces.append(stream.finish())
            write(pieces[-1])
        except KeyboardInterrupt:
            reason = "interrupted"
        text = "".join(pieces)
        self._prompts.remember(prompt, text)
        self._read = [] if reason == "interrupted" else tokens + (new if reason == "stop_token" else new[:-1])
        self._turns += 1
        return Reply(text, new, reason, len(tokens), rates.prompt_tokens_per_s, rates.tokens_per_s)
