"""Gives each of a model's inputs its array, from files named in order or by `-i NAME=FILE`."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clinfer.errors import ClinferError, InputError
from clinfer.files.adapt import adapt
from clinfer.files.arrays import Array, load_arrays, numbered_tensors, reading
from clinfer.files.literals import is_literal, parse_literal
from clinfer.files.preprocessing import PICTURE_SUFFIXES, SOUND_SUFFIXES, Preprocessing
from clinfer.ir.graph import Port

Pathlike = str | os.PathLike[str]
_PREPROCESSING, _SOUND = "preprocessing for input", "sound for input"
_PICTURE_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")


def is_picture(path: Path) -> bool:
    if path.suffix.lower() in PICTURE_SUFFIXES:
        return True
    with reading(path):
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4).startswith(_PICTURE_MAGIC)


def is_preprocessing_note(note: str) -> bool:
    return note.startswith(_PREPROCESSING)


def is_sound_note(note: str) -> bool:
    return note.startswith(_SOUND)


def named_readings(text: str) -> dict[str, Path]:
    """Each way to split NAME=FILE, since both may hold `=`. A shell leaves a `~` there alone."""
    places = (at for at, letter in enumerate(text) if letter == "=")
    return {text[:at]: Path(os.path.expanduser(text[at + 1 :])) for at in places}


def split_named(named: Sequence[str], names: Sequence[str]) -> list[tuple[str, Path]]:
    """The longest name that the model has decides."""
    pairs = []
    for text in named:
        readings = named_readings(text)
        name = max(readings.keys() & names, key=len, default=None)
        if not readings or text == f"{name}=":
            raise ClinferError(f"-i takes NAME=FILE, not {text!r}; the model's inputs are {list(names)}")
        if name is None:
            raise InputError(
                f"the model has no input {text.partition('=')[0]!r}; its inputs are {list(names)}"
            )
        pairs.append((name, readings[name]))
    return pairs


def files_read(paths: Sequence[Path], named: Sequence[str], ports: Sequence[Port]) -> list[Path]:
    """Those that `Feeder` would open."""
    given = [*paths, *(path for _, path in split_named(named, [port.name for port in ports]))]
    return [
        file
        for path in given
        for file in (numbered_tensors(path, "input") if os.path.isdir(path) else [path])
    ]


@dataclass
class Feeder:
    """Collects the arrays of one run. An `optional` input has a default, and is given only by name."""

    ports: Sequence[Port]
    optional: Collection[str] = ()
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    feeds: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def waiting(self) -> list[Port]:
        return [p for p in self.ports if p.name not in self.feeds and p.name not in self.optional]

    def add_named(self, named: Sequence[str], folder: Path = Path()) -> None:
        ports = {port.name: port for port in self.ports}
        for text, (name, relative) in zip(named, split_named(named, list(ports))):
            if is_literal(literal := text[len(name) + 1 :], path := folder / relative):
                self._add_literal(literal, ports[name])
                continue
            if self._add_media(path, lambda: ports[name]):  # noqa: B023
                continue
            arrays = load_arrays(path, "input")
            if name not in arrays and len(arrays) > 1:
                raise InputError(f"{path}: it has no array {name!r}, but {list(arrays)}")
            self._add_array(path, ports[name], arrays[name if name in arrays else next(iter(arrays))])

    def add(self, path: Path) -> None:
        """An array goes to the input of its name, and a lone one otherwise to the next that has none."""
        if path.is_dir():
            with reading(path):
                if not (files := numbered_tensors(path, "input")):
                    raise InputError("it is a folder with no input_0.pb; only `clinfer run` takes a folder")
            for file in files:
                self.add(file)
            return
        if self._add_media(path, lambda: self._next(path)):
            return
        arrays, ports = load_arrays(path), {port.name: port for port in self.ports}
        for name, array in arrays.items():
            if name in ports:
                self._add_array(path, ports[name], array)
            elif len(arrays) == 1 and (name in ("", "arr_0") or path.suffix.lower() == ".pb"):
                self._add_array(path, self._next(path), array)
            else:
                raise InputError(f"{path}: the model has no input {name!r}; its inputs are {list(ports)}")

    def finish(self) -> dict[str, Array]:
        if missing := [port.name for port in self.waiting]:
            raise InputError(f"no value was given for the model's inputs {missing}; use -i NAME=FILE")
        return {port.name: self.feeds[port.name] for port in self.ports if port.name in self.feeds}

    def _next(self, path: Path) -> Port:
        if not self.waiting:
            hint = ". For a run of each file, add -o FOLDER/" if len(self.feeds) == 1 else ""
            raise InputError(
                f"{path}: one file too many; the model's inputs {list(self.feeds)} have theirs{hint}"
            )
        return self.waiting[0]

    def _add_literal(self, text: str, port: Port) -> None:
        if port.name in self.feeds:
            raise InputError(f"input {port.name!r} was given twice")
        self.feeds[port.name], _ = adapt(port, parse_literal(text, port))

    def _add_media(self, path: Path, port: Callable[[], Port]) -> bool:
        """If it is a sound or a picture."""
        if path.suffix.lower() in SOUND_SUFFIXES:
            self._add_sound(path, port())
        elif is_picture(path):
            self._add_picture(path, port())
        else:
            return False
        return True

    def _add_sound(self, path: Path, port: Port) -> None:
        from clinfer.files.sounds import load_sound

        with reading(path):
            array, words = load_sound(path, port, self.preprocessing.sample_rate)
        self.notes.append(f"{_SOUND} {port.name!r}: {'; '.join(words)}")
        self._add_array(path, port, array)

    def _add_picture(self, path: Path, port: Port) -> None:
        from clinfer.files.pictures import load_picture

        with reading(path):
            array, changes, recipe = load_picture(path, port, self.preprocessing)
        self._note(port, changes)
        self.notes.append(f"{_PREPROCESSING} {port.name!r}: {'; '.join(recipe)}")
        self._add_array(path, port, array)

    def _add_array(self, path: Path, port: Port, array: Array) -> None:
        with reading(path):
            if port.name in self.feeds:
                raise InputError(f"input {port.name!r} was given twice")
            self.feeds[port.name], changes = adapt(port, array)
        self._note(port, changes)

    def _note(self, port: Port, changes: Sequence[str]) -> None:
        if changes:
            self.notes.append(f"input {port.name!r}: {', '.join(changes)}")


def load_feeds(
    ports: Sequence[Port],
    paths: Sequence[Pathlike] | None,
    named: Sequence[str] | Mapping[str, Pathlike] | None = None,
    *,
    optional: Collection[str] = (),
    preprocessing: Preprocessing | None = None,
) -> tuple[dict[str, Array], list[str]]:
    """An array for every input, and lines for the user that say what was adapted. `named` holds NAME=FILE."""
    if isinstance(named, Mapping):
        named = [f"{name}={os.fspath(path)}" for name, path in named.items()]
    feeder = Feeder(ports, optional, preprocessing or Preprocessing())
    feeder.add_named(named or ())
    for path in paths or ():
        feeder.add(Path(path))
    return feeder.finish(), feeder.notes
