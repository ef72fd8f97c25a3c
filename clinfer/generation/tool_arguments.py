"""The two ways in which models write a call's arguments: as JSON, or key by key."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from clinfer.errors import InputError
from clinfer.generation.json_schema import lark_rule

Parameters = Mapping[str, Any]  # a JSON schema of an object
# Arguments that a template is given, so that it shows how it writes them.
NUMBERS = {"probe_key": 71717, "second_key": 82828}
TEXTS = {"probe_key": "probe_text", "second_key": "second_text"}
_NOTES = {"title", "description", "default", "examples", "$schema", "$defs", "definitions", "type"}
_KEY_BY_KEY = _NOTES | {"properties", "required", "additionalProperties"}


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Speller:
    """Writes a template's text in a grammar."""

    def __init__(self, specials: Mapping[str, int]) -> None:
        self._specials = specials
        self._special = "|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)"

    def __call__(self, text: str) -> str:
        """Letter by letter, since llguidance's lexer never goes back to a shorter word."""
        parts = re.findall(f"{self._special}|.", text, re.DOTALL)
        return " ".join(f"<[{self._specials[x]}]>" if x in self._specials else json_text(x) for x in parts)

    def rules_of_text_until(self, name: str, end: str) -> str:
        plain = re.split(self._special, end)[0]
        text = f"/(.|\\n)*/ {json_text(plain)}"
        if plain == end:
            return f"{name}[lazy]: {text}"
        return f"{name}: {name.upper()} {self(end.removeprefix(plain))}\n{name.upper()}: {text}"


@dataclass(frozen=True)
class AsJson:
    before: str  # between the name and the JSON

    def rules(self, name: str, schema: Parameters, spelled: Speller, is_strict: bool) -> Iterator[str]:
        yield f"{name}: {spelled(self.before)} {name}_json"
        yield lark_rule(f"{name}_json", schema)

    def read(self, text: str, schema: Parameters, followers: tuple[str, ...]) -> tuple[str, str]:
        """The JSON, as far as it goes, and the text after it."""
        text, end = text[len(self.before) :], len(text)
        with suppress(ValueError, RecursionError):
            end = json.JSONDecoder().raw_decode(text)[1]
        return text[:end], text[end:]


def _properties(schema: Parameters) -> dict[str, Any]:
    named, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(named, dict) and isinstance(required, list) and {*map(type, required)} <= {str}):
        raise InputError("a tool's properties must be an object, and those that it requires a list of names")
    if not all(isinstance(value, dict | bool) for value in named.values()):
        raise InputError("each of a tool's properties must have a schema")
    return named | {key: True for key in required if key not in named}


def loosened(schema: Parameters) -> Parameters:
    """Only its keys, and their types."""
    kinds = {
        key: {"type": value["type"]} if isinstance(value, dict) and "type" in value else {}
        for key, value in _properties(schema).items()
    }
    return {"type": "object", "properties": kinds, "required": schema.get("required", [])}


@dataclass(frozen=True)
class KeyByKey:
    """As tags or as Python's keywords. A value is JSON, unless it is a text that needs no escapes."""

    first: str  # between the name and the first key
    between: str
    empty: str  # after the name, in the place of all that
    around_json: tuple[str, str]  # after the key, and after the value
    around_text: tuple[str, str] | None

    @classmethod
    def learned(cls, numbers: str, texts: str, nothing: str) -> "tuple[KeyByKey, str] | None":
        """With what closes the call. These are what follows its name, for NUMBERS, TEXTS and no arguments."""
        pattern = "(.*?)probe_key(.+?){}(.+?)second_key(?:\\2){}(.+)"
        found = re.fullmatch(pattern.format(*NUMBERS.values()), numbers, re.DOTALL)
        quoted = re.fullmatch(pattern.format(*TEXTS.values()), texts, re.DOTALL)
        if not (found and quoted and quoted[3].endswith(found[3])):
            return None
        first, assign, between, closing = found.groups()
        shared = os.path.commonprefix([between, closing])  # noqa: RUF071
        close, quote = shared[: shared.rfind(">") + 1], quoted[3].removesuffix(between)
        between, closing = between.removeprefix(close), closing.removeprefix(close)
        if not (nothing.endswith(closing) and quote + close):
            return None
        around_text = None if quote in ('"', "'") else (quoted[2], quote + close)
        return cls(first, between, nothing.removesuffix(closing), (assign, close), around_text), closing

    def _around(self, schema: Any) -> tuple[bool, str, str]:
        """Whether the value is a bare text, and what stands before and after it."""
        if self.around_text and isinstance(schema, dict) and schema.get("type") == "string":
            return True, *self.around_text
        return False, *self.around_json

    def rules(self, name: str, schema: Parameters, spelled: Speller, is_strict: bool) -> Iterator[str]:
        """Keys keep the schema's order. Rule `from{n}` starts with a key, and `after{n}` follows one."""
        properties, required = _properties(schema), schema.get("required", [])
        unenforced = schema.keys() - _KEY_BY_KEY
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        for n, (key, value) in enumerate(properties.items()):
            (is_text, before, after), own = self._around(value), f"{name}_value{n}"
            if not is_text:
                yield f"{own}: {own}_json {spelled(after)}"
                yield lark_rule(f"{own}_json", shared | value if "$ref" in json_text(value) else value)
            elif isinstance(choices := value.get("enum"), list) and {*map(type, choices)} == {str}:
                yield f"{own}: ({' | '.join(map(spelled, choices))}) {spelled(after)}"
            else:
                yield spelled.rules_of_text_until(own, after)
            unenforced |= value.keys() - _NOTES - {"enum"} if is_text else set()
            pair, is_last = f"{spelled(key + before)} {own}", n + 1 == len(properties)
            rest, may_skip = "" if is_last else f"{name}_after{n + 1}", key not in required
            later = f"| {name}_from{n + 1}" if may_skip and not is_last else ""
            yield f"{name}_from{n}: {pair} {rest} {later}"
            yield f"{name}_after{n}: ({spelled(self.between)} {pair}){'?' if may_skip else ''} {rest}"
        if is_strict and unenforced:
            raise InputError(f"{min(unenforced)} cannot be enforced in the calls that this model writes")
        some = [f"{spelled(self.first)} {name}_from0"] if properties else []
        yield f"{name}: {' | '.join(some if required else [*some, spelled(self.empty)])}"

    def read(self, text: str, schema: Parameters, followers: tuple[str, ...]) -> tuple[str, str]:
        """As `AsJson` does. Unless one of the `followers` comes next, the JSON is left open."""
        values: dict[str, Any] = {}
        with suppress(ValueError, RecursionError):
            for key, value in _properties(schema).items():
                is_text, before, after = self._around(value)
                if text.startswith(start := (self.between if values else self.first) + key + before):
                    rest = text.removeprefix(start)
                    end = rest.index(after) if is_text else json.JSONDecoder().raw_decode(rest)[1]
                    values[key] = rest[:end] if is_text else json.loads(rest[:end])
                    text = rest[end:].removeprefix(after)
        text = text if values else text.removeprefix(self.empty)
        return (json_text(values), text) if text.startswith(followers) else (json_text(values)[:-1], "")
