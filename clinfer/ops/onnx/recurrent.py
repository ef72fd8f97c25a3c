"""RNN, GRU and LSTM, unrolled. The product with the input is done once for all steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.onnx.activations import sigmoid, softplus
from clinfer.ops.onnx.matmul import transposed
from clinfer.ops.onnx.movement import join
from clinfer.ops.operands import float_type, require, require_choice, require_rank, require_shape
from clinfer.ops.registry import operator

Activation = Callable[[Expr], Expr]
Floats = Sequence[float]
Product = Callable[[int, Tensor], Tensor]  # rows times one direction's weights
Step = Callable[[int, Tensor, list[Tensor]], list[Tensor]]  # direction, input's share and state to new state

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
    "elu": (lambda v, alpha: ex.where(v < 0, ex.call("expm1", v) * alpha, v), (1.0,)),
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
    direction: str
    layout: int
    clip: float | None
    size: int

    def __post_init__(self) -> None:
        require_choice("direction", self.direction, "forward", "reverse", "bidirectional")
        require_choice("layout", self.layout, 0, 1)
        require_rank(self.x, "X", 3, 3)
        require(self.clip is None or self.clip > 0, "clip must be positive")
        self.x = self.x.move_axis(self.layout, 0)
        self.steps, self.batch, self.features = self.x.shape
        self.directions = 2 if self.direction == "bidirectional" else 1
        if self.lengths is not None:
            require_shape(self.lengths, "sequence_lens", (self.batch,))
            require(self.lengths.dtype == ex.INT32, f"sequence_lens must be int32, not {self.lengths.dtype}")

    def check(self, gates: int, w: Tensor, r: Tensor, bias: Tensor | None) -> None:
        require_shape(w, "W", (self.directions, gates * self.size, self.features))
        require_shape(r, "R", (self.directions, gates * self.size, self.size))
        if bias is not None:
            require_shape(bias, "B", (self.directions, 2 * gates * self.size))

    def activations(
        self, defaults: Sequence[str], names: Sequence[str], alphas: Floats, betas: Floats
    ) -> list[list[Activation]]:
        """The functions of each direction. Those that take an alpha or a beta use up the next one."""
        each, names = len(defaults), names or [*defaults] * self.directions
        counts = (each * self.directions, 2 if each == 1 else 0)  # RNN lists two whatever its direction
        require(len(names) in counts, f"it needs {counts[0]} activations, not {len(names)}")
        supplies = iter(alphas), iter(betas)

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

    def product(self, weights: Tensor) -> Product:
        return lambda direction, rows: self.g.matmul(rows, transposed(pick(weights, direction)))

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

    def _while_running(self, time: int, new: Tensor, otherwise: Tensor) -> Tensor:
        if self.lengths is None:
            return new

        def element(length: Expr, u: Expr, v: Expr) -> Expr:
            valid = (length >= 0) & (length <= ex.argument(self.steps))
            return ex.checked(
                ex.where(length > ex.argument(time), u, v), valid, "a sequence length is out of range"
            )

        return self.g.map(element, self.lengths.viewed((self.batch, 1)), new, otherwise)

    def run(
        self, project: Product, bias: Tensor | None, step: Step, initial: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """Every step's hidden state, then each last state."""
        g, zero = self.g, constant(0, self.x.dtype)
        rows = g.reshape(self.x, (self.steps * self.batch, self.features))
        sequences, finals = [], []
        for direction in range(self.directions):
            inputs = project(direction, rows)
            if bias is not None:
                inputs = g.map(lambda v, b: v + b, inputs, pick(bias, direction))
            state = [pick(self._initial(given), direction) for given in initial]
            hidden = {-1: zero.expand((0, 1, self.batch, self.size))}
            backwards = self.direction == "reverse" or direction == 1
            for time in range(self.steps)[:: -1 if backwards else 1]:
                new = step(direction, inputs.slice(0, time * self.batch, self.batch), state)
                state = [self._while_running(time, *pair) for pair in zip(new, state)]
                hidden[time] = self._while_running(time, new[0], zero).viewed((1, 1, self.batch, self.size))
            sequences.append(join(g, [hidden[time] for time in sorted(hidden)], 0))
            finals.append([each.viewed((1, self.batch, self.size)) for each in state])
        y = join(g, sequences, 1)
        last = (join(g, states, 0).move_axis(0, self.layout) for states in zip(*finals))
        return [y.move_axis(2, 0) if self.layout else y, *last]


