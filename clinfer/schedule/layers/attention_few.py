"""Plans Attention layers with very few queries, as in decoding."""

from dataclasses import dataclass
from functools import partial
from math import gcd

from clinfer.ir.expr import FLOAT32
from clinfer.ir.extent import greatest, is_free, least
from clinfer.ir.layers import Attention
from clinfer.ir.tensor import ceil_div
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.expression import use_vector_math
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.layers.attention_operands import (
    common_sharing,
    cpu_lanes,
    largest_divisor,
    read_halves,
    start_attention,
)
from clinfer.schedule.variants import ANY_STRETCH, Variant

_few = partial(Variant, work="Attention", sample="few queries", serves="Up to three queries")
ROW = _few("attention_row", rank=0, on="cpu", stage_in=ANY_STRETCH)
SPLIT = _few("attention_split", rank=1, on="gpu", stage_in=("decoding",))
JOIN = Variant("attention_join", "Attention", "Joins the parts of `attention_split`", "", on="gpu")
_FEW_QUERIES = 3
_MOST_CPU_HEADS = 32
_LEAST_CPU_SCORES = 1024  # that are worth waking another core for
_MOST_SPLITS = 32
_MANY_TEXTS = 16
_TURNS_OF_A_SPLIT = 3  # through its loop, for a group of `attention_split`
_SPLIT_BANDS = 8  # partial results of one group


def _has_few_queries(layer: Attention) -> bool:
    _, heads, queries, _ = layer.q.shape
    return not is_free(queries, heads) and queries <= _FEW_QUERIES


@ROW.plans(Attention, when=lambda layer, _: _has_few_queries(layer) and cpu_lanes(layer) == 16)
def _plan_row(layer: Attention, context: Context) -> None:
    (batch, heads, queries, _), keys = layer.q.shape, layer.k.shape[2]
    together = largest_divisor(heads, _MOST_CPU_HEADS)
    tasks = batch * (heads // together) * queries
    most = ceil_div(context.device.cores, tasks)
    splits = least(ceil_div(keys * together, _LEAST_CPU_SCORES), most)
    builder = start_attention(layer, context, "attention_row", 16, 16, "key")
    use_vector_math(builder, 16)
    builder.define(SHORT_VECTORS=context.device.vector_width < 8)
    in_registers = (64 if context.device.has_neon else context.device.vector_width**2) // layer.v.shape[3]
    builder.define(
        HEADS=together, SHARING=largest_divisor(gcd(common_sharing(layer), together), in_registers)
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
    band, family = max(team, width := device.capabilities.subgroup_width), device.traits
    is_roomy = family.registers >= 128 and not (family.divides_registers and width > family.least_subgroup)
    # More heads to a group read the keys less often, but leave fewer groups.
    most_heads = context.typical(batch) * heads * queries * _MOST_SPLITS // (2 * device.cores)
    wanted_heads = 1 if not is_roomy else 4 if context.typical(batch) >= _MANY_TEXTS else 2
    together = largest_divisor(common_sharing(layer), min(most_heads, wanted_heads))
    at_once = 1 if not is_roomy or together > 2 else 2 if together > 1 or context.stage_group_size else 4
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
        builder = start_attention(layer, context, template, 1, 4, "key")
        builder.includes.append("attention_parts")
        builder.define(HEADS=shape.heads)
        builder.pointer("PARTIAL", partial, writes=template == SPLIT.name)
        builder.sizes(splits=splits)
        return builder

    builder = start(SPLIT.name)
    builder.use_subgroups(shape.group_size)
    read_halves(layer, context, builder)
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
