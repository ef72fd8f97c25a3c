"""Reads a projection of every expert from the forms in which MoE and QMoE store it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.experts import COLUMN_STEP
from clinfer.ir.expr import Expr
from clinfer.ir.packed import PackedWeights, pack_codes, unpack_codes
from clinfer.ir.tensor import TEXEL, Array, Tensor, ceil_div, round_up
from clinfer.ops.microsoft.low_bit import E2M1
from clinfer.ops.operands import float_type, require, require_choice, require_rank, require_shape, widened
from clinfer.ops.packed import code_at, identity_of

_FOR_CUDA = (
    "its experts are in CUDA's own layout: build the model for the CPU or WebGPU, "
    "or with --extra_options qmoe_weights_prepacked=0"
)


@dataclass(frozen=True)
class Projection:
    """`weights` gives those of some columns of each expert, as an Experts layer takes them."""

    cols: int
    weights: Callable[[int, int], Tensor | PackedWeights]  # of the first column and their number
    bias: Tensor | None  # [experts, cols]

    def half(self, index: int) -> "Projection":
        cols = self.cols // 2
        bias = self.bias and self.bias.slice(1, index * cols, cols)
        return Projection(cols, lambda first, count: self.weights(index * cols + first, count), bias)


def _bias(bias: Tensor | None, count: int, cols: int) -> Tensor | None:
    """The builder writes zeros for a model that has none."""
    if bias is None:
        return None
    require_shape(bias, "an expert's bias", (count, cols))
    return None if bias.is_constant and not bias.array().any() else bias


def float_projection(weights: Tensor, bias: Tensor | None, count: int, depth: int) -> Projection:
    require_rank(weights, "the experts' weights", 3, 3)
    cols = int(weights.shape[1])
    require_shape(weights, "the experts' weights", (count, cols, depth))
    if count * round_up(cols, COLUMN_STEP) * round_up(depth, TEXEL) >= 2**32:  # kernels index with uint
        raise UnsupportedError(f"a projection of shape {list(weights.shape)} is too large: quantise it")
    return Projection(cols, lambda first, width: weights.slice(1, first, width), _bias(bias, count, cols))


def _side_by_side(array: Array, first: int, cols: int) -> Array:
    """[experts, columns, ...] as rows, with each expert's starting at a whole step."""
    part = array[:, first : first + cols]
    if cols % COLUMN_STEP:
        part = np.pad(part, [(0, 0), (0, -cols % COLUMN_STEP), (0, 0)])
    return part.reshape(-1, part.shape[2])


def _packed_projection(form: PackedWeights, bias: Tensor | None) -> Projection:
    """The arrays of `form` still have an axis of experts."""

    def weights(first: int, cols: int) -> PackedWeights:
        return replace(
            form,
            key=f"{form.key} experts {form.depth, form.bits, form.block, first, cols}",
            codes=lambda: _side_by_side(form.codes(), first, cols),
            scales=_side_by_side(form.scales, first, cols),
            zeros=_side_by_side(form.zeros, first, cols) if form.zeros.ndim else form.zeros,
        )

    return Projection(form.scales.shape[1], weights, _bias(bias, *form.scales.shape[:2]))


def _unpacked(packed: Array, bits: int, count: int) -> Array:
    if bits != 3:
        return unpack_codes(packed, bits)[..., :count]
    stream = np.unpackbits(packed, axis=-1, count=3 * count, bitorder="little")
    codes: Array = stream[..., 0::3] | stream[..., 1::3] << 1 | stream[..., 2::3] << 2
    return codes


