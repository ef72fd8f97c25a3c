"""Turns a layer list into a plan for a described device."""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import clinfer.schedule.layers
from clinfer.errors import UnsupportedError
from clinfer.ir.layers import Layer, Network
from clinfer.ir.tensor import Array, Tensor
from clinfer.ir.tracer import Tracer
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.options import Options
from clinfer.plan.plan import IN_PLACE, Binding, Launch, LayerInfo, Plan
from clinfer.schedule.blocks import Blocks
from clinfer.schedule.codegen.context import Context, Report, Tuning
from clinfer.schedule.codegen.kernel_builder import AS_TEXELS, KernelBuilder
from clinfer.schedule.formulas import with_registers
from clinfer.schedule.layers.elementwise import plan_maps
from clinfer.schedule.layers.side_by_side import sharing_launches
from clinfer.schedule.matmul_choice import Problem
from clinfer.schedule.megakernels import Megakernels
from clinfer.schedule.memory import MemoryMap, live_bytes, place
from clinfer.schedule.oversized import plan_within_limit
from clinfer.schedule.storage import Storage
from clinfer.schedule.variants import VARIANTS as VARIANTS  # whole, once this module is imported
from clinfer.schedule.watchdog import FLOPS_OF_A_BYTE, cut_by_groups

# Importing a module registers its variants and their planners.
for _module in pkgutil.iter_modules(clinfer.schedule.layers.__path__):
    importlib.import_module(f"clinfer.schedule.layers.{_module.name}")


@dataclass(frozen=True)
class Scheduled:
    plan: Plan
    contents: dict[str, Callable[[], Array]]  # makes each weight, by key
    problems: dict[str, Problem]  # what can be tuned, by key


def _lifetimes(context: Context) -> dict[Storage, tuple[int, int]]:
    # The failure flag comes first, so that it is the first word of its allocation.
    lifetimes = {context.failure_flag: (0, 0)} if context.uses_flags else {}
    for index, builder in enumerate(context.builders):
        for storage, _ in builder.accesses:
            lifetimes[storage] = (lifetimes.get(storage, (index, index))[0], index)
    return lifetimes


