"""The session: a thin face on the engine's model."""

import logging
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self
from weakref import WeakSet

from clinfer.api.binding import IOBinding
from clinfer.api.compat import (
    PROVIDER,
    ModelMetadata,
    NodeArg,
    SessionOptions,
    is_session_options,
    tensor_type,
)
from clinfer.api.values import OrtValue
from clinfer.engine.feeds import check_feeds
from clinfer.engine.model import Model
from clinfer.errors import ClinferError
from clinfer.ir.graph import Port
from clinfer.ir.tensor import Array
from clinfer.runtime.process import is_forked, require_unforked

_worker = threading.local()


def _describe(port: Port) -> NodeArg:
    text = tensor_type(port.dtype)
    if port.keys:
        return NodeArg(
            port.name, [], f"seq(map({'string' if isinstance(port.keys[0], str) else 'int64'},{text}))"
        )
    for container in reversed(port.containers):
        text = f"{container.replace('sequence', 'seq')}({text})"
    return NodeArg(port.name, [] if "sequence" in port.containers else list(port.shape or ()), text)


class InferenceSession:
    """A model on a device. It plans and compiles on first use, for a range of input shapes.

    Any number of threads may call it; their runs overlap. ONNX Runtime's session options and providers
    are accepted, by keyword or in its positions, and have no effect: `device` chooses the device.
    """

    _value_type = OrtValue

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
        pinned_outputs: bool = False,
        sess_options: object = None,
        providers: Sequence[object] | None = None,
        provider_options: Sequence[object] | None = None,
    ) -> None:
        model = Model(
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
            pinned_outputs=pinned_outputs,
        )
        self._adopt(model)

    def _adopt(self, model: Model) -> None:
        self._model = model
        self._keys = {port.name: port.keys for port in self._model.outputs if port.keys}
        self._lock, self._is_closing = threading.Lock(), False
        self._values: WeakSet[OrtValue] = WeakSet()
        self._workers: ThreadPoolExecutor | None = None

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
        return self._zipped(output_names, self._model.run(output_names, self._unwrapped(input_feed)))

    def _zipped(self, names: Sequence[str] | None, outputs: list[Any]) -> list[Any]:
        """A ZipMap's output is a dictionary for each row."""
        for index, name in enumerate(self._model.wanted(names) if self._keys else ()):
            if keys := self._keys.get(name):
                outputs[index] = [dict(zip(keys, row)) for row in outputs[index].tolist()]
        return outputs

    def _unwrapped(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        device = self._model.engine.device
        return {
            n: x._feed(device, f"input {n!r}") if isinstance(x, OrtValue) else x for n, x in feeds.items()
        }

    def _run_to_values(
        self, names: list[str], feeds: Mapping[str, Any], on_device: Collection[str]
    ) -> list[OrtValue]:
        values = []
        for name, result in zip(names, self._model.run(names, self._unwrapped(feeds), on_device=on_device)):
            if result is None or isinstance(result, list):
                raise ClinferError(f"output {name!r} is no tensor: use run for it")
            values.append(self._value_type(result, self._model.engine.device if name in on_device else None))
        with self._lock:
            self._values.update(value for name, value in zip(names, values) if name in on_device)
        return values

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: object = None,
    ) -> list[OrtValue]:
        """The outputs stay on the device. They can feed any session there, until this one is closed."""
        names = self._model.wanted(output_names)
        return self._run_to_values(names, input_dict_ort_values, set(names))

    def io_binding(self) -> IOBinding:
        return IOBinding(self._model)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        if not isinstance(iobinding, IOBinding) or iobinding._model is not self._model:
            raise ClinferError("the binding must come from this session's io_binding()")
        if not (outputs := iobinding._outputs):
            raise ClinferError("no output is bound: call bind_output")
        on_device = {name for name, output in outputs.items() if output.on_device}
        iobinding._deliver(self._run_to_values(list(outputs), iobinding._inputs, on_device))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: object = None,
    ) -> None:
        """Returns at once. Another thread calls `callback(outputs, user_data, error)`, with "" for no error.

        The arrays in `input_feed` must not change until then.
        """
        require_unforked()
        model, names = self._model, self._model.wanted(output_names)
        feeds = check_feeds(model.inputs, model.optional, self._unwrapped(input_feed))

        def work() -> None:
            _worker.is_running = True
            try:
                outputs, message = self._zipped(names, model.run(names, feeds)), ""
            except Exception as error:
                outputs, message = [], str(error) or type(error).__name__
            try:
                callback(outputs, user_data, message)
            except Exception:
                logging.getLogger("clinfer").exception("the callback of run_async failed")

        with self._lock:
            if self._is_closing:
                raise ClinferError("the session is closed")
            self._workers = self._workers or ThreadPoolExecutor(model.engine.most_lanes, "clinfer-run")
            self._workers.submit(work)

    def close(self) -> None:
        """Free the device's memory and the model's, once the runs in progress or waiting have ended."""
        if is_forked():
            return
        with self._lock:
            self._is_closing = True
        if self._workers:  # a callback that closes its session cannot wait for itself
            self._workers.shutdown(wait=not getattr(_worker, "is_running", False))
        self._model.engine.stop()
        with self._lock:
            for value in list(self._values):
                value._release()
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
