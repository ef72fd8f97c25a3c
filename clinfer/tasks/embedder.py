"""Texts in, a vector for each out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clinfer.engine.model import Model
from clinfer.errors import InputError
from clinfer.ir.tensor import Array
from clinfer.tasks.embedding_settings import POOLINGS
from clinfer.tasks.pooling import Head, pooled_output, unnormalized
from clinfer.tasks.text_encoder import Row, TextEncoder

_WINDOW_TEXTS, _WINDOW_CHARACTERS = 8192, 1 << 22  # which are sorted by length together

Progress = Callable[[int], None] | None  # hears how many texts of a window are done


@dataclass(frozen=True)
class Embeddings:
    vectors: Array  # float32, a row for each text
    tokens: int  # that the model read
    cut: int  # texts that were too long


def shortened(vectors: Array, width: int) -> Array:
    """The first elements of each, scaled to the length that the whole has."""
    if width > vectors.shape[1]:
        raise InputError(f"the model's vectors have {vectors.shape[1]:,} dimensions, not {width:,}")
    whole, part = (np.linalg.norm(x, axis=1, keepdims=True) for x in (vectors, vectors[:, :width]))
    return np.asarray(vectors[:, :width] * (whole / np.maximum(part, 1e-12)))


class Embedder(TextEncoder):
    """`pooling` and `normalize` override the folder."""

    def __init__(
        self, session: Model, model: Path, pooling: str | None = None, normalize: bool | None = None
    ) -> None:
        if pooling not in (None, *POOLINGS):
            raise InputError(f"--pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}")
        self._pooling, self._normalize = pooling, normalize
        self.notes: list[str] = []  # what was assumed
        super().__init__(session, model)

    def _make_head(self) -> Head:
        graph, pooling, normalize = self._session.outline, self._pooling, self._normalize
        head, modules, own = Head(), self._settings.modules, None if pooling else pooled_output(graph)
        is_described = modules is not None or (own is not None and own.name == "sentence_embedding")
        if own:
            head.take(unnormalized(graph, own.name) if normalize is False else own.name)
            modules = [module for module in (modules or [])[-1:] if module.kind == "Normalize"]
        else:
            modes = (pooling,) if pooling else self._settings.poolings
            head.pool(graph, modes or ("mean",))
            self.notes += [] if modes else ["is the mean over its text's tokens"]
        for module in modules or ():
            if module.kind != "Pooling" and (module.kind != "Normalize" or normalize is not False):
                head.apply(module)
        if normalize or (normalize is None and not is_described):
            head.normalize()
            self.notes += [] if normalize else ["is scaled to length 1"]
        if self.notes:
            self.notes = [
                f"no sentence-transformers files say otherwise, so a vector {' and '.join(self.notes)}"
            ]
        return head

    def _cut(self, tokens: list[int]) -> list[int]:
        """The special tokens around the text stay."""
        if not self.longest or (excess := len(tokens) - self.longest) <= 0:
            return tokens
        opening, closing = map(len, self._tokenizer.frame)
        start = opening if self._settings.cuts_start else max(self.longest - closing, 0)
        return tokens[:start] + tokens[start + excess :]

    def _row(self, tokens: list[int], skipped: int = 0) -> Row:
        return Row(kept := self._cut(tokens), len(kept) < len(tokens), skipped)

    def rows(self, texts: Sequence[str], prompt_name: str | None = None) -> list[Row]:
        prompt = self._settings.prompt(prompt_name)
        is_pooled = self._settings.pools_prompt or not prompt
        skipped = 0 if is_pooled else len(self._tokenize([prompt])[0]) - len(self._tokenizer.frame[1])
        return [self._row(tokens, skipped) for tokens in self._tokenize([prompt + text for text in texts])]

    def row_of(self, tokens: list[int]) -> Row:
        """They must be framed, which also tells the model's own ids from another tokenizer's."""
        opening, closing = self._tokenizer.frame
        if tokens[: len(opening)] != opening or tokens[len(tokens) - len(closing) :] != closing:
            raise InputError(
                f"these are not ids of the model's tokenizer, whose texts start with {opening} and end with "
                f"{closing}: send the text itself"
            )
        if self._vocabulary and max(tokens, default=0) >= self._vocabulary:
            raise InputError(f"the model has {self._vocabulary:,} tokens, and none with the id {max(tokens)}")
        return self._row(tokens)

    def embed(
        self, texts: Sequence[str], prompt_name: str | None = None, progress: Progress = None
    ) -> Embeddings:
        rows, vectors, done = self.rows(texts, prompt_name), np.zeros((0, 0), np.float32), 0
        for chosen in self.batches(rows):
            found = self.run([rows[at] for at in chosen])
            vectors = vectors if done else np.zeros((len(rows), found.shape[1]), np.float32)
            vectors[chosen], done = found, done + len(chosen)
            if progress:
                progress(done)
        return Embeddings(vectors, sum(len(row.tokens) for row in rows), sum(row.was_cut for row in rows))

    def stream(
        self, texts: Iterable[str], prompt_name: str | None = None, progress: Progress = None
    ) -> Iterator[Embeddings]:
        """For any number of texts, in their order and in bounded memory."""
        window: list[str] = []
        characters = 0
        for text in texts:
            window.append(text)
            characters += len(text)
            if len(window) == _WINDOW_TEXTS or characters >= _WINDOW_CHARACTERS:
                yield self.embed(window, prompt_name, progress)
                window, characters = [], 0
        if window:
            yield self.embed(window, prompt_name, progress)
