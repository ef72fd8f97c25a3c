"""Writes what was said as SubRip or WebVTT. No player takes any of it for markup."""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
# SubRip has no escapes, so an invisible character goes between those that would start a tag or a time.
_WITHIN_MARKUP = re.compile(r"(?<=<)(?=[/\w])|(?<={)(?=\\|\w:)|(?<=--)(?=>)|(?<=\\)(?=[Nnh])")
_WORD_JOINER = "\u2060"


@dataclass(frozen=True)
class Segment:
    start: float  # seconds
    end: float
    text: str  # with a space in front, where its language has one


def _one_line(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text.strip())


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"


def _cues(segments: Sequence[Segment], is_subrip: bool) -> Iterator[str]:
    for number, segment in enumerate(segments, 1):
        span = " --> ".join(_clock(time, "," if is_subrip else ".") for time in (segment.start, segment.end))
        if is_subrip:
            yield f"{number}\n{span}\n{_WITHIN_MARKUP.sub(_WORD_JOINER, _one_line(segment.text))}\n\n"
        else:
            yield f"{span}\n{html.escape(_one_line(segment.text), quote=False)}\n\n"


def subtitles(segments: Sequence[Segment], is_subrip: bool) -> str:
    return "".join([*([] if is_subrip else ["WEBVTT\n\n"]), *_cues(segments, is_subrip)])
