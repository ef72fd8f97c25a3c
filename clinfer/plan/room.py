"""The refusal of a model that a device has no room for."""

from clinfer.errors import DeviceError
from clinfer.plan.device_info import DeviceInfo


def megabytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"


def no_room(needed: int, weights: int, device: DeviceInfo) -> DeviceError:
    """`weights` are part of what is `needed`, or all that is known of it."""
    amount = f"{megabytes(needed)}, of which {megabytes(weights)} are weights"
    if needed == weights:
        amount = f"at least {megabytes(needed)} for its weights"
    advice = "a smaller batch, a shorter input, --precision fp16"
    if weights > device.global_memory:
        advice = "--precision fp16 if the weights are float32, an export in 8 or 4 bits"
    return DeviceError(
        f"the model needs {amount}, and {device.name} has {megabytes(device.global_memory)}; "
        f"try {advice}, or another --device"
    )
