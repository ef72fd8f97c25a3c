"""Writes extents down as the formulas that a plan carries."""

from functools import cache, reduce

from clinfer.ir import polynomial as poly
from clinfer.ir.extent import Extent, plain
from clinfer.ir.polynomial import Polynomial
from clinfer.ir.tracer import Tracer
from clinfer.plan.formulas import Data, Formulas, Guard, Guards, Register, rewritten

Operand = tuple[str, int]  # a variable, a constant or a step, and its place among those


class _Writer:
    """Computes nothing twice. Registers get their numbers last, once the constants are counted."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._constants: dict[int, int] = {}
        self._steps: dict[tuple[str, Operand, Operand], int] = {}
        self._written: dict[Polynomial, Operand] = {}

    def _constant(self, value: int) -> Operand:
        return "constant", self._constants.setdefault(value, len(self._constants))

    def _step(self, op: str, first: Operand, second: Operand) -> Operand:
        return "step", self._steps.setdefault((op, first, second), len(self._steps))

    def _atom(self, index: int) -> Operand:
        atom = self._tracer.atoms[index]
        if atom.op == "variable":
            return "variable", self._tracer.variables[index]
        return self._step(atom.op, *map(self.write, atom.operands))

    def _term(self, monomial: poly.Monomial, times: int) -> Operand:
        factors = [*map(self._atom, monomial)]
        if times != 1 or not monomial:
            factors.append(self._constant(times))
        return reduce(lambda first, second: self._step("mul", first, second), factors)

    def write(self, p: Polynomial) -> Operand:
        if p not in self._written:
            terms = [self._term(*term) for term in reversed(p)] or [self._constant(0)]
            self._written[p] = reduce(lambda first, second: self._step("add", first, second), terms)
        return self._written[p]

    def register(self, operand: Operand) -> int:
        variables = len(self._tracer.variables)
        first = {"variable": 0, "constant": variables, "step": variables + len(self._constants)}
        return first[operand[0]] + operand[1]

    def formulas(self) -> Formulas:
        steps = tuple((op, self.register(first), self.register(second)) for op, first, second in self._steps)
        return Formulas(tuple(self._constants), steps)


def with_registers(data: Data, tracer: Tracer | None) -> tuple[Data, Formulas]:
    """`data` with a register in place of each extent, and the formulas that fill those."""
    if tracer is None or not tracer.variables:
        return data, Formulas()
    writer, registers = _Writer(tracer), dict[Operand, Register]()

    @cache
    def written(extent: Extent) -> Register | int:
        if type(size := plain(extent)) is not Extent:
            return size
        return registers.setdefault(writer.write(size.terms), Register(len(registers)))

    numbered = rewritten(data, Extent, written)
    final = [Register(writer.register(operand)) for operand in registers]
    return rewritten(numbered, Register, lambda register: final[register.index]), writer.formulas()


def guards_of(tracer: Tracer) -> Guards:
    writer = _Writer(tracer)
    written = [(writer.write(core), guard) for core, guard in tracer.guards.items()]
    guards = tuple(Guard(writer.register(at), g.low, g.high, tuple(sorted(g.excluded))) for at, g in written)
    return Guards(writer.formulas(), guards)
