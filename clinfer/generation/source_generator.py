"""Generates an encoder-decoder model's answer to a text, its source."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from clinfer.errors import InputError, ModelError
from clinfer.files.model_folder import beside, read_json, setting
from clinfer.generation.beams import Beams
from clinfer.generation.continuation import Continuation, Drawn
from clinfer.generation.encoder_decoder import EncoderDecoder
from clinfer.generation.generator import Generator
from clinfer.generation.sampling import Sampling
from clinfer.generation.scorer import Scorer
from clinfer.generation.settings import Settings

_LENGTH_KEYS = ("max_encoder_position_embeddings", "max_position_embeddings")


class SourceGenerator:
    """Its `generator` continues a text that begins with `start`, once the encoder has read the source."""

    def __init__(
        self, model: EncoderDecoder, path: Path, settings: Settings, stops: Collection[int], **room: Any
    ) -> None:
        self._model, self._stops = model, stops
        self._ports = [port for port in model.encoder.inputs if port.name not in model.encoder.optional]
        names = [port.name for port in self._ports]
        if "input_features" in names:
            raise ModelError("the model's encoder takes sound, not text: use `clinfer transcribe`")
        if "input_ids" not in names or set(names) - {"input_ids", "attention_mask"}:
            raise ModelError(f"the model's encoder takes {', '.join(names)}, and a text gives only input_ids")
        config = read_json(beside(path, "config.json"))
        # With relative positions, as in T5, a folder states none of these.
        stated = (setting(config, *part, key) for part in ((), ("encoder",)) for key in _LENGTH_KEYS)
        self._longest = next((length for length in stated if type(length) is int), None)
        keys = ("decoder_start_token_id", "bos_token_id")
        starts = (value for key in keys for value in (settings.search(key)[0], config.get(key)))
        if type(start := next((value for value in starts if value is not None), None)) is not int:
            raise ModelError(f"the folder of {path} gives no id as decoder_start_token_id")
        self.start: int = start
        self._encode = model.encoder_after((), self._ports)
        self.generator = Generator(model.later, model.decoder, model.step_graph, model.source_ports, **room)
        self._scorers: dict[Beams, Scorer] = {}

    def check(self, tokens: Sequence[int]) -> None:
        if self._longest and len(tokens) > self._longest:
            raise InputError(f"the prompt has {len(tokens):,} tokens, and the model reads {self._longest:,}")

    @staticmethod
    def without_copies(sampling: Sampling, tokens: Sequence[int]) -> Sampling:
        """With its `source_ngram_size` applied to this source."""
        size = sampling.source_ngram_size
        copies = (tuple(tokens[at : at + size]) for at in range(len(tokens) - size + 1 if size else 0))
        biases = {**sampling.filters.sequence_bias, **dict.fromkeys(copies, -np.inf)}
        return replace(sampling, filters=replace(sampling.filters, sequence_bias=biases))

    def read(self, tokens: Sequence[int], text: Continuation, sampling: Sampling) -> None:
        """Runs the encoder. A beam search runs too, and leaves nothing for the generator."""
        ids, beams = np.array([tokens]), sampling.beams
        feeds = {x.name: (ids if x.name == "input_ids" else ids * 0 + 1).astype(x.dtype) for x in self._ports}
        source = self._encode(feeds)
        if beams.count == 1:
            text.conditions = source
            return
        if beams not in self._scorers:
            self._scorers[beams] = Scorer(self._model, beams, self._stops)
        best = self._scorers[beams].decode(source, [self.start], sampling, text.end - text.prompt)
        text.add([*map(Drawn, best.tokens[len(text.text) - text.prompt :])])  # after any forced first token
        text.has_ended = True
