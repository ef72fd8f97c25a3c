"""Activations as 8-bit floats, beside ONNX Runtime and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from clinfer.errors import ClinferError
from clinfer.ir.packed import pack_codes
from tests.support.graphs import Const, Net, assert_matches, microsoft, single, type_code
from tests.support.kernels import normal

TYPES = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz]


def edges(dtype):
    """Every value, every tie between two, the floats beside those, and what is out of range."""
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    finite = np.unique(values[np.isfinite(values)])
    finite = np.float32([*finite, 2 * finite[-1] - finite[-2]])
    ties = (finite[1:] + finite[:-1]) / 2
    beside = [np.nextafter(ties, way) for way in np.float32([-np.inf, np.inf])]
    return np.concatenate([values, ties, *beside, np.float32([1e-40, -1e-9, 3e38, -1e6, np.inf, -np.inf])])


def by_definition(x, dtype, saturates):
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    return (np.clip(x, -largest, largest) if saturates else x).astype(dtype).astype(np.float32)


@pytest.mark.parametrize("saturates", [1, 0])
@pytest.mark.parametrize("dtype", TYPES)
def test_casts(dtype, saturates):
    net, x = Net(), edges(dtype)
    net.op("Cast", net.op("Cast", x, to=type_code(dtype), saturate=saturates), to=1)
    (result,), expected = net.run_numpy(), by_definition(x, dtype, saturates)
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", [TYPES[0], *(pytest.param(x, marks=pytest.mark.slow) for x in TYPES[1:])])
def test_the_device_takes_stores_and_gives_them(dtype):
    net, x = Net(), edges(dtype)
    codes = net.op(
        "QuantizeLinear", np.stack([x, x]), Const([1, 0.5], np.float32), Const([0, 0], dtype), axis=0
    )
    turned = net.op("Reshape", net.op("Transpose", codes), [-1])
    outputs = (
        codes,
        net.op("DequantizeLinear", turned, Const(2, np.float32)),
        net.op("Cast", x.astype(dtype), to=1),
    )
    with np.errstate(over="ignore"):
        expected = by_definition(np.stack([x, 2 * x]), dtype, True)
    stored, real, widened = net.run_device(*outputs)
    assert stored.dtype == dtype
    np.testing.assert_array_equal(stored.astype(np.float32), expected)
    np.testing.assert_array_equal(real, 2 * expected.T.ravel())
    np.testing.assert_array_equal(widened, by_definition(x, dtype, False))


@pytest.mark.parametrize("op", ["Add", "Max", "MatMul", "Equal"])
@pytest.mark.parametrize("dtype", [TYPES[0], TYPES[2]])
def test_nothing_computes_in_them(op, dtype):
    x = np.ones((2, 2), dtype)
    with pytest.raises(ClinferError, match="float8"):
        single(op, x, x).run_numpy()


@pytest.mark.parametrize("block", [16, 48])
@pytest.mark.parametrize("a_scale", [None, 0.02])
def test_products_with_scaled_weights(block, a_scale):
    rng = np.random.default_rng(0)
    a, b, bias = normal(rng, 2, 3, 48), (50 * normal(rng, 10, 48)).astype(TYPES[0]), normal(rng, 10)
    scales = rng.random((10, 48 // block), np.float32) / 50
    step = a_scale and Const(a_scale, np.float32)
    net = microsoft("MatMulBlockQuantizedFp8Weight", a, Const(b), Const(scales), step, bias, block_size=block)
    rounded = by_definition(a / step.array, TYPES[0], True) * step.array if step else a
    assert_matches(net.run_numpy(), [rounded @ (b.astype(np.float32) * scales.repeat(block, 1)).T + bias])


def test_products_with_4_bit_floats():
    rng = np.random.default_rng(0)
    a, codes = normal(rng, 3, 48), rng.integers(0, 16, (10, 48), np.uint8)
    scales, factor = rng.random((10, 3)).astype(TYPES[0]), np.float32([0.3])
    stored = [Const(x) for x in (pack_codes(codes, 4), scales.view(np.uint8), factor)]
    weights = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales.astype(np.float32).repeat(16, 1)
    assert_matches(
        microsoft("MatMulBlockQuantizedFp4Weight", a, *stored).run_numpy(), [a @ weights.T * factor]
    )
