"""`clinfer devices`."""

import platform
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clinfer.cli import options
from clinfer.cli.terminal import show, show_json, tell
from clinfer.errors import ClinferError, DeviceError
from clinfer.plan.options import CAPABILITIES
from clinfer.version import __version__

if TYPE_CHECKING:
    from clinfer.runtime.devices import Device

Check = Annotated[
    bool, typer.Option("--check", help="Test every kernel variant on the device, and avoid those that fail.")
]
Calibrate = Annotated[
    bool, typer.Option("--calibrate", help="Measure again which kernels suit a GPU, and show the results.")
]


def _facts(device: "Device", is_default: bool, cache: Path) -> dict[str, Any]:
    from clinfer.engine.profile.calibration.record import with_calibration
    from clinfer.engine.profile.failed_kernels import with_failed_kernels
    from clinfer.engine.profile.tunings import load_tunings

    info = with_calibration(with_failed_kernels(cache, device.info), load_tunings(cache, device.info))
    return {"index": device.index, "default": is_default, **info.as_record(), "fault": device.fault()}


def _capabilities(offered: dict[str, Any]) -> str:
    """By the names that `--disable` takes, each with its instruction if it has one."""
    kinds = {name: offered[name.replace("-", "_")] for name in CAPABILITIES}
    return ", ".join(name if kind is True else f"{name} ({kind})" for name, kind in kinds.items() if kind)


def _show_device(facts: dict[str, Any]) -> None:
    from clinfer.cache.settings import size_text

    memory, largest, local = (
        size_text(facts[key]) for key in ("global_memory", "max_allocation", "local_memory")
    )
    types = [name for name in ("fp16", "fp64", "int64") if facts[f"has_{name}"]]
    rows = {
        "vendor": facts["vendor"],
        "board": facts["board"],
        "platform": f"{facts['platform']}; {facts['platform_version']}",
        "driver": f"{facts['driver']}; {facts['version']}",
        "compute": f"{facts['compute_units']} units, work-groups of up to {facts['max_work_group']}",
        "memory": f"{memory}, {largest} in one allocation, {local} local",
        "images": f"up to {facts['image_width']}x{facts['image_height']}" if facts["image_width"] else "none",
        "types": ", ".join(["fp32", *types]),
        "offers": _capabilities(facts["capabilities"]),
        "avoided": ", ".join(facts["avoided"]),
        "unusable": facts["fault"],
    }
    show(f"{facts['index']}: {facts['name']} ({facts['kind']}{', default' * facts['default']})")
    for label, text in rows.items():
        if text:
            show(f"   {label:9}{text}")


def _software() -> dict[str, str]:
    from importlib.metadata import version

    libraries = {name: version(name) for name in ("pyopencl", "numpy", "onnx")}
    return {
        "clinfer": __version__,
        "python": platform.python_version(),
        **libraries,
        "system": platform.platform(),
    }


def _check(device: "Device", cache: Path, json: bool) -> None:
    from clinfer.cache.store import Store
    from clinfer.engine.profile.calibration.record import calibrated
    from clinfer.engine.profile.failed_kernels import record_path, save_failed_kernels
    from clinfer.engine.profile.tunings import load_tunings
    from clinfer.tools.selftest import supervisor
    from clinfer.tools.selftest.trials import trials_for

    measured, _ = calibrated(device, device.info, load_tunings(cache, device.info), Store(cache), True)
    equipped = replace(
        device, info=replace(device.info, winners=measured.winners)
    )  # with its own instructions
    facts = {"index": device.index, "default": False, **equipped.info.as_record(), "fault": None}
    software, trials = _software(), trials_for(equipped.info)
    if not json:
        show(", ".join(f"{name} {version}" for name, version in software.items()))
        _show_device(facts)
    verdicts = []
    for verdict in supervisor.run_trials(equipped, trials):
        verdicts.append(verdict)
        trial, (detail, *log) = verdict.trial, verdict.detail.split("\n")
        line = f"{trial.variant:20}{trial.mem:8}{trial.precision:6}{verdict.state:8}{detail}"
        for text in (line, *(f"    {text}" for text in log if text)):
            (tell if json else show)(text)
    avoided = [verdict.trial.entry for verdict in verdicts if verdict.state == "failed"]
    save_failed_kernels(cache, device.info, avoided)
    if json:
        checks = [{**v.trial.as_record(), "state": v.state, "detail": v.detail} for v in verdicts]
        show_json(
            {"software": software, "device": device.info.as_record(), "checks": checks, "avoided": avoided}
        )
    else:
        show(f"{sum(v.state == 'ok' for v in verdicts)} of {len(verdicts)} passed, {len(avoided)} failed")
    if avoided:
        path = record_path(cache, device.info)
        raise DeviceError(f"{len(avoided)} checks failed; {path} now keeps those kernels off this device")


def _calibrate(device: "Device", cache: Path, json: bool) -> None:
    from clinfer.cache.store import Store
    from clinfer.engine.profile.calibration.record import calibrate

    if device.info.is_cpu:
        raise ClinferError(
            f"{device.info.name} is a CPU, whose kernels have no candidates; see `clinfer tune`"
        )
    record = calibrate(device, Store(cache))
    if json:
        show_json({"device": device.info.as_record(), **record})
        return
    for candidate, result in record["results"].items():
        show(f"{candidate:32}{result}" + " ms" * isinstance(result, float))
    show("winners: " + ", ".join(f"{calibration}: {name}" for calibration, name in record["winners"].items()))
    show(f"event times are multiplied by {record['event_scale']:.3g}; measuring took {record['seconds']} s")


def devices(
    check: Check = False,
    calibrate: Calibrate = False,
    device: options.Device = None,
    cache_dir: options.CacheDir = None,
    json: options.Json = False,
) -> None:
    """List the OpenCL devices, their limits, and which is the default."""
    from clinfer.cache import drivers
    from clinfer.cache.settings import cache_root
    from clinfer.runtime.devices import all_devices, choose_device

    drivers.settle(None)  # so that a check compiles afresh
    cache = cache_root(cache_dir)
    if check and calibrate:
        raise ClinferError("give --check or --calibrate, not both")
    if calibrate:
        _calibrate(choose_device(device), cache, json)
        return
    if check:
        _check(choose_device(device), cache, json)
        return
    default, failure = None, None
    try:
        default = choose_device(device)
    except ClinferError as error:  # the list still helps, above all with a wrong CLINFER_DEVICE
        failure = error
    listed = [_facts(found, found is default, cache) for found in all_devices()]
    if json:
        show_json({"default": default and default.index, "devices": listed})
    else:
        for facts in listed:
            _show_device(facts)
    if failure:
        raise failure
