"""A plan: what to allocate, compile and enqueue. It holds only numbers, strings and tuples.

In a plan for a range of shapes, a `Register` stands for each number that depends on them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from clinfer.plan.formulas import Formulas, filled

ALIGNMENT = 128  # a cache line of every device, and a multiple of every vector
OVERREAD = 16  # elements, of four bytes at least, that a vector load may run past the end
LARGEST_SHARED = 2**31  # bytes in an allocation of several tensors, whose bases are 32-bit counts
FIRST_OVERFLOW = 2**30  # the failure flag if the first narrowed layer overflows; one less for the next
GENERIC = "generic_"  # begins the name of each kernel that is the same for every model
STATE = "the cache of keys and values"  # narrowed as a whole


def footprint(nbytes: int, itemsize: int) -> int:
    return -(-(nbytes + OVERREAD * max(itemsize, 4)) // ALIGNMENT) * ALIGNMENT


def part_bytes(largest: int) -> int:
    """What each part but the last holds, of a tensor that exceeds a device's `largest` allocation."""
    return largest // ALIGNMENT * ALIGNMENT - ALIGNMENT


def count_parts(nbytes: int, step: int) -> int:
    """By comparisons, so that a free size is guarded and not pinned."""
    count = 1
    while nbytes > count * step:
        count += 1
    return count


@dataclass(frozen=True)
class Allocation:
    """A slot that the engine fills. `role` is one of these:

    - weights: one constant in one layout, named `key`; `shared` if no input shape can change it.
    - activations or image: scratch memory, which every plan in a run shares.
    - input or output: a device tensor. If it lies in parts, it stands for the first and has the size of all.
    - part: a further one, which comes with the first.
    - state: memory named `slot` that outlives the run, and keeps its content when it grows.
    - flags: zeros, which a successful run leaves so. Their first word reports a failed check.
    """

    role: str
    nbytes: int
    key: str = ""
    width: int = 0  # of an image, in texels
    height: int = 0
    itemsize: int = 4
    shared: bool = False
    slot: str = ""


@dataclass(frozen=True)
class Place:
    """Where a tensor lies. `dtype` is the type as stored."""

    allocation: int
    offset: int  # bytes
    dtype: str
    rest: tuple["Place", ...] = ()  # its further parts, if it exceeds one allocation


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
    """The kernel's arguments are `memories` (allocations by index), then 32-bit `scalars` in vectors.

    The first scalars are the bases of the buffers among `memories`, counted in elements.
    """

    kernel: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    memories: tuple[int, ...]
    scalars: tuple[int, ...]
    layer: int
    texels: tuple[
        tuple[int, str], ...
    ] = ()  # weights that are read as images: which of `memories`, and the type


STAGE_HEAD = 3  # words of a stage before its memories: its body, its work-items and whether it waits


@dataclass(frozen=True)
class Megakernel:
    """One kernel that does the work of the launches from `first` on, each by one of its `bodies`.

    `launch` lacks the table and the `memories` of the stages, which depend on where the weights lie. Its
    scalars end in the number of stages, and then every number of theirs that is free.
    """

    launch: Launch
    first: int
    bodies: tuple[int, ...]
    waits: tuple[bool, ...]  # a stage that does not wait runs beside those before it
    stamps: Place  # the device's clock at the start of each stage, and at the end
    memories: int
    stride: int  # words of the table for each stage


IN_PLACE = "in place"  # the kernel of a Concat whose parts are written where it would put them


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
    live_bytes: int  # the most activation memory in use at once, at the sizes that it was planned for
    formulas: Formulas = Formulas()
    layer_formulas: Formulas = Formulas()  # apart, since no run needs them
    megakernels: tuple[Megakernel, ...] = ()
    defers_megakernels: bool = False  # until it runs again: compiling them takes longer than a run saves
    narrowed: tuple[str, ...] = ()  # the layers that store float32 as halves, and report it if one overflows

    @property
    def can_fail(self) -> bool:
        return bool(self.checks or self.narrowed)

    @property
    def first_kernels(self) -> dict[str, str]:
        """Those that its first run needs."""
        megakernels = () if self.defers_megakernels else self.megakernels
        staged = {
            index
            for megakernel in megakernels
            for index in range(megakernel.first, megakernel.first + len(megakernel.bodies))
        }
        used = {launch.kernel for index, launch in enumerate(self.launches) if index not in staged}
        used |= {megakernel.launch.kernel for megakernel in megakernels}
        return {name: source for name, source in self.kernels.items() if name in used}

    @cached_property
    def tiers(self) -> set[str]:
        return {"generic" if name.startswith(GENERIC) else "final" for name in self.kernels}

    @property
    def megakernel_sources(self) -> dict[str, str]:
        return {x.launch.kernel: self.kernels[x.launch.kernel] for x in self.megakernels}

    def at(self, variables: Sequence[int]) -> "Plan":
        """With numbers for registers. It is for reports: a run fills in only what changed."""
        if not variables:
            return self
        layers = filled(self.layers, self.layer_formulas.evaluate(variables))
        plan = filled(replace(self, layers=()), self.formulas.evaluate(variables))
        return replace(plan, layers=layers, formulas=Formulas(), layer_formulas=Formulas())

    @property
    def working_bytes(self) -> int:
        return self.bytes_of("activations", "image", "input", "output", "flags")

    def bytes_of(self, *roles: str) -> int:
        return sum(allocation.nbytes for allocation in self.allocations if allocation.role in roles)


def weight_bytes(plans: Sequence[Plan]) -> int:
    """Counting once what several plans share."""
    return sum({a.key: a.nbytes for plan in plans for a in plan.allocations if a.key}.values())
