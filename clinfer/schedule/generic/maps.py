"""Plans maps and reductions for the interpreter, and what is made of them."""

from collections.abc import Callable, Sequence
from functools import partial

from clinfer.ir import expr as ex
from clinfer.ir.expr import INT32, Expr, compute_type
from clinfer.ir.extent import greatest, is_free, least, today
from clinfer.ir.layers import ReduceOp
from clinfer.ir.ordered import COMBINERS, LastIndex, Prefix, Sort, order_key
from clinfer.ir.reference import identity
from clinfer.ir.tensor import POSITIONS, Dims, DType, Tensor, Value, allocate, ceil_div, split_dims
from clinfer.schedule.generic.context import GenericContext
from clinfer.schedule.generic.kernels import NoGenericKernelError, chunk
from clinfer.schedule.generic.program import Program, TooLargeError

_LEAST_CPU_WORK = 8192  # elements that are worth waking another core for
_SHORTEST_ROW, _FEWEST_COLUMNS = 32, 64  # that fill a CPU's registers well enough
_CHUNKS_OF_A_PART = 8  # on a GPU
_MOST_PARTS = 512
_MOST_PREFIX_WORK, _MOST_COMPARISONS = 1 << 26, 1 << 27


def flat(size: int, dtype: DType) -> Value:
    return Value(1, size, dtype)


def replaced(root: Expr, old: Expr, new: Expr) -> Expr:
    return ex.rewrite(root, lambda node: new if node is old else None)


def with_own(root: Expr, own: Expr) -> Expr:
    """With `own` in the place of the accumulator."""
    return ex.rewrite(
        root, lambda node: ex.cast(own, compute_type(node.dtype)) if node.op == "accumulator" else None
    )


def _with_part_stored(context: GenericContext, root: Expr, size: int) -> Expr:
    """For an expression that is too large: a launch of its own computes up to half of it."""
    counts: dict[Expr, int] = {}  # of the nodes beneath, as bits
    for index, node in enumerate(ex.walk([root])):
        counts[node] = 1 << index
        for arg in node.args:
            counts[node] |= counts[arg]
    own = sum(1 << index for index, node in enumerate(counts) if node.op == "accumulator")
    fitting = [
        x for x, bits in counts.items() if x.args and not bits & own and bits.bit_count() <= len(counts) / 2
    ]
    if not fitting:
        raise NoGenericKernelError
    part = max(fitting, key=lambda node: counts[node].bit_count())
    return replaced(
        root, part, ex.load(plan_map(context, part, flat(size, compute_type(part.dtype))).whole())
    )


