"""Keeps many texts' keys and values in pages of the same slots, so that one step serves them all.

A state of fixed size has a row of its slot for each version. A burst reads a text's own, and writes two new
ones in turn. Where a page ends, that version may stay as a snapshot, from which a shared prefix goes on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, islice

import numpy as np

from clinfer.engine.running.values import on_host
from clinfer.generation.chooser import stacked
from clinfer.generation.continuation import Continuation
from clinfer.generation.decode_step import PADDING, PAGES, POOLS, STATES, VERSIONS
from clinfer.generation.decoder import Cache, Decoder, scales_rows_together
from clinfer.generation.length_switches import LengthSwitches
from clinfer.generation.pages import PAGE, Page, Pages, pages_for
from clinfer.ir.graph import Graph
from clinfer.runtime.devices import Device
from clinfer.runtime.memory import RunTensor
from clinfer.runtime.state import StateSlots

_NO_VERSION = -1  # all zeros


def objection_to_pages(graph: Graph, decoder: Decoder, switches: LengthSwitches) -> str:
    """Why the texts of a batch, padded at their starts, might not get what each gets alone."""
    ports = [decoder.tokens, *(cache.past for cache in decoder.caches)]
    growing = {cache.past.name for cache in decoder.caches if cache.axis is not None}
    readers = [node for node in graph.nodes if node.op != "Shape" and growing.intersection(node.inputs)]
    grouped = [node for node in readers if node.op == "GroupQueryAttention"]
    is_fixed = any(not port.shape or isinstance(port.shape[0], int) for port in ports)
    has_positions = decoder.positions or grouped == readers
    objections = {
        "it has no cache, or a branch for the prompt": not decoder.caches or decoder.branch,
        "it was exported for a fixed batch, or for single tokens": is_fixed or decoder.takes_one_token,
        "it takes no mask, or no positions": not (decoder.mask and has_positions),
        "its attention has a bias for each key": any(any(node.inputs[10:11]) for node in grouped),
        "it computes long texts in another way": switches != LengthSwitches(),
        "it quantises a whole batch with one scale": scales_rows_together(graph),
    }
    return next((objection for objection, holds in objections.items() if holds), "")


@dataclass
class _Table:
    pages: list[Page]
    shared: int  # how many of them are full, and known by their content
    version: int = _NO_VERSION
    snapshot: Page | None = None  # the latest of its reply's
    numbers: list[int] = field(default_factory=list)  # of the pages


class PagedCache:
    in_place: Sequence[Cache]
    is_paged = True

    def __init__(self, device: Device, decoder: Decoder, seats: int, capacity: int, kept: int) -> None:
        self.in_place, self.capacity = decoder.caches, pages_for(capacity) * PAGE
        self.state, self.pages = (
            StateSlots(device, doubles=False),
            Pages(pages_for(capacity), pages_for(kept)),
        )
        self.has_fixed = any(cache.axis is None for cache in decoder.caches)
        self.tables: dict[Continuation, _Table] = {}
        self._snapshots: dict[Page, int] = {}  # the least recently used first
        self._most_snapshots, self.version_rows = 2 * seats, 4

    @property
    def tokens_held(self) -> int:
        return self.pages.in_use * PAGE

    def _awaits(self, text: Continuation, reader: Continuation) -> bool:
        """Whether `reader` is about to read a page that `text` can then share."""
        end = (reader.held // PAGE + 1) * PAGE
        return end < min(len(text.text), len(reader.text)) and text.text[:end] == reader.text[:end]

    def admit(self, text: Continuation, running: Sequence[Continuation]) -> bool:
        if any(self._awaits(text, other) for other in running if other.unread > 1):
            return False
        prefix = list(self.pages.prefix(text.text))
        while self.has_fixed and prefix and prefix[-1] not in self._snapshots:
            prefix.pop()
        # A spare page for each that runs, or the newcomer would soon have to leave again.
        needed = pages_for(len(text.text)) - sum(page.users > 0 for page in prefix) + len(running)
        if needed > self.pages.available:
            return False
        table = self.tables[text] = _Table([*map(self.pages.use, prefix)], len(prefix))
        table.numbers, text.held = [page.number for page in prefix], len(prefix) * PAGE
        if self.has_fixed and prefix:
            table.version = self._snapshots[prefix[-1]] = self._snapshots.pop(prefix[-1])
        return self.reserve(text, len(text.text))

    def align(self, text: Continuation) -> None:
        pass

    def reach(self, text: Continuation, end: int) -> int:
        return last if self.has_fixed and (last := end // PAGE * PAGE) > text.held else end

    def reserve(self, text: Continuation, end: int) -> bool:
        table = self.tables[text]
        if (more := pages_for(end) - len(table.pages)) > self.pages.available:
            return False
        for _ in range(more):
            table.pages.append(self.pages.take())
            table.numbers.append(table.pages[-1].number)
        return True

    def new_versions(self, number: int) -> list[int]:
        used = {*self._snapshots.values(), *(table.version for table in self.tables.values())}
        versions = list(islice((version for version in count() if version not in used), number))
        while self.version_rows <= versions[-1]:
            self.version_rows += self.version_rows // 2
        return versions

    def turn(self, texts: Sequence[Continuation]) -> "_PagedTurn":
        return _PagedTurn(self, texts)

    def share(self, text: Continuation) -> None:
        """Its pages that are full by now."""
        table, full = self.tables[text], min(text.held, len(text.text)) // PAGE
        for at in range(table.shared, full):
            before, tokens = table.pages[at - 1] if at else None, text.text[at * PAGE : (at + 1) * PAGE]
            table.pages[at] = self.pages.share(table.pages[at], before, tokens)
            table.numbers[at] = table.pages[at].number
        table.shared = full
        if self.has_fixed and text.held == full * PAGE:
            page = table.pages[full - 1]
            if text.held > text.prompt:  # a reply needs only its latest
                self._snapshots.pop(table.snapshot or page, None)
                table.snapshot = page
            self._snapshots[page] = table.version
            if len(self._snapshots) > self._most_snapshots:
                del self._snapshots[next(iter(self._snapshots))]

    def release(self, text: Continuation) -> None:
        self.pages.release(self.tables.pop(text).pages)


class _PagedTurn:
    def __init__(self, cache: PagedCache, texts: Sequence[Continuation]) -> None:
        self._cache, self._texts, self.state, self._column = cache, texts, cache.state, 0
        tables, held = (
            [cache.tables[text] for text in texts],
            np.array([text.held for text in texts], np.int32),
        )
        arrays = {PADDING: held.max() - held, PAGES: stacked([table.numbers for table in tables])}
        if cache.has_fixed:
            new = np.reshape(cache.new_versions(2 * len(texts)), (-1, 2))
            self._versions = np.column_stack([[table.version for table in tables], new]).astype(np.int32)
            arrays[STATES] = self._versions
        self._feeds: dict[str, object] = {name: on_host(array) for name, array in arrays.items()}
        self._feeds[POOLS] = np.array([cache.pages.size * PAGE, cache.version_rows], np.int32)

    def feeds(self, past: int, tokens: int) -> dict[str, object]:
        read, self._column = self._column, self._column % 2 + 1
        columns = {VERSIONS: np.array([read, self._column], np.int32)} if self._cache.has_fixed else {}
        return {**self._feeds, **columns}

    def keep(self, presents: Sequence[RunTensor]) -> None:
        pass

    def end(self, has_failed: bool) -> None:
        """A failed burst has written nothing that any text had read before."""
        for at, text in enumerate(() if has_failed else self._texts):
            if self._cache.has_fixed:
                self._cache.tables[text].version = int(self._versions[at, self._column])
            self._cache.share(text)
