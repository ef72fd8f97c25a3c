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

from clinfer.cache import drivers
from clinfer.cache.digests import key_of
from clinfer.errors import ClinferError, DeviceError
from clinfer.plan.device_info import DeviceInfo
from clinfer.runtime.drivers.after_fork import KeptInChild, shield_children
from clinfer.runtime.drivers.description import describe as _describe
from clinfer.runtime.drivers.description import devices_of
from clinfer.runtime.drivers.direct import open_context, start_drivers
from clinfer.runtime.drivers.embedded_pocl import name_the_processor
from clinfer.runtime.drivers.loop_limit import TRIPS, trips_completed
from clinfer.runtime.drivers.precautions import keeping_ctrl_c, require_memory
from clinfer.runtime.drivers.private_calls import RefusedError, build_program
from clinfer.runtime.process import before_drivers_start

_TRIAL_KERNEL = (
    "__kernel void trial(__global float *x) { x[get_global_id(0)] = exp(vload_half(0, (__global half *)x)); }"
)
_DRIVER_MIB = 256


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
                hint = "if it is Mesa's Clover, RUSTICL_ENABLE turns on the newer driver"
                raise DeviceError(
                    f"{self.info.platform} offers only {self.info.version[:10]} for {self.info.name}, "
                    f"and clinfer needs 1.2; {hint}"
                )
            if self.info.quirks.is_embedded:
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
        if not info.quirks.may_not_compile or drivers.is_noted(key):
            return None
        try:
            build_program(self.context, info.quirks.build_options, _TRIAL_KERNEL)
        except RefusedError as error:
            return f"{info.name} on {info.platform} compiles no kernel: {str(error).strip()[:500]}"
        if info.quirks.may_cut_loops:
            with driver_errors(f"trying a loop on {info.name}"):
                trips = trips_completed(self.context, info.quirks.build_options)
            if trips != TRIPS:
                return f"{info.name} ends loops after {trips:,} trips, which gives wrong results; update Mesa"
        drivers.note(key)
        return None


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
            for handle in devices_of(driver):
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
    if platform.machine() == "x86_64" and platform.libc_ver()[0] == "glibc":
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
        info.quirks.is_embedded,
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
        hint = " (only a folder job takes a list)" if "," in text else ""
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
