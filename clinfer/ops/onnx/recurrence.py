"""What the recurrent operators share: one product with the input for all steps, and then the steps."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass
from functools import partial
from itertools import pairwise

from clinfer import limits
from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.recurrent import (
    FIRST_INPUT,
    FIRST_PARAMETER,
    FIRST_PRODUCT,
    FIRST_STATE,
    OPERANDS,
    STATES,
    Recurrent,
)
from clinfer.ir.tensor import Tensor, allocate, ceil_div, constant
from clinfer.ops.onnx.activations import elu, sigmoid, softplus
from clinfer.ops.onnx.matmul import transposed
from clinfer.ops.onnx.movement import join
from clinfer.ops.operands import require, require_choice, require_rank, require_shape

Activation = Callable[[Expr], Expr]
_LAYERS_A_STEP = 8
# The attributes that `Recurrence` takes, beside `layout`.
RECURRING = ("activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size")
Floats = Sequence[float]
Product = Callable[[int, Tensor], Tensor]  # rows times one direction's weights


@dataclass(frozen=True)
class Unit:
    """What one unit sees in one phase of a step."""

    products: Sequence[Expr]
    inputs: Sequence[Expr]
    state: Sequence[Expr]
    parameters: Sequence[Expr]


# From one direction's activations and a unit, the unit's new state. What is left out stays.
Phase = Callable[[Sequence[Activation], Unit], Sequence[Expr]]


@dataclass(frozen=True)
class Cell:
    gates: int
    phases: Sequence[Phase]
    functions: Sequence[Sequence[Activation]]  # of each direction
    parameters: Tensor | None = None  # [directions, rows × size]

    @property
    def phase_gates(self) -> int:
        return ceil_div(self.gates, len(self.phases))

    def update(self, phase: int, direction: int, unit: Unit) -> list[Expr]:
        new = self.phases[phase](self.functions[direction], unit)
        return [*new, *unit.state[len(new) :]]


# Each function, with the defaults of as many of alpha and beta as it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], Floats]] = {
    "relu": (lambda v: ex.maximum(v, 0), ()),
    "tanh": (lambda v: ex.call("tanh", v), ()),
    "sigmoid": (sigmoid, ()),
    "affine": (lambda v, alpha, beta: v * alpha + beta, (1.0, 0.0)),
    "leakyrelu": (lambda v, alpha: ex.where(v < 0, v * alpha, v), (0.01,)),
    "thresholdedrelu": (lambda v, alpha: ex.where(v > alpha, v, 0), (1.0,)),
    "scaledtanh": (lambda v, alpha, beta: ex.call("tanh", v * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda v, alpha, beta: ex.minimum(ex.maximum(v * alpha + beta, 0), 1), (0.2, 0.5)),
    "elu": (elu, (1.0,)),
    "softsign": (lambda v: v / (1 + abs(v)), ()),
    "softplus": (softplus, ()),
}


def pick(x: Tensor, index: int) -> Tensor:
    return x.slice(0, index, 1).viewed(x.shape[1:])


@dataclass
class Recurrence:
    """What the three operators share. States are [batch, size], and gates lie side by side."""

    g: Builder
    x: Tensor
    lengths: Tensor | None
    r: InitVar[Tensor]
    direction: str = "forward"
    layout: int = 0
    clip: float | None = None
    hidden_size: int | None = None
    activations: Sequence[str] = ()
    activation_alpha: Floats = ()
    activation_beta: Floats = ()

    def __post_init__(self, r: Tensor) -> None:
        require_rank(r, "R", 3, 3)
        require_choice("direction", self.direction, "forward", "reverse", "bidirectional")
        require_choice("layout", self.layout, 0, 1)
        require_rank(self.x, "X", 3, 3)
        require(self.clip is None or self.clip > 0, "clip must be positive")
        self.x = self.x.move_axis(self.layout, 0)
        self.steps, self.batch, self.features = self.x.shape
        self.size = int(r.shape[2] if self.hidden_size is None else self.hidden_size)
        self.directions = 2 if self.direction == "bidirectional" else 1
        if self.lengths is not None:
            require_shape(self.lengths, "sequence_lens", (self.batch,))
            require(self.lengths.dtype == ex.INT32, f"sequence_lens must be int32, not {self.lengths.dtype}")

    def check(self, gates: int, w: Tensor, r: Tensor, bias: Tensor | None) -> None:
        require_shape(w, "W", (self.directions, gates * self.size, self.features))
        require_shape(r, "R", (self.directions, gates * self.size, self.size))
        if bias is not None:
            require_shape(bias, "B", (self.directions, 2 * gates * self.size))

    def functions(self, *defaults: str) -> list[list[Activation]]:
        """The functions of each direction. Those that take an alpha or a beta use up the next one."""
        each, names = len(defaults), self.activations or [*defaults] * self.directions
        counts = (each * self.directions, 2 if each == 1 else 0)  # RNN lists two whatever its direction
        require(len(names) in counts, f"it needs {counts[0]} activations, not {len(names)}")
        supplies = iter(self.activation_alpha), iter(self.activation_beta)

        def bound(name: str) -> Activation:
            if name.lower() not in _ACTIVATIONS:
                raise ModelError(f"{name!r} is not an activation")
            function, usual = _ACTIVATIONS[name.lower()]
            settings = [next(supply, default) for supply, default in zip(supplies, usual)]
            return lambda v: function(v, *settings)

        functions = [bound(name) for name in names]
        return [functions[start : start + each] for start in range(0, len(names), each)]

    def clipped(self, v: Expr) -> Expr:
        return v if self.clip is None else ex.minimum(ex.maximum(v, -self.clip), self.clip)

    def gates(self, x: Tensor, first: int, count: int = 1) -> Tensor:
        return x.slice(x.rank - 1, first * self.size, count * self.size)

    def summed_bias(self, bias: Tensor | None, gates: int) -> Tensor | None:
        return bias and self.g.map(
            lambda u, v: u + v, self.gates(bias, 0, gates), self.gates(bias, gates, gates)
        )

    def _initial(self, state: Tensor | None) -> Tensor:
        shape = (self.directions, self.batch, self.size)
        if state is None:
            return constant(0, self.x.dtype).expand(shape)
        require_shape(
            state, "an initial state", (self.batch, self.directions, self.size) if self.layout else shape
        )
        return state.move_axis(self.layout, 0)

    def _checked_lengths(self) -> Tensor:
        if self.lengths is None:
            return constant(2**31 - 1, ex.INT32).expand([self.batch])

        def element(length: Expr) -> Expr:
            valid = (length >= 0) & (length <= ex.argument(self.steps))
            return ex.checked(length, valid, "a sequence length is out of range")

        return self.g.map(element, self.lengths)

    def _outputs(self, y: Tensor, *last: Tensor) -> list[Tensor]:
        """From [steps, batch, directions, size], and the last states without its first axis."""
        if self.layout:
            return [y.move_axis(1, 0), *last]
        return [y.move_axis(2, 1), *(state.move_axis(1, 0) for state in last)]

    def _parameters(self, cell: Cell) -> Tensor:
        if cell.parameters is None:
            return constant(0, self.x.dtype).expand((self.directions, 1, self.size))
        return cell.parameters.viewed(
            (self.directions, cell.parameters.shape[1] // max(self.size, 1), self.size)
        )

    def run(
        self, cell: Cell, w: Tensor, r: Tensor, bias: Tensor | None, initial: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """Every step's hidden state, then each last state."""
        g, size = self.g, self.size
        if not self.has_kernel:
            width = cell.phase_gates * size

            def recur(phase: int) -> Product:
                part = r.slice(1, phase * width, min(width, r.shape[1] - phase * width))
                return lambda way, rows: g.matmul(rows, transposed(pick(part, way)))

            def project(way: int, rows: Tensor) -> Tensor:
                return g.matmul(rows, transposed(pick(w, way)))

            return self.unroll(cell, project, [*map(recur, range(len(cell.phases)))], bias, initial)
        columns = self.directions * cell.gates * size
        rows = g.reshape(self.x, (self.steps * self.batch, self.features))
        inputs = g.matmul(rows, transposed(g.reshape(w, (columns, self.features))))
        return self.recur(cell, inputs, r, bias, initial)

    @property
    def has_kernel(self) -> bool:
        return ex.compute_type(self.x.dtype) == ex.FLOAT32 and 0 not in (self.steps, self.batch, self.size)

    def recur(
        self,
        cell: Cell,
        inputs: Tensor,
        r: Tensor,
        bias: Tensor | None,
        initial: Sequence[Tensor | None],
        rounds_vector: bool = False,
    ) -> list[Tensor]:
        """`run`, given the product with the input: a row for each step and sample."""
        g, dtype, size = self.g, self.x.dtype, self.size
        if bias is not None:
            inputs = g.map(lambda v, b: v + b, inputs, g.reshape(bias, inputs.shape[1:]))
        parameters, updates = self._updates(cell)
        result = allocate((self.steps + 2, self.batch, self.directions, size), dtype)
        layer = Recurrent(
            output=result.value,
            expr=ex.accumulator(dtype),
            x=g.reshape(inputs, (self.steps, self.batch, self.directions, cell.gates, size)).move_axis(2, 0),
            weights=r.viewed((self.directions, cell.gates, size, size)),
            hidden=self._initial(initial[0]),
            cell=self._initial([*initial, None][1]),
            parameters=parameters,
            lengths=self._checked_lengths(),
            updates=updates,
            phase_gates=cell.phase_gates,
            reverse=self.direction == "reverse",
            rounds_vector=rounds_vector,
        )
        result = g.emit(layer, result)
        last = (pick(result, self.steps + index) for index in range(len(initial)))
        return self._outputs(result.slice(0, 0, self.steps), *last)

    def _updates(self, cell: Cell) -> tuple[Tensor, tuple[Expr, ...]]:
        """Directions with different activations are told apart by one more parameter."""
        parameters = self._parameters(cell)
        ends = (FIRST_PRODUCT, FIRST_INPUT, FIRST_STATE, FIRST_PARAMETER, OPERANDS)
        unit = Unit(*([ex.operand(index, ex.FLOAT32) for index in range(*span)] for span in pairwise(ends)))
        ways = [
            [new for phase in range(len(cell.phases)) for new in cell.update(phase, way, unit)]
            for way in range(self.directions)
        ]
        if all(first is second for first, second in zip(ways[0], ways[-1])):
            return parameters, tuple(ways[0])
        is_second = unit.parameters[parameters.shape[1]] > 0
        numbers = constant([0, 1], self.x.dtype).viewed((2, 1, 1)).expand((2, 1, self.size))
        return join(self.g, [parameters, numbers], 1), tuple(ex.where(is_second, b, a) for a, b in zip(*ways))

    def unroll(
        self,
        cell: Cell,
        project: Product,
        recur: Sequence[Product],
        bias: Tensor | None,
        initial: Sequence[Tensor | None],
    ) -> list[Tensor]:
        """`run` with layers for each step, for a type that the kernels lack. `recur` is by phase."""
        g, zero, steps = self.g, constant(0, self.x.dtype), int(self.steps)
        limits.NODES.check(_LAYERS_A_STEP * steps * self.directions, "unrolling its steps")
        rows = g.reshape(self.x, (steps * self.batch, self.features))
        lengths = self._checked_lengths().viewed((self.batch, 1))
        sequences, finals = [], []

        def split(x: Tensor, count: int) -> list[Tensor]:
            return [self.gates(x, index) for index in range(count)]

        def while_running(time: int, new: Tensor, otherwise: Tensor) -> Tensor:
            if self.lengths is None or new is otherwise:
                return new
            return g.map(lambda n, u, v: ex.where(n > ex.argument(time), u, v), lengths, new, otherwise)

        for way in range(self.directions):
            inputs = project(way, rows)
            if bias is not None:
                inputs = g.map(lambda v, b: v + b, inputs, pick(bias, way))
            state = [pick(self._initial(given), way) for given in [*initial, None, None][:STATES]]
            parameters = pick(self._parameters(cell), way)
            hidden = {-1: zero.expand((0, self.batch, 1, self.size))}
            for time in range(steps)[:: -1 if self.direction == "reverse" or way else 1]:
                own = split(inputs.slice(0, time * self.batch, self.batch), cell.gates)
                for phase, multiply in enumerate(recur):
                    count = min(cell.phase_gates, cell.gates - phase * cell.phase_gates)
                    parts = (
                        split(multiply(way, state[0]), count),
                        own,
                        state,
                        [pick(parameters, n) for n in range(parameters.shape[0])],
                    )
                    new = _apply_phase(g, partial(cell.update, phase, way), parts)
                    state = [while_running(time, *pair) for pair in zip(new, state)]
                hidden[time] = while_running(time, state[0], zero).viewed((1, self.batch, 1, self.size))
            sequences.append(join(g, [hidden[time] for time in sorted(hidden)], 0))
            finals.append([each.viewed((self.batch, 1, self.size)) for each in state[: len(initial)]])
        return self._outputs(join(g, sequences, 2), *(join(g, states, 1) for states in zip(*finals)))


def _apply_phase(
    g: Builder, update: Callable[[Unit], list[Expr]], parts: Sequence[Sequence[Tensor]]
) -> list[Tensor]:
    def element(index: int, *values: Expr) -> Expr:
        rest = iter(values)
        return update(Unit(*([next(rest) for _ in part] for part in parts)))[index]

    return [g.map(partial(element, index), *(x for part in parts for x in part)) for index in range(STATES)]
