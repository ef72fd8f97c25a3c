"""Lets attention read a paged cache where it lies, so that no step copies it."""

from dataclasses import replace

from clinfer.ir import expr as ex
from clinfer.ir.attention import fits_kernels
from clinfer.ir.extent import is_free, same
from clinfer.ir.layers import Attention, Layer, Map, Network
from clinfer.ir.paged import ReadRows
from clinfer.ir.tensor import Tensor
from clinfer.passes.uses import Uses


def _in_pool(x: Tensor, gather: ReadRows) -> Tensor | None:
    """`x` over the pool's rows, if it takes every gathered token of each sequence, in order."""
    (sequences, tokens), width = gather.table.shape, gather.pool.shape[1]
    within = (x.offset, x.shape[1], x.strides[1], x.shape[3], x.strides[3])
    if not (same(x.shape[0], sequences) and same(x.shape[2], tokens) and same(x.strides[2], width)):
        return None
    if is_free(*within) or not (same(sequences, 1) or same(x.strides[0], tokens * width)):
        return None
    if x.offset + (x.shape[1] - 1) * x.strides[1] + x.shape[3] > width or x.strides[1] < 0:
        return None
    return replace(x, value=gather.pool.value, strides=(0, *x.strides[1:]))


def _through_table(layer: Attention, uses: Uses) -> Attention:
    keys, values = (uses.writer.get(x.value) for x in (layer.k, layer.v))
    if not (isinstance(keys, ReadRows) and isinstance(values, ReadRows) and keys.table == values.table):
        return layer
    k, v = _in_pool(layer.k, keys), _in_pool(layer.v, values)
    if k is None or v is None or not fits_kernels(layer.q, layer.v):
        return layer
    padding = keys.padding.viewed((k.shape[0], 1, 1)).expand(layer.q.shape[:3])
    span = layer.span or (ex.load(padding), ex.argument(k.shape[2]))
    return replace(layer, k=k, v=v, rows=keys.table, span=span)


def read_in_place(network: Network) -> list[Layer]:
    """The gathers that this leaves without a reader are for `drop_dead`."""
    if not any(isinstance(layer, ReadRows) for layer in network.layers):
        return list(network.layers)
    uses = Uses(network)

    def changed(layer: Layer) -> Layer:
        if isinstance(layer, ReadRows):
            return Map(output=layer.output, expr=layer.expr, origins=layer.origins)
        return _through_table(layer, uses) if isinstance(layer, Attention) else layer

    return [changed(layer) for layer in network.layers]
