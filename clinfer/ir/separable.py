"""A depthwise convolution with its pointwise neighbours, as one layer."""

from dataclasses import dataclass

from clinfer.ir.expr import Expr
from clinfer.ir.layers import Conv, Layer
from clinfer.ir.reference import Memory, evaluate, own_result
from clinfer.ir.tensor import Array, Tensor

MOST_CHANNELS = 256  # of the depthwise part


@dataclass(frozen=True, eq=False, kw_only=True)
class SeparableConv(Layer):
    """Each part is the only reader of the one before. `output` and `expr` are the projection's."""

    expansion: Conv | None
    depthwise: Conv
    projection: Conv

    @property
    def parts(self) -> list[Conv]:
        return [part for part in (self.expansion, self.depthwise, self.projection) if part]

    @property
    def flops(self) -> int:
        return sum(part.flops for part in self.parts)

    def tensors(self) -> list[Tensor]:
        inner = [part.output for part in self.parts[:-1]]
        return [tensor for part in self.parts for tensor in part.tensors() if tensor.value not in inner]

    def exprs(self) -> list[Expr]:
        return [part.expr for part in self.parts]


@own_result.register
def _separable(layer: SeparableConv, memory: Memory) -> Array | None:
    for part in layer.parts[:-1]:
        memory = {**memory, part.output: evaluate(part, memory)}
    return own_result(layer.projection, memory)
