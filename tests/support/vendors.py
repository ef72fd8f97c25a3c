"""GPUs as their drivers describe them, for planning without one."""

from dataclasses import replace

from clinfer.plan.capabilities import quirks_of
from clinfer.plan.device_info import DeviceInfo

_SHARED = {
    "version": "OpenCL 3.0",
    "driver": "",
    "platform": "",
    "platform_version": "",
    "kind": "gpu",
    "vector_width": 1,
    "local_memory": 64 << 10,
    "global_memory": 8 << 30,
    "max_allocation": 4 << 30,
    "max_parameters": 1024,
    "image_width": 16384,
    "image_height": 16384,
    "max_read_images": 128,
    "has_int64": True,
    "has_fp64": False,
    "has_fp16": True,
    "exact_division": True,
    "unified_memory": False,
    "has_watchdog": True,
}


def _intel(name, units, per_core, *matrix):
    own = {"compute_units": units, "units_per_core": per_core, "max_work_group": 512}
    return DeviceInfo(
        name,
        "Intel(R) Corporation",
        instructions=(*matrix, "khr_dot", "intel_shuffle", "half_sums"),
        **own,
        **_SHARED,
    )


def _amd(name, units, *instructions):
    own = {
        "compute_units": units,
        "max_work_group": 256,
        "instructions": (*instructions, "amd_shuffle", "half_sums"),
    }
    return DeviceInfo(name, "Advanced Micro Devices, Inc.", **own, **_SHARED)


DEVICES = {
    info.name: info
    for info in (
        _intel("tgllp", 96, 16),
        _intel("dg2", 512, 16, "dpas8"),
        _intel("mtl", 128, 16),
        _intel("bmg", 160, 8, "dpas16"),
        _amd("gfx900", 64),
        _amd("gfx90a", 104, "mfma", "sdot4"),
        _amd("gfx1030", 40, "sdot4"),
        _amd("gfx1100", 48, "wmma", "sudot4"),
        _amd("gfx1201", 32, "wmma12", "sudot4"),
    )
}


def give_quirks(monkeypatch, **quirks):
    monkeypatch.setattr(DeviceInfo, "quirks", property(lambda info: replace(quirks_of(info), **quirks)))
