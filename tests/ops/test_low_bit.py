"""Weights of a few bits: their meaning beside ONNX Runtime's, and that they stay packed."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from clinfer.errors import ModelError, UnsupportedError
from tests.support.graphs import Const, Net, assert_within, check, microsoft
from tests.support.kernels import engine_for, network_of, normal
from tests.support.low_bit import (
    NARROW,
    bnb4,
    dequantized,
    n_bits,
    random_bytes,
    random_codes,
    random_scales,
)


def check_product(net, is_packed=True):
    (actual,), (expected,) = net.run_numpy(), net.run_onnxruntime()
    assert_within(actual, expected, "fp16" if actual.dtype == np.float16 else "fp32")
    assert any(layer.kind == "PackedMatMul" for layer in network_of(net, ()).layers) == is_packed


@pytest.mark.parametrize(
    ("bits", "zeros"), [*itertools.product((2, 4, 8), (None, "packed")), (4, "floats"), (2, "floats")]
)
def test_n_bits(bits, zeros):
    rng = np.random.default_rng(bits)
    for block, depth, dtype in itertools.product((16, 32, 128), (7, 96, 277), (np.float32, np.float16)):
        net, cols = Net(), int(rng.integers(1, 40))
        a = normal(rng, *[(), (3,), (2, 1), (2, 3, 2)][rng.integers(4)], depth).astype(dtype)
        bias = Const(normal(rng, cols), dtype) if rng.random() < 0.5 else None
        n_bits(net, rng, a, depth, cols, bits, block, zeros, dtype, bias=bias)
        check_product(net)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_n_bits_with_group_indices(is_shuffled):
    """With packed zero points too, ONNX Runtime departs from its own result without `g_idx`."""
    net, rng, groups = Net(), np.random.default_rng(0), np.arange(64, dtype=np.int32) // 16
    groups = rng.permutation(groups) if is_shuffled else groups
    n_bits(net, rng, normal(rng, 3, 64), 64, 8, block=16, zeros="floats", g_idx=Const(groups))
    check_product(net, is_packed=not is_shuffled)


def test_n_bits_with_weights_that_are_inputs_or_left_out():
    rng, sizes = np.random.default_rng(0), {"K": 40, "N": 6, "block_size": 16}
    a, scales, bias = normal(rng, 3, 40), random_scales(rng, 6, 3), normal(rng, 6)
    check_product(
        microsoft("MatMulNBits", a, random_bytes(rng, 6, 3, 8), scales, random_bytes(rng, 6, 2), **sizes),
        False,
    )
    check(
        microsoft(
            "MatMulNBits", a, Const(random_bytes(rng, 6, 0, 8)), Const(scales), None, None, bias, **sizes
        )
    )


def test_accuracy_level_never_costs_accuracy():
    results = []
    for level in (0, 4):
        net, rng = Net(), np.random.default_rng(0)
        n_bits(net, rng, normal(rng, 2, 64), 64, 8, accuracy_level=level)
        results += net.run_numpy()
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"bits": 3}, ModelError, "bits is 3"),
        ({"weight_prepacked": 1}, UnsupportedError, "weight_prepacked"),
        ({"K": 33}, ModelError, "K is 33"),
        ({"N": 5}, ModelError, "B has shape"),
    ],
)
def test_n_bits_refusals(changes, error, message):
    rng, attributes = np.random.default_rng(0), {"K": 32, "N": 4, "block_size": 32, **changes}
    inputs = normal(rng, 1, 32), Const(random_bytes(rng, 4, 1, 16)), Const(random_scales(rng, 4, 1))
    with pytest.raises(error, match=message):
        microsoft("MatMulNBits", *inputs, **attributes).run_numpy()


@pytest.mark.parametrize("quant_type", [0, 1])
def test_bnb4(quant_type):
    def product(a, *sizes, **attributes):
        bnb4(net := Net(), np.random.default_rng(0), a, *sizes, quant_type, **attributes)
        return net

    rng = np.random.default_rng(quant_type)
    for (depth, cols), block in itertools.product([(64, 5), (24, 7), (9, 3)], (16, 64)):
        check_product(product(normal(rng, 2, 3, depth), depth, cols, block))
        # On a CPU, ONNX Runtime transposes the weights whatever transB says.
        (weights,) = product(np.eye(depth, dtype=np.float32), depth, cols, block).run_onnxruntime()
        a = normal(rng, 4, cols)
        assert_within(product(a, depth, cols, block, transB=0).run_numpy()[0], a @ weights.T, "fp32")


@pytest.mark.parametrize("dtype", NARROW)
def test_dequantize_linear_before_a_product(dtype):
    rng = np.random.default_rng(0)
    forms = [(0, 32), (0, 24), (0, 5), (1, 0), (None, 0), (1, 8), (0, 0)]  # no packed form has the last two
    for (axis, block), has_zero, op in itertools.product(
        forms, (True, False), ("MatMul", "Gemm", "Transpose")
    ):
        net, a = Net(), normal(rng, 3, 71)
        if op == "MatMul":
            net.op(op, a, dequantized(net, rng, (71, 19), dtype, axis, block, has_zero))
        else:
            b = dequantized(net, rng, (19, 71), dtype, axis if axis is None else 1 - axis, block, has_zero)
            net.op("Gemm", a, b, transB=1) if op == "Gemm" else net.op("MatMul", a, net.op(op, b))
        check_product(net, is_packed=(axis, block) in forms[:-2])


@pytest.mark.parametrize("dtype", NARROW)
def test_dequantize_linear_before_gather_reads_only_the_rows_asked_for(dtype):
    rng = np.random.default_rng(0)
    for (axis, block), has_zero, along in itertools.product(
        [(1, 16), (0, 11), (0, 0), (None, 0)], (True, False), (0, 1)
    ):
        net = Net()
        net.op(
            "Gather",
            dequantized(net, rng, (90, 75), dtype, axis, block, has_zero),
            np.array([[3, -1, 0]]),
            axis=along,
        )
        check(net)
        plan = engine_for("desktop").schedule(network_of(net, ())).plan
        assert len(plan.launches) == 1
        assert max(a.nbytes for a in plan.allocations) < 90 * 75 * ml_dtypes.iinfo(dtype).bits / 8 + 300


def gather_block_quantized(rng, data, zero_type, per_byte=1, **attributes):
    blocks = [*data.shape[:-1], data.shape[-1] * per_byte]
    blocks[attributes["quantize_axis"]] = -(-blocks[attributes["quantize_axis"]] // attributes["block_size"])
    zeros = zero_type and Const(random_codes(rng, zero_type, *blocks[:-1], -(-blocks[-1] // per_byte)))
    indices = rng.integers(-5, 5, (2, 3)).astype(rng.choice([np.int32, np.int64]))
    indices[0, 0] = 1000
    scales = Const(random_scales(rng, *blocks))
    return microsoft("GatherBlockQuantized", Const(data), indices, scales, zeros, **attributes)


@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_block_quantized(has_zeros):
    rng = np.random.default_rng(0)
    for dtype, axis, along in itertools.product(NARROW[:2], (0, 1, -1), (0, 1, 2)):
        data, settings = random_codes(rng, dtype, 19, 6, 35), {"gather_axis": axis, "quantize_axis": along}
        check(gather_block_quantized(rng, data, dtype if has_zeros else None, block_size=16, **settings))
    for bits, block in itertools.product((2, 4, 8), (16, 32)):
        data, settings = random_bytes(rng, 9, 3, 24), {"bits": bits, "block_size": block, "quantize_axis": 2}
        check(gather_block_quantized(rng, data, np.uint8 if has_zeros else None, 8 // bits, **settings))


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn])
def test_gather_block_quantized_floats(dtype):
    rng = np.random.default_rng(0)
    data, scales, indices = normal(rng, 7, 20).astype(dtype), random_scales(rng, 1, 1), np.array([6, 0, -2])
    (y,) = microsoft("GatherBlockQuantized", Const(data), indices, Const(scales), block_size=0).run_numpy()
    np.testing.assert_array_equal(y, data.astype(np.float32)[indices] * scales)
