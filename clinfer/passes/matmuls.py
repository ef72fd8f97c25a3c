"""Passes for MatMul and Conv: operand layout, folding scales into weights, and merging siblings."""

from collections import defaultdict
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, in_texels
from clinfer.ir.expr import Expr
from clinfer.ir.layers import Attention, Conv, Layer, MatMul, Network
from clinfer.ir.packed import PackedMatMul
from clinfer.ir.tensor import Array, Tensor, Value, allocate, coalesce, constant, split_dims
from clinfer.ir.views import compose
from clinfer.passes.exactness import may_be_exact, watched_layers
from clinfer.passes.uses import Uses, joined_origins
from clinfer.spool import spooled

_COARSE_BIAS = 256  # adding it rounds to multiples of 3e-5
_FLOAT = np.finfo(np.float32)


def prepare_matmuls(network: Network) -> list[Layer]:
    """Leave each left side in texels with one batch stride, and as one tall matrix if B is shared."""
    g = Builder()
    for layer in network.layers:
        if isinstance(layer, MatMul):
            a, b, g.origins = layer.a, layer.b, layer.origins
            is_shared = not any(stride for _, stride in coalesce(zip(b.shape[:-2], b.strides)))
            if not in_texels(a) or len(coalesce(zip(a.shape[:-2], a.strides))) > 1:
                a = g.copy(a, padded=True)
            if is_shared and (tall := a.view((a.size // a.shape[-1], a.shape[-1]))):
                a, b = tall, Tensor(b.value, b.shape[-2:], b.strides[-2:], b.offset)
            layer = replace(layer, a=a, b=b)
        elif isinstance(layer, PackedMatMul):
            g.origins = layer.origins
            layer = replace(layer, a=g.texels(layer.a))
        g.layers.append(layer)
    return g.layers


def _per_column(node: Expr, rows: int, cols: int) -> Array | None:
    """The constant that `node` is in each column, if it is one."""
    if node.number is not None:
        return np.full(cols, node.number)
    if node.op != "load" or node.payload.value.data is None:
        return None
    groups = split_dims(node.payload.dims, [rows, cols])
    if groups is None or any(stride for _, stride in groups[0]):
        return None
    sizes, strides = zip((1, 0), *groups[1])
    row = Tensor(node.payload.value, sizes, strides, node.payload.offset)
    return row.array().astype(np.float64).reshape(cols) if row.is_constant else None


def _cancels(before: Array, after: Array) -> bool:
    """Whether a bias is taken away again, as in `(v + 12582912) - 12582912`, which is there to round `v`."""
    was, is_now = np.abs(before), np.abs(after)
    return bool(
        ((was >= _COARSE_BIAS) & (is_now < was / 2)).any() or (was.any() and (is_now <= was / 256).all())
    )


def _affine_part(layer: Layer, cols: int, keeps_bits: bool) -> tuple[Expr, Array, Array]:
    """The largest `scale * accumulator + bias` through which the whole epilogue sees the accumulator.

    What `keeps_bits` has one bias at most, and no factors but powers of two.
    """
    nodes = ex.walk([layer.expr])
    top = next((node for node in nodes if node.op == "accumulator"), layer.expr)
    scale, bias = np.ones(cols), np.zeros(cols)
    while len(parents := [node for node in nodes if top in node.args]) == 1:
        parent = parents[0]
        is_first = parent.args[0] is top
        if parent.op not in ("add", "mul") and not (parent.op in ("sub", "div") and is_first):
            break
        other = _per_column(parent.args[is_first], layer.output.size // cols, cols)
        if other is None or not np.isfinite(other).all() or (parent.op == "div" and not other.all()):
            break
        if parent.op in ("add", "sub"):
            new_scale, new_bias = scale, bias + other if parent.op == "add" else bias - other
            if _cancels(bias, new_bias) or (keeps_bits and bias.any()):
                break
        else:
            factor = other if parent.op == "mul" else 1 / other
            new_scale, new_bias = scale * factor, bias * factor
            if keeps_bits and (np.frexp(other)[0] != 0.5).any():
                break
        # Small factors could push weights below what a half can hold; large ones could hide an overflow.
        if not 2.0**-8 <= np.abs(new_scale).max() <= 2.0**16 or np.abs(new_bias).max() > _FLOAT.max:
            break
        top, scale, bias = parent, new_scale, new_bias
    return top, scale, bias


def _stays_in_range(weights: Array, scale: Array) -> bool:
    """Whether each scaled weight keeps its digits. Columns are the first axis."""
    sizes, axes, factors = np.abs(weights, dtype=np.float32), tuple(range(1, weights.ndim)), np.abs(scale)
    least, most = sizes.min(axes, where=sizes > 0, initial=_FLOAT.max), sizes.max(axes)
    is_kept = (factors == 0) | (factors >= 1) | (least * factors >= _FLOAT.tiny)
    return bool(is_kept.all() and np.isfinite(most).all() and (most * factors <= _FLOAT.max).all())


def _plus_bias(dtype: np.dtype[np.generic], bias: Array, rows: int) -> Expr:
    # Always a load, so that layers differ in their weights and not in their kernels.
    row = constant(bias, np.float32)
    return ex.accumulator(dtype) + Expr("load", dtype, payload=row.expand((rows, len(bias))))


def _fold(layer: MatMul | Conv, is_watched: bool) -> Layer:
    weight = layer.b.move_axis(layer.b.rank - 1, 0) if isinstance(layer, MatMul) else layer.weight
    if not weight.is_constant or (isinstance(layer, MatMul) and weight.rank > 2):
        return layer
    cols = weight.shape[0]
    top, scale, bias = _affine_part(layer, cols, is_watched or may_be_exact(layer))
    is_scaled = (scale != 1).any()
    if top.op == "accumulator" or (is_scaled and not _stays_in_range(weight.array(), scale)):
        return layer
    folded = _plus_bias(top.dtype, bias, layer.output.size // cols)
    element = ex.rewrite(layer.expr, lambda node: folded if node is top else None)
    return replace(layer, expr=element, scale=constant(scale, np.float32) if is_scaled else None)


def fold_affine(network: Network) -> list[Layer]:
    """Batch norm, and any other constant factor for each column, goes into the weights."""
    watched = watched_layers(network)
    return [_fold(x, x in watched) if isinstance(x, MatMul | Conv) else x for x in network.layers]


# Joined weights last as long as their first part, so that lowering for a new shape does not copy again.
_joined: WeakKeyDictionary[Value, dict[str, Tensor]] = WeakKeyDictionary()


def _join_weights(parts: list[Tensor]) -> Tensor:
    label = repr([(part.value.key, part.shape, part.strides, part.offset) for part in parts])
    known = _joined.setdefault(parts[0].value, {})
    if label not in known:
        known[label] = constant(spooled(np.concatenate([x.array() for x in parts], axis=1)), label=label)
    return known[label]


def _merge(siblings: list[MatMul], uses: Uses) -> tuple[MatMul, dict[Tensor, Tensor]] | None:
    """One product for all, and the new view for each of their readers' views."""
    widths = [layer.b.shape[1] for layer in siblings]
    rows, dtype = siblings[0].a.shape[0], siblings[0].expr.dtype
    result = allocate((rows, sum(widths)), dtype)
    moved: dict[Tensor, Tensor] = {}
    biases = []
    for index, layer in enumerate(siblings):
        top, scale, bias = _affine_part(layer, widths[index], keeps_bits=True)
        if top is not layer.expr or (scale != 1).any():
            return None
        biases.append(bias)
        columns = result.slice(1, sum(widths[:index]), widths[index])
        for reader in uses.readers[layer.output]:
            if any(ex.source(node) is layer.output for node in ex.walk(reader.exprs())):
                return None
            for view in (tensor for tensor in reader.tensors() if tensor.value is layer.output):
                if (seen := compose(view, columns)) is None or not in_texels(seen):
                    return None
                moved[view] = seen
    scales = [
        np.ones(w) if layer.scale is None else layer.scale.array() for layer, w in zip(siblings, widths)
    ]
    merged = MatMul(
        output=result.value,
        expr=_plus_bias(dtype, np.concatenate(biases), rows),
        origins=joined_origins(*siblings),
        a=siblings[0].a,
        b=_join_weights([layer.b for layer in siblings]),
        scale=constant(np.concatenate(scales), np.float32)
        if any(layer.scale for layer in siblings)
        else None,
    )
    return merged, moved


def merge_siblings(network: Network) -> list[Layer]:
    """Products of one left side that feed attention, as Q, K and V do, become one wider product."""
    uses = Uses(network)
    families: dict[Tensor, list[MatMul]] = defaultdict(list)
    for layer in network.layers:
        if (
            isinstance(layer, MatMul)
            and layer.b.is_constant
            and layer.a.rank == layer.b.rank == 2
            and isinstance(uses.only_reader(layer.output), Attention)
        ):
            families[layer.a].append(layer)
    replacements: dict[Layer, list[Layer]] = {}
    moved: dict[Tensor, Tensor] = {}
    for siblings in families.values():
        if len(siblings) > 1 and (merged := _merge(siblings, uses)):
            replacements |= {layer: [] for layer in siblings} | {siblings[0]: [merged[0]]}
            moved |= merged[1]
    layers = [new for layer in network.layers for new in replacements.get(layer, [layer])]
    return [
        layer.transform(lambda root: root, lambda view: moved.get(view, view))
        if isinstance(layer, Attention)
        else layer
        for layer in layers
    ]
