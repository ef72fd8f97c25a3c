"""Rewrites of the layer list. None changes what a value that remains holds, rounding aside."""

from dataclasses import replace

from clinfer.ir.layers import Network
from clinfer.passes.attention import find_attention
from clinfer.passes.broadcasts import inline_broadcasts
from clinfer.passes.fusion import fuse_into_producers, fuse_into_reductions, fuse_quantising
from clinfer.passes.halves import widen_halves
from clinfer.passes.matmuls import fold_affine, merge_siblings, prepare_matmuls
from clinfer.passes.matvecs import find_matvecs, fuse_prologues
from clinfer.passes.paged import read_in_place
from clinfer.passes.reciprocals import multiply_by_reciprocals
from clinfer.passes.routing import shorten_routing
from clinfer.passes.sharing import share_equal_maps
from clinfer.passes.uses import drop_dead

_PASSES = (
    shorten_routing,
    drop_dead,
    find_matvecs,
    fuse_quantising,
    fuse_into_producers,
    fuse_into_reductions,
    find_attention,
    read_in_place,
    multiply_by_reciprocals,
    fuse_prologues,
    drop_dead,
    prepare_matmuls,
    share_equal_maps,
    fold_affine,
    inline_broadcasts,
    merge_siblings,
)


def optimise(network: Network) -> Network:
    network = widen_halves(network)
    for rewrite in _PASSES:
        network = replace(network, layers=tuple(rewrite(network)))
    return network
