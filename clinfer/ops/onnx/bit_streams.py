"""Pack and Unpack: small codes laid end to end in a stream of bits, lowest first."""

from dataclasses import dataclass

import numpy as np

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor, ceil_div, constant
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.operands import element_type, integer, replaced, require_choice, resized, valid_shape
from clinfer.ops.registry import normal_axis, operator

_CODING = ("bits", "radix", "group_size")


@dataclass(frozen=True)
class _Code:
    """Each group of `digits` codes is stored as one number in base `radix`."""

    radix: int
    digits: int

    @property
    def width(self) -> int:
        return int(self.radix**self.digits - 1).bit_length()

    @property
    def place_values(self) -> Tensor:
        return constant([self.radix**digit for digit in range(self.digits)], np.int64)

    def words(self, count: int, word_bits: int) -> int:
        return ceil_div(ceil_div(count, self.digits) * self.width, word_bits)


def _code(bits: int | None = None, radix: int | None = None, group_size: int | None = None) -> _Code:
    if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
        return _Code(2**bits, 1)
    code = _Code(radix or 0, group_size or 0)
    if bits is None and 2 <= code.radix <= 256 and 0 < code.digits < 63 and code.radix**code.digits < 2**63:
        return code
    raise ModelError("it needs bits from 1 to 8, or a radix from 2 to 256 and a group that fits 63 bits")


def _regrouped(g: Builder, x: Tensor, axis: int, have: int, want: int, count: int) -> Tensor:
    """Read fields of `have` bits along `axis` as `count` int64 fields of `want` bits."""

    def piece(i: Indices, step: Indices) -> Expr:
        start = ex.cast(i[axis], ex.INT64) * want
        field = start / have + ex.cast(step[0], ex.INT64)
        bits, shift = ex.cast(ex.at(x, *replaced(i, axis, field)), np.uint64), field * have - start
        distance = ex.cast(abs(shift) & 63, np.uint64)
        moved = ex.where(shift < 0, bits >> distance, bits << distance) & (2**want - 1)
        return ex.cast(
            ex.where((field < ex.argument(x.shape[axis], ex.INT64)) & (shift < want), moved, 0), ex.INT64
        )

    return g.fold("sum", valid_shape(resized(x.shape, axis, count)), [ceil_div(want, have) + 1], piece)


@operator("Pack", further=_CODING)
def pack(g: Builder, x: Tensor, *, axis: int = -1, output_type: int = 2, **coding: int) -> Tensor:
    code, axis, word = _code(**coding), normal_axis(axis, x.rank), element_type(output_type)
    require_choice("the input's type", x.dtype.name, "uint8")
    require_choice("output_type", word.name, "uint8", "uint32")
    count, word_bits = x.shape[axis], 8 * word.itemsize

    def digit(i: Indices, step: Indices) -> Expr:
        index = i[axis] * code.digits + step[0]
        v = ex.where(index < ex.argument(count), ex.cast(ex.at(x, *replaced(i, axis, index)), ex.INT64), 0)
        return ex.checked(v, v < code.radix, "a code is too large") * ex.at(code.place_values, *step)

    groups = g.fold("sum", resized(x.shape, axis, ceil_div(count, code.digits)), [code.digits], digit)
    return convert(g, _regrouped(g, groups, axis, code.width, word_bits, code.words(count, word_bits)), word)


@operator("Unpack", further=_CODING)
def unpack(g: Builder, x: Tensor, count: Tensor, *, axis: int = -1, **coding: int) -> Tensor:
    code, axis = _code(**coding), normal_axis(axis, x.rank)
    require_choice("the input's type", x.dtype.name, "uint8", "uint32")
    shape, word_bits = valid_shape(resized(x.shape, axis, integer(g, count))), 8 * x.dtype.itemsize
    if x.shape[axis] != (words := code.words(shape[axis], word_bits)):
        raise ModelError(f"{shape[axis]} codes take {words} words, not {x.shape[axis]}")
    groups = _regrouped(g, x, axis, word_bits, code.width, ceil_div(shape[axis], code.digits))

    def element(i: Indices) -> Expr:
        group = ex.at(groups, *replaced(i, axis, i[axis] / code.digits))
        return ex.cast(group / ex.at(code.place_values, i[axis] % code.digits) % code.radix, np.uint8)

    return g.generate(shape, element)
