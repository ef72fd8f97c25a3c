"""Writes a file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


def partial_pattern(owner: str = "") -> str:
    """Matches files that are still being written; with an `owner`, only those of that job."""
    return f".clinfer-{owner}*.part"


def partial_in(folder: Path, owner: str = "") -> Path:
    return folder / partial_pattern(owner).replace("*", os.urandom(8).hex())


@contextmanager
def replacing(
    path: Path, partial: Path | None = None, *, durable: bool = True, private: bool = False
) -> Iterator[IO[bytes]]:
    """A file that replaces `path` if the block succeeds. Until then it is named `partial`.

    A `private` file is for this user alone. Any other keeps the mode of the one that it replaces.
    """
    partial, mode = partial or partial_in(path.parent), 0o600 if private else 0o666
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if not private and path.is_file():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    except BaseException as error:
        with suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
