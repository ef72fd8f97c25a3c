"""The nodes with which a decode step reads float32 weights as halves."""

from dataclasses import replace

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.graph import ENGINE_DOMAIN
from clinfer.ir.layers import MatMul
from clinfer.ir.tensor import Tensor, allocate, constant
from clinfer.ops.onnx.matmul import matmul
from clinfer.ops.registry import operator

_GLANCE = 256  # elements, which most weights fail at


@operator("Narrow", domain=ENGINE_DOMAIN)
def narrow(g: Builder, x: Tensor) -> Tensor:
    """As halves, if each element is one."""
    if (data := x.value.data) is None or not np.array_equal(
        data[:_GLANCE].astype(np.float16), data[:_GLANCE]
    ):
        return x
    halves = data.astype(np.float16)
    return replace(x, value=constant(halves).value) if np.array_equal(halves, data) else x


@operator("MixedMatMul", domain=ENGINE_DOMAIN)
def mixed_matmul(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    """The kernels widen the matrix `b` as they load it."""
    if a.dtype == b.dtype:
        return matmul(g, a, b)
    result = allocate((*a.shape[:-1], b.shape[1]), a.dtype)
    rows = a.viewed((1, a.size)) if a.rank == 1 else a
    layer = MatMul(
        output=result.value, expr=ex.accumulator(a.dtype), a=rows, b=b.expand((*a.shape[:-2], *b.shape))
    )
    return g.emit(layer, result)
