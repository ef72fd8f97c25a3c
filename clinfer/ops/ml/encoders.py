"""Categories. The loader has turned strings into codes, which two nodes on the host make and spell."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat

import numpy as np

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.graph import ENGINE_DOMAIN, ML_DOMAIN
from clinfer.ir.tensor import Array, Tensor, constant
from clinfer.ops.operands import NUMBERS, require, require_kind, require_rank
from clinfer.ops.registry import operator
from clinfer.ops.strings import texts_of


@lru_cache(maxsize=16)
def _codes(table: tuple[str, ...]) -> dict[str, int]:
    return {text: code for code, text in enumerate(table)}


@operator("CodeStrings", domain=ENGINE_DOMAIN, role="host")
def code_strings(g: Builder, x: Tensor, *, table: Sequence[str]) -> Tensor:
    codes = np.fromiter(map(_codes(tuple(table)).get, texts_of(g, x), repeat(-1)), np.int64)
    return constant(codes.reshape(x.shape))


@operator("SpellStrings", domain=ENGINE_DOMAIN, role="host")
def spell_strings(g: Builder, codes: Tensor, *, table: Sequence[str]) -> Tensor:
    return constant(np.array(table, object)[g.value(codes)], object)


@operator("DictVectorizer", domain=ML_DOMAIN)
def dict_vectorizer(
    g: Builder, x: Tensor, *, string_vocabulary: Sequence[str] = (), int64_vocabulary: Sequence[int] = ()
) -> Tensor:
    """The loader has replaced each one that is valid."""
    raise ModelError("it must read a map that is an input of the model")


@operator("ZipMap", domain=ML_DOMAIN)
def zip_map(
    g: Builder, x: Tensor, *, classlabels_strings: Sequence[str] = (), classlabels_int64s: Sequence[int] = ()
) -> Tensor:
    """The scores stay a matrix. The output's port has the keys."""
    require_rank(x, "the input", 1, 2)
    keys = len(classlabels_strings or classlabels_int64s)
    require(x.shape[-1] == keys, f"it has {keys} labels for {x.shape[-1]} classes")
    return x.viewed((1, *x.shape)) if x.rank == 1 else x


@operator("OneHotEncoder", domain=ML_DOMAIN)
def one_hot_encoder(g: Builder, x: Tensor, *, cats_int64s: Sequence[int], zeros: int = 1) -> Tensor:
    require_kind(NUMBERS, x)
    categories = constant(cats_int64s, np.int64)

    def is_hot(i: list[Expr]) -> Expr:
        return ex.cast(ex.equal(ex.cast(ex.at(x, *i[:-1]), ex.INT64), ex.at(categories, i[-1])), ex.FLOAT32)

    hot = g.generate((*x.shape, categories.size), is_hot)
    if zeros:
        return hot
    found = g.reduce("max", hot, [x.rank])
    return g.map(lambda v, any_hot: ex.checked(v, any_hot > 0, "a value is of no known category"), hot, found)


def _one_list(name: str, integers: Sequence[int], floats: Sequence[float], tensor: Array | None) -> Array:
    given = [
        x
        for x in (np.array(integers, np.int64), np.array(floats, np.float32), tensor)
        if x is not None and x.size
    ]
    require(len(given) == 1, f"it needs exactly one list of {name}")
    return given[0].ravel()


@operator("LabelEncoder", domain=ML_DOMAIN)
def label_encoder(
    g: Builder,
    x: Tensor,
    *,
    keys_int64s: Sequence[int] = (),
    keys_floats: Sequence[float] = (),
    keys_tensor: Array | None = None,
    values_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    values_tensor: Array | None = None,
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Array | None = None,
) -> Tensor:
    """A binary search. Of equal keys the last counts, and NaN is a key like any other."""
    require_kind(NUMBERS, x)
    keys = _one_list("keys", keys_int64s, keys_floats, keys_tensor)
    values = _one_list("values", values_int64s, values_floats, values_tensor)
    require(len(keys) == len(values), f"it has {len(keys)} keys and {len(values)} values")
    require(keys.dtype == x.dtype, f"its keys are {keys.dtype}, and its input is {x.dtype}")
    usual = default_float if values.dtype.kind == "f" else default_int64
    default = usual if default_tensor is None else default_tensor.flat[0]
    order = np.argsort(keys, kind="stable")
    sorted_keys, sorted_values = constant(keys[order]), constant(values[order])

    def look_up(key: Expr) -> Expr:
        place, last = ex.literal(0, ex.INT32), ex.argument(len(keys) - 1)
        for power in reversed(range((len(keys) - 1).bit_length())):
            further = ex.minimum(place + 2**power, last)
            place = ex.where(ex.at(sorted_keys, further) <= key, further, place)
        found = ex.where(ex.equal(ex.at(sorted_keys, place), key), ex.at(sorted_values, place), default)
        return ex.where(ex.is_nan(key), values[order[-1]], found) if np.isnan(keys).any() else found

    return g.map(look_up, x)
