"""How far back caches can go that do not hold every token: rings of a window, and states of fixed size.

Tokens are enqueued in bursts, so the caches may have read beyond the stop token from which a chat goes on.
"""

from collections.abc import Sequence

import numpy as np

from clinfer.generation.decode_step import VERSIONS
from clinfer.generation.decoder import SPARE_ROWS, Cache
from clinfer.ir.tensor import Array

_COUNT = 3  # versions of a fixed state: one is read, one is written, and one is the checkpoint


class Checkpoints:
    def __init__(self, in_place: Sequence[Cache]) -> None:
        self._has_fixed = any(cache.axis is None for cache in in_place)
        self._shortest_ring = min((cache.ring for cache in in_place if cache.ring), default=None)
        self._version = self._kept_version = self._kept_length = self._longest = 0

    def go_back(self, held: int, wanted: int) -> int:
        """The longest text up to `wanted` that caches of `held` tokens can stand for: the new checkpoint."""
        if self._has_fixed and wanted < held:
            self._version, wanted = self._kept_version, self._kept_length * (self._kept_length <= wanted)
        if self._shortest_ring and self._longest > max(self._shortest_ring, wanted + SPARE_ROWS):
            wanted = 0
        self._kept_version, self._kept_length = self._version, wanted
        return wanted

    def advance(self, past: int, tokens: int) -> dict[str, Array]:
        """The feeds of a step that reads so many `tokens` after the `past`."""
        if not past:
            self._longest = self._kept_length = 0
        self._longest, read = max(self._longest, past + tokens), self._version
        self._version = min({*range(_COUNT)} - {read, self._kept_version})
        return {VERSIONS: np.array([read, self._version], np.int32)} if self._has_fixed else {}
