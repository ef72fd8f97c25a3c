"""Extents against plain integers: wherever the guards hold, every result and every answer is the same."""

import operator

import numpy as np
import pytest

from clinfer.ir.extent import common_factor, divides, exceeds, greatest, least, same, settled
from clinfer.ir.tracer import Tracer
from clinfer.plan.formulas import resolved
from clinfer.schedule.formulas import guards_of, with_registers

ARITHMETIC = (
    operator.add,
    operator.sub,
    operator.mul,
    operator.floordiv,
    operator.mod,
    least,
    greatest,
    exceeds,
)
TESTS = (operator.lt, operator.le, operator.eq, operator.ne, operator.ge)


def program(seed, sizes):
    """The numbers that it computes, and the answers that it gets."""
    rng, numbers, answers = np.random.default_rng(seed), list(sizes), []
    for _ in range(14):
        first, second = (numbers[rng.integers(len(numbers))] for _ in range(2))
        second = int(rng.integers(-4, 9)) if rng.random() < 0.5 else second
        kind, function = rng.random(), ARITHMETIC[rng.integers(len(ARITHMETIC))]
        if kind < 0.25:
            answers.append(TESTS[int(kind * 20)](first, second))
        elif kind < 0.27:
            answers.append(int(first))
        elif function in (operator.floordiv, operator.mod) and second == 0:
            answers.append(None)
        else:
            numbers.append(function(first, second))
    return tuple(numbers), answers


@pytest.mark.parametrize("first_seed", range(0, 1200, 300))
def test_formulas_and_guards(first_seed):
    served = 0
    for seed in range(first_seed, first_seed + 300):
        rng, tracer = np.random.default_rng(seed), Tracer()
        today = rng.integers(0, 9, 2).tolist()
        numbers, answers = program(seed, [tracer.variable(n, size, (0, 99)) for n, size in zip("ab", today)])
        (written, formulas), guards = with_registers(numbers, tracer), guards_of(tracer)
        assert guards.hold(today)
        for sizes in filter(guards.hold, map(list, np.ndindex(12, 12))):
            assert (resolved(written, formulas.evaluate(sizes)), answers) == program(seed, sizes), (
                seed,
                sizes,
            )
            served += 1
    assert served > 300 * 20


def test_what_holds_at_every_size_leaves_no_guard():
    tracer = Tracer()
    a, b = (settled(tracer.variable(name, 4, (0, 2**40))) for name in "ab")
    before = repr(tracer.guards)
    assert a * b * 6 // (a * 2) == 3 * b and 2 * a * a - a > a and (a + 1) // 2 == -(-a // 2)
    assert (
        not same(a, b)
        and not divides(4, a)
        and divides(a, 3 * a * b)
        and common_factor(6 * a, 4 * a * b) is 2 * a
    )
    assert repr(tracer.guards) == before
    assert a == b and same(a * 3, 2 * b + a)
