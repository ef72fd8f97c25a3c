"""A plan: what to allocate, compile and enqueue. It holds only numbers, strings and tuples."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Allocation:
    """`role` is weights (filled once from the block named `key`), activations, image, or flags.

    Flags start as zeros, and a successful run leaves them so. Their first word reports a failed check.
    """

    role: str
    nbytes: int
    key: str = ""
    width: int = 0  # of an image, in texels
    height: int = 0
    half: bool = False


@dataclass(frozen=True)
class Place:
    """Where a tensor lies. `dtype` is the type as stored."""

    allocation: int
    offset: int  # bytes
    dtype: str


@dataclass(frozen=True)
class Binding:
    name: str
    shape: tuple[int, ...]
    dtype: str
    place: Place | None  # None when it is empty, or an input that nothing reads


def vector_widths(scalars: int) -> list[int]:
    """The int vectors that carry this many words. A driver pays for each argument in every launch."""
    whole, rest = divmod(scalars, 16)
    return [16] * whole + [max(1 << (rest - 1).bit_length(), 2)] * (rest > 0)


@dataclass(frozen=True)
class Launch:
    """The kernel's arguments are `memories` (allocations by index), then 32-bit `scalars` in vectors."""

    kernel: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    memories: tuple[int, ...]
    scalars: tuple[int, ...]
    layer: int


@dataclass(frozen=True)
class LayerInfo:
    """What a layer is and how it was scheduled, for reports and error messages."""

    name: str
    kind: str
    nodes: tuple[str, ...]
    ops: tuple[str, ...]
    kernel: str  # the variant, with its parameters
    storage: str  # image or buffer
    note: str  # why the storage or method asked for was not used
    rows: int
    cols: int
    pitch: int
    place: Place
    flops: int
    traffic: int  # bytes, counting each input and the output once
    problem: str  # the key of its tuning; empty when there is nothing to tune


@dataclass(frozen=True)
class Plan:
    mem: str  # image or buffer
    allocations: tuple[Allocation, ...]
    kernels: dict[str, str]  # source by name; a name is a digest of its source, and sources concatenate
    launches: tuple[Launch, ...]
    layers: tuple[LayerInfo, ...]
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    checks: tuple[str, ...]  # the message for each value of the failure flag, counted from one
    live_bytes: int  # the most activation memory in use at once

    def bytes_of(self, *roles: str) -> int:
        return sum(allocation.nbytes for allocation in self.allocations if allocation.role in roles)
