"""Plans a recurrent layer of a few steps, as streaming models have, with launches of its own for each."""

from clinfer.ir import expr as ex
from clinfer.ir.expr import FLOAT32, Expr
from clinfer.ir.extent import is_free
from clinfer.ir.recurrent import FIRST_INPUT, FIRST_PARAMETER, FIRST_PRODUCT, FIRST_STATE, STATES, Recurrent
from clinfer.ir.tensor import Tensor
from clinfer.schedule.generic.context import GenericContext
from clinfer.schedule.generic.kernels import NoGenericKernelError
from clinfer.schedule.generic.maps import copied, plan_map
from clinfer.schedule.generic.products import product_of

_MOST_STEPS = 16


def _part(x: Tensor, *places: int | None) -> Tensor:
    """As indexing would give, with None for a whole axis."""
    kept = [axis for axis in range(x.rank) if axis >= len(places) or places[axis] is None]
    offset = x.offset + sum(place * stride for place, stride in zip(places, x.strides) if place)
    return Tensor(x.value, tuple(x.shape[a] for a in kept), tuple(x.strides[a] for a in kept), offset)


def _float(x: Tensor) -> Expr:
    return ex.cast(ex.load(x), FLOAT32)


def _filled(update: Expr, operands: dict[int, Expr]) -> Expr:
    return ex.rewrite(update, lambda node: operands[node.payload] if node.op == "operand" else None)


def _traverse(layer: Recurrent, context: GenericContext, way: int) -> dict[int, Tensor]:
    """What one direction gives for each place along the output's first axis."""
    _, steps, batch, gates, size = layer.x.shape
    shape, lengths, results = (batch, size), layer.lengths, dict[int, Tensor]()
    first = (_float(_part(layer.hidden, way)), _float(_part(layer.cell, way)), ex.literal(0, FLOAT32))
    state = [copied(context, part, shape) for part in first]
    rows = (_part(layer.parameters, way, row).expand(shape) for row in range(layer.parameters.shape[1]))
    operands = dict(enumerate(map(_float, rows), FIRST_PARAMETER))
    for step in range(steps)[:: -1 if way or layer.reverse else 1]:
        is_running = ex.load(Tensor(lengths.value, shape, (*lengths.strides, 0), lengths.offset)) > step
        operands |= {FIRST_INPUT + x: _float(_part(layer.x, way, step, None, x)) for x in range(gates)}
        for phase in range(layer.phases):
            for place, gate in enumerate(range(phase * layer.phase_gates, gates)[: layer.phase_gates]):
                weights = _part(layer.weights, way, gate).permute((1, 0))
                operands[FIRST_PRODUCT + place] = ex.load(product_of(context, state[0], weights))
            operands |= dict(enumerate(map(ex.load, state), FIRST_STATE))
            updates = (ex.cast(_filled(x, operands), FLOAT32) for x in layer.updates[STATES * phase :])
            state = [
                copied(context, ex.where(is_running, new, ex.load(old)), shape)
                for old, new in zip(state, updates)
            ]
        results[step] = copied(context, ex.where(is_running, ex.load(state[0]), 0), shape)
    return results | {steps: state[0], steps + 1: state[1]}


def plan_recurrent(layer: Recurrent, context: GenericContext) -> None:
    directions, steps, batch, _, size = layer.x.shape
    is_float = all(ex.compute_type(x.dtype) == FLOAT32 for x in (layer.x, layer.weights))
    if is_free(steps) or steps > _MOST_STEPS or not is_float:
        raise NoGenericKernelError
    shape, element = (steps + 2, batch, directions, size), ex.literal(0, FLOAT32)
    for way in range(directions):
        for place, part in _traverse(layer, context, way).items():
            is_there = ex.equal(ex.position(shape, 0), place) & ex.equal(ex.position(shape, 2), way)
            element = ex.where(is_there, ex.load(Tensor(part.value, shape, (0, size, 0, 1))), element)
    plan_map(context, element, layer.output)
