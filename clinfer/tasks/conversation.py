"""Prompts in, replies out."""

import math
from collections.abc import Callable, Mapping, Sequence
from collections.abc import Generator as Yielding
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from clinfer.errors import InputError, ModelError
from clinfer.files.model_folder import beside
from clinfer.generation.beams import Beams
from clinfer.generation.continuation import Continuation, Drawn
from clinfer.generation.encoder_decoder import EncoderDecoder
from clinfer.generation.generator import Generator
from clinfer.generation.json_schema import Guide, Schema, SchemaGuide
from clinfer.generation.length_switches import LengthSwitches
from clinfer.generation.opening import LanguageModel
from clinfer.generation.sampling import Sampling
from clinfer.generation.search import Choices, Search
from clinfer.generation.settings import Settings
from clinfer.generation.source_generator import SourceGenerator
from clinfer.generation.source_text import TidyStream, open_tokenizer, tidies_spaces
from clinfer.generation.steering import Steering
from clinfer.generation.stop_strings import StopStrings
from clinfer.generation.tables import longest_text, vocabulary
from clinfer.generation.tokenizer import TextStream
from clinfer.generation.tool_calls import CallReader, Tools, guide_calls
from clinfer.tasks.draft import Draft
from clinfer.tasks.prompter import Prompt, Prompter
from clinfer.tasks.rates import Rates

_MOST_WITHOUT_CONTEXT = 4096  # new tokens, when nothing else would end a reply that rambles


