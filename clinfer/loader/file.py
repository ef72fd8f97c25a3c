"""Parses a model's bytes, and says what they are instead when they are no model."""

import mmap
import stat
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from clinfer import paging
from clinfer.errors import ModelError, NoModelError
from clinfer.loader.exporting import export_advice
from clinfer.loader.wire import Taken, without_weights

_LARGEST_MESSAGE = 2**31 - 1
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer: fetch the model itself with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, as a PyTorch checkpoint is: export it to ONNX",
    b"\x1f\x8b": "compressed with gzip: unpack it",
    b"\x93NUMPY": "a NumPy array",
    b"\x89HDF": "an HDF5 file: export it to ONNX",
    b"GGUF": f"a GGUF file, the format of llama.cpp: {export_advice()}",
    b"<": "a web page or XML",
}
_ORT_MARK = b"ORTM"  # a FlatBuffer's identifier, which follows a four-byte offset


def mapped(path: Path) -> memoryview:
    """Of a file that is not empty. Copy what must outlast the loading."""
    with path.open("rb") as file:
        paging.watch(mapping := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return memoryview(mapping)


def _parse(
    content: memoryview, subject: str, leaves_weights: bool, path: Path | None = None
) -> tuple[onnx.ModelProto, Taken]:
    head = bytes(content[:32])
    if not head:
        raise NoModelError(f"{subject} is empty")
    if head[4:10] == b'\0\0\0\0{"':  # the length of a JSON header, then that
        raise NoModelError(
            f"{subject} is not an ONNX model, but safetensors: {export_advice(path and path.parent)}"
        )
    for mark, description in _OTHER_FORMATS.items():
        if head.startswith(mark):
            raise NoModelError(f"{subject} is not an ONNX model, but {description}")
    if head[4:].startswith(_ORT_MARK) and head[0] % 4 == head[3] == 0:
        raise NoModelError(
            f"{subject} is not an ONNX model, but in ONNX Runtime's own .ort format: "
            "use the .onnx file that it was converted from"
        )
    if len(content) > _LARGEST_MESSAGE:
        raise NoModelError(f"{subject} is not an ONNX model: one over 2 GiB keeps its weights in other files")
    # Every exporter writes the IR version first.
    starts_well = head[0] == 0x08
    model = onnx.ModelProto()
    message, taken = without_weights(content) if leaves_weights else (content, {})
    try:
        model.ParseFromString(message)  # type: ignore[arg-type, unused-ignore]
    except (DecodeError, UnicodeDecodeError):
        is_whole = False
    else:
        is_whole = model.HasField("graph")
    if not is_whole:
        raise NoModelError(f"{subject} is {'truncated or damaged' if starts_well else 'not an ONNX model'}")
    if not model.opset_import:
        raise NoModelError(f"{subject} names no opset: it is truncated, or older than opset 7")
    return model, taken


def _read(source: Path | bytes, leaves_weights: bool) -> tuple[onnx.ModelProto, Taken]:
    if isinstance(source, bytes):
        return _parse(memoryview(source), "the model", leaves_weights)
    subject = f"the model {str(source)!r}"
    try:
        status = source.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{subject} is {'a folder' if source.is_dir() else 'not a regular file'}")
        if status.st_size == 0:
            raise ModelError(f"{subject} is empty")
        return _parse(mapped(source), subject, leaves_weights, source)
    except FileNotFoundError:
        raise ModelError(f"{subject} does not exist") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{subject} cannot be read: {getattr(error, 'strerror', error)}") from None


def read_model(source: Path | bytes) -> onnx.ModelProto:
    return _read(source, False)[0]


def read_model_apart(source: Path | bytes) -> tuple[onnx.ModelProto, Taken]:
    """Large tensors hold a token, and their bytes are left where they lie."""
    return _read(source, True)
