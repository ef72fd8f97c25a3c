"""Plans Map, Reduce and Normalize layers."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod

from clinfer.ir.expr import BOOL, FLOAT32, Expr, compute_type, walk
from clinfer.ir.extent import common_factor, is_free, today
from clinfer.ir.layers import Layer, Map, Normalize, Reduce
from clinfer.ir.paged import WriteRows
from clinfer.ir.reference import identity
from clinfer.ir.tensor import POSITIONS, TEXEL, Dims, DType, Tensor, ceil_div, split_dims
from clinfer.schedule.codegen.c_syntax import c_extreme, c_literal
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.expression import add_function, write_expression
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.codegen.lanes import Space
from clinfer.schedule.storage import value_type
from clinfer.schedule.variants import ANY_STRETCH, Variant

_plain = partial(Variant, stage_in=ANY_STRETCH, shares_memory=False)
MAP = _plain("map", "Elementwise", "Arithmetic, copies, gathers, padding and resampling", "map")
ROWS = _plain("reduce_rows", "Reductions", "Along memory, with normalisations and softmax", "rows")
COLUMNS = _plain("reduce_columns", "Reductions", "Across memory", "columns", rank=1, stage_in=("layers",))
LEAST_CPU_WORK = 16384  # elements that are worth waking another core for
_MOST_TURNS = 4  # vectors of a row that a GPU's work-item keeps in registers


def _loads(root: Expr) -> list[Tensor]:
    return [node.payload for node in walk([root]) if node.op == "load"]


def _last_run(dims: Dims) -> int:
    """A few contiguous runs that take turns count as one."""
    size = dims[-1][0]
    is_interleaved = len(dims) > 1 and not is_free(size, dims[-2][1]) and size in (2, 4) and dims[-2][1] == 1
    return size * dims[-2][0] if is_interleaved else size


def _row_length(layer: Layer, steps: int = 1, term: Expr | None = None) -> int:
    """The longest rows of the output along which every load has one stride."""
    if layer.output.has_gaps:
        return layer.output.cols
    size = layer.output.size
    runs = [tensor.dims for tensor in _loads(layer.expr)]
    if isinstance(layer, WriteRows):
        runs.append([(layer.width, 1)])
    for tensor in _loads(term) if term is not None else []:
        runs.append((split_dims(tensor.dims, [size, steps]) or [[]])[0])
    return reduce(common_factor, (_last_run(dims) for dims in runs if dims), size)


def _map_cols(layer: Layer, context: Context) -> int:
    cols = _row_length(layer)
    return common_factor(cols, layer.output.cols) if layer.output in context.homes else cols


def map_lanes(layer: Layer, context: Context) -> int:
    cols = _map_cols(layer, context)
    is_narrow = layer.output.dtype.itemsize <= 4 and layer.output.dtype != BOOL
    if not (is_narrow and (is_free(cols) or cols > 2 or layer.output.has_gaps)):
        return 1
    return context.lanes(cols) if context.has_state else context.wide_lanes(cols, layer.output)


def plan_maps(layers: Sequence[Layer], context: Context) -> None:
    """One launch for them all. None may read what another writes, and their lanes must be equal."""
    builder, group_size = context.start_kernel("map"), context.stage_group_size_or(context.group_size(128))
    groups, branches = 0, list[str]()
    for index, layer in enumerate(layers):
        cols, lanes, suffix = _map_cols(layer, context), map_lanes(layer, context), f"_{index}"
        row_items = ceil_div(cols, lanes)
        items = layer.output.size // cols * row_items
        span = context.span(items, LEAST_CPU_WORK // lanes)
        builder.sizes(**{f"items{suffix}": items, f"row_items{suffix}": row_items, f"span{suffix}": span})
        write_epilogue(context, builder, layer, cols, lanes, own=None, suffix=suffix)
        first = builder.scalar_argument(groups) if index else "0"
        test = f"if (GROUP_ID >= {first}) " if index else ""
        branches.insert(0, f"{test}MAP({suffix}, {lanes}, {first})")
        groups += ceil_div(items, span * group_size)
    are_texels = all(
        x.output.has_gaps and not is_free(x.output.cols) and x.output.cols < TEXEL for x in layers
    )
    builder.define(
        MAPS=" else ".join(branches), ROWS_ARE_TEXELS=context.device.is_cpu and are_texels and lanes > 1
    )
    builder.grid(groups, group_size)


@MAP.plans(Map)
@MAP.plans(WriteRows)
def plan_map(layer: Layer, context: Context) -> None:
    plan_maps([layer], context)


def _write_combiners(builder: KernelBuilder, ops: Sequence[str], dtype: DType, lanes: int) -> None:
    """Define `neutral`, `combine`, `combine_vectors` and `combine_lanes`, each taking the stage first."""
    scalar, vector = value_type(dtype), value_type(dtype, lanes)
    builder.define(SCALAR=scalar, VECTOR=vector)

    def by_stage(texts: list[str]) -> list[str]:
        return [f"if (stage == {s}) return {t};" for s, t in enumerate(texts[:-1])] + [f"return {texts[-1]};"]

    infix = {"sum": "a + b", "prod": "a * b"}
    combined = by_stage([infix.get(op) or c_extreme(op, "a", "b", dtype) for op in ops])
    add_function(
        builder,
        f"{scalar} neutral(int stage)",
        by_stage([c_literal(identity(op, dtype), dtype) for op in ops]),
    )
    add_function(builder, f"{scalar} combine(int stage, {scalar} a, {scalar} b)", combined)
    add_function(builder, f"{vector} combine_vectors(int stage, {vector} a, {vector} b)", combined)
    parts = [f"all.s{lane:x}" for lane in range(lanes)] if lanes > 1 else ["all"]
    while len(parts) > 1:
        half = len(parts) // 2
        parts = [f"combine(stage, {a}, {b})" for a, b in zip(parts[:half], parts[half:])]
    add_function(builder, f"{scalar} combine_lanes(int stage, {vector} all)", [f"return {parts[0]};"])


def write_stages(
    context: Context, builder: KernelBuilder, ops: Sequence[str], terms: Sequence[Expr], space: Space
) -> None:
    """Define the combiners, and `term(ARGUMENTS, stage, row, col, statistics)`."""
    dtype, lanes = compute_type(terms[0].dtype), space.lanes
    _write_combiners(builder, ops, dtype, lanes)
    for stage, term in enumerate(terms):
        write_expression(context, builder, f"term{stage}", term, space, statistics=dtype)
    calls = [f"if (stage == {s}) return term{s}(ARGUMENTS, row, col, statistics);" for s in range(len(terms))]
    signature = "VECTOR term(PARAMETERS, int stage, int row, int col, const SCALAR *statistics)"
    add_function(builder, signature, [*calls, "return 0;"])


def _team(context: Context, work: int, teams: int, group_size: int) -> int:
    """How many work-items share `work` turns: enough to fill the device, and to read whole cache lines."""
    team, work, teams, device = 1, context.typical(work), context.typical(teams), context.device
    while team < min(group_size, work):
        is_idle = teams * team < 256 * device.cores
        if team == device.capabilities.subgroup_width > 1:  # a larger team needs barriers
            is_idle &= work > _MOST_TURNS * team
        if not (team < 4 or work > (_MOST_TURNS if team < 32 else 8) * team or is_idle):
            break
        team *= 2
    return team


def plan_rows(
    context: Context, ops: Sequence[str], terms: Sequence[Expr], rows: int, length: int, lanes: int
) -> tuple[KernelBuilder, int]:
    dtype = compute_type(terms[0].dtype)
    lanes = lanes if dtype == FLOAT32 else 1
    group_size = context.group_size(min(256, context.device.local_memory // 8))
    work = ceil_div(length, lanes)
    team = _team(context, work, rows, min(group_size, context.stage_group_size_or(group_size)))
    group_size = context.stage_group_size_or(min(group_size, max(team, 128)))
    rows_per_team = context.span(rows, LEAST_CPU_WORK // length)
    builder = context.start_kernel("reduce_rows")
    builder.sizes(rows=rows, length=length, rows_per_team=rows_per_team)
    space = Space({"row": rows, "col": length}, "col", lanes)
    shuffled = builder.use_subgroups(team) if dtype == FLOAT32 else 1
    builder.define(STAGES=len(ops), TEAM=team, SHUFFLED=shuffled, RAGGED=space.is_ragged)
    is_short = not (context.device.is_cpu or is_free(work)) and work <= _MOST_TURNS * team
    builder.define(TURNS=ceil_div(work, team) if is_short else 0)
    builder.define(TERM_LANES=lanes, LANE_NUMBERS=f"LANE_NUMBERS{lanes}")
    write_stages(context, builder, ops, terms, space)
    builder.grid(ceil_div(ceil_div(rows, rows_per_team) * team, group_size), group_size)
    return builder, lanes


@ROWS.plans(Normalize)
def plan_normalize(layer: Normalize, context: Context) -> None:
    rows, lanes = layer.output.size // layer.length, context.wide_lanes(layer.length, layer.output)
    builder, lanes = plan_rows(context, layer.ops, layer.terms, rows, layer.length, lanes)
    builder.define(ONE_RESULT=False)
    write_epilogue(context, builder, layer, layer.length, lanes, None, compute_type(layer.terms[0].dtype))


def _runs_along_steps(layer: Reduce, _: Context) -> bool:
    """Whether the term reads memory in order as the step advances."""
    if layer.output.has_gaps or (not is_free(layer.steps) and layer.steps < 8):
        return False
    tensors = [tensor for tensor in _loads(layer.term) if tensor.value is not POSITIONS and tensor.dims]
    if not tensors:
        return layer.output.size < layer.steps // 16
    widest = max(tensors, key=lambda tensor: prod(today(size) for size, stride in tensor.dims if stride))
    return widest.dims[-1][1] == 1 or layer.output.size == 1


@ROWS.plans(Reduce, when=_runs_along_steps)
def plan_reduce_rows(layer: Reduce, context: Context) -> None:
    lanes = context.lanes(layer.steps)
    builder, _ = plan_rows(context, [layer.op], [layer.term], layer.output.size, layer.steps, lanes)
    builder.define(ONE_RESULT=True)
    write_epilogue(context, builder, layer, 1, 1, compute_type(layer.term.dtype))


@COLUMNS.plans(Reduce)
def plan_reduce_columns(layer: Reduce, context: Context) -> None:
    dtype = compute_type(layer.term.dtype)
    cols = _row_length(layer, layer.steps, layer.term)
    lanes = (
        context.lanes(cols)
        if dtype == FLOAT32 and (is_free(cols) or cols > 2 or layer.output.has_gaps)
        else 1
    )
    row_items = ceil_div(cols, lanes)
    items = layer.output.size // cols * row_items
    group_size = context.stage_group_size_or(context.group_size(min(256, context.device.local_memory // 16)))
    team, most = 1, min(group_size, context.typical(layer.steps) // 4)
    while team < most and context.typical(items) * team < 512 * context.device.cores:
        team *= 2
    span = context.span(items, LEAST_CPU_WORK // (lanes * layer.steps))
    builder = context.start_kernel("reduce_columns")
    builder.sizes(items=items, row_items=row_items, steps=layer.steps, items_per_team=span)
    builder.define(TEAM=team)
    _write_combiners(builder, [layer.op], dtype, lanes)
    space = Space({"row": layer.output.size // cols, "col": cols, "step": layer.steps}, "col", lanes)
    write_expression(context, builder, "term", layer.term, space)
    write_epilogue(context, builder, layer, cols, lanes, dtype)
    builder.grid(ceil_div(ceil_div(items, span) * team, group_size), group_size)
