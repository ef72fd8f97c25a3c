"""All that scheduling may know of a device. This is the one place that reads vendor strings."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from clinfer.plan.families import FAMILIES, Family

LARGE_LOCAL_MEMORY = "large_local_memory"  # among the avoided, where a kernel may use only what is reported
WARPGROUPS = "warpgroups"  # among the avoided, where Hopper's instructions fail their probe
_LARGE_LOCAL_BYTES = 97 << 10
_SHUFFLE_WIDTHS = {"amd_shuffle": 32, "intel_shuffle": 16}


def avoided_entry(variant: str, mem: str, precision: str) -> str:
    return f"{variant}/{mem}/{precision}"


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    vendor: str
    version: str
    driver: str
    platform: str
    platform_version: str
    kind: str  # gpu, cpu or accelerator
    compute_units: int
    vector_width: int  # floats in a native vector
    max_work_group: int
    local_memory: int  # this and the next three in bytes
    global_memory: int
    max_allocation: int
    max_parameters: int
    image_width: int  # 0 without float and half RGBA images
    image_height: int
    max_read_images: int
    has_int64: bool
    has_fp64: bool
    has_fp16: bool
    exact_division: bool
    unified_memory: bool
    compute_capability: int = 0  # NVIDIA's, as 90 for 9.0
    avoided: tuple[str, ...] = ()  # variants that failed the self-test: plain names, or `avoided_entry`
    has_avx2: bool = False  # and FMA, which its compiler can reach
    has_vnni: bool = False  # a processor's dot product of bytes, in 512 bits, which its compiler can reach
    board: str = ""  # the name that it is sold under, where the driver gives that apart
    units_per_core: int = 0  # where the driver tells
    has_watchdog: bool = False
    instructions: tuple[str, ...] = ()  # of `families.INSTRUCTIONS`: those that it may have
    winners: tuple[tuple[str, str], ...] = ()  # of each calibration at its first start
    event_scale: float = 1.0  # nanoseconds in a tick of its events' clock

    def winner(self, calibration: str, default: str = "") -> str:
        return dict(self.winners).get(calibration, default)

    def under(self, mem: str, precision: str) -> "DeviceInfo":
        """With the variants that failed under this storage and precision avoided by their plain names."""
        suffix = avoided_entry("", mem, precision)
        return replace(self, avoided=tuple(entry.removesuffix(suffix) for entry in self.avoided))

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def has_images(self) -> bool:
        return self.image_width > 0

    @cached_property
    def family(self) -> str:
        text = f"{self.vendor} {self.name}".lower()
        return (
            "cpu" if self.is_cpu else next(name for name, x in FAMILIES.items() if re.search(x.marks, text))
        )

    def answers_to(self, text: str) -> bool:
        """ROCm names a card like `gfx1100`, and may not give the board's name."""
        brand = "amd radeon" * (self.family in ("amd", "cdna", "rdna"))
        return text in f"{self.name}\n{self.board}\n{self.platform}\n{brand}".lower()

    @property
    def traits(self) -> Family:
        return FAMILIES[self.family]

    @cached_property
    def cores(self) -> int:
        return max(self.compute_units // (self.units_per_core or self.traits.units_per_core), 1)

    @property
    def is_covered(self) -> bool:
        """Whether the shipped choices were measured on its kind, so that it need not be calibrated."""
        return self.is_cpu or self.compute_capability == 90

    @property
    def is_pocl(self) -> bool:
        return self.platform == "Portable Computing Language"

    @property
    def is_embedded_pocl(self) -> bool:
        """The build in the `pocl-binary-distribution` wheel."""
        return self.is_pocl and self.driver == "3.0-rc2" and "RELOC" in self.platform_version

    @property
    def build_options(self) -> bytes:
        # Under 1.2, PoCL 7 builds nothing with images. Quantisation rounds quotients, so they must be exact.
        is_recent_pocl = self.is_pocl and not re.match(r"[0-3]\.", self.driver)
        division = b" -cl-fp32-correctly-rounded-divide-sqrt" * self.exact_division
        return b"-cl-std=CL%s -w%s" % (b"3.0" if is_recent_pocl else b"1.2", division)

    @property
    def maps_in_place(self) -> bool:
        """Whether mapping a buffer is known to give the very memory that kernels use."""
        return self.is_pocl and self.is_cpu

    @property
    def lends_pinned_memory(self) -> bool:
        """Whether that is known to be cached as ordinary memory is, so that outputs may stay in it."""
        return self.family == "nvidia" and not self.unified_memory

    @property
    def may_have_tensor_cores(self) -> bool:
        return self.family == "nvidia" and self.compute_capability >= 80

    @property
    def takes_recent_ptx(self) -> bool:
        """Whether any kernel may use the instructions in `cl/include/common.cl` that need Ampere."""
        return self.may_have_tensor_cores and self.platform == "NVIDIA CUDA"

    @property
    def has_warpgroups(self) -> bool:
        """`wgmma` is Hopper's alone: later chips lack it too."""
        return self.may_have_tensor_cores and self.compute_capability == 90 and WARPGROUPS not in self.avoided

    def tensor_cores_win(self, half: bool) -> bool:
        """On a GeForce, TF32 is no faster than plain fp32, and the split product takes several."""
        return self.winner("fp16" if half else "fp32", "tensor") == "tensor"

    @property
    def has_fast_local_memory(self) -> bool:
        return (
            self.winner("portable", "tiled" if self.traits.has_fast_local_memory else "register") == "tiled"
        )

    @property
    def large_local_memory(self) -> int:
        """What a kernel for tensor cores may use. The driver reports less; the probe confirms it."""
        return self.local_memory if LARGE_LOCAL_MEMORY in self.avoided else _LARGE_LOCAL_BYTES

    @property
    def groups_can_meet(self) -> bool:
        """Whether running work-groups see each other's writes. OpenCL 1.2 promises it nowhere."""
        return self.family == "nvidia"

    @property
    def core_local_memory(self) -> int:
        """What the groups on one core share, in bytes."""
        if self.may_have_tensor_cores:
            return {80: 164, 87: 164, 90: 228, 100: 228}.get(self.compute_capability, 100) << 10
        return self.traits.core_local_memory

    @property
    def fuses_multiply_add(self) -> bool:
        """Whether `a * b + c` is known to round only once."""
        return self.family == "nvidia" or self.has_avx2

    @property
    def has_accurate_natives(self) -> bool:
        """Whether `native_exp2` and `native_recip` are known to be within two ulps."""
        return self.family == "nvidia"

    @property
    def shuffle_width(self) -> int:
        """How many neighbouring work-items can trade registers."""
        if self.family == "nvidia" and self.compute_capability >= 70:
            return 32
        return _SHUFFLE_WIDTHS.get(self.winner("reduction"), 1)

    @property
    def understates_kernel_limits(self) -> bool:
        """NVIDIA reports 256 work-items for any kernel, yet compiles each for the size that it requires."""
        return self.family == "nvidia"

    def default_mem(self, precision: str) -> str:
        """Tensor cores read only buffers."""
        if not self.has_images or self.winner(precision) == "tensor":
            return "buffer"
        return self.winner("storage", self.traits.default_mem)

    @property
    def has_costly_events(self) -> bool:
        return self.family == "nvidia"
