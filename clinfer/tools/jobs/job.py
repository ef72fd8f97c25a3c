"""What a job is, as plain data that can be sent to a worker, and which files it covers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from clinfer.errors import ClinferError
from clinfer.files.arrays import SUFFIXES, is_data_set
from clinfer.files.preprocessing import PICTURE_SUFFIXES, SOUND_SUFFIXES, Preprocessing
from clinfer.files.saving import refuse_link_loop

_INPUT_SUFFIXES = (*SUFFIXES, *PICTURE_SUFFIXES)


@dataclass(frozen=True)
class Job:
    model: str
    source: Path
    destination: Path
    session_options: Mapping[str, Any] = field(default_factory=dict)  # all but the device
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    named: tuple[str, ...] = ()  # NAME=FILE, for inputs that are the same in every run
    batch: int = 0  # 0 leaves it to the device
    softmax: bool = False
    draw: str = ""  # if set, results are pictures, read in that way
    working_folder: Path = field(default_factory=Path.cwd)  # a worker has another
    key: str = field(default_factory=lambda: os.urandom(8).hex())  # tells this job from any other

    def __post_init__(self) -> None:
        refuse_link_loop("-o", self.destination)
        if self.source.resolve() == self.destination.resolve():
            raise ClinferError("-o must not be the input folder, where results would be taken for inputs")
        if self.destination.exists() and not self.destination.is_dir():
            raise ClinferError(f"-o: {self.destination} is a file, and a folder of inputs needs a folder")

    @property
    def suffix(self) -> str:
        return ".png" if self.draw else ".npz"

    def result(self, name: str) -> Path:
        return self.destination / f"{name}{self.suffix}"


def common_folder(files: Sequence[Path]) -> tuple[Path, list[str]]:
    """The deepest folder that holds them all, and their names within it."""
    if any(path.is_absolute() or ".." in path.parts for path in files):
        files = [path.parent.resolve() / path.name for path in files]
    try:
        folder = Path(os.path.commonpath([path.parent for path in files]))
    except ValueError:
        raise ClinferError("a job's files must lie on one drive") from None
    return folder, list(dict.fromkeys(path.relative_to(folder).as_posix() for path in files))


@dataclass(frozen=True)
class Outcome:
    """`name` is the input's path within the folder. A failure has one message, which names the file."""

    name: str
    state: Literal["done", "up_to_date", "failed"]
    messages: tuple[str, ...] = ()


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()  # which mostly needs no system call
    except OSError:
        return False


class Listing:
    """The names of a job's inputs. They are never held all at once, so any number takes the same memory."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.ignored = 0  # files of other kinds, in the latest pass
        self._suffixes: tuple[str, ...] = _INPUT_SUFFIXES
        # A recording that lies among photographs is no input.
        if job.preprocessing.sample_rate or next(iter(self), None) is None:
            self._suffixes += SOUND_SUFFIXES

    def __iter__(self) -> Iterator[str]:
        self.ignored = 0
        return self._walk(self._job.source, "", {self._job.destination.resolve()})

    def _walk(self, folder: Path, prefix: str, excluded: set[Path]) -> Iterator[str]:
        if (real := folder.resolve()) in excluded:  # the results, or a link back to a folder above
            return
        try:
            entries = os.scandir(folder)
        except OSError:
            if not prefix:
                raise
            yield prefix.removesuffix("/")  # reading it will fail, and say why
            return
        with entries:
            for entry in entries:
                name = prefix + entry.name
                if entry.name.startswith(".") or entry.name == "__MACOSX":
                    continue
                if not _is_folder(entry):
                    if name.lower().endswith(self._suffixes):
                        yield name
                    else:
                        self.ignored += 1
                elif is_data_set(Path(entry)):
                    yield name
                else:
                    yield from self._walk(Path(entry), f"{name}/", excluded | {real})
