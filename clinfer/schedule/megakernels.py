"""Joins stretches of short launches into resident kernels; `cl/megakernel/chain.cl` says how they run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from clinfer.ir.expr import INT32
from clinfer.ir.extent import is_free, plain
from clinfer.plan.plan import LARGEST_SHARED, STAGE_HEAD, Launch, Megakernel
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.memory import Lifetimes, MemoryMap
from clinfer.schedule.staging import Staging
from clinfer.schedule.storage import Storage

_MOST_WAVES = 2  # in decoding on a GPU, a larger launch hides its groups' waits better alone
_WEIGHT_BLOCKS = 8  # beyond those that their size needs
_MOST_WORDS = 128
_MOST_BODIES = 32  # in one kernel, which one process compiles
_MOST_ARGUMENT_BYTES = 4096
_OWN_ARGUMENT_BYTES = 128  # four memories, their bases, and the rounding of the numbers to whole vectors
_STALLED = "the device stalled: work-groups waited for each other in vain"


def _words(builder: KernelBuilder) -> int:
    return STAGE_HEAD + 2 * len(builder.accesses) + len(builder.scalars)


def _free_numbers(launches: Sequence[Launch]) -> list[int]:
    numbers = (plain(n) for launch in launches for n in (*launch.global_size, *launch.scalars) if is_free(n))
    return list({id(number): number for number in numbers}.values())


class Megakernels:
    """Make it once all launches are known. It reserves what its megakernels need, before memory is placed."""

    def __init__(self, context: Context, staging: Staging) -> None:
        self._context, self._staging = context, staging
        self._stretches, start = list[range](), 0
        for is_staged, run in groupby(context.builders, self._can_be_stage):
            count = len(list(run))
            self._stretches += [range(start, start + count)] * (is_staged and count >= staging.fewest_stages)
            start += count
        self._phases = {
            index: phase for x in self._stretches for phase in self._phases_of(x) for index in phase
        }
        self._counters = Storage("flags", INT32, 64 + 32 * staging.groups * context.device.is_cpu)
        self._stamps = context.scratch(INT32, 2 * len(context.builders))
        self._stall_code = context.check_code(_STALLED) if self._stretches else 0

    def _can_be_stage(self, builder: KernelBuilder) -> bool:
        staging = self._staging
        if not builder.can_be_stage or builder.template not in staging.templates:
            return False
        if builder.group_size != staging.group_size or builder.local_bytes > staging.local_bytes:
            return False
        if builder.device.is_cpu:
            return True
        is_long = (
            staging.is_decoding
            and not is_free(builder.groups)
            and builder.groups > _MOST_WAVES * staging.groups
        )
        return not is_long and _words(builder) <= _MOST_WORDS

    def _phases_of(self, stretch: range) -> Iterator[range]:
        """Runs of launches of which none writes what another uses."""
        start, used, written = stretch.start, set[object](), set[object]()
        for index in stretch:
            accesses = [
                (storage.key if storage.role == "state" else storage, writes)
                for storage, writes in self._context.builders[index].accesses
                if storage is not self._context.failure_flag
            ]
            if any(place in (used if writes else written) for place, writes in accesses):
                yield range(start, index)
                start, used, written = index, set(), set()
            used.update(place for place, _ in accesses)
            written.update(place for place, writes in accesses if writes)
        yield range(start, stretch.stop)

    def widen(self, lifetimes: Lifetimes) -> Lifetimes:
        """To whole phases, whose stages run at once; and with the megakernels' own memory."""
        if not self._stretches:
            return lifetimes
        phases = self._phases
        widened = {
            storage: (phases.get(born, [born])[0], phases.get(dies, [dies])[-1])
            for storage, (born, dies) in lifetimes.items()
        }
        return widened | {self._counters: (0, 0), self._stamps: (0, len(self._context.builders) - 1)}

    def _kernel(self, builders: Sequence[KernelBuilder], memories: int, numbers: int) -> KernelBuilder:
        """Its memories are the counters, the flags, the stamps, the table, and then those of the stages."""
        builder = KernelBuilder("chain", self._context.device, headers=["common", "stages"])
        for name in ("COUNTER", "FLAGS", "STAMP", "TABLE"):
            builder.pointer(name, Storage("flags", INT32, 1), writes=name != "TABLE")
        builder.whole_buffers = memories
        builder.sizes(stages=len(builders), **{f"number{index}": 0 for index in range(numbers)})
        builder.define(MEMORIES=", ".join(f"(ulong)whole{index}" for index in range(memories)))
        builder.define(NUMBERS=", ".join(f"number{index}" for index in range(numbers)))
        builder.define(MEMORY_COUNT=memories, NUMBER_COUNT=numbers)
        builder.define(STRIDE=max(map(_words, builders)), STALLED=self._stall_code)
        builder.grid(self._staging.groups, self._staging.group_size)
        return builder

    def _pieces(
        self, launches: Sequence[Launch], memory: MemoryMap, most_memories: int, most_numbers: int
    ) -> Iterator[range]:
        """Of the stretches, within what a kernel's arguments can hold. Weights do not count as memories."""
        for stretch in self._stretches:
            start, limits = stretch.start, (most_memories, most_numbers, _MOST_BODIES)
            used: Sequence[set[object]] = (set(), set(), set())
            for index, launch in enumerate(launches[stretch.start : stretch.stop], stretch.start):
                memories = {at for at in launch.memories if not memory.allocations[at].key}
                own: Sequence[set[object]] = (
                    {*memories},
                    {*map(id, _free_numbers([launch]))},
                    {launch.kernel},
                )
                used = [earlier | new for earlier, new in zip(used, own)]
                if any(len(items) > limit for items, limit in zip(used, limits)):
                    yield range(start, index)
                    start, used = index, own
            yield range(start, stretch.stop)

    def made(self, launches: Sequence[Launch], memory: MemoryMap) -> Iterator[tuple[Megakernel, str]]:
        """Each with its kernel's source. All take as many memories, so that like ones share a kernel."""
        device, weights = self._context.device, [x.nbytes for x in memory.allocations if x.key]
        blocks = _WEIGHT_BLOCKS + 2 * sum(weights) // min(device.max_allocation, LARGEST_SHARED)
        room = min(device.max_parameters, _MOST_ARGUMENT_BYTES) - _OWN_ARGUMENT_BYTES
        memories = min(len(memory.allocations) - len(weights) + blocks, room * 3 // 4 // 8)
        for piece in self._pieces(launches, memory, memories - blocks, (room - 8 * memories) // 4):
            if len(piece) >= self._staging.fewest_stages:
                yield self._megakernel(piece, launches[piece.start : piece.stop], memory, memories)

    def _megakernel(
        self, piece: range, staged: Sequence[Launch], memory: MemoryMap, memories: int
    ) -> tuple[Megakernel, str]:
        builders, numbers = self._context.builders[piece.start : piece.stop], _free_numbers(staged) or [0]
        builder = self._kernel(builders, memories, len(numbers))
        alike = {launch.kernel: stage for launch, stage in zip(staged, builders)}
        bodies = {kernel: stage.stage_source() for kernel, stage in alike.items()}
        names = [name for name, _ in bodies.values()]
        calls = "".join(f"case {index}: {name}(stage, shared); break; " for index, name in enumerate(names))
        builder.macros["RUN_BODY(body, stage, shared)"] = f"switch (body) {{ {calls}}}"
        builder.define(
            SHARED_MEMBERS=" ".join(f"Shared_{name.rpartition('_')[2]} of_{name};" for name in names)
        )
        name, source = builder.source()
        counters, flags, stamps = (
            memory.places[x] for x in (self._counters, self._context.failure_flag, self._stamps)
        )
        stamps = replace(stamps, offset=stamps.offset + 8 * piece.start)
        launch = Launch(
            kernel=name,
            global_size=(builder.groups * builder.group_size,),
            local_size=(builder.group_size,),
            memories=tuple(place.allocation for place in (counters, flags, stamps)),
            scalars=(*(place.offset // 4 for place in (counters, flags, stamps)), len(staged), *numbers),
            layer=staged[0].layer,
        )
        megakernel = Megakernel(
            launch=launch,
            first=piece.start,
            bodies=tuple(list(bodies).index(stage.kernel) for stage in staged),
            waits=tuple(self._phases[index].start == index for index in piece),
            stamps=stamps,
            memories=memories,
            stride=int(builder.macros["STRIDE"]),
        )
        return megakernel, "".join(text for _, text in bodies.values()) + source
