"""Finds, describes, chooses and opens OpenCL devices."""

import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property

import pyopencl as cl

from clinfer.errors import ClinferError, DeviceError
from clinfer.plan.device_info import DeviceInfo
from clinfer.runtime.drivers.after_fork import shield_children
from clinfer.runtime.drivers.direct import open_context, start_drivers
from clinfer.runtime.drivers.embedded_pocl import name_the_processor, processor_flags
from clinfer.runtime.process import before_drivers_start


@contextmanager
def driver_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"the OpenCL driver failed while {doing}: {error}") from None


@dataclass(frozen=True, eq=False)
class Device:
    index: int
    info: DeviceInfo
    handle: cl.Device

    @cached_property
    def context(self) -> cl.Context:
        """One for each device, shared by every session in the process."""
        with driver_errors(f"opening {self.info.name}"):
            if not (self.handle.available and self.handle.compiler_available):
                raise DeviceError(f"{self.info.name} is unavailable, or has no OpenCL compiler")
            if self.info.is_embedded_pocl:
                name_the_processor(self.handle.int_ptr, self.info.version)
            return open_context(self.handle)

    def fault(self) -> str | None:
        """Why the device cannot be used, if it cannot."""
        try:
            _ = self.context
        except DeviceError as error:
            return str(error)
        return None


def _describe(device: cl.Device) -> DeviceInfo:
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
    )
    may_have_vnni = info.is_cpu and info.is_pocl and info.vector_width >= 16 and sys.platform == "linux"
    return replace(info, has_vnni=may_have_vnni and "avx512_vnni" in processor_flags())


def _round_down(nbytes: int) -> int:
    """Keep the four leading bits."""
    dropped = max(nbytes.bit_length() - 4, 0)
    return nbytes >> dropped << dropped


@cache
def all_devices() -> tuple[Device, ...]:
    before_drivers_start()
    shield_children()
    start_drivers()
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # the loader's way of saying that there is none
        return ()
    found: list[Device] = []
    for driver in platforms:
        try:
            for handle in driver.get_devices():
                found.append(Device(len(found), _describe(handle), handle))
        except cl.Error as error:
            if error.code != cl.status_code.DEVICE_NOT_FOUND:
                warnings.warn(f"skipping the OpenCL platform {driver.name}: {error}", stacklevel=1)
    return tuple(found)


def install_advice() -> str:
    if (vendors := os.environ.get("OCL_ICD_VENDORS")) and not os.path.exists(vendors):
        return f"OCL_ICD_VENDORS names {vendors!r}, which does not exist and hides every driver: unset it."
    if sys.platform == "win32":
        return "Install your GPU vendor's driver, or Intel's CPU Runtime for OpenCL."
    if sys.platform == "darwin":
        return "macOS includes OpenCL for its GPUs; for the CPU, install PoCL (brew install pocl)."
    cpu = "apt install pocl-opencl-icd"
    if platform.machine() == "x86_64":
        cpu = f"pip install pocl-binary-distribution, or {cpu}"
    return (
        "Install your GPU's OpenCL driver (NVIDIA: the proprietary driver; Intel: intel-opencl-icd; "
        f"AMD: rocm-opencl-icd or mesa-opencl-icd; Mali, Adreno: the board's library). For the CPU: {cpu}."
    )


def _merit(device: Device) -> tuple[bool, bool, bool, bool, int]:
    info = device.info
    return (
        info.kind == "gpu",
        info.is_cpu,
        not info.unified_memory,
        info.is_embedded_pocl,
        info.compute_units,
    )


def choose_device(wanted: int | str | None = None) -> Device:
    """The best working device that fits: an index, `gpu`, `cpu` or part of a name."""
    text = str(os.environ.get("CLINFER_DEVICE", "") if wanted is None else wanted).strip().lower()
    devices = all_devices()
    if not devices:
        raise DeviceError(f"no OpenCL device was found. {install_advice()}")
    if text.isdecimal():
        fitting = [device for device in devices if device.index == int(text)]
    elif text in ("gpu", "cpu"):
        fitting = [device for device in devices if device.info.kind == text]
    else:
        fitting = [d for d in devices if text in f"{d.info.name}\n{d.info.platform}".lower()]
    if not fitting:
        listed = "; ".join(f"{d.index}: {d.info.name} ({d.info.kind})" for d in devices)
        hint = " (only a folder job takes a list)" * ("," in text)
        raise ClinferError(f"no device matches {text!r}{hint}. The devices are {listed}")
    faults: list[str] = []
    for device in sorted(fitting, key=_merit, reverse=True):
        if (fault := device.fault()) is None:
            for skipped in faults:
                warnings.warn(f"using {device.info.name}, because {skipped}", stacklevel=1)
            return device
        faults.append(fault)
    raise DeviceError(f"no working OpenCL device: {'; '.join(faults)}. {install_advice()}")
