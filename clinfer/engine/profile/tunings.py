"""What `clinfer tune` found, as one JSON file for each model of device.

The scheduler defines the keys and the records, and ignores a choice that it no longer offers. Files are
named without the driver, so tunings outlive an update.
"""

import hashlib
import itertools
import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clinfer.atomic_file import replacing
from clinfer.cache.tunings_format import TUNINGS_VERSION, parse_tunings
from clinfer.errors import DeviceError
from clinfer.plan.device_info import DeviceInfo

Records = dict[str, dict[str, Any]]


def tunings_path(cache_dir: str | os.PathLike[str], device: DeviceInfo) -> Path:
    identity = f"{device.vendor}\n{device.name}\n{device.platform}\n{device.compute_units}"
    readable = re.sub(r"[^a-z0-9]+", "-", device.name.lower()).strip("-")[:48]
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    return Path(cache_dir) / "tunings" / f"{readable}-{digest}.json"


def _read(path: Path) -> Records:
    stored = parse_tunings(path.read_bytes())
    if stored.get("version") != TUNINGS_VERSION:
        raise ValueError(f"it is in no version of the format up to {TUNINGS_VERSION}")
    records: Records = stored["records"]
    return records


def load_tunings(cache_dir: str | os.PathLike[str], device: DeviceInfo) -> Records:
    """The device's records by key. A damaged file counts as none, with a warning."""
    path = tunings_path(cache_dir, device)
    try:
        return _read(path)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        warnings.warn(f"ignoring the tunings in {path}: {error}", stacklevel=1)
        return {}


def save_tunings(
    cache_dir: str | os.PathLike[str], device: DeviceInfo, changes: Mapping[str, Mapping[str, Any] | None]
) -> None:
    """Add these records to those stored; None removes one. Readers see the old file or the new."""
    path = tunings_path(cache_dir, device)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            records = _read(path)
        except FileNotFoundError:
            records = {}
        except ValueError:
            # It may come from a later version, and took long to measure.
            spares = (path.with_suffix(f".unreadable{number or ''}") for number in itertools.count())
            path.replace(next(spare for spare in spares if not spare.exists()))
            records = {}
        merged = {key: dict(record) for key, record in {**records, **changes}.items() if record is not None}
        text = json.dumps({"version": TUNINGS_VERSION, "device": device.name, "records": merged}, indent=1)
        with replacing(path) as file:
            file.write(text.encode())
    except OSError as error:
        raise DeviceError(f"cannot save the tunings in {path}: {error}") from None
