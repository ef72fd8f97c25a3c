"""Keeps a reply to a JSON schema. llguidance says which tokens may come next, and the device chooses one."""

import json
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clinfer.errors import ClinferError, InputError, ModelError
from clinfer.files.model_folder import read_json_value, read_text

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Schema = Mapping[str, Any] | bool
# Where any white space is allowed, a small model may write nothing else.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance takes some kilobytes of stack for each link in a chain of references, and crashes without them.
_MOST_VALUES, _STACK_BYTES = 10_000, 128 << 20
_resizing = threading.Lock()


def read_schema(path: Path) -> Schema:
    if not isinstance(schema := read_json_value(path, None), dict | bool):
        raise InputError(f"{path} {'holds no JSON schema' if path.exists() else 'does not exist'}")
    return schema


def check_size(schema: Schema) -> None:
    values: list[Any] = [schema]
    for value in values:
        values += value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
        if len(values) > _MOST_VALUES:
            raise InputError(f"the JSON schema has over {_MOST_VALUES:,} values, which is the limit")


def _on_a_deep_stack(work: Callable[[], "LLMatcher"]) -> "LLMatcher":
    with ThreadPoolExecutor(1) as pool:
        with _resizing:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _schema_text(schema: Schema) -> str:
    check_size(schema)
    try:
        whole = {} if schema is True else {"not": {}} if schema is False else dict(schema)
        return json.dumps(
            {**whole, "x-guidance": {**_LAYOUT, **whole.get("x-guidance", {})}}, allow_nan=False
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"the JSON schema is not valid: {error}") from None


def lark_rule(name: str, schema: Schema) -> str:
    return f"{name}: %json {_schema_text(schema)}"


class Guide:
    """Follows one reply through a grammar."""

    is_binding = True

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher, self._followed = matcher, 0

    def _follow(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise InputError(
                "the folder's settings forbid every token that the JSON schema allows; "
                "--ignore no_repeat_ngram_size, bad_words_ids or suppress_tokens does without them"
            )

    def is_complete_after(self, reply: Sequence[int]) -> bool:
        """Whether the grammar allows nothing more."""
        for token in reply[self._followed :]:
            self._follow(token)
            self._followed += 1
        return self.is_binding and self._matcher.is_stopped()

    def allowed(self) -> bytes | None:
        """A bit for each token that may come next."""
        if not self.is_binding:
            return None
        allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise InputError(
                f"the JSON schema cannot be followed: {self._matcher.get_error().splitlines()[0]}"
            )
        return allowed


class SchemaGuide:
    """For one tokenizer. It reads that at its first use."""

    def __init__(self, tokenizer: Path, stops: Collection[int]) -> None:
        self._path, self._stops = tokenizer, sorted(stops)

    @cached_property
    def words(self) -> "LLTokenizer":
        if not find_spec("llguidance"):
            raise ClinferError("a JSON schema needs llguidance: pip install 'clinfer[generate]'")
        from llguidance import LLTokenizer

        try:
            whole = LLTokenizer(text := read_text(self._path) or "")
            stops = [stop for stop in self._stops if 0 <= stop < whole.vocab_size]
            return LLTokenizer(text, eos_token=stops) if stops and stops != whole.eos_tokens else whole
        except ValueError as error:
            raise ModelError(f"a JSON schema cannot guide the tokenizer {self._path}: {error}") from None

    def matcher(self, grammar: str) -> "LLMatcher":
        words = self.words
        from llguidance import LLMatcher

        matcher = _on_a_deep_stack(lambda: LLMatcher(words, grammar, log_level=0))
        if faults := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise InputError(f"the JSON schema cannot be applied: {faults.strip().splitlines()[0]}")
        return matcher

    def guide(self, schema: Schema) -> Guide:
        return Guide(self.matcher(f'{{"grammars": [{{"json_schema": {_schema_text(schema)}}}]}}'))
