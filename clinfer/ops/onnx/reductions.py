"""The Reduce operators, ArgMax and ArgMin, and the softmax family."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices, Term, sizes_tensor
from clinfer.ir.expr import Expr
from clinfer.ir.layers import ReduceOp
from clinfer.ir.ordered import order_key
from clinfer.ir.tensor import Tensor
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.operands import FLOATS, NUMBERS, STANDARD, integers, require_kind, resized, widened
from clinfer.ops.registry import normal_axes, normal_axis, operator

Reduction = Callable[[Builder, Tensor, list[int]], Tensor]  # keeps the reduced axes, at size one


def _reduction(op: str, kinds: str = NUMBERS, axes_input_since: int = 18) -> Callable[[Reduction], Reduction]:
    """Register both spellings of a Reduce operator: axes as an attribute, and as an input."""

    def register(function: Reduction) -> Reduction:
        @operator(op, axes_input_since)
        def by_input(
            g: Builder,
            x: Tensor,
            axes: Tensor | Sequence[int] | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            require_kind(kinds, x)
            named = [] if axes is None else sorted({normal_axis(a, x.rank) for a in integers(g, axes)})
            reduced = named if named or noop_with_empty_axes else list(range(x.rank))
            result = function(g, x, reduced)
            kept = [size for axis, size in enumerate(x.shape) if axis not in reduced]
            return result if keepdims else result.viewed(kept)

        @operator(op)
        def by_attribute(g: Builder, x: Tensor, *, axes: Sequence[int] = (), keepdims: int = 1) -> Tensor:
            return by_input(g, x, axes, keepdims=keepdims)

        return function

    return register


def _plain(op: ReduceOp, term: Term = lambda v: v) -> Reduction:
    return lambda g, x, axes: g.reduce(op, x, axes, term=term)


@_reduction("ReduceSum", axes_input_since=13)
def reduce_sum(g: Builder, x: Tensor, axes: list[int]) -> Tensor:
    is_uniform = x.value.data is not None and x.value.size == 1 and x.has_extents
    if (
        is_uniform
        and x.dtype == ex.INT64
        and all(axis in axes or size == 1 for axis, size in enumerate(x.shape))
    ):
        assert x.value.data is not None
        if abs(each := int(x.value.data[0])) <= 1:  # a mask of ones sums to its length, which is a formula
            return sizes_tensor([each * x.size], [1] * x.rank)
    return g.reduce("sum", x, axes)


_reduction("ReduceProd")(_plain("prod"))
_reduction("ReduceMax", STANDARD)(_plain("max"))
_reduction("ReduceMin", STANDARD)(_plain("min"))
_reduction("ReduceL1")(_plain("sum", abs))
_reduction("ReduceSumSquare")(_plain("sum", lambda v: v * v))


def _real(v: Expr) -> Expr:
    return widened(v) if v.dtype.kind == "f" else ex.cast(v, ex.FLOAT64)


@_reduction("ReduceMean")
def reduce_mean(g: Builder, x: Tensor, axes: list[int]) -> Tensor:
    wide = ex.compute_type(x.dtype) if x.dtype.kind == "f" else np.dtype(f"{x.dtype.kind}8")
    count = ex.argument(prod(x.shape[axis] for axis in axes), wide)
    total = g.reduce("sum", x, axes, term=lambda v: ex.cast(v, wide))
    return g.map(lambda v: ex.cast(v / count, x.dtype), total)


@_reduction("ReduceL2")
def reduce_l2(g: Builder, x: Tensor, axes: list[int]) -> Tensor:
    squares = g.reduce("sum", x, axes, term=lambda v: _real(v) * _real(v))
    return g.map(lambda v: ex.cast(ex.call("sqrt", v), x.dtype), squares)


@_reduction("ReduceLogSum")
def reduce_log_sum(g: Builder, x: Tensor, axes: list[int]) -> Tensor:
    return g.map(lambda v: ex.cast(ex.call("log", v), x.dtype), g.reduce("sum", x, axes, term=_real))


@_reduction("ReduceLogSumExp")
def reduce_log_sum_exp(g: Builder, x: Tensor, axes: list[int]) -> Tensor:
    shift = g.map(lambda v: ex.where(abs(v) < np.inf, v, 0), g.reduce("max", x, axes, term=_real))
    total = g.reduce("sum", g.map(lambda v, top: ex.call("exp", _real(v) - top), x, shift), axes)
    return g.map(lambda v, top: ex.cast(ex.call("log", v) + top, x.dtype), total, shift)


def arg_extreme(g: Builder, x: Tensor, axis: int, largest: bool = True, last: bool = False) -> Tensor:
    """The int32 index of the extreme along `axis`, which is dropped. NaN is the extreme of either end."""
    rows = x.move_axis(axis, x.rank - 1)
    outer, length = rows.shape[:-1], rows.shape[-1]
    if length == 0 and 0 not in outer:
        raise ModelError(f"axis {axis} is empty, and has no extreme")
    element = ex.load(rows)
    key = order_key(element)
    if not largest:
        key = ex.where(ex.is_nan(element), key, ~key) if x.dtype.kind == "f" else ~key
    top = int(np.iinfo(np.int32).max)

    def rank(index: Expr) -> Expr:
        """Greater for the index that wins a tie. It is its own inverse."""
        return index if last else top - index

    if key.dtype == ex.INT32:
        # One pass, with the index in the low half of what is compared.
        pairs = g.fold(
            "max", outer, [length], lambda _, k: ex.cast(key, ex.INT64) * 2**32 + ex.cast(rank(*k), ex.INT64)
        )
        return g.map(lambda pair: rank(ex.cast(pair & top, ex.INT32)), pairs)
    keys = g.generate(rows.shape, lambda _: key)
    is_best = ex.equal(ex.load(keys), ex.load(g.reduce("max", keys, [len(outer)]).expand(rows.shape)))
    return g.map(rank, g.fold("max", outer, [length], lambda _, k: ex.where(is_best, rank(*k), -1)))


def _arg_operator(op: str, largest: bool) -> None:
    @operator(op)
    def lower(
        g: Builder, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        require_kind(NUMBERS, x)
        axis = normal_axis(axis, x.rank)
        index = convert(g, arg_extreme(g, x, axis, largest, bool(select_last_index)), ex.INT64)
        return index.viewed(resized(x.shape, axis, 1)) if keepdims else index


_arg_operator("ArgMax", largest=True)
_arg_operator("ArgMin", largest=False)


def log_softmax(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The greatest element's term of exactly 1 is kept out of the sum, where it would hide small ones."""
    return g.normalize(
        x,
        axes,
        [
            ("max", lambda v: v),
            ("sum", lambda v, top: ex.where(v < top, ex.call("exp", v - top), 0)),
            ("sum", lambda v, top, _: ex.where(v < top, 0, v - top + 1)),
        ],
        lambda v, top, lesser, ties: v - top - ex.call("log1p", lesser + (ties - 1)),
    )


