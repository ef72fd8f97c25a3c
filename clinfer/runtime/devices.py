"""Finds, describes, chooses and opens OpenCL devices."""

import os
import platform
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property

import pyopencl as cl

from clinfer.cache import drivers
from clinfer.cache.digests import key_of
from clinfer.errors import ClinferError, DeviceError
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.families import INSTRUCTIONS
from clinfer.runtime.drivers.after_fork import KeptInChild, shield_children
from clinfer.runtime.drivers.direct import device_fact, open_context, start_drivers
from clinfer.runtime.drivers.embedded_pocl import name_the_processor, processor_flags
from clinfer.runtime.drivers.loop_limit import TRIPS, trips_completed
from clinfer.runtime.drivers.precautions import keeping_ctrl_c, require_memory
from clinfer.runtime.drivers.private_calls import RefusedError, build_program
from clinfer.runtime.process import before_drivers_start

_TRIAL_KERNEL = (
    "__kernel void trial(__global float *x) { x[get_global_id(0)] = exp(vload_half(0, (__global half *)x)); }"
)
_AMD_BOARD_NAME, _INTEL_UNITS_PER_SUBSLICE = 0x4038, 0x4254
_DRIVER_MIB, _POCL_THREAD_MIB = 256, 32


@contextmanager
def driver_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"the OpenCL driver failed while {doing}: {error}") from None


@dataclass(frozen=True, eq=False)
class Device(KeptInChild):
    index: int
    info: DeviceInfo
    handle: cl.Device

    @cached_property
    def context(self) -> cl.Context:
        """One for each device, shared by every session in the process."""
        with driver_errors(f"opening {self.info.name}"):
            if not (self.handle.available and self.handle.compiler_available):
                raise DeviceError(f"{self.info.name} is unavailable, or has no OpenCL compiler")
            if self.info.version.startswith(("OpenCL 1.0", "OpenCL 1.1")):
                hint = "; Mesa's newer driver, Rusticl, is turned on by RUSTICL_ENABLE"
                raise DeviceError(
                    f"{self.info.platform} offers only {self.info.version[:10]} for {self.info.name}, "
                    f"and clinfer needs 1.2{hint * ('Mesa' in self.info.version)}"
                )
            if self.info.is_embedded_pocl:
                name_the_processor(self.handle.int_ptr, self.info.version)
            return open_context(self.handle)

    def fault(self) -> str | None:
        """Why the device cannot be used, if it cannot."""
        try:
            _ = self.context
        except DeviceError as error:
            return str(error)
        return self._compiler_fault

    @cached_property
    def _compiler_fault(self) -> str | None:
        """A driver may list a GPU for which it has no compiler or library. Only a success is remembered."""
        info = self.info
        key = key_of("works", info.name, info.version, info.driver, info.platform_version)
        if info.is_pocl or info.platform == "NVIDIA CUDA" or drivers.is_noted(key):
            return None
        try:
            build_program(self.context, info.build_options, _TRIAL_KERNEL)
        except RefusedError as error:
            return f"{info.name} on {info.platform} compiles no kernel: {str(error).strip()[:500]}"
        if info.name.startswith("llvmpipe"):
            with driver_errors(f"trying a loop on {info.name}"):
                trips = trips_completed(self.context, info.build_options)
            if trips != TRIPS:
                return f"{info.name} ends loops after {trips:,} trips, which gives wrong results; update Mesa"
        drivers.note(key)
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
    if not info.is_cpu:
        return _with_gpu_facts(info, device, extensions)
    flags = processor_flags() if info.is_pocl and sys.platform == "linux" else set()
    return replace(
        info,
        has_avx2=info.vector_width >= 8 and {"avx2", "fma"} <= flags,
        has_vnni=info.vector_width >= 16 and "avx512_vnni" in flags,
    )


def _with_gpu_facts(info: DeviceInfo, device: cl.Device, extensions: list[str]) -> DeviceInfo:
    def fact(extension: str, name: int) -> bytes:
        return device_fact(device, name) if extension in extensions else b""

    units = int.from_bytes(fact("cl_intel_device_attribute_query", _INTEL_UNITS_PER_SUBSLICE), sys.byteorder)
    offers = " ".join([info.name, *sorted(extensions, reverse=True)])
    return replace(
        info,
        board=fact("cl_amd_device_attribute_query", _AMD_BOARD_NAME).rstrip(b"\0").decode(errors="replace"),
        units_per_core=1 if info.platform == "rusticl" else units,  # Mesa counts cores
        has_watchdog=not info.compute_capability or bool(device.kernel_exec_timeout_nv),
        instructions=tuple(name for name, (_, pattern) in INSTRUCTIONS.items() if re.search(pattern, offers)),
    )


def _round_down(nbytes: int) -> int:
    """Keep the four leading bits."""
    dropped = max(nbytes.bit_length() - 4, 0)
    return nbytes >> dropped << dropped


@cache
@keeping_ctrl_c()
def all_devices() -> tuple[Device, ...]:
    before_drivers_start()
    shield_children()
    start_drivers()
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # the loader's way of saying that there is none, or that none could be loaded
        require_memory(_DRIVER_MIB, "loading an OpenCL driver")
        return ()
    found: list[Device] = []
    for driver in platforms:
        try:
            if driver.name == "Portable Computing Language":
                require_memory(_POCL_THREAD_MIB * (os.cpu_count() or 1), "starting PoCL")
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
        return "pyopencl's wheel uses only Apple's driver; for PoCL, take pyopencl and pocl from conda-forge."
    cpu = "apt install pocl-opencl-icd"
    if platform.machine() == "x86_64":
        cpu = f"pip install pocl-binary-distribution, or {cpu}"
    return (
        "Install your GPU's OpenCL driver (NVIDIA: the proprietary driver; Intel: intel-opencl-icd; "
        "AMD: rocm-opencl-icd, or mesa-opencl-icd with RUSTICL_ENABLE=radeonsi; "
        f"Mali, Adreno: the board's library). For the CPU: {cpu}."
    )


def _merit(device: Device) -> tuple[bool, bool, bool, bool, int]:
    info = device.info
    return (
        info.kind == "gpu",
        info.is_cpu,
        not info.unified_memory,
        info.is_embedded_pocl,
        info.cores,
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
        fitting = [d for d in devices if d.info.answers_to(text)]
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


@cache
def with_threads(device: Device, threads: int) -> Device:
    """A part of a CPU device, with that many threads. 0 stands for all."""
    if not (device.info.is_cpu and 0 < threads < device.info.compute_units):
        return device
    with driver_errors(f"limiting {device.info.name} to {threads} threads"):
        part = device.handle.create_sub_devices([cl.device_partition_property.EQUALLY, threads])[0]  # type: ignore[list-item]
    return Device(device.index, replace(device.info, compute_units=threads), part)
