"""Prints text that may hold names from models and files, so that the terminal obeys none of it."""

import json
import math
import sys
import unicodedata
from collections.abc import Mapping
from typing import Any

JSON_VERSION = 1
_is_mid_text = False


def _is_harmless(character: str) -> bool:
    # Joiners and wide spaces are part of ordinary words in several scripts.
    return character.isprintable() or character in "\u200c\u200d" or unicodedata.category(character) == "Zs"


def plain(text: str) -> str:
    """Control characters, line breaks among them, are spelled out."""
    return "".join(c if _is_harmless(c) else c.encode("unicode_escape").decode() for c in text)


def is_mid_text() -> bool:
    """Whether a running text has left a line open, which a message would cut into."""
    return _is_mid_text


def show(line: str) -> None:
    print(plain(line))


def tell(line: str) -> None:
    print(plain(line), file=sys.stderr)


def show_text(piece: str) -> None:
    """Part of a running text, at once. Its line breaks and tabs stay."""
    global _is_mid_text
    _is_mid_text = not piece.endswith("\n") if piece else _is_mid_text
    print("".join(c if c in "\n\t" else plain(c) for c in piece), end="", flush=True)


def _jsonable(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become strings."""
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def show_json(record: Mapping[str, Any], is_one_line: bool = False) -> None:
    whole = _jsonable({"version": JSON_VERSION, **record})
    print(json.dumps(whole, indent=None if is_one_line else 1), flush=is_one_line)