def _launch_chunks(context: GenericContext, program: Program, size: int, steps: int = 1) -> None:
    units = ceil_div(size, chunk(context.device))
    program.launch(units, context.span(units, _LEAST_CPU_WORK // chunk(context.device) // today(steps)), size)


def plan_map(context: GenericContext, root: Expr, output: Value) -> Value:
    while True:
        try:
            program = Program(context)
            program.store(program.evaluate(root), root.dtype, output)
            _launch_chunks(context, program, output.size)
            return output
        except TooLargeError:
            root = _with_part_stored(context, root, output.size)


def copied(context: GenericContext, root: Expr, shape: Sequence[int]) -> Tensor:
    result = allocate(shape, compute_type(root.dtype))
    plan_map(context, root, result.value)
    return result


def _splittable(context: GenericContext, term: Expr, size: int, steps: int) -> Expr:
    """With a dense copy of each tensor whose axes do not divide into those of elements and of steps."""

    def dense(node: Expr) -> Expr | None:
        if node.op != "load" or split_dims(node.payload.dims, [size, steps]) is not None:
            return None
        return ex.load(copied(context, node, (size, steps)))

    return ex.rewrite(term, dense)


def _split(size: int, steps: int, along_rows: bool, tensor: Tensor) -> tuple[Dims, Dims]:
    groups = split_dims(tensor.dims, [size, steps])
    assert groups is not None
    return (groups[0], groups[1]) if along_rows else (groups[1], groups[0])


def _runs_along_rows(context: GenericContext, term: Expr, size: int, steps: int) -> bool:
    """Either way is right at every size."""
    if not context.device.is_cpu:
        return today(steps) >= _SHORTEST_ROW or is_free(steps)
    if today(size) < _FEWEST_COLUMNS and today(size) <= today(steps):
        return True
    tensors = [x.payload for x in ex.walk([term]) if x.op == "load" and x.payload.value is not POSITIONS]
    strides = [today(dims[-1][1]) for tensor in tensors if (dims := tensor.dims)]
    return today(steps) >= _SHORTEST_ROW and 1 in strides and strides.count(1) >= sum(x > 1 for x in strides)


def _across_rows(
    context: GenericContext,
    first: Expr,
    update: Callable[[Expr], Expr],
    steps: int,
    root: Expr,
    output: Value,
) -> None:
    """Each element's accumulator starts as `first`, and is updated for each step in turn."""
    following = _splittable(context, update(ex.accumulator(first.dtype)), output.size, steps)
    program = Program(context)
    total, start = program.variable(first), program.here
    program.assign(total, program.evaluate(following, partial(_split, output.size, steps, False), total))
    program.repeat("next_step", start, steps)
    program.store(program.evaluate(root, own=total), root.dtype, output)
    _launch_chunks(context, program, output.size, steps)


def _along_rows(
    context: GenericContext,
    op: ReduceOp,
    term: Expr,
    size: int,
    steps: int,
    parts: int,
    root: Expr,
    output: Value,
) -> None:
    """`output` has an element for each part of each row."""
    term, dtype = _splittable(context, term, size, steps), compute_type(term.dtype)
    program = Program(context)
    total, start = program.variable(ex.literal(identity(op, dtype), dtype)), program.here
    program.combine(op, total, program.evaluate(term, partial(_split, size, steps, True)), dtype)
    program.repeat("next_chunk", start)
    program.fold(op, total, dtype)
    program.store(program.evaluate(root, own=total), root.dtype, output)
    program.launch(size * parts, context.span(size * parts, _LEAST_CPU_WORK // today(steps)), steps, parts)


def plan_reduction(
    context: GenericContext, op: ReduceOp, term: Expr, steps: int, root: Expr, output: Value
) -> None:
    size, dtype = output.size, compute_type(term.dtype)
    in_a_part = _CHUNKS_OF_A_PART * chunk(context.device)
    if not _runs_along_rows(context, term, size, steps):
        first, term = ex.literal(identity(op, dtype), dtype), ex.cast(term, dtype)
        _across_rows(context, first, lambda total: COMBINERS[op](total, term), steps, root, output)
    elif context.device.is_cpu or (not is_free(steps) and steps < 2 * in_a_part):
        _along_rows(context, op, term, size, steps, 1, root, output)
    else:
        parts = greatest(least(steps // in_a_part, _MOST_PARTS), 2)
        partials = Value(size, parts, dtype)
        _along_rows(context, op, term, size, steps, parts, ex.accumulator(dtype), partials)
        _along_rows(context, op, ex.load(partials.whole()), size, parts, 1, root, output)


def with_statistics(
    context: GenericContext,
    ops: Sequence[ReduceOp],
    terms: Sequence[Expr],
    rows: int,
    length: int,
    root: Expr,
) -> Expr:
    """Plans the stages of a normalisation. `root` then loads their results."""
    results: list[Expr] = []

    def loaded(node: Expr) -> Expr | None:
        return results[node.payload] if node.op == "statistic" else None

    for op, term in zip(ops, terms):
        result = flat(rows, compute_type(term.dtype))
        plan_reduction(context, op, ex.rewrite(term, loaded), length, ex.accumulator(result.dtype), result)
        results.append(ex.load(Tensor(result, (rows, length), (1, 0))))
    return ex.rewrite(root, loaded)


def plan_prefix(layer: Prefix, context: GenericContext) -> None:
    """Each element totals its block anew, in the order of the final kernel."""
    x, steps = layer.x, least(layer.block, layer.x.shape[1])
    if today(x.size) * today(steps) > _MOST_PREFIX_WORK:
        raise NoGenericKernelError
    outer, end, inner, step = (ex.position((*x.shape, steps), axis) for axis in range(4))
    place, dtype = end - end % ex.argument(layer.block) + step, compute_type(x.dtype)
    element = ex.cast(ex.at(x, outer, place, inner), dtype)

    def update(total: Expr) -> Expr:
        return ex.where(step < 1, element, ex.where(place <= end, COMBINERS[layer.op](total, element), total))

    _across_rows(context, ex.literal(0, dtype), update, steps, layer.expr, layer.output)


def plan_sort(layer: Sort, context: GenericContext) -> None:
    """Each element counts those that come before it, and so finds its place."""
    x, length = layer.x, layer.x.shape[-1]
    if x.size * length > _MOST_COMPARISONS:
        raise NoGenericKernelError
    rows = x.size // length
    keys, pairs = copied(context, order_key(ex.load(x)), (rows, length)).value, (rows, length, length)
    own, other = (ex.load(Tensor(keys, pairs, (length, *strides))) for strides in ((1, 0), (0, 1)))
    is_earlier = ex.equal(own, other) & (ex.position(pairs, 2) < ex.position(pairs, 1))
    term = ex.cast((other > own if layer.descending else other < own) | is_earlier, INT32)
    ranks, order = Value(rows, length, INT32), Value(rows, length, INT32)
    plan_reduction(context, "sum", term, length, ex.accumulator(INT32), ranks)
    row, index = (ex.position((rows, length), axis) for axis in range(2))
    _scatter_greatest(context, row * ex.argument(length) + ex.load(ranks.whole()), index, x.size, order)
    chosen = ex.load(Tensor(order, (rows, layer.count), (length, 1)))
    plan_map(context, with_own(layer.expr, chosen), layer.output)


def plan_last_index(layer: LastIndex, context: GenericContext) -> None:
    slots = layer.slots
    _scatter_greatest(context, ex.load(slots), ex.position(slots.shape, 0), slots.size, layer.output)


def _scatter_greatest(context: GenericContext, address: Expr, value: Expr, count: int, output: Value) -> None:
    """An element that no address names gets -1."""
    plan_map(context, ex.literal(-1, INT32), output)
    program = Program(context)
    program.raise_at(output, program.evaluate(address), program.evaluate(value))
    _launch_chunks(context, program, count)
