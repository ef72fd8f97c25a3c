"""What remains to be compiled for one driver, as a file for each task. Any process may add one or do one.

A process locks the tasks that it works on. So no two do the same, and a killed one's are free again.
"""

import os
import sys
import time
from contextlib import suppress
from typing import Any

from clinfer.cache.digests import key_of
from clinfer.cache.sharing import open_movable
from clinfer.cache.store import BACKLOG, Store, remove

_TASK_LIFE = 600  # seconds; one that crashes every compiler must not hold up the others for ever
_LOCKED_BYTE = 1 << 30  # Windows lets nobody else read what is locked
_SEAT = "seat-"


class Backlog:
    def __init__(self, store: Store, driver: str) -> None:
        self.store, self._kind = store, f"{BACKLOG}/{driver[:32]}"
        self._folder = store.folder / self._kind

    def __contains__(self, task: str) -> bool:
        return os.path.exists(self._folder / task)

    def add(self, task: str, content: Any) -> None:
        """Tasks are done in the order of their first characters, and then of their ages."""
        self.store.write(self._kind, task, content)

    def content(self, task: str) -> Any:
        found = self.store.peek(self._kind, task)
        return found and found.header

    def tasks(self) -> list[str]:
        found = []
        with suppress(OSError):
            for name in os.listdir(self._folder):
                with suppress(OSError):
                    if name.startswith(_SEAT):
                        continue
                    if (added := os.stat(self._folder / name).st_mtime) < time.time() - _TASK_LIFE:
                        self.finish(name)
                    elif not name.startswith("."):
                        found.append((name[0], added, name))
        return [name for *_, name in sorted(found)]

    def lock(self, name: str) -> int | None:
        """A descriptor that holds it until it is closed; None if another holds it, or it is gone."""
        try:
            descriptor = open_movable(str(self._folder / name), os.O_RDWR)
        except OSError:
            return None
        try:
            if sys.platform == "win32":
                import msvcrt

                os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            return None
        except OSError:  # some file systems have no locks, and work may then be done twice
            pass
        return descriptor

    def take_seat(self, seat: str) -> int | None:
        """As `lock`. Each compiler needs one, which bounds their number."""
        with suppress(OSError):
            self.store.make_folder(self._folder)
            os.close(os.open(self._folder / f"{_SEAT}{seat}", os.O_CREAT | os.O_RDONLY, 0o600))
        return self.lock(f"{_SEAT}{seat}")

    def is_free(self, seat: str) -> bool:
        if (held := self.take_seat(seat)) is not None:
            os.close(held)
        return held is not None

    def finish(self, task: str, fault: str = "") -> None:
        if fault:
            self.store.write("notes", key_of("failed", self._kind, task), fault)
        with suppress(OSError):
            remove(self._folder / task)

    def fault(self, task: str) -> str:
        """Why it last failed, if it has."""
        found = self.store.read("notes", key_of("failed", self._kind, task))
        return str(found.header) if found else ""
