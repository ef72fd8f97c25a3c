"""A model's weights on a device: each block once, whichever plans use it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakValueDictionary

from clinfer import paging
from clinfer.cache.digests import key_of
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.plan import Allocation
from clinfer.plan.room import no_room
from clinfer.runtime.devices import Device
from clinfer.runtime.memory import Array
from clinfer.runtime.weights import LEAST_PAGED, Contents, WeightBlock, group_into_blocks, pack_block


class MissingWeightsError(Exception):
    """A cached plan's weights are gone or damaged, and only scheduling knows how to pack them."""


@dataclass(frozen=True)
class PackedBlock:
    key: str
    offsets: Mapping[str, int]
    content: Array


class BlockCache(Protocol):
    def blocks_with(self, weights: set[str]) -> list[str]: ...

    def read_block(self, key: str, is_known_intact: bool = False) -> PackedBlock | None: ...

    def write_block(self, block: PackedBlock) -> bool:
        """Returns whether it was kept."""


class Weights(WeakValueDictionary[str, WeightBlock]):
    """The block of each weight, for as long as a plan needs it."""

    cache: BlockCache | None = None

    def _cached(self, key: str) -> PackedBlock | None:
        """Checking it has read all its pages, and a run may need few of an embedding table's."""
        if (block := self.cache.read_block(key) if self.cache else None) and len(
            block.content
        ) >= LEAST_PAGED:
            paging.drop_pages(block.content)
        return block

    def _packed(self, key: str, weights: Sequence[Allocation], contents: Contents) -> PackedBlock:
        """The cache's copy of a large one frees its temporary file."""
        cache, block = self.cache, PackedBlock(key, *pack_block(weights, contents))
        if cache is None:
            return block
        paging.watch(block.content)
        if cache.write_block(block) and len(block.content) >= LEAST_PAGED:
            return cache.read_block(key, is_known_intact=True) or block
        return block

    def gather(
        self,
        absent: dict[str, Allocation],
        contents: Contents | None,
        stored: Sequence[str],
        device: DeviceInfo,
    ) -> list[PackedBlock]:
        """Blocks that hold the absent weights: from the cache if it has them, and else packed now."""
        cache, blocks, largest = self.cache, [], device.largest_block
        held = sum(block.memory.capacity for block in set(self.values()))
        if (needed := held + sum(weight.nbytes for weight in absent.values())) > device.global_memory:
            raise no_room(needed, needed, device)  # such as of a branch that earlier runs did not take
        resident = {block.key for block in self.values()} if stored else ()
        for key in (stored or cache.blocks_with(set(absent))) if cache and absent else ():
            # One that was packed while the driver reported more memory may be too large.
            if (
                absent
                and key not in resident
                and (block := self._cached(key))
                and len(block.content) <= (largest if len(block.offsets) > 1 else device.max_allocation)
            ):
                blocks.append(block)
                absent = {name: weight for name, weight in absent.items() if name not in block.offsets}
        if absent and contents is None:
            raise MissingWeightsError
        for weights in group_into_blocks(list(absent.values()), largest):
            key = key_of([weight.key for weight in weights])
            blocks.append(self._cached(key) or self._packed(key, weights, contents or {}))
        return blocks

    def upload(
        self, device: Device, packed: Iterable[PackedBlock], zero_copy: bool
    ) -> dict[str, WeightBlock]:
        """The block of each of their weights. One that is on the device already stays where it is."""
        in_place = zero_copy and device.info.is_cpu
        blocks = (WeightBlock(device, x.key, x.offsets, x.content, in_place) for x in packed)
        return {key: self.setdefault(key, block) for block in blocks for key in block.offsets}
