"""Keeps a reply to a JSON schema. llguidance says which tokens may come next, and the device chooses one."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clinfer.errors import ClinferError, InputError, ModelError
from clinfer.files.model_folder import read_json_value, read_text
from clinfer.generation.sampling import Sampling

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Schema = Mapping[str, Any] | bool
Generate = Callable[[Sequence[int], Sampling, int], Iterator[int]]
# Where any white space is allowed, a small model may write nothing else.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def read_schema(path: Path) -> Schema:
    if not isinstance(schema := read_json_value(path, None), dict | bool):
        raise InputError(f"{path} {'holds no JSON schema' if path.exists() else 'does not exist'}")
    return schema


class SchemaGuide:
    """For one tokenizer. It reads that at its first use."""

    def __init__(self, tokenizer: Path, stops: Collection[int]) -> None:
        self._path, self._stops = tokenizer, sorted(stops)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        try:
            whole = LLTokenizer(text := read_text(self._path) or "")
            stops = [stop for stop in self._stops if 0 <= stop < whole.vocab_size]
            return LLTokenizer(text, eos_token=stops) if stops and stops != whole.eos_tokens else whole
        except ValueError as error:
            raise ModelError(f"a JSON schema cannot guide the tokenizer {self._path}: {error}") from None

    def matcher(self, schema: Schema) -> "LLMatcher":
        if not find_spec("llguidance"):
            raise ClinferError("a JSON schema needs llguidance: pip install 'clinfer[generate]'")
        from llguidance import LLMatcher

        try:
            whole = {} if schema is True else {"not": {}} if schema is False else dict(schema)
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(whole, allow_nan=False), _LAYOUT)
        except (TypeError, ValueError) as error:
            raise InputError(f"the JSON schema is not valid: {error}") from None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if faults := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise InputError(f"the JSON schema cannot be applied: {faults.strip().splitlines()[0]}")
        return matcher


def guided(
    matcher: "LLMatcher", generate: Generate, tokens: Sequence[int], sampling: Sampling, most: int
) -> Iterator[int]:
    """The schema says how the reply starts and ends, so the folder's settings for that do not count."""
    filters = replace(
        sampling.filters,
        begin_suppress_tokens=(),
        min_length=0,
        min_new_tokens=0,
        forced_bos_token_id=None,
        forced_eos_token_id=None,
    )
    text = list(tokens)
    while len(text) < len(tokens) + most and not matcher.is_stopped():
        allowed = matcher.compute_bitmask()
        if matcher.is_error():
            raise InputError(f"the JSON schema cannot be followed: {matcher.get_error().splitlines()[0]}")
        (token,) = generate(text, replace(sampling, filters=replace(filters, allowed=allowed)), 1)
        if not matcher.consume_token(token):
            raise InputError(
                "the folder's settings forbid every token that the JSON schema allows; "
                "--ignore no_repeat_ngram_size, bad_words_ids or suppress_tokens does without them"
            )
        text.append(token)
        yield token
