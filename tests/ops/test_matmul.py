"""MatMul, Gemm, GroupedMatMul and Einsum."""

import numpy as np
import pytest

from clinfer.errors import InputError, ModelError
from tests.support.graphs import Const, assert_matches, check_device, random_array, single

TYPES = [np.float32, np.float64, np.int32, np.int64, np.uint64]
SHAPES = [
    ((7,), (7,)),
    ((7,), (2, 7, 3)),
    ((2, 5, 7), (7,)),
    ((3, 1, 5, 7), (2, 7, 11)),
    ((13, 17), (17, 19)),
    ((3, 0), (0, 2)),
    ((0, 3), (3, 2)),
]


@pytest.mark.parametrize("dtype", TYPES)
def test_matmul(dtype):
    rng = np.random.default_rng(0)
    for shapes in SHAPES:
        a, b = (random_array(rng, shape, dtype) for shape in shapes)
        assert_matches(single("MatMul", a, b).run_numpy(), [a @ b])


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_prime_sizes_on_the_device(dtype):
    rng = np.random.default_rng(1)
    for rows, depth, cols in [(1, 131, 67), (37, 53, 71), (67, 3, 1)]:
        a, b = random_array(rng, (2, rows, depth), dtype), random_array(rng, (depth, cols), dtype)
        check_device(single("MatMul", a, Const(b)), expected=[a @ b], atol=1e-4)


def test_gemm():
    rng = np.random.default_rng(2)
    for seed in range(60):
        dtype = TYPES[seed % 3]
        a, b = (rng.integers(-9, 9, shape).astype(dtype) for shape in [(5, 7), (7, 3)])
        c = rng.integers(-9, 9, [(), (3,), (5, 1), (1, 3), (5, 3)][seed % 5]).astype(dtype)
        (alpha, beta), (flip_a, flip_b) = rng.choice([1, 0, -2, 0.5], 2), rng.integers(2, size=2)
        operands = a.T if flip_a else a, b.T if flip_b else b, c
        net = single("Gemm", *operands, alpha=alpha, beta=beta, transA=flip_a, transB=flip_b)
        assert_matches(net.run_numpy(), [(alpha * (a @ b) + beta * c).astype(dtype)])


def test_gemm_takes_any_rank_only_from_opset_29():
    rng = np.random.default_rng(3)
    a, b = random_array(rng, (2, 4, 3)), random_array(rng, (4, 5))
    assert_matches(single("Gemm", a, b, transA=1, opset=29).run_numpy(), [a.swapaxes(1, 2) @ b])
    with pytest.raises(ModelError, match="rank"):
        single("Gemm", a, b, transA=1, opset=13).run_numpy()


def test_grouped_matmul():
    rng = np.random.default_rng(4)
    x, w, bias = (random_array(rng, shape) for shape in [(5, 7), (3, 6, 7), (3, 6)])
    chosen = rng.integers(3, size=(5, 2))
    expected = np.einsum("mk,msnk->msn", x, w[chosen]) + bias[chosen]
    check_device(single("GroupedMatMul", x, w, chosen, bias, transB=1, opset=29), expected=[expected])
    with pytest.raises(InputError, match="group index"):
        single("GroupedMatMul", x, w, chosen - 3, transB=1, opset=29).run_numpy()


def random_einsum(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abcDE", rng.integers(0 if seed % 10 == 0 else 1, 5, 5).tolist()))
    terms, arrays = [], []
    for _ in range(rng.integers(1, 4)):
        letters = rng.choice(list(sizes), rng.integers(4)).tolist()
        shape = [sizes[letter] for letter in letters]
        if seed % 3 == 0:
            place = rng.integers(len(letters) + 1)
            letters.insert(place, "...")
            shape[place:place] = [(2, 3), (1, 3), (3,), ()][rng.integers(4)]
        terms.append("".join(letters))
        arrays.append(random_array(rng, shape, TYPES[seed % 4]))
    equation = " , ".join(terms)
    if seed % 2:
        kept = [
            letter for letter in rng.permutation(list(sizes)) if letter in equation and rng.random() < 0.5
        ]
        equation += "->" + "".join(kept) + "..." * (seed % 3 == 0)
    return single("Einsum", *arrays, equation=equation), [np.einsum(equation, *arrays, dtype=arrays[0].dtype)]


def test_einsum():
    for seed in range(400):
        net, expected = random_einsum(seed)
        assert_matches(net.run_numpy(), expected)


def test_einsum_on_the_device():
    rng = np.random.default_rng(5)
    arrays = [random_array(rng, shape) for shape in [(2, 5, 3, 7), (2, 6, 3, 7), (6, 6)]]
    equation = "bqhd,bkhd,kk->bhqk"
    check_device(single("Einsum", *arrays, equation=equation), expected=[np.einsum(equation, *arrays)])


@pytest.mark.parametrize("equation", ["ij,jk", "ijk", "i", "ij->k", "ij->ii", "i.j", "ii", "...i...j", "i1"])
def test_bad_equations_are_refused(equation):
    with pytest.raises(ModelError):
        single("Einsum", np.ones((2, 3), np.float32), equation=equation).run_numpy()
