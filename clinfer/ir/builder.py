"""What operators call to append layers. Constants fold at once, and shape arithmetic stays a formula."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Literal

import numpy as np

from clinfer import limits
from clinfer.errors import ModelError, UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.expr import Expr
from clinfer.ir.extent import Extent, all_same, divides, is_free, same, settled
from clinfer.ir.integer import Blocks, Quantized
from clinfer.ir.layers import Conv, Layer, Map, MatMul, Normalize, Origin, Pool, Reduce, ReduceOp, Window
from clinfer.ir.reference import evaluate, identity
from clinfer.ir.size_arithmetic import Element, NoFormulaError, Ratio, addresses, evaluate_sizes, is_small
from clinfer.ir.tensor import (
    TEXEL,
    Array,
    DType,
    Shape,
    Tensor,
    Value,
    allocate,
    broadcast_shape,
    constant,
    empty,
    round_up,
)
from clinfer.spool import spooled

MAX_ELEMENTS = 2**31 - 2**16  # kernels index with int32, and round their grids up
_MOST_FOLDED_TERMS = 2**25
Indices = list[Expr]
Term = Callable[..., Expr]


class NotStaticError(UnsupportedError):
    """One plan cannot hold the graph. The engine runs it as several."""


def check_size(shape: Sequence[int], dtype: DType) -> None:
    """Call it before making an array whose shape the model chooses."""
    limits.TENSOR_BYTES.check(prod(shape) * dtype.itemsize, f"a tensor of shape {list(shape)}")


def _is_light(layer: Layer) -> bool:
    """NumPy holds every term of a reduction, and all of a window's padding. The device holds neither."""
    if isinstance(layer, Conv | Pool):
        w = layer.window
        reach = (p + o * s + k * d for p, o, s, k, d in zip(w.pads, w.output, w.strides, w.size, w.dilations))
        return prod(reach) * layer.x.shape[0] * layer.x.shape[3] <= _MOST_FOLDED_TERMS
    return not isinstance(layer, Reduce) or layer.flops <= _MOST_FOLDED_TERMS


def storage_order(like: Tensor | None, rank: int) -> tuple[list[int], bool]:
    """The axis order and padding that keep a result laid out as `like` is."""
    if like is None or like.rank != rank or not rank or like.is_constant:
        return list(range(rank)), False
    moving = [axis for axis in range(rank) if like.shape[axis] > 1 and like.strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: -abs(like.strides[axis])))
    order = [next(by_stride) if axis in moving else axis for axis in range(rank)]
    if not like.value.padded:
        return order, False
    lanes = [a for a in order if like.strides[a] == 1 and (a == 1 or same(like.shape[a], like.value.cols))]
    if not lanes:
        return order, False
    return [axis for axis in order if axis != lanes[-1]] + lanes[-1:], True


def in_texels(x: Tensor) -> bool:
    """Whether the last axis can be read four lanes at a time, any spare lanes being zero."""
    *outer, cols = x.shape
    steps = [x.offset, *(stride for size, stride in zip(outer, x.strides) if size > 1)]
    if not all(divides(TEXEL, step) for step in steps):
        return False
    if cols > 1 and x.strides[-1] != 1:
        return False
    return divides(TEXEL, cols) or (x.value.padded and same(x.value.cols, cols))


def _without_repeats(x: Tensor) -> Tensor:
    """`x` with one element along each axis on which it is known not to change."""
    shape = tuple(size if stride else min(size, 1) for size, stride in zip(x.shape, x.strides))
    once = Tensor(x.value, shape, x.strides, x.offset)
    if x.dtype == np.bool_ and once.is_constant and x.size and once.array().all() == once.array().any():
        return replace(x, shape=(1,) * x.rank)
    return once


def _store_formulas(value: Value, elements: Sequence[Element]) -> None:
    if any(isinstance(element, Ratio) or is_free(element) for element in elements):
        value.formulas, value.from_sizes = list(elements), True
    else:
        value.data = np.array([int(x) if isinstance(x, Extent) else x for x in elements], value.dtype)