def stated_size(stated: int | None, r: Tensor) -> int:
    require_rank(r, "R", 3, 3)
    return r.shape[2] if stated is None else stated


@operator("RNN", since=7)
def rnn(
    g: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    float_type(x, w, r, bias, initial)
    net = Recurrence(g, x, lengths, direction, layout, clip, stated_size(hidden_size, r))
    net.check(1, w, r, bias)
    functions = net.activations(["Tanh"], activations, activation_alpha, activation_beta)

    def step(way: int, inputs: Tensor, state: list[Tensor]) -> list[Tensor]:
        return [
            g.map(lambda u, v: functions[way][0](net.clipped(u + v)), net.product(r)(way, state[0]), inputs)
        ]

    return net.run(net.product(w), net.summed_bias(bias, 1), step, [initial])


@operator("GRU", since=7)
def gru(
    g: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    dtype = float_type(x, w, r, bias, initial)
    net = Recurrence(g, x, lengths, direction, layout, clip, stated_size(hidden_size, r))
    net.check(3, w, r, bias)
    functions = net.activations(["Sigmoid", "Tanh"], activations, activation_alpha, activation_beta)
    bias = bias or constant(0, dtype).expand((net.directions, 6 * net.size))

    def step(way: int, inputs: Tensor, state: list[Tensor]) -> list[Tensor]:
        (h,), (gate, candidate) = state, functions[way]

        def recur(rows: Tensor, first: int, count: int) -> Tensor:
            product = net.product(r.slice(1, first * net.size, count * net.size))(way, rows)
            return g.map(lambda v, b: v + b, product, net.gates(pick(bias, way), 3 + first, count))

        def element(xz: Expr, hz: Expr, xc: Expr, hc: Expr, old: Expr, *reset: Expr) -> Expr:
            update = gate(net.clipped(xz + hz))
            recalled = hc * gate(net.clipped(reset[0] + reset[1])) if reset else hc
            return (1 - update) * candidate(net.clipped(xc + recalled)) + update * old

        own = recur(h, 0, 3 if linear_before_reset else 2)
        reset = [net.gates(inputs, 1), net.gates(own, 1)]
        if linear_before_reset:
            recalled = net.gates(own, 2)
        else:
            recalled, reset = recur(g.map(lambda v, a, b: v * gate(net.clipped(a + b)), h, *reset), 2, 1), []
        return [
            g.map(element, net.gates(inputs, 0), net.gates(own, 0), net.gates(inputs, 2), recalled, h, *reset)
        ]

    return net.run(net.product(w), net.gates(bias, 0, 3), step, [initial])


def lstm_step(
    net: Recurrence,
    recur: Product,
    functions: list[list[Activation]],
    peepholes: Tensor | None,
    coupled: int,
) -> Step:
    if peepholes is not None:
        require_shape(peepholes, "P", (net.directions, 3 * net.size))

    def step(way: int, inputs: Tensor, state: list[Tensor]) -> list[Tensor]:
        gate, candidate, squash = functions[way]
        total = net.g.map(lambda u, v: u + v, recur(way, state[0]), inputs)
        into, out, forget, fresh = (net.gates(total, index) for index in range(4))
        peeps = [] if peepholes is None else [net.gates(pick(peepholes, way), index) for index in range(3)]

        def opening(v: Expr, cell: Expr, peep: Sequence[Expr]) -> Expr:
            return gate(net.clipped(v + peep[0] * cell if peep else v))

        def new_cell(old: Expr, i: Expr, f: Expr, c: Expr, *peep: Expr) -> Expr:
            admitted = opening(i, old, peep[:1])
            kept = 1 - admitted if coupled else opening(f, old, peep[1:])
            return kept * old + admitted * candidate(net.clipped(c))

        cell = net.g.map(new_cell, state[1], into, forget, fresh, *peeps[::2])
        return [net.g.map(lambda c, o, *peep: opening(o, c, peep) * squash(c), cell, out, *peeps[1:2]), cell]

    return step


@operator("LSTM", since=7)
def lstm(
    g: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    float_type(x, w, r, bias, initial_h, initial_c, peepholes)
    net = Recurrence(g, x, lengths, direction, layout, clip, stated_size(hidden_size, r))
    net.check(4, w, r, bias)
    functions = net.activations(["Sigmoid", "Tanh", "Tanh"], activations, activation_alpha, activation_beta)
    step = lstm_step(net, net.product(r), functions, peepholes, input_forget)
    return net.run(net.product(w), net.summed_bias(bias, 4), step, [initial_h, initial_c])
