"""Products with weights of 2, 4 or 8 bits, and lookups in them."""

from collections.abc import Callable
from math import gcd

import numpy as np

from clinfer.dtypes import dtype_named
from clinfer.errors import UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.packed import PackedWeights, pack_codes, unpack_codes
from clinfer.ir.tensor import Array, Tensor, ceil_div, constant
from clinfer.ops import float8
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.onnx.matmul import transposed, with_vectors
from clinfer.ops.onnx.quantize import MICROSOFT, byte_float_reader
from clinfer.ops.operands import (
    INTEGERS,
    as_scalar,
    common_type,
    float_type,
    replaced,
    require,
    require_choice,
    require_kind,
    require_rank,
    require_shape,
    resized,
    valid_shape,
    widened,
)
from clinfer.ops.packed import Reader, code_at, identity_of, is_narrow, narrow_reader, packed_matmul
from clinfer.ops.registry import normal_axis, operator

_FP4 = tuple(sign * size for sign in (1, -1) for size in (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4))
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
# Quantiles of the normal distribution, as QLoRA defines them.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def _shaped(g: Builder, x: Tensor, name: str, *shape: int) -> Tensor:
    """Older quantisers store these flat."""
    require(x.size == np.prod(shape), f"{name} has shape {list(x.shape)}, but it must be {list(shape)}")
    return g.reshape(x, shape)


def _require_bytes(x: Tensor, name: str) -> None:
    require(x.dtype == np.uint8, f"{name} must be uint8, not {x.dtype}")


def _expanded_matmul(
    g: Builder, a: Tensor, shape: tuple[int, int], weight: Callable[[Expr, Expr], Expr]
) -> Tensor:
    """For weights that change from run to run, or whose scales follow no blocks along the depth."""
    g.folds = False
    try:
        b = g.generate(shape, lambda i: ex.cast(weight(*i), a.dtype))
    finally:
        g.folds = True
    return with_vectors(a, b, g.matmul)


# `accuracy_level` only permits rounding the activations, and they are never rounded.
@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    g: Builder,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    dtype = float_type(a, scales, bias)
    require_choice("bits", bits, 2, 4, 8)
    require_choice("accuracy_level", accuracy_level, 0, 1, 2, 3, 4)
    if weight_prepacked:
        raise UnsupportedError("weight_prepacked is not supported: those weights are in CUDA's own layout")
    require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    require(block_size * bits % 8 == 0, f"a block of {block_size} does not fill whole bytes")
    require_rank(a, "A", 1)
    require(a.shape[-1] == K, f"A has shape {list(a.shape)}, but K is {K}")
    if b.size:
        y = _blockwise_matmul(g, a, b, scales, zero_points, g_idx, N, block_size, bits)
    else:  # a projection that is left out
        y = constant(0, dtype).expand((*a.shape[:-1], N))
    return y if bias is None else g.map(Expr.__add__, y, _shaped(g, bias, "bias", N))


