"""Inputs and outputs that are bound ahead of a run, in the image of ONNX Runtime's `IOBinding`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from clinfer.api.open_session import OpenSession
from clinfer.api.values import OrtValue, element_dtype, is_on_device
from clinfer.errors import ClinferError, InputError
from clinfer.ir.tensor import Array


class Session(Protocol):
    """An `InferenceSession`, as a binding sees it."""

    @property
    def _sess(self) -> OpenSession: ...


@dataclass(frozen=True)
class _Output:
    on_device: bool
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] | None = None
    target: OrtValue | None = None


class Bindings:
    """All that an `IOBinding` holds, so that its subclasses own every name."""

    def __init__(self, session: OpenSession) -> None:
        self.session = session
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, _Output] = {}
        self.results: dict[str, OrtValue] = {}  # of the latest run, for the outputs not bound anew since

    def bind_input(self, name: str, given: object) -> None:
        if name not in (names := [port.name for port in self.session.model.inputs]):
            raise InputError(f"the model has no input {name!r}; its inputs are {names}")
        self.inputs[name] = given

    def bind_output(self, name: str, output: _Output) -> None:
        self.session.wanted([name])
        self.outputs[name] = output
        self.results.pop(name, None)
        if output.target:
            self.results[name] = output.target

    def feeds(self) -> dict[str, Any]:
        return self.inputs

    def target(self, name: str, value: OrtValue) -> OrtValue | None:
        """The value that this new one is to overwrite."""
        return self.outputs[name].target

    def run(self, options: object) -> None:
        """Nothing is overwritten unless every output fits."""
        if not self.outputs:
            raise ClinferError("no output is bound: call bind_output")
        on_device = {name for name, output in self.outputs.items() if output.on_device}
        values = self.session.run_to_values(list(self.outputs), self.feeds(), options, on_device)
        for (name, output), value in zip(self.outputs.items(), values):
            if output.shape not in (None, value._ortvalue.shape):
                raise InputError(
                    f"output {name!r} has shape {value.shape()}, and is bound to {list(output.shape or ())}"
                )
            if output.dtype is not None and output.dtype != value._ortvalue.dtype:
                raise InputError(
                    f"output {name!r} has type {value._ortvalue.dtype}, and is bound to {output.dtype}"
                )
            if output.target:
                output.target._ortvalue.held()
        for name, value in zip(self.outputs, values):
            if target := self.target(name, value):
                target.update_inplace(value)
            self.results[name] = target or value


class IOBinding:
    """Get one from `session.io_binding()`."""

    def __init__(self, session: Session) -> None:
        self._iobinding = Bindings(session._sess)

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """The array is read at each run."""
        self._iobinding.bind_input(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._iobinding.bind_input(name, _require_value(ortvalue))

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
        on_device, model = is_on_device(device_type), self._iobinding.session.model
        if on_device and device_id is not None and device_id != (own := model.engine.device.index):
            raise InputError(
                f"output {name!r} is bound to device {device_id}, and the session is on device {own}"
            )
        dtype = None if element_type is None else element_dtype(element_type)
        self._iobinding.bind_output(name, _Output(on_device, dtype, None if shape is None else tuple(shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Each run overwrites the value, which may be an input too."""
        content = _require_value(ortvalue)._ortvalue.feed(self._iobinding.session.model, f"output {name!r}")
        self._iobinding.bind_output(
            name, _Output(not isinstance(content, np.ndarray), content.dtype, content.shape, ortvalue)
        )

    def get_outputs(self) -> list[OrtValue]:
        """Those of the latest run, in the order in which they were bound."""
        bound = self._iobinding
        if len(bound.results) < len(bound.outputs):
            raise ClinferError("the binding has no outputs yet: call session.run_with_iobinding")
        return [bound.results[name] for name in bound.outputs]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [x.numpy().copy() if x.device_name() == "cpu" else x.numpy() for x in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._iobinding.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._iobinding.outputs, self._iobinding.results = {}, {}

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for: a value is whole when the call that wrote it returns."""

    synchronize_outputs = synchronize_inputs


def _require_value(given: object) -> OrtValue:
    if not isinstance(given, OrtValue):
        raise InputError(f"it takes a clinfer.OrtValue, not {type(given).__name__}")
    return given
