"""Sound in, timed text out, with a Whisper export."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from clinfer.errors import InputError, ModelError
from clinfer.files.model_folder import find_model
from clinfer.files.model_parts import find_parts
from clinfer.files.subtitles import Segment
from clinfer.generation.beams import Beams, Hypothesis
from clinfer.generation.encoder_decoder import EncoderDecoder, Source
from clinfer.generation.sampling import Sampling
from clinfer.generation.scorer import Scorer
from clinfer.generation.search import Choices, Search
from clinfer.generation.settings import Settings
from clinfer.generation.whisper import SPECTROGRAM, Features, Vocabulary
from clinfer.ir.graph import Port
from clinfer.ir.sampling import UNDEFINED_LOGITS
from clinfer.ir.tensor import Array
from clinfer.runtime.waiting import Check
from clinfer.tasks.pauses import Loudness
from clinfer.tasks.windows import Span, windows

# Whisper's authors judge a window by these.
_LIKELY_NO_SPEECH, _UNSURE_LOG_CHANCE, _LOOPING_COMPRESSION = 0.6, -1.0, 2.4
_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_LIKELY_NOISE = 0.3  # the chance of no speech, where the loudness is steady too
_LEAST_SOUND = 5  # ticks


@dataclass
class Transcript:
    """It grows as the sound is heard."""

    language: str | None  # None until there is speech to tell it by
    segments: list[Segment] = field(default_factory=list)
    seconds: float = 0.0  # that have been heard

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()


def _spans(tokens: Iterable[int], vocabulary: Vocabulary) -> list[Span]:
    """Timestamps open and close segments in turn."""
    stamps: list[int] = []
    texts: list[list[int]] = []
    for token in tokens:
        if token >= vocabulary.first_timestamp:
            texts += [] if len(stamps) % 2 else [[]]
            stamps.append(token - vocabulary.first_timestamp)
        elif texts:
            texts[-1].append(token)
    spelled = (vocabulary.spelled(text).decode(errors="replace") for text in texts)
    return [Span(*fields) for fields in zip(stamps[::2], [*stamps[1::2], None], spelled)]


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

    def _search(self, choices: Choices) -> Search:
        return Search(self._settings, replace(choices, ignored=[*choices.ignored, "forced_decoder_ids"]))

    def warm(self, choices: Choices) -> None:
        """Plans and compiles the encoder and the decode step."""
        source = self._encode({self._samples.name: np.zeros(self._features.window, np.float32)})
        search, vocabulary = self._search(replace(choices, max_tokens=4)), self._vocabulary
        self._scorer(search.sampling.beams).first_logits(source, vocabulary.start)
        self._decoded(source, vocabulary.prompt(next(iter(vocabulary.languages), ""), False), search, None)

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
        search = self._search(choices or Choices())
        translates = self._vocabulary.translates(translate)
        transcript = Transcript(self._vocabulary.language(language))
        hear = partial(self._heard, transcript, translates, search, check)
        for segments, heard in windows(blocks, self._features.window, self._features.tick, hear):
            for first, last, text in segments:
                transcript.segments.append(
                    Segment(round(first / self.rate, 3), round(last / self.rate, 3), text)
                )
            transcript.seconds = heard / self.rate
            on_window(transcript)
        return transcript

    def _heard(
        self, transcript: Transcript, translates: bool, search: Search, check: Check | None, samples: Array
    ) -> list[Span]:
        """Nothing if the window holds no speech. The first speech settles the transcript's language."""
        vocabulary, features = self._vocabulary, self._features
        source = self._encode({self._samples.name: np.pad(samples, (0, features.window - len(samples)))})
        logits = self._scorer(search.sampling.beams).first_logits(source, vocabulary.start)
        if not np.isfinite(logits.max()):
            raise InputError(UNDEFINED_LOGITS)
        weights = np.exp(logits - logits.max())
        no_speech = 0 if vocabulary.no_speech is None else weights[vocabulary.no_speech] / weights.sum()
        if no_speech > _LIKELY_NOISE and Loudness(samples, features.tick).is_sounding.sum() < _LEAST_SOUND:
            return []
        ids = vocabulary.languages
        language = transcript.language or max(ids, key=lambda code: logits[ids[code]])
        best = self._decoded(source, vocabulary.prompt(language, translates), search, check)
        if no_speech > _LIKELY_NO_SPEECH and best.log_chance < _UNSURE_LOG_CHANCE * len(best.tokens):
            return []
        transcript.language = language
        return _spans(best.tokens, vocabulary)

    def _decoded(self, source: Source, prompt: list[int], search: Search, check: Check | None) -> Hypothesis:
        """A text that loops until there is no more room is drawn again, ever more freely."""
        end, longest = self._vocabulary.end, self._vocabulary.longest_text
        room = min(longest, search.max_length or longest) - len(prompt)
        most = max(min(room, search.max_new_tokens or room), 1)
        filters = replace(search.sampling.filters, eos_token_ids=(end,))
        draws = (Sampling(temperature, filters=filters) for temperature in _TEMPERATURES)
        for sampling in (replace(search.sampling, filters=filters), *draws):
            best = self._scorer(sampling.beams).decode(source, prompt, sampling, most, check)
            text = self._vocabulary.spelled(best.tokens)
            if best.tokens[-1] == end or len(text) <= _LOOPING_COMPRESSION * len(zlib.compress(text)):
                break
        return best

    def close(self) -> None:
        self.model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
