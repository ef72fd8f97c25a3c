"""Sound in, timed text out, with a Whisper export.

Whisper hears one window at a time. Each ends in a pause, and the next starts where the model stopped.
"""

import unicodedata
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from clinfer.errors import InputError, ModelError
from clinfer.files.model_folder import find_model
from clinfer.files.model_parts import find_parts
from clinfer.files.subtitles import Segment
from clinfer.generation.beams import Beams, Hypothesis
from clinfer.generation.encoder_decoder import EncoderDecoder, Source
from clinfer.generation.generator import Sampling
from clinfer.generation.scorer import Scorer
from clinfer.generation.search import Choices, Search
from clinfer.generation.settings import Settings
from clinfer.generation.whisper import SPECTROGRAM, Features, Vocabulary
from clinfer.ir.graph import Port
from clinfer.ir.sampling import UNDEFINED_LOGITS
from clinfer.ir.tensor import Array
from clinfer.runtime.waiting import Check
from clinfer.tasks.pauses import Loudness

# Whisper's authors judge a window by these.
_LIKELY_NO_SPEECH, _UNSURE_LOG_CHANCE, _LOOPING_COMPRESSION = 0.6, -1.0, 2.4
_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# In ticks, of 20 ms.
_LEAD = 25  # of silence, that stays before a sound
_ROUGH_ERROR, _FINE_ERROR = 30, 4  # of a timestamp
_SHORT_PAUSE, _LONG_PAUSE = (5, 0.2), (15, 0.01)  # each with the pull of `pause_near`
_LEAST_WORD, _LEAST_SENTENCE = 10, 25


@dataclass
class Transcript:
    """It grows as the sound is heard."""

    language: str | None  # None until there is speech to tell it by
    segments: list[Segment] = field(default_factory=list)
    seconds: float = 0.0  # that have been heard

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()


@dataclass(frozen=True)
class _Span:
    """A segment within its window, in ticks."""

    start: int
    end: int | None  # None if the model did not close it
    tokens: list[int]


def _spans(tokens: Iterable[int], vocabulary: Vocabulary) -> list[_Span]:
    spans: list[_Span] = []
    for token in tokens:
        if token < vocabulary.end and spans:
            spans[-1].tokens.append(token)
        elif (tick := token - vocabulary.first_timestamp) < 0:
            continue
        elif spans and spans[-1].end is None:
            spans[-1] = replace(spans[-1], end=tick)
        else:
            spans.append(_Span(tick, None, []))
    return spans


