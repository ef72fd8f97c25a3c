"""Finds a device's calibration among its tunings, or makes it.

The candidates run in another process, since one that has never met this driver may crash or hang it.
"""

import logging
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from clinfer.cache.store import Store
from clinfer.engine.profile.calibration.candidates import Candidate, Result, candidates_for, decide
from clinfer.engine.profile.tunings import Records, save_tunings
from clinfer.errors import ClinferError, DeviceError
from clinfer.plan.device_info import DeviceInfo
from clinfer.runtime.devices import Device
from clinfer.runtime.helpers import HelperProcess
from clinfer.runtime.process import can_start_python

_PREFIX = "calibration/"
_VERSION = 1
_PATIENCE = 120.0  # seconds for one answer

log = logging.getLogger("clinfer.compile")


def _key(info: DeviceInfo) -> str:
    """Another driver may build other candidates, or build them wrongly."""
    return f"{_PREFIX}{_VERSION}/{info.driver}"


def _results(*arguments: Any) -> Iterator[Result | None]:
    from clinfer.engine.profile.calibration.trials import run_trials  # only the helper needs the compiler

    return run_trials(*arguments)


def _try(device: Device, candidates: Sequence[Candidate], compiles_together: bool) -> tuple[list[Any], str]:
    """What the helper reported, and how it ended."""
    from tempfile import TemporaryFile

    reports, last_words = [], ""
    try:
        with (
            TemporaryFile() as said,
            HelperProcess(_results, device.index, candidates, compiles_together, stderr=said) as helper,
        ):
            try:
                while True:
                    reports.append(helper.receive(_PATIENCE))
            finally:
                said.seek(0)
                last_words = said.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
    except Exception as error:  # whatever a strange driver causes there is the fault of the candidate in hand
        return reports, f"its process failed: {error} {last_words}".strip()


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
            results.update(zip(left, [*reports[1:], Result(fault=end)]))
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


def is_due(info: DeviceInfo, tunings: Records, store: Store) -> bool:
    """Also if an earlier release made the record, and knew fewer of the device's instructions."""
    record = tunings.get(_key(info))
    tried = str(record and record.get("results"))
    is_whole = record is not None and all(f"/{name}/" in tried for name in info.instructions)
    return not is_whole and _is_wanted(info, store)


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
    if may_measure and is_due(info, tunings, store):
        try:
            tunings = tunings | {_key(info): calibrate(device, store)}
        except DeviceError as error:
            warnings.warn(f"using the shipped choices: {error}", stacklevel=1)
    rest = {key: tuning for key, tuning in tunings.items() if not key.startswith(_PREFIX)}
    return with_calibration(info, tunings), rest
