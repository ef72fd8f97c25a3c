"""Refuses, before any work, a job whose results would land on what it reads."""

import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from clinfer.errors import ClinferError
from clinfer.tools.jobs.job import Job


@lru_cache(maxsize=64)
def _real_folder(folder: Path) -> Path:
    return Path(os.path.realpath(folder))


def refuse_overwrites(job: Job, names: Iterable[str], others: Iterable[Path]) -> None:
    """`names` are the job's inputs, and `others` the further files that it reads."""
    _real_folder.cache_clear()
    source, destination = _real_folder(job.source), _real_folder(job.destination)

    def refuse_if_result(path: Path) -> None:
        real = Path(os.path.realpath(path))
        if real.suffix == job.suffix and real.is_relative_to(destination):
            origin = job.source / real.relative_to(destination).with_suffix("")
            if os.path.lexists(origin):
                raise ClinferError(f"-o: the result of {origin} would overwrite {path}, which the job reads")

    def refuse_if_among_inputs(name: str) -> None:
        result = job.result(name)
        folder = _real_folder(result.parent)
        is_apart = destination.is_relative_to(source) and folder.is_relative_to(destination)  # never listed
        if folder.is_relative_to(source) and not is_apart:
            raise ClinferError(f"-o: the result of {job.source / name} would be {result}, among the inputs")

    for path in others:
        refuse_if_result(path)
    checked_folder = None
    for name in names:
        if (folder := os.path.dirname(name)) != checked_folder:
            refuse_if_among_inputs(name)
            checked_folder = folder
        if name.lower().endswith(job.suffix) or os.path.islink(os.path.join(job.source, name)):
            refuse_if_result(job.source / name)
