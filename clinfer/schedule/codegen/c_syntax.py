"""How each operation of an expression is written in OpenCL C."""

import math

import numpy as np

from clinfer.ir.expr import BOOL, FLOAT16, FLOAT64, FLOAT_FUNCTIONS, Expr
from clinfer.ir.tensor import DType
from clinfer.schedule.storage import value_type

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"},
    **{"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "uncorrected_div": "/"},
}


def repeats_arguments(node: Expr) -> bool:
    return node.op in ("min", "max", "abs") or (node.op in ("div", "rem") and node.dtype.kind != "f")


def c_literal(number: float, dtype: DType) -> str:
    if dtype.kind != "f":
        bits = f"{int(number) % 2**64:#x}UL" if dtype.itemsize == 8 else f"{int(number) % 2**32:#x}U"
        return (
            str(int(number))
            if value_type(dtype) == "int" and abs(int(number)) < 2**31
            else f"(({value_type(dtype)}){bits})"
        )
    if math.isfinite(number):
        return f"({float(number)!r}{'' if dtype == FLOAT64 else 'f'})"
    return (
        f"(({value_type(dtype)}){'NAN' if math.isnan(number) else 'INFINITY' if number > 0 else '-INFINITY'})"
    )


def c_extreme(op: str, left: str, right: str, dtype: DType) -> str:
    """Unlike `fmin` and `fmax`, this keeps a NaN."""
    is_nan = f" | ({left} != {left})" if dtype.kind == "f" else ""
    return f"(({left} {'<' if op == 'min' else '>'} {right}){is_nan} ? {left} : {right})"


def _cast(text: str, source: DType, target: DType, lanes: int) -> str:
    if target == BOOL:
        return f"({text} != 0)"
    if target == FLOAT16:
        if lanes > 1:
            return f"round_to_halves{lanes}({text})"
        return f"round_to_half((float){text})"
    if value_type(source) == value_type(target) and source != BOOL:
        return text
    if source.kind == "f" and target.kind != "f" and target.itemsize < 4:
        text = _cast(text, source, np.dtype(np.int32), lanes)  # so that it wraps, as NumPy's does
    if lanes == 1:
        return f"(({value_type(target)}){text})"
    return f"convert_{value_type(target, lanes)}({'-' if source == BOOL else ''}{text})"


def _bitcast(text: str, source: DType, target: DType, lanes: int) -> str:
    if source == FLOAT16:
        return f"as_{value_type(target)}(half_to_bits({text}))"
    if target == FLOAT16:
        return f"bits_to_half(as_ushort({text}))"
    if BOOL in (source, target):
        return _cast(text, source, target, 1)
    return f"as_{value_type(target, lanes)}({text})"


def _integer(node: Expr, args: list[str], lanes: int) -> str | None:
    """Integer operations that C leaves undefined somewhere, or widens."""
    name = value_type(node.dtype)
    signed = node.dtype.kind == "i"
    if node.op in ("div", "rem"):
        a, b = args
        minus_one = f"{b} == -1 ? {'0 - ' + a if node.op == 'div' else '0'} : " if signed else ""
        return f"(({name})({b} == 0 ? 0 : {minus_one}{a} {'/' if node.op == 'div' else '%'} {b}))"
    if node.op in ("add", "sub", "mul", "shl") and lanes == 1:
        wrapping = "ulong" if node.dtype.itemsize == 8 else "uint"
        return f"(({name})(({wrapping}){args[0]} {_INFIX[node.op]} ({wrapping}){args[1]}))"
    return None


def c_operation(node: Expr, args: list[str], lanes: int) -> str:
    """`node` applied to `args`, which have the same number of lanes, a scalar condition aside."""
    op, dtype = node.op, node.dtype
    if op == "cast":
        return _cast(args[0], node.args[0].dtype, dtype, lanes)
    if op == "bitcast":
        return _bitcast(args[0], node.args[0].dtype, dtype, lanes)
    if op == "where":
        return f"({args[0]} ? {args[1]} : {args[2]})"
    if op == "uncorrected_sqrt":
        return f"sqrt({args[0]})"
    if op.startswith("native_"):
        return f"{op}{lanes}({args[0]})"
    if op in ("multiply_add", "bounded"):
        return f"{op}_{value_type(dtype, lanes)}({', '.join(args)})"
    if op in FLOAT_FUNCTIONS or op in ("pow", "fmin", "fmax") or (op == "rem" and dtype.kind == "f"):
        return f"{'fmod' if op == 'rem' else op}({', '.join(args)})"
    if dtype.kind in "iu" and (text := _integer(node, args, lanes)):
        return text
    if op in ("min", "max") and dtype == BOOL:
        return f"({args[0]} {'&' if op == 'min' else '|'} {args[1]})"
    if op in ("min", "max"):
        bound = node.args[1].number
        if bound is not None and not math.isnan(bound):
            return f"({args[0]} {'>' if op == 'min' else '<'} {args[1]} ? {args[1]} : {args[0]})"
        return c_extreme(op, args[0], args[1], dtype)
    if op == "abs" and value_type(dtype) == "float":
        suffix = str(lanes) * (lanes > 1)
        return (
            f"as_float{suffix}(as_int{suffix}({args[0]}) & 0x7fffffff)"  # fabs is a call on some CPU drivers
        )
    if op == "abs":
        text = f"({args[0]} <= 0 ? 0 - {args[0]} : {args[0]})"
    elif op in ("neg", "not"):
        text = f"({'-' if op == 'neg' else '!' if dtype == BOOL else '~'}{args[0]})"
    else:
        text = f"({args[0]} {_INFIX[op]} {args[1]})"
    return f"(({value_type(dtype)}){text})" if dtype.kind in "iu" and dtype.itemsize < 4 else text
