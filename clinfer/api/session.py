"""The session: a thin face on the engine's model."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, Self, TypeVar

from clinfer.api.binding import IOBinding
from clinfer.api.compat import PROVIDER, ModelMetadata, NodeArg, tensor_type
from clinfer.api.open_session import Callback, OpenSession
from clinfer.api.options import SessionOptions, is_session_options, may_hold_initializers
from clinfer.api.values import OrtValue
from clinfer.engine.model import Model
from clinfer.errors import ClinferError
from clinfer.ir.graph import Port
from clinfer.ir.tensor import Array
from clinfer.plan.options import SessionConfig

_Function = TypeVar("_Function", bound=Callable[..., None])


def describe(port: Port) -> NodeArg:
    text = tensor_type(port.dtype)
    if port.keys:
        text = f"map({'string' if isinstance(port.keys[0], str) else 'int64'},{text})"
        return NodeArg(port.name, [], text if port.is_map else f"seq({text})")
    for container in reversed(port.containers):
        text = f"{container.replace('sequence', 'seq')}({text})"
    return NodeArg(port.name, [] if "sequence" in port.containers else list(port.shape or ()), text)


def _showing_options(function: _Function) -> _Function:
    """Spells out `**options` for `help` and `inspect.signature`."""
    *named, _ = (own := inspect.signature(function)).parameters.values()
    further = [
        inspect.Parameter(x.name, inspect.Parameter.KEYWORD_ONLY, default=x.default, annotation=x.type)
        for x in fields(SessionConfig)
        if x.name not in own.parameters
    ]
    function.__signature__ = own.replace(parameters=named + further)  # type: ignore[attr-defined]
    return function


class InferenceSession:
    """A model on a device. It plans and compiles on first use, for a range of input shapes.

    Any number of threads may call it; their runs overlap. ONNX Runtime's session options and providers
    are accepted, by keyword or in its positions, and have no effect: `device` chooses the device.
    """

    @_showing_options
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        device: int | str | SessionOptions | None = None,
        mem: str | Sequence[object] | None = "auto",
        precision: str | Sequence[object] | None = "fp32",
        cache_dir: str | os.PathLike[str] | None = None,
        *,
        sess_options: object = None,
        providers: Sequence[object] | None = None,
        provider_options: Sequence[object] | None = None,
        **options: Any,
    ) -> None:
        if any(map(may_hold_initializers, (device, sess_options))):
            raise ClinferError(
                "this session takes no initializers from its options: feed them as inputs, use "
                "clinfer.replace_onnxruntime(), or if there are none, pass a clinfer.SessionOptions"
            )
        if any(getattr(x, "use_deterministic_compute", False) for x in (device, sess_options)):
            options["background"] = False
        config = SessionConfig.of(
            device=None if is_session_options(device) else device,
            mem=None if isinstance(mem, list | tuple) else mem,
            precision=None if isinstance(precision, list | tuple) else precision,
            cache_dir=cache_dir,
            **options,
        )
        if isinstance(path_or_bytes, str) and path_or_bytes.startswith("hf:"):
            from clinfer.files.hub import fetch_model

            path_or_bytes = fetch_model(path_or_bytes)
        model = Model(path_or_bytes, **vars(config), may_fork=True)
        self._sess = OpenSession(model)  # ONNX Runtime takes this name too, so subclasses leave it alone

    def get_inputs(self) -> list[NodeArg]:
        model = self._sess.model
        return [describe(port) for port in model.inputs if port.name not in model.optional]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default in the model."""
        return [describe(port) for port in self._sess.model.inputs if port.name in self._sess.model.optional]

    def get_outputs(self) -> list[NodeArg]:
        return [describe(port) for port in self._sess.model.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        custom = dict(self._sess.model.metadata.get("custom_metadata_map", {}))
        return ModelMetadata(**{**self._sess.model.metadata, "custom_metadata_map": custom})

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Array]:
        """The named outputs, or all of them, as arrays that the caller owns."""
        return self._sess.run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: object = None,
    ) -> list[OrtValue]:
        """The outputs stay on the device. They can feed any session there, until this one is closed."""
        names = self._sess.wanted(output_names)
        return self._sess.run_to_values(names, input_dict_ort_values, run_options, set(names))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        if not isinstance(iobinding, IOBinding) or iobinding._iobinding.session is not self._sess:
            raise ClinferError("the binding must come from this session's io_binding()")
        iobinding._iobinding.run(run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callback,
        user_data: Any,
        run_options: object = None,
    ) -> None:
        """Returns at once. Another thread calls `callback(outputs, user_data, error)`, with "" for no error.

        The arrays in `input_feed` must not change until then.
        """
        self._sess.run_async(output_names, input_feed, callback, user_data, run_options)

    def close(self) -> None:
        """Free the device's memory and the model's, once the runs in progress or waiting have ended."""
        self._sess.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
