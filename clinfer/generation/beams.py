"""Beam search's bookkeeping, with the meanings that transformers gives its settings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from clinfer.errors import InputError
from clinfer.ir.sampling import UNDEFINED_LOGITS
from clinfer.ir.tensor import Array

MOST_BEAMS = 64

# From each beam's text and the beam whose cache it takes over: its likeliest tokens' scores, and the tokens.
Advance = Callable[[list[list[int]], list[int]], tuple[Array, Array]]


@dataclass(frozen=True)
class Beams:
    count: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalizes: bool = False  # the scores, after the filters

    def candidates(self, stops: Collection[int]) -> int:
        """So many leave `count` that go on, however many end."""
        return max(2, 1 + len(stops)) * self.count


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]  # the new ones, with the stop token if it has one
    log_chance: float


def _seated(chosen: Sequence[int], count: int) -> list[int | None]:
    """For each row, the index of a chosen beam, given their parents.

    A parent's row goes to its first child, so the caches that are copied are never overwritten.
    """
    firsts = {parent: index for index, parent in reversed(list(enumerate(chosen)))}
    others = (index for index in range(len(chosen)) if index not in firsts.values())
    return [firsts[row] if row in firsts else next(others, None) for row in range(count)]


def search_beams(
    advance: Advance,
    prompt: Sequence[int],
    most: int,
    beams: Beams,
    stops: Collection[int],
    forced: Mapping[int, int],
) -> Hypothesis:
    """The best continuation of up to `most` tokens. `forced` has tokens by their places in the text."""
    count = beams.count
    texts, parents = [list(prompt)] * count, list(range(count))
    totals = np.array([0] + [-np.inf] * (count - 1), np.float32)
    ended: list[tuple[float, Hypothesis]] = []  # the best first

    def ranked(total: float, length: int) -> float:
        with np.errstate(all="ignore"):  # a penalty may be absurd
            return float(total / np.float64(length) ** beams.length_penalty)

    for length in range(1, most + 1):
        scores, tokens = advance(texts, parents)
        if (token := forced.get(len(texts[0]))) is not None:
            scores, tokens = np.zeros((count, 1), np.float32), np.full((count, 1), token)
        if np.isnan(scores[np.isfinite(totals)]).any():
            raise InputError(UNDEFINED_LOGITS)
        sums = (scores + totals[:, None]).reshape(-1)
        order = [
            at for at in np.argsort(-sums, kind="stable")[: beams.candidates(stops)] if sums[at] > -np.inf
        ]
        going_on: list[tuple[int, int, float]] = []
        for rank, at in enumerate(order):
            parent, token, total = int(at) // scores.shape[1], int(tokens.flat[at]), float(sums[at])
            if token not in stops and length < most:
                going_on.append((parent, token, total))
            elif rank < count:
                ended.append(
                    (ranked(total, length), Hypothesis([*texts[parent][len(prompt) :], token], total))
                )
        ended = sorted(ended, key=lambda pair: -pair[0])[:count]
        if not going_on:
            break
        if len(ended) == count:
            longest = most if beams.early_stopping == "never" and beams.length_penalty > 0 else length
            if beams.early_stopping is True or ranked(going_on[0][2], longest) <= ended[-1][0]:
                break
        seats = _seated([parent for parent, _, _ in going_on[:count]], count)
        rows = [
            (row, going_on[0][1], -np.inf) if at is None else going_on[at] for row, at in enumerate(seats)
        ]
        texts, parents = [[*texts[parent], token] for parent, token, _ in rows], [row[0] for row in rows]
        totals = np.array([total for _, _, total in rows], np.float32)
    if not ended:
        raise InputError(UNDEFINED_LOGITS)
    return ended[0][1]
