"""Prompts in, replies out."""

import math
from collections.abc import Callable, Mapping, Sequence
from collections.abc import Generator as Yielding
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clinfer.errors import InputError, ModelError
from clinfer.files.model_folder import beside
from clinfer.generation.beams import Beams
from clinfer.generation.encoder_decoder import EncoderDecoder
from clinfer.generation.generator import Generator
from clinfer.generation.json_schema import Generate, Schema, SchemaGuide, guided
from clinfer.generation.length_switches import LengthSwitches
from clinfer.generation.opening import LanguageModel
from clinfer.generation.prompts import Chat, RunningText
from clinfer.generation.sampling import Sampling
from clinfer.generation.search import Search
from clinfer.generation.settings import Settings
from clinfer.generation.source_generator import SourceGenerator
from clinfer.generation.source_text import SourceText, TidyStream, open_tokenizer, tidies_spaces
from clinfer.generation.stop_strings import StopStrings
from clinfer.generation.tables import longest_text, vocabulary
from clinfer.generation.template import ChatTemplate
from clinfer.generation.tokenizer import TextStream
from clinfer.tasks.rates import Rates

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MOST_WITHOUT_CONTEXT = 4096  # new tokens, when nothing else would end a reply that rambles


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[int]  # without the stop token
    stop_reason: str  # stop_token, stop_string, max_tokens, context or interrupted
    prompt_tokens: int  # of the whole conversation so far
    prompt_tokens_per_s: float | None
    tokens_per_s: float | None
    notes: list[str] = field(default_factory=list)  # on an end that the user did not ask for


Pieces = Yielding[str, None, Reply]  # a reply's text as it comes, and then the whole


def written(pieces: Pieces, write: Callable[[str], None]) -> Reply:
    """Ctrl-C during `write` ends the reply, as it does while the model runs."""
    step: Callable[[], str] = pieces.__next__
    try:
        while True:
            piece, step = step(), pieces.__next__
            try:
                write(piece)
            except KeyboardInterrupt as interruption:
                step = partial(pieces.throw, interruption)
    except StopIteration as end:
        reply: Reply = end.value
        return reply


