"""Operators of classical machine learning that are plain tensor arithmetic."""

from collections.abc import Sequence

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.operands import INTEGERS, NUMBERS, require_kind
from clinfer.ops.registry import operator

ML = "ai.onnx.ml"


@operator("Binarizer", domain=ML)
def binarizer(g: Builder, x: Tensor, *, threshold: float = 0.0) -> Tensor:
    require_kind(NUMBERS, x)
    compared = x.dtype if x.dtype.kind == "f" else ex.FLOAT32
    return g.map(lambda v: ex.cast(ex.cast(v, compared) > threshold, x.dtype), x)


@operator("Scaler", domain=ML)
def scaler(g: Builder, x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    require_kind(NUMBERS, x)
    working = ex.FLOAT64 if x.dtype == ex.FLOAT64 else ex.FLOAT32
    settings = (constant(values, working).expand(x.shape) for values in (offset, scale))
    return g.map(lambda v, by, times: ex.cast((ex.cast(v, working) - by) * times, ex.FLOAT32), x, *settings)


@operator("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(g: Builder, x: Tensor, chosen: Tensor) -> Tensor:
    require_kind(NUMBERS, x)
    require_kind(INTEGERS, chosen)
    if not x.rank:
        raise ModelError("it needs a tensor with at least one axis")
    rows, places = x.viewed((1, *x.shape)) if x.rank == 1 else x, g.reshape(chosen, (chosen.size,))

    def element(i: list[Expr]) -> Expr:
        place = ex.at(places, i[-1])
        inside = (place >= 0) & (place < ex.argument(x.shape[-1], place.dtype))
        return ex.at(rows, *i[:-1], ex.checked(place, inside, "an index is out of range"))

    return g.generate((*rows.shape[:-1], places.size), element)
