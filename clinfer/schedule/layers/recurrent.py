"""Plans Recurrent layers: one launch for a whole sequence, unless a watchdog would end it."""

from clinfer.ir import expr as ex
from clinfer.ir import recurrent
from clinfer.ir.expr import FLOAT32
from clinfer.ir.extent import greatest, least, same
from clinfer.ir.recurrent import Recurrent
from clinfer.ir.tensor import Tensor, ceil_div, round_up
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.expression import add_function, write_expression
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.codegen.lanes import Space
from clinfer.schedule.layers.packing import Filters, Layout, pack
from clinfer.schedule.variants import Variant
from clinfer.schedule.watchdog import pieces_for, with_sizes

PANEL = Variant("recurrent_panel", "Recurrence", "LSTM, GRU and RNN", "recurrence", on="cpu")
TILED = Variant("recurrent_tiled", "Recurrence", "LSTM, GRU and RNN", "recurrence", rank=1)
_LEAST_SHARE_BYTES = 96 << 10  # of weights; with fewer, cores would spend their time meeting
_COUNTERS = 32  # for each member on a CPU, and each traversal on a GPU
_FLOPS_OF_A_TICK = 200_000  # what its barriers are worth
_STALL = "the device stopped a recurrent layer's work-groups from meeting"


def _write_reader(
    context: Context, builder: KernelBuilder, name: str, x: Tensor, axes: str, lanes: int
) -> None:
    names = axes.split()
    write_expression(context, builder, name, ex.load(x), Space(dict(zip(names, x.shape)), names[-1], lanes))


def _start(
    context: Context, layer: Recurrent, template: str, lanes: int, rows: int, layout: Layout
) -> KernelBuilder:
    directions, steps, batch, gates, size = layer.x.shape
    filters = Filters(layer.weights.viewed((directions, gates, size, 1, 1, size)))
    weights, pitch = pack(context, filters, layout), round_up(size, 16)
    builder = context.start_kernel(template, "recurrent_cell")
    context.report.kernel = f"{template} by {rows}x{layout.panel}"
    builder.define(ITEM_ROWS=rows, GATES=layer.phase_gates, ALL_GATES=gates, PHASES=layer.phases)
    builder.define(PARAMETER_ROWS=layer.parameters.shape[1], ROUNDS_VECTOR=layer.rounds_vector)
    builder.define(
        **{n: getattr(recurrent, n) for n in ("FIRST_INPUT", "FIRST_STATE", "FIRST_PARAMETER", "OPERANDS")}
    )
    builder.sizes(
        directions=directions, steps=steps, batch=batch, size=size, state_pitch=pitch, reverse=layer.reverse
    )
    builder.sizes(packed_depth=layout.depth, gate_stride=layout.batch_stride(filters))
    builder.runs("WEIGHT", weights, layout.depth * layout.panel)
    builder.pointer(
        "STATE", context.scratch(FLOAT32, directions * round_up(batch, rows) * 4 * pitch), writes=True
    )
    _write_reader(context, builder, "input", layer.x, "direction step sample gate unit", lanes)
    _write_reader(context, builder, "first_hidden", layer.hidden, "direction sample unit", lanes)
    _write_reader(context, builder, "first_cell", layer.cell, "direction sample unit", lanes)
    _write_reader(context, builder, "parameter", layer.parameters, "direction row unit", lanes)
    _write_reader(context, builder, "length_of", layer.lengths, "sample", 1)
    calls = []
    for index, update in enumerate(layer.updates):
        space = Space({"unit": lanes}, "unit", lanes)
        write_expression(context, builder, f"update{index}", update, space, has_operands=True)
        calls.append(f"if (index == {index}) return update{index}(ARGUMENTS, 0, operands);")
    add_function(
        builder, "RESULT update(PARAMETERS, int index, const RESULT *operands)", [*calls, "return 0;"]
    )
    write_epilogue(context, builder, layer, size, lanes)
    return builder