class Conversation:
    def __init__(
        self, session: LanguageModel, model: Path, settings: Settings, system: str | None, raw: bool
    ) -> None:
        graph, self._has_encoder = session.outline, isinstance(session, EncoderDecoder)
        decoder = session.decoder if isinstance(session, EncoderDecoder) else settings.decoder(graph)
        self._stream = TidyStream if self._has_encoder and tidies_spaces(model) else TextStream
        self._session = session
        self._tokenizer = tokenizer = open_tokenizer(model)
        named = settings.named_tokens
        spelled = (tokenizer.id_of(named.get(key)) for key in ("eos_token", "eot_token"))
        self._stops = settings.stop_ids | {number for number in spelled if number is not None}
        self._settings, self._guide = settings, SchemaGuide(beside(model, "tokenizer.json"), self._stops)
        self._plain = SourceText if self._has_encoder else RunningText
        self._prompts = (not raw and self._chat(system)) or self._plain(tokenizer, system)
        self.context_length = longest_text(graph, decoder, settings.context_length)
        self._vocabulary, self._has_cache = vocabulary(graph, decoder), bool(decoder.caches)
        self._generator: Generator | SourceGenerator
        if isinstance(session, EncoderDecoder):  # the prompt is then the encoder's, and is always read whole
            self._generator, self._has_cache = SourceGenerator(session, model, settings, self._stops), False
        else:
            self._generator = Generator(session, decoder)
        # An export that was traced on a short text has lost the branch for long ones.
        unscaled = None if self._generator.switches != LengthSwitches() else settings.unscaled_length
        self._lacks_long_form = bool(unscaled and unscaled < (self.context_length or math.inf))
        if self._lacks_long_form:
            self.context_length = unscaled
        self._read: list[int] = []  # the tokens in the model's cache
        self._turns = 0

    @cached_property
    def _template(self) -> ChatTemplate | None:
        found = self._settings.chat_template()
        return ChatTemplate(*found, self._settings.named_tokens) if found else None

    def _chat(self, system: str | None = None) -> Chat | None:
        return Chat(self._tokenizer, self._template, self._stops, system) if self._template else None

    @property
    def context(self) -> str:
        """In words."""
        reason = " (the export lacks the rotary tables for longer texts)" if self._lacks_long_form else ""
        return f"the model's context of {self.context_length:,} tokens{reason}"

    def _checked(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InputError("the prompt is empty")
        if self._vocabulary and max(tokens) >= self._vocabulary:
            raise ModelError(
                f"the tokenizer gives the id {max(tokens)}, and the model has only {self._vocabulary:,} "
                "tokens: they do not belong together"
            )
        if self.context_length and len(tokens) >= self.context_length and not self._has_encoder:
            raise InputError(
                f"the {'conversation' if self._turns else 'prompt'} has {len(tokens):,} tokens, "
                f"which leaves no room for a reply in {self.context}"
            )
        return tokens

    def _unread(self, tokens: Sequence[int]) -> int:
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(tokens[:-1], self._read)))
        reach = self._generator.switches.reach
        return len(tokens) - shared * (self._has_cache and reach(len(tokens)) == reach(len(self._read)))

    def _most(self, prompt: int, search: Search) -> tuple[int, str]:
        """How many tokens may follow, and the reason to stop there."""
        room = self.context_length and self.context_length - prompt
        if 0 < search.max_length <= prompt:
            raise InputError(
                f"the text has {prompt:,} tokens, and the model's folder gives max_length as "
                f"{search.max_length:,}; --max-tokens overrides that"
            )
        most = search.max_new_tokens or max(search.max_length - prompt, 0) or room or _MOST_WITHOUT_CONTEXT
        is_cut = bool(room and room <= most and room != search.choices.max_tokens)
        return min(most, room or most), "context" if is_cut else "max_tokens"

    def _sampling(self, search: Search, turn: int) -> Sampling:
        sampling, stops = search.sampling, tuple(n for n in sorted(self._stops) if 0 <= n < 2**31)
        for key in ("forced_bos_token_id", "forced_eos_token_id"):
            if self._vocabulary and (token := getattr(sampling.filters, key) or 0) >= self._vocabulary:
                raise ModelError(
                    f"the model's folder gives {key} as {token}, and the model has only "
                    f"{self._vocabulary:,} tokens; --ignore {key} does without it"
                )
        filters = replace(sampling.filters, eos_token_ids=stops)
        return replace(sampling, seed=sampling.seed + turn, filters=filters)

    def _decoding(self, tokens: list[int]) -> tuple[Generate, list[int]]:
        """With the text that the decoder continues."""
        if isinstance(self._generator, SourceGenerator):
            return self._generator.answering(tokens), [self._generator.start]
        return self._generator.generate, tokens

    def _pieces(
        self, tokens: list[int], search: Search, matcher: "LLMatcher | None", continues_text: bool, turn: int
    ) -> Pieces:
        """Ctrl-C ends the reply where it is."""
        generate, start = self._decoding(tokens)
        sampling, (most, reason) = self._sampling(search, turn), self._most(len(start), search)
        if matcher:
            if (search.choices.beams or 1) > 1:
                raise InputError("--beams cannot be combined with a JSON schema")
            generate, sampling = partial(guided, matcher, generate), replace(sampling, beams=Beams())
        stream = self._stream(self._tokenizer, tokens if continues_text else ())
        # The folder's are as in transformers: they may start in the prompt, and they stay in the text.
        are_folders = bool(search.stop_strings and not search.choices.stop)
        before = self._tokenizer.decode(start, keeps_special=True) if are_folders else ""
        stops = StopStrings(search.stop_strings, are_shown=are_folders, before=before)
        rates = Rates(self._session.timings, self._unread(tokens))
        new, pieces = [], []
        try:
            for token in rates.timed(generate(start, sampling, most)):
                if token in self._stops:
                    reason = "stop_token"
                    break
                new.append(token)
                pieces.append(stops.add(stream.add(token), self._tokenizer.special_spelling(token)))
                yield pieces[-1]
                if stops.is_met:
                    break
        except KeyboardInterrupt:
            reason = "interrupted"
        pieces.append(stops.finish("" if reason == "interrupted" else stream.finish()))
        yield pieces[-1]
        self._read = [] if reason == "interrupted" else tokens + (new if reason == "stop_token" else new[:-1])
        if reason != "interrupted":
            reason = (
                "stop_string"
                if stops.is_met
                else "stop_token"
                if matcher and matcher.is_stopped()
                else reason
            )
        notes = []
        if reason == "context":
            notes.append(f"{self.context} is full")
        elif reason == "max_tokens" and search.choices.max_tokens is None:
            notes.append(f"stopped after {len(new):,} tokens; --max-tokens allows more")
        if matcher and reason not in ("stop_token", "interrupted"):
            notes.append("the reply ended before its JSON did")
        # The tokens of a beam search all come at its end.
        speeds = (
            (rates.prompt_tokens_per_s, rates.tokens_per_s) if sampling.beams.count == 1 else (None, None)
        )
        return Reply("".join(pieces), new, reason, len(tokens), *speeds, notes)

    def answer(
        self, messages: Sequence[Mapping[str, Any]], search: Search, schema: Schema | None, raw: bool
    ) -> Pieces:
        """To messages that stand alone, and of which nothing is remembered."""
        if chat := (not raw and self._chat()):
            tokens = chat.tokens_for_messages(messages)
        elif [message["role"] for message in messages] == ["user"]:
            tokens = self._plain(self._tokenizer, None).tokens_for(messages[0]["content"])
        else:
            raise InputError("messages need a chat template: the model's folder has none, or raw was given")
        tokens = self._checked(tokens if any(message["content"].strip() for message in messages) else [])
        matcher = None if schema is None else self._guide.matcher(schema)
        return self._pieces(tokens, search, matcher, not (chat or self._has_encoder), 0)

    def reply(
        self, prompt: str, search: Search, write: Callable[[str], None], schema: Schema | None = None
    ) -> Reply:
        """The next turn. Gives `write` the text as it comes."""
        tokens = self._checked(self._prompts.tokens_for(prompt) if prompt.strip() else [])
        matcher = None if schema is None else self._guide.matcher(schema)
        reply = written(
            self._pieces(tokens, search, matcher, self._prompts.continues_text, self._turns), write
        )
        self._prompts.remember(prompt, reply.text)
        self._turns += 1
        return reply
