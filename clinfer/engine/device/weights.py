"""A model's weights on a device: each block once, whichever plans use it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakValueDictionary

from clinfer.cache.digests import key_of
from clinfer.plan.plan import LARGEST_SHARED, Allocation
from clinfer.runtime.devices import Device
from clinfer.runtime.memory import Array
from clinfer.runtime.weights import Contents, WeightBlock, group_into_blocks, pack_block


class MissingWeightsError(Exception):
    """A cached plan's weights are gone or damaged, and only scheduling knows how to pack them."""


@dataclass(frozen=True)
class PackedBlock:
    key: str
    offsets: Mapping[str, int]
    content: Array


class BlockCache(Protocol):
    def blocks_with(self, weights: set[str]) -> list[str]: ...

    def read_block(self, key: str) -> PackedBlock | None: ...

    def write_block(self, block: PackedBlock) -> None: ...


class Weights(WeakValueDictionary[str, WeightBlock]):
    """The block of each weight, for as long as a plan needs it."""

    cache: BlockCache | None = None

    def gather(
        self, absent: dict[str, Allocation], contents: Contents | None, stored: Sequence[str], largest: int
    ) -> list[PackedBlock]:
        """Blocks that hold the absent weights: from the cache if it has them, and else packed now."""
        cache, blocks = self.cache, []
        resident = {block.key for block in self.values()} if stored else ()
        for key in (stored or cache.blocks_with(set(absent))) if cache and absent else ():
            if cache and absent and key not in resident and (block := cache.read_block(key)):
                blocks.append(block)
                absent = {name: weight for name, weight in absent.items() if name not in block.offsets}
        if absent and contents is None:
            raise MissingWeightsError
        for weights in group_into_blocks(list(absent.values()), min(largest, LARGEST_SHARED)):
            key = key_of([weight.key for weight in weights])
            if not (block := cache.read_block(key) if cache else None):
                block = PackedBlock(key, *pack_block(weights, contents or {}))
                if cache:
                    cache.write_block(block)
            blocks.append(block)
        return blocks

    def upload(self, device: Device, packed: Iterable[PackedBlock]) -> dict[str, WeightBlock]:
        """The block of each of their weights. One that is on the device already stays where it is."""
        blocks = (WeightBlock(device, x.key, x.offsets, x.content) for x in packed)
        return {key: self.setdefault(key, block) for block in blocks for key in block.offsets}
