"""Values and bindings with ONNX Runtime's whole signatures, including addresses on the host."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from clinfer.api import binding, values
from clinfer.errors import ClinferError, InputError
from clinfer.ir.tensor import Array
from clinfer.replacement.defaults import session_defaults
from clinfer.replacement.failures import BoundRunFail, BoundRunInvalidArgument

__all__ = ["IOBinding", "OrtDevice", "OrtValue", "copy_tensors"]


def _device(device_id: int) -> int | str | None:
    """Programs say 0 for "the first GPU", which is whichever the sessions use."""
    return device_id or session_defaults().get("device")


@dataclass(frozen=True)
class OrtDevice:
    _name: str
    _number: int

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> "OrtDevice":
        values.is_on_device(ort_device_name)
        return OrtDevice(ort_device_name, device_id)

    def device_id(self) -> int:
        return self._number

    def device_type(self) -> int:
        return int(values.is_on_device(self._name))


def _on_host(value: values.OrtValue) -> Array:
    if not isinstance(content := value._ortvalue.held(), np.ndarray):
        raise InputError("a value on an OpenCL device has no address: use numpy()")
    return content


class OrtValue(values.OrtValue):
    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: Any = 0, vendor_id: int = -1
    ) -> values.OrtValue:
        return super().ortvalue_from_numpy(numpy_obj, device_type, _device(device_id))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> values.OrtValue:
        return cls(data.view(values.element_dtype(int(onnx_element_type))))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: Any = 0,
        vendor_id: int = -1,
        memory_info: object = None,
    ) -> values.OrtValue:
        return super().ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> values.OrtValue:
        return cls(np.from_dlpack(data))

    def data_ptr(self) -> int:
        if not (array := _on_host(self)).flags.c_contiguous:
            raise InputError("the value's array is not contiguous, so it has no single address")
        return int(array.ctypes.data)

    def __dlpack__(self, **settings: Any) -> Any:
        return _on_host(self).__dlpack__(**settings)

    def __dlpack_device__(self) -> Any:
        return _on_host(self).__dlpack_device__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def is_sparse_tensor(self) -> bool:
        return False

    is_tensor_sequence = is_sparse_tensor


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def _at_address(device_type: str, element_type: Any, shape: Sequence[int], address: int) -> Array:
    if values.is_on_device(device_type):
        raise InputError("only the host's memory can be bound by address: use an OrtValue")
    dtype = values.element_dtype(element_type)
    if not (nbytes := prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address:
        raise InputError("the address is null")
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * nbytes).from_address(address)))


@dataclass(frozen=True)
class _Borrowed:
    """The caller's memory, which may be freed before the device has read an interrupted run's inputs."""

    array: Array


class _Bindings(binding.Bindings):
    def feeds(self) -> dict[str, Any]:
        return {name: x.array.copy() if isinstance(x, _Borrowed) else x for name, x in self.inputs.items()}

    def run(self, options: object) -> None:
        try:
            super().run(options)
        except ClinferError as error:
            kind = BoundRunInvalidArgument if isinstance(error, InputError) else BoundRunFail
            (other := kind(str(error))).exit_status = error.exit_status
            raise other from None

    def target(self, name: str, value: values.OrtValue) -> values.OrtValue | None:
        """The value that a run made stays bound, for as long as it fits."""
        earlier = self.results.get(name)
        return earlier if earlier and earlier.has_value() and earlier.shape() == value.shape() else None


class IOBinding(binding.IOBinding):
    def __init__(self, session: binding.Session) -> None:
        self._iobinding = _Bindings(session._sess)

    def bind_input(  # type: ignore[override]
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._iobinding.bind_input(name, _Borrowed(_at_address(device_type, element_type, shape, buffer_ptr)))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int | None = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            super().bind_output(name, device_type, device_id or None)
        elif element_type is None or shape is None:
            raise ValueError("an output that is bound to an address needs element_type and shape")
        else:
            self.bind_ortvalue_output(
                name, OrtValue(_at_address(device_type, element_type, shape, buffer_ptr))
            )

    get_outputs_as_ortvaluevector = binding.IOBinding.get_outputs
