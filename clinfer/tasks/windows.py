"""Takes a sound of any length to a model that hears one window at a time.

Each window ends in a pause, and the next starts where the model stopped. Places are counted in ticks.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from clinfer.ir.tensor import Array
from clinfer.tasks.pauses import Loudness

_LEAST_WORD, _LEAST_SENTENCE = 10, 25
_LEAD = 25  # of silence, that stays around a sound
_ROUGH_ERROR, _FINE_ERROR = 30, 4  # of a timestamp
_SHORT_PAUSE, _LONG_PAUSE = ([5], 0.2), ([5, 7, 15], 0.01)  # the widths and the pull of `pause_near`


@dataclass(frozen=True)
class Span:
    start: int
    end: int | None  # None if the model did not close it
    text: str


Hear = Callable[[Array], list[Span]]
Closed = tuple[int, int, str]


def _cut(loudness: Loudness, end: int) -> int:
    """In the best pause of the window's last quarter."""
    return max(loudness.pause_near(end, end * 3 // 4, end - _FINE_ERROR, *_LONG_PAUSE), 1)


def _is_punctuated(span: Span) -> bool:
    return unicodedata.category(span.text[-1:] or "a").startswith("P")


def _may_be_severed(closed: Sequence[Span], loudness: Loudness, cut: int) -> bool:
    """Whether the cut may lie within the last segment's last word, and that segment can be heard again."""
    if len(closed) < 2 or (closed[-1].end or 0) < cut - _ROUGH_ERROR:
        return False
    return bool(loudness.is_sounding[cut]) or (_is_punctuated(closed[-2]) and not _is_punctuated(closed[-1]))


def _resumption(last: Span, loudness: Loudness, end: int) -> int:
    """Timestamps after punctuation are often rounded, and there a pause shows the true place."""
    heard = last.end or 0

    def within(error: int) -> int:
        earliest = max(heard - error, min(last.start + 1, heard), 1)
        return loudness.pause_near(heard, earliest, min(heard + error, end), *_SHORT_PAUSE)

    rough = within(_ROUGH_ERROR)
    return max(rough if _is_punctuated(last) and loudness.is_pause[rough] else within(_FINE_ERROR), 1)


def _fitted(spans: Sequence[Span], loudness: Loudness, end: int) -> list[Closed]:
    """Within the ticks up to `end`, and without the quiet at their edges. Silence says nothing."""
    fitted: list[Closed] = []
    for span in spans:
        first, last = min(span.start, end - 1), end if span.end is None else min(span.end, end)
        if (
            not span.text.strip()
            or not loudness.is_audible[max(first - _ROUGH_ERROR, 0) : last + _ROUGH_ERROR].any()
        ):
            continue
        if len(spoken := first + np.flatnonzero(loudness.may_be_speech[first:last])) >= _LEAST_WORD:
            first, last = max(first, int(spoken[0]) - _LEAD), min(last, int(spoken[-1]) + _LEAD)
        if fitted and first < fitted[-1][1]:  # both lie beyond the sound's end
            fitted[-1] = (*fitted[-1][:2], fitted[-1][2] + span.text)
        else:
            fitted.append((first, max(last, first + 1), span.text))
    return fitted


def _window(samples: Array, tick: int, is_last: bool, hear: Hear) -> tuple[list[Closed], int, bool]:
    """Its segments, the ticks that they account for, and whether those end at a timestamp."""
    loudness = Loudness(samples, tick)
    end = len(loudness.is_audible)
    if not loudness.is_audible.any():
        return [], end, False
    if (onset := int(loudness.is_audible.argmax())) > 2 * _LEAD:
        return [], onset - _LEAD, False
    end = cut = end if is_last else _cut(loudness, end)
    spans = hear(samples[: end * tick])
    closed = [span for span in spans if span.end is not None and span.start < end]
    if not is_last and _may_be_severed(closed, loudness, end):
        spans, end = closed[:-1], _resumption(closed[-2], loudness, end)
    elif closed and (closed[-1].end or 0) < end:
        resumed = _resumption(closed[-1], loudness, end)
        if not is_last and len(closed) == len(spans) and end - resumed < _LEAST_SENTENCE:
            is_unfinished = True  # so little is cheap to hear again
        elif spans[-1].end is None:  # the model says that the speech goes on
            is_unfinished = loudness.may_be_speech[resumed:end].sum() >= _LEAST_WORD
        else:
            is_unfinished = loudness.is_sounding[resumed:end].sum() >= (
                _LEAST_SENTENCE if is_last else _LEAST_WORD
            )
        if is_unfinished:
            spans, end = closed, resumed
    return _fitted(spans, loudness, end), end, end != cut


def _without_echo(before: str, segments: list[Closed]) -> list[Closed]:
    """A timestamp may be a little early, and then the word before it is heard twice."""
    if not (segments and (ending := re.search(r" (\w+)(\W*)$", before))):
        return segments
    word, (first, last, text) = ending[1], segments[0]
    if ending[2] and not word.islower():  # as in "No. No, never."
        return segments
    # After punctuation, a capital starts a sentence that may well repeat the word.
    echo = re.match(rf" {word}\W*?(?= \w)", text, 0 if ending[2] else re.IGNORECASE)
    return [(first, last, text[echo.end() :]), *segments[1:]] if echo else segments


def windows(blocks: Iterable[Array], size: int, tick: int, hear: Hear) -> Iterator[tuple[list[Closed], int]]:
    """For each, its segments and where it ends. Here all is counted in samples."""
    held, start, remaining = np.zeros(0, np.float32), 0, iter(blocks)
    before = ""  # the last segment's text, if the window starts at its timestamp
    while True:
        while len(held) <= size and (block := next(remaining, None)) is not None:
            held = np.concatenate([held, block], dtype=np.float32)
        if not len(held):
            return
        segments, ticks, is_resumed = _window(held[:size], tick, len(held) <= size, hear)
        segments = _without_echo(before, segments)
        before = segments[-1][2] if segments and is_resumed else ""
        taken = min(ticks * tick, len(held))
        yield (
            [(start + a * tick, start + min(b * tick, taken), text) for a, b, text in segments],
            start + taken,
        )
        held, start = held[taken:], start + taken
