"""Operators of classical machine learning that are plain tensor arithmetic."""

from collections.abc import Sequence
from math import isnan

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Term
from clinfer.ir.expr import Expr
from clinfer.ir.graph import ML_DOMAIN
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.ml.scores import as_floats, feature_rows
from clinfer.ops.onnx.movement import concat
from clinfer.ops.operands import INTEGERS, NUMBERS, require, require_choice, require_kind
from clinfer.ops.registry import operator


@operator("Binarizer", domain=ML_DOMAIN)
def binarizer(g: Builder, x: Tensor, *, threshold: float = 0.0) -> Tensor:
    require_kind(NUMBERS, x)
    compared = x.dtype if x.dtype.kind == "f" else ex.FLOAT32
    return g.map(lambda v: ex.cast(ex.cast(v, compared) > threshold, x.dtype), x)


@operator("Scaler", domain=ML_DOMAIN)
def scaler(g: Builder, x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    require_kind(NUMBERS, x)
    working = ex.FLOAT64 if x.dtype == ex.FLOAT64 else ex.FLOAT32
    settings = (constant(values, working).expand(x.shape) for values in (offset, scale))
    return g.map(lambda v, by, times: ex.cast((ex.cast(v, working) - by) * times, ex.FLOAT32), x, *settings)


@operator("ArrayFeatureExtractor", domain=ML_DOMAIN)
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


@operator("Imputer", domain=ML_DOMAIN)
def imputer(
    g: Builder,
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    require_kind(NUMBERS, x)
    is_float = x.dtype.kind == "f"
    fills = constant(imputed_value_floats if is_float else imputed_value_int64s, x.dtype)
    require(fills.size > 0, f"it has no values to impute for {x.dtype}")
    gap = replaced_value_float if is_float else replaced_value_int64
    return g.map(
        lambda v, fill: ex.where(ex.is_nan(v) if isnan(gap) else ex.equal(v, gap), fill, v),
        x,
        fills.expand(x.shape),
    )


@operator("Normalizer", domain=ML_DOMAIN)
def normalizer(g: Builder, x: Tensor, *, norm: str = "MAX") -> Tensor:
    """MAX divides by the greatest element, not the greatest magnitude. A row whose norm is zero stays."""
    require_choice("norm", norm, "MAX", "L1", "L2")
    rows = as_floats(g, feature_rows(g, x))
    term: Term = {"MAX": lambda v: v, "L1": abs, "L2": lambda v: v * v}[norm]

    def scaled(v: Expr, total: Expr) -> Expr:
        return ex.where(ex.equal(total, 0), v, v / (ex.call("sqrt", total) if norm == "L2" else total))

    return g.reshape(g.normalize(rows, [1], [("max" if norm == "MAX" else "sum", term)], scaled), x.shape)


@operator("FeatureVectorizer", domain=ML_DOMAIN)
def feature_vectorizer(g: Builder, *parts: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Each input is cut, or filled with zeros, to its stated width."""
    require(len(parts) == len(inputdimensions), "inputdimensions needs a width for each input")
    columns = []
    for part, width in zip(parts, inputdimensions):
        rows = as_floats(g, feature_rows(g, part))
        columns.append(rows.slice(1, 0, kept := min(width, rows.shape[1])))
        columns.append(constant(0, ex.FLOAT32).expand((rows.shape[0], width - kept)))
    return concat(g, *columns, axis=1)
