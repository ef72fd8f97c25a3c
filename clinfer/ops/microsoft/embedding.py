"""BERT's first layer: the sum of three embeddings, normalised."""

from collections.abc import Callable

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import DType, Tensor, constant
from clinfer.ops.onnx.normalization import layer_normalization
from clinfer.ops.onnx.quantize import MICROSOFT, real
from clinfer.ops.operands import (
    INTEGERS,
    checked_index,
    common_type,
    float_type,
    require,
    require_choice,
    require_kind,
    require_rank,
    require_shape,
    scalar,
    widened,
)
from clinfer.ops.registry import operator

# A table, the row of it for each token (None: the token's position), and the meaning of its elements.
Lookup = tuple[Tensor, Tensor | None, Callable[[Expr], Expr]]


def _embedding_sum(g: Builder, ids: Tensor, lookups: list[Lookup], dtype: DType) -> Tensor:
    require_rank(ids, "input_ids", 2, 2)
    batch, tokens = ids.shape
    for table, rows, _ in lookups:
        require_rank(table, "each embedding", 2, 2)
        require_shape(table, "each embedding", (table.shape[0], lookups[0][0].shape[1]))
        if rows is None:
            require(
                tokens <= table.shape[0], f"it has {table.shape[0]} positions, and is given {tokens} tokens"
            )
        else:
            require_kind(INTEGERS, rows)
            require_shape(rows, "each input of ids", (batch, tokens), (1, tokens))

    def row(i: Indices, table: Tensor, rows: Tensor | None) -> Expr:
        if rows is None:
            return i[1]
        index = ex.at(rows.expand(ids.shape), *i[:2])
        return ex.checked(checked_index(index, table.shape[0]), index >= 0, "an index is out of range")

    def element(i: Indices) -> Expr:
        first, *rest = (decode(ex.at(table, row(i, table, rows), i[2])) for table, rows, decode in lookups)
        return ex.cast(sum(rest, first), dtype)

    return g.generate((batch, tokens, lookups[0][0].shape[1]), element)


def _outputs(
    g: Builder, total: Tensor, gamma: Tensor, beta: Tensor, mask: Tensor | None, epsilon: float
) -> list[Tensor]:
    require_shape(gamma, "gamma", total.shape[2:])
    require_shape(beta, "beta", total.shape[2:])
    g.wanted = g.wanted[:1]
    (y,) = layer_normalization(g, total, gamma, beta, epsilon=epsilon)
    if mask is None:
        return [y, constant(0, ex.INT32).expand(total.shape[:1]), total]
    require_kind(INTEGERS, mask)
    require_shape(mask, "the mask", total.shape[:2])
    lengths = g.reduce("sum", mask, [1], keepdims=False, term=lambda v: ex.cast(ex.equal(v, 1), ex.INT32))
    return [y, lengths, total]


def _require_together(*segment_inputs: Tensor | None) -> None:
    require(
        len({x is None for x in segment_inputs}) == 1, "segment_ids and the segment embedding come together"
    )


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    g: Builder,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    dtype = float_type(words, positions, segments, gamma, beta)
    require_choice("mask_index_type", mask_index_type, 0, 1)  # it only guides shape inference
    _require_together(segment_ids, segments)
    tables = [(words, ids), (positions, position_ids), (segments, segment_ids)]
    total = _embedding_sum(g, ids, [(table, rows, widened) for table, rows in tables if table], dtype)
    return _outputs(g, total, gamma, beta, mask, epsilon)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    g: Builder,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    word_scale: Tensor,
    position_scale: Tensor,
    segment_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    word_zero: Tensor,
    position_zero: Tensor,
    segment_zero: Tensor | None,
    gamma_zero: Tensor,
    beta_zero: Tensor,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    _require_together(segment_ids, segments, segment_scale, segment_zero)

    def decoder(table: Tensor, scale: Tensor, zero: Tensor) -> Callable[[Expr], Expr]:
        require_kind(INTEGERS, table)
        common_type(table, zero)
        float_type(scale)
        return lambda v: real(v, scalar(scale), scalar(zero))

    lookups: list[Lookup] = [
        (words, ids, decoder(words, word_scale, word_zero)),
        (positions, None, decoder(positions, position_scale, position_zero)),
    ]
    if segments and segment_scale and segment_zero:
        lookups.append((segments, segment_ids, decoder(segments, segment_scale, segment_zero)))
    gamma = g.map(decoder(gamma, gamma_scale, gamma_zero), gamma)
    beta = g.map(decoder(beta, beta_scale, beta_zero), beta)
    return _outputs(g, _embedding_sum(g, ids, lookups, ex.FLOAT32), gamma, beta, mask, epsilon)[:2]
