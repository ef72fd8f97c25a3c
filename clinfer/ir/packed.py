"""Weights of a few bits each, which stay packed on the device, and the layer that multiplies by them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from clinfer.ir.layers import Layer
from clinfer.ir.reference import Memory, fetch, own_result
from clinfer.ir.tensor import Array, Tensor


def unpack_codes(packed: Array, bits: int) -> Array:
    """The codes in each row of bytes, lowest bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes: Array = (packed[..., None] >> shifts) & np.uint8((1 << bits) - 1)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * len(shifts))


def pack_codes(codes: Array, bits: int) -> Array:
    """Undoes `unpack_codes`. It takes the low bits of each byte, and fills a row's last byte with zeros."""
    per_byte = 8 // bits
    packed = np.zeros_like(codes[..., ::per_byte], np.uint8)
    for place in range(per_byte):
        part = codes[..., place::per_byte] & np.uint8((1 << bits) - 1)
        packed[..., : part.shape[-1]] |= part << np.uint8(place * bits)
    return packed


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """A [depth, cols] matrix. Each is (code - zero) × scale, or with a table, table[code] × scale.

    A scale and a zero point serve `block` weights along the depth.
    """

    key: str  # identifies the content within one model
    depth: int
    bits: int  # 2, 4 or 8
    block: int
    codes: Callable[[], Array]  # [cols, bytes], as `pack_codes` leaves them; made only when needed
    scales: Array  # [cols, blocks] of float16 or float32
    zeros: Array  # like the scales, of uint8 or float32; or one number for all
    table: tuple[float, ...] = ()

    @property
    def cols(self) -> int:
        return len(self.scales)

    @property
    def format(self) -> tuple[object, ...]:
        """Equal for weights that one kernel can decode."""
        zeros = self.zeros.dtype.name if self.zeros.ndim else float(self.zeros)
        return self.bits, self.block, self.scales.dtype.name, zeros, self.table

    @property
    def has_plain_nibbles(self) -> bool:
        """Four bits with whole zero points, in whole blocks of a multiple of 32."""
        are_whole = self.zeros.dtype == np.uint8 if self.zeros.ndim else float(self.zeros) in range(16)
        return self.bits == 4 and are_whole and not self.table and self.block % 32 == 0 == self.depth % 32

    @cached_property
    def largest(self) -> float:
        """No weight's magnitude is above it."""
        reach = (
            max(map(abs, self.table)) if self.table else (1 << self.bits) + np.abs(self.zeros).max().item()
        )
        return float(max(self.scales.max(), -self.scales.min())) * reach

    def array(self) -> Array:
        codes = unpack_codes(self.codes(), self.bits)[:, : self.depth]
        block = np.arange(self.depth) // self.block
        zeros = np.broadcast_to(self.zeros, self.scales.shape)[:, block].astype(np.float32)
        centred = np.array(self.table, np.float32)[codes] if self.table else codes - zeros
        return np.asarray(centred * self.scales[:, block], np.float32).T


@dataclass(frozen=True, eq=False, kw_only=True)
class PackedMatMul(Layer):
    """a [rows, depth] times packed weights."""

    a: Tensor
    weights: PackedWeights

    @property
    def flops(self) -> int:
        return 2 * self.output.size * self.weights.depth


@own_result.register
def _packed_matmul(layer: PackedMatMul, memory: Memory) -> Array:
    return np.asarray(fetch(layer.a, memory) @ layer.weights.array())
