"""A model's graph: from the cache if it is there, else from the loader, which imports onnx."""

import gc
import importlib
import os
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import clinfer.ir.graph
from clinfer import paging
from clinfer.cache.digests import code_is_unchanged, code_key, content_key, file_key, key_of
from clinfer.cache.entry import Entry
from clinfer.cache.store import Store
from clinfer.engine import builtin, serial
from clinfer.engine.timings import Timings
from clinfer.errors import ClinferError, ModelError
from clinfer.ir.graph import Graph

Origin = str | os.PathLike[str] | bytes
_LARGEST_SAVED_LATER = 256 << 20  # bytes, which then stay in their spool


def _origin(model: object) -> Path | bytes | str:
    """A string names a built-in model. A file of the same name comes first."""
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not isinstance(model, str | os.PathLike):
        raise ClinferError(f"a model is a path, bytes or a built-in model's name, not {type(model).__name__}")
    name = os.fspath(model)
    return name if name in builtin.NAMES and not os.path.isfile(name) else Path(name)


class ModelSource:
    """Making one starts hashing and parsing, so that the caller can start the driver before `open`."""

    def __init__(
        self, model: Origin, store: Store | None, timings: Timings, saves_later: bool = False
    ) -> None:
        self._saves_later = saves_later  # while the first run goes on
        self._origin, self._store, self._timings = _origin(model), store, timings
        self._directory = (
            os.getcwd() if isinstance(self._origin, Path) and not self._origin.is_absolute() else ""
        )
        self.key: str | None = None  # stands for the content and for clinfer's code; None if not cached
        self._graph: Graph | None = None
        self._unchecked: Entry | None = None
        self._mapping: Callable[[], object] = lambda: None
        self._started = time.time_ns()
        self._parsing: list[Future[Graph | None]] = []  # emptied on use, since a future holds its result
        if store:
            pool = ThreadPoolExecutor(1, "clinfer-hash")
            self._hashing = pool.submit(self._look_up, store)
            self._parsing.append(pool.submit(self._parse_if_absent))
            pool.shutdown(wait=False)

    @property
    def name(self) -> str | None:
        """What would open this model again, from any directory."""
        if isinstance(self._origin, Path):
            return os.path.join(self._directory, self._origin)
        return self._origin if isinstance(self._origin, str) else None

    def _own_key(self) -> str:
        if isinstance(self._origin, Path):
            content = file_key(Path(self._directory, self._origin))
        else:
            content = (
                builtin.fingerprint(self._origin)
                if isinstance(self._origin, str)
                else content_key(self._origin)
            )
        limits = {name: value for name, value in os.environ.items() if name.startswith("CLINFER_MAX_")}
        return key_of(content, code_key(), limits)

    def _files(self, external: tuple[str, ...]) -> list[Path]:
        if isinstance(self._origin, Path):
            return model_files(Path(self._directory, self._origin), external)
        if external:
            raise OSError("a model given as bytes has no folder")
        return []

    def _whole_key(self, own: str, external: tuple[str, ...]) -> str:
        return key_of(own, [file_key(path) for path in self._files(external)[1:]])

    def _look_up(self, store: Store) -> tuple[str | None, str | None]:
        """The key without external data, then with it if the cache knows which files those are."""
        own = None
        try:
            own = self._own_key()
            note = store.read("notes", own)
            return own, self._whole_key(own, tuple(note.header)) if note else None
        except (OSError, ValueError):  # the loader explains a missing file, and can read a pipe
            return own, None

    def _parse_if_absent(self) -> Graph | None:
        if self._hashing.result()[1]:  # the cache has seen this model, and very likely still holds it
            return None
        graph = self._load(Timings())
        importlib.import_module("clinfer.passes")
        importlib.import_module("clinfer.schedule.scheduler")
        return graph

    def open(self, on_miss: Callable[[], None] = lambda: None) -> Graph:
        """Returns the outline, whose arrays are unchecked: for their values, ask for `graph`."""
        own, key = self._hashing.result() if self._store else (None, None)
        if self._store and key and (found := self._store.peek("graphs", key)):
            self._store.touch("graphs", key)
            self.key, self._unchecked = key, found
            self._map(found)
            return self.outline
        on_miss()
        parsed = self._parsing.pop().result() if self._parsing else None
        self._graph = parsed or self._load(self._timings)
        # Hashed before and after, since a link may be switched to another file at any moment.
        if own and (keys := self._settled_keys(self._graph)) and keys == (own, key or keys[1]):
            self._save(self._graph, *keys)
        self._forget_bytes()
        return self.outline

    def _map(self, stored: Entry) -> None:
        if stored.payload:
            self._mapping = weakref.ref(stored.payload.obj)
            paging.watch(stored.payload.obj)
        self._graph = serial.decode(stored.header["graph"], stored.payload, clinfer.ir.graph)

    @property
    def outline(self) -> Graph:
        if self._graph is None:
            raise ClinferError("the session is closed")
        return self._graph

    @property
    def graph(self) -> Graph:
        """A start with a cached plan never asks, and so never reads the raw weights."""
        with self._timings.phase("load"):
            if self._unchecked and not self._unchecked.is_intact():
                self._reload()
        self._unchecked = None
        self._forget_bytes()
        return self.outline

    def close(self) -> None:
        has_planned = self._unchecked is None
        self._graph = self._unchecked = None
        self._forget_bytes()
        if has_planned and self._mapping() is not None:  # planning leaves cycles that refer to the weights
            gc.collect()

    def _forget_bytes(self) -> None:
        if isinstance(self._origin, bytes):
            self._origin = b""

    def _load(self, timings: Timings) -> Graph:
        with timings.phase("import"):
            from clinfer.loader import load_graph
            from clinfer.ops.lowering import has_lowering, require_supported

        origin = self._origin
        if isinstance(origin, Path) and self._directory not in ("", os.getcwd()):
            origin = self._directory / origin
        graph = load_graph(builtin.build(origin) if isinstance(origin, str) else origin, has_lowering)
        require_supported(graph)
        return graph

    def _reload(self) -> None:
        self._started = time.time_ns()
        graph = self._load(self._timings)
        keys = self._settled_keys(graph)
        if keys is None or keys[1] != self.key:
            raise ModelError(f"{self.name} has changed since the session opened it: open a new session")
        self._graph = graph
        self._save(graph, *keys)

    def _settled_keys(self, graph: Graph) -> tuple[str, str] | None:
        """Both keys, taken after loading; None if a file was written meanwhile."""
        try:
            own = self._own_key()
            whole = self._whole_key(own, graph.external_files)
            changed = [path.stat().st_ctime_ns for path in self._files(graph.external_files)]
        except OSError:
            return None
        return None if any(self._started < moment <= time.time_ns() for moment in changed) else (own, whole)

    def _save(self, graph: Graph, own: str, key: str) -> None:
        def write(store: Store) -> None:
            store.write("graphs", key, {"model": self.name, "graph": stored}, arrays)
            store.write("notes", own, graph.external_files)

        if self._store and code_is_unchanged():
            (stored, arrays), self.key = serial.encode(graph), key
            if self._saves_later and paging.LARGE <= sum(map(len, arrays)) < _LARGEST_SAVED_LATER:
                pool = ThreadPoolExecutor(1, "clinfer-save")
                pool.submit(write, self._store)
                pool.shutdown(wait=False)
                return
            write(self._store)
            # The entry frees the spool. After a fault it may be an older one, and damaged.
            is_worth_mapping = sum(map(len, arrays)) >= paging.LARGE and not self._store.fault
            if is_worth_mapping and (written := self._store.peek("graphs", key)):
                self._map(written)


def model_files(model: str | Path, external: tuple[str, ...]) -> list[Path]:
    """Those that the loader reads. Stored digests depend on their order."""
    return [Path(model), *(Path(model).parent / name for name in external)]
