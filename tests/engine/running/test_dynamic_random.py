"""Seeded random programs of branches, loops, sequences and data-dependent lengths, against onnxruntime."""

import numpy as np
import pytest

import clinfer
from clinfer.engine.running import runner
from tests.engine.running.test_dynamic import integer, parsed
from tests.support.graphs import assert_matches, random_array, run_onnxruntime
from tests.support.numpy_target import on_numpy

# The edge is not zero, since many sums cancel and their sign is then a matter of rounding.
CONSTANTS = """yes = Constant<value = bool {1}>()  edge = Constant<value = float {0.0137}>()
    two = Constant<value = int64 {2}>()  far = Constant<value_ints = [999]>()"""


class Program:
    """Every value is a vector of floats with at least one element."""

    def __init__(self, rng):
        self.rng, self.count = rng, 0

    def block(self, known, depth):
        """Some nodes, and the name of their last result."""
        known, text = list(known), ""
        for _ in range(self.rng.integers(1, 4) if depth else 6):
            self.count += 1
            name = f"v{self.count}"
            text += self.step(name, known[-1], self.rng.choice(known), known, depth) + "\n"
            known.append(name)
        return text, known[-1]

    def branch(self, known, depth):
        text, result = self.block(known, depth + 1)
        return f"g () => (float[] {result}) {{ {text} }}"

    def step(self, v, a, b, known, depth):
        match self.rng.integers(11 if depth < 2 else 7):
            case 0:
                return f"{v} = Constant<value_floats = {np.round(self.rng.normal(size=3), 2).tolist()}>()"
            case 1:
                return f"{v}t = ReduceMean({b})  {v}s = Sub({a}, {v}t)  {v} = Cos({v}s)"
            case 2:
                return f"{v}n = Neg({b})  {v} = Concat<axis = 0>({a}, {v}n)"
            case 3:
                kept = f"{v}p = Greater({a}, edge)  {v}c = Compress({a}, {v}p)"
                return f"{kept}  {v} = Concat<axis = 0>({v}c, {b})"
            case 4:
                return f"{v}i = ArgMax({a})  {v} = Slice({a}, {v}i, far)"
            case 5:
                return f"{v}w = Cast<to = 11>({a})  {v}m = Add({v}w, {v}w)  {v} = Cast<to = 1>({v}m)"
            case 6:
                return f"{v}q = SequenceConstruct({a}, {b}, x)  {v} = SequenceAt({v}q, n)"
            case 7 | 8:
                test = self.rng.choice(
                    [f"{v}t = ReduceSum({a})  {v}c = Greater({v}t, edge)", f"{v}c = Less(n, two)"]
                )
                first, second = self.branch(known, depth), self.branch(known, depth)
                return f"{test}  {v} = If({v}c) <then_branch = {first}, else_branch = {second}>"
            case 9:
                text, result = self.block([*known, f"{v}s"], depth + 1)
                return f"""{v} = Loop(n, yes, {a}) <body = g (int64 {v}i, bool {v}c, float[] {v}s)
                    => (bool {v}d, float[] {result}) {{ {v}d = Identity({v}c)  {text} }}>"""
        text, result = self.block(known, depth + 1)
        return f"""{v}q = SequenceConstruct({b})
            {v}r = Loop(n, yes, {v}q) <body = g (int64 {v}i, bool {v}c, seq(float[]) {v}s)
                => (bool {v}d, seq(float[]) {v}t) {{
                {v}d = Identity({v}c)  {text}  {v}t = SequenceInsert({v}s, {result}) }}>
            {v} = ConcatFromSequence<axis = 0>({v}r)"""


def problem(seed):
    rng = np.random.default_rng(seed)
    text, result = Program(rng).block(["x"], 0)
    model = parsed(f"m (float[k] x, int64 n) => (float[] {result}) {{ {CONSTANTS} {text} }}")
    return model, [{"x": random_array(rng, rng.integers(2, 4)), "n": integer(n)} for n in (2, 1, 0, 2, 1)]


@pytest.mark.parametrize("seed", range(45))
def test_layers(seed, monkeypatch):
    model, feeds = problem(seed)
    if seed % 3 == 0:  # steps are then dropped in the middle of a run
        monkeypatch.setattr(runner, "_MOST_SEGMENTS", 1)
    _, run = on_numpy(model, lacking=[np.dtype("float64"), np.dtype("int64")][: seed % 4])
    for feed in feeds * 2:
        assert_matches(run(feed), run_onnxruntime(model, feed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 110))
def test_on_the_device(seed):
    model, feeds = problem(seed)
    session = clinfer.InferenceSession(model, use_cache=False)
    for feed in feeds:
        assert_matches(session.run(None, feed), run_onnxruntime(model, feed))
