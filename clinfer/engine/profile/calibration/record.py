"""Finds a device's calibration among its tunings, or makes it.

The candidates run in another process, since one that has never met this driver may crash or hang it.
"""

import json
import logging
import os
import subprocess
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from clinfer.cache.store import Store
from clinfer.engine.profile.calibration.candidates import Candidate, Result, candidates_for, decide
from clinfer.engine.profile.tunings import Records, save_tunings
from clinfer.errors import ClinferError, DeviceError
from clinfer.plan.device_info import DeviceInfo
from clinfer.runtime.devices import Device
from clinfer.runtime.process import can_start_python, python_command

_PREFIX = "calibration/"
_VERSION = 1
_PATIENCE = 120.0  # seconds for one process
_COMMAND = python_command("clinfer.engine.profile.calibration.trials", "serve")

log = logging.getLogger("clinfer.compile")


def _key(info: DeviceInfo) -> str:
    """Another driver may build other candidates, or build them wrongly."""
    return f"{_PREFIX}{_VERSION}/{info.driver}"


def _try(device: Device, candidates: Sequence[Candidate], compiles_together: bool) -> tuple[list[Any], str]:
    """What the process reported, and how it ended."""
    request = {
        "device": device.index,
        "candidates": [*map(asdict, candidates)],
        "compiles_together": compiles_together,
    }
    try:
        done = subprocess.run(
            _COMMAND, input=json.dumps(request).encode(), capture_output=True, timeout=_PATIENCE
        )
        said, last_words = done.stdout, done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        end = f"its process ended with status {done.returncode}: {last_words[:200]}"
    except subprocess.TimeoutExpired as error:
        said, end = error.stdout or b"", f"it gave no answer in {_PATIENCE:g} s"
    except OSError as error:
        said, end = b"", str(error)
    return [json.loads(line[8:]) for line in said.splitlines() if line.startswith(b"result: ")], end


def calibrate(device: Device, store: Store) -> dict[str, Any]:
    """Measure now, and store the record."""
    started, results, is_first = time.perf_counter(), dict[Candidate, Result](), True
    log.warning(
        "measuring which kernels suit %s, once; it takes some seconds, and CLINFER_CALIBRATE=0 skips it",
        device.info.name,
    )
    while left := [candidate for candidate in candidates_for(device.info) if candidate not in results]:
        reports, end = _try(device, left, compiles_together=is_first)
        if not reports and not is_first:
            raise DeviceError(f"cannot calibrate {device.info.name}: {end}")
        if reports:
            results.update(zip(left, [*(Result(**report) for report in reports[1:]), Result(fault=end)]))
        is_first = False
    record = decide(results) | {"seconds": round(time.perf_counter() - started, 1)}
    save_tunings(store.root, device.info, {_key(device.info): record})
    return record


def _is_wanted(info: DeviceInfo, store: Store) -> bool:
    setting = os.environ.get("CLINFER_CALIBRATE") or "auto"
    if setting not in ("auto", "0", "1"):
        raise ClinferError(f"CLINFER_CALIBRATE must be 0, 1 or auto, not {setting!r}")
    if setting == "0" or info.is_cpu or (setting == "auto" and info.is_covered) or not can_start_python():
        return False
    with suppress(OSError):
        store.make_folder(store.tunings)
    return os.access(store.tunings, os.W_OK)  # or every start would measure


def with_calibration(info: DeviceInfo, tunings: Records) -> DeviceInfo:
    if (record := tunings.get(_key(info))) is None:
        return info
    try:
        winners = tuple((str(calibration), str(name)) for calibration, name in record["winners"].items())
        avoided = (*info.failed_kernels, *map(str, record["avoided"]))
        return replace(
            info, winners=winners, failed_kernels=avoided, event_scale=float(record["event_scale"])
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        raise DeviceError(
            f"the stored calibration of {info.name} is damaged: run `clinfer devices --calibrate`"
        ) from None


def calibrated(
    device: Device, info: DeviceInfo, tunings: Records, store: Store, may_measure: bool
) -> tuple[DeviceInfo, Records]:
    """`info` with its winners, and the rest of the tunings."""
    if _key(info) not in tunings and may_measure and _is_wanted(info, store):
        try:
            tunings = tunings | {_key(info): calibrate(device, store)}
        except DeviceError as error:
            warnings.warn(f"using the shipped choices: {error}", stacklevel=1)
    rest = {key: tuning for key, tuning in tunings.items() if not key.startswith(_PREFIX)}
    return with_calibration(info, tunings), rest
