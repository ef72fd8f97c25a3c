"""Makes the PoCL from PyPI work on processors that its compiler misnames.

Its LLVM 14 names a processor by model number, while PoCL picks its built-in functions by feature flags.
Where the two disagree, as on Zen 4, they pass vectors differently and kernels crash; for "generic" nothing
compiles. That release has no setting for the target, so the name is replaced in the device's record.
"""

import ctypes
import os
import struct
from pathlib import Path

from clinfer.errors import DeviceError

# Offsets in that one build's device record. Both are checked before anything is written.
_TRIPLE_OFFSET = 632
_CPU_OFFSET = 640

# Each target with the /proc/cpuinfo flags that it needs, best first.
_TARGETS: tuple[tuple[str, set[str]], ...] = (
    ("skylake-avx512", {"avx512f", "avx512vl", "avx512dq", "avx512bw", "avx512cd"}),
    ("haswell", {"avx2", "fma", "f16c", "bmi2"}),
    ("sandybridge", {"avx"}),
    ("x86-64", set()),
)
# LLVM 14's names for the processors that have each target's vector instructions. The rest have no AVX.
_PROCESSORS = {
    "skylake-avx512": "skylake-avx512 cascadelake cooperlake cannonlake icelake-client icelake-server "
    "tigerlake rocketlake sapphirerapids",
    "haswell": "haswell broadwell skylake alderlake bdver4 znver1 znver2 znver3",
    "sandybridge": "sandybridge ivybridge btver2 bdver1 bdver2 bdver3",
}


def best_target(flags: set[str]) -> str:
    return next(name for name, needed in _TARGETS if needed <= flags)


def fitting_name(detected: str, flags: set[str]) -> str:
    """Keeps LLVM's name where the flags agree with it, since it tunes the code better."""
    implied = next((target for target, names in _PROCESSORS.items() if detected in names.split()), "x86-64")
    target = best_target(flags)
    return detected if implied == target and detected != "generic" else target


def processor_flags() -> set[str]:
    with Path("/proc/cpuinfo").open() as lines:
        return set(next((line for line in lines if line.startswith("flags")), "").split())


def _strings_at(addresses: list[int]) -> list[bytes]:
    # Reading through the kernel turns a wrong address into an error instead of a crash.
    with Path("/proc/self/mem").open("rb", buffering=0) as memory:
        pointers = [struct.unpack("Q", os.pread(memory.fileno(), 8, address))[0] for address in addresses]
        return [os.pread(memory.fileno(), 32, pointer).split(b"\0")[0] for pointer in pointers]


def name_the_processor(device_handle: int, device_version: str) -> None:
    detected = device_version.partition("x86_64-unknown-linux-gnu-")[2]
    if not detected:
        return
    try:
        name = fitting_name(detected, processor_flags())
        if name == detected:
            return
        triple, current = _strings_at([device_handle + _TRIPLE_OFFSET, device_handle + _CPU_OFFSET])
    except (OSError, OverflowError):
        triple = b""
    if not triple.startswith(b"x86_64-"):
        raise DeviceError("the embedded PoCL does not know this processor; install your system's PoCL")
    if current == detected.encode():
        strdup = ctypes.CDLL(None).strdup  # the driver owns the string, and may free it
        strdup.restype = ctypes.c_void_p
        ctypes.c_void_p.from_address(device_handle + _CPU_OFFSET).value = strdup(name.encode())
