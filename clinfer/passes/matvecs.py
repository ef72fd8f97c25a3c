"""Makes products of one row into MatVec layers, which merge with their siblings and absorb their input."""

from collections import defaultdict
from dataclasses import replace

from clinfer.ir import expr as ex
from clinfer.ir.experts import Experts
from clinfer.ir.expr import Expr
from clinfer.ir.extent import is_free, same
from clinfer.ir.layers import Layer, Map, MatMul, Network, Normalize
from clinfer.ir.matvec import MatVec, Weights, part_starts, suits_matvec
from clinfer.ir.packed import PackedMatMul
from clinfer.ir.tensor import Tensor, Value
from clinfer.passes.fusion import is_small
from clinfer.passes.uses import Uses, joined_origins
from clinfer.passes.views import moved

_MOST_PARTS = 4


def _weights(layer: Layer) -> tuple[Tensor, Weights] | None:
    """The row and the weights, if the layer is a plain product of that kind."""
    weights: Weights
    if isinstance(layer, PackedMatMul):
        depth, weights = layer.weights.depth, layer.weights
    elif isinstance(layer, MatMul) and layer.b.is_constant and layer.scale is None:
        b = layer.b
        depth, weights = b.shape[-2], Tensor(b.value, b.shape[-2:], b.strides[-2:], b.offset)
    else:
        return None
    if (
        is_free(layer.a.size)
        or layer.a.size != depth
        or not suits_matvec(weights)
        or layer.expr.op != "accumulator"
    ):
        return None
    return layer.a.viewed((depth,)), weights


def find_matvecs(network: Network) -> list[Layer]:
    """It runs before fusion, so that siblings have no epilogues yet, and their readers take those on."""
    outputs = Uses(network).outputs
    families: dict[object, list[tuple[Layer, Tensor, Weights]]] = defaultdict(list)
    for layer in network.layers:
        if found := _weights(layer):
            row, weights = found
            kind = weights.dtype if isinstance(weights, Tensor) else weights.format
            families[layer if layer.output in outputs else (row, kind)].append((layer, row, weights))
    replacements: dict[Layer, list[Layer]] = {}
    homes: dict[Value, tuple[Value, int]] = {}
    for family in families.values():
        for first in range(0, len(family), _MOST_PARTS):
            siblings, rows, parts = zip(*family[first : first + _MOST_PARTS])
            starts, output = part_starts(parts), siblings[0].output
            if len(parts) > 1:
                output = Value(1, starts[-1], output.dtype)
                homes |= {layer.output: (output, start) for layer, start in zip(siblings, starts)}
            merged = MatVec(
                output=output,
                expr=siblings[0].expr,
                origins=joined_origins(*siblings),
                row=ex.load(rows[0]),
                depth=rows[0].size,
                parts=parts,
            )
            replacements |= {layer: [] for layer in siblings} | {siblings[0]: [merged]}
    return [moved(new, homes) for layer in network.layers for new in replacements.get(layer, [layer])]


def _with_prologue(layer: MatVec, uses: Uses) -> MatVec:
    value = ex.source(layer.row)
    writer = uses.writer.get(value) if value else None
    readers = uses.readers[value] if value else []
    # Of several products that share a normalisation, none waits for it. Experts come later, and read it.
    is_shared = isinstance(writer, Normalize) and all(isinstance(x, MatVec | Experts) for x in readers)
    if (
        not isinstance(writer, Map | Normalize)
        or not (is_shared or uses.only_reader(writer.output) is layer)
        or layer.row.op != "load"
        or not layer.row.payload.is_whole
        or any(ex.source(node) is value for node in ex.walk([layer.expr]))
    ):
        return layer
    terms: tuple[Expr, ...] = ()
    fused = replace(layer, row=writer.expr, origins=joined_origins(layer, writer))
    if isinstance(writer, Normalize):
        terms = writer.terms
        if not same(writer.length, layer.depth) or ex.compute_type(terms[0].dtype) != ex.FLOAT32:
            return layer
        fused = replace(fused, ops=writer.ops, terms=terms)
    return fused if is_small(fused) else layer


def fuse_prologues(network: Network) -> list[Layer]:
    """Every work-group computes the row anew, which is quicker than a launch. `drop_dead` must follow."""
    uses = Uses(network)
    return [_with_prologue(layer, uses) if isinstance(layer, MatVec) else layer for layer in network.layers]
