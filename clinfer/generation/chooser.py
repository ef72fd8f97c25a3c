"""Chooses the next token of several texts from their logits, on the device, each by its own settings."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from clinfer.engine.model import Model
from clinfer.engine.running.runner import START, Runner
from clinfer.engine.running.values import on_host
from clinfer.generation.continuation import MOST_ALTERNATIVES, Continuation, Drawn
from clinfer.generation.decode_step import (
    LAST_LOGITS,
    PADDING,
    RULES,
    SEED,
    SETTINGS,
    TEXTS,
    TOKEN,
    TOTAL,
    added_node,
    rows_port,
)
from clinfer.generation.filters import NO_RULES
from clinfer.ir.graph import Graph, Port
from clinfer.ir.tensor import Array, DType
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.stream import Stream

_FILTERED, _EXTENDED, _CHOSEN, _RAW, _CHANCES, _CHANCE, _BEST, _BEST_TOKENS = (
    f"chooser:{name}"
    for name in ("filtered", "extended", "chosen", "raw", "chances", "chance", "best", "tokens")
)
_INPUTS = (
    Port(LAST_LOGITS, None, ("sequences", 0)),
    Port(TOTAL, np.dtype(np.int32), ()),
    rows_port(SETTINGS, 4, dtype=np.float32),
    rows_port(SEED, 2),
    rows_port(PADDING),
    rows_port(TEXTS, "room"),
    rows_port(RULES, "rules"),
    Port(_CHOSEN, None, ("sequences", 1)),
)


def enqueue(runner: Runner, stream: Stream, feeds: Mapping[str, object], *wanted: str) -> list[RunTensor]:
    run = runner.start(feeds, wanted, stream)
    run.follow(START, scope := dict(run.feeds))
    return [value for name in wanted if isinstance(value := scope[name], RunTensor)]


def choosing_runner(model: Model, tokens: DType) -> Runner:
    def graph() -> Graph:
        drawing = (LAST_LOGITS, SETTINGS, SEED, TOTAL, PADDING)
        nodes = (
            added_node("Sample", drawing, [TOKEN], dtype=tokens.name),
            added_node("Sample", [*drawing, TEXTS, RULES], [_FILTERED], dtype=tokens.name),
            added_node("Extend", [TEXTS, TOTAL, _FILTERED, PADDING], [_EXTENDED]),
            added_node("LastLogits", [LAST_LOGITS], [_RAW]),
            added_node("LogChances", [_RAW], [_CHANCES]),
            added_node("ScoreOf", [_CHANCES, _CHOSEN], [_CHANCE]),
            added_node("Best", [_CHANCES], [_BEST, _BEST_TOKENS], count=MOST_ALTERNATIVES),
        )
        outputs = tuple(Port(name, None, None) for node in nodes for name in node.outputs)
        return Graph(nodes=nodes, inputs=_INPUTS, outputs=outputs, initializers={}, opset=1)

    return model.runner_of(cache(graph), _INPUTS)


def stacked(rows: Sequence[Sequence[int] | Array], spare: int = 0) -> Array:
    """Zeros fill each row. A size of 1 would get a plan of its own, so there are two columns at least."""
    table = np.zeros((len(rows), max(max(map(len, rows)) + spare, 2)), np.int32)
    for into, row in zip(table, rows):
        into[: len(row)] = row
    return table


class Chooser:
    """For one burst of `count` tokens, each of which feeds the next step before the host has seen it."""

    def __init__(self, runner: Runner, rows: Sequence[Continuation], count: int) -> None:
        self._runner, self._rows, texts = runner, rows, [row.text for row in rows]
        arrays = {name: np.concatenate([row.settings[name] for row in rows]) for name in (SETTINGS, SEED)}
        self._filters = any(row.rules is not None for row in rows)
        self._scores = any(row.alternatives is not None for row in rows)
        self.is_plain = len(rows) == 1 and not (self._filters or self._scores)  # then the step itself chooses
        if not self.is_plain:
            lengths = np.array([len(text) for text in texts], np.int32)
            arrays[PADDING] = lengths.max() - lengths
        if self._filters:
            arrays[TEXTS] = stacked(texts, count)
            arrays[RULES] = stacked([NO_RULES if row.rules is None else row.rules for row in rows])
        self.feeds = {name: on_host(array) for name, array in arrays.items()}
        self._steps: list[list[RunTensor]] = []

    def choose(self, stream: Stream, result: RunTensor, total: int) -> RunTensor:
        """Only enqueues. `result` is the step's: logits after `total` tokens at most, or else the token."""
        if self.is_plain:
            self._steps.append([result])
            return result
        feeds = {LAST_LOGITS: result, TOTAL: np.array(total, np.int32), **self.feeds}
        if self._filters:
            token, self.feeds[TEXTS] = enqueue(self._runner, stream, feeds, _FILTERED, _EXTENDED)
        else:
            (token,) = enqueue(self._runner, stream, feeds, TOKEN)
        self._steps.append([token])
        if self._scores:
            scored = {LAST_LOGITS: result, _CHOSEN: token}
            self._steps[-1] += enqueue(self._runner, stream, scored, _CHANCE, _BEST, _BEST_TOKENS)
        return token

    def drawn(self, stream: Stream) -> list[list[Drawn]]:
        """Waits, and gives each row's tokens."""
        stream.fetch(x for step in self._steps for x in step)
        steps = [[x.host.tolist() for x in step if x.host is not None] for step in self._steps]

        def of(at: int, count: int | None) -> list[Drawn]:
            if count is None:
                return [Drawn(step[0][at][0]) for step in steps]
            return [
                Drawn(tokens[at][0], chances[at], tuple(zip(likeliest[at][:count], best[at])))
                for tokens, chances, best, likeliest in steps
            ]

        return [of(at, row.alternatives) for at, row in enumerate(self._rows)]
