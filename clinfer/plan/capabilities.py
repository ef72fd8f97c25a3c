"""What a device can do, and how its driver must be handled. This is the one place that reads their names.

Other code asks the two records. A chip's family gives only figures that no driver reports: PoCL and Mesa
drive other makers' chips, so instructions and quirks follow from the driver and its extensions.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from clinfer.plan.device_facts import DeviceFacts

# Among a device's failed kernels, where the probe of its tensor cores passed only without them.
LARGE_LOCAL_MEMORY, WARPGROUPS = "large_local_memory", "warpgroups"
PTX = "ptx"  # names a matrix unit or a shuffle that is written in NVIDIA's assembly
POCL, _NVIDIA = "Portable Computing Language", "NVIDIA CUDA"
_LARGE_LOCAL_BYTES = 97 << 10
_CORE_LOCAL_KIB = {80: 164, 87: 164, 90: 228, 100: 228}  # by compute capability
_SHUFFLE_WIDTHS = {"": 1, PTX: 32, "amd_shuffle": 32, "intel_shuffle": 16}  # else the family's


@dataclass(frozen=True)
class Family:
    """A core is the part of a GPU that shares one local memory: an SM, a CU or WGP, a subslice or Xe-core."""

    name: str
    marks: str  # a pattern for the vendor and the name, in lower case
    core_local_memory: int = 64 << 10
    core_items: int = 1024  # work-items that a core can hold
    units_per_core: int = 1  # compute units, as the driver counts them
    least_gflops: int = 8  # of a core, with room for a kernel that suits it badly
    has_fast_local_memory: bool = True
    registers: int = 256  # of a work-item, beyond which a kernel spills or leaves few waves
    divides_registers: bool = False  # so that a wider sub-group has fewer for each work-item
    has_wide_addresses: bool = True  # if not, adding an index to a pointer takes many instructions
    has_slow_shifts: bool = False  # so that a product of one row gains nothing from bytes
    least_subgroup: int = 8  # a compiler may choose the width for each kernel, but none below this
    item_queries: int = 4  # that a work-item of attention holds; with one, none lies in local memory
    byte_rows: int = 4  # that a work-item of an 8-bit product holds
    default_mem: str = "buffer"
    row_bytes: int = 64  # of weights, that a work-item of a product of one row keeps on their way
    lanes: int = 32  # of arithmetic in a compute unit
    brand: str = ""  # which its driver may leave out of the device's name

    def takes_tile(self, not_for: Collection[str]) -> bool:
        """`schedule/tiles.json` names the families whose compilers spill a tile, or leave few waves."""
        return self.name not in not_for


_AMD = "amd radeon"
# AMD's driver gives a chip's number, and Mesa often its code name.
_RDNA_NAME = r"gfx1\d{3}|\b(navi\d|vangogh|rembrandt|raphael|phoenix|strix(\d|_halo)|krackan)"
# The first that matches is taken.
_FAMILIES = (
    Family("nvidia", "nvidia", core_items=2048, least_gflops=30, lanes=128),
    # On Mali local memory is ordinary memory, and on Adreno barriers cost more than it saves.
    Family(
        "adreno",
        "adreno|qualcomm",
        has_fast_local_memory=False,
        registers=96,
        has_wide_addresses=False,
        least_subgroup=32,
        default_mem="image",
        lanes=128,
    ),
    Family(
        "mali",
        "mali|immortalis",
        least_gflops=2,
        has_fast_local_memory=False,
        registers=64,
        byte_rows=2,
        has_slow_shifts=True,
        has_wide_addresses=False,
    ),
    Family(
        "rdna", _RDNA_NAME, 128 << 10, core_items=2048, least_gflops=20, item_queries=2, lanes=128, brand=_AMD
    ),
    Family(
        "cdna",
        r"gfx9(08|0a|4\w|5\w)",
        core_items=2048,
        least_gflops=20,
        registers=120,  # of 128 for each of four waves; attention spills if it counts on all
        item_queries=1,
        lanes=64,
        brand=_AMD,
    ),
    Family(
        "amd",
        "advanced micro devices|amd|radeon",
        core_items=2048,
        registers=64,
        least_subgroup=32,
        item_queries=1,
        byte_rows=2,
        row_bytes=16,  # Vega has 64 registers for each of four waves
        lanes=64,
        brand=_AMD,
    ),
    Family(
        "intel", "intel", units_per_core=16, registers=128, divides_registers=True, item_queries=2, lanes=8
    ),
    Family(
        "apple",
        "apple",
        core_local_memory=32 << 10,
        registers=128,
        least_subgroup=32,
        item_queries=2,
        lanes=128,
    ),
    Family("other", "", least_gflops=2),
)
_CPU = Family("cpu", "", has_fast_local_memory=False)

# Instructions beyond OpenCL C: the calibration that each enters, and a pattern for the devices
# that may have it. It is searched for in the device's name, followed by its extensions.
INSTRUCTIONS = {
    "wmma": ("fp16", r"^gfx11\w\w\b"),
    "wmma12": ("fp16", r"^gfx120\w\b"),
    "mfma": ("fp16", r"^gfx9(08|0a|4\w|5\w)\b"),
    "dpas8": ("fp16", "cl_intel_subgroup_matrix_multiply_accumulate"),
    "dpas16": ("fp16", "cl_intel_subgroup_matrix_multiply_accumulate"),
    "sdot4": ("bytes", r"^gfx(906|908|90a|94\w|95\w|101[12]|103\w)\b"),
    "sudot4": ("bytes", r"^gfx1[12]\w\w\b"),
    "khr_dot": ("bytes", "cl_khr_integer_dot_product"),
    "arm_dot": ("bytes", "cl_arm_integer_dot_product_accumulate_int8"),
    "amd_shuffle": ("reduction", r"^gfx(9\w\w|1\w{3})\b"),
    "intel_shuffle": ("reduction", r"cl_intel_subgroups\b.*cl_intel_required_subgroup_size"),
    "khr_shuffle": ("reduction", r"cl_khr_subgroup_shuffle\b"),
    "qcom_shuffle": ("reduction", "cl_qcom_subgroup_shuffle"),
    "half_sums": ("halves", "cl_khr_fp16|cl_nv_device_attribute_query"),
}


class MatrixUnit(NamedTuple):
    lanes: int  # of the sub-group that multiplies
    rows: int  # of A, in one instruction


MATRIX_UNITS = {
    "wmma": MatrixUnit(32, 16),
    "wmma12": MatrixUnit(32, 16),
    "mfma": MatrixUnit(64, 16),
    "dpas8": MatrixUnit(8, 8),
    "dpas16": MatrixUnit(16, 16),
}


@dataclass(frozen=True)
class Capabilities:
    """What a plan may use. A kernel variant names those that it needs."""

    matrix: str  # the matrix unit: PTX, or one of INSTRUCTIONS
    subgroups: str  # the shuffle, likewise
    subgroup_width: int  # work-items that a shuffle is sure to reach; 1 without one
    half: bool  # as a type to convert and compute with
    half_sums: bool  # under fp16, products may add short runs of terms in halves
    dot4: str  # the dot product of four bytes
    local: bool  # whether products and attention may pass their tiles through local memory
    megakernel: bool
    zero_copy: bool  # the device works on the host's memory
    exact_division: bool
    ptx: int  # the compute capability that inline assembly may assume, as 90 for 9.0; 0 where there is none
    warpgroups: bool  # `wgmma` is Hopper's alone: later chips lack it too
    groups_meet: bool  # a GPU's running work-groups see each other's writes, unpromised by OpenCL 1.2
    fast_local: bool
    weights_in_images: bool  # products in registers read them so
    short_offsets: bool  # an address is best made from an offset of 32 bits, and every buffer allows that
    pair_dot: bool  # AVX2's dot product of two shorts
    fused_multiply_add: bool  # `a * b + c` is known to round only once
    accurate_natives: bool  # common.cl has `native_power` and `native_reciprocal`, within two ulps
    bulk_copies: bool  # into local memory, beside the loads
    acquiring_fence: bool  # a fence that waits for nothing, which drivers know from version 570 on
    large_local_memory: int  # bytes for a kernel on tensor cores: more than the driver reports
    core_local_memory: int  # bytes that the groups on one core share

    @property
    def tensor_cores(self) -> bool:
        return self.matrix == PTX

    @property
    def matrix_units(self) -> bool:
        return self.matrix in MATRIX_UNITS


@dataclass(frozen=True)
class Quirks:
    """What a driver does that the specification would not lead one to expect."""

    build_options: bytes
    may_not_compile: bool  # it may list a device for which it has no compiler or library
    may_cut_loops: bool
    compiles_at_launch: bool  # and for each of three launchers, if the device is a CPU
    compiles_in_parallel: bool  # several processes that compile gain from it
    is_embedded: bool  # the PoCL of `pocl-binary-distribution`, which needs `ld` and knows few processors
    runs_on_host_threads: bool  # it allocates at first use, and crashes if that fails; polling is cheap
    mixes_angles: bool  # a large lane spoils the sines of the others
    costly_events: bool
    understates_limits: bool  # 256 work-items for any kernel, though each is compiled for what it requires
    cached_pinned_memory: bool  # so that outputs may stay in it
    launches_per_flush: int  # mobile drivers start nothing until they are flushed
    watchdog: bool  # it ends a launch after about 2 s


def family_of(device: DeviceFacts) -> Family:
    text = f"{device.vendor} {device.name}".lower()
    return _CPU if device.is_cpu else next(family for family in _FAMILIES if re.search(family.marks, text))


def capabilities_of(device: DeviceFacts, family: Family, quirks: Quirks) -> Capabilities:
    """An instruction that is not NVIDIA's counts only once calibration has seen it work and win."""

    def won(calibration: str) -> str:
        return winner if (winner := device.winner(calibration)) in INSTRUCTIONS else ""

    def unless_disabled(name: str, offered: str) -> str:
        return "" if name in device.disabled else offered

    ptx = device.compute_capability if device.platform == _NVIDIA else 0
    half = (device.has_fp16 or ptx >= 53) and "half" not in device.disabled  # NVIDIA does not list it
    subgroups = unless_disabled("subgroups", PTX if ptx >= 70 else won("reduction"))
    dot4 = "vnni" if device.is_cpu and device.has_vnni else "dp4a" if ptx >= 61 else won("bytes")
    matrix = unless_disabled("matrix", PTX if ptx >= 80 else won("fp16") if half else "")
    has_large_local = ptx >= 80 and LARGE_LOCAL_MEMORY not in device.failed_kernels
    may_meet, local = "megakernel" not in device.disabled, "local" not in device.disabled
    usual_tiles = "tiled" if family.has_fast_local_memory else "register"
    return Capabilities(
        matrix=matrix,
        subgroups=subgroups,
        subgroup_width=_SHUFFLE_WIDTHS.get(subgroups, family.least_subgroup),
        half=half,
        half_sums=half and device.winner("halves", "half_sums" if ptx == 90 else "") == "half_sums",
        dot4=unless_disabled("dot4", dot4),
        local=local,
        megakernel=may_meet and device.has_int64 and (device.is_cpu or has_large_local),
        zero_copy=(device.is_cpu or device.unified_memory) and "zero-copy" not in device.disabled,
        exact_division=device.exact_division,
        ptx=ptx,
        warpgroups=matrix == PTX and ptx == 90 and WARPGROUPS not in device.failed_kernels,
        groups_meet=may_meet and ptx > 0,
        fast_local=local and device.winner("portable", usual_tiles) == "tiled",
        weights_in_images=device.winner("weights") == "image",
        short_offsets=not family.has_wide_addresses and device.max_allocation <= 1 << 32,
        pair_dot=device.has_avx2,
        fused_multiply_add=ptx > 0 or device.has_avx2,
        accurate_natives=ptx > 0,
        bulk_copies=ptx >= 90,
        acquiring_fence=ptx >= 90 and device.driver >= "570",
        large_local_memory=_LARGE_LOCAL_BYTES if has_large_local else device.local_memory,
        core_local_memory=_CORE_LOCAL_KIB.get(ptx, 100) << 10 if ptx >= 80 else family.core_local_memory,
    )


