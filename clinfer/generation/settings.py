"""What the files beside a decoder say about generating with it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from clinfer.errors import ModelError
from clinfer.files.model_folder import beside, read_json, read_text, setting
from clinfer.files.model_parts import find_parts
from clinfer.generation import long_rope
from clinfer.generation.decoder import Decoder, find_decoder
from clinfer.generation.length_switches import LengthSwitches, find_length_switches
from clinfer.ir.graph import Graph

_GENAI, _GENERATION, _MODEL = "genai_config.json", "generation_config.json", "config.json"
_TOKENIZER, _SPECIAL = "tokenizer_config.json", "special_tokens_map.json"
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_NO_LENGTH = 10**9  # transformers writes a huge number for "not known"
_OLD_DEFAULTS = {"max_length": 20}  # which transformers once wrote into every config.json
_OFFSET_KEYS = ("multiRotaryCacheConcatOffset", "multi_rotary_cache_concat_offset")


class Settings:
    """Each of the files may be missing."""

    def __init__(self, model: Path) -> None:
        self._model = model
        names = (_GENAI, _GENERATION, _MODEL, _TOKENIZER, _SPECIAL)
        self._files = {name: read_json(beside(model, name)) for name in names}

    def _fault(self, name: str, key: str, value: Any, wanted: str) -> ModelError:
        return ModelError(f"{beside(self._model, name)} gives {key} as {value!r}, which is not {wanted}")

    def _number(self, *places: tuple[str, ...]) -> int | None:
        """From the first place that has one. A place is a file's name, then keys."""
        for name, *keys in places:
            if (value := setting(self._files[name], *keys)) is None:
                continue
            if type(value) not in (int, float) or not 0 <= value < math.inf or value % 1:
                raise self._fault(name, keys[-1], value, "a count")
            return int(value)
        return None

    def search(self, key: str) -> tuple[Any, Path]:
        """A setting of the search or None, and its file. Older folders have them in config.json."""
        name = _GENAI
        if (value := setting(self._files[name], "search", key)) is None:
            name = _GENERATION if self._files[_GENERATION] else _MODEL
            value = self._files[name].get(key)
        return None if name == _MODEL and value == _OLD_DEFAULTS.get(key) else value, beside(
            self._model, name
        )

    @property
    def has_encoder(self) -> bool:
        return find_parts(self._model) is not None

    def decoder(self, graph: Graph) -> Decoder:
        decoder, rope = find_decoder(graph), self._rope
        if rows := self._short_rotary_rows:
            return replace(decoder, long_rope=long_rope.of_joined_tables(graph, rows))
        base, short, long = (rope.get(key) for key in ("rope_theta", "short_factor", "long_factor"))
        are_paired = isinstance(short, list) and isinstance(long, list) and len(short) == len(long) > 0
        if (
            not (limit := self.unscaled_length)
            or not are_paired
            or rope.get("short_mscale") != rope.get("long_mscale")
        ):
            return decoder
        if not all(type(x) in (int, float) and 1e-30 < x < 1e30 for x in (base, *short, *long)):
            raise ModelError(
                f"{beside(self._model, _MODEL)} has LongRoPE factors or a rope_theta not above 0"
            )
        if find_length_switches(graph, decoder) != LengthSwitches():
            return decoder
        return replace(decoder, long_rope=long_rope.of_factors(graph, limit, base, short, long))

    @property
    def _short_rotary_rows(self) -> int:
        providers = setting(self._files[_GENAI], "model", "decoder", "session_options", "provider_options")
        listed = providers if isinstance(providers, list) else []
        options = [x for provider in listed if isinstance(provider, dict) for x in provider.values()]
        stated = ((key, setting(option, key)) for option in options for key in _OFFSET_KEYS)
        key, rows = next(((key, rows) for key, rows in stated if rows is not None), ("", 0))
        if not (str(rows).isdecimal() and len(str(rows)) < 10):
            raise self._fault(_GENAI, key, rows, "a count")
        return int(rows)

    @property
    def _rope(self) -> Any:
        """The rotary settings, which each version of transformers keeps in other places."""
        rope = {"rope_theta": 10000.0}
        for config in (self._files[_MODEL], self._files[_MODEL].get("text_config")):
            for part in (config, setting(config, "rope_scaling"), setting(config, "rope_parameters")):
                rope |= part if isinstance(part, dict) else {}
        return rope

    @property
    def unscaled_length(self) -> int | None:
        """Beyond it, the authors' model takes other rotary frequencies for the whole text."""
        rope = self._rope
        if (kind := rope.get("rope_type") or rope.get("type")) not in ("longrope", "su", "dynamic"):
            return None
        key = "max_position_embeddings" if kind == "dynamic" else "original_max_position_embeddings"
        if (length := rope.get(key)) is not None and (type(length) is not int or length < 1):
            raise self._fault(_MODEL, key, length, "a count")
        return length

    @property
    def context_length(self) -> int | None:
        length = self._number(
            (_GENAI, "model", "context_length"),
            *((_MODEL, *part, key) for part in ((), ("text_config",)) for key in _LENGTH_KEYS),
            (_TOKENIZER, "model_max_length"),
        )
        return length if length and length < _NO_LENGTH else None

    @property
    def stop_ids(self) -> set[int]:
        found: set[int] = set()
        for name, *keys in ((_GENAI, "model"), (_GENERATION,), (_MODEL,), (_MODEL, "text_config")):
            value = setting(self._files[name], *keys, "eos_token_id")
            ids = [] if value is None else value if isinstance(value, list) else [value]
            if any(type(one) is not int for one in ids):
                raise self._fault(name, "eos_token_id", value, "a token's id or a list of them")
            found.update(ids)
        return found

    @property
    def named_tokens(self) -> dict[str, Any]:
        """`bos_token`, `eos_token` and the like, as a template sees them."""

        def spelling(token: Any) -> Any:
            return token.get("content") if isinstance(token, dict) else token

        stated = [*self._files[_SPECIAL].items(), *self._files[_TOKENIZER].items()]
        named: dict[str, Any] = {}
        for key, value in stated:
            if key.endswith("_token") and isinstance(spelling(value), str):
                named[key] = spelling(value)
            elif key == "additional_special_tokens" and isinstance(value, list):
                named[key] = list(map(spelling, value))
        return named

    def chat_template(self) -> tuple[str, Path] | None:
        """Its text, and the file that holds it."""
        path = beside(self._model, "chat_template.jinja")
        if template := read_text(path):
            return template, path
        for path in (beside(self._model, name) for name in (_TOKENIZER, "chat_template.json")):
            stored = read_json(path).get("chat_template")
            if isinstance(stored, list) and stored:
                stored = next((setting(t, "template") for t in stored if setting(t, "name") == "default"), 1)
            if stored and not isinstance(stored, str):
                raise ModelError(f"{path} has no default chat template; --raw does without one")
            if stored:
                return stored, path
        return None
