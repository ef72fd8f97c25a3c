"""8-bit floats, which a device holds as bits, and their conversion to and from float32."""

import numpy as np

from clinfer.dtypes import FLOAT8_NAMES, dtype_named
from clinfer.ir import expr as ex
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import DType
from clinfer.ops.operands import element_type

# The bits of the mantissa, the exponent's bias, and the largest finite code.
_FORMS = {
    "float8_e4m3fn": (3, 7, 0x7E),
    "float8_e4m3fnuz": (3, 8, 0x7F),
    "float8_e5m2": (2, 15, 0x7B),
    "float8_e5m2fnuz": (2, 16, 0x7F),
}
_INFINITY = 0x7F800000
TAKERS = {  # the operators that may be given them at run time
    *("Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "GroupQueryAttention", "Shape", "Size", "If"),
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Expand"),
}


def is_float8(dtype: DType) -> bool:
    return dtype.name in _FORMS


def result_type(code: int) -> DType:
    """Of a conversion, which alone can give an 8-bit float."""
    return dtype_named(FLOAT8_NAMES[code]) if code in FLOAT8_NAMES else element_type(code)


def to_float(v: Expr) -> Expr:
    mantissa, bias, largest = _FORMS[v.dtype.name]
    bits = ex.cast(ex.bitcast(v, np.uint8), ex.INT32)
    code = bits & 0x7F
    normal = ex.bitcast((code + (127 - bias << mantissa)) << 23 - mantissa, ex.FLOAT32)
    size = ex.where(code < 1 << mantissa, ex.cast(code, ex.FLOAT32) * 2.0 ** (1 - bias - mantissa), normal)
    if v.dtype.name == "float8_e5m2":
        size = ex.where(ex.equal(code, largest + 1), np.inf, size)
    is_nan = ex.equal(bits, 0x80) if largest == 0x7F else code > (0x7E if mantissa == 3 else 0x7C)
    return ex.where(is_nan, np.nan, ex.where(bits > 0x7F, -size, size))


def from_float(v: Expr, dtype: DType, saturates: bool = True) -> Expr:
    """To the nearest, and a tie to the even one. What is too large is the largest, or an infinity or NaN."""
    (mantissa, bias, largest), bits = _FORMS[dtype.name], ex.bitcast(ex.cast(v, ex.FLOAT32), ex.INT32)
    size, shift = bits & 0x7FFFFFFF, 23 - mantissa
    finite = ex.minimum(size, _INFINITY)
    normal = (finite + ((1 << shift - 1) - 1) + (finite >> shift & 1) >> shift) - (127 - bias << mantissa)
    # Beside this power of two, a float's last bit is the type's smallest step.
    rounder = np.float32(2.0 ** (24 - bias - mantissa))
    small = ex.bitcast(ex.bitcast(finite, ex.FLOAT32) + rounder, ex.INT32) - int(rounder.view(np.int32))
    code = ex.where(size < 128 - bias << 23, small, normal)
    code = ex.minimum(code, largest if saturates else largest + 1)
    sign = bits >> 24 & 0x80
    if largest == 0x7F:  # the code of a negative zero is NaN
        code = ex.where(size > _INFINITY, 0x80, ex.where(ex.equal(code, 0), 0, code | sign))
    else:
        code = ex.where(size > _INFINITY, 0x7F, code) | sign
    return ex.bitcast(ex.cast(code, np.uint8), dtype)


def zero_of(dtype: DType) -> Expr:
    """Of any type. No literal has an 8-bit float's."""
    return ex.bitcast(ex.literal(0, np.uint8), dtype) if is_float8(dtype) else ex.literal(0, dtype)
