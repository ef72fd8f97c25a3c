"""The last step of a convolution of a doubled picture; `ops/onnx/subpixel.py` has the rest."""

from dataclasses import dataclass

import numpy as np

from clinfer.ir.layers import Layer
from clinfer.ir.reference import Memory, fetch, own_result
from clinfer.ir.tensor import Array, Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Subpixel(Layer):
    """Copies `sums` [batch, height, 2, width, 2, filters], which were made with summed weights.

    An infinite pixel times such a weight may be infinite where its terms add up to NaN. So what is not finite
    is computed again, from x [batch, height, width, channels] and weight [3, 3, channels, filters].
    """

    sums: Tensor
    x: Tensor
    weight: Tensor


@own_result.register
def _subpixel(layer: Subpixel, memory: Memory) -> Array:
    if np.isfinite(sums := fetch(layer.sums, memory)).all():
        return sums
    x, weight = fetch(layer.x, memory).repeat(2, 1).repeat(2, 2), fetch(layer.weight, memory)
    padded, (height, width) = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), x.shape[1:3]
    terms = (padded[:, i : i + height, j : j + width] @ weight[i, j] for i, j in np.ndindex(3, 3))
    return np.asarray(sum(terms))
