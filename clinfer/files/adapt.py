"""Fits a stored array to a model's input, where that loses nothing and only one reading fits."""

import numpy as np

from clinfer.dtypes import is_float
from clinfer.engine.feeds import shape_text
from clinfer.errors import InputError
from clinfer.ir.graph import Port
from clinfer.ir.tensor import Array, DType

PICTURE_CHANNELS = (1, 3, 4)


def wants_channels_last(port: Port) -> bool:
    shape = port.shape or ()
    return len(shape) >= 3 and shape[-1] in PICTURE_CHANNELS and shape[-3] not in PICTURE_CHANNELS


def _convert(port: Port, array: Array, wanted: DType) -> Array:
    mismatch = f"input {port.name!r} has type {array.dtype}, and the model takes {wanted}"
    if is_float(array.dtype) and is_float(wanted):
        with np.errstate(all="ignore"):
            converted = array.astype(wanted)
        lost = np.isfinite(array) & ~np.isfinite(converted)
    elif array.dtype.kind in "biu" and (wanted.kind in "biu" or "int" in wanted.name):
        converted = array.astype(wanted)
        lost = (converted.astype(array.dtype) != array) | ((array < 0) != (converted < 0))
    elif array.dtype.kind == "U" and wanted.kind == "O":
        return array.astype(wanted)
    elif array.dtype == np.dtype(f"V{wanted.itemsize}") and wanted.kind in "Vf" and wanted.isbuiltin == 2:
        return array.view(wanted)  # how NumPy stores the 8-bit floats
    elif array.dtype.kind in "iu" and is_float(wanted):
        raise InputError(f"{mismatch}; integers may need scaling first, so convert them yourself")
    else:
        raise InputError(mismatch)
    if lost.any():
        raise InputError(f"{mismatch}, which cannot hold the value {array[lost].flat[0]}")
    return converted


def _fits(port: Port, array: Array) -> bool:
    return port.shape is None or (
        array.ndim == len(port.shape)
        and all(not isinstance(want, int) or want == have for want, have in zip(port.shape, array.shape))
    )


def _readings(port: Port, array: Array) -> list[tuple[Array, list[str]]]:
    """The other ways to read the array that fit the input, each with what it changes."""
    shape = port.shape or ()
    changes = []
    if array.ndim == len(shape) - 1:
        array, changes = array[None], ["added a batch axis"]
    readings = [(array, changes)]
    if len(shape) == 4 and wants_channels_last(port):
        if array.ndim == 4:
            readings.append((np.moveaxis(array, 1, -1), [*changes, "moved the channels last"]))
        elif array.ndim == 2:
            readings.append((array[None, :, :, None], ["added batch and channel axes"]))
    elif len(shape) in (4, 5) and isinstance(shape[1], int):
        if array.ndim == len(shape):
            readings.append((np.moveaxis(array, -1, 1), [*changes, "moved the channels first"]))
        elif array.ndim == len(shape) - 2:
            readings.append((array[None, None], ["added batch and channel axes"]))
    return [reading for reading in readings if _fits(port, reading[0])]


def _reshape(port: Port, array: Array) -> tuple[Array, list[str]]:
    if _fits(port, array):
        return array, []
    readings = _readings(port, array)
    if len(readings) == 1:
        return readings[0]
    mismatch = f"input {port.name!r} has shape {shape_text(array.shape)}"
    mismatch += f", and the model takes {shape_text(port.shape)}"
    if readings:
        mismatch += "; it is ambiguous, since its channels could be first or last, so save it in that shape"
    raise InputError(mismatch)


def adapt(port: Port, array: Array) -> tuple[Array, list[str]]:
    """The array as the model takes it, and what was changed."""
    if held := [container for container in port.containers if container != "optional"]:
        raise InputError(f"input {port.name!r} is a {held[0]}, which only the Python interface can give")
    changes = []
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
        changes.append("swapped the byte order")
    if not array.flags.c_contiguous:
        changes.append("read from Fortran order")
    array, reshaped = _reshape(port, array)
    if port.dtype is not None and array.dtype != port.dtype:
        changes.append(f"converted {array.dtype} to {port.dtype}")
        array = _convert(port, array, port.dtype)
    return np.asarray(array, order="C"), changes + reshaped
