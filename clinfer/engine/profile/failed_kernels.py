"""The variants that failed the self-test. Each device and driver has a file, so a new one starts afresh."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clinfer.atomic_file import replacing
from clinfer.errors import DeviceError
from clinfer.plan.device_info import DeviceInfo

FORMAT_VERSION = 1


def record_path(cache_dir: str | os.PathLike[str], device: DeviceInfo) -> Path:
    strings = (
        device.vendor,
        device.name,
        device.version,
        device.driver,
        device.platform,
        device.platform_version,
    )
    return Path(cache_dir) / "checks" / f"{hashlib.sha256(repr(strings).encode()).hexdigest()[:16]}.json"


def with_failed_kernels(cache_dir: str | os.PathLike[str], device: DeviceInfo) -> DeviceInfo:
    """A damaged record is an error, since ignoring it would bring back a variant that gives wrong results."""
    path = record_path(cache_dir, device)
    if not os.path.exists(path):
        return device
    try:
        record = json.loads(path.read_bytes())
        if not isinstance(record, dict) or record.get("version") != FORMAT_VERSION:
            raise ValueError(f"it is not in version {FORMAT_VERSION} of the format")
        avoided = record.get("avoided")
        if not isinstance(avoided, list) or not all(isinstance(entry, str) for entry in avoided):
            raise ValueError("its list is malformed")
    except (OSError, ValueError) as error:
        raise DeviceError(
            f"cannot read which kernels fail on this device from {path}: {error}. "
            "Run `clinfer devices --check` to write it again"
        ) from None
    return replace(device, failed_kernels=tuple(avoided))


def save_failed_kernels(
    cache_dir: str | os.PathLike[str], device: DeviceInfo, avoided: Sequence[str]
) -> None:
    """Replaces the earlier record. A device on which nothing failed has none."""
    path = record_path(cache_dir, device)
    if not avoided:
        if os.path.lexists(path):
            path.unlink()
        return
    record = {"version": FORMAT_VERSION, "device": device.name, "driver": device.driver}
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps({**record, "avoided": sorted(avoided)}, indent=1).encode())
