"""Writes results whole or not at all."""

import errno
import io
import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, cast

import numpy as np

from clinfer.atomic_file import replacing
from clinfer.errors import ClinferError
from clinfer.files.arrays import Array

DRAWN_SUFFIXES = (".png", ".jpg", ".jpeg")
_SMALL = 64 << 10


def flatten(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """Only arrays: a sequence becomes NAME/0, NAME/1 and so on, and an absent optional is left out."""
    arrays: dict[str, Array] = {}
    for name, value in outputs.items():
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            parts = flatten({f"{name}/{key}": part for key, part in value.items()})
        else:
            parts = {} if value is None else {name: np.asarray(value)}
        if shared := parts.keys() & arrays.keys():
            raise ClinferError(f"two outputs would both be saved as {shared.pop()!r}")
        arrays |= parts
    return arrays


def _storable(array: Array) -> Array:
    if array.dtype.hasobject:  # ONNX's strings, which would otherwise be pickled
        return array.astype(str)
    if array.dtype.isbuiltin == 2:  # bfloat16 and the like, which the format cannot name
        return array.view(f"V{array.itemsize}")
    return array


def _write_npy(file: IO[bytes], array: Array) -> None:
    array = _storable(array)
    # Given a real file, NumPy writes it itself, and drops the reason for a failure.
    np.lib.format.write_array(cast(IO[bytes], SimpleNamespace(write=file.write)), array, allow_pickle=False)


class NpyRows:
    """Gathers blocks of rows in a scratch file, since a header needs their count and the longest string."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch, self._blocks = scratch, list[tuple[np.dtype[Any], int]]()
        self._shape: tuple[int, ...] = ()

    def add(self, block: Array) -> None:
        if self._blocks and self._shape[1:] != block.shape[1:]:
            raise ClinferError("the results' rows differ in shape, so no array can hold them")
        block, self._shape = _storable(block), (sum(self._shape[:1]) + len(block), *block.shape[1:])
        self._blocks.append((block.dtype, block.nbytes))
        self._scratch.write(block.tobytes())

    def write_to(self, file: IO[bytes]) -> None:
        widest = max((dtype for dtype, _ in self._blocks), key=lambda dtype: dtype.itemsize)
        header = {"descr": widest.str, "fortran_order": False, "shape": self._shape}
        np.lib.format.write_array_header_1_0(file, header)
        self._scratch.seek(0)
        for dtype, size in self._blocks:
            file.write(np.frombuffer(self._scratch.read(size), dtype).astype(widest).tobytes())


def write_npz(file: IO[bytes], arrays: Mapping[str, Array], comment: bytes = b"") -> None:
    """Unlike `numpy.savez`, this takes any name, `file` and `allow_pickle` among them."""
    if sum(array.nbytes for array in arrays.values()) > _SMALL:
        _write_archive(file, arrays, comment)
        return
    whole = io.BytesIO()  # in a file, each of the archive's seeks would cost two system calls
    _write_archive(whole, arrays, comment)
    file.write(whole.getbuffer())


def open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    member = zipfile.ZipInfo("array")
    member.filename = f"{name}.npy"  # the constructor would turn Windows's backslashes round
    if "\0" in name or len(member.filename.encode()) > 0xFFFF:
        raise ClinferError(f"an .npz file cannot hold the output name {name[:80]!r}")
    return archive.open(member, "w", force_zip64=True)


def _write_archive(file: IO[bytes], arrays: Mapping[str, Array], comment: bytes) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for name, array in arrays.items():
            with open_member(archive, name) as stream:
                _write_npy(stream, array)


def refuse_link_loop(flag: str, path: Path) -> None:
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise ClinferError(f"{flag}: {path} is a loop of links") from None


def refuse_overwriting(flag: str, path: Path, sources: Iterable[Path]) -> None:
    """Under any name: a link, a hard link or another spelling."""
    for source in sources if os.path.exists(path) else ():
        if os.path.exists(source) and os.path.samefile(path, source):
            raise ClinferError(f"{flag}: {path} would overwrite {source}, which this command reads")


def check_file(path: Path, suffixes: Sequence[str], sources: Iterable[Path]) -> None:
    """For a command whose -o is one file with one of these suffixes, and which reads the `sources`."""
    refuse_link_loop("-o", path)
    if path.is_dir() or path.suffix.lower() not in suffixes:
        raise ClinferError(f"-o: {path} must be a file that ends in {' or '.join(suffixes)}")
    if not path.parent.is_dir():
        raise ClinferError(f"-o: the folder {path.parent} does not exist")
    refuse_overwriting("-o", path, sources)


def check_destination(path: Path, names: Sequence[str]) -> None:
    """Refuses before the run what could not be saved after it."""
    refuse_link_loop("-o", path)
    if path.is_dir():
        raise ClinferError(f"-o: {path} is a folder; name an .npz or .npy file, or for a job end it with /")
    if path.suffix.lower() not in (".npy", ".npz", *DRAWN_SUFFIXES):
        raise ClinferError(f"-o: {path} must end in .npz or .npy, or for a picture in .png or .jpg")
    if not path.parent.is_dir():
        raise ClinferError(f"-o: the folder {path.parent} does not exist")
    if path.suffix.lower() == ".npy" and len(names) != 1:
        raise ClinferError(f"-o: an .npy file holds one array, and the outputs are {list(names)}; use .npz")


def save_outputs(path: Path, arrays: Mapping[str, Array]) -> None:
    check_destination(path, list(arrays))
    with replacing(path.resolve()) as file:  # through a link, as a plain write would go
        if path.suffix.lower() == ".npy":
            _write_npy(file, *arrays.values())
        else:
            write_npz(file, arrays)
