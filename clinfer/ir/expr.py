"""Scalar expressions: what a layer computes for each element.

Expressions are interned, so `is` compares structure. `==` is therefore not overloaded: use `equal`.
Operands of one operation share a type; a Python number takes the type of its partner.
float16 is computed in float32, and rounded only by `cast` and when stored.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike

from clinfer.errors import ModelError
from clinfer.ir.extent import Extent, is_free, plain
from clinfer.ir.tensor import POSITIONS, DType, Tensor, Value

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

FLOAT_FUNCTIONS = frozenset(
    {"exp", "expm1", "log", "log1p", "sqrt", "erf", "floor", "ceil", "rint", "trunc"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
)
# A last bit of an operand can change their results by a whole step.
STEPPED = ("floor", "ceil", "rint", "trunc", "rem", "bitcast")
COMPARISONS = ("lt", "le", "eq")

_interned: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()


class Expr:
    __slots__ = ("__weakref__", "args", "below", "dtype", "op", "payload")
    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators

    op: str
    dtype: DType
    args: tuple[Expr, ...]
    payload: Any
    below: tuple[Expr, ...] | None  # all that it is made of, once `walk` has found that

    def __new__(cls, op: str, dtype: DType, args: tuple[Expr, ...] = (), payload: Any = None) -> Expr:
        key = (op, dtype, args, payload.tobytes() if isinstance(payload, np.generic) else payload)
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = super().__new__(cls)
            found.op, found.dtype, found.args, found.payload = op, dtype, args, payload
            found.below = None if args else ()
        return found

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})" if self.args else self.op

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value while lowering: use where(), & and |")

    @property
    def number(self) -> float | None:
        """The value, if this is a constant."""
        return float(self.payload) if self.op in ("literal", "argument") else None

    def __add__(self, other: Operand) -> Expr:
        return _binary("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return _binary("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return _binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return _binary("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return _binary("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return _binary("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        """Integers divide as in C, towards zero; by zero they give zero."""
        return _binary("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return _binary("div", other, self)

    def __mod__(self, other: Operand) -> Expr:
        """As in C: the result has the sign of the dividend."""
        return _binary("rem", self, other)

    def __neg__(self) -> Expr:
        return Expr("neg", self.dtype, (self,))

    def __abs__(self) -> Expr:
        return Expr("abs", self.dtype, (self,))

    def __invert__(self) -> Expr:
        return Expr("not", self.dtype, (self,))

    def __and__(self, other: Operand) -> Expr:
        return _binary("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return _binary("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return _binary("xor", self, other)

    def __lshift__(self, other: Operand) -> Expr:
        """Defined for counts below the type's width, as is `>>`."""
        return _binary("shl", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return _binary("shr", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return _binary("lt", self, other, BOOL)

    def __le__(self, other: Operand) -> Expr:
        return _binary("le", self, other, BOOL)

    def __gt__(self, other: Operand) -> Expr:
        return _binary("lt", other, self, BOOL)

    def __ge__(self, other: Operand) -> Expr:
        return _binary("le", other, self, BOOL)


Operand = Expr | float | np.generic


def compute_type(dtype: DType) -> DType:
    return FLOAT32 if dtype == FLOAT16 else dtype


def literal(number: Any, dtype: DTypeLike) -> Expr:
    """A constant written into the kernel's text."""
    dtype, number = np.dtype(dtype), int(number) if isinstance(number, Extent) else number
    if dtype.kind != "f" and number != int(number):
        raise ModelError(f"{number} is not a value of type {dtype}")
    with np.errstate(over="ignore"):
        return Expr("literal", dtype, payload=compute_type(dtype).type(number))


def argument(number: Any, dtype: DTypeLike = INT32) -> Expr:
    """A constant passed at launch. Use it for whatever depends on shapes, so that kernels are shared."""
    if is_free(number):
        if not -(2**31) <= number < 2**31:
            return argument(int(number), dtype)
        return cast(Expr("size", INT32, payload=plain(number)), dtype)
    fixed = literal(number, dtype)
    return Expr("argument", fixed.dtype, payload=fixed.payload)


def load(tensor: Tensor) -> Expr:
    """The element of `tensor` whose place in row-major order is that of the element being computed."""
    value = tensor.value
    content = value.formulas if value.data is None and value.dtype.kind != "f" else value.data
    if (
        content is not None
        and tensor.size
        and not any(s for _, s in tensor.dims)
        and not is_free(tensor.offset)
        and (value.dtype.itemsize > 1 or "float8" not in value.dtype.name)  # no argument has such a type
    ):
        return argument(content[tensor.offset], tensor.dtype)
    return Expr("load", tensor.dtype, payload=tensor)


def position(shape: tuple[int, ...], axis: int) -> Expr:
    """The int32 index along `axis` of the element being computed."""
    return load(Tensor(POSITIONS, shape, tuple(int(a == axis) for a in range(len(shape)))))


def at(tensor: Tensor, *indices: Expr | int) -> Expr:
    """The element at computed indices. Out of range, it is some other element of the same storage."""
    if len(indices) != tensor.rank:
        raise ModelError(f"{len(indices)} indices for a tensor of rank {tensor.rank}")
    if tensor.size == 0:
        return literal(0, tensor.dtype)
    address = argument(
        tensor.offset + sum(i * s for i, s in zip(indices, tensor.strides) if not isinstance(i, Expr))
    )
    for index, stride in zip(indices, tensor.strides):
        if isinstance(index, Expr) and (stride or index.op == "check"):
            address += cast(index, INT32) if stride == 1 else cast(index, INT32) * argument(stride)
    return Expr("read", tensor.dtype, (address,), tensor.value)


def checked(result: Expr, holds: Expr, message: str) -> Expr:
    """`result`, but the run fails with `message` if `holds` is false for an element that uses it."""
    return Expr("check", result.dtype, (result, holds), message)


def accumulator(dtype: DType) -> Expr:
    """The layer's own result, before its epilogue."""
    return Expr("accumulator", dtype)


def statistic(stage: int, dtype: DType) -> Expr:
    """What an earlier stage of a Normalize layer reduced this row to."""
    return Expr("statistic", dtype, payload=stage)


def operand(index: int, dtype: DType) -> Expr:
    """One of the values that a Recurrent layer gives its updates."""
    return Expr("operand", dtype, payload=index)


def _pair(left: Operand, right: Operand) -> tuple[Expr, Expr]:
    if not isinstance(left, Expr):
        assert isinstance(right, Expr)
        left = (argument if is_free(left) else literal)(left, right.dtype)  # type: ignore[arg-type]
    if not isinstance(right, Expr):
        right = (argument if is_free(right) else literal)(right, left.dtype)  # type: ignore[arg-type]
    if left.dtype != right.dtype:
        raise ModelError(f"operands have different types, {left.dtype} and {right.dtype}")
    return left, right


def _binary(op: str, left: Operand, right: Operand, dtype: DType | None = None) -> Expr:
    pair = _pair(left, right)
    return Expr(op, pair[0].dtype if dtype is None else dtype, pair)


def equal(left: Operand, right: Operand) -> Expr:
    return _binary("eq", left, right, BOOL)


def is_nan(x: Expr) -> Expr:
    return ~equal(x, x)


def minimum(left: Operand, right: Operand) -> Expr:
    """NaN wins, here and in `maximum`."""
    return _binary("min", left, right)


def maximum(left: Operand, right: Operand) -> Expr:
    return _binary("max", left, right)


def power(base: Expr, exponent: Operand) -> Expr:
    """For floating types."""
    base, exponent = _pair(base, exponent)
    if exponent.number in (1, 2, 3):
        return {1.0: base, 2.0: base * base, 3.0: base * base * base}[exponent.number]
    return Expr("pow", base.dtype, (base, exponent))


def multiply_add(a: Expr, b: Operand, c: Operand) -> Expr:
    """For float32. It may round only once, so the product must be no value of the model."""
    return Expr("multiply_add", a.dtype, (*_pair(a, b), _pair(a, c)[1]))


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    if condition.dtype != BOOL:
        raise ModelError(f"a condition must be bool, not {condition.dtype}")
    pair = _pair(if_true, if_false)
    return Expr("where", pair[0].dtype, (condition, *pair))


def call(function: str, x: Expr) -> Expr:
    """One of FLOAT_FUNCTIONS."""
    assert function in FLOAT_FUNCTIONS
    if x.dtype.kind != "f":
        raise ModelError(f"{function} needs a floating type, not {x.dtype}")
    return Expr(function, x.dtype, (x,))


def cast(x: Expr, dtype: DTypeLike) -> Expr:
    """As in C: floats truncate, and integers wrap."""
    return x if x.dtype == dtype else Expr("cast", np.dtype(dtype), (x,))


def bitcast(x: Expr, dtype: DTypeLike) -> Expr:
    """The same bits as another type of the same width."""
    assert x.dtype.itemsize == np.dtype(dtype).itemsize
    return x if x.dtype == dtype else Expr("bitcast", np.dtype(dtype), (x,))


def _below(root: Expr) -> tuple[Expr, ...]:
    if root.below is None:
        order: dict[Expr, None] = {}
        stack = [(root, iter(root.args))]
        while stack:
            for arg in stack[-1][1]:
                if arg not in order:
                    stack.append((arg, iter(arg.args)))
                    break
            else:
                order[stack.pop()[0]] = None
        root.below = tuple(order)[:-1]  # without itself, which would be a cycle
    return root.below


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every distinct node, each after its arguments."""
    nodes: list[Expr] = []
    for root in roots:
        nodes += (*_below(root), root)
    return list(dict.fromkeys(nodes))


def rewrite(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Rebuild from the leaves up, replacing each node for which `rule` returns one."""
    new: dict[Expr, Expr] = {}
    for node in walk([root]):
        args = tuple([new[arg] for arg in node.args])
        rebuilt = node if args == node.args else Expr(node.op, node.dtype, args, node.payload)
        replacement = rule(rebuilt)
        new[node] = rebuilt if replacement is None else replacement
    return new[root]


def source(node: Expr) -> Value | None:
    """The memory that this one node reads."""
    value: Value | None = (
        node.payload.value if node.op == "load" else node.payload if node.op == "read" else None
    )
    return None if value is POSITIONS else value
