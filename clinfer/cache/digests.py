"""Keys and checksums. Large data is cut into parts, which threads digest without holding the GIL."""

import hashlib
import json
import mmap
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TypeVar

from clinfer import paging
from clinfer.resources import PACKAGE, resource_folder

Result = TypeVar("Result")
_PART = 32 << 20


def key_of(*parts: object) -> str:
    """`parts` are what JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _by_parts(digest: Callable[[memoryview], Result], data: memoryview) -> list[Result]:
    parts = [data[start : start + _PART] for start in range(0, len(data), _PART)]

    def read(part: memoryview) -> Result:
        paging.before_reading(len(part))
        return digest(part)

    if len(parts) < 2:
        return list(map(read, parts))
    with ThreadPoolExecutor(8, "clinfer-digest") as pool:
        return list(pool.map(read, parts))


def checksums(data: memoryview) -> list[int]:
    """Finds damage, at three times the speed of a hash."""
    return _by_parts(zlib.crc32, data)


def content_key(data: bytes | mmap.mmap) -> str:
    return key_of(_by_parts(lambda part: hashlib.sha256(part).hexdigest(), memoryview(data)))


def file_key(path: Path) -> str:
    """Reads every byte: a size and a modification time prove nothing."""
    if not path.is_file():  # opening a pipe would block, or use up its content
        raise OSError(f"{path} is not a regular file")
    with path.open("rb") as file:
        empty = os.fstat(file.fileno()).st_size == 0
        content = b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    paging.watch(content)
    return content_key(content)


def _sources(top: Path) -> Iterator[tuple[str, str]]:
    for folder, folders, names in os.walk(top):
        # Kernels are read apart, and built-in models have keys of their own.
        folders[:] = sorted(set(folders) - {"__pycache__", "cl", "models"})
        for name in sorted(names):
            if name.endswith((".py", ".json", ".cl")) and not name.startswith("."):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    yield name, hashlib.sha256(file.read()).hexdigest()


def current_code_key() -> str:
    return key_of(*_sources(PACKAGE), *_sources(resource_folder("cl")))


@cache
def code_key() -> str:
    """Stands for clinfer's own code, kernels and tables, as this process first saw them."""
    return current_code_key()


def code_is_unchanged() -> bool:
    """After an upgrade beneath a running process, what it computes belongs under neither key."""
    try:
        return current_code_key() == code_key()
    except OSError:
        return False
