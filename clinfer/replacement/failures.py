"""ONNX Runtime's exceptions. Each is a `ClinferError` too."""

from clinfer.api.compat import NotImplemented
from clinfer.errors import ClinferError, InputError, ModelError, NoModelError, UnsupportedError

__all__ = [
    "DeviceReset",
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelRequiresCompilation",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class DeviceReset(ClinferError): ...


class EPFail(ClinferError): ...


class EngineError(ClinferError): ...


class Fail(ClinferError): ...


class InvalidArgument(InputError): ...


class InvalidGraph(ModelError): ...


class InvalidProtobuf(ModelError): ...


class ModelLoadCanceled(ClinferError): ...


class ModelLoaded(ClinferError): ...


class ModelRequiresCompilation(ClinferError): ...


class NoModel(ClinferError): ...


class NoSuchFile(ModelError): ...


class NotFound(ClinferError): ...


class RuntimeException(ClinferError): ...


class MissingInput(InvalidArgument, ValueError):
    """ONNX Runtime finds this fault in Python, and raises a ValueError."""


class BoundRunFail(Fail, RuntimeError):
    """ONNX Runtime raises a RuntimeError for whatever fails in a run with a binding."""


class BoundRunInvalidArgument(InvalidArgument, RuntimeError): ...


def translated(error: ClinferError, is_loading: bool = False) -> ClinferError:
    if type(error).__module__ == __name__:
        return error
    kinds = {
        NoModelError: InvalidProtobuf,
        UnsupportedError: NotImplemented,
        ModelError: InvalidGraph if is_loading else Fail,
        InputError: InvalidArgument,
    }
    other = next((theirs for ours, theirs in kinds.items() if isinstance(error, ours)), Fail)(str(error))
    other.exit_status = error.exit_status
    return other
