"""Runs a text encoder on rows of tokens. Rows of nearly one length share a run."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clinfer.engine.model import Model
from clinfer.errors import InputError, ModelError, UnsupportedError
from clinfer.files.model_folder import beside
from clinfer.generation.tables import index_limits
from clinfer.generation.tokenizer import Tokenizer
from clinfer.ir.graph import Port
from clinfer.ir.tensor import Array
from clinfer.tasks.embedding_settings import EmbeddingSettings
from clinfer.tasks.pooling import Head, token_weights

# Tokens in a run. On a CPU the activations then stay in its caches.
_CPU_BATCH, _GPU_BATCH = 1024, 16384
_MOST_PADDING = 1 / 32  # of a batch's tokens
_FEW_ROWS = 128
_CHARACTERS_PER_TOKEN = 32  # more than any real text has
_ROLES = ("past", "mask", "type", "segment", "position")  # words in the names of inputs


class Row(NamedTuple):
    tokens: list[int]
    was_cut: bool = False
    skipped: int = 0  # tokens at its start that pooling leaves out
    types: Sequence[int] = ()  # of a pair: the text that each token belongs to


def _role(port: Port) -> str:
    return next((word for word in _ROLES if word in port.name.lower()), "tokens")


def _fixed(port: Port, axis: int) -> int | None:
    return size if port.shape and isinstance(size := port.shape[axis], int) else None


class TextEncoder:
    """Any number of threads may call it. A subclass fills the head, which makes a row's result."""

    def __init__(self, session: Model, model: Path) -> None:
        self._session = session
        self._ports = [port for port in session.inputs if port.name not in session.optional]
        tokens = self._token_input()
        self._settings = settings = EmbeddingSettings(model)
        self._tokenizer = tokenizer = Tokenizer(beside(model, "tokenizer.json"))
        self._head = head = self._make_head()
        source, ports = session.source, [*session.inputs, *head.weights.values()]
        self._runner = session.runner_of(cache(lambda: head.added_to(source.graph)), ports)

        tables = index_limits(session.outline)
        self._vocabulary, self._has_mask = tables.get(tokens.name), "mask" in map(_role, self._ports)
        self._rows, self._width = _fixed(tokens, 0), _fixed(tokens, 1)
        positions = [tables.get(port.name) for port in self._ports if _role(port) == "position"]
        self.longest = min(filter(None, [settings.longest_text, self._width, *positions]), default=None)
        self._padding = next(filter(None, map(tokenizer.id_of, ("[PAD]", "<pad>", "<|pad|>"))), 0)
        self._is_cpu = session.engine.info.is_cpu
        self._budget = _CPU_BATCH if self._is_cpu else _GPU_BATCH

    def _make_head(self) -> Head:
        raise NotImplementedError

    def _token_input(self) -> Port:
        others = [port for port in self._ports if _role(port) == "tokens"]
        tokens = next((x for x in others if x.dtype is not None and x.dtype.kind in "iu"), None)
        if tokens is None or len(tokens.shape or (None, None)) != 2:
            raise ModelError("the model is no text encoder: it takes no matrix of token ids")
        if unknown := [port.name for port in others if port is not tokens]:
            raise UnsupportedError(f"the model needs the input {unknown[0]!r}, which a text does not give")
        return tokens

    def _tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Each is framed. Of a very long text, only as much as is sure to be cut."""
        texts = [text.lower() for text in texts] if self._settings.lowers_case else texts
        if not self.longest:
            return self._tokenizer.encode_all(texts)
        most = _CHARACTERS_PER_TOKEN * self.longest
        part = slice(-most, None) if self._settings.cuts_start else slice(most)
        rows = self._tokenizer.encode_all([text[part] for text in texts])
        return [
            self._tokenizer.encode(text, is_framed=True)
            if len(text) > most and len(row) < 2 * self.longest
            else row
            for text, row in zip(texts, rows)
        ]

    def batches(self, rows: Sequence[Row]) -> Iterator[Array]:
        """Rows of nearly one length, by their numbers. The longest come first, so memory is taken once.

        Empty rows come last, and make a batch of their own.
        """
        lengths = np.array([len(row.tokens) for row in rows], np.int64)
        order, start = np.argsort(-lengths, kind="stable"), 0
        while start < len(order) and (width := int(lengths[order[start]])):
            chosen = order[start : start + (self._rows or max(self._budget // (self._width or width), 1))]
            padding = np.cumsum(width - lengths[chosen])
            if not self._has_mask:
                chosen = chosen[padding == 0]
            elif not (self._rows or self._width):
                chosen = chosen[padding <= _MOST_PADDING * self._budget * (1 if self._is_cpu else 8)]
            chosen = chosen[lengths[chosen] > 0]
            yield chosen
            start += len(chosen)
        if start < len(order):
            yield order[start:]

    def first_batch(self, rows: Sequence[Row]) -> Array:
        """One with the first row, when the others can wait for further rows of their length."""
        lengths = np.array([len(row.tokens) for row in rows], np.int64)
        if len(rows) > _FEW_ROWS or self._rows or self._width or not (self._has_mask and lengths.all()):
            return next(batch for batch in self.batches(rows) if 0 in batch)
        # The stretch of the sorted rows that wastes least for each. A run costs as much as some padding.
        order = np.argsort(-lengths, kind="stable")
        place, totals = int(order.argmin()), np.cumsum([0, *lengths[order]])
        starts, ends = np.arange(place + 1)[:, None], np.arange(place + 1, len(rows) + 1)
        sizes = (ends - starts) * lengths[order][starts]
        waste = (sizes - totals[ends] + totals[starts] + _MOST_PADDING * self._budget) / (ends - starts)
        waste[(sizes > self._budget) & (ends - starts > 1)] = np.inf
        start, end = np.unravel_index(waste.argmin(), waste.shape)
        return order[start : ends[end]]

    def _feeds(self, rows: list[Row]) -> dict[str, Array]:
        rows = rows + rows[:1] * ((self._rows or 0) - len(rows))
        lengths = np.array([len(row.tokens) for row in rows])
        width = self._width or int(lengths.max())
        mask = np.arange(width) < lengths[:, None]
        if not self._has_mask and not mask.all():
            raise InputError(f"the model has no mask for padding, so each text must have {width} tokens")
        ids, types = np.full(mask.shape, self._padding, np.int64), np.zeros(mask.shape, np.int64)
        ids[mask] = [token for row in rows for token in row.tokens]
        if rows[0].types:
            types[mask] = [kind for row in rows for kind in row.types]
        if self._vocabulary and ids.max() >= self._vocabulary:
            raise ModelError(
                f"the tokenizer gives the id {ids.max()}, and the model has only {self._vocabulary:,} "
                "tokens: they do not belong together"
            )
        known = {"tokens": ids, "mask": mask, "position": np.arange(width) * mask}
        feeds = {}
        for port in self._ports:
            if (role := _role(port)) == "past":  # a decoder's cache, which is empty
                sizes = [size if isinstance(size, int) else 0 for size in port.shape or (0,)]
                feeds[port.name] = np.zeros((len(rows), *sizes[1:]), port.dtype)
            else:
                feeds[port.name] = known.get(role, types).astype(port.dtype or np.int64)
        skipped = np.array([[row.skipped] for row in rows])
        for mode, port in self._head.weights.items():
            feeds[port.name] = token_weights(mode, lengths, width, skipped)
        return feeds

    def run(self, batch: list[Row]) -> Array:
        """A row of float32 for each of a batch. One with no tokens at all gets zeros."""
        if not batch[0].tokens:
            width = self.run([Row([self._padding] * (self._width or 1))]).shape[1]
            return np.zeros((len(batch), width), np.float32)
        feeds = self._feeds(batch)

        def attempt() -> Array:
            with self._session.stream() as stream:
                return np.asarray(self._runner.start(feeds, [self._head.result], stream).outputs()[0])

        return self._session.widened.curing(self._runner, attempt)[: len(batch), : self._settings.width]

    def warm(self) -> None:
        """Plans one text and a full batch, at lengths for which a device may choose other kernels."""
        longest = min(self.longest or 512, 512)
        lengths = {self._width} if self._width else {min(n, longest) for n in (8, 32, 128, 512)}
        for length in sorted(lengths, reverse=True):
            for count in {self._rows} if self._rows else {max(self._budget // length, 1), 4, 1}:
                self.run([Row([self._padding] * length)] * count)
