"""ONNX Runtime's exceptions. Each is a `ClinferError` too."""

from clinfer.api.compat import NotImplemented
from clinfer.errors import ClinferError, InputError, ModelError, NoModelError, UnsupportedError

_NEVER_RAISED = ["DeviceReset", "EPFail", "EngineError", "ModelLoaded", "ModelRequiresCompilation", "NoModel"]
_NEVER_RAISED += ["NotFound", "RuntimeException"]
globals().update({name: type(name, (ClinferError,), {}) for name in _NEVER_RAISED})

__all__ = ["Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "ModelLoadCanceled", "NoSuchFile"]
__all__ += ["NotImplemented", *_NEVER_RAISED]


class Fail(ClinferError): ...


class InvalidArgument(InputError): ...


class InvalidGraph(ModelError): ...


class InvalidProtobuf(ModelError): ...


class ModelLoadCanceled(ClinferError): ...


class NoSuchFile(ModelError): ...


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