class Transcriber:
    """Serves one caller at a time."""

    def __init__(self, folder: Path, **keywords: Any) -> None:
        """The `keywords` are a session's."""
        if not folder.exists():
            raise ModelError(f"the model {str(folder)!r} does not exist")
        if (parts := find_parts(folder)) is None:
            raise ModelError(
                f"{find_model(folder)} is not a Whisper export, which has encoder_model.onnx and a decoder. "
                "Make one with: optimum-cli export onnx --model openai/whisper-tiny whisper-tiny/"
            )
        self.path, self._settings = parts.later, Settings(parts.later)
        self.model = EncoderDecoder(parts, [SPECTROGRAM], **keywords)
        try:
            self._features = Features.of(parts.encoder, self.model.encoder.inputs)
            self._vocabulary = Vocabulary(parts.later, self._settings)
        except BaseException:
            self.close()
            raise
        self.rate = self._features.rate
        self._samples = Port(repr(self._features), np.dtype(np.float32), (self._features.window,))
        self._scorers: dict[Beams, Scorer] = {}

    @cached_property
    def _encode(self) -> Callable[[dict[str, Array]], Source]:
        return self.model.encoder_after([self._features.node(self._samples.name)], [self._samples])

    def _scorer(self, beams: Beams) -> Scorer:
        if beams not in self._scorers:
            vocabulary = self._vocabulary
            self._scorers[beams] = Scorer(self.model, beams, [vocabulary.end], vocabulary.timestamps)
        return self._scorers[beams]

    def transcribe(
        self,
        blocks: Iterable[Array],
        language: str | None = None,
        translate: bool = False,
        choices: Choices | None = None,
        on_window: Callable[[Transcript], None] = lambda _: None,
        check: Check | None = None,
    ) -> Transcript:
        """`blocks` hold float32 samples at `rate`. `check` is called now and then, and may raise."""
        choices = choices or Choices()
        search = Search(self._settings, replace(choices, ignored=[*choices.ignored, "forced_decoder_ids"]))
        translates = self._vocabulary.translates(translate)
        transcript = Transcript(self._vocabulary.language(language))
        window, tick, rate = self._features.window, self._features.tick, self.rate
        held, start, remaining = np.zeros(0, np.float32), 0, iter(blocks)

        def hear(samples: Array) -> list[_Span]:
            return self._heard(samples, transcript, translates, search, check)

        while True:
            while len(held) <= window and (block := next(remaining, None)) is not None:
                held = np.concatenate([held, block], dtype=np.float32)
            if not len(held):
                return transcript
            spans, ticks = self._window(held[:window], len(held) <= window, hear)
            taken = min(ticks * tick, len(held))
            for span in spans:
                text = self._vocabulary.spelled(span.tokens).decode(errors="replace")
                first, last = (
                    round((start + min(at * tick, taken)) / rate, 3) for at in (span.start, span.end or 0)
                )
                transcript.segments += [Segment(first, last, text)] if text.strip() else []
            held, start = held[taken:], start + taken
            transcript.seconds = start / rate
            on_window(transcript)

    def _window(
        self, samples: Array, is_last: bool, hear: Callable[[Array], list[_Span]]
    ) -> tuple[list[_Span], int]:
        """Closed segments, and the ticks that they account for."""
        loudness = Loudness(samples, self._features.tick)
        end = len(loudness.is_audible)
        if not loudness.is_audible.any():
            return [], end
        if (onset := int(loudness.is_audible.argmax())) > 2 * _LEAD:
            return [], onset - _LEAD
        if not is_last:
            end = loudness.pause_near(end, end * 3 // 4, end - _FINE_ERROR, *_LONG_PAUSE)
        spans = hear(samples[: end * self._features.tick])
        closed = [span for span in spans if span.end is not None and span.start < end]
        if closed and (heard := closed[-1].end or 0) < end:
            # Timestamps after punctuation are often rounded, and there a pause shows the true place.
            last = self._vocabulary.spelled(closed[-1].tokens).decode(errors="replace")[-1:]
            error = _ROUGH_ERROR if unicodedata.category(last or "a")[0] == "P" else _FINE_ERROR
            earliest = max(heard - error, min(closed[-1].start + 1, heard), 1)
            resumed = loudness.pause_near(heard, earliest, min(heard + error, end), *_SHORT_PAUSE)
            goes_on = spans[-1].end is None
            if loudness.is_sounding[resumed:end].sum() >= (_LEAST_WORD if goes_on else _LEAST_SENTENCE):
                spans, end = closed, resumed
        return self._fitted(spans, loudness, end), end

    def _fitted(self, spans: Sequence[_Span], loudness: Loudness, end: int) -> list[_Span]:
        """Within the ticks up to `end`, and without the silence at their edges. Silence says nothing."""
        fitted: list[_Span] = []
        for span in spans:
            first, last = min(span.start, end - 1), end if span.end is None else min(span.end, end)
            if not loudness.is_audible[max(first - _ROUGH_ERROR, 0) : last + _ROUGH_ERROR].any():
                continue
            if len(audible := first + np.flatnonzero(loudness.is_audible[first:last])):
                first, last = max(first, int(audible[0]) - _LEAD), min(last, int(audible[-1]) + _LEAD)
            if fitted and first < (fitted[-1].end or 0):  # both lie beyond the sound's end
                fitted[-1].tokens.extend(span.tokens)
            else:
                fitted.append(_Span(first, max(last, first + 1), span.tokens))
        return fitted

    def _heard(
        self, samples: Array, transcript: Transcript, translates: bool, search: Search, check: Check | None
    ) -> list[_Span]:
        """Nothing if the window holds no speech. The first speech settles the transcript's language."""
        vocabulary, scorer = self._vocabulary, self._scorer(search.sampling.beams)
        source = self._encode(
            {self._samples.name: np.pad(samples, (0, self._features.window - len(samples)))}
        )
        logits = scorer.first_logits(source, vocabulary.start)
        if not np.isfinite(logits.max()):
            raise InputError(UNDEFINED_LOGITS)
        weights = np.exp(logits - logits.max())
        is_doubted = (
            vocabulary.no_speech is not None
            and weights[vocabulary.no_speech] > _LIKELY_NO_SPEECH * weights.sum()
        )
        if is_doubted and Loudness(samples, self._features.tick).is_sounding.sum() < _LEAST_WORD:
            return []
        language = transcript.language or max(
            vocabulary.languages, key=lambda code: logits[vocabulary.languages[code]]
        )
        best = self._decoded(source, vocabulary.prompt(language, translates), search, check)
        if is_doubted and best.log_chance < _UNSURE_LOG_CHANCE * len(best.tokens):
            return []
        transcript.language = language
        return _spans(best.tokens, vocabulary)

    def _decoded(self, source: Source, prompt: list[int], search: Search, check: Check | None) -> Hypothesis:
        """A text that loops until there is no more room is drawn again, ever more freely."""
        room = min(self._vocabulary.longest_text, search.max_length or self._vocabulary.longest_text) - len(
            prompt
        )
        most = max(min(room, search.max_new_tokens or room), 1)
        filters = replace(search.sampling.filters, eos_token_ids=(self._vocabulary.end,))
        best = self._scorer(search.sampling.beams).decode(
            source, prompt, replace(search.sampling, filters=filters), most, check
        )
        for temperature in _TEMPERATURES:
            text = self._vocabulary.spelled(best.tokens)
            if best.tokens[-1] == self._vocabulary.end or len(text) <= _LOOPING_COMPRESSION * len(
                zlib.compress(text)
            ):
                break
            best = self._scorer(Beams()).decode(
                source, prompt, Sampling(temperature, filters=filters), most, check
            )
        return best

    def close(self) -> None:
        self.model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
