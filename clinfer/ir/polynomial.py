"""Polynomials with integer coefficients over numbered atoms. Equal polynomials are equal tuples."""

from collections import Counter
from collections.abc import Iterable
from functools import reduce
from math import gcd
from operator import and_

Monomial = tuple[int, ...]  # atoms in rising order; empty for the constant term
Polynomial = tuple[tuple[Monomial, int], ...]  # by rising degree, with no zero coefficient


def collect(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return tuple(sorted((term for term in sums.items() if term[1]), key=lambda term: (len(term[0]), term[0])))


def number(value: int) -> Polynomial:
    return (((), value),) if value else ()


def atom(index: int) -> Polynomial:
    return (((index,), 1),)


def split_constant(p: Polynomial) -> tuple[Polynomial, int]:
    return (p[1:], p[0][1]) if p and not p[0][0] else (p, 0)


def as_number(p: Polynomial) -> int | None:
    rest, constant = split_constant(p)
    return None if rest else constant


def as_atom(p: Polynomial) -> int | None:
    return p[0][0][0] if len(p) == 1 and len(p[0][0]) == 1 and p[0][1] == 1 else None


def add(p: Polynomial, q: Polynomial, times: int = 1) -> Polynomial:
    return collect([*p, *((monomial, times * coefficient) for monomial, coefficient in q)])


def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    return collect((tuple(sorted(m + n)), c * d) for m, c in p for n, d in q)


def without(monomial: Monomial, factor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for index in factor:
        if index not in rest:
            return None
        rest.remove(index)
    return tuple(rest)


def exact_quotient(p: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """Long division; None if it leaves a remainder."""
    quotient = []
    while p:
        monomial = without(p[-1][0], divisor[-1][0])
        coefficient, rest = divmod(p[-1][1], divisor[-1][1])
        if monomial is None or rest:
            return None
        quotient.append((monomial, coefficient))
        p = add(p, multiply(divisor, (quotient[-1],)), -1)
    return collect(quotient)


def common_factor(p: Polynomial, q: Polynomial) -> Polynomial:
    """A divisor of both, though not always the greatest."""
    for first, second in ((p, q), (q, p)):
        if exact_quotient(first, second) is not None:
            return second
    shared = reduce(and_, (Counter(monomial) for monomial, _ in p + q))
    return ((tuple(sorted(shared.elements())), gcd(*(coefficient for _, coefficient in p + q))),)


def primitive(p: Polynomial) -> tuple[Polynomial, int, int]:
    """`p` as core × scale + constant, with one core for all its multiples. `p` is no number."""
    rest, constant = split_constant(p)
    scale = gcd(*(coefficient for _, coefficient in rest)) * (1 if rest[-1][1] > 0 else -1)
    return tuple((monomial, coefficient // scale) for monomial, coefficient in rest), scale, constant
