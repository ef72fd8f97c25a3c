"""The algebra of extents, and the guards that planning leaves behind.

An extent is a polynomial over atoms: the free sizes, and the quotients, minima, maxima and tests that no
polynomial can express. A comparison that the atoms' bounds do not settle narrows the range of one
polynomial. An equality also replaces an atom, if it can be solved for one, so that formulas which are known
to be equal become the same.
"""

from dataclasses import dataclass, field
from math import gcd, prod
from typing import Any

from clinfer.ir import polynomial as poly
from clinfer.ir.extent import Extent
from clinfer.ir.polynomial import Polynomial

Bounds = tuple[int, int]


@dataclass(frozen=True)
class Atom:
    op: str  # variable, div, min, max or exceeds
    operands: tuple[Polynomial, ...]
    today: int
    bounds: Bounds
    within: frozenset[int]  # the atoms that it is made of, and itself
    name: str = ""


@dataclass
class Range:
    """A guard. A missing end is one that needs no check."""

    low: int | None = None
    high: int | None = None
    excluded: set[int] = field(default_factory=set)


class Tracer:
    """Serves the planning of one segment."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.variables: dict[int, int] = {}  # for each one's atom, its place among the values of a run
        self.guards: dict[Polynomial, Range] = {}
        self.blamed = ""  # the node or layer in hand
        self.pins: dict[str, str] = {}  # what pinned each variable, by name
        self._numbers: dict[tuple[str, tuple[Polynomial, ...]], int] = {}
        self._replaced: dict[int, Polynomial] = {}
        self._extents: dict[Polynomial, Extent] = {}
        self._answers: dict[Any, Any] = {}

    def variable(self, name: str, today: int, bounds: Bounds) -> int:
        """`bounds` hold for every run, and are not checked."""
        index = len(self.atoms)
        self.variables[index] = len(self.variables)
        self.atoms.append(Atom("variable", (), today, bounds, frozenset([index]), name))
        return self._extent(poly.atom(index))

    def simplest(self, size: Extent) -> int:
        return self.apply("add", size, 0) if self._replaced else size

    def pin(self, size: Extent, is_blamed: bool = True) -> int:
        if poly.as_number(terms := self._terms(size)) is None:
            for index in self._within(terms) if is_blamed else ():
                if self.atoms[index].name:
                    self.pins.setdefault(self.atoms[index].name, self.blamed)
            self._is_zero(poly.add(terms, poly.number(-size.today)))
        return size.today

    def variable_bounds(self, index: int) -> Bounds:
        return self._bounds(poly.atom(index))

    def fixed_names(self) -> set[str]:
        """Of the variables that the guards leave one value."""
        reduced = {self.atoms[index].name: self._reduced(poly.atom(index)) for index in self.variables}
        return {name for name, terms in reduced.items() if poly.as_number(terms) is not None}

    def apply(self, op: str, first: int, second: int) -> Any:
        key = (
            op,
            first.token if type(first) is Extent else first,
            second.token if type(second) is Extent else second,
        )
        if (answer := self._answers.get(key)) is None:
            answer = self._compute(op, self._terms(first), self._terms(second))
            self._answers[key] = answer = self._extent(answer) if type(answer) is tuple else answer
        return answer

    def _compute(self, op: str, p: Polynomial, q: Polynomial) -> Polynomial | bool:
        match op:
            case "add":
                return poly.add(p, q)
            case "sub":
                return poly.add(p, q, -1)
            case "mul":
                return poly.multiply(p, q)
            case "div":
                return self._quotient(p, q)
            case "mod":
                return poly.add(p, poly.multiply(q, self._quotient(p, q)), -1)
            case "lt":
                return self._is_positive(poly.add(q, p, -1))
            case "le":
                return not self._is_positive(poly.add(p, q, -1))
            case "eq":
                return self._is_zero(poly.add(p, q, -1))
            case "same":
                return p == q or self._bounds(poly.add(p, q, -1)) == (0, 0)
            case "factor":
                return poly.common_factor(p, q)
            case "divides":
                return poly.exact_quotient(q, p) is not None
        return self._choice(op, p, q)

    def _extent(self, p: Polynomial) -> int:
        if (value := poly.as_number(p)) is not None:
            return value
        if p not in self._extents:
            self._extents[p] = Extent(self, p, self._today(p))
        return self._extents[p]

    def _terms(self, size: int) -> Polynomial:
        if type(size) is not Extent:
            return poly.number(size)
        assert size.tracer is self, "an extent has outlived its plan"
        return self._reduced(size.terms)

    def _today(self, p: Polynomial) -> int:
        return sum(times * prod(self.atoms[index].today for index in monomial) for monomial, times in p)

    def _within(self, p: Polynomial) -> frozenset[int]:
        return frozenset().union(*(self.atoms[index].within for monomial, _ in p for index in monomial))

    def _reduced(self, p: Polynomial) -> Polynomial:
        """Without the atoms that equalities have replaced."""
        if not self._replaced or self._replaced.keys().isdisjoint(self._within(p)):
            return p
        total: Polynomial = ()
        for monomial, coefficient in p:
            term = poly.number(coefficient)
            for index in monomial:
                term = poly.multiply(term, self._reduced_atom(index))
            total = poly.add(total, term)
        return total

    def _reduced_atom(self, index: int) -> Polynomial:
        atom = self.atoms[index]
        if index in self._replaced:
            return self._reduced(self._replaced[index])
        if self._replaced.keys().isdisjoint(atom.within):
            return poly.atom(index)
        p, q = map(self._reduced, atom.operands)
        return self._quotient(p, q) if atom.op == "div" else self._choice(atom.op, p, q)

    def _atom(self, op: str, p: Polynomial, q: Polynomial, today: int, bounds: Bounds) -> Polynomial:
        if bounds[0] == bounds[1]:
            return poly.number(today)
        index = self._numbers.setdefault((op, (p, q)), len(self.atoms))
        if index == len(self.atoms):
            self.atoms.append(Atom(op, (p, q), today, bounds, self._within(p + q) | {index}))
        return self._reduced(poly.atom(index))

    def _quotient(self, p: Polynomial, q: Polynomial) -> Polynomial:
        if not self._is_positive(q):
            if self._is_zero(q):
                raise ZeroDivisionError
            return self._quotient(poly.add((), p, -1), poly.add((), q, -1))
        if (exact := poly.exact_quotient(p, q)) is not None:
            return exact
        whole: Polynomial = ()
        if divisor := poly.as_number(q):
            if p[-1][0] and p[-1][1] < 0:  # one atom serves both ways of spelling a ceiling
                return poly.add((), self._quotient(poly.add(poly.number(divisor - 1), p, -1), q), -1)
            terms, constant = poly.split_constant(p)
            whole = poly.collect(
                [((), constant // divisor), *((m, c // divisor) for m, c in terms if c % divisor == 0)]
            )
            terms, constant = tuple(term for term in terms if term[1] % divisor), constant % divisor
            common = gcd(divisor, *(coefficient for _, coefficient in terms))
            terms = tuple((monomial, coefficient // common) for monomial, coefficient in terms)
            constant, divisor = constant // common, divisor // common
            inner = self.atoms[index] if (index := poly.as_atom(terms)) is not None else None
            if inner and inner.op == "div" and (first := poly.as_number(inner.operands[1])):
                shifted = poly.add(inner.operands[0], poly.number(constant * first))
                return poly.add(whole, self._quotient(shifted, poly.number(first * divisor)))
            p, q = poly.add(terms, poly.number(constant)), poly.number(divisor)
        corners = [top // max(bottom, 1) for top in self._bounds(p) for bottom in self._bounds(q)]
        today = self._today(p) // self._today(q)
        return poly.add(whole, self._atom("div", p, q, today, (min(corners), max(corners))))

    def _choice(self, op: str, p: Polynomial, q: Polynomial) -> Polynomial:
        low, high = self._bounds(poly.add(p, q, -1))
        if op == "exceeds":
            return self._atom(op, p, q, int(self._today(p) > self._today(q)), (int(low > 0), int(high > 0)))
        if low >= 0 or high <= 0:
            return p if (low >= 0) == (op == "max") else q
        pick = max if op == "max" else min
        (p_low, p_high), (q_low, q_high) = self._bounds(p), self._bounds(q)
        today = pick(self._today(p), self._today(q))
        return self._atom(op, min(p, q), max(p, q), today, (pick(p_low, q_low), pick(p_high, q_high)))

    def _guarded(self, core: Polynomial, low: int, high: int) -> Bounds:
        if known := self.guards.get(core):
            low = low if known.low is None else max(low, known.low)
            high = high if known.high is None else min(high, known.high)
        return low, high

    def _bounds(self, p: Polynomial) -> Bounds:
        if (value := poly.as_number(p)) is not None:
            return value, value
        core, scale, constant = poly.primitive(p)
        low = high = 0
        for monomial, coefficient in core:
            ends = [coefficient]
            for index in monomial:
                factors = self._guarded(poly.atom(index), *self.atoms[index].bounds)
                ends = [end * factor for end in (min(ends), max(ends)) for factor in factors]
            low, high = low + min(ends), high + max(ends)
        if len(core) > 1 and len(core[-1][0]) > 1:
            low = max(low, self._value_at_lowest(core, low))
        ends = [end * scale + constant for end in self._guarded(core, low, high)]
        return min(ends), max(ends)

    def _value_at_lowest(self, p: Polynomial, otherwise: int) -> int:
        """If `p` only rises from there. Intervals cannot see that n * n - n is positive."""
        shifted: Polynomial = ()
        for monomial, coefficient in p:
            term = poly.number(coefficient)
            for index in monomial:
                lowest = self._guarded(poly.atom(index), *self.atoms[index].bounds)[0]
                term = poly.multiply(term, poly.add(poly.atom(index), poly.number(lowest)))
            shifted = poly.add(shifted, term)
        rest, constant = poly.split_constant(shifted)
        return constant if all(coefficient > 0 for _, coefficient in rest) else otherwise

    def _is_positive(self, p: Polynomial) -> bool:
        (low, high), holds = self._bounds(p), self._today(p) > 0
        if low <= 0 < high:
            core, scale, constant = poly.primitive(p if holds else poly.add(poly.number(1), p, -1))
            if scale > 0:
                self._narrow(core, -constant // scale + 1, None)
            else:
                self._narrow(core, None, (constant - 1) // -scale)
        return holds

    def _is_zero(self, p: Polynomial) -> bool:
        (low, high), holds = self._bounds(p), self._today(p) == 0
        if low > 0 or high < 0 or low == high:
            return holds
        for index in p[0][0]:  # a factor that is never zero has no say
            quotient = poly.exact_quotient(p, poly.atom(index))
            if quotient is not None and self._bounds(poly.atom(index))[0] > 0:
                return self._is_zero(quotient)
        core, scale, constant = poly.primitive(p)
        root, (low, high) = -constant // scale, self._bounds(core)
        if holds:
            self._narrow(core, root, root)
        elif constant % scale == 0 and root in (low, high):
            self._narrow(core, *((root + 1, None) if root == low else (None, root - 1)))
        elif constant % scale == 0:
            self.guards.setdefault(core, Range()).excluded.add(root)
        return holds

    def _narrow(self, core: Polynomial, low: int | None, high: int | None) -> None:
        guard = self.guards.setdefault(core, Range())
        guard.low, guard.high = guard.low if low is None else low, guard.high if high is None else high
        low, high = self._bounds(core)
        if low == high:
            self._solve(poly.add(core, poly.number(-low)))

    def _solve(self, zero: Polynomial) -> None:
        """Prefers to replace a sum by its parts, whose bounds say more than a difference's."""
        solutions = []
        for monomial, coefficient in zero:
            if len(monomial) == 1 and abs(coefficient) == 1:
                rest = poly.add((), tuple(term for term in zero if term[0] != monomial), -coefficient)
                if monomial[0] not in self._within(rest):
                    solutions.append((all(times > 0 for m, times in rest if m), monomial[0], rest))
        if solutions:
            _, index, self._replaced[index] = max(solutions)
            self._answers.clear()
            if self.atoms[index].name and poly.as_number(self._replaced[index]) is not None:
                self.pins.setdefault(self.atoms[index].name, self.blamed)

    def text(self, p: Polynomial) -> str:
        def atom_text(index: int) -> str:
            atom = self.atoms[index]
            if atom.op == "variable":
                return atom.name
            first, second = map(self.text, atom.operands)
            if atom.op in ("min", "max"):
                return f"{atom.op}({first}, {second})"
            first, second = (f"({x})" if " " in x else x for x in (first, second))
            return f"({first} {'//' if atom.op == 'div' else '>'} {second})"

        parts = []
        for monomial, times in reversed(p):
            number = [] if monomial and abs(times) == 1 else [str(abs(times))]
            parts.append(("- " if times < 0 else "+ ") + "*".join([*number, *map(atom_text, monomial)]))
        return " ".join(parts).removeprefix("+ ") or "0"
