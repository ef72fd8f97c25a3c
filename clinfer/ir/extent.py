"""Sizes that may differ from run to run.

An `Extent` stands where an int would: a formula over a plan's free sizes, with the value that it has today.
Arithmetic builds the formula. A comparison answers from today's value, and makes that answer a guard of the
plan. `int()` pins the value. So code that knows nothing of extents stays right, and only narrows the plan.

Where either answer of a test gives a right plan, ask `same` or `divides`: they say yes only if it holds at
every size, and record nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from math import gcd
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from clinfer.ir.polynomial import Polynomial

if TYPE_CHECKING:
    # Only annotations take it for an int. A real subclass would leak its value past the guards.
    _Integer = int
else:
    _Integer = object


class Algebra(Protocol):
    """What an extent asks of the tracer that made it."""

    def apply(self, op: str, first: int, second: int) -> Any: ...
    def pin(self, size: Extent, is_blamed: bool = True) -> int: ...
    def simplest(self, size: Extent) -> int: ...


def _method(op: str, plain: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    def apply(self: Extent, other: Any) -> Any:
        if type(other) is not Extent and type(other) is not int:
            if isinstance(other, int | np.integer | np.bool_):
                other = int(other)
            elif isinstance(other, float | np.floating | np.ndarray):
                return plain(other, int(self)) if swapped else plain(int(self), other)
            else:
                return NotImplemented
        return self.tracer.apply(op, other, self) if swapped else self.tracer.apply(op, self, other)

    return apply


class Extent(_Integer):
    __array_ufunc__ = None  # makes NumPy defer to the reflected operators

    def __init__(self, tracer: Algebra, terms: Polynomial, today: int) -> None:
        self.tracer, self.terms, self.today = tracer, terms, today
        self.token = object()  # stands for it in keys, where `==` would leave a guard

    __add__ = __radd__ = _method("add", operator.add)
    __mul__ = __rmul__ = _method("mul", operator.mul)
    __sub__, __rsub__ = _method("sub", operator.sub), _method("sub", operator.sub, True)
    __floordiv__, __rfloordiv__ = _method("div", operator.floordiv), _method("div", operator.floordiv, True)
    __mod__, __rmod__ = _method("mod", operator.mod), _method("mod", operator.mod, True)
    __lt__, __gt__ = _method("lt", operator.lt), _method("lt", operator.lt, True)
    __le__, __ge__ = _method("le", operator.le), _method("le", operator.le, True)
    __eq__ = _method("eq", operator.eq)

    def __hash__(self) -> int:
        """By formula: a table takes two formulas for different keys, even if they are equal today."""
        return id(self) >> 4

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> int:
        return greatest(self, -self)

    def __bool__(self) -> bool:
        return self != 0

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __index__(self) -> int:
        return self.tracer.pin(self)

    __int__ = __index__

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, other: Any, modulus: Any = None) -> Any:
        return int(self) ** other

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(int(self), dtype)

    def bit_length(self) -> int:
        bits = self.today.bit_length()
        assert 1 << bits >> 1 <= abs(self) < 1 << bits
        return bits

    def __repr__(self) -> str:
        """For messages. Whatever a plan depends on must not be made from it."""
        return str(self.today)

    def __format__(self, specification: str) -> str:
        return format(self.today, specification)


def plain(size: int) -> int:
    """In its simplest form: an int, if the guards so far leave it one value."""
    return size.tracer.simplest(size) if type(size) is Extent else size


def is_free(*sizes: int) -> bool:
    return Extent in map(type, sizes) and Extent in map(type, map(plain, sizes))


def today(size: int) -> int:
    """With no guard, so only for a choice that is right at every size."""
    return size.today if type(size) is Extent else size


def _combine(op: str, first: int, second: int, otherwise: Callable[[int, int], Any]) -> Any:
    if type(first) is Extent:
        return first.tracer.apply(op, first, second if type(second) is Extent else int(second))
    return second.tracer.apply(op, int(first), second) if type(second) is Extent else otherwise(first, second)


def same(first: int, second: int) -> bool:
    if type(first) is int is type(second):
        return first == second
    return first is second or bool(_combine("same", first, second, operator.eq))


def all_same(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


def common_factor(first: int, second: int) -> int:
    result: int = _combine("factor", first, second, gcd)
    return result


def divides(step: int, size: int) -> bool:
    return bool(_combine("divides", step, size, lambda a, b: b % a == 0))


def least(first: int, second: int) -> int:
    """`min` as a formula, so that one plan serves both cases."""
    result: int = _combine("min", first, second, min)
    return result


def greatest(first: int, second: int) -> int:
    result: int = _combine("max", first, second, max)
    return result


def exceeds(first: int, second: int) -> int:
    """`first > second` as a formula that gives 1 or 0."""
    result: int = _combine("exceeds", first, second, lambda a, b: int(a > b))
    return result


def select(flag: int, if_one: int, if_zero: int) -> int:
    """A choice between positive sizes, as one atom that is known to be positive."""
    return if_one if same(if_one, if_zero) else greatest(if_zero + flag * (if_one - if_zero), 1)


def free_factor(size: int) -> int:
    """`size` without the number that divides all its terms."""
    return size // gcd(*(times for _, times in size.terms)) if type(size := plain(size)) is Extent else size


def settled(size: int) -> int:
    """An axis's size. Sizes 0 and 1 change a plan's structure, so they are never left as formulas."""
    return size if type(size) is not Extent else plain(size) if size > 1 else size.tracer.pin(size, False)
