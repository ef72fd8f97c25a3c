"""Proves from a model's layers that each file of a batch gets the result that it would get alone.

A value that depends on the files lies in memory as [outer, file, inner]. A layer keeps that form if, for each
file, it reads only that file's part of such values, at the same places, and the same content of all others.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from clinfer.errors import ClinferError
from clinfer.ir import expr as ex
from clinfer.ir.builder import with_size_writers
from clinfer.ir.expr import Expr
from clinfer.ir.extent import is_free, same, settled, today
from clinfer.ir.graph import Graph
from clinfer.ir.integer import IntegerConv
from clinfer.ir.layers import Conv, Layer, Map, MatMul, Network, Normalize, Pool, Reduce
from clinfer.ir.moments import Moments
from clinfer.ir.ordered import Prefix, Sort
from clinfer.ir.recurrent import Recurrent
from clinfer.ir.reference import evaluate, evaluate_expr, fetch
from clinfer.ir.subpixel import Subpixel
from clinfer.ir.tensor import POSITIONS, Array, Dims, Tensor, Value, coalesce, split_dims
from clinfer.ir.tracer import Tracer
from clinfer.ops.lowering import lower
from clinfer.passes.uses import drop_dead
from clinfer.schedule.formulas import guards_of


class UnprovedError(ClinferError):
    pass


def _dims(view: Tensor) -> Dims:
    return coalesce(zip(map(today, view.shape), map(today, view.strides)))


def _is_multiple(size: int, of: int) -> bool:
    """By one factor at every batch size."""
    return same(size, of * (today(size) // today(of)))


def _batch_size_uses(layers: list[Layer], per_file: set[Value]) -> set[Expr | Value]:
    """The expressions and values whose content may tell how many files there are."""
    found: set[Expr | Value] = set()
    for layer in layers:
        for node in ex.walk(layer.exprs()):
            if node.op == "size":
                tells = is_free(node.payload)
            elif node.op == "load" and node.payload.value not in per_file:
                view = node.payload
                is_table = view.value is POSITIONS or view.value.data is not None
                tells = view.value in found or is_free(view.offset, *(view.strides if is_table else ()))
            else:
                args = node.args[:1] if node.op == "check" else node.args
                tells = not found.isdisjoint((*args, ex.source(node)))
            if tells:
                found.add(node)
        read = (*layer.exprs(), *(view.value for view in layer.tensors()))
        if layer.output not in per_file and not (
            found.isdisjoint(read) and _is_multiple(layer.flops, layer.output.size)
        ):
            found.add(layer.output)
    return found


def _units(layer: Layer) -> tuple[int, list[Tensor], list[Tensor]]:
    """How many independent units the layer computes, the views laid out by unit, and those that all read."""
    match layer:
        case Map() | Reduce():
            return layer.output.size, [], []
        case Normalize():
            return today(layer.output.size) // today(layer.length), [], []
        case MatMul(a=a, b=b):
            shape = (*a.shape[:-1], b.shape[-1], a.shape[-1])
            left = replace(a, shape=shape, strides=(*a.strides[:-1], 0, a.strides[-1]))
            right = replace(b, shape=shape, strides=(*b.strides[:-2], 0, b.strides[-1], b.strides[-2]))
            return layer.output.size, [left, right], []
        case Conv(x=x, window=window) | IntegerConv(x=x, window=window) | Pool(x=x, window=window):
            is_pointwise = window.taps == 1 and window.strides == (1, 1) and window.pads == (0, 0)
            is_pointwise &= [*map(today, window.output)] == [*map(today, x.shape[1:3])]
            return prod(x.shape[: 3 if is_pointwise else 1]), [x], layer.tensors()[1:]
        case Subpixel(sums=sums, x=x):
            return x.shape[0], [sums, x], []
        case Prefix(x=x) | Moments(x=x):
            return x.shape[0], [x], []
        case Sort(x=x):
            return prod(x.shape[:-1]), [x], []
        case Recurrent():
            by_sample = [layer.x.move_axis(2, 0), layer.hidden.move_axis(1, 0), layer.cell.move_axis(1, 0)]
            return layer.x.shape[2], [*by_sample, layer.lengths], [layer.weights, layer.parameters]
    return 1, [], []


class _Proof:
    def __init__(self, network: Network, files: int, shared: Mapping[str, Array]) -> None:
        self._network, self._files, self._count = network, files, today(files)
        self._memory = {network.inputs[name].value: array.ravel() for name, array in shared.items()}
        self._layers = list(with_size_writers(drop_dead(network)))
        self._writers = {layer.output: layer for layer in self._layers}
        inputs = [view.value for name, view in network.inputs.items() if name not in shared]
        self._strides = {value: today(value.extent) // self._count for value in inputs}  # from file to file
        self._per_file = set(inputs)
        for layer in self._layers:
            if not self._per_file.isdisjoint(layer.sources()):
                self._per_file.add(layer.output)

    def run(self) -> None:
        layers = [layer for layer in self._layers if layer.output in self._per_file]
        # What needs the batch size as a formula comes first, since evaluating a value pins it.
        self._telling = _batch_size_uses(self._layers, self._per_file)
        for layer in layers:
            if not (_is_multiple(layer.output.size, self._files) and _is_multiple(layer.flops, self._files)):
                raise UnprovedError(f"node {layer.name!r} may mix the files of a batch")
        for layer in layers:
            if not any(self._keeps_files_apart(layer, outer) for outer in dict.fromkeys(self._outers(layer))):
                raise UnprovedError(f"node {layer.name!r} may mix the files of a batch")
        for name, view in self._network.outputs.items():
            if not view.rank or today(view.shape[0]) % self._count or not self._view_is_own(view, 1):
                raise UnprovedError(f"the first axis of output {name!r} is not that of the files")

    def _outers(self, layer: Layer) -> Iterator[int]:
        """Guesses at where the files lie among the layer's elements."""
        for view in (*_units(layer)[1], *(n.payload for n in ex.walk(layer.exprs()) if n.op == "load")):
            outer, period = 1, self._strides.get(view.value, 0) * self._count
            for size, stride in _dims(view):
                if period and 0 < stride < period <= size * stride:
                    yield outer * (size * stride // period)
                outer *= size
            if view.value not in self._strides:
                yield from (prod(map(today, view.shape[:axis])) for axis in range(view.rank))
        yield 1

    def _keeps_files_apart(self, layer: Layer, outer: int) -> bool:
        units, by_unit, common = _units(layer)
        output = layer.output
        parts = outer * self._count * (today(layer.x.shape[1]) + 2 if isinstance(layer, Recurrent) else 1)
        if today(units) % (outer * self._count):
            return False
        if today(output.pitch) != today(output.cols) and today(output.rows) % parts:
            return False
        if any(view.value in self._per_file or view.value in self._telling for view in common):
            return False
        if not all(self._view_is_own(view, outer) for view in by_unit):
            return False
        for root in () if isinstance(layer, Recurrent) else layer.exprs():
            steps = today(layer.steps) if isinstance(layer, Reduce) and root is layer.term else 1
            if not self._expr_is_own(root, outer, today(output.size) * steps):
                return False
        self._strides[output] = today(output.extent) // parts
        return True

    def _split(self, view: Tensor, outer: int) -> list[Dims] | None:
        dims, parts = _dims(view), outer * self._count
        size = prod(size for size, _ in dims)
        return None if size % parts else split_dims(dims, [outer, self._count, size // parts])

    def _view_is_own(self, view: Tensor, outer: int) -> bool:
        if view.value in self._telling or (groups := self._split(view, outer)) is None:
            return False
        if view.value in self._per_file:
            step = self._strides[view.value]
            period = step * self._count
            reaches = [(size - 1) * stride for size, stride in groups[0] + groups[2] if stride % period]
            first = today(view.offset) % period
            low, high = (first + sum(bound(reach, 0) for reach in reaches) for bound in (min, max))
            return groups[1] == [(self._count, step)] and low >= 0 and high < step
        if not any(stride for _, stride in groups[1]):
            return True
        shape, strides = zip(*groups[1], *(dim for dim in groups[0] + groups[2] if dim[1]))
        self._evaluate(view.value)
        return self._is_alike(fetch(replace(view, shape=shape, strides=strides), self._memory), 1)

    def _evaluate(self, *values: Value | None) -> None:
        needed, waiting = set[Value](), [value for value in values if value is not None]
        while waiting:
            if (
                (value := waiting.pop()) in self._writers
                and value not in needed
                and value not in self._memory
            ):
                needed.add(value)
                waiting += self._writers[value].sources()
        for layer in (layer for layer in self._layers if layer.output in needed):
            self._memory[layer.output] = evaluate(layer, self._memory)

    def _content(self, node: Expr, size: int) -> Array:
        self._evaluate(*map(ex.source, ex.walk([node])))
        with np.errstate(all="ignore"):
            return evaluate_expr(node, size, self._memory)

    def _is_alike(self, content: Array, outer: int) -> bool:
        by_file = content.reshape(outer, self._count, -1)
        return np.array_equal(by_file[:, 1:], by_file[:, :-1], equal_nan=True)

    def _is_common(self, node: Expr) -> bool:
        """Whether it can be computed without any file."""
        nodes = ex.walk([node])
        return not any(n.op in ("accumulator", "statistic") or ex.source(n) in self._per_file for n in nodes)

    def _loads_are_alike(self, node: Expr, outer: int) -> bool:
        return all(self._view_is_own(n.payload, outer) for n in ex.walk([node]) if n.op == "load")

    def _expr_is_own(self, root: Expr, outer: int, size: int) -> bool:
        waiting, seen = [root], set[Expr]()
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            if self._is_common(node):
                holds = node not in self._telling and (
                    self._loads_are_alike(node, outer) or self._is_alike(self._content(node, size), outer)
                )
            elif node.op == "load":
                holds = self._view_is_own(node.payload, outer)
            elif node.op == "read" and node.payload in self._per_file:
                offset, terms = _terms(node.args[0])
                common = [term for term in terms if self._is_common(term)]
                moving = [term for term in common if not self._loads_are_alike(term, outer)]
                holds = self._address_is_own(node.payload, offset, moving, outer, size)
                waiting += [_index(term) for term in terms if term not in common]
            else:
                holds = ex.source(node) not in self._telling
                waiting += node.args[:1] if node.op == "check" else node.args
            if not holds:
                return False
        return True

    def _address_is_own(self, value: Value, offset: Expr, terms: list[Expr], outer: int, size: int) -> bool:
        """`terms` are those that differ from file to file. The others index further axes of one view."""
        if not self._is_common(offset) or not terms:
            return False
        if len(terms) == 1 and (index := _index(terms[0])).op == "load" and index.payload.value is POSITIONS:
            factor = 1 if index is terms[0] else int(self._content(terms[0].args[1], 1)[0])
            strides = tuple(today(stride) * factor for stride in index.payload.strides)
            first = int(self._content(offset, 1)[0]) + today(index.payload.offset) * factor
            return self._view_is_own(Tensor(value, index.payload.shape, strides, first), outer)
        step = self._strides[value]
        addresses = self._content(sum(terms, offset), size).reshape(outer, self._count, -1)
        within = addresses - step * np.arange(self._count)[:, None]
        return self._is_alike(within, outer) and not (within[:, 0] // step % self._count).any()


def _terms(address: Expr) -> tuple[Expr, list[Expr]]:
    """The offset, and a term for each axis, as `expr.at` adds them up."""
    terms = []
    while address.op == "add":
        address, term = address.args
        terms.append(term)
    return address, terms


def _index(term: Expr) -> Expr:
    """Without its stride."""
    is_strided = term.op == "mul" and not any(node.op == "load" for node in ex.walk(term.args[1:]))
    return term.args[0] if is_strided else term


def prove_independent(
    graph: Graph, one_file: Mapping[str, Array], shared: Mapping[str, Array], count: int
) -> None:
    """For `count` files, at least two, joined along each input's first axis. Raises UnprovedError."""
    tracer = Tracer()
    files = settled(tracer.variable("files", count, (0, 2**31 - 1)))
    specs = {name: ((files * len(x), *x.shape[1:]), x.dtype) for name, x in one_file.items()}
    specs |= {name: (x.shape, x.dtype) for name, x in shared.items()}
    try:
        network = lower(graph, specs, [port.name for port in graph.outputs])
        if not all(guards_of(tracer).hold((other,)) for other in (2, 3)):
            raise UnprovedError("what the model computes depends on the size of the batch")
        _Proof(network, files, shared).run()
    except UnprovedError:
        raise
    except ClinferError as error:
        raise UnprovedError(f"its files cannot be shown to be independent: {error}") from None
