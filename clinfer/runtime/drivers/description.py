"""Asks a driver about a device, also through the queries that only one vendor has."""

import os
import platform
import re
import sys
from dataclasses import replace

import pyopencl as cl

from clinfer.plan.capabilities import INSTRUCTIONS, POCL
from clinfer.plan.device_info import DeviceInfo
from clinfer.runtime.drivers.direct import device_fact
from clinfer.runtime.drivers.embedded_pocl import processor_flags
from clinfer.runtime.drivers.precautions import require_memory

_AMD_BOARD_NAME, _INTEL_UNITS_PER_SUBSLICE = 0x4038, 0x4254
_POCL_THREAD_MIB = 32


def devices_of(driver: cl.Platform) -> list[cl.Device]:
    if driver.name == POCL:
        require_memory(_POCL_THREAD_MIB * (os.cpu_count() or 1), "starting PoCL")
    return list(driver.get_devices())


def describe(device: cl.Device) -> DeviceInfo:
    extensions = device.extensions.split()
    kinds = ((cl.device_type.GPU, "gpu"), (cl.device_type.CPU, "cpu"))
    images = bool(device.image_support)
    capability = 0
    if "cl_nv_device_attribute_query" in extensions:
        capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
    info = DeviceInfo(
        name=device.name.strip(),
        vendor=device.vendor.strip(),
        version=device.version.strip(),
        driver=device.driver_version.strip(),
        platform=device.platform.name.strip(),
        platform_version=device.platform.version.strip(),
        kind=next((name for bit, name in kinds if device.type & bit), "accelerator"),
        compute_units=device.max_compute_units,
        vector_width=device.native_vector_width_float,
        max_work_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_memory=device.local_mem_size,
        # PoCL derives both from the memory that is free just now; rounding keeps the description stable.
        global_memory=_round_down(device.global_mem_size),
        max_allocation=_round_down(device.max_mem_alloc_size),
        max_parameters=device.max_parameter_size,
        image_width=device.image2d_max_width if images else 0,
        image_height=device.image2d_max_height if images else 0,
        max_read_images=device.max_read_image_args if images else 0,
        has_int64=device.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions,
        has_fp64="cl_khr_fp64" in extensions,
        has_fp16="cl_khr_fp16" in extensions,
        exact_division=bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        unified_memory=bool(device.host_unified_memory),
        compute_capability=capability,
        image_buffer_texels=device.image_max_buffer_size
        if images and "OpenCL 1.1" not in device.version
        else 0,
    )
    if not info.is_cpu:
        return _with_gpu_facts(info, device, extensions)
    flags = processor_flags() if info.quirks.runs_on_host_threads and sys.platform == "linux" else set()
    return replace(
        info,
        has_avx2=info.vector_width >= 8 and {"avx2", "fma"} <= flags,
        has_vnni=info.vector_width >= 16 and "avx512_vnni" in flags,
        has_neon=platform.machine().lower() in ("aarch64", "arm64"),
    )


def _with_gpu_facts(info: DeviceInfo, device: cl.Device, extensions: list[str]) -> DeviceInfo:
    def fact(extension: str, name: int) -> bytes:
        return device_fact(device, name) if extension in extensions else b""

    units = int.from_bytes(fact("cl_intel_device_attribute_query", _INTEL_UNITS_PER_SUBSLICE), sys.byteorder)
    if info.platform == "rusticl":  # Mesa counts cores, but on RDNA their halves
        units = 2 if info.traits.name == "rdna" else 1
    offers = " ".join([info.name, *sorted(extensions, reverse=True)])
    return replace(
        info,
        board=fact("cl_amd_device_attribute_query", _AMD_BOARD_NAME).rstrip(b"\0").decode(errors="replace"),
        units_per_core=units,
        has_watchdog=not info.compute_capability or bool(device.kernel_exec_timeout_nv),
        instructions=tuple(name for name, (_, pattern) in INSTRUCTIONS.items() if re.search(pattern, offers)),
    )


def _round_down(nbytes: int) -> int:
    """Keep the four leading bits."""
    dropped = max(nbytes.bit_length() - 4, 0)
    return nbytes >> dropped << dropped
