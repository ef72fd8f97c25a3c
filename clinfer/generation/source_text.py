"""How the text that goes into and comes out of an encoder-decoder model differs from a plain decoder's."""

import re
from collections.abc import Callable, Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError, InputError, ModelError
from clinfer.files.model_folder import beside, read_json
from clinfer.generation.tokenizer import TextStream, Tokenizer

_END, _UNKNOWN, _PADDING = "</s>", "<unk>", "<pad>"
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class SourceText:
    """Each turn stands alone. Special tokens count, as T5's <extra_id_0> must."""

    continues_text = False

    def __init__(self, tokenizer: Tokenizer, system: str | None) -> None:
        if system is not None:
            raise InputError(
                "--system needs a chat template: the model's folder has none, or --raw was given"
            )
        self._tokenizer = tokenizer

    def tokens_for(self, prompt: str) -> list[int]:
        return self._tokenizer.encode(prompt, is_framed=True)

    def remember(self, prompt: str, reply: str) -> None:
        pass


class TidyStream(TextStream):
    """For clean_up_tokenization_spaces, which takes the space from before punctuation and contractions."""

    _waiting = ""

    @staticmethod
    def _tidied(text: str) -> str:
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
        return text

    def add(self, token: int) -> str:
        waiting, self._waiting = self._waiting, ""  # `add` may call `finish`
        text = waiting + super().add(token)
        ready = re.sub(r"( (n'?|'[vr]?)?)+\Z", "", text)
        self._waiting = text[len(ready) :]
        return self._tidied(ready)

    def finish(self) -> str:
        return self._tidied(self._waiting + super().finish())


def _sentence_pieces(path: Path) -> Any:
    if not find_spec("sentencepiece"):
        raise ClinferError(f"{path} needs sentencepiece: pip install 'clinfer[generate]'")
    import sentencepiece

    try:
        return sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
    except (OSError, RuntimeError):
        raise ModelError(f"the tokenizer {path} is missing or damaged") from None


def _vocabulary(path: Path) -> dict[str, int]:
    ids = read_json(path)
    if not {_END, _UNKNOWN} <= ids.keys() or any(type(number) is not int for number in ids.values()):
        raise ModelError(f"the vocabulary {path} is missing or damaged")
    return ids


class MarianTokenizer(Tokenizer):
    """Marian's models have no tokenizer.json, but a SentencePiece model for each language."""

    def __init__(self, source: Path) -> None:
        self._source, self._target = map(_sentence_pieces, (source, source.with_name("target.spm")))
        self._ids = _vocabulary(source.with_name("vocab.json"))
        own = source.with_name("target_vocab.json")
        self._target_ids = _vocabulary(own) if own.exists() else self._ids
        self._pieces = {number: piece for piece, number in self._target_ids.items()}
        self.special = {_END, _UNKNOWN, _PADDING} & self._target_ids.keys()
        self.added = {self._target_ids[piece]: piece for piece in self.special}

    def id_of(self, spelling: str | None) -> int | None:
        return self._target_ids.get(spelling or "")

    def encode(self, text: str, *, is_framed: bool = False, guarded: Collection[str] = ()) -> list[int]:
        """A text may start with the target language, as >>fra<<."""
        code = re.match(r"(>>.*?<<)?", text)
        assert code is not None
        try:
            pieces = self._source.encode(text[code.end() :].encode(), out_type=str)
        except UnicodeEncodeError:
            raise InputError("the text holds bytes that are not UTF-8") from None
        pieces = [*filter(None, [code[0]]), *pieces, *([_END] if is_framed else [])]
        return [self._ids.get(piece, self._ids[_UNKNOWN]) for piece in pieces]

    def encode_as_text(self, text: str) -> list[int]:
        return self.encode(text, is_framed=True)  # SentencePiece finds no special token in a text

    def bytes_of(self, token: int) -> bytes:
        return self._pieces.get(token, "").replace("▁", " ").encode()

    def decode(self, ids: Sequence[int], *, keeps_special: bool = False) -> str:
        pieces = [
            self._pieces[n] for n in ids if n in self._pieces and (keeps_special or n not in self.added)
        ]
        return str(self._target.decode_pieces(pieces)).replace("▁", " ").strip()

    def decode_stream(self, before: Sequence[int]) -> Callable[[int], str | None]:
        ids, shown = list(before), len(self.decode(before))

        def step(token: int) -> str | None:
            nonlocal shown
            ids.append(token)
            if (text := self.decode(ids)).endswith("\ufffd"):
                return None
            new, shown = text[shown:], len(text)
            return new

        return step


def open_tokenizer(model: Path) -> Tokenizer:
    source = beside(model, "source.spm")
    return MarianTokenizer(source) if source.exists() else Tokenizer(beside(model, "tokenizer.json"))


def tidies_spaces(model: Path) -> bool:
    return bool(read_json(beside(model, "tokenizer_config.json")).get("clean_up_tokenization_spaces"))
