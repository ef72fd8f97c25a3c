"""The cache directory. Files appear whole by renaming, so processes share it without a lock."""

import errno
import os
import re
import shutil
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clinfer import paging
from clinfer.atomic_file import replacing
from clinfer.cache import entry
from clinfer.cache.entry import DamagedEntryError, Entry, Piece
from clinfer.cache.settings import cache_root, size_limit, size_text
from clinfer.cache.sharing import alone_in

KINDS = ("graphs", "plans", "weights", "programs", "kernels", "notes", "requests")
BACKLOG = "backlog"  # a folder beside theirs
KEY_PATTERN = "[0-9a-f]{64}"
_OWN_NAME = re.compile(rf"{KEY_PATTERN}|\.draft-[0-9a-f]{{16}}")
_DRAFT_LIFE = 3600  # seconds after which an unfinished file's writer is taken to be dead

_warned: set[Path] = set()
_room: dict[tuple[Path, int], int] = {}  # bytes that may be written before the directory is measured again


@dataclass(frozen=True)
class File:
    kind: str  # one of KINDS, or drivers
    path: Path
    size: int
    used: float

    @property
    def is_draft(self) -> bool:
        return self.path.name.startswith(".draft-")


def draft_in(folder: Path) -> Path:
    """A new name for an unfinished file, which `trim` removes if its writer dies."""
    return folder / f".draft-{os.urandom(8).hex()}"


def _check_file_size(size: int) -> None:
    """Passing `ulimit -f` raises a signal, at which a compiler in another thread deletes its own files."""
    if sys.platform != "win32":
        import resource

        if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < size:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))


def remove(path: Path) -> None:
    """Windows deletes no file that is mapped, but lets it become a draft, which a later `trim` removes."""
    if sys.platform != "win32":
        path.unlink(missing_ok=True)
        return
    with suppress(FileNotFoundError):  # first, since the name of one that is open stays taken
        draft = path.rename(draft_in(path.parent))
        with suppress(PermissionError):
            draft.unlink()


def make_way(path: Path) -> None:
    """For a file that is about to be renamed to `path`."""
    if sys.platform == "win32":
        remove(path)


def write_private(path: Path, pieces: Iterable[Piece]) -> None:
    with replacing(path, draft_in(path.parent), durable=False, private=True) as file:
        for piece in pieces:
            for start in range(0, len(piece), paging.LARGE):
                paging.before_reading(len(part := memoryview(piece)[start : start + paging.LARGE]))
                file.write(part)
        make_way(path)