def quirks_of(device: DeviceFacts) -> Quirks:
    is_pocl, is_nvidia = device.platform == POCL, device.platform == _NVIDIA
    # Under 1.2, PoCL 7 builds nothing with images. Quantisation rounds quotients, so they must be exact.
    is_recent_pocl = is_pocl and not re.match(r"[0-3]\.", device.driver)
    # Nor does 1.2 declare Khronos's shuffles and dot products.
    has_extensions = any(x.startswith("khr") for x in device.instructions) and "OpenCL 3" in device.version
    language = "3.0" if is_recent_pocl or has_extensions else "1.2"
    division = " -cl-fp32-correctly-rounded-divide-sqrt" if device.exact_division else ""
    return Quirks(
        build_options=f"-cl-std=CL{language} -w{division}".encode(),
        may_not_compile=not (is_pocl or is_nvidia),
        may_cut_loops=device.name.startswith("llvmpipe"),
        compiles_at_launch=is_pocl,
        compiles_in_parallel=is_nvidia or (is_pocl and device.is_cpu),
        is_embedded=is_pocl and device.driver == "3.0-rc2" and "RELOC" in device.platform_version,
        runs_on_host_threads=is_pocl and device.is_cpu,
        mixes_angles=is_pocl,
        costly_events=is_nvidia,
        understates_limits=is_nvidia,
        cached_pinned_memory=is_nvidia and not device.unified_memory,
        launches_per_flush=8 if re.search(r"(?i)\b(arm|qualcomm)\b", device.platform) else 0,
        watchdog=device.has_watchdog,
    )
