"""Carries a cache to another machine, as an uncompressed ZIP file."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from clinfer.atomic_file import replacing
from clinfer.cache import drivers, entry
from clinfer.cache.entry import DamagedEntryError
from clinfer.cache.settings import size_text
from clinfer.cache.store import KEY_PATTERN, KINDS, Store, draft_in, is_tuning_name, make_way, write_private
from clinfer.cache.tunings_format import parse_tunings
from clinfer.errors import DeviceError, InputError

_LABEL = "clinfer-cache.json"
_LABEL_TEXT = json.dumps({"version": entry.FORMAT_VERSION}).encode()
_ENTRY_NAME = re.compile(rf"({'|'.join(KINDS)})/{KEY_PATTERN}")
_DRIVER_NAME = re.compile(rf"drivers/({'|'.join(drivers.FOLDERS.values())})(/\w[\w.-]{{0,127}}){{1,4}}", re.A)
_MOST_MEMBERS = 1_000_000
_LARGEST_TUNINGS = 64 << 20


def _destination(store: Store, name: str) -> Path | None:
    """Only names that clinfer itself could have written have one."""
    if _ENTRY_NAME.fullmatch(name) or _DRIVER_NAME.fullmatch(name):
        return store.folder / name
    folder, _, rest = name.partition("/")
    return store.tunings / rest if folder == "tunings" and is_tuning_name(rest) else None


def _members(store: Store) -> Iterator[tuple[str, Path]]:
    are_drivers_sound = drivers.discard_damaged(store)
    for file in store.files():
        name = file.path.relative_to(store.folder).as_posix()
        if are_drivers_sound and _DRIVER_NAME.fullmatch(name):
            yield name, file.path
        elif _ENTRY_NAME.fullmatch(name) and file.path.name != drivers.SEALS:
            found = store.peek(file.kind, file.path.name)
            if found and found.is_intact():
                yield name, file.path
    yield from ((f"tunings/{path.name}", path) for path in store.tuning_files())


def export_cache(store: Store, target: Path) -> int:
    """Returns the number of files packed. Damaged entries are left out."""
    count = 0
    try:
        with replacing(target) as file, zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
            archive.writestr(_LABEL, _LABEL_TEXT)
            for name, path in _members(store):
                with suppress(FileNotFoundError):  # evicted just now
                    archive.write(path, name)
                    count += 1
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    except OSError as error:
        raise DeviceError(f"cannot write {target}: {error.strerror or error}") from None
    return count


def _checked_members(store: Store, archive: zipfile.ZipFile) -> list[tuple[zipfile.ZipInfo, Path]]:
    members = archive.infolist()
    if len(members) > _MOST_MEMBERS:
        raise ValueError(f"it has over {_MOST_MEMBERS:,} members")
    placed = []
    for member in members:
        name = member.orig_filename
        if member.compress_type != zipfile.ZIP_STORED or member.file_size != member.compress_size:
            raise ValueError(f"its member {name!r} is compressed, which `cache export` never does")
        if name == _LABEL:
            continue
        if (path := _destination(store, name)) is None:
            raise ValueError(f"its member {name!r} is no part of a cache")
        if path.parent == store.tunings and member.file_size > _LARGEST_TUNINGS:
            raise ValueError(f"its member {name!r} is too large for tunings")
        placed.append((member, path))
    if _LABEL not in archive.namelist():
        raise ValueError("it was not made by `clinfer cache export`")
    with archive.open(_LABEL) as label:
        if label.read(100) != _LABEL_TEXT:
            raise ValueError("it was made by a version of clinfer with another cache format")
    if (total := sum(member.file_size for member in members)) > store.limit:
        raise ValueError(f"it holds {size_text(total)}, which is over CLINFER_CACHE_LIMIT")
    return placed


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo, draft: Path) -> None:
    with archive.open(member) as file:
        write_private(draft, iter(lambda: file.read(1 << 20), b""))
    with suppress(DamagedEntryError):
        if not _ENTRY_NAME.fullmatch(member.filename) or entry.read(draft, member.filename).is_intact():
            return
    raise ValueError(f"its member {member.filename!r} is damaged")


def _merge_tunings(draft: Path, path: Path) -> None:
    """What was measured on this machine wins."""
    try:
        theirs = parse_tunings(draft.read_bytes())
    except (ValueError, RecursionError):
        raise ValueError(f"its tunings {path.name!r} are damaged") from None
    with suppress(FileNotFoundError, ValueError):
        ours = parse_tunings(path.read_bytes())
        if ours.get("version") == theirs.get("version"):
            ours["records"] = theirs["records"] | ours["records"]
        write_private(draft, [json.dumps(ours, indent=1).encode()])


def _install(store: Store, archive: zipfile.ZipFile) -> int:
    members = _checked_members(store, archive)
    store.make_folder(staging := store.folder / "notes")
    drafts = [draft_in(staging) for _ in members]
    try:
        # Nothing takes its place until every member has been checked.
        for draft, (member, path) in zip(drafts, members):
            _unpack(archive, member, draft)
            if path.parent == store.tunings:
                _merge_tunings(draft, path)
        for draft, (member, path) in zip(drafts, members):
            if not (member.filename.startswith("drivers/") and path.exists()):
                store.make_folder(path.parent)
                make_way(path)
                draft.replace(path)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)
    drivers.seal(store)
    store.trim()
    return len(members)


def import_cache(store: Store, source: Path) -> int:
    """Returns the number of files unpacked. A bad archive changes nothing."""
    if not os.path.isfile(source) or not os.access(source, os.R_OK):
        raise InputError(f"cannot import {source}: there is no such readable file")
    try:
        with zipfile.ZipFile(source) as archive:
            return _install(store, archive)
    except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError, RuntimeError) as error:
        raise InputError(f"cannot import {source}: {error or 'it is cut short'}") from None
    except OSError as error:
        raise DeviceError(f"cannot import {source} into {store.root}: {error.strerror or error}") from None
