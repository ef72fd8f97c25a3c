"""Generates an encoder-decoder model's answer to a text, its source."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from clinfer.errors import InputError, ModelError
from clinfer.files.model_folder import beside, read_json, setting
from clinfer.generation.beams import Beams
from clinfer.generation.encoder_decoder import EncoderDecoder, Source
from clinfer.generation.generator import Generator
from clinfer.generation.json_schema import Generate
from clinfer.generation.sampling import Sampling
from clinfer.generation.scorer import Scorer
from clinfer.generation.settings import Settings

_LENGTH_KEYS = ("max_encoder_position_embeddings", "max_position_embeddings")


class SourceGenerator:
    """Stands where a plain decoder has its `Generator`."""

    def __init__(self, model: EncoderDecoder, path: Path, settings: Settings, stops: Collection[int]) -> None:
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
        self._generator = Generator(model.later, model.decoder, model.step_graph, model.source_ports)
        self._scorers: dict[Beams, Scorer] = {}
        self.switches = self._generator.switches

    def _read(self, tokens: Sequence[int]) -> Source:
        ids = np.array([tokens])
        feeds = {x.name: (ids if x.name == "input_ids" else ids * 0 + 1).astype(x.dtype) for x in self._ports}
        return self._encode(feeds)

    def answering(self, tokens: Sequence[int]) -> Generate:
        """It continues a text that begins with `start`. The encoder reads `tokens` at its first call."""
        if self._longest and len(tokens) > self._longest:
            raise InputError(f"the prompt has {len(tokens):,} tokens, and the model reads {self._longest:,}")
        source = cache(partial(self._read, tokens))

        def generate(text: Sequence[int], sampling: Sampling, most: int) -> Iterator[int]:
            size, beams = sampling.source_ngram_size, sampling.beams
            copies = (tuple(tokens[at : at + size]) for at in range(len(tokens) - size + 1 if size else 0))
            biases = {**sampling.filters.sequence_bias, **dict.fromkeys(copies, -np.inf)}
            sampling = replace(sampling, filters=replace(sampling.filters, sequence_bias=biases))
            if beams.count == 1:
                yield from self._generator.generate(text, sampling, most, source())
                return
            if beams not in self._scorers:
                self._scorers[beams] = Scorer(self._model, beams, self._stops)
            yield from self._scorers[beams].decode(source(), text, sampling, most).tokens

        return generate