def _blockwise_matmul(
    g: Builder,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor | None,
    cols: int,
    block: int,
    bits: int,
) -> Tensor:
    depth = int(a.shape[-1])
    blocks = ceil_div(depth, block)
    _require_bytes(b, "B")
    codes = _shaped(g, b, "B", cols, blocks * block * bits // 8)
    scales = _shaped(g, scales, "scales", cols, blocks)
    are_packed = zeros is not None and zeros.dtype == np.uint8
    if zeros is not None:
        common_type(a, None if are_packed else zeros)
        zeros = _shaped(g, zeros, "zero_points", cols, ceil_div(blocks * bits, 8) if are_packed else blocks)
    if groups is not None:
        require_kind(INTEGERS, groups)
        require_shape(groups, "g_idx", (depth,), (blocks * block,))
        if groups.is_constant and np.array_equal(groups.array()[:depth], np.arange(depth) // block):
            groups = None

    if groups is None and all(x is None or x.is_constant for x in (codes, scales, zeros)):
        offsets = np.asarray(1 << bits - 1) if zeros is None else zeros.array()
        if zeros is not None:
            offsets = unpack_codes(offsets, bits)[:, :blocks] if are_packed else offsets.astype(np.float32)
        key = identity_of(codes, scales, zeros) + str((depth, bits))
        return packed_matmul(
            g, a, PackedWeights(key, depth, bits, block, codes.array, scales.array(), offsets)
        )

    def weight(level: Expr, col: Expr) -> Expr:
        index = level / block
        if groups is not None:
            index = ex.cast(ex.at(groups, level), ex.INT32)
            index = ex.checked(
                index, (index >= 0) & (index < blocks), "g_idx names a block that does not exist"
            )
        zero = ex.literal(1 << bits - 1, ex.FLOAT32)
        if zeros is not None:
            zero = code_at(zeros, bits, (col, index)) if are_packed else ex.at(zeros, col, index)
        centred = ex.cast(code_at(codes, bits, (col, level)), ex.FLOAT32) - ex.cast(zero, ex.FLOAT32)
        return centred * ex.cast(ex.at(scales, col, index), ex.FLOAT32)

    return _expanded_matmul(g, a, (depth, cols), weight)


# `training_mode` changes only what ONNX Runtime keeps between runs.
@operator("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    g: Builder,
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """Its blocks run over the flattened [N, K] matrix, and a byte holds its first code in the high bits."""
    float_type(a, absmax)
    require_choice("quant_type", quant_type, 0, 1)
    require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    _require_bytes(b, "B")
    b, table = _shaped(g, b, "B", ceil_div(N * K, 2)), _NF4 if quant_type else _FP4
    absmax = _shaped(g, absmax, "absmax", ceil_div(N * K, block_size))

    def codes() -> Array:
        swapped = (b.array() >> 4) | (b.array() << 4)
        return pack_codes(unpack_codes(swapped, 4)[: N * K].reshape(N, K), 4)

    if transB and b.is_constant and absmax.is_constant:
        block = gcd(K, block_size)
        scales = absmax.array().repeat(block_size // block)[: N * K // block].reshape(N, -1)
        key = identity_of(b, absmax) + str((K, block_size, quant_type))
        return packed_matmul(g, a, PackedWeights(key, K, 4, block, codes, scales, np.asarray(0), table))

    def weight(row: Expr, col: Expr) -> Expr:
        place = col * K + row if transB else row * K + col
        level = ex.at(constant(table, np.float32), code_at(b, 4, [place ^ 1]))
        return level * ex.cast(ex.at(absmax, place / block_size), ex.FLOAT32)

    return _expanded_matmul(g, a, (K, N) if transB else (N, K), weight)


def _scaled_float_matmul(g: Builder, a: Tensor, b: Tensor, scales: Tensor, block: int) -> Tensor:
    """With one scale for a column, as the builder writes, the weights are widened once."""
    if b.is_constant and scales.shape[1] == 1:
        wide = g.map(widened, a)  # unscaled sums may be too large for a half
        products = with_vectors(wide, transposed(convert(g, b, wide.dtype)), g.matmul)
        return g.map(lambda v, s: ex.cast(v * s, a.dtype), products, scales.viewed(b.shape[:1]))
    return _expanded_matmul(
        g,
        a,
        (b.shape[1], b.shape[0]),
        lambda k, n: float8.to_float(ex.at(b, n, k)) * ex.at(scales, n, k / block),
    )


@operator("MatMulBlockQuantizedFp8Weight", domain=MICROSOFT)
def matmul_fp8(
    g: Builder,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    a_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    block_size: int = 128,
) -> Tensor:
    dtype = float_type(a, bias)
    require_rank(b, "B", 2, 2)
    require(b.dtype.name == "float8_e4m3fn", f"B must be float8e4m3fn, not {b.dtype}")
    require(block_size > 0, "block_size must be positive")
    require(float_type(scales, a_scale) == ex.FLOAT32, "its scales must be float32")
    require_shape(scales, "b_scale", (b.shape[0], ceil_div(b.shape[1], block_size)))
    if a_scale is not None:
        codes = g.map(lambda v, s: float8.from_float(widened(v) / s, b.dtype), a, as_scalar(a_scale))
        a = g.map(lambda v, s: ex.cast(float8.to_float(v) * s, dtype), codes, as_scalar(a_scale))
    y = _scaled_float_matmul(g, a, b, scales, block_size)
    return y if bias is None else g.map(Expr.__add__, y, _shaped(g, bias, "bias", b.shape[0]))


# `input_scale` serves only the hardware that rounds the activations too.
@operator("MatMulBlockQuantizedFp4Weight", domain=MICROSOFT)
def matmul_fp4(
    g: Builder,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    factor: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    block_size: int = 16,
) -> Tensor:
    float_type(a, bias)
    require_rank(b, "B", 2, 2)
    _require_bytes(b, "B")
    _require_bytes(scales, "weight_scale")
    require(block_size > 0, "block_size must be positive")
    cols, depth = b.shape[0], 2 * b.shape[1]
    require_shape(scales, "weight_scale", (cols, ceil_div(depth, block_size)))
    if not all(x.is_constant for x in (b, scales, factor)):
        raise UnsupportedError("4-bit floats are supported only in initializers")
    meanings = np.arange(256, dtype=np.uint8).view(dtype_named("float8_e4m3fn")).astype(np.float32)
    steps = (meanings * as_scalar(factor).array().astype(np.float32))[scales.array()]
    key = identity_of(b, scales, factor) + str(block_size)
    y = packed_matmul(g, a, PackedWeights(key, depth, 4, block_size, b.array, steps, np.asarray(0), E2M1))
    return y if bias is None else g.map(Expr.__add__, y, _shaped(g, bias, "bias", cols))


def _code_reader(x: Tensor, bits: int) -> Reader:
    if x.dtype == np.uint8:
        return lambda i: code_at(x, bits, i)
    if not x.is_constant:
        raise UnsupportedError(f"element type {x.dtype} is supported only in initializers")
    return narrow_reader(x) if is_narrow(x) else byte_float_reader(x)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    g: Builder,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """An index that is out of range gives zeros."""
    dtype, is_float = float_type(scales), "float" in data.dtype.name
    common_type(data, zero_points)
    require_kind(INTEGERS, indices)
    require_choice("bits", bits, 2, 4, 8)
    require(data.dtype.itemsize == 1 and (is_float or is_narrow(data)), f"it cannot dequantise {data.dtype}")
    require(zero_points is None or not is_float, "floats take no zero_points")
    axis, along = normal_axis(gather_axis, data.rank), normal_axis(quantize_axis, data.rank)
    per_byte = 8 // bits if data.dtype == np.uint8 else 1
    shape = (*data.shape[:-1], data.shape[-1] * per_byte)
    require(block_size > 0 or (is_float and not block_size), f"block_size cannot be {block_size}")
    block_size = block_size or shape[along]
    blocks = resized(shape, along, ceil_div(shape[along], block_size))
    require_rank(scales, "scales", data.rank, data.rank)
    require(
        scales.shape[along] == blocks[along], f"scales has shape {list(scales.shape)}, not {list(blocks)}"
    )
    scales = scales.expand(blocks)
    if zero_points is not None:
        require_shape(zero_points, "zero_points", (*blocks[:-1], ceil_div(blocks[-1], per_byte)))
    code, zero = _code_reader(data, bits), zero_points and _code_reader(zero_points, bits)
    default_zero, end = (data.dtype == np.uint8) << bits - 1, axis + indices.rank

    def element(i: Indices) -> Expr:
        index = ex.at(indices, *i[axis:end])
        size = ex.argument(shape[axis], index.dtype)
        index = ex.where(index < 0, index + size, index)
        place = [*i[:axis], ex.cast(index, ex.INT32), *i[end:]]
        block = replaced(place, along, place[along] / block_size)
        centred = ex.cast(code(place) - (zero(block) if zero else default_zero), ex.FLOAT32)
        real = centred * widened(ex.at(scales, *block))
        return ex.cast(ex.where((index >= 0) & (index < size), real, 0), dtype)

    return g.generate(valid_shape(resized(shape, axis, *indices.shape)), element)
