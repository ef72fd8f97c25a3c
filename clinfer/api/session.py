"""The session: a thin face on the engine's model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from clinfer.api.compat import PROVIDER, ModelMetadata, NodeArg, SessionOptions, is_session_options
from clinfer.engine.model import Model
from clinfer.ir.graph import Port
from clinfer.ir.tensor import Array


def _describe(port: Port) -> NodeArg:
    name = "undefined" if port.dtype is None else port.dtype.name
    element = {"float32": "float", "float64": "double"}.get(name, name)
    text = f"tensor({element})"
    for container in reversed(port.containers):
        text = f"{container.replace('sequence', 'seq')}({text})"
    return NodeArg(port.name, [] if "sequence" in port.containers else list(port.shape or ()), text)


class InferenceSession:
    """A model on a device. It plans and compiles for each new set of input shapes, on first use.

    Any number of threads may call it; their runs take turns. ONNX Runtime's session options and providers
    are accepted, by keyword or in its positions, and have no effect: `device` chooses the device.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        device: int | str | SessionOptions | None = None,
        mem: str | Sequence[object] | None = "auto",
        precision: str | Sequence[object] | None = "fp32",
        cache_dir: str | os.PathLike[str] | None = None,
        *,
        keep_fp32: Sequence[str] = (),
        conv: str = "auto",
        tensor_cores: bool = True,
        power: str = "normal",
        use_cache: bool = True,
        require_cache: bool = False,
        no_host: bool = False,
        sess_options: object = None,
        providers: Sequence[object] | None = None,
        provider_options: Sequence[object] | None = None,
    ) -> None:
        self._model = Model(
            path_or_bytes,
            None if device is None or is_session_options(device) else str(device),
            "auto" if isinstance(mem, list | tuple | None) else str(mem),
            "fp32" if isinstance(precision, list | tuple | None) else str(precision),
            cache_dir,
            keep_fp32=keep_fp32,
            conv=conv,
            tensor_cores=tensor_cores,
            power=power,
            use_cache=use_cache,
            require_cache=require_cache,
            no_host=no_host,
        )

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self._model.inputs if port.name not in self._model.optional]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default in the model."""
        return [_describe(port) for port in self._model.inputs if port.name in self._model.optional]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self._model.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        custom = dict(self._model.metadata.get("custom_metadata_map", {}))
        return ModelMetadata(**{**self._model.metadata, "custom_metadata_map": custom})

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Array]:
        """The named outputs, or all of them, as arrays that the caller owns."""
        return self._model.run(output_names, input_feed)

    def close(self) -> None:
        """Free the device's memory and the model's, once a run in progress has ended."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
