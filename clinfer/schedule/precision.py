"""Decides which float32 values are stored as halves under fp16."""

from collections.abc import Collection, Sequence
from math import inf

from clinfer.ir.expr import FLOAT32, Expr, source, walk
from clinfer.ir.layers import Layer, Normalize, Pool, Reduce
from clinfer.ir.moments import Moments
from clinfer.ir.ordered import Prefix, Scatter
from clinfer.ir.tensor import Array, Value
from clinfer.schedule.sensitivity import sensitive_values

HALF_LIMIT, _LEAST_NORMAL_HALF = 65504, 2.0**-14  # a float would pin a size compared with it
LONGEST_SUM = 6144  # terms that can be added one by one and err by less than 1e-4, even if all are equal
_LARGEST_SEARCHED = 1 << 20  # elements of a constant
_GROWING = ("exp", "expm1", "pow", "sinh", "cosh", "tan", "bitcast")
_KEEPING_SIZE = ("add", "mul", "max", "min", "where", "sqrt", "abs", "neg", "cast")
_BOUNDED = ("tanh", "erf", "sin", "cos", "asin", "acos", "atan", "log", "log1p")


def exceeds_half(data: Array) -> bool:
    return bool(data.size) and data.dtype.kind == "f" and bool(max(data.max(), -data.min()) > HALF_LIMIT)


def _constant_size(node: Expr) -> float:
    """The largest magnitude in a constant that is not all zeros; else infinity."""
    if node.number is not None:
        return abs(node.number) or inf
    value = source(node)
    if value is None or value.data is None or not 0 < value.size <= _LARGEST_SEARCHED:
        return inf
    return float(abs(value.extremes).max()) or inf


def _note_guards(layer: Layer, guards: dict[Expr | Value | None, float]) -> None:
    """How small a node may be, if a constant that a half would lose keeps it from zero."""
    for node in walk([layer.expr]):
        if node.dtype.kind != "f":
            continue
        least = guards.get(source(node), _constant_size(node))
        if node.op in _KEEPING_SIZE:
            least = min(guards.get(arg, inf) for arg in node.args) ** (0.5 if node.op == "sqrt" else 1)
        elif node.op == "accumulator" and isinstance(layer, Pool):
            least = guards.get(layer.x.value, inf)
        if least < _LEAST_NORMAL_HALF:
            guards[node] = least
        else:
            guards.pop(node, None)  # all accumulators are one node
    if layer.expr in guards:
        guards[layer.output] = guards[layer.expr]


def is_kept(layer: Layer, keep_fp32: Collection[str]) -> bool:
    return any(origin.name in keep_fp32 or origin.op in keep_fp32 for origin in layer.origins)


def _is_wide(layer: Layer, wide: set[Value], guarded: Collection[object]) -> bool:
    """Whether the output may need more range than a half has, although the model's activations do not.

    What huge or tiny constants go into, squares, exponentials, sums and converted integers are of that kind.
    """
    if isinstance(layer, Normalize):
        return False
    found: dict[Expr, bool] = {}
    for node in walk([layer.expr]):
        args = [found[arg] for arg in node.args]
        if node.dtype.kind != "f" or node.op in _BOUNDED:
            result = False
        elif node in guarded:
            result = True
        elif node.number is not None:
            result = abs(node.number) > HALF_LIMIT
        elif (value := source(node)) is not None:
            small_constant = (
                value.data if value.data is not None and value.size <= _LARGEST_SEARCHED else None
            )
            result = value in wide or (small_constant is not None and exceeds_half(small_constant))
        elif node.op == "accumulator":
            result = isinstance(layer, Reduce | Prefix | Scatter)
        elif node.op == "cast" and node.args[0].op == "size":
            result = node.args[0].payload > HALF_LIMIT
        elif node.op == "cast":
            result = args[0] or (node.args[0].dtype.kind in "iu" and node.args[0].dtype.itemsize > 1)
        elif node.op == "div":
            result = (args[0] and not args[1]) or node.args[1] in guarded
        elif node.op in ("min", "max"):
            result = any(is_wide for is_wide, arg in zip(args, node.args) if arg.number is None)
        else:
            result = any(args) or node.op in _GROWING or (node.op == "mul" and node.args[0] is node.args[1])
        found[node] = result
    return found[layer.expr]


def half_values(
    layers: Sequence[Layer], keep_fp32: Collection[str], widened: Collection[str]
) -> dict[Value, str]:
    """Each with the name of its layer. Those that are `widened` have been seen to overflow."""
    wide: set[Value] = set()
    guards: dict[Expr | Value | None, float] = {}
    kept = sensitive_values(layers) | {layer.output for layer in layers if isinstance(layer, Moments)}
    for layer in layers:
        _note_guards(layer, guards)
        if layer.name in widened or _is_wide(layer, wide, guards):
            wide.add(layer.output)
        if is_kept(layer, keep_fp32):
            kept.update([layer.output, *layer.sources()])
    kept |= wide
    return {x.output: x.name for x in layers if x.output.dtype == FLOAT32 and x.output not in kept}
