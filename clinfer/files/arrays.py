"""Reads .npy, .npz and ONNX .pb files. Nothing is unpickled, and a size is checked before it is allocated."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from clinfer.dtypes import dtype_named
from clinfer.errors import ClinferError, InputError
from clinfer.limits import TENSOR_BYTES

Array = NDArray[Any]
SUFFIXES = (".npy", ".npz", ".pb")
_NPY_MAGIC = b"\x93NUMPY"
_READ_STEP = 16 << 20  # a zip member is copied on its way, so it is read in parts
_MOST_PROTOBUF_BYTES = 2**31


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Puts the file's name on whatever goes wrong in reading it."""
    try:
        yield
    except ClinferError as error:
        raise InputError(f"{path}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # parsers of foreign formats raise nearly anything at damaged data
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: {error.strerror}") from None
        detail = str(error).partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"{path}: the file is damaged or truncated ({detail})") from None


def refuse_impostors(start: bytes) -> None:
    """Names what a file often is when it is not what its name says."""
    if not start:
        raise InputError("the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise InputError("this is a Git LFS pointer; fetch the file itself with `git lfs pull`")
    if start[:1] == b"\x80" and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        raise InputError("this is a pickle, which is never loaded; save the array with numpy.save")


def _read_npy(file: IO[bytes], size: int) -> Array:
    major, _ = np.lib.format.read_magic(file)
    if major not in (1, 2, 3):
        raise InputError(f"version {major} of the .npy format is unknown")
    read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):  # a damaged header draws remarks from Python's parser
        shape, fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError("it holds pickled Python objects, which are never loaded; save a numeric array")
    if dtype.names is not None or dtype.subdtype is not None or min(shape, default=0) < 0:
        raise InputError(f"it holds no plain array, but {dtype} of shape {shape}")
    nbytes, stored = prod(shape) * dtype.itemsize, size - file.tell()
    TENSOR_BYTES.check(nbytes, f"its array of shape {list(shape)}", InputError)
    if stored < nbytes:
        raise InputError(f"the file is truncated: it has {stored} of its array's {nbytes} bytes")
    if stored > nbytes:
        raise InputError(f"{stored - nbytes} bytes follow its array; save one array in each .npy file")
    data = np.empty(nbytes, np.uint8)
    for start in range(0, nbytes, _READ_STEP):
        part = data[start : start + _READ_STEP]
        if file.readinto(part) != len(part):  # type: ignore[attr-defined]
            raise InputError("the file is truncated")
    if dtype == np.dtype("V2"):  # how NumPy stores bfloat16, and no other type of ONNX's
        dtype = dtype_named("bfloat16")
    return np.ndarray(shape, dtype, data, order="F" if fortran else "C")


def _read_npz(file: IO[bytes]) -> dict[str, Array]:
    import zipfile

    arrays = {}
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if any(member.filename.endswith("data.pkl") for member in members):
            raise InputError(
                "this is a PyTorch pickle, which is never loaded; save the array with numpy.save"
            )
        TENSOR_BYTES.check(sum(member.file_size for member in members), "unpacking it", InputError)
        for member in members:
            if not member.filename.endswith(".npy"):
                raise InputError(f"this is no .npz file: it holds {member.filename!r}")
            with archive.open(member) as stream:
                name = member.orig_filename.removesuffix(
                    ".npy"
                )  # on Windows the other has lost its backslashes
                arrays[name] = _read_npy(stream, member.file_size)
    if not arrays:
        raise InputError("it holds no array")
    return arrays


def _read_pb(file: IO[bytes], size: int) -> dict[str, Array]:
    import onnx

    if size > _MOST_PROTOBUF_BYTES:
        raise InputError("it is too large to be an ONNX tensor")
    tensor = onnx.load_tensor_from_string(file.read())
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError("the tensor's data lies in another file, which an input may not do")
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes() or min(tensor.dims, default=0) < 0:
        raise InputError("this is no ONNX tensor")
    itemsize = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    TENSOR_BYTES.check(prod(tensor.dims) * itemsize, "its tensor", InputError)
    return {str(tensor.name): onnx.numpy_helper.to_array(tensor)}


def numbered_tensors(folder: Path, role: str) -> list[Path]:
    """`input_0.pb`, `input_1.pb` and so on, as in ONNX's test_data_set_N folders. `role` is the prefix."""
    matches = (re.fullmatch(rf"{role}_(\d+)\.pb", name, re.IGNORECASE) for name in os.listdir(folder))
    found = {int(match[1]): folder / match[0] for match in matches if match}
    if missing := set(range(len(found))) - set(found):
        raise InputError(f"{role}_{min(missing)}.pb is missing")
    return [found[number] for number in range(len(found))]


def is_data_set(path: Path) -> bool:
    return any(os.path.exists(path / f"input_0{suffix}") for suffix in (".pb", ".PB"))


def load_arrays(path: str | os.PathLike[str], role: str = "output") -> dict[str, Array]:
    """The arrays in a file, by name and as stored. The one array of an .npy file has the name "".

    Of a test_data_set_N folder, the `role` tensors in order; a nameless one is called `output_0` or the like.
    """
    path = Path(path)
    if path.is_dir():
        with reading(path):
            if not (files := numbered_tensors(path, role)):
                raise InputError(f"it is a folder with no {role}_0.pb")
        return {name or file.stem: array for file in files for name, array in load_arrays(file).items()}
    with reading(path), path.open("rb") as opened:
        file: IO[bytes] = opened
        if not file.seekable():  # a pipe, as from a shell's <(...)
            from io import BytesIO

            file = BytesIO(file.read())
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        start = file.read(32)
        file.seek(0)
        refuse_impostors(start)
        if start.startswith(_NPY_MAGIC[: len(start)]):
            return {"": _read_npy(file, size)}
        if start.startswith(b"PK"):
            return _read_npz(file)
        if path.suffix.lower() == ".pb":
            return _read_pb(file, size)
        if path.suffix.lower() in SUFFIXES:
            raise InputError(f"this is no {path.suffix.lower()} file, despite its name")
        raise InputError("this is neither an .npy, .npz or .pb file, nor a picture or sound of a known kind")
