"""Cuts a sound file into streams that libsndfile reads whole.

Left to itself it guesses a missing length, stops after the first of several streams, and passes over holes.
"""

from collections.abc import Iterator
from mmap import mmap

from clinfer.files.containers import chunks, flac, mpeg, ogg
from clinfer.files.containers.stream import Stream
from clinfer.files.containers.tags import after_tags, before_tags


def streams_in(data: mmap) -> Iterator[Stream]:
    start, end = after_tags(data, 0), before_tags(data, len(data))
    if data[start : start + 4] == ogg.MAGIC:
        yield from ogg.streams(data, start, end)
    elif data[start : start + 4] in chunks.LAYOUTS:
        yield from chunks.streams(data, start)
    elif flac.MAGIC.match(data, start):
        yield from flac.streams(data, start)
    elif mpeg.frame_at(data, start):
        yield from mpeg.streams(data, start, end)
    else:
        yield Stream(body=range(start, len(data)))
