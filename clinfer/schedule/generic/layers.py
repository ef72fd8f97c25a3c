"""Which generic planner takes which layer. Any other layer gets its final kernel."""

from collections.abc import Callable, Collection
from dataclasses import MISSING, fields
from typing import Any

from clinfer.ir import expr as ex
from clinfer.ir.integer import IntegerConv
from clinfer.ir.layers import Attention, Conv, Layer, Map, MatMul, Network, Normalize, Pool, Reduce
from clinfer.ir.matvec import MatVec
from clinfer.ir.moments import Moments
from clinfer.ir.ordered import LastIndex, Prefix, Sort
from clinfer.ir.packed import PackedMatMul
from clinfer.ir.recurrent import Recurrent
from clinfer.ir.separable import SeparableConv
from clinfer.ir.tensor import allocate
from clinfer.ir.tracer import Tracer
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.options import Options
from clinfer.schedule.codegen.context import plan_layer
from clinfer.schedule.generic import maps, products
from clinfer.schedule.generic.context import GenericContext
from clinfer.schedule.generic.kernels import NoGenericKernelError
from clinfer.schedule.generic.recurrent import plan_recurrent
from clinfer.schedule.scheduler import Scheduled, assemble


def _plan_map(layer: Map, context: GenericContext) -> None:
    maps.plan_map(context, layer.expr, layer.output)


def _plan_reduce(layer: Reduce, context: GenericContext) -> None:
    maps.plan_reduction(context, layer.op, layer.term, layer.steps, layer.expr, layer.output)


def _plan_normalize(layer: Normalize, context: GenericContext) -> None:
    rows = layer.output.size // layer.length
    root = maps.with_statistics(context, layer.ops, layer.terms, rows, layer.length, layer.expr)
    maps.plan_map(context, root, layer.output)


def _plan_moments(layer: Moments, context: GenericContext) -> None:
    batch, pixels, _ = layer.x.shape
    grouped = layer.x.viewed((batch, pixels, layer.groups, layer.depth)).move_axis(1, 2)
    x, sums = (
        ex.cast(ex.load(grouped), ex.FLOAT32),
        [allocate((batch * layer.groups, 1), ex.FLOAT32) for _ in range(2)],
    )
    mean = ex.load(sums[0].expand((batch * layer.groups, pixels * layer.depth))) / layer.count
    for term, total in zip((x, ex.power(x - mean, 2)), sums):
        maps.plan_reduction(context, "sum", term, pixels * layer.depth, layer.expr, total.value)
    shape = (batch, 2, layer.groups, layer.depth)
    spread = (ex.load(total.viewed((batch, 1, layer.groups, 1)).expand(shape)) for total in sums)
    maps.plan_map(context, layer.finished(*spread), layer.output)


def _plan_separable(layer: SeparableConv, context: GenericContext) -> None:
    for part in layer.parts:
        products.plan_conv(part, context)


# Each planner, with the members of its layer that it heeds. A layer that sets another is not for it.
_PLANNERS: dict[type[Layer], tuple[Callable[[Any, GenericContext], None], str]] = {
    Map: (_plan_map, ""),
    Reduce: (_plan_reduce, "op term steps"),
    Normalize: (_plan_normalize, "ops terms length"),
    Moments: (_plan_moments, "x groups epsilon"),
    Prefix: (maps.plan_prefix, "op x block"),
    LastIndex: (maps.plan_last_index, "slots"),
    Sort: (maps.plan_sort, "x count descending"),
    Recurrent: (plan_recurrent, "x weights hidden cell parameters lengths updates phase_gates reverse"),
    MatMul: (products.plan_matmul, "a b scale"),
    PackedMatMul: (products.plan_packed, "a weights"),
    MatVec: (products.plan_matvec, "row depth parts ops terms"),
    Conv: (products.plan_conv, "x weight window groups scale"),
    SeparableConv: (_plan_separable, "expansion depthwise projection"),
    IntegerConv: (products.plan_integer_conv, "x x_zero weight weight_zero window groups"),
    Pool: (products.plan_pool, "op x window"),
    Attention: (products.plan_attention, "q k v score span zero_undefined"),
}


def _plan(layer: Layer, context: GenericContext) -> None:
    planner, heeded = _PLANNERS.get(type(layer), (None, ""))
    known, undo = ("output", "expr", "origins", *heeded.split()), context.checkpoint()
    others = (member for member in fields(layer) if member.name not in known)
    if planner and all(x.default is not MISSING and getattr(layer, x.name) is x.default for x in others):
        try:
            return planner(layer, context)
        except NoGenericKernelError:
            undo()
    plan_layer(layer, context)


def schedule_generic(
    network: Network,
    device: DeviceInfo,
    options: Options,
    tracer: Tracer | None = None,
    widened: Collection[str] = (),
) -> Scheduled:
    """As `schedule` does, and with the same state slots."""
    context = GenericContext(network, device, options, widened)
    groups = ([layer] for layer in network.layers)
    return assemble(network, context, tracer, groups, lambda layers: _plan(layers[0], context))
