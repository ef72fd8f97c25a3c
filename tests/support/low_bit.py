"""Adds products with low-bit weights to a Net."""

import ml_dtypes
import numpy as np

from tests.support.graphs import Const

MICROSOFT = "com.microsoft"
NARROW = (ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8)


def random_bytes(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)


def random_codes(rng, dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def random_scales(rng, *shape, dtype=np.float32):
    return (rng.uniform(0.002, 0.01, shape) * rng.choice([-1, 1], shape)).astype(dtype)


def n_bits(net, rng, a, depth, cols, bits=4, block=32, zeros=None, dtype=np.float32, **others):
    """`zeros` is None, "packed" or "floats"."""
    blocks = -(-depth // block)
    zero_points = {
        None: None,
        "packed": Const(random_bytes(rng, cols, -(-blocks * bits // 8))),
        "floats": Const(rng.uniform(0, 2**bits - 1, (cols, blocks)), dtype),
    }[zeros]
    codes = Const(random_bytes(rng, cols, blocks, block * bits // 8))
    inputs = (codes, Const(random_scales(rng, cols, blocks, dtype=dtype)), zero_points)
    inputs += (others.pop("g_idx", None), others.pop("bias", None))
    sizes = {"K": depth, "N": cols, "bits": bits, "block_size": block}
    return net.op("MatMulNBits", a, *inputs, domain=MICROSOFT, **sizes, **others)


def bnb4(net, rng, a, depth, cols, block=16, quant_type=1, **others):
    codes, absmax = random_bytes(rng, (depth * cols + 1) // 2), random_scales(rng, -(-depth * cols // block))
    sizes = {"K": depth, "N": cols, "block_size": block, "quant_type": quant_type}
    return net.op("MatMulBnb4", a, Const(codes), Const(absmax), domain=MICROSOFT, **sizes, **others)


def dequantized(net, rng, shape, dtype, axis, block=0, has_zero=True):
    """Blockwise; without `block`, for each index of `axis`; without that too, for the whole tensor."""
    sizes = () if axis is None else (shape[axis],)
    if block:
        sizes = tuple(-(-size // block) if at == axis else size for at, size in enumerate(shape))
    zero = Const(random_codes(rng, dtype, *sizes)) if has_zero else None
    inputs = Const(random_codes(rng, dtype, *shape)), Const(random_scales(rng, *sizes)), zero
    return net.op("DequantizeLinear", *inputs, axis=axis, block_size=block or None)
