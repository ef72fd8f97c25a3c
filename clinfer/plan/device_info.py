"""All that scheduling may know of a device. This is the one place that reads vendor strings."""

from dataclasses import dataclass, replace

_FAMILY_MARKS = {
    "nvidia": ("nvidia",),
    "adreno": ("adreno", "qualcomm"),
    "mali": ("mali", "immortalis"),
    "amd": ("advanced micro devices", "amd", "radeon"),
    "intel": ("intel",),
    "apple": ("apple",),
}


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
    avoided: tuple[
        str, ...
    ] = ()  # kernel variants that failed the self-test: plain names, or `avoided_entry`
    has_vnni: bool = False  # a processor's dot product of bytes, in 512 bits, which its compiler can reach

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

    @property
    def family(self) -> str:
        if self.is_cpu:
            return "cpu"
        text = f"{self.vendor} {self.name}".lower()
        return next((name for name, marks in _FAMILY_MARKS.items() if any(m in text for m in marks)), "other")

    @property
    def is_pocl(self) -> bool:
        return self.platform == "Portable Computing Language"

    @property
    def is_embedded_pocl(self) -> bool:
        """The build in the `pocl-binary-distribution` wheel."""
        return self.is_pocl and self.driver == "3.0-rc2" and "RELOC" in self.platform_version

    @property
    def maps_in_place(self) -> bool:
        """Whether mapping a buffer is known to give the very memory that kernels use."""
        return self.is_pocl and self.is_cpu

    @property
    def may_have_tensor_cores(self) -> bool:
        return self.family == "nvidia" and self.compute_capability >= 80

    @property
    def has_fast_local_memory(self) -> bool:
        """On Mali it is ordinary memory, and on Adreno barriers cost more than it saves."""
        return self.family not in ("cpu", "mali", "adreno")

    @property
    def groups_can_meet(self) -> bool:
        """Whether running work-groups see each other's writes. OpenCL 1.2 promises it nowhere."""
        return self.family == "nvidia"

    @property
    def unit_local_memory(self) -> int:
        """What the groups on one of NVIDIA's compute units share, in bytes. The driver does not tell."""
        return {80: 164, 87: 164, 90: 228, 100: 228}.get(self.compute_capability, 100) << 10

    @property
    def fuses_multiply_add(self) -> bool:
        """Whether `a * b + c` is known to round only once."""
        return self.family == "nvidia" or (self.is_cpu and self.is_pocl and self.vector_width >= 16)

    @property
    def has_accurate_natives(self) -> bool:
        """Whether `native_exp2` and `native_recip` are known to be within two ulps."""
        return self.family == "nvidia"

    @property
    def shuffle_width(self) -> int:
        """How many neighbouring work-items can trade registers."""
        return 32 if self.family == "nvidia" and self.compute_capability >= 70 else 1

    @property
    def understates_kernel_limits(self) -> bool:
        """NVIDIA reports 256 work-items for any kernel, yet compiles each for the size that it requires."""
        return self.family == "nvidia"

    @property
    def default_mem(self) -> str:
        return "image" if self.family == "adreno" and self.has_images else "buffer"

    @property
    def has_costly_events(self) -> bool:
        return self.family == "nvidia"

    @property
    def launches_per_flush(self) -> int:
        """Mobile drivers start nothing until they are flushed. 0 means never."""
        return 8 if self.family in ("mali", "adreno") else 0
