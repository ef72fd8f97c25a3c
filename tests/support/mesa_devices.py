"""Four integrated GPUs, as Rusticl 26.2 describes them."""

import re

from clinfer.plan.capabilities import INSTRUCTIONS
from clinfer.plan.device_info import DeviceInfo

_EXTENSIONS = "cl_khr_integer_dot_product cl_khr_fp16"
_SUBGROUPS = ("shuffle_relative", "shuffle", "rotate", "non_uniform_arithmetic", "extended_types", "ballot")


def _rusticl(name, vendor, units, items, local_kib, images, has_subgroups=True):
    subgroups = [f"cl_khr_subgroup_{kind}" for kind in _SUBGROUPS if has_subgroups]
    offers = " ".join([name, *subgroups, _EXTENSIONS])
    return DeviceInfo(
        name,
        vendor,
        version="OpenCL 3.1" if has_subgroups else "OpenCL 3.0",
        driver="26.2.6",
        platform="rusticl",
        platform_version="OpenCL 3.1",
        kind="gpu",
        compute_units=units,
        vector_width=1,
        max_work_group=items,
        local_memory=local_kib << 10,
        global_memory=8 << 30,
        max_allocation=15 << 27,
        max_parameters=4096,
        image_width=16384,
        image_height=16384,
        max_read_images=images,
        has_int64=True,
        has_fp64=False,
        has_fp16=True,
        exact_division=False,
        unified_memory=True,
        units_per_core=2 if "radeonsi" in name else 1,
        has_watchdog=True,
        instructions=tuple(x for x, (_, pattern) in INSTRUCTIONS.items() if re.search(pattern, offers)),
    )


MESA_DEVICES = {
    "mali": _rusticl("Mali-G610 MC4 (Panfrost)", "Arm", 4, 256, 32, 128, has_subgroups=False),
    "adreno": _rusticl("FD740", "Qualcomm", 6, 1024, 32, 16),
    "m1": _rusticl("Apple M1 (G13G A0)", "Apple", 8, 1024, 32, 128),  # with no hardware, it counts no cores
    "780m": _rusticl("AMD Radeon 780M Graphics (radeonsi, phoenix, ACO, DRM 3.54)", "AMD", 12, 1024, 64, 32),
}
