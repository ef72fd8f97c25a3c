"""What scheduling assumes of each family of devices, since no driver reports it.

A core is the part of a GPU whose work-groups share one local memory: NVIDIA's SM, AMD's CU or WGP, and
Intel's subslice or Xe-core. `schedule/tiles.json` says which tiles each family gets.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    marks: str  # a pattern for the vendor and the name, in lower case
    core_local_memory: int = 64 << 10
    core_items: int = 1024  # work-items that a core can hold
    units_per_core: int = 1  # compute units, as the driver counts them
    least_gflops: int = 8  # of a core, with room for a kernel that suits it badly
    has_fast_local_memory: bool = True
    has_few_registers: bool = False  # so that a kernel with many sums spills, or leaves few waves
    item_queries: int = 4  # that a work-item of attention holds; with one, none lies in local memory
    byte_rows: int = 4  # that a work-item of an 8-bit product holds
    default_mem: str = "buffer"
    launches_per_flush: int = 0  # mobile drivers start nothing until they are flushed


# The first that matches is taken.
FAMILIES = {
    "nvidia": Family("nvidia", core_items=2048, least_gflops=30),
    # On Mali local memory is ordinary memory, and on Adreno barriers cost more than it saves.
    "adreno": Family(
        "adreno|qualcomm", has_fast_local_memory=False, default_mem="image", launches_per_flush=8
    ),
    "mali": Family("mali|immortalis", least_gflops=2, has_fast_local_memory=False, launches_per_flush=8),
    "rdna": Family(
        r"gfx1\d{3}|navi\d", core_local_memory=128 << 10, core_items=2048, least_gflops=20, item_queries=2
    ),
    "cdna": Family(r"gfx9(08|0a|4\w|5\w)", core_items=2048, least_gflops=20, item_queries=1),
    "amd": Family(
        "advanced micro devices|amd|radeon",
        core_items=2048,
        has_few_registers=True,
        item_queries=1,
        byte_rows=2,
    ),
    "intel": Family("intel", units_per_core=16, has_few_registers=True, item_queries=2),
    "apple": Family("apple", core_local_memory=32 << 10),
    "other": Family("", least_gflops=2),
    "cpu": Family("", has_fast_local_memory=False),
}

# Instructions beyond OpenCL C: the calibration that each enters at a first start, and a pattern for the devices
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
    "dp4a": ("bytes", "cl_nv_device_attribute_query"),
    "amd_shuffle": ("reduction", r"^gfx(9\w\w|1\w{3})\b"),
    "intel_shuffle": ("reduction", r"cl_intel_subgroups\b.*cl_intel_required_subgroup_size"),
}