def _follow_sizes(layer: Layer) -> None:
    if is_small(layer) and all(v.data is not None or v.formulas is not None for v in layer.sources()):
        with suppress(NoFormulaError):
            _store_formulas(layer.output, evaluate_sizes(layer, lambda v, at: (v.formulas or [])[at]))


def sizes_tensor(elements: Sequence[Element], shape: Sequence[int], dtype: DType = ex.INT64) -> Tensor:
    """Integers that may be free. No layer writes them, unless `with_size_writers` finds one reading them."""
    result = allocate(shape, dtype)
    _store_formulas(result.value, [x if isinstance(x, Extent) else dtype.type(x) for x in elements])
    return result


def with_size_writers(layers: Sequence[Layer]) -> list[Layer]:
    written, result = set[Value](), list[Layer]()
    for layer in layers:
        for value in layer.sources():
            if value.formulas is not None and value.dtype.kind != "f" and value not in written:
                written.add(value)
                place = ex.position((value.size,), 0)
                element, *others = (ex.argument(size, value.dtype) for size in value.formulas)
                for index, other in enumerate(others, 1):
                    element = ex.where(place < index, element, other)
                result.append(Map(output=value, expr=element, origins=layer.origins[:1]))
        result.append(layer)
    return result


@dataclass
class FixedState:
    """See `fixed_state.py`."""

    past: Tensor  # as the model sees it
    old: Tensor  # the version that is read, which holds anything until there is a past
    new: Tensor
    order: Sequence[int]  # of the axes in memory
    has_past: Expr
    present: Tensor | None = None  # as the model sees it, once a layer writes it


@dataclass(frozen=True)
class PagedState:
    """See `paged.py`. For a state of fixed size, the `table` has the row that each sequence writes."""

    pool: Tensor
    table: Tensor  # int32 [sequences, tokens], the new ones included
    padding: Tensor  # int32 [sequences]: how many tokens each lacks of the longest
    past: Tensor  # stands for the earlier tokens in shapes and in joins; no layer may read it