class Store:
    """Reading and writing never fail: a fault is a miss, and at most one warning."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root, self.limit = cache_root(root), size_limit()
        self.folder = self.root / f"entries-v{entry.FORMAT_VERSION}"
        self.drivers = self.folder / "drivers"
        self.tunings = self.root / "tunings"
        self.fault: str | None = None  # why something could not be read or kept

    def path(self, kind: str, key: str) -> Path:
        return self.folder / kind / key

    def make_folder(self, folder: Path) -> None:
        """Create it, and what lies between it and the root, for this user alone."""
        if folder.is_dir():
            return
        if folder == self.root:
            folder.parent.mkdir(parents=True, exist_ok=True)
        else:
            self.make_folder(folder.parent)
        # A root that holds other things is the user's own, and keeps its mode.
        if folder.parent == self.root and set(os.listdir(self.root)) <= {"tunings", "checks"}:
            with suppress(OSError):
                self.root.chmod(self.root.stat().st_mode & 0o700)
        folder.mkdir(0o700, exist_ok=True)

    def complain(self, reason: object) -> None:
        self.fault = str(getattr(reason, "strerror", None) or reason)
        if self.root not in _warned:
            _warned.add(self.root)
            warnings.warn(
                f"cannot use the cache in {self.root}, so starts will be slower: {self.fault}", stacklevel=1
            )

    def peek(self, kind: str, key: str) -> Entry | None:
        """Leaves the payload unchecked, and does not count as a use."""
        try:
            return entry.read(self.path(kind, key), f"{kind}/{key}")
        except (FileNotFoundError, NotADirectoryError, DamagedEntryError):
            return None
        except OSError as error:
            self.complain(error)
            return None

    def read(self, kind: str, key: str) -> Entry | None:
        found = self.peek(kind, key)
        if found is None or not found.is_intact():
            return None
        self.touch(kind, key)
        return found

    def touch(self, kind: str, key: str) -> None:
        # Access times are often switched off, so the modification time records the last use.
        with suppress(OSError):
            os.utime(self.path(kind, key))

    def write(self, kind: str, key: str, header: Any, pieces: Sequence[Piece] = ()) -> None:
        content = entry.encode(f"{kind}/{key}", header, pieces)
        size, path = sum(map(len, content)), self.path(kind, key)
        if size > self.limit:
            self.complain(f"an entry of {size_text(size)} is over CLINFER_CACHE_LIMIT")
            return
        try:
            _check_file_size(size)
            self.make_folder(path.parent)
            write_private(path, content)
        except OSError as error:
            # On Windows, of two processes that write one entry at once, one is refused.
            if not (sys.platform == "win32" and isinstance(error, PermissionError) and path.exists()):
                self.complain(error)
            return
        self.account(size)

    def account(self, written: int) -> None:
        """Keep within the limit, without measuring the whole directory after every small write."""
        room = _room.get((self.root, self.limit), 0) - written
        _room[self.root, self.limit] = room if room >= 0 else min(self.limit - self.trim(), self.limit // 16)

    def files(self) -> Iterator[File]:
        """All that clinfer and the drivers wrote, tunings apart."""
        for kind in KINDS:
            with suppress(OSError), os.scandir(self.folder / kind) as found:
                yield from _measure(kind, (item.path for item in found if _OWN_NAME.fullmatch(item.name)))
        yield from self.driver_files()

    def driver_files(self) -> Iterator[File]:
        for folder, _, names in os.walk(self.drivers):
            yield from _measure("drivers", (os.path.join(folder, name) for name in names))

    def tuning_files(self) -> list[Path]:
        return sorted(path for path in self.tunings.glob("*.json") if is_tuning_name(path.name))

    def trim(self) -> int:
        """Remove the least recently used files until the rest fit. Returns the bytes that remain."""
        # Requests go last: they are tiny, and let `cache warm` restore all the rest.
        files = sorted(self.files(), key=lambda file: (file.kind == "requests", file.used))
        total, stale = sum(file.size for file in files), time.time() - _DRAFT_LIFE
        with alone_in(self.folder) if total > self.limit else nullcontext(False) as is_alone:
            for file in files:
                is_due = file.used < stale if file.is_draft else total > self.limit
                if is_due and (is_alone or file.kind != "drivers"):
                    with suppress(OSError):
                        remove(file.path)
                        total -= file.size
        return total

    def clear(self, tunings: bool = False) -> int:
        """Returns the bytes freed. Unlike reading and writing, it raises OSError.

        The drivers' files stay while another process may be using them.
        """
        files = [*self.files(), *_measure("tunings", map(str, self.tuning_files() if tunings else []))]
        with alone_in(self.folder) as is_alone:
            files = [file for file in files if is_alone or file.kind != "drivers"]
            for file in files:
                remove(file.path)
            if is_alone:
                shutil.rmtree(self.drivers, ignore_errors=True)
        shutil.rmtree(self.folder / BACKLOG, ignore_errors=True)
        emptied = [*(self.folder / kind for kind in KINDS), self.folder]
        for folder in [*emptied, self.tunings] if tunings else emptied:
            with suppress(OSError):
                folder.rmdir()
        return sum(file.size for file in files)


def is_tuning_name(name: str) -> bool:
    return re.fullmatch(r"[a-z0-9-]{0,64}-[0-9a-f]{12}\.json", name) is not None


def _measure(kind: str, paths: Iterable[str]) -> Iterator[File]:
    for path in paths:
        try:
            status = os.lstat(path)
        except OSError:  # another process has just removed it
            continue
        yield File(kind, Path(path), status.st_size, status.st_mtime)
