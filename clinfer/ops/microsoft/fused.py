"""Products and convolutions, with the transposes and activations that ONNX Runtime folds into them."""

from collections.abc import Callable, Sequence
from typing import Any

from clinfer.errors import UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.tensor import Tensor
from clinfer.ops.microsoft.activations import fast_gelu
from clinfer.ops.microsoft.normalization import summed
from clinfer.ops.onnx.activations import softplus
from clinfer.ops.onnx.conv import FILTERING, conv
from clinfer.ops.onnx.elementwise import clip_6
from clinfer.ops.onnx.matmul import gemm, matmul, transposed
from clinfer.ops.onnx.quantize import MICROSOFT
from clinfer.ops.operands import float_type, require, require_rank, require_shape
from clinfer.ops.registry import OPERATORS, operator

# The attributes of each, in the order of `activation_params`.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "Celu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _scaled_tanh(g: Builder, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return g.map(lambda v: ex.call("tanh", v * beta) * alpha, x)


def _parametric_softplus(g: Builder, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return g.map(lambda v: softplus(v * beta) * alpha, x)


# Forms that the latest opset no longer has.
_RETIRED: dict[str, Callable[..., Tensor]] = {
    "Clip": clip_6,
    "ScaledTanh": _scaled_tanh,
    "ParametricSoftplus": _parametric_softplus,
}


def _attributes_of(activation: str) -> tuple[str, ...]:
    if activation and activation not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {activation!r} is not supported")
    return _ACTIVATIONS.get(activation, ())


def _activated(g: Builder, x: Tensor, activation: str, attributes: dict[str, float]) -> Tensor:
    spare = sorted(attributes.keys() - _attributes_of(activation))
    require(not spare, f"the activation {activation!r} takes no {' or '.join(spare)}")
    if not activation:
        return x
    y: Tensor = (_RETIRED.get(activation) or OPERATORS["", activation][-1].function)(g, x, **attributes)
    return y


@operator("FusedConv", domain=MICROSOFT, further=FILTERING)
def fused_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    z: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **filtering: Any,
) -> Tensor:
    names = _attributes_of(activation)
    require(
        len(activation_params) == len(names),
        f"the activation {activation!r} takes {len(names)} activation_params, not {len(activation_params)}",
    )
    y = conv(g, x, w, bias, **filtering)
    if z is not None:
        require_shape(z, "Z", y.shape)
        y = summed(g, y, z)
    return _activated(g, y, activation, dict(zip(names, activation_params)))


@operator("NhwcConv", domain=MICROSOFT, further=FILTERING)
def nhwc_conv(g: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, **filtering: Any) -> Tensor:
    """The weights have their channels last too, whatever the schema's text says."""
    require_rank(x, "the input", 3)
    require_rank(w, "the weight", x.rank, x.rank)
    x, w = (tensor.move_axis(x.rank - 1, 1) for tensor in (x, w))
    y = conv(g, x, w, bias, **filtering)
    return y.move_axis(1, y.rank - 1)


@operator("FusedGemm", domain=MICROSOFT, further=("alpha", "beta", "transA", "transB"))
def fused_gemm(
    g: Builder,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **product: Any,
) -> Tensor:
    y = gemm(g, a, b, c, **product)
    stated = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(g, y, activation, {name: value for name, value in stated.items() if value is not None})


@operator("FusedMatMul", domain=MICROSOFT)
@operator("TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    g: Builder,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    float_type(a, b)
    if transBatchA or transBatchB:
        require(a.rank == b.rank > 2, "transBatchA and transBatchB need operands of one rank, 3 or more")

    def arranged(x: Tensor, batch: int, matrix: int) -> Tensor:
        x = x.move_axis(0, x.rank - 2) if batch else x
        return transposed(x) if matrix else x

    y = matmul(g, arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return y if alpha == 1 else g.map(lambda v: v * alpha, y)


@operator("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(g: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(g, matmul(g, x, w), bias)
