"""How a plan's numbers follow from its free sizes, as data."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from clinfer.members import member_names

Data = TypeVar("Data")
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    **{"add": operator.add, "mul": operator.mul, "div": operator.floordiv, "min": min, "max": max},
    "exceeds": lambda first, second: int(first > second),
}


@dataclass(frozen=True)
class Register:
    """Stands in plan data for the number that `Formulas` leave at this index."""

    index: int


@dataclass(frozen=True)
class Formulas:
    """The registers hold the variables, then the constants, then the result of each step."""

    constants: tuple[int, ...] = ()
    steps: tuple[tuple[str, int, int], ...] = ()  # an operation and its two registers

    @cached_property
    def _program(self) -> list[tuple[Callable[[int, int], int], int, int]]:
        return [(_OPERATIONS[op], first, second) for op, first, second in self.steps]

    def evaluate(self, variables: Sequence[int]) -> list[int]:
        registers = [*variables, *self.constants]
        append = registers.append
        for operation, first, second in self._program:
            append(operation(registers[first], registers[second]))
        return registers


@dataclass(frozen=True)
class Guard:
    register: int
    low: int | None
    high: int | None
    excluded: tuple[int, ...]


@dataclass(frozen=True)
class Guards:
    """What the variables must satisfy for a plan to be right."""

    formulas: Formulas = Formulas()
    guards: tuple[Guard, ...] = ()

    def hold(self, variables: Sequence[int]) -> bool:
        try:
            registers = self.formulas.evaluate(variables)
        except ZeroDivisionError:  # every divisor has a guard that it is positive
            return False
        for guard in self.guards:
            value = registers[guard.register]
            if guard.low is not None and value < guard.low:
                return False
            if (guard.high is not None and value > guard.high) or value in guard.excluded:
                return False
        return True


def rewritten(data: Data, kind: type, change: Callable[[Any], Any]) -> Data:
    """Plain data, with `change` applied to everything of this kind in its tuples and dataclasses."""

    def visit(item: Any) -> Any:
        if type(item) is kind:
            return change(item)
        if type(item) is tuple:
            return tuple([part if type(part) is int else visit(part) for part in item])
        if type(item) is Formulas or not (names := member_names(type(item))):
            return item
        members = [getattr(item, name) for name in names]
        return type(item)(
            **{name: x if type(x) in (int, str) else visit(x) for name, x in zip(names, members)}
        )

    result: Data = visit(data)
    return result


def resolved(numbers: Sequence[int | Register], registers: Sequence[int]) -> tuple[int, ...]:
    return tuple([registers[n.index] if isinstance(n, Register) else n for n in numbers])


def filled(data: Data, registers: Sequence[int]) -> Data:
    return rewritten(data, Register, lambda register: registers[register.index])
