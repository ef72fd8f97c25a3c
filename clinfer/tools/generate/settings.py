"""What the files beside a decoder say about generating with it."""

import math
import secrets
from pathlib import Path
from typing import Any

from clinfer.engine.generation import Sampling
from clinfer.errors import InputError, ModelError
from clinfer.tools.model_folder import beside, read_json, read_text, setting

_GENAI, _GENERATION, _MODEL = "genai_config.json", "generation_config.json", "config.json"
_TOKENIZER, _SPECIAL = "tokenizer_config.json", "special_tokens_map.json"
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_NO_LENGTH = 10**9  # transformers writes a huge number for "not known"
_NOT_APPLIED = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "num_beams": 1, "min_p": 0}  # when off


class Settings:
    """Each of the files may be missing."""

    def __init__(self, model: Path) -> None:
        self._model = model
        names = (_GENAI, _GENERATION, _MODEL, _TOKENIZER, _SPECIAL)
        self._files = {name: read_json(beside(model, name)) for name in names}

    def _fault(self, name: str, key: str, value: Any, wanted: str) -> ModelError:
        return ModelError(f"{beside(self._model, name)} gives {key} as {value!r}, which is not {wanted}")

    def _number(self, *places: tuple[str, ...], is_whole: bool = True) -> Any:
        """From the first place that has one. A place is a file's name, then keys."""
        for name, *keys in places:
            if (value := setting(self._files[name], *keys)) is None:
                continue
            if type(value) not in (int, float) or not 0 <= value < math.inf or (is_whole and value % 1):
                raise self._fault(name, keys[-1], value, "a count" if is_whole else "a number from 0 up")
            return int(value) if is_whole else float(value)
        return None

    @staticmethod
    def _search_places(key: str) -> list[tuple[str, ...]]:
        return [(_GENAI, "search", key), (_GENERATION, key)]

    def _search(self, key: str) -> Any:
        values = (setting(self._files, *place) for place in self._search_places(key))
        return next((value for value in values if value is not None), None)

    @property
    def context_length(self) -> int | None:
        length = self._number(
            (_GENAI, "model", "context_length"),
            *((_MODEL, *part, key) for part in ((), ("text_config",)) for key in _LENGTH_KEYS),
            (_TOKENIZER, "model_max_length"),
        )
        return length if length and length < _NO_LENGTH else None

    @property
    def max_new_tokens(self) -> int | None:
        return self._number((_GENERATION, "max_new_tokens")) or None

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

    def sampling(
        self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
    ) -> Sampling:
        """The folder supplies what is None. To give `top_k` or `top_p` is to ask for sampling."""

        def chosen(given: Any, key: str, default: float) -> Any:
            if given is None:
                given = self._number(*self._search_places(key), is_whole=isinstance(default, int))
            return default if given is None else given

        is_sampled = self._search("do_sample") is True or (temperature, top_k, top_p) != (None, None, None)
        temperature = chosen(temperature, "temperature", 1.0) if is_sampled else 0.0
        if top_p is None:
            top_p = chosen(None, "top_p", 1.0) or 1.0  # onnxruntime-genai writes 0 for "off"
            if top_p > 1:
                raise ModelError(f"the model's folder gives top_p as {top_p}, which is above 1")
        seed = secrets.randbits(32) if seed is None else seed
        return Sampling(temperature, chosen(top_k, "top_k", 0), top_p, seed)

    @property
    def notes(self) -> list[str]:
        return [
            f"the model's folder asks for {key}={value}, which clinfer does not apply"
            for key, off in _NOT_APPLIED.items()
            if (value := self._search(key)) not in (None, off)
        ]


def check_sampling(temperature: float | None, top_k: int | None, top_p: float | None) -> None:
    if temperature is not None and not 0 <= temperature < math.inf:
        raise InputError(f"--temperature must be finite and not negative, not {temperature}; 0 is greedy")
    if top_k is not None and top_k < 0:
        raise InputError(f"--top-k must not be negative, not {top_k}; 0 turns it off")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"--top-p must be above 0 and at most 1, not {top_p}")
