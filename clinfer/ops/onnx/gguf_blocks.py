"""DequantizePacked: the block formats of GGUF files, decoded on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.onnx.integer_matmul import expanding_on_device
from clinfer.ops.operands import element_type, require, require_shape, valid_shape
from clinfer.ops.registry import operator

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FLOAT4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _real(v: Expr) -> Expr:
    return ex.cast(v, ex.FLOAT32)


@dataclass(frozen=True)
class _Block:
    """Reads the fields of one block on behalf of the element at `place` in it."""

    blocks: Tensor
    number: Expr
    place: Expr

    def byte(self, offset: Expr | int) -> Expr:
        return ex.cast(ex.at(self.blocks, self.number, offset), ex.INT32)

    def signed(self, offset: Expr) -> Expr:
        return (self.byte(offset) ^ 128) - 128

    def half(self, offset: int) -> Expr:
        bits = ex.cast(self.byte(offset) | (self.byte(offset + 1) << 8), np.uint16)
        return _real(ex.bitcast(bits, ex.FLOAT16))

    def field(self, offset: int, bits: int, run: int, index: Expr | None = None) -> Expr:
        """Fields fill the lowest bits of a `run` of bytes first, then the next bits of the same bytes."""
        index = self.place if index is None else index
        planes = 8 // bits
        byte = self.byte(index / (run * planes) * run + index % run + offset)
        return (byte >> (index / run % planes * bits)) & ((1 << bits) - 1)

    def five_bits(self, offset: int) -> Expr:
        return self.field(offset + 4, 4, 16) | (self.field(offset, 1, 1) << 4)


def _level(levels: Sequence[float], code: Expr) -> Expr:
    return ex.at(constant(levels, ex.FLOAT32), code)


def _mxfp4(b: _Block) -> Expr:
    # Halving the scale and doubling the values keeps the largest scale finite.
    halved = _level([2.0 ** (exponent - 128) for exponent in range(256)], b.byte(0))
    return halved * _level([sign * 2 * v for sign in (1, -1) for v in _FLOAT4_MAGNITUDES], b.field(1, 4, 16))


def _q2_k(b: _Block) -> Expr:
    both = b.byte(b.place / 16)
    return b.half(80) * _real(both & 15) * _real(b.field(16, 2, 32)) - b.half(82) * _real(both >> 4)


def _q3_k(b: _Block) -> Expr:
    scale = b.field(96, 4, 8, b.place / 16) | (b.field(104, 2, 4, b.place / 16) << 4)
    return b.half(108) * _real(scale - 32) * _real((b.field(32, 2, 32) | (b.field(0, 1, 32) << 2)) - 4)


def _six_bit_affine(b: _Block, code: Expr) -> Expr:
    """Eight scales and eight minima share twelve bytes."""
    part = b.place / 32
    scale, least = (
        ex.where(part < 4, own & 63, ((b.byte(part % 4 + 12) >> shift) & 15) | (own >> 6 << 4))
        for own, shift in ((b.byte(part % 4 + 4), 0), (b.byte(part % 4 + 8), 4))
    )
    return b.half(0) * _real(scale) * _real(code) - b.half(2) * _real(least)


def _q6_k(b: _Block) -> Expr:
    code = b.field(0, 4, 64) | (b.field(128, 2, 32) << 4)
    return b.half(208) * _real(b.signed(b.place / 16 + 192)) * _real(code - 32)


def _iq4_xs(b: _Block) -> Expr:
    scale = b.field(4, 4, 1, b.place / 32) | (b.field(2, 2, 1, b.place / 32) << 4)
    return b.half(0) * _real(scale - 32) * _level(_NONLINEAR_LEVELS, b.field(8, 4, 16))


# The elements and the bytes in a block, and one element's value.
FORMATS: dict[str, tuple[int, int, Callable[[_Block], Expr]]] = {
    "gguf:q1_0": (128, 18, lambda b: b.half(0) * _real(b.field(2, 1, 1) * 2 - 1)),
    "gguf:q2_0": (64, 18, lambda b: b.half(0) * _real(b.field(2, 2, 1) - 1)),
    "gguf:q4_0": (32, 18, lambda b: b.half(0) * _real(b.field(2, 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda b: b.half(0) * _real(b.field(4, 4, 16)) + b.half(2)),
    "gguf:q5_0": (32, 22, lambda b: b.half(0) * _real(b.five_bits(2) - 16)),
    "gguf:q5_1": (32, 24, lambda b: b.half(0) * _real(b.five_bits(4)) + b.half(2)),
    "gguf:q8_0": (32, 34, lambda b: b.half(0) * _real(b.signed(b.place + 2))),
    "gguf:q8_1": (32, 36, lambda b: b.half(0) * _real(b.signed(b.place + 4))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b: _six_bit_affine(b, b.field(16, 4, 32))),
    "gguf:q5_k": (256, 176, lambda b: _six_bit_affine(b, b.field(48, 4, 32) | (b.field(16, 1, 32) << 4))),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:iq4_nl": (32, 18, lambda b: b.half(0) * _level(_NONLINEAR_LEVELS, b.field(2, 4, 16))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq2_0": (256, 66, lambda b: b.half(64) * _real(b.field(0, 2, 32) - 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
}


@operator("DequantizePacked", since=29)
def dequantize_packed(
    g: Builder, x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Tensor:
    if format not in FORMATS:
        raise UnsupportedError(f"format {format!r} is not supported, only {', '.join(FORMATS)}")
    elements, size, decode = FORMATS[format]
    dtype, shape = element_type(output_dtype), valid_shape(shape)
    require(
        x.dtype == np.uint8 and dtype.kind == "f", f"it turns uint8 into floats, not {x.dtype} into {dtype}"
    )
    require(len(shape) > 0 and shape[-1] % elements == 0, f"shape {list(shape)} splits a block of {elements}")
    count = prod(shape) // elements
    require_shape(x, "the input", (count * size,))

    def element(i: Indices) -> Expr:
        return ex.cast(decode(_Block(x.viewed((count, size)), *i)), dtype)

    with expanding_on_device(g, x):
        return g.generate((count, elements), element).viewed(shape)
