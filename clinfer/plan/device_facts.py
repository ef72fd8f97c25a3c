"""What a device's driver reports, and what was measured on it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceFacts:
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
    failed_kernels: tuple[str, ...] = ()  # in the self-test: plain names, or `failure_entry`
    has_avx2: bool = False  # and FMA, which its compiler can reach
    has_vnni: bool = False  # a processor's dot product of bytes, in 512 bits, which its compiler can reach
    has_neon: bool = False  # in 64-bit Arm's form: 32 registers of 128 bits, where SSE has 16
    image_buffer_texels: int = 0  # the most in an image that is a view of a buffer
    board: str = ""  # the name that it is sold under, where the driver gives that apart
    units_per_core: int = 0  # where the driver tells
    has_watchdog: bool = False
    instructions: tuple[str, ...] = ()  # of `capabilities.INSTRUCTIONS`: those that it may have
    winners: tuple[tuple[str, str], ...] = ()  # of each calibration at its first start
    event_scale: float = 1.0  # nanoseconds in a tick of its events' clock
    disabled: tuple[str, ...] = ()  # capabilities, as `--disable` names them

    def winner(self, calibration: str, default: str = "") -> str:
        return dict(self.winners).get(calibration, default)

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def tile_vectors(self) -> int:
        """How many sums of 16 floats a processor's registers hold, beside the operands of a product."""
        return 24 if self.vector_width >= 16 else 6 if self.vector_width >= 8 else 5 if self.has_neon else 2
