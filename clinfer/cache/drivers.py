"""The drivers' own caches. A driver reads its settings once, so the first session decides for the process.

PoCL's binaries hold the final machine code, so its folder is mere scratch space, private to the process:
it aborts on a damaged file or a full disk there. The others compile again behind a saved binary, so their
folders lie in our cache, with checksums of our own.
"""

import atexit
import json
import os
import shutil
import sys
import tempfile
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path

from clinfer.cache.digests import key_of
from clinfer.cache.entry import is_trusted
from clinfer.cache.sharing import alone_in, hold, release
from clinfer.cache.store import Store

FOLDERS = {
    "CUDA_CACHE_PATH": "nvidia",
    "NEO_CACHE_DIR": "intel",
    "AMD_COMGR_CACHE_DIR": "amd",
    "MESA_SHADER_CACHE_DIR": "mesa",
}
# Every driver cache that a truly cold start must find empty.
CACHE_VARIABLES = (*FOLDERS, "POCL_CACHE_DIR")
# Records what was set here, so that a child process does not take it for the user's choice.
_OURS = "CLINFER_DRIVER_SETTINGS"
_SCRATCH_PREFIX = "clinfer-scratch-"
_SCRATCH_ROOM = 64 << 20
SEALS = key_of("driver checksums")

_lock = threading.Lock()
_settled = False
_store: Store | None = None
_scratch: tuple[int, Path] | None = None  # with the process that owns it


def settle(store: Store | None) -> None:
    """Call it before any driver starts. What the user has set is left alone."""
    global _settled, _store
    with _lock:
        if _settled:
            return
        _settled = True
        scratch = _make_scratch(store)
        _store = store if store and _is_private(store) else None
        if _store and not discard_damaged(_store):
            _store = None
        if _store:
            hold(_store.folder)
        # Otherwise PoCL compiles once more for a saved binary, and again at the first launch of each grid.
        wanted = {"POCL_WORK_GROUP_SPECIALIZATION": "0"}
        wanted["POCL_PREGION_VALUE_REMAT"] = "0"  # or PoCL 7.1 repeats a load after a barrier (its pull 2269)
        if scratch:
            wanted["POCL_CACHE_DIR"] = str(scratch)
        if home := _store.drivers if _store else scratch:
            wanted |= {variable: str(home / name) for variable, name in FOLDERS.items()}
            with suppress(OSError):  # Intel's driver turns its cache off if the folder is missing
                (home / FOLDERS["NEO_CACHE_DIR"]).mkdir(0o700, exist_ok=True)
        inherited = _inherited()
        ours = {k: v for k, v in wanted.items() if os.environ.get(k) in (None, "", inherited.get(k))}
        os.environ.update(ours, **{_OURS: json.dumps(ours)})


def is_settled() -> bool:
    return _settled


def is_noted(key: str) -> bool:
    return bool(_store and _store.read("notes", key))


def note(key: str) -> None:
    """Remember a fact about a driver."""
    if _store:
        _store.write("notes", key, None)


def _inherited() -> dict[str, str]:
    try:
        return dict(json.loads(os.environ.get(_OURS, "{}")))
    except (ValueError, TypeError):
        return {}


def _is_private(store: Store) -> bool:
    try:
        store.make_folder(store.drivers)
        return all(is_trusted(folder.stat()) for folder in (store.folder, store.drivers))
    except OSError:  # the first write will say so
        return False


def _make_scratch(store: Store | None) -> Path | None:
    global _scratch
    parents = ["/dev/shm", *([str(store.root)] if store else [])]
    with suppress(OSError):
        parents.insert(0, tempfile.gettempdir())
    for parent in parents:
        with suppress(OSError):
            forbids_code = sys.platform == "linux" and os.statvfs(parent).f_flag & os.ST_NOEXEC
            if not forbids_code and shutil.disk_usage(parent).free >= _SCRATCH_ROOM:
                _sweep(Path(parent))
                folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent))
                _scratch = os.getpid(), folder
                hold(folder)
                atexit.register(remove_scratch)
                return folder
    return None


def _sweep(parent: Path) -> None:
    """Remove what killed processes left. A new folder may not be held yet."""
    with suppress(OSError):
        for folder in parent.glob(f"{_SCRATCH_PREFIX}*"):
            if folder.lstat().st_mtime < time.time() - 60:
                with alone_in(folder, if_unknown=False) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(folder, ignore_errors=True)


def scratch() -> Path | None:
    """A folder that goes with this process."""
    return _scratch[1] if _scratch else None


def remove_scratch() -> None:
    if _scratch and _scratch[0] == os.getpid():
        release(_scratch[1])  # Windows deletes no file that is open
        shutil.rmtree(_scratch[1], ignore_errors=True)


def exit_and_remove_scratch(status: int) -> None:
    """In that order, since a busy PoCL aborts if its files vanish. Returns if that cannot be done."""
    if _scratch and sys.platform != "win32":
        with suppress(OSError):
            os.execl("/bin/sh", "sh", "-c", f'command -p rm -rf -- "$0"; exit {status}', _scratch[1])


def _seals(store: Store) -> dict[str, int] | None:
    """None if the record itself is damaged."""
    if found := store.read("notes", SEALS):
        return dict(found.header)
    return None if os.path.exists(store.path("notes", SEALS)) else {}


def _has_changed(path: Path, checksum: int) -> bool:
    try:
        return zlib.crc32(path.read_bytes()) != checksum
    except OSError:
        return False


def discard_damaged(store: Store) -> bool:
    """Empty the folder of any driver that has a changed file, since its index may describe that file.

    Returns False if damage remains, because another process may be using that folder.
    """
    seals, names = _seals(store), set(FOLDERS.values())
    if seals is not None:
        names &= {name.split("/")[0] for name in seals if _has_changed(store.drivers / name, seals[name])}
    if names:
        with alone_in(store.folder) as is_alone:
            if not is_alone:
                return False
            for name in names:
                shutil.rmtree(store.drivers / name, ignore_errors=True)
    seal(store)  # forgets what has gone, before the driver writes it anew
    return True


def seal(store: Store | None = None) -> None:
    """Record the checksums of the files that the drivers have added."""
    if (store := store or _store) is None:
        return
    recorded = _seals(store)
    known, seals, added = recorded or {}, {}, 0
    for file in store.driver_files():
        name = file.path.relative_to(store.drivers).as_posix()
        # An index changes whenever the driver looks something up. Mesa appends, and has checksums of its own.
        if (
            file.path.name != "index"
            and not file.path.name.startswith("config")
            and not name.startswith("mesa/")
        ):
            with suppress(OSError):
                seals[name] = known[name] if name in known else zlib.crc32(file.path.read_bytes())
                added += file.size * (name not in known)
    if seals != recorded:
        store.write("notes", SEALS, seals)
        store.account(added)
