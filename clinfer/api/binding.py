"""Inputs and outputs that are bound ahead of a run, in the image of ONNX Runtime's `IOBinding`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from clinfer.api.values import OrtValue, element_dtype, is_on_device
from clinfer.engine.model import Model
from clinfer.errors import ClinferError, InputError
from clinfer.ir.tensor import Array


@dataclass(frozen=True)
class _Output:
    on_device: bool
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] | None = None
    target: OrtValue | None = None


class IOBinding:
    """Get one from `session.io_binding()`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, _Output] = {}
        self._results: list[OrtValue] | None = None

    def _bind_input(self, name: str, given: object) -> None:
        if name not in (names := [port.name for port in self._model.inputs]):
            raise InputError(f"the model has no input {name!r}; its inputs are {names}")
        self._inputs[name] = given

    def _bind_output(self, name: str, output: _Output) -> None:
        self._model.wanted([name])
        self._outputs[name], self._results = output, None

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """The array is read at each run."""
        self._bind_input(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, _require_value(ortvalue))

    def bind_input(self, name: str, *_: object, **__: object) -> None:
        raise ClinferError(
            f"input {name!r} cannot be bound to an address: use bind_ortvalue_input or bind_cpu_input"
        )

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int | None = None,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Each run makes a new value there. A type or shape that is given is checked."""
        if buffer_ptr is not None:
            raise ClinferError(f"output {name!r} cannot be bound to an address: use bind_ortvalue_output")
        on_device, own = is_on_device(device_type), self._model.engine.device.index
        if on_device and device_id not in (None, own):
            raise InputError(
                f"output {name!r} is bound to device {device_id}, and the session is on device {own}"
            )
        dtype = None if element_type is None else element_dtype(element_type)
        self._bind_output(name, _Output(on_device, dtype, None if shape is None else tuple(shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Each run overwrites the value, which may be an input too."""
        content = _require_value(ortvalue)._feed(self._model.engine.device, f"output {name!r}")
        self._bind_output(
            name, _Output(not isinstance(content, np.ndarray), content.dtype, content.shape, ortvalue)
        )

    def _deliver(self, values: Sequence[OrtValue]) -> None:
        """Nothing is overwritten unless every output fits."""
        for (name, output), value in zip(self._outputs.items(), values):
            if output.shape not in (None, value._shape):
                raise InputError(
                    f"output {name!r} has shape {value.shape()}, and is bound to {list(output.shape or ())}"
                )
            if output.dtype is not None and output.dtype != value._dtype:
                raise InputError(f"output {name!r} has type {value._dtype}, and is bound to {output.dtype}")
            if output.target:
                output.target._held()
        for output, value in zip(self._outputs.values(), values):
            if output.target:
                output.target.update_inplace(value)
        self._results = [output.target or value for output, value in zip(self._outputs.values(), values)]

    def get_outputs(self) -> list[OrtValue]:
        """Those of the latest run, in the order in which they were bound."""
        if self._results is None:
            raise ClinferError("the binding has no outputs yet: call session.run_with_iobinding")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [x.numpy().copy() if x.device_name() == "cpu" else x.numpy() for x in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, None

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for: a value is whole when the call that wrote it returns."""

    synchronize_outputs = synchronize_inputs


def _require_value(given: object) -> OrtValue:
    if not isinstance(given, OrtValue):
        raise InputError(f"it takes a clinfer.OrtValue, not {type(given).__name__}")
    return given
