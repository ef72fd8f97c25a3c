"""Texts in, a vector for each out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from clinfer.engine.model import Model
from clinfer.errors import InputError, ModelError, UnsupportedError
from clinfer.files.model_folder import beside
from clinfer.generation.tables import index_limits
from clinfer.generation.tokenizer import Tokenizer
from clinfer.ir.graph import Graph, Port
from clinfer.ir.tensor import Array
from clinfer.tasks.embedding_settings import POOLINGS, EmbeddingSettings
from clinfer.tasks.pooling import Head, pooled_output, token_weights, unnormalized

# Tokens in a run. On a CPU the activations then stay in its caches.
_CPU_BATCH, _GPU_BATCH = 1024, 16384
_MOST_PADDING = 1 / 32  # of a batch's tokens
_WINDOW_TEXTS, _WINDOW_CHARACTERS = 8192, 1 << 22  # which are sorted by length together
_CHARACTERS_PER_TOKEN = 32  # more than any real text has
_ROLES = ("past", "mask", "type", "segment", "position")  # words in the names of inputs

Progress = Callable[[int], None] | None  # hears how many texts of a window are done


@dataclass(frozen=True)
class Embeddings:
    vectors: Array  # float32, a row for each text
    tokens: int  # that the model read
    cut: int  # texts that were too long


def _role(port: Port) -> str:
    return next((word for word in _ROLES if word in port.name.lower()), "tokens")


def _fixed(port: Port, axis: int) -> int | None:
    return size if port.shape and isinstance(size := port.shape[axis], int) else None


class Embedder:
    """Any number of threads may call it. `pooling` and `normalize` override the folder."""

    def __init__(
        self, session: Model, model: Path, pooling: str | None = None, normalize: bool | None = None
    ) -> None:
        if pooling not in (None, *POOLINGS):
            raise InputError(f"--pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}")
        graph, self._session = session.outline, session
        self._ports = [port for port in session.inputs if port.name not in session.optional]
        tokens = self._token_input()
        self._settings = settings = EmbeddingSettings(model)
        self._tokenizer = tokenizer = Tokenizer(beside(model, "tokenizer.json"))
        self.notes: list[str] = []  # what was assumed
        self._head = head = self._make_head(graph, pooling, normalize)
        source, ports = session.source, [*session.inputs, *head.weights.values()]
        self._runner = session.runner_of(cache(lambda: head.added_to(source.graph)), ports)

        tables = index_limits(graph)
        self._vocabulary, self._has_mask = tables.get(tokens.name), "mask" in map(_role, self._ports)
        self._rows, self._width = _fixed(tokens, 0), _fixed(tokens, 1)
        positions = [tables.get(port.name) for port in self._ports if _role(port) == "position"]
        self.longest = min(filter(None, [settings.longest_text, self._width, *positions]), default=None)
        self._padding = next(filter(None, map(tokenizer.id_of, ("[PAD]", "<pad>", "<|pad|>"))), 0)
        bare, framed = (tokenizer.encode("a", is_framed=is_framed) for is_framed in (False, True))
        self._opening = next((at for at in range(len(framed)) if framed[at:][: len(bare)] == bare), 0)
        self._closing = len(framed) - len(bare) - self._opening  # special tokens, which a cut leaves

    def _token_input(self) -> Port:
        others = [port for port in self._ports if _role(port) == "tokens"]
        tokens = next((x for x in others if x.dtype is not None and x.dtype.kind in "iu"), None)
        if tokens is None or len(tokens.shape or (None, None)) != 2:
            raise ModelError("the model is no text encoder: it takes no matrix of token ids")
        if unknown := [port.name for port in others if port is not tokens]:
            raise UnsupportedError(f"the model needs the input {unknown[0]!r}, which a text does not give")
        return tokens

    def _make_head(self, graph: Graph, pooling: str | None, normalize: bool | None) -> Head:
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

    def _tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Of a very long text, only as much as is sure to be cut."""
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

    def _cut(self, row: list[int]) -> list[int]:
        if not self.longest or (excess := len(row) - self.longest) <= 0:
            return row
        start = self._opening if self._settings.cuts_start else max(self.longest - self._closing, 0)
        return row[:start] + row[start + excess :]

    def _batches(self, lengths: Array) -> Iterator[Array]:
        """Texts of nearly one length, by their numbers. The longest come first, so memory is taken once."""
        order, start = np.argsort(-lengths, kind="stable"), 0
        is_cpu = self._session.engine.info.is_cpu
        budget = _CPU_BATCH if is_cpu else _GPU_BATCH
        while start < len(order) and (width := int(lengths[order[start]])):
            chosen = order[start : start + (self._rows or max(budget // (self._width or width), 1))]
            padding = np.cumsum(width - lengths[chosen])
            if not self._has_mask:
                chosen = chosen[padding == 0]
            elif not (self._rows or self._width):
                chosen = chosen[padding <= _MOST_PADDING * budget * (1 if is_cpu else 8)]
            chosen = chosen[lengths[chosen] > 0]
            yield chosen
            start += len(chosen)

    def _feeds(self, rows: list[list[int]], skipped: int) -> dict[str, Array]:
        rows = rows + rows[:1] * ((self._rows or 0) - len(rows))
        lengths = np.array([len(row) for row in rows])
        width = self._width or int(lengths.max())
        mask = np.arange(width) < lengths[:, None]
        if not self._has_mask and not mask.all():
            raise InputError(f"the model has no mask for padding, so each text must have {width} tokens")
        ids = np.full(mask.shape, self._padding, np.int64)
        ids[mask] = [token for row in rows for token in row]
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
                feeds[port.name] = known.get(role, 0 * ids).astype(port.dtype or np.int64)
        for mode, port in self._head.weights.items():
            feeds[port.name] = token_weights(mode, lengths, width, skipped)
        return feeds

    def _run(self, feeds: dict[str, Array]) -> Array:
        def attempt() -> Array:
            with self._session.stream() as stream:
                return np.asarray(self._runner.start(feeds, [self._head.result], stream).outputs()[0])

        return self._session.widened.curing(self._runner, attempt)[:, : self._settings.width]

    def embed(
        self, texts: Sequence[str], prompt_name: str | None = None, progress: Progress = None
    ) -> Embeddings:
        """A text with no tokens at all gets zeros."""
        prompt = self._settings.prompt(prompt_name)
        is_pooled = self._settings.pools_prompt or not prompt
        skipped = 0 if is_pooled else len(self._tokenize([prompt])[0]) - self._closing
        whole = self._tokenize([prompt + text for text in texts])
        rows = [*map(self._cut, whole)]
        lengths = np.array([len(row) for row in rows], np.int64)
        vectors, done = None, 0
        for chosen in self._batches(lengths):
            found = self._run(self._feeds([rows[at] for at in chosen], skipped))
            vectors = np.zeros((len(rows), found.shape[1]), np.float32) if vectors is None else vectors
            vectors[chosen] = found[: len(chosen)]
            if progress:
                progress(done := done + len(chosen))
        if vectors is None:
            found = self._run(self._feeds([[self._padding] * (self._width or 1)], 0))
            vectors = np.zeros((len(rows), found.shape[1]), np.float32)
        return Embeddings(vectors, int(lengths.sum()), sum(len(a) < len(b) for a, b in zip(rows, whole)))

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
