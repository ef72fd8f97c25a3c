"""The Gelu family, and other element-wise operators that take a bias."""

from math import prod

from clinfer.ir.builder import Builder
from clinfer.ir.tensor import Tensor
from clinfer.ops.microsoft.normalization import summed
from clinfer.ops.onnx.activations import gelu, gelu_gated, swish
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.onnx.quantize import MICROSOFT
from clinfer.ops.operands import float_type, require, require_rank, require_shape, widened
from clinfer.ops.registry import normal_axis, operator


def biased(g: Builder, x: Tensor, bias: Tensor | None) -> Tensor:
    """With a vector added along the last axis."""
    if bias is None:
        return x
    require_rank(x, "the input", 1)
    require_shape(bias, "the bias", x.shape[-1:])
    return summed(g, x, bias)


@operator("Gelu", domain=MICROSOFT)
def exact_gelu(g: Builder, x: Tensor) -> Tensor:
    return gelu(g, x)


@operator("BiasGelu", domain=MICROSOFT)
def bias_gelu(g: Builder, x: Tensor, bias: Tensor) -> Tensor:
    return gelu(g, biased(g, x, bias))


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(g: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(g, biased(g, x, bias), approximate="tanh")


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(g: Builder, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(g, x, alpha=alpha)


@operator("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(g: Builder, x: Tensor, bias: Tensor) -> Tensor:
    require_rank(x, "the input", 3, 3)
    require(x.shape[2] % 2 == 0, f"{x.shape[2]} channels do not split in two")
    both, half = biased(g, x, bias), x.shape[2] // 2
    return gelu_gated(g, both.slice(2, half, half), both.slice(2, 0, half))


@operator("BiasAdd", domain=MICROSOFT)
def bias_add(g: Builder, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    require_rank(x, "the input", 3, 3)
    require_shape(bias, "the bias", x.shape[2:])
    require_shape(skip, "skip", x.shape)
    return summed(g, x, bias, skip)


@operator("BiasSoftmax", domain=MICROSOFT)
def bias_softmax(g: Builder, x: Tensor, bias: Tensor, *, is_inner_broadcast: int, axis: int = 1) -> Tensor:
    dtype = float_type(x, bias)
    length = prod(x.shape[normal_axis(axis, x.rank) :])
    if x.size == 0:
        return x
    require(
        bias.size > 0 and bias.size % length == 0 and x.size % bias.size == 0,
        f"a bias of shape {list(bias.shape)} does not repeat over rows of shape {list(x.shape)}",
    )
    rows, repeats = bias.size // length, x.size // bias.size
    bias = g.reshape(bias, (rows, 1, length) if is_inner_broadcast else (rows, length))
    grid = g.reshape(x, (rows, repeats, length) if is_inner_broadcast else (repeats, rows, length))
    scores = g.map(lambda v, shift: widened(v) + widened(shift), grid, bias)
    return g.reshape(convert(g, g.softmax(scores, [2]), dtype), x.shape)
