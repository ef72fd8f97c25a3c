"""A folder's tokenizer.json, with a way to keep the spelling of a special token as text."""

import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers

from clinfer.errors import InputError, ModelError
from clinfer.files.model_folder import read_json, read_text
from clinfer.generation.byte_level import spelled_bytes

# Version 1 has another interface. Exporters need transformers 4, which keeps the library below it.
_IS_COMPILED = hasattr(tokenizers.Tokenizer, "compile")


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


def _build(text: str, path: Path) -> Any:
    try:
        built: Any = tokenizers.Tokenizer.from_str(text)
        if _IS_COMPILED:
            built.padding = built.truncation = None
            return built.compile()
        built.no_padding()
        built.no_truncation()
        return built
    except Exception as error:  # version 0 has no class of its own for them
        raise ModelError(f"the tokenizer {path} is damaged: {error}") from None


class Tokenizer:
    def __init__(self, path: Path) -> None:
        if (text := read_text(path)) is None:
            raise ModelError(f"the tokenizer {path} is missing: copy it from the model that was exported")
        self._path, self._plain = path, _build(text, path)
        added = self._plain.added_tokens if _IS_COMPILED else self._plain.get_added_tokens_decoder()
        self.added: dict[int, str] = {number: token.content for number, token in added.items()}
        self.special = {token.content for token in added.values() if token.special}
        self._mark = secrets.token_hex(8)  # no text holds it, and no normaliser or template filter breaks it
        self._renamings: dict[frozenset[str], Any] = {}

    def id_of(self, spelling: str | None) -> int | None:
        return self._plain.token_to_id(spelling) if spelling else None

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before a text, and those that go after it."""
        bare, framed = (self.encode("a", is_framed=is_framed) for is_framed in (False, True))
        start = next((at for at in range(len(framed)) if framed[at:][: len(bare)] == bare), 0)
        return framed[:start], framed[start + len(bare) :]

    @cached_property
    def pair_frame(self) -> list[tuple[int | None, int]]:
        """The special tokens around two texts, with None in the place of each text; each with its type."""
        texts = [self.encode("a"), self.encode("b")]
        pair = self._plain.encode(("a", "b")) if _IS_COMPILED else self._plain.encode("a", "b")
        frame: list[tuple[int | None, int]] = []
        at = 0
        while at < len(pair.ids):
            is_text = bool(texts) and pair.ids[at:][: len(texts[0])] == texts[0]
            frame.append((None if is_text else pair.ids[at], pair.type_ids[at]))
            at += len(texts.pop(0)) if is_text else 1
        if texts:
            raise ModelError(f"the tokenizer {self._path} cannot join two texts")
        return frame

    def bytes_of(self, token: int) -> bytes:
        """In the middle of a text. They may be part of a character. A special token gives its spelling."""
        before = self.encode("a")
        text = self.added.get(token) or self.decode([*before, token]).removeprefix(self.decode(before))
        if "\ufffd" not in text or "\ufffd" in (piece := self._plain.id_to_token(token)):
            return text.encode()
        return bytes.fromhex(piece[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", piece) else spelled_bytes(piece)

    def special_spelling(self, token: int) -> str:
        """Empty for a token that has text."""
        return spelling if (spelling := self.added.get(token, "")) in self.special else ""

    def decode(self, ids: Sequence[int], *, keeps_special: bool = False) -> str:
        """Special tokens have no text, and nor have the spare rows of a padded table."""
        known = [number for number in ids if self._plain.id_to_token(number) is not None]
        return str(self._plain.decode(known, skip_special_tokens=not keeps_special))

    def decode_stream(self, before: Sequence[int]) -> Callable[[int], str | None]:
        """Gives each next token's text, or None while a character is incomplete."""
        if self.decode(before).endswith("\ufffd"):  # the library would wait for more, then repeat it all
            before = self.encode("a")
        stream: Any = tokenizers.decoders.DecodeStream
        if _IS_COMPILED:
            return partial(stream(self._plain, list(before), skip_special_tokens=True).step)
        return partial(stream(list(before), skip_special_tokens=True).step, self._plain)

    def quote(self, text: str, spellings: Collection[str]) -> str:
        """Hides these added tokens, wherever `text` spells them, until `encode` reads them as plain text."""
        numbers = {spelling: number for number, spelling in self.added.items()}
        return re.sub(_any_of(spellings), lambda found: f"{self._mark}x{numbers[found[0]]}x", text)

    def encode(self, text: str, *, is_framed: bool = False, guarded: Collection[str] = ()) -> list[int]:
        """`is_framed` adds what the tokenizer puts around any text. `guarded` holds all that was quoted."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("the text holds bytes that are not UTF-8") from None
        tokenizer = self._plain
        if self._mark in text:
            # The real tokens take other names, so that nothing else can turn into them.
            tokenizer = self._renamed(frozenset(guarded))
            text = re.sub(
                rf"{self._mark}x(\d+)x|{_any_of(guarded)}",
                lambda found: self.added[int(found[1])] if found[1] else self._mark + found[0],
                text,
            )
        try:
            return list(tokenizer.encode(text, add_special_tokens=is_framed).ids)
        except Exception as error:
            raise InputError(f"the tokenizer {self._path} cannot encode the text: {error}") from None

    def encode_as_text(self, text: str) -> list[int]:
        """Framed, with no other special token whatever it spells."""
        if not any(spelling in text for spelling in self.special):
            return self.encode(text, is_framed=True)
        opening, closing = self.frame
        return [*opening, *self.encode(self.quote(text, self.special), guarded=self.special), *closing]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """Each is framed. The library works on several at once."""
        try:
            return [encoding.ids for encoding in self._plain.encode_batch(list(texts))]
        except Exception:
            return [self.encode(text, is_framed=True) for text in texts]  # which explains the fault

    def _renamed(self, spellings: frozenset[str]) -> Any:
        if spellings not in self._renamings:
            spec = read_json(self._path)
            _rename(spec, {spelling: self._mark + spelling for spelling in spellings})
            self._renamings[spellings] = _build(json.dumps(spec), self._path)
        return self._renamings[spellings]


def _rename(spec: dict[str, Any], names: dict[str, str]) -> None:
    """Gives tokens other spellings, and leaves every id as it is."""
    model = spec["model"]
    spec["post_processor"] = None
    for token in spec["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(piece, piece): number for piece, number in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if names.keys().isdisjoint([*pair, "".join(pair)])]


class TextStream:
    """Turns tokens into text as they come, and loses no bytes that fail to make a character."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self.tokenizer, self._step = tokenizer, tokenizer.decode_stream(before)
        self._unshown: list[int] = []

    def add(self, token: int) -> str:
        self._unshown.append(token)
        try:
            text = self._step(token)
        except Exception:  # with byte fallback, a stray byte spoils the character already shown before it
            text, self._step = self.finish(), self.tokenizer.decode_stream(self._unshown)
        if text:
            self._unshown = []
        return text or ""

    def finish(self) -> str:
        return self.tokenizer.decode(self._unshown)