def _launch(builder: KernelBuilder, kernel: str, layer: int, memory: MemoryMap) -> Launch:
    storages = [storage for storage, _ in builder.accesses]
    bases = [memory.places[s].offset // s.dtype.itemsize for s in storages if not s.is_image]
    return Launch(
        kernel=kernel,
        global_size=(builder.groups * builder.group_size,),
        local_size=(builder.group_size,),
        memories=tuple(memory.places[storage].allocation for storage in storages),
        scalars=(*bases, *builder.scalars.values()),
        layer=layer,
        texels=tuple(
            (at, s.dtype.name) for at, (s, writes) in enumerate(builder.accesses) if writes is AS_TEXELS
        ),
    )


def _traffic(layer: Layer, builders: Sequence[KernelBuilder], context: Context) -> int:
    """Of a block, only the layer's own columns count."""
    housed = [(context.storage(x), x.size) for x in (layer.output, *layer.sources()) if x in context.homes]
    others = {storage for x in builders for storage, _ in x.accesses} - {block for block, _ in housed}
    in_blocks = sum(size * block.dtype.itemsize for block, size in housed) if builders else 0
    return in_blocks + sum(storage.nbytes for storage in others)


def _describe(layer: Layer, report: Report, context: Context, memory: MemoryMap) -> LayerInfo:
    storage, home = context.storage(layer.output), context.homes.get(layer.output, layer.output.whole())
    where = memory.places[storage]
    return LayerInfo(
        name=layer.name,
        kind=layer.kind,
        nodes=tuple(origin.name for origin in layer.origins),
        ops=tuple(origin.op for origin in layer.origins),
        kernel=report.kernel,
        storage="image" if storage.is_image else "buffer",
        note="; ".join(report.notes),
        rows=layer.output.rows,
        cols=layer.output.cols,
        pitch=home.value.pitch,
        place=replace(where, offset=where.offset + home.offset * storage.dtype.itemsize),
        flops=layer.flops,
        traffic=report.traffic,
        problem=report.problem,
    )


def schedule(
    network: Network,
    device: DeviceInfo,
    options: Options,
    tuning: Tuning | None = None,
    tracer: Tracer | None = None,
    widened: Collection[str] = (),
) -> Scheduled:
    """`network` must have been through the passes. Its extents, if it has any, are the `tracer`'s."""
    context = Context(network, device, options, tuning or {}, widened)
    blocks = Blocks(network, context)

    def plan_launches(layers: Sequence[Layer]) -> None:
        if len(layers) > 1:
            plan_maps(layers, context)
        elif layer := blocks.as_planned(layers[0]):
            plan_within_limit(layer, context)
        else:
            context.report = Report(IN_PLACE)

    return assemble(network, context, tracer, sharing_launches(network.layers, context), plan_launches)


def assemble(
    network: Network,
    context: Context,
    tracer: Tracer | None,
    groups: Iterable[Sequence[Layer]],
    plan_launches: Callable[[Sequence[Layer]], None],
) -> Scheduled:
    """`groups` are the network's layers in order, those that share launches together."""
    device = context.device
    reports: list[Report] = []
    kernels: dict[str, str] = {}
    named: list[tuple[KernelBuilder, str, int]] = []
    for *companions, layer in groups:
        reports += [Report("map", notes=[f"in the launch of {layer.name}"]) for _ in companions]
        index = len(reports)
        context.start_layer(layer)
        if tracer:
            tracer.blamed = layer.name
        try:
            plan_launches([*companions, layer])
            builders = context.builders[len(named) :]
            context.report.traffic = _traffic(layer, builders, context)
            if device.quirks.watchdog:
                work = (layer.flops + FLOPS_OF_A_BYTE * context.report.traffic) // context.report.slices
                builders = [piece for builder in builders for piece in cut_by_groups(builder, work)]
                context.builders[len(named) :] = builders
            for builder in builders:
                name, source = builder.source()
                kernels[name] = source
                named.append((builder, name, index))
        except UnsupportedError as error:
            raise UnsupportedError(f"layer {layer.name!r}: {error}") from None
        reports.append(context.report)
    context.guard_size_class()
    joiner = Megakernels(context, context.staging) if context.staging else None
    lifetimes = joiner.widen(_lifetimes(context)) if joiner else _lifetimes(context)
    memory = place(device, lifetimes)

    def binding(name: str, tensor: Tensor) -> Binding:
        where = memory.places.get(context.storage(tensor.value)) if tensor.size else None
        return Binding(name, tensor.shape, tensor.dtype.name, where)

    launches = tuple(_launch(builder, name, layer, memory) for builder, name, layer in named)
    megakernels = list(joiner.made(launches, memory)) if joiner else []
    plan = Plan(
        mem=context.mem,
        allocations=tuple(memory.allocations),
        kernels=kernels | {megakernel.launch.kernel: source for megakernel, source in megakernels},
        launches=launches,
        layers=(),
        inputs=tuple(binding(name, tensor) for name, tensor in network.inputs.items()),
        outputs=tuple(binding(name, tensor) for name, tensor in network.outputs.items()),
        checks=tuple(context.checks),
        narrowed=tuple(context.narrowed),
        live_bytes=live_bytes(lifetimes),
        megakernels=tuple(megakernel for megakernel, _ in megakernels),
        defers_megakernels=bool(megakernels and context.staging and not context.staging.is_decoding),
    )
    described = tuple(
        _describe(layer, report, context, memory) for layer, report in zip(network.layers, reports)
    )
    (plan, formulas) = with_registers(plan, tracer)
    (layers, layer_formulas) = with_registers(described, tracer)
    plan = replace(plan, layers=layers, formulas=formulas, layer_formulas=layer_formulas)
    return Scheduled(plan, memory.contents, context.problems)