def _hardmax(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`axes` are neighbours."""
    if x.size == 0:
        return x
    axis, end = axes[0], axes[-1] + 1
    merged = g.reshape(x, (*x.shape[:axis], prod(x.shape[axis:end]), *x.shape[end:]))
    winner = arg_extreme(g, merged, axis)

    def element(i: Indices) -> Expr:
        return ex.cast(ex.equal(i[axis], ex.at(winner, *i[:axis], *i[axis + 1 :])), x.dtype)

    return g.generate(merged.shape, element, merged).viewed(x.shape)


def _row_operator(op: str, function: Callable[[Builder, Tensor, Sequence[int]], Tensor]) -> None:
    @operator(op, 13)
    def along_axis(g: Builder, x: Tensor, *, axis: int = -1) -> Tensor:
        require_kind(FLOATS, x)
        return function(g, x, normal_axes([axis], x.rank))

    @operator(op)
    def from_axis_on(g: Builder, x: Tensor, *, axis: int = 1) -> Tensor:
        require_kind(FLOATS, x)
        return function(g, x, range(normal_axis(axis, x.rank), x.rank))


_row_operator("Softmax", lambda g, x, axes: g.softmax(x, axes))
_row_operator("LogSoftmax", log_softmax)
_row_operator("Hardmax", _hardmax)