def _form_teams(context: Context, builder: KernelBuilder, teams: int) -> None:
    builder.pointer("COUNTER", context.counters(teams * _COUNTERS), writes=True)
    flags = builder.access(context.failure_flag, writes=True).name
    builder.define(REPORT_STALL=f"require(0, {flags}, {context.check_code(_STALL)})")


@PANEL.plans(Recurrent)
def _plan_cpu(layer: Recurrent, context: Context) -> None:
    directions, _, batch, gates, _ = layer.x.shape
    size, device = int(layer.x.shape[4]), context.device
    registers = device.tile_vectors
    rows = max(min(registers // layer.phase_gates, 4, context.typical(batch)), 1)
    builder = _start(context, layer, "recurrent_panel", 16, rows, Layout(16, size, FLOAT32, channel_step=1))
    builder.define(PARTS=max(min(registers, 8) // (rows * layer.phase_gates), 1))
    builder.macros["LOAD_STATE(at)"] = "LOAD_FLOATS(16, __global, at)"
    builder.macros["STORE_STATE(at, value)"] = "STORE_VECTOR(float, 16, __global, at, value)"
    if layer.rounds_vector:
        builder.define(PITCH=round_up(size, 16))
    traversals = directions * (1 if layer.rounds_vector else ceil_div(batch, rows))
    most = min(4 * gates * size * size // _LEAST_SHARE_BYTES, ceil_div(size, 16))
    members = greatest(least(device.cores // traversals, most), 1)
    builder.define(TEAM=(has_team := not same(members, 1)))
    if has_team:
        _form_teams(context, builder, traversals * members)
    builder.sizes(members=members)
    builder.grid(traversals * members, 1)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@TILED.plans(Recurrent)
def _plan_gpu(layer: Recurrent, context: Context) -> None:
    directions, steps, batch, _, _ = layer.x.shape
    size, device, gates = int(layer.x.shape[4]), context.device, layer.phase_gates
    has_teams = device.capabilities.groups_meet
    threads = 1 << min(256, device.max_work_group, device.local_memory // 32).bit_length() - 1
    places = max(threads // _power_of_two(gates), 1)  # for the units and slices of one gate
    longest = 64 if has_teams else 16
    slices = min(_power_of_two(ceil_div(size, longest)), max(places // (4 if has_teams else 16), 1))
    chunk = min(round_up(ceil_div(size, slices), 4), longest)
    units = min(places // slices, _power_of_two(size))
    group_size, groups = slices * units * gates, ceil_div(size, units) if has_teams else 1
    most_rows = min(8, group_size // units, (device.local_memory - 16) // (4 * (slices * chunk + group_size)))
    rows, samples = 1, context.typical(batch)
    while (
        2 * rows <= most_rows
        and rows < samples
        and directions * ceil_div(samples, rows) * groups > device.cores
    ):
        rows *= 2
    layout = Layout(units, round_up(size, slices * chunk), FLOAT32, channel_step=1)
    builder = _start(context, layer, "recurrent_tiled", 1, rows, layout)
    builder.define(UNITS=units, SLICES=slices, CHUNK=chunk, TEAM=groups > 1)
    builder.macros["LOAD_STATE(at)"] = "(*(volatile __global float *)(at))"
    builder.macros["STORE_STATE(at, value)"] = "(*(volatile __global float *)(at) = (value))"
    traversals, turns = directions * ceil_div(batch, rows), 1
    if layer.rounds_vector:
        traversals, turns = directions, ceil_div(batch, rows)
    if groups > 1:
        _form_teams(context, builder, traversals)
    builder.sizes(groups=groups)
    builder.grid(traversals * groups, group_size)
    builder.can_be_cut, ticks = False, 1 + steps * layer.phases
    waves = turns * ceil_div(traversals * groups, device.cores)
    count = pieces_for(
        ticks * waves * (2 * rows * gates * size * size // groups + _FLOPS_OF_A_TICK), ticks, 1, device
    )
    context.builders[-1:] = [
        with_sizes(builder, first_tick=ticks * index // count, end_tick=ticks * (index + 1) // count)
        for index in range(count)
    ]