@dataclass(frozen=True)
class Form:
    """What a reply must look like."""

    schema: Schema | None = None
    tools: Tools | None = None
    alternatives: int | None = None  # None for no log-probabilities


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
    """A server makes drafts on one thread, and drives the `generator` on another."""

    def __init__(
        self,
        session: LanguageModel,
        model: Path,
        settings: Settings,
        system: str | None,
        raw: bool,
        **room: Any,
    ) -> None:
        """`room` holds the `seats` and `cache_tokens` of the generator."""
        graph, has_encoder = session.outline, isinstance(session, EncoderDecoder)
        decoder = session.decoder if isinstance(session, EncoderDecoder) else settings.decoder(graph)
        self._stream = TidyStream if has_encoder and tidies_spaces(model) else TextStream
        self._session, self._settings, self.tokenizer = session, settings, open_tokenizer(model)
        named = settings.named_tokens
        spelled = (self.tokenizer.id_of(named.get(key)) for key in ("eos_token", "eot_token"))
        self._stops = settings.stop_ids | {number for number in spelled if number is not None}
        self._guides = SchemaGuide(beside(model, "tokenizer.json"), self._stops)
        self.context_length = longest_text(graph, decoder, settings.context_length)
        self._vocabulary = vocabulary(graph, decoder)
        self.prompter = Prompter(self.tokenizer, settings, self._stops, self.context_length, self._vocabulary)
        self._prompts = (not raw and self.prompter.chat(system)) or self.prompter.plain(system)
        self._source: SourceGenerator | None = None  # with one, the prompt is the encoder's
        if isinstance(session, EncoderDecoder):
            self._source = SourceGenerator(session, model, settings, self._stops, **room)
            self.generator = self._source.generator
        else:
            self.generator = Generator(session, decoder, guesses=session.config.speculation, **room)
        # An export that was traced on a short text has lost the branch for long ones.
        unscaled = None if self.generator.switches != LengthSwitches() else settings.unscaled_length
        self._lacks_long_form = bool(unscaled and unscaled < (self.context_length or math.inf))
        if self._lacks_long_form:
            self.context_length = unscaled
        self._turns = 0

    @property
    def context(self) -> str:
        """In words."""
        reason = " (the export lacks the rotary tables for longer texts)" if self._lacks_long_form else ""
        return f"the model's context of {self.context_length:,} tokens{reason}"

    def _check(self, tokens: list[int]) -> None:
        if not tokens:
            raise InputError("the prompt is empty")
        if self._vocabulary and max(tokens) >= self._vocabulary:
            raise ModelError(
                f"the tokenizer gives the id {max(tokens)}, and the model has only {self._vocabulary:,} "
                "tokens: they do not belong together"
            )
        if self._source:
            self._source.check(tokens)
        elif self.context_length and len(tokens) >= self.context_length:
            raise InputError(
                f"the {'conversation' if self._turns else 'prompt'} has {len(tokens):,} tokens, "
                f"which leaves no room for a reply in {self.context}"
            )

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
        most = min(most, room or most)
        if (cached := self.generator.longest) and prompt + most > cached:
            if prompt >= cached or search.choices.max_tokens:
                raise InputError(
                    f"the prompt has {prompt:,} tokens, which leaves no room for a reply of {most:,} "
                    f"in a cache of {cached:,}"
                )
            most = cached - prompt
        return most, "context" if is_cut else "max_tokens"

    def _sampling(self, search: Search, turn: int) -> Sampling:
        sampling, stops = search.sampling, tuple(n for n in sorted(self._stops) if 0 <= n < 2**31)
        for key in ("forced_bos_token_id", "forced_eos_token_id"):
            if self._vocabulary and (token := getattr(sampling.filters, key) or 0) >= self._vocabulary:
                raise ModelError(
                    f"the model's folder gives {key} as {token}, and the model has only "
                    f"{self._vocabulary:,} tokens; --ignore {key} does without it"
                )
        self.prompter.check_ids(search.choices.biases, "logit_bias")
        filters = replace(sampling.filters, eos_token_ids=stops)
        return replace(sampling, seed=sampling.seed + turn, filters=filters)

    def _guide(self, form: Form) -> tuple[Guide | None, CallReader | None]:
        if form.tools:
            return guide_calls(
                self.prompter.call_format, form.tools, form.schema, self._guides, self.tokenizer
            )
        return None if form.schema is None else self._guides.guide(form.schema), None

    def draft(self, prompt: Prompt, search: Search, form: Form, turn: int = 0) -> Draft:
        """It does not touch the device. Each `turn` has a seed of its own."""
        self._check(tokens := prompt.tokens)
        source, choices = self._source, search.choices
        start = [source.start] if source else tokens
        sampling, (most, limit) = self._sampling(search, turn), self._most(len(start), search)
        sampling = source.without_copies(sampling, tokens) if source else sampling
        (guide, reader), steer = self._guide(form), None
        penalties = choices.presence_penalty, choices.frequency_penalty
        if guide:
            if (choices.beams or 1) > 1:
                raise InputError("--beams cannot be combined with a JSON schema")
            sampling = replace(sampling, beams=Beams())
        if sampling.beams.count > 1 and (any(penalties) or form.alternatives is not None):
            raise InputError("the model searches with beams, so penalties and logprobs need a temperature")
        if guide or any(penalties):
            steer = Steering(sampling.filters, guide, *penalties)
            sampling = replace(sampling, filters=steer.filters)
        text = Continuation(
            start, sampling, most, stops=self._stops, steer=steer, alternatives=form.alternatives
        )
        # The folder's are as in transformers: they may start in the prompt, and they stay in the text.
        are_folders = bool(search.stop_strings and not choices.stop)
        before = self.tokenizer.decode(start, keeps_special=True) if are_folders else ""
        return Draft(
            text,
            partial(source.read, tokens, text, sampling) if source else lambda: None,
            len(tokens),
            limit,
            self._stops,
            StopStrings(search.stop_strings, are_shown=are_folders, before=before),
            self._stream(self.tokenizer, tokens if prompt.is_continued else ()),
            guide,
            reader,
        )

    def warm(self, choices: Choices) -> None:
        """Plans and compiles every kind of step."""
        Search(self._settings, choices)  # which refuses settings that cannot be applied
        if not self._source:
            self.generator.warm(self.context_length)
            return
        usual, prompt = replace(choices, max_tokens=3), self.prompter.of_text("Hello")
        greedy = replace(usual, temperature=0)
        for each, form in ((usual, Form()), (greedy, Form()), (greedy, Form(alternatives=1))):
            search = Search(self._settings, each)
            list(self._pieces(self.draft(prompt, search, form), search))

    def _pieces(self, draft: Draft, search: Search) -> Pieces:
        """Drives the generator. Ctrl-C ends the reply where it is."""
        rates, reused = Rates(self._session.timings, draft.prompt_tokens), self.generator.usage.tokens_reused
        texts, reason = list[str](), None
        try:
            with closing(self._drawn(draft)) as tokens:
                for drawn in rates.timed(tokens):
                    if not texts and not self._source:
                        rates.prompt_tokens -= self.generator.usage.tokens_reused - reused
                    text, _, reason, _ = draft.add([drawn])
                    texts.append(text)
                    yield text
                    if reason:
                        break
            last, _, reason, _ = ("", [], reason, ()) if reason else draft.add([], is_last=True)
        except KeyboardInterrupt:
            last, reason = draft.stop_strings.finish(""), "interrupted"
        yield last
        notes = []
        if reason == "context":
            notes.append(f"{self.context} is full")
        elif reason == "max_tokens" and search.choices.max_tokens is None:
            notes.append(f"stopped after {len(draft.tokens):,} tokens; --max-tokens allows more")
        if draft.guide and reason not in ("stop_token", "interrupted"):
            notes.append("the reply ended before its JSON did")
        is_search = search.sampling.beams.count > 1 and not draft.guide  # whose tokens all come at its end
        speeds = (None, None) if is_search else (rates.prompt_tokens_per_s, rates.tokens_per_s)
        return Reply("".join(texts) + last, draft.tokens, str(reason), draft.prompt_tokens, *speeds, notes)

    def _drawn(self, draft: Draft) -> Yielding[Drawn, None, None]:
        draft.prepare()
        yield from self.generator.follow(draft.continuation)

    def answer(
        self, messages: Sequence[Mapping[str, Any]], search: Search, schema: Schema | None, raw: bool
    ) -> Pieces:
        """To messages that stand alone, and of which nothing is remembered."""
        if raw or not self.prompter.template:
            prompt = self.prompter.of_own_framing(messages)
        else:
            prompt = self.prompter.of_messages(messages)
        return self._pieces(self.draft(prompt, search, Form(schema)), search)

    def reply(
        self, prompt: str, search: Search, write: Callable[[str], None], schema: Schema | None = None
    ) -> Reply:
        """The next turn. Gives `write` the text as it comes."""
        given = Prompt(
            self._prompts.tokens_for(prompt) if prompt.strip() else [], self._prompts.continues_text
        )
        reply = written(self._pieces(self.draft(given, search, Form(schema), self._turns), search), write)
        self._prompts.remember(prompt, reply.text)
        self._turns += 1
        return reply
