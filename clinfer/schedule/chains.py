"""Joins the short launches of a decoding step into one resident kernel; `cl/chain.cl` says how."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from clinfer.ir.extent import is_free, plain
from clinfer.plan.plan import CHAIN_HEAD, LARGEST_SHARED, Chain, Launch
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.memory import MemoryMap
from clinfer.schedule.storage import Storage

_ON_CPU = ("map", "matvec_panel", "attention_row", "reduce_rows")
_ON_GPU = ("map", "matvec_tiled", "attention_split", "reduce_rows")
_FEWEST_STAGES = 3
_MOST_WAVES = 2  # on a GPU, a larger launch hides its groups' waits better alone
_WEIGHT_BLOCKS = 8  # beyond those that their size needs
_MOST_WORDS = 128
_MOST_NUMBERS = 45
_OWN_ARGUMENT_BYTES = 256  # three memories, their bases, and the numbers
_STALLED = "the device stalled: work-groups waited for each other in vain"


def _can_be_stage(builder: KernelBuilder, context: Context) -> bool:
    device = context.device
    if builder.group_size != context.chain_group_size or any(s.is_image for s, _ in builder.accesses):
        return False
    if device.is_cpu:
        return builder.template in _ON_CPU
    is_short = is_free(builder.groups) or builder.groups <= _MOST_WAVES * device.compute_units
    return builder.template in _ON_GPU and is_short and _words(builder) <= _MOST_WORDS


def _words(builder: KernelBuilder) -> int:
    return CHAIN_HEAD + 2 * len(builder.accesses) + len(builder.scalars)


def find_stretches(context: Context) -> list[range]:
    """Of the launches so far. It reserves what their chains need, so it precedes the placing of memory."""
    stretches, start = [], 0
    for is_staged, run in groupby(context.builders, lambda builder: _can_be_stage(builder, context)):
        count = len(list(run))
        stretches += [range(start, start + count)] * (is_staged and count >= _FEWEST_STAGES)
        start += count
    if stretches:
        context.check_code(_STALLED)
    return stretches


def _free_numbers(launches: Sequence[Launch]) -> list[int]:
    numbers = (plain(n) for launch in launches for n in (*launch.global_size, *launch.scalars) if is_free(n))
    return list({id(number): number for number in numbers}.values())


def _kernel(
    context: Context, builders: Sequence[KernelBuilder], memories: int, numbers: int
) -> KernelBuilder:
    """Its memories are the counters, the flags, the table, and then those of the stages."""
    builder = KernelBuilder("chain", context.device, headers=["common", "stages"])
    int32 = context.failure_flag.dtype
    for name in ("COUNTER", "FLAGS", "TABLE"):
        builder.pointer(name, Storage("flags", int32, 1), writes=name != "TABLE")
    builder.whole_buffers = memories
    builder.sizes(stages=len(builders), **{f"number{index}": 0 for index in range(numbers)})
    builder.define(
        MEMORIES=", ".join(f"(ulong)whole{index}" for index in range(memories)), MEMORY_COUNT=memories
    )
    builder.define(NUMBERS=", ".join(f"number{index}" for index in range(numbers)), NUMBER_COUNT=numbers)
    builder.define(STRIDE=max(map(_words, builders)), STALLED=context.check_code(_STALLED))
    builder.grid(context.device.compute_units, builders[0].group_size)
    return builder


def _pieces(stretch: range, launches: Sequence[Launch], memory: MemoryMap, most: int) -> Iterator[range]:
    """Each uses at most `most` memories besides the weights."""
    start, used = stretch.start, set[int]()
    for index in stretch:
        own = {at for at in launches[index].memories if not memory.allocations[at].key}
        if len(used | own) > most and used:
            yield range(start, index)
            start, used = index, set()
        used |= own
    yield range(start, stretch.stop)


def make_chains(
    context: Context, stretches: Sequence[range], launches: Sequence[Launch], memory: MemoryMap
) -> Iterator[tuple[Chain, str]]:
    """Each with its kernel's source. All take as many memories, so that like ones share a kernel."""
    device, weights = context.device, [x.nbytes for x in memory.allocations if x.key]
    blocks = _WEIGHT_BLOCKS + 2 * sum(weights) // min(device.max_allocation, LARGEST_SHARED)
    room = (min(device.max_parameters, 2048) - _OWN_ARGUMENT_BYTES) // 8
    memories = min(len(memory.allocations) - len(weights) + blocks, room)
    for piece in (x for stretch in stretches for x in _pieces(stretch, launches, memory, memories - blocks)):
        builders, staged = context.builders[piece.start : piece.stop], launches[piece.start : piece.stop]
        numbers = _free_numbers(staged) or [0]
        if len(piece) < _FEWEST_STAGES or len(numbers) > _MOST_NUMBERS:
            continue
        builder, sources = (
            _kernel(context, builders, memories, len(numbers)),
            [x.stage_source() for x in builders],
        )
        bodies = dict(sources)
        calls = "".join(f"case {index}: {name}(stage, shared); break; " for index, name in enumerate(bodies))
        builder.macros["RUN_BODY(body, stage, shared)"] = f"switch (body) {{ {calls}}}"
        builder.define(
            SHARED_MEMBERS=" ".join(f"Shared_{name.rpartition('_')[2]} of_{name};" for name in bodies)
        )
        name, source = builder.source()
        counters, flags = memory.places[context.chain_counters], memory.places[context.failure_flag]
        launch = Launch(
            kernel=name,
            global_size=(builder.groups * builder.group_size,),
            local_size=(builder.group_size,),
            memories=(counters.allocation, flags.allocation),
            scalars=(counters.offset // 4, flags.offset // 4, len(staged), *numbers),
            layer=staged[0].layer,
        )
        order = tuple(list(bodies).index(body) for body, _ in sources)
        yield (
            Chain(launch, piece.start, order, memories, int(builder.macros["STRIDE"])),
            "".join(bodies.values()) + source,
        )
