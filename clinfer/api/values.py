"""Tensors that stay on a device between runs, in the image of ONNX Runtime's `OrtValue`."""

import threading
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from clinfer.api.compat import DEVICE_TYPE, tensor_type
from clinfer.dtypes import TYPE_NAMES, dtype_named
from clinfer.errors import ClinferError, InputError
from clinfer.ir.tensor import Array
from clinfer.limits import TENSOR_BYTES
from clinfer.runtime.process import require_unforked

if TYPE_CHECKING:
    from clinfer.engine.model import Model
    from clinfer.runtime.devices import Device
    from clinfer.runtime.memory import RunTensor
    from clinfer.runtime.stream import Stream

_ELEMENT_TYPES = TYPE_NAMES | {16: "bfloat16"}


def element_dtype(element_type: DTypeLike | int) -> np.dtype[Any]:
    try:
        dtype = (
            dtype_named(_ELEMENT_TYPES[element_type])
            if isinstance(element_type, int)
            else np.dtype(element_type)
        )
    except (KeyError, TypeError):
        raise InputError(f"{element_type!r} is no element type of a device value") from None
    if dtype.kind not in "biuf" and dtype.name != "bfloat16":
        raise InputError(f"a device value holds numbers, not {dtype}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_on_device(device_type: str) -> bool:
    if device_type not in ("cpu", DEVICE_TYPE):
        raise ClinferError(f"the device type is 'cpu' for the host or {DEVICE_TYPE!r}, not {device_type!r}")
    return device_type == DEVICE_TYPE


class _Courier:
    """Moves the values of one device outside any run."""

    def __init__(self, device: "Device") -> None:
        from clinfer.runtime.devices import driver_errors
        from clinfer.runtime.stream import Stream
        from clinfer.runtime.waiting import open_queue

        with driver_errors(f"opening {device.info.name}"):
            self._stream = Stream(device, open_queue(device, "normal", False))
        self._lock = threading.Lock()

    def __enter__(self) -> "Stream":
        require_unforked()
        self._lock.acquire()
        return self._stream

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error:
                self._stream.abandon(error)
            self._stream.pool.trim()
        finally:
            self._lock.release()


_courier = cache(_Courier)


class Storage:
    """All that an `OrtValue` holds, so that its subclasses own every name."""

    def __init__(self, content: "Array | RunTensor", device: "Device | None") -> None:
        self.content: Array | RunTensor | None = content
        self.device, self.shape, self.dtype = device, content.shape, content.dtype

    def held(self) -> "Array | RunTensor":
        if self.content is None:
            raise ClinferError("the value is gone: the session that computed it is closed")
        return self.content

    def feed(self, model: "Model", name: str) -> "Array | RunTensor":
        if self.device is not None and self.device is not (device := model.engine.device):
            raise InputError(
                f"{name} is a value on device {self.device.index} ({self.device.info.name}), "
                f"and the session is on device {device.index} ({device.info.name})"
            )
        return self.held()


class OrtValue:
    """Make one with `ortvalue_from_numpy` or `ortvalue_from_shape_and_type`, or get one from a run."""

    def __init__(self, content: "Array | RunTensor", device: "Device | None" = None) -> None:
        self._ortvalue = Storage(content, device)  # ONNX Runtime takes this name too

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int | str | None = None
    ) -> "OrtValue":
        """On the host the value shares the array's memory. `device_id` is a session's `device`."""
        if not isinstance(numpy_obj, np.ndarray):
            raise InputError(f"a value is made from a NumPy array, not {type(numpy_obj).__name__}")
        if not is_on_device(device_type):
            return cls(numpy_obj)
        from clinfer.runtime.devices import choose_device

        dtype = element_dtype(numpy_obj.dtype)
        require_unforked()
        with _courier(device := choose_device(device_id)) as stream:
            value = cls(stream.allocate(numpy_obj.shape, dtype), device)
        value.update_inplace(numpy_obj)
        return value

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: DTypeLike | int,
        device_type: str = "cpu",
        device_id: int | str | None = None,
    ) -> "OrtValue":
        """It holds zeros."""
        dtype = element_dtype(element_type)
        if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
            raise InputError(f"{list(shape)} is not a shape")
        TENSOR_BYTES.check(
            prod(map(int, shape)) * dtype.itemsize, f"a value of shape {list(shape)}", InputError
        )
        return cls.ortvalue_from_numpy(np.zeros(shape, dtype), device_type, device_id)

    def numpy(self) -> Array:
        """A copy of a value on a device; the array itself of one on the host."""
        if isinstance(content := self._ortvalue.held(), np.ndarray):
            return content
        with _courier(self._ortvalue.device) as stream:
            stream.fetch([copy := content.reshaped(content.shape)])
        assert copy.host is not None
        return copy.host

    def update_inplace(self, data: "Array | OrtValue") -> None:
        """Overwrite the content with another of the same shape and type."""
        from clinfer.runtime.memory import RunTensor

        own = self._ortvalue
        content = own.held()
        source: object = data
        if isinstance(source, OrtValue):
            source = source._ortvalue.held() if source._ortvalue.device is own.device else source.numpy()
        if not isinstance(source, np.ndarray | RunTensor):
            raise InputError(f"a value is updated from an array or a value, not {type(data).__name__}")
        if (source.shape, source.dtype.newbyteorder("=")) != (own.shape, own.dtype.newbyteorder("=")):
            given = f"{source.dtype} {list(source.shape)}"
            raise InputError(f"the value holds {own.dtype} {self.shape()}, and cannot take {given}")
        if isinstance(content, np.ndarray):
            content[...] = source
        elif source is not content:
            if isinstance(source, np.ndarray):
                source = RunTensor(own.shape, own.dtype, source.astype(own.dtype, copy=False))
            with _courier(own.device) as stream:
                stream.copy(source, stream.on_device(content).memory)
                stream.finish()

    def shape(self) -> list[int]:
        return list(self._ortvalue.shape)

    def data_type(self) -> str:
        return tensor_type(self._ortvalue.dtype)

    def element_type(self) -> int:
        dtype = self._ortvalue.dtype
        return next((code for code, name in _ELEMENT_TYPES.items() if dtype == dtype_named(name)), 8)

    def device_name(self) -> str:
        return "cpu" if self._ortvalue.device is None else DEVICE_TYPE

    def tensor_size_in_bytes(self) -> int:
        return prod(self._ortvalue.shape) * self._ortvalue.dtype.itemsize

    def is_tensor(self) -> bool:
        return True

    def has_value(self) -> bool:
        return self._ortvalue.content is not None
