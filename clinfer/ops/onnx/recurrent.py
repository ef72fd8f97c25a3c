"""RNN, GRU and LSTM."""

from collections.abc import Sequence
from typing import Any

from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.onnx.recurrence import RECURRING, Activation, Cell, Recurrence, Unit
from clinfer.ops.operands import float_type, require_shape
from clinfer.ops.registry import operator

_ATTRIBUTES = (*RECURRING, "layout")


@operator("RNN", since=7, further=_ATTRIBUTES)
def rnn(
    g: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    float_type(x, w, r, bias, initial)
    net = Recurrence(g, x, lengths, r, **attributes)
    net.check(1, w, r, bias)
    functions = net.functions("Tanh")

    def step(own: Sequence[Activation], unit: Unit) -> list[Expr]:
        return [own[0](net.clipped(unit.products[0] + unit.inputs[0]))]

    return net.run(Cell(1, [step], functions), w, r, net.summed_bias(bias, 1), [initial])


@operator("GRU", since=7, further=_ATTRIBUTES)
def gru(
    g: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    dtype = float_type(x, w, r, bias, initial)
    net = Recurrence(g, x, lengths, r, **attributes)
    net.check(3, w, r, bias)
    functions = net.functions("Sigmoid", "Tanh")
    bias = bias or constant(0, dtype).expand((net.directions, 6 * net.size))

    def opening(own: Sequence[Activation], unit: Unit, index: int) -> Expr:
        return own[0](net.clipped(unit.inputs[index] + (unit.products[index] + unit.parameters[index])))

    def blended(own: Sequence[Activation], unit: Unit, update: Expr, recalled: Expr, old: Expr) -> list[Expr]:
        return [(1 - update) * own[1](net.clipped(unit.inputs[2] + recalled)) + update * old]

    def whole_step(own: Sequence[Activation], unit: Unit) -> list[Expr]:
        recalled = (unit.products[2] + unit.parameters[2]) * opening(own, unit, 1)
        return blended(own, unit, opening(own, unit, 0), recalled, unit.state[0])

    def reset(own: Sequence[Activation], unit: Unit) -> list[Expr]:
        """The hidden state and the update gate are put by for the second phase."""
        return [unit.state[0] * opening(own, unit, 1), unit.state[0], opening(own, unit, 0)]

    def renew(own: Sequence[Activation], unit: Unit) -> list[Expr]:
        return blended(own, unit, unit.state[2], unit.products[0] + unit.parameters[2], unit.state[1])

    cell = Cell(3, [whole_step] if linear_before_reset else [reset, renew], functions, net.gates(bias, 3, 3))
    return net.run(cell, w, r, net.gates(bias, 0, 3), [initial])


def lstm_cell(net: Recurrence, peepholes: Tensor | None, coupled: int) -> Cell:
    if peepholes is not None:
        require_shape(peepholes, "P", (net.directions, 3 * net.size))

    def step(own: Sequence[Activation], unit: Unit) -> list[Expr]:
        (gate, candidate, squash), old = own, unit.state[1]
        totals = [product + given for product, given in zip(unit.products, unit.inputs)]

        def opening(index: int, cell: Expr) -> Expr:
            """The gates and peepholes lie in the order input, output, forget."""
            peeped = totals[index] if peepholes is None else totals[index] + unit.parameters[index] * cell
            return gate(net.clipped(peeped))

        admitted = opening(0, old)
        kept = 1 - admitted if coupled else opening(2, old)
        cell = kept * old + admitted * candidate(net.clipped(totals[3]))
        return [opening(1, cell) * squash(cell), cell]

    return Cell(4, [step], net.functions("Sigmoid", "Tanh", "Tanh"), peepholes)


@operator("LSTM", since=7, further=_ATTRIBUTES)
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
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    float_type(x, w, r, bias, initial_h, initial_c, peepholes)
    net = Recurrence(g, x, lengths, r, **attributes)
    net.check(4, w, r, bias)
    cell = lstm_cell(net, peepholes, input_forget)
    return net.run(cell, w, r, net.summed_bias(bias, 4), [initial_h, initial_c])
