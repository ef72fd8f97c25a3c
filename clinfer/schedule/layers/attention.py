"""Plans Attention layers."""

from dataclasses import dataclass
from functools import partial
from math import gcd

from clinfer.ir.expr import FLOAT32
from clinfer.ir.extent import divides, greatest, is_free, least, same
from clinfer.ir.layers import Attention
from clinfer.ir.tensor import Tensor, ceil_div
from clinfer.plan.capabilities import MATRIX_UNITS
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.expression import use_vector_math, write_expression
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.codegen.lanes import Space
from clinfer.schedule.matmul_choice import HALF_SUMS
from clinfer.schedule.precision import LONGEST_SUM
from clinfer.schedule.variants import ANY_STRETCH, Variant

_few = partial(Variant, work="Attention", sample="few queries", serves="Up to three queries")
ROW = _few("attention_row", rank=0, on="cpu", stage_in=ANY_STRETCH)
SPLIT = _few("attention_split", rank=1, on="gpu", stage_in=("decoding",))
JOIN = Variant("attention_join", "Attention", "Joins the parts of `attention_split`", "", on="gpu")
_many = partial(Variant, work="Attention", sample="attention", serves="Any number")
PANEL = _many("attention_panel", rank=3, on="cpu", stage_in=("layers",))
TENSOR = _many("attention_tensor", rank=4, needs=("tensor_cores",), takes_images=False, stage_in=("layers",))
MATRIX = _many(
    "attention_matrix", rank=4, needs=("matrix_units",), serves="Any number, in halves", takes_floats=False
)
TILED = _many("attention_tiled", rank=5, needs=("local",), serves="Any number, where local memory is fast")
REGISTER = _many("attention_register", rank=TILED.rank)  # either may stand in for the other
_FEW_QUERIES = 3
_MOST_CPU_HEADS = 32
_LEAST_CPU_SCORES = 1024  # that are worth waking another core for
_MOST_SPLITS = 32
_TURNS_OF_A_SPLIT = 3  # through its loop, for a group of `attention_split`
_MATRIX_BANDS = 4  # sub-groups in a group of `attention_matrix`
_SPLIT_BANDS = 8  # partial results of one group


