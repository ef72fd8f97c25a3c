"""All that scheduling may know of a device: its facts, and what follows from them."""

from collections.abc import Collection
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from clinfer.plan.capabilities import Capabilities, Family, Quirks, capabilities_of, family_of, quirks_of
from clinfer.plan.device_facts import DeviceFacts
from clinfer.plan.plan import LARGEST_SHARED


def failure_entry(variant: str, mem: str, precision: str) -> str:
    return f"{variant}/{mem}/{precision}"


class DeviceInfo(DeviceFacts):
    def under(self, mem: str, precision: str) -> "DeviceInfo":
        """With the variants that failed under this storage and precision listed by their plain names."""
        suffix = failure_entry("", mem, precision)
        return replace(self, failed_kernels=tuple(x.removesuffix(suffix) for x in self.failed_kernels))

    def without(self, capabilities: Collection[str]) -> "DeviceInfo":
        return replace(self, disabled=tuple(sorted({*self.disabled, *capabilities})))

    def as_record(self) -> dict[str, Any]:
        """For `--json`."""
        record = asdict(self) | {"capabilities": asdict(self.capabilities)}
        return {"avoided" if name == "failed_kernels" else name: value for name, value in record.items()}

    @cached_property
    def capabilities(self) -> Capabilities:
        return capabilities_of(self, self.traits, self.quirks)

    @cached_property
    def quirks(self) -> Quirks:
        return quirks_of(self)

    @cached_property
    def traits(self) -> Family:
        return family_of(self)

    @property
    def has_images(self) -> bool:
        return self.image_width > 0

    @property
    def may_view_weights(self) -> bool:
        """Whether images are worth trying for weights, and one can show any block of them, in halves."""
        return not (self.is_cpu or self.traits.has_fast_local_memory) and self.image_buffer_texels >= 1 << 25

    @property
    def largest_block(self) -> int:
        """Bytes of weights that may share an allocation."""
        shared = min(self.max_allocation, LARGEST_SHARED)
        return min(shared, 8 * self.image_buffer_texels) if self.may_view_weights else shared

    def answers_to(self, text: str) -> bool:
        return text in f"{self.name}\n{self.board}\n{self.platform}\n{self.traits.brand}".lower()

    @cached_property
    def cores(self) -> int:
        return max(self.compute_units // (self.units_per_core or self.traits.units_per_core), 1)

    @property
    def bytes_in_flight(self) -> int:
        """Of weights, for each work-item of a product of one row. Shuffles leave it more registers."""
        is_roomy = self.capabilities.subgroup_width > 1 and self.traits.registers > 128
        return self.traits.row_bytes * (2 if is_roomy else 1)

    @property
    def is_covered(self) -> bool:
        """Whether the shipped choices were measured on its kind, so that it need not be calibrated."""
        return self.is_cpu or self.capabilities.ptx == 90

    def tensor_cores_win(self, half: bool) -> bool:
        """On a GeForce, TF32 is no faster than plain fp32, and the split product takes several."""
        return self.winner("fp16" if half else "fp32", "tensor") == "tensor"

    def default_mem(self, precision: str) -> str:
        """Tensor cores read only buffers."""
        if not self.has_images or self.winner(precision) == "tensor":
            return "buffer"
        return self.winner("storage", self.traits.default_mem)