@dataclass(frozen=True)
class Quantization:
    """QMoE's attributes that say how its weights are stored."""

    g: Builder
    count: int
    kind: str
    block_size: int
    prepacked: int

    def integers(
        self, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, depth: int, bits: int
    ) -> Projection:
        require_choice("expert_weight_bits", bits, 2, 3, 4, 8)
        require_rank(scales, "the experts' scales", 2, 3)
        float_type(scales)
        count, cols = self.count, int(scales.shape[1])
        shape = (count, cols, ceil_div(depth * bits, 8))
        if self.prepacked == 1 or shape != codes.shape == (count, depth, cols * bits // 8):
            raise UnsupportedError(_FOR_CUDA)
        require_shape(codes, "the experts' weights", shape)
        block = self.block_size if scales.rank == 3 else 0
        if scales.rank == 3 and not block:
            block = depth // max(scales.shape[2], 1)
        block = block if 0 < block < depth else round_up(depth, 32)
        require(block % 16 == 0, f"block_size is {block}, and must be a multiple of 16")
        blocks = ceil_div(depth, block)
        require_shape(scales, "the experts' scales", (count, cols, blocks), *[(count, cols)] * (blocks == 1))
        scales, zeros_along = scales.viewed((count, cols, blocks)), blocks
        if zeros is not None:
            zeros_along = cols if zeros.rank == 2 and blocks == 1 else blocks
            lead = (count,) if zeros.rank == 2 and blocks == 1 else (count, cols)
            require_shape(zeros, "the experts' zero points", (*lead, ceil_div(zeros_along * bits, 8)))
            require(zeros.dtype == np.uint8, f"the experts' zero points must be uint8, not {zeros.dtype}")

        if bits != 3 and not all(x is None or x.is_constant for x in (codes, scales, zeros)):

            def weight(i: Indices) -> Expr:
                place = [*i[:2], i[2] / block]
                zero = code_at(zeros, bits, place[: zeros.rank]) if zeros else 1 << bits - 1
                return ex.cast(code_at(codes, bits, i) - zero, ex.FLOAT32) * widened(ex.at(scales, *place))

            return float_projection(self.g.generate((count, cols, depth), weight), bias, count, depth)
        _require_constant(codes, scales, zeros)
        offsets = np.asarray(1 << bits - 1)
        if zeros is not None:
            offsets = _unpacked(zeros.array(), bits, zeros_along).reshape(scales.shape)
        read = codes.array if bits != 3 else lambda: pack_codes(_unpacked(codes.array(), 3, depth), 4)
        key = identity_of(codes, scales, zeros)
        form = PackedWeights(key, depth, bits + (bits == 3), block, read, scales.array(), offsets)
        return _packed_projection(form, bias)

    def small_floats(
        self, codes: Tensor, scales: Tensor, factors: Tensor | None, bias: Tensor | None, depth: int
    ) -> Projection:
        """MXFP4 and NVFP4. A byte holds two columns, unless NVFP4 is `prepacked`."""
        block = 32 if self.kind == "fp4" else 16
        require_choice("block_size", self.block_size, 0, block)
        require(factors is not None, f"quant_type {self.kind!r} needs a global scale for each expert")
        assert factors is not None
        require_rank(scales, "the experts' scales", 3, 3)
        count, cols = self.count, int(scales.shape[1])
        require_shape(scales, "the experts' scales", (count, cols, depth // block))
        require_shape(codes, "the experts' weights", (count, depth, cols // 2))
        require_shape(factors, "the global scale", (count,))
        require(depth % block == 0 == cols % 2, f"its weights do not fill blocks of {block}")
        require(
            "float8" in scales.dtype.name, f"the experts' scales must be 8-bit floats, not {scales.dtype}"
        )
        _require_constant(codes, scales, factors)

        def read() -> Array:
            if self.kind == "nvfp4" and self.prepacked == 1:
                return codes.array().reshape(count, cols, -1)
            return np.stack([pack_codes(unpack_codes(expert, 4).T, 4) for expert in codes.array()])

        meanings = np.arange(256, dtype=np.uint8).view(scales.dtype).astype(np.float32)
        steps = meanings[scales.array().view(np.uint8)] * factors.array().astype(np.float32)[:, None, None]
        key = identity_of(codes, scales, factors) + str(self.prepacked)
        return _packed_projection(PackedWeights(key, depth, 4, block, read, steps, np.asarray(0), E2M1), bias)


def _require_constant(*tensors: Tensor | None) -> None:
    if not all(x is None or x.is_constant for x in tensors):
        raise UnsupportedError("experts of this type are supported only in initializers")
