"""Dropout, which does nothing at inference."""

from clinfer.errors import UnsupportedError
from clinfer.ir.builder import Builder
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.operands import FLOATS, real, require_kind
from clinfer.ops.registry import operator


@operator("Dropout", 7)
def dropout_7(g: Builder, x: Tensor, *, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    """These versions have no training mode, so nothing is dropped whatever the ratio."""
    return x, constant(1, x.dtype if g.opset < 10 else bool).expand(x.shape)


@operator("Dropout", 12)
def dropout(
    g: Builder, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    require_kind(FLOATS, x)
    if training is not None and real(g, training) and (ratio is None or real(g, ratio)):
        raise UnsupportedError("training mode is not supported")
    return x, constant(True).expand(x.shape)
