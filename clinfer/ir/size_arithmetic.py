"""Evaluates small layers on extents, so that what a graph computes from shapes stays a formula."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from clinfer.ir.expr import Expr, compute_type, walk
from clinfer.ir.extent import Extent, exceeds, greatest, is_free, least, plain
from clinfer.ir.layers import Layer, Map, Reduce
from clinfer.ir.reference import apply_operation
from clinfer.ir.tensor import POSITIONS, DType, Tensor, Value

MOST_ELEMENTS = 32
EXACT_FLOATS = 1 << 23  # below it float32 holds every integer, and rounds no quotient to a whole number
_COMBINE = {"sum": "add", "prod": "mul", "min": "min", "max": "max"}


@dataclass(frozen=True, eq=False)
class Ratio:
    """A float, of exactly this value if the denominator is a power of two, and else rounded from it."""

    numerator: int
    denominator: int = 1

    @property
    def is_exact(self) -> bool:
        return self.denominator.bit_count() == 1


Element = Any  # a NumPy scalar; or an extent, for an integer or a bool; or a Ratio
Read = Callable[[Value, int], Element]


class NoFormulaError(Exception):
    """The layer does something that extents cannot follow."""


def _require(holds: bool) -> None:
    if not holds:
        raise NoFormulaError


def addresses(tensor: Tensor) -> list[int]:
    """Of each element, in row-major order."""
    steps = (range(int(size)) for size in tensor.shape)
    offset, strides = int(tensor.offset), [int(stride) for stride in tensor.strides]
    return [offset + sum(i * stride for i, stride in zip(index, strides)) for index in product(*steps)]


def as_element(number: int | Ratio, dtype: DType) -> Element:
    """Guards keep a formula within what its type holds exactly."""
    if isinstance(number, Ratio):
        _require(dtype.itemsize >= 4 and number.denominator < EXACT_FLOATS)
        _require(-EXACT_FLOATS < number.numerator < EXACT_FLOATS)
        return number if is_free(number.numerator) else dtype.type(int(number.numerator) / number.denominator)
    if dtype.kind != "b":
        _require(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)
    return plain(number) if is_free(number) else dtype.type(int(number))


def _ratio(element: Element) -> Ratio:
    if isinstance(element, Ratio):
        return element
    _require(bool(np.isfinite(element)))
    return Ratio(*float(element).as_integer_ratio())


def _truncated(numerator: int, denominator: int) -> int:
    return numerator // denominator if (numerator >= 0) == (denominator > 0) else -(-numerator // denominator)


def _on_integers(op: str, is_bool: bool, a: int, b: int = 0) -> int:
    if op in ("div", "rem"):
        _require(b != 0)
        return _truncated(a, b) if op == "div" else a - b * _truncated(a, b)
    results: dict[str, Callable[[], int]] = {
        **{"add": lambda: a + b, "sub": lambda: a - b, "mul": lambda: a * b, "neg": lambda: -a},
        **{"min": lambda: least(a, b), "max": lambda: greatest(a, b), "abs": lambda: abs(a)},
        **{"lt": lambda: exceeds(b, a), "le": lambda: 1 - exceeds(a, b)},
        "eq": lambda: 1 - exceeds(a, b) - exceeds(b, a),
    }
    if is_bool:
        results |= {"not": lambda: 1 - a, "and": results["min"], "or": results["max"]}
        results["xor"] = lambda: abs(a - b)
    _require(op in results)
    return results[op]()


def _on_floats(op: str, a: Ratio, b: Ratio | None = None) -> int | Ratio:
    if op in ("floor", "ceil", "trunc"):
        if op == "ceil":
            return Ratio(-(-a.numerator // a.denominator))
        return Ratio(
            a.numerator // a.denominator if op == "floor" else _truncated(a.numerator, a.denominator)
        )
    b = b or Ratio(0)
    _require(a.is_exact and b.is_exact)
    if op == "mul":
        return Ratio(a.numerator * b.numerator, a.denominator * b.denominator)
    if op == "div":
        _require(not is_free(b.numerator) and b.numerator > 0)
        return Ratio(a.numerator * b.denominator, a.denominator * int(b.numerator))
    common = max(a.denominator, b.denominator)
    result = _on_integers(op, False, *(x.numerator * (common // x.denominator) for x in (a, b)))
    return result if op in ("lt", "le", "eq") else Ratio(result, common)


def _cast(element: Element, dtype: DType) -> int | Ratio:
    if isinstance(element, Ratio):
        if dtype.kind == "f":
            return element
        whole = element.numerator if dtype.kind == "b" else _truncated(element.numerator, element.denominator)
    else:
        whole = element
    return Ratio(whole) if dtype.kind == "f" else exceeds(abs(whole), 0) if dtype.kind == "b" else whole


def _apply(node: Expr, args: Sequence[Element]) -> Element:
    if node.op == "check":
        _require(bool(args[1]))  # or the layer reports it
        return args[0]
    if node.op == "where" and not isinstance(args[0], Extent):
        return args[1] if args[0] else args[2]
    if not any(isinstance(arg, Extent | Ratio) for arg in args):
        return apply_operation(node, args)[()]
    if node.op == "cast":
        return as_element(_cast(args[0], node.dtype), node.dtype)
    if node.args[-1].dtype.kind == "f":
        _require(node.op != "where")
        return as_element(_on_floats(node.op, *map(_ratio, args)), node.dtype)
    a, *others = (arg if isinstance(arg, Extent) else int(arg) for arg in args)
    if node.op == "where":
        return as_element(others[1] + a * (others[0] - others[1]), node.dtype)
    return as_element(_on_integers(node.op, node.args[0].dtype.kind == "b", a, *others), node.dtype)


def _evaluate(root: Expr, count: int, read: Read, own: Sequence[Element] = ()) -> list[Element]:
    def stored(value: Value, address: int) -> Element:
        if value is POSITIONS:
            return np.int32(address)
        element = read(value, address) if value.data is None else value.data[address]
        if isinstance(element, Ratio | Extent):
            return element
        return compute_type(value.dtype).type(element)

    results: dict[Expr, Sequence[Element]] = {}
    for node in walk([root]):
        args = [results[arg] for arg in node.args]
        if node.op in ("literal", "argument"):
            results[node] = [node.payload] * count
        elif node.op == "size":
            results[node] = [as_element(node.payload, node.dtype)] * count
        elif node.op == "accumulator":
            results[node] = own
        elif node.op == "load":
            _require(not node.payload.has_extents)
            results[node] = [stored(node.payload.value, at) for at in addresses(node.payload)]
        elif node.op == "read":
            _require(not is_free(node.payload.extent, *args[0]))
            last = int(node.payload.extent) - 1
            results[node] = [stored(node.payload, min(max(int(at), 0), last)) for at in args[0]]
        else:
            results[node] = [_apply(node, elements) for elements in zip(*args)]
    return list(results[root])


def is_small(layer: Layer) -> bool:
    return (
        isinstance(layer, Map | Reduce)
        and not is_free(layer.flops)
        and layer.flops <= MOST_ELEMENTS
        and not layer.output.has_gaps
        and layer.output.dtype != np.float16
    )


def evaluate_sizes(layer: Layer, read: Read) -> list[Element]:
    """The flat content of a small layer's output."""
    count, own = int(layer.output.size), []
    with np.errstate(all="ignore"):
        if isinstance(layer, Reduce):
            steps, term = int(layer.steps), layer.term
            _require(term.dtype.kind != "f")
            terms = _evaluate(term, count * steps, read)
            step = Expr(_COMBINE[layer.op], term.dtype, (term, term))
            rows = (terms[start : start + steps] for start in range(0, len(terms), steps))
            own = [reduce(lambda a, b: _apply(step, (a, b)), row) for row in rows]
        return _evaluate(layer.expr, count, read, own)
