"""Products with low-bit weights, and lookups in them, that never expand the whole tensor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.integer import Blocks
from clinfer.ir.packed import PackedMatMul, PackedWeights, pack_codes
from clinfer.ir.tensor import Array, Tensor, allocate, ceil_div, constant, round_up
from clinfer.ops.operands import float_type, require, require_rank
from clinfer.spool import spooled

Reader = Callable[[Sequence[Expr | int]], Expr]  # the element at these indices
_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8}


def identity_of(*tensors: Tensor | None) -> str:
    """Equal for constants of equal content."""
    return repr([x and (x.value.key, x.shape, x.strides, x.offset) for x in tensors])


def is_narrow(x: Tensor) -> bool:
    return x.dtype.name in _BITS


def _sign_bit(x: Tensor) -> int:
    """Flipping it adds as much to a signed code, and makes it unsigned."""
    return 0 if x.dtype.name.startswith("u") else 1 << _BITS[x.dtype.name] - 1


def _unsigned_codes(x: Tensor) -> Array:
    bits = _BITS[x.dtype.name]
    signs = sum(_sign_bit(x) << shift for shift in range(0, 8, bits))
    return pack_codes(x.array().view(np.uint8), bits) ^ np.uint8(signs)


def code_at(packed: Tensor, bits: int, indices: Sequence[Expr | int]) -> Expr:
    """As int32. The last index counts codes, which fill each byte from its lowest bits."""
    *outer, last = indices
    if bits == 8:
        return ex.cast(ex.at(packed, *indices), ex.INT32)
    place, per_byte = last if isinstance(last, Expr) else ex.argument(last), 8 // bits
    byte = ex.cast(ex.at(packed, *outer, place >> per_byte // 2), ex.INT32)
    return (byte >> (place & per_byte - 1) * bits) & (1 << bits) - 1


def narrow_reader(x: Tensor) -> Reader:
    """Reads integers of up to 8 bits as int32. Narrower ones are constants, and stay packed."""
    if (bits := _BITS[x.dtype.name]) == 8:
        return lambda i: ex.cast(ex.at(x, *i), ex.INT32)
    packed = constant(spooled(_unsigned_codes(x)), label=x.value.label and f"packed {identity_of(x)}")
    return lambda i: code_at(packed, bits, i) - _sign_bit(x)


def dequantized_reader(blocks: Blocks) -> Reader:
    data, shape = narrow_reader(blocks.data), blocks.scale.shape
    zero = narrow_reader(blocks.zero) if any(blocks.zero.strides) else None

    def element(i: Sequence[Expr | int]) -> Expr:
        block = [0 if size == 1 else index for index, size in zip(i, shape)]
        if isinstance(along := block[blocks.axis], Expr) and blocks.size > 1:
            block[blocks.axis] = along / blocks.size
        centred = data(i) - (zero(block) if zero else int(blocks.zero.array().flat[0]))
        return ex.cast(centred, ex.FLOAT32) * ex.cast(ex.at(blocks.scale, *block), ex.FLOAT32)

    return element


def packed_matmul(g: Builder, a: Tensor, weights: PackedWeights) -> Tensor:
    """`a` is [..., depth], of float32 or float16."""
    require_rank(a, "the left operand", 1)
    require(ex.compute_type(float_type(a)) == ex.FLOAT32, f"it needs float32 or float16, not {a.dtype}")
    require(
        a.shape[-1] == weights.depth,
        f"cannot multiply shapes {list(a.shape)} and {[weights.depth, weights.cols]}",
    )
    result = allocate((*a.shape[:-1], weights.cols), a.dtype)
    rows = g.reshape(a, (prod(a.shape[:-1]), weights.depth))
    if weights.block >= weights.depth:  # so that whole steps along the depth fit in it
        weights = replace(weights, block=round_up(weights.depth, 32))
    return g.emit(
        PackedMatMul(output=result.value, expr=ex.accumulator(a.dtype), a=rows, weights=weights), result
    )


def weights_behind(g: Builder, b: Tensor) -> PackedWeights | None:
    """If the matrix `b` is what DequantizeLinear made of constants, perhaps transposed."""
    dequantized, blocks = g.packed.get(b.value, (None, None))
    if dequantized is None or blocks is None or not b.rank == dequantized.rank == 2:
        return None
    order = next((order for order in ((1, 0), (0, 1)) if dequantized.permute(order[::-1]) == b), None)
    if order is None or ex.compute_type(b.dtype) != ex.FLOAT32:
        return None
    data, scale, zero = (x.permute(order) for x in (blocks.data, blocks.scale, blocks.zero))
    cols, depth = data.shape
    if order[1] == blocks.axis and scale.shape[0] == cols:
        block = blocks.size
    elif scale.shape[1] == 1 and scale.shape[0] in (1, cols):
        block = depth
    else:
        return None
    shape = (cols, ceil_div(depth, block))
    zeros = np.broadcast_to((zero.array().astype(np.int16) + _sign_bit(data)).astype(np.uint8), shape)
    return PackedWeights(
        key=identity_of(data, scale, zero) + str(block),
        depth=depth,
        bits=_BITS[data.dtype.name],
        block=block,
        codes=lambda: _unsigned_codes(data),
        scales=np.broadcast_to(scale.array(), shape),
        zeros=np.asarray(zeros.flat[0]) if zeros.min() == zeros.max() else zeros,
    )
