"""Every expected failure, with the exit status that the command line gives it."""


class ClinferError(Exception):
    """Base of every expected failure. Raised itself for a bad call."""

    exit_status = 2


class ModelError(ClinferError):
    """The model is unreadable or breaks the ONNX specification."""


class NoModelError(ModelError):
    """The bytes are no ONNX model at all."""


class UnsupportedError(ModelError):
    """The model is valid, but uses something that clinfer or this device cannot run."""


class InputError(ClinferError):
    """An input is missing or unreadable, or does not fit the model."""


class DeviceError(ClinferError):
    """The driver, the device or the system failed."""

    exit_status = 3


class NotInPlaceError(UnsupportedError):
    """A decoder does more to a cache than append to it. The engine then passes the cache from run to run."""


class HalfOverflowError(InputError):
    """A finite value became infinite as it was stored. The engine then widens that layer, and runs again."""

    def __init__(self, layers: tuple[str, ...]) -> None:
        super().__init__(layers)
        self.layers = layers  # the first that overflowed, and the later ones of its plan

    def __str__(self) -> str:
        return f"{self.layers[0]!r} overflows fp16, whose largest value is 65504"