class Builder:
    """Axes passed to these methods are never negative."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.origins: tuple[Origin, ...] = ()
        self.opset = 0  # of the node being lowered
        self.wanted: tuple[bool, ...] = ()  # which of that node's outputs have a name
        self.folds = True  # off while an operator expands weights that should stay small on the device
        self.dequantized: dict[Tensor, Quantized] = {}  # lets a product use the integers behind its floats
        self.packed: dict[Value, tuple[Tensor, Blocks]] = {}  # the same, for weights that stay packed
        self.negated: dict[Value, tuple[Tensor, Tensor]] = {}  # each result, and its operand
        self.reshaped: dict[Tensor, Tensor] = {}  # each copy that a reshape made, and its original
        self.doubled: dict[Tensor, Tensor] = {}  # each picture of pixels repeated 2x2, and its original
        self.counts: set[Value] = set()  # ranges of a free length, with no negative element
        self.uneven_spectra: set[Value | None] = set()  # of real signals whose length is no power of two
        self.states: dict[str, tuple[Tensor, int]] = {}  # by slot: all that it holds, and the axis that grows
        self.private_slots: dict[str, int] = {}  # that one node lays out: the rows of its ring, or else 0
        self.fixed_states: dict[str, FixedState] = {}  # by slot
        self.paged_states: dict[str, PagedState] = {}  # by slot

    def value(self, tensor: Tensor) -> Array:
        """The content of a tensor that steers lowering, such as a shape or a list of axes."""
        if tensor.is_constant or tensor.size == 0:
            return tensor.array(None if tensor.size else np.empty(0, tensor.dtype))
        if tensor.dtype.kind in "biu" and (known := self.formulas(tensor)) is not None:
            return np.array([int(size) for size in known], tensor.dtype).reshape(tensor.shape)
        return self.resolve(tensor)

    def sizes(self, tensor: Tensor) -> list[int]:
        """`value` for integers, flat. Those that follow from free sizes stay free."""
        known = self.formulas(tensor)
        elements = self.value(tensor).flat if known is None else known
        return [size if isinstance(size, Extent) else int(size) for size in elements]

    def formulas(self, tensor: Tensor) -> list[Element] | None:
        """Each element, if formulas give them all."""
        flat = tensor.value.formulas
        return None if flat is None else [flat[at] for at in addresses(tensor)]

    def resolve(self, tensor: Tensor) -> Array:
        raise NotStaticError("it needs a shape or setting that is known only at run time")

    def emit(self, layer: Layer, result: Tensor) -> Tensor:
        """Append `layer`, whose output `result` views; or compute it now if it reads only constants."""
        if result.size == 0:
            return empty(result.shape, result.dtype)
        if layer.output.extent > MAX_ELEMENTS:
            raise UnsupportedError(f"a tensor of shape {list(result.shape)} has over {MAX_ELEMENTS} elements")
        check_size(result.shape, result.dtype)
        output, sources = layer.output, layer.sources()
        if self.folds and all(value.data is not None or value.from_sizes for value in sources):
            if all(value.data is not None for value in sources) and not layer.has_extents:
                if _is_light(layer):
                    output.data = spooled(evaluate(layer, {}))
            else:
                output.from_sizes = True
                _follow_sizes(layer)
        if output.data is None and (output.formulas is None or output.dtype.kind == "f"):
            self.layers.append(replace(layer, origins=self.origins))
        return result

    def map(self, function: Term, *inputs: Tensor) -> Tensor:
        """`function` of the elements of `inputs`, broadcast together."""
        full_shape = broadcast_shape(*(x.shape for x in inputs))
        # What repeats along an axis is computed once, so that a mask for each key stays linear in size.
        inputs = tuple(map(_without_repeats, inputs))
        shape = broadcast_shape(*(x.shape for x in inputs))
        computed = [x for x in inputs if not x.is_constant and x.shape == shape]
        like = max(computed, key=lambda x: (all(s for _, s in x.dims), x.value.padded), default=None)
        shape = tuple(map(settled, shape))
        order, padded = storage_order(like, len(shape))
        element = function(*(ex.load(x.expand(shape).permute(order)) for x in inputs))
        result = allocate(shape, element.dtype, order, padded)
        return self.emit(Map(output=result.value, expr=element), result).expand(full_shape)

    def generate(
        self, shape: Sequence[int], function: Callable[[Indices], Expr], like: Tensor | None = None
    ) -> Tensor:
        """`function` of each element's int32 indices; it reads tensors with `expr.at`.

        Pass the main input as `like` when the axes mean the same, so that channels stay last.
        """
        shape = tuple(map(settled, shape))
        order, padded = storage_order(like, len(shape))
        stored = tuple(shape[axis] for axis in order)
        element = function([ex.position(stored, order.index(axis)) for axis in range(len(shape))])
        result = allocate(shape, element.dtype, order, padded)
        return self.emit(Map(output=result.value, expr=element), result)

    def copy(self, x: Tensor, padded: bool = False) -> Tensor:
        """A row-major copy."""
        result = allocate(x.shape, x.dtype, padded=padded)
        if x.value.label is not None and x.is_constant and x.size == x.value.size:
            # Rearranged weights are the same for every input shape too, so they are packed only once.
            result.value.label = repr((x.value.label, x.shape, x.strides, x.offset, padded))
        return self.emit(Map(output=result.value, expr=ex.load(x)), result)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if (original := self.reshaped.get(x)) and all_same(original.shape, shape):
            return original
        if view := x.view(shape):
            return view
        result = self._shuffled_channels(x, shape) or self.copy(x).viewed(shape)
        if x.value.data is None and x.value.state is None:
            self.reshaped[result] = x
        return result

    def _shuffled_channels(self, x: Tensor, shape: Sequence[int]) -> Tensor | None:
        """Merging the axes between the batch and the pixels leaves channels last, if they were."""
        if len(shape) != 4 or x.rank < 5 or x.value.data is not None or is_free(shape[1]):
            return None
        channels = range(1, x.rank - 2)
        if not all_same((x.shape[0], *x.shape[-2:]), (shape[0], *shape[2:])):
            return None
        if not any(same(x.strides[axis], 1) for axis in channels):
            return None
        pixels = x.permute([0, x.rank - 2, x.rank - 1, *channels])
        result = allocate((shape[0], *shape[2:], shape[1]), x.dtype, padded=True)
        return self.emit(Map(output=result.value, expr=ex.load(pixels)), result).move_axis(3, 1)

    def texels(self, x: Tensor) -> Tensor:
        return x if in_texels(x) else self.copy(x, padded=True)

    def reduce(
        self, op: ReduceOp, x: Tensor, axes: Sequence[int], keepdims: bool = True, term: Term = lambda v: v
    ) -> Tensor:
        """Combine `term` of each element along `axes`."""
        order, _ = storage_order(x, x.rank)
        kept = [axis for axis in order if axis not in axes]
        element = term(ex.load(x.permute(kept + [axis for axis in order if axis in axes])))
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        result = allocate(shape, element.dtype, [*axes, *kept])
        result = self._reduction(op, element, prod(x.shape[axis] for axis in axes), result)
        return result if keepdims else result.viewed([s for a, s in enumerate(shape) if a not in axes])

    def fold(
        self,
        op: ReduceOp,
        shape: Sequence[int],
        steps: Sequence[int],
        function: Callable[[Indices, Indices], Expr],
        like: Tensor | None = None,
    ) -> Tensor:
        """`generate`, combining `function(indices, step_indices)` over a grid of `steps`."""
        shape = tuple(map(settled, shape))
        order, padded = storage_order(like, len(shape))
        space = (*(shape[axis] for axis in order), *steps)
        element = function(
            [ex.position(space, order.index(axis)) for axis in range(len(shape))],
            [ex.position(space, axis) for axis in range(len(shape), len(space))],
        )
        return self._reduction(op, element, prod(steps), allocate(shape, element.dtype, order, padded))

    def _reduction(self, op: ReduceOp, term: Expr, steps: int, result: Tensor) -> Tensor:
        if steps == 0:
            return constant(identity(op, result.dtype), result.dtype).expand(result.shape)
        own = ex.accumulator(term.dtype)
        return self.emit(Reduce(output=result.value, expr=own, op=op, term=term, steps=steps), result)

    def normalize(
        self, x: Tensor, axes: Sequence[int], stages: Sequence[tuple[ReduceOp, Term]], function: Term
    ) -> Tensor:
        """One kernel for floats: reduce along `axes` in stages, then compute each element.

        Every term, and `function`, takes the element and then the results of the stages before it.
        """
        stored, padded = storage_order(x, x.rank)
        order = [axis for axis in stored if axis not in axes] + [axis for axis in stored if axis in axes]
        element = ex.load(x.permute(order))
        known: list[Expr] = []
        terms = []
        for index, (_, term) in enumerate(stages):
            terms.append(term(element, *known))
            known.append(ex.statistic(index, terms[-1].dtype))
        final = function(element, *known)
        result = allocate(x.shape, final.dtype, order, padded and list(axes) == stored[-1:])
        layer = Normalize(
            output=result.value,
            expr=final,
            ops=tuple(op for op, _ in stages),
            terms=tuple(terms),
            length=prod(x.shape[axis] for axis in axes),
        )
        return self.emit(layer, result)

    def softmax(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self.normalize(
            x,
            axes,
            [("max", lambda v: v), ("sum", lambda v, top: ex.call("exp", v - top))],
            lambda v, top, total: ex.call("exp", v - top) / total,
        )

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """The product of matrices of rank two or more, with their batch axes broadcast."""
        if a.shape[-1] != b.shape[-2]:
            raise ModelError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
        if a.dtype != b.dtype:
            raise ModelError(f"operands have different types, {a.dtype} and {b.dtype}")
        batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
        a, b = a.expand(batch + a.shape[-2:]), b.expand(batch + b.shape[-2:])
        shape = (*batch, a.shape[-2], b.shape[-1])
        if ex.compute_type(a.dtype) != ex.FLOAT32 or a.shape[-1] == 0:
            return self.fold(
                "sum", shape, a.shape[-1:], lambda i, k: ex.at(a, *i[:-1], *k) * ex.at(b, *i[:-2], *k, i[-1])
            )
        result = allocate(shape, a.dtype)
        return self.emit(MatMul(output=result.value, expr=ex.accumulator(a.dtype), a=a, b=b), result)

    def conv2d(self, x: Tensor, weight: Tensor, window: Window, groups: int) -> Tensor:
        """float32 or float16 convolution. Shapes are ONNX's, with channels on axis 1."""
        x, weight = x.move_axis(1, 3), weight.move_axis(1, 3)
        filters, depth = weight.shape[0], weight.shape[3]
        fanout = filters // groups
        pixels = (x.shape[0], *window.output)
        if x.size == 0 or weight.size == 0:
            return constant(0, x.dtype).expand((*pixels, filters)).move_axis(3, 1)
        if groups > 1 and depth == 1:
            # Repeating each channel turns a channel multiplier into a plain depthwise layer.
            repeated = x.viewed((*x.shape, 1)).expand((*x.shape, fanout))
            x, groups = self.reshape(repeated, (*x.shape[:3], filters)), filters
        elif groups > 1 and (depth % TEXEL or fanout % TEXEL):
            x = self._pad_groups(x, 3, groups)
            weight = self._pad_groups(self._pad_groups(weight, 3, 1), 0, groups)
            wide = self.conv2d(x.move_axis(3, 1), weight.move_axis(3, 1), window, groups).move_axis(1, 3)
            used = wide.viewed((*pixels, groups, weight.shape[0] // groups)).slice(4, 0, fanout)
            return self.reshape(used, (*pixels, filters)).move_axis(3, 1)
        result = allocate((*pixels, filters), x.dtype, padded=True)
        own = ex.accumulator(x.dtype)
        layer = Conv(
            output=result.value, expr=own, x=self.texels(x), weight=weight, window=window, groups=groups
        )
        return self.emit(layer, result).move_axis(3, 1)

    def _pad_groups(self, x: Tensor, axis: int, groups: int) -> Tensor:
        """Fill each of the groups along `axis` up to whole texels with zeros."""
        size = x.shape[axis] // groups
        if size % TEXEL == 0:
            return x
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        split = x.viewed((*before, groups, size, *after))
        shape: Shape = (*before, groups, round_up(size, TEXEL), *after)
        filled = self.generate(
            shape, lambda i: ex.where(i[axis + 1] < ex.argument(size), ex.at(split, *i), 0)
        )
        return filled.viewed((*before, groups * shape[axis + 1], *after))

    def pool2d(
        self, op: Literal["sum", "max"], x: Tensor, window: Window, counts: Tensor | None = None
    ) -> Tensor:
        """Of float32 or float16; or of bytes, into float32. Shapes are ONNX's, with channels on axis 1.

        `counts` has a float32 for each output pixel, which divides the sum before it can overflow a half.
        """
        x = self.texels(x.move_axis(1, 3))
        dtype = x.dtype if x.dtype.kind == "f" else ex.FLOAT32
        result = allocate((x.shape[0], *window.output, x.shape[3]), dtype, padded=True)
        own = ex.accumulator(dtype)
        if counts is not None:
            count = ex.load(counts.expand(window.output).viewed((*window.output, 1)).expand(result.shape))
            own = ex.cast(ex.cast(own, ex.FLOAT32) / count, dtype)
        layer = Pool(output=result.value, expr=own, op=op, x=x, window=window)
        return self.emit(layer, result).move_axis(3, 1)