def _sharing(layer: Attention, tensor: Tensor) -> int:
    """How many heads of the queries read each head of `tensor`."""
    heads = layer.q.shape[1]
    if is_free(heads) and same(heads, tensor.shape[1]):
        return 1
    return int(heads // tensor.shape[1] if tensor.strides[1] or tensor is layer.q else heads)


def _common_sharing(layer: Attention) -> int:
    return gcd(_sharing(layer, layer.k), _sharing(layer, layer.v))


def _largest_divisor(number: int, most: int) -> int:
    return max(count for count in range(1, max(most, 1) + 1) if number % count == 0)


def _start(
    layer: Attention, context: Context, template: str, score_lanes: int, lanes: int, along: str = "query"
) -> KernelBuilder:
    batch, heads, queries, size = layer.q.shape
    keys = layer.k.shape[2]
    builder = context.start_kernel(template, "attention_operands")
    builder.define(HEAD_SIZE=size, VALUE_SIZE=layer.v.shape[3], ZERO_UNDEFINED=layer.zero_undefined)
    builder.sizes(heads=heads, queries=queries, keys=keys)
    for name, tensor in (("q", layer.q), ("k", layer.k), ("v", layer.v)):
        strides = zip(("batch", "head", "token"), tensor.strides)
        builder.sizes(
            **{f"{name}_offset": tensor.offset}, **{f"{name}_{axis}_stride": s for axis, s in strides}
        )
        storage = context.storage(tensor.value)
        builder.reader(name.upper(), storage, lanes)
        if storage.dtype.kind == "i":  # an 8-bit cache, which only a single query reads as it is
            load = f"LOAD_{name.upper()}(at)"
            builder.macros[load] = f"convert_float{lanes}({builder.macros[load]})"
        builder.define(**{f"{name}_sharing": _sharing(layer, tensor)})
        if along == "key":
            hint = (
                ""
                if not builder.has_pointer(storage)
                else f"PREFETCH({builder.access(storage).name} + (at) + {lanes} * step)"
            )
            builder.macros[f"PREFETCH_{name.upper()}(at, vectors)"] = (
                f"UNROLL for (int step = 0; step < (vectors); step++) {hint}"
            )
    builder.define(SPANNED=bool(layer.span))
    for name, end in zip(("first_key", "key_end"), layer.span):
        write_expression(
            context, builder, name, end, Space({"head": batch * heads, "query": queries}, "query", 1)
        )
    coordinates = {"head": batch * heads, "query": queries, "key": keys}
    space = Space(coordinates, along, score_lanes, starts_anywhere=along == "key")
    write_expression(context, builder, "score", layer.score, space, FLOAT32)
    if score_lanes > 1:
        write_expression(context, builder, "one_score", layer.score, Space(coordinates, along, 1), FLOAT32)
    builder.macros["ONE_SCORE(head, query, key, product)"] = (
        f"{'one_score' if score_lanes > 1 else 'score'}(ARGUMENTS, head, query, key, product)"
    )
    write_epilogue(context, builder, layer, layer.v.shape[3], lanes)
    return builder


def _has_few_queries(layer: Attention) -> bool:
    _, heads, queries, _ = layer.q.shape
    return not is_free(queries, heads) and queries <= _FEW_QUERIES


def _cpu_lanes(layer: Attention) -> int:
    return 4 if layer.q.shape[3] % 16 or layer.v.shape[3] % 16 else 16


def _tensor_local_bytes(size: int) -> int:
    return 512 * size + 4096


def _fits_tensor_cores(layer: Attention, context: Context) -> bool:
    operands, size = (layer.q, layer.k, layer.v), layer.q.shape[3]
    if (
        size != layer.v.shape[3]
        or size % 16
        or size > 128
        or _tensor_local_bytes(size) > context.device.capabilities.large_local_memory
        or context.device.max_work_group < 128
    ):
        return False
    types = {context.storage(tensor.value).dtype for tensor in operands}
    steps = [step for tensor in operands for step in (tensor.offset, *tensor.strides[:3])]
    return len(types) == 1 and all(divides(16, step * dtype.itemsize) for step in steps for dtype in types)


def _fits_local_memory(layer: Attention, context: Context) -> bool:
    device, pitch = context.device, max(layer.q.shape[3], layer.v.shape[3]) // 4 | 1
    needed = 32 * 16 * (2 * pitch + 9 + 2)  # queries, keys or values, weights, shares
    is_wanted = device.capabilities.fast_local or not context.allows(REGISTER)
    return is_wanted and needed <= device.local_memory and device.max_work_group >= 64


@ROW.plans(Attention, when=lambda layer, _: _has_few_queries(layer) and _cpu_lanes(layer) == 16)
def _plan_row(layer: Attention, context: Context) -> None:
    (batch, heads, queries, _), keys = layer.q.shape, layer.k.shape[2]
    together = _largest_divisor(heads, _MOST_CPU_HEADS)
    tasks = batch * (heads // together) * queries
    most = ceil_div(context.device.cores, tasks)
    splits = least(ceil_div(keys * together, _LEAST_CPU_SCORES), most)
    builder = _start(layer, context, "attention_row", 16, 16, "key")
    use_vector_math(builder, 16)
    builder.define(SHORT_VECTORS=context.device.vector_width < 8)
    in_registers = (64 if context.device.has_neon else context.device.vector_width**2) // layer.v.shape[3]
    builder.define(
        HEADS=together, SHARING=_largest_divisor(gcd(_common_sharing(layer), together), in_registers)
    )
    partial = context.scratch(FLOAT32, tasks * most * together * (layer.v.shape[3] + 16))
    builder.pointer("PARTIAL", partial, writes=True)  # for the last of a task's splits to join
    builder.pointer("COUNTER", context.counters(tasks), writes=True)
    builder.sizes(splits=splits)
    builder.grid(tasks * splits, 1)


@dataclass(frozen=True)
class _SplitShape:
    """See `attention_split.cl`."""

    team: int
    group_size: int
    heads: int
    at_once: int


def _split_shape(layer: Attention, context: Context) -> _SplitShape | None:
    device, (batch, heads, queries, size), value_size = context.device, layer.q.shape, layer.v.shape[3]
    team = 8 if (widest := max(size, value_size)) <= 64 else 16 if widest <= 128 else 32
    band, is_roomy = max(team, device.capabilities.subgroup_width), device.traits.registers >= 128
    # More heads to a group read the keys less often, but leave fewer groups.
    most_heads = context.typical(batch) * heads * queries * _MOST_SPLITS // (2 * device.cores)
    together = _largest_divisor(_common_sharing(layer), min(most_heads, 2 if is_roomy else 1))
    at_once = 1 if not is_roomy else 2 if together > 1 or context.stage_group_size else 4
    local_bytes = (
        context.staging.local_bytes if context.staging and context.stage_group_size else device.local_memory
    )
    bands = min(local_bytes, device.local_memory) // (4 * together * (value_size + 4 + at_once * band) + 4)
    wanted = max(context.stage_group_size, _SPLIT_BANDS * band)
    group_size = context.group_size(max(min(wanted, bands * band), 1))
    return _SplitShape(team, group_size, together, at_once) if group_size >= band else None


def _splits(shape: _SplitShape, tasks: int, keys: int, cores: int, joins: bool) -> tuple[int, int]:
    """How many groups share a task's keys, and the most that do at any length."""
    most = least(greatest(max(512 // shape.group_size, 1) * cores // tasks, 1), _MOST_SPLITS)
    splits = keys // min(_TURNS_OF_A_SPLIT * shape.at_once * shape.group_size // shape.team, 192)
    if not joins:  # fewer than three would save less than the second launch costs
        splits *= least(splits // 3, 1)
    return least(greatest(splits, 1), most), most


@SPLIT.plans(Attention, when=lambda layer, context: _has_few_queries(layer) and _split_shape(layer, context))
def _plan_split(layer: Attention, context: Context) -> None:
    (batch, heads, queries, _), keys, value_size = layer.q.shape, layer.k.shape[2], layer.v.shape[3]
    shape, device = _split_shape(layer, context), context.device
    assert shape
    joins = device.capabilities.groups_meet and device.capabilities.ptx >= 80
    tasks = batch * (heads // shape.heads) * queries
    splits, most = _splits(shape, tasks, keys, device.cores, joins)
    partial = context.scratch(FLOAT32, tasks * most * shape.heads * (value_size + 4))

    def start(template: str) -> KernelBuilder:
        builder = _start(layer, context, template, 1, 4, "key")
        builder.includes.append("attention_parts")
        builder.define(HEADS=shape.heads)
        builder.pointer("PARTIAL", partial, writes=template == SPLIT.name)
        builder.sizes(splits=splits)
        return builder

    builder = start(SPLIT.name)
    builder.use_subgroups(shape.group_size)
    _read_halves(layer, context, builder)
    builder.define(HOLDS_HALVES=all(context.storage(x.value).is_half for x in (layer.k, layer.v)))
    builder.define(TEAM=shape.team, AT_ONCE=shape.at_once, JOINS=joins)
    builder.grid(tasks * splits, shape.group_size)
    if joins:
        builder.use_header("tensor_cores")
        builder.pointer("COUNTER", context.counters(tasks), writes=True)
    elif is_free(splits) or splits > 1:
        builder, group_size = start(JOIN.name), context.group_size(64)
        builder.sizes(tasks=tasks)
        builder.can_be_cut = False  # it may have no groups
        builder.grid(
            ceil_div(tasks * shape.heads * value_size // 4, group_size) * least(splits - 1, 1), group_size
        )


@PANEL.plans(Attention)
def _plan_panel(layer: Attention, context: Context) -> None:
    batch, heads, queries, _ = layer.q.shape
    vectors = 1 if context.typical(queries) <= 16 else 4
    builder = _start(layer, context, "attention_panel", 16, _cpu_lanes(layer))
    use_vector_math(builder, 16)
    at_once, room = vectors if context.device.vector_width >= 16 else 1, context.device.tile_vectors
    builder.define(VECTORS=vectors, AT_ONCE=at_once, TILE=min(room // 2 * 2, 6) if at_once == 1 else 4)
    builder.grid(batch * heads * ceil_div(queries, 16 * vectors), 1)


@TENSOR.plans(Attention, when=_fits_tensor_cores)
def _plan_tensor(layer: Attention, context: Context) -> None:
    batch, heads, queries, size = layer.q.shape
    builder = _start(layer, context, "attention_tensor", 1, 4)
    builder.use_header("tensor_cores")
    half = context.storage(layer.q.value).is_half
    builder.define(HALF=half, BLOCK=64 if half else 32)
    builder.local_bytes = _tensor_local_bytes(size)
    for name, tensor in (("Q", layer.q), ("K", layer.k), ("V", layer.v)):
        builder.pointer(name, context.storage(tensor.value))
    builder.grid(batch * heads * ceil_div(queries, 64), 128)


def _is_in_halves(layer: Attention, context: Context) -> bool:
    return context.wants_half(layer) and all(
        context.storage(x.value).is_half for x in (layer.q, layer.k, layer.v)
    )


def _read_halves(layer: Attention, context: Context, builder: KernelBuilder) -> None:
    """Define `HALVES_OF_Q(at)` and its kin: the bits of four."""
    for name, tensor in zip("QKV", (layer.q, layer.k, layer.v)):
        storage, bits = context.storage(tensor.value), f"bits_of_halves(LOAD_{name}(at))"
        if not storage.is_image:
            bits = f"(*(__global const uint2 *)({builder.access(storage).address('at')}))"
        builder.macros[f"HALVES_OF_{name}(at)"] = bits


def _fits_matrix_units(layer: Attention, context: Context) -> bool:
    device, size, value_size = context.device, layer.q.shape[3], layer.v.shape[3]
    lanes, rows = MATRIX_UNITS[device.capabilities.matrix]
    words = _MATRIX_BANDS * rows * (size // 2 + 28) + 18 * size + 16 * (value_size + 4)
    return (
        _is_in_halves(layer, context)
        and size % 16 == value_size % 16 == 0
        and (value_size + 32) * rows // lanes + 32 <= device.traits.registers
        and value_size <= 128
        and 4 * words <= device.local_memory
        and _MATRIX_BANDS * lanes <= device.max_work_group
    )


@MATRIX.plans(Attention, when=_fits_matrix_units)
def _plan_matrix(layer: Attention, context: Context) -> None:
    (batch, heads, queries, _), unit = layer.q.shape, MATRIX_UNITS[context.device.capabilities.matrix]
    builder = _start(layer, context, MATRIX.name, 1, 4)
    builder.use_matrix_units()
    _read_halves(layer, context, builder)
    builder.grid(batch * heads * ceil_div(queries, _MATRIX_BANDS * unit.rows), _MATRIX_BANDS * unit.lanes)


@TILED.plans(Attention, when=_fits_local_memory)
def _plan_tiled(layer: Attention, context: Context) -> None:
    (batch, heads, queries, _), device = layer.q.shape, context.device
    groups = batch * heads * ceil_div(queries, 32)
    # With few groups, more work-items in each hide the waits.
    most = 2 if context.typical(groups) < 4 * device.cores else 4
    item_queries = max(min(most, device.traits.item_queries), ceil_div(8 * 32, device.max_work_group))
    item_queries += item_queries == 3
    builder = _start(layer, context, "attention_tiled", 1, 4)
    builder.define(ITEM_QUERIES=item_queries, LONG_SUMS=layer.k.shape[2] > LONGEST_SUM)
    builder.define(HALF_SUMS=(is_half := _is_in_halves(layer, context) and context.allows(HALF_SUMS)))
    if is_half:
        builder.use_header(HALF_SUMS.name)
        _read_halves(layer, context, builder)
        context.report.kernel += " half"
    builder.grid(groups, 8 * 32 // item_queries)


@REGISTER.plans(Attention)
def _plan_register(layer: Attention, context: Context) -> None:
    (batch, heads, queries, _), device = layer.q.shape, context.device
    group_size = context.group_size(min(128, device.local_memory // 16))
    leaves_cores_idle = context.typical(batch * heads * queries) < 128 * device.cores
    team = min(8, group_size) if leaves_cores_idle or layer.k.shape[2] > LONGEST_SUM else 1
    builder = _start(layer, context, "attention_register", 1, 4)
    quads, registers = layer.v.shape[3] // 4, device.traits.registers
    is_whole = device.is_cpu or layer.q.shape[3] + 4 * quads + 32 <= registers
    slices = 1 if is_whole else quads // _largest_divisor(quads, registers // 12)
    builder.define(TEAM=team, SLICES=slices, KEEPS_QUERY=is_whole)
    builder.grid(batch * heads * ceil_div(queries, group_size // team) * slices, group_size)
