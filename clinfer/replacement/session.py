"""`onnxruntime.InferenceSession`."""

import copy
import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from clinfer.api import session, values
from clinfer.api.compat import PROVIDER, left_out
from clinfer.api.open_session import OpenSession
from clinfer.api.options import OrtAllocatorType, OrtMemoryInfo, OrtMemType, SessionOptions
from clinfer.engine.model import Model
from clinfer.errors import ClinferError
from clinfer.ir.graph import Port
from clinfer.replacement import failures, functions
from clinfer.replacement.defaults import session_defaults
from clinfer.replacement.output_shapes import inferred_outputs
from clinfer.replacement.profiling import Recording
from clinfer.replacement.values import IOBinding, OrtValue

__all__ = ["InferenceSession"]

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_HOST_MEMORY = OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_DEVICE_ALLOCATOR, 0, OrtMemType.DEFAULT)


def _with_sizes(port: Port, by_name: Mapping[str, int], by_axis: Mapping[tuple[str, int], int]) -> Port:
    def size(axis: int, given: int | str | None) -> int | str | None:
        return (
            given
            if isinstance(given, int)
            else by_axis.get((port.name, axis), by_name.get(given or "", given))
        )

    return replace(port, shape=port.shape and tuple(size(*pair) for pair in enumerate(port.shape)))


def _open(source: Path | bytes, options: SessionOptions) -> Model:
    if isinstance(source, Path) and not source.exists():
        raise failures.NoSuchFile(f"the model {str(source)!r} does not exist")
    if (added := options.__clinfer__).is_cancelled:
        raise failures.ModelLoadCanceled("loading was cancelled through the session's options")
    folder, denoted = added.entries.get(_WEIGHTS_FOLDER, ""), {}
    if folder or added.initializers or added.sizes_by_denotation or options.optimized_model_filepath:
        from clinfer.replacement import model_edits

        denoted = model_edits.sizes_by_denotation(source, options)
        if folder or added.initializers:
            source = model_edits.self_contained(source, options, folder)
        if options.optimized_model_filepath:
            model_edits.save_as_optimised(source, options)
    settings = session_defaults()
    settings.setdefault("pinned_outputs", True)  # ONNX Runtime's outputs are views too
    if added.entries.get("session.disable_cpu_ep_fallback") == "1":
        settings["no_host"] = True
    if options.use_deterministic_compute:
        settings["background"] = False
    threads = options.intra_op_num_threads if options.use_per_session_threads else functions.shared.threads
    model = Model(
        source, **settings, threads=threads, seed=functions.shared.seed, may_lack_kept=True, may_fork=True
    )
    model.inputs = tuple(_with_sizes(port, added.sizes_by_name, denoted) for port in model.inputs)
    model.outputs = tuple(
        _with_sizes(port, added.sizes_by_name, {}) for port in inferred_outputs(model, source)
    )
    # ONNX Runtime checks no shape for a scalar, and programs feed [1].
    model.inputs = tuple(replace(port, shape=None) if port.shape == () else port for port in model.inputs)
    return model


class _OpenSession(OpenSession):
    """With ONNX Runtime's exceptions and its profile."""

    value_type = OrtValue

    def __init__(self, model: Model, recording: Recording | None) -> None:
        super().__init__(model)
        self.recording, self.profiling_start = recording, recording.start_ns if recording else 0
        self._required = {x.name for x in model.inputs if x.containers[:1] != ("optional",)} - model.optional

    def wanted(self, names: Sequence[str] | None) -> list[str]:
        try:
            return super().wanted(names)
        except ClinferError as error:
            raise failures.InvalidArgument(str(error)) from None

    def _require_inputs(self, feeds: Mapping[str, Any]) -> None:
        if missing := self._required - feeds.keys():
            raise failures.MissingInput(f"no value was given for the model's inputs {sorted(missing)}")

    def checked(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """ONNX Runtime leaves every other fault to the callback."""
        self._require_inputs(feeds)
        return dict(feeds)

    def perform(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: object,
        on_device: Collection[str] = (),
    ) -> list[Any]:
        self._require_inputs(feeds)
        names, start = self.wanted(names), time.time_ns()
        try:
            outputs = super().perform(names, feeds, options, on_device)
        except ClinferError as error:
            raise failures.translated(error) from None
        if self.recording:
            arrays = {n: x.numpy() if isinstance(x, values.OrtValue) else x for n, x in feeds.items()}
            self.recording.note("model_run", start, arrays)
        return outputs


class InferenceSession(session.InferenceSession):
    """Whichever providers are asked for, the model runs on the OpenCL device."""

    _sess: _OpenSession

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[object] | None = None,
        provider_options: Sequence[object] | None = None,
        **kwargs: object,  # such as disabled_optimizers, which concern ONNX Runtime's own workings
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options = options = copy.copy(sess_options or SessionOptions())
        recording = Recording(options.profile_file_prefix) if options.enable_profiling else None
        try:
            model = _open(path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes), options)
        except ClinferError as error:
            raise failures.translated(error, is_loading=True) from None
        self._sess = _OpenSession(model, recording)
        # Programs read these private names of ONNX Runtime's. No method here does.
        self._providers = functions.get_available_providers()
        self._inputs_meta = session.InferenceSession.get_inputs(self)
        self._outputs_meta = session.InferenceSession.get_outputs(self)
        if recording:
            recording.note("session_initialization", recording.start_ns)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[values.OrtValue]:
        """The values are on the host, as those of ONNX Runtime's CPU provider are."""
        return self._sess.run_to_values(
            self._sess.wanted(output_names), input_dict_ort_values, run_options, ()
        )

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> values.OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def get_providers(self) -> list[str]:
        return functions.get_available_providers()

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        report = self._sess.model.report()
        own = {name: report[name] for name in ("device", "mem", "precision")}
        return {name: own if name == PROVIDER else {} for name in self.get_providers()}

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        """The device stays."""

    def disable_fallback(self) -> None:
        """There is no fallback."""

    enable_fallback = disable_fallback

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """They are hints for other providers."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """None is ever captured."""

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [_HOST_MEMORY for _ in self.get_inputs()]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [_HOST_MEMORY for _ in self.get_outputs()]

    def get_input_epdevices(self) -> list[None]:
        return [None for _ in self.get_inputs()]

    def get_tuning_results(self) -> list[object]:
        return []

    def set_tuning_results(self, results: Sequence[object], *, error_on_invalid: bool = False) -> None:
        if results and error_on_invalid:
            raise failures.InvalidArgument("these are another provider's tunings: use `clinfer tune`")

    def get_profiling_start_time_ns(self) -> int:
        return self._sess.profiling_start

    def end_profiling(self) -> str:
        recording, self._sess.recording = self._sess.recording, None
        return recording.finish(self._sess.model) if recording else ""

    get_provider_graph_assignment_info = left_out("graph assignments", "use `clinfer inspect`")
    run_with_ortvaluevector = left_out("vectors of values", "use run_with_ort_values")
