"""Rotary position embeddings, in ONNX Runtime's own forms."""

from collections.abc import Sequence

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.onnx.attention import rotary_embedding
from clinfer.ops.onnx.quantize import MICROSOFT
from clinfer.ops.operands import (
    INTEGERS,
    require,
    require_choice,
    require_kind,
    require_rank,
    require_shape,
    scalar,
)
from clinfer.ops.registry import operator

_BASE = 10000.0


def rotated_from(g: Builder, x: Tensor, first: int, turned: int) -> Tensor:
    """GPT-NeoX's rotation, with no tables, of heads whose tokens start at position `first`."""
    turned = turned or x.shape[3]
    require(
        0 < turned <= x.shape[3], f"rotary_embedding_dim is {turned}, and a head has {x.shape[3]} elements"
    )
    rates = constant(_BASE ** (np.arange(turned // 2) * -2 / turned), np.float32)

    def table(function: str) -> Tensor:
        def element(i: Indices) -> Expr:
            angle = ex.cast(i[1] + ex.argument(first), ex.FLOAT32) * ex.at(rates, i[2])
            return ex.cast(ex.call(function, angle), x.dtype)

        return g.generate((1, x.shape[2], rates.size), element)

    return rotary_embedding(g, x, table("cos"), table("sin"), rotary_embedding_dim=turned)


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_by_position(
    g: Builder,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,  # it only allows more tokens than the tables have rows
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if scale != 1:
        raise UnsupportedError(f"scale is {scale}, and ONNX Runtime gives no meaning to any but 1")
    require_rank(x, "the input", 3, 4)
    require_rank(cos, "cos_cache", 2, 2)
    require_kind(INTEGERS, positions)
    batch, tokens = x.shape[0], x.shape[-2]
    if positions.rank < 2:
        first = scalar(positions)
        positions = g.generate((1, tokens), lambda i: first + ex.cast(i[1], first.dtype))
    require_shape(positions, "position_ids", (batch, tokens), (1, tokens))
    positions = g.map(lambda p: ex.checked(p, p >= 0, "a position is out of range"), positions)
    if x.rank == 3 and not num_heads:
        require(not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
        num_heads = x.shape[2] // max(2 * cos.shape[1], 1)
    return rotary_embedding(
        g,
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


@operator("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    g: Builder,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A token has a time, a row and a column, and each turns some of the pairs."""
    require_rank(x, "the input", 3, 4)
    require_rank(cos, "cos_cache", 2, 2)
    require_shape(sin, "sin_cache", cos.shape)
    require_kind(INTEGERS, positions)
    require_choice("mrope_layout", mrope_layout, 0, 1)
    batch, tokens, pairs = x.shape[0], x.shape[-2], rotary_embedding_dim // 2 or cos.shape[1]
    require_shape(positions, "position_ids", (3, batch, tokens))
    is_whole = len(mrope_section) == 3 and min(mrope_section) >= 0 and sum(mrope_section) == pairs
    require(
        is_whole and pairs <= cos.shape[1], f"mrope_section must share {pairs} pairs among three positions"
    )
    streams = np.repeat(np.arange(3), mrope_section)
    if mrope_layout:
        turn, stream = np.divmod(np.arange(pairs), 3)
        streams = np.where(turn < np.take(mrope_section, stream), stream, 0)

    def rows_of(table: Tensor) -> Tensor:
        def element(i: Indices) -> Expr:
            stream = ex.at(constant(streams, np.int32), i[2]) if positions.strides[0] else 0
            position = ex.at(positions, stream, *i[:2])
            fits = (position >= 0) & (position < ex.argument(table.shape[0], position.dtype))
            entry = ex.at(
                table, ex.checked(ex.cast(position, ex.INT32), fits, "a position is out of range"), i[2]
            )
            return entry if scale == 1 else entry * scale

        return g.generate((batch, tokens, pairs), element)

    if x.rank == 3 and not num_heads:
        require(not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
        num_heads = x.shape[2] // max(2 * pairs, 1)
    form = {"interleaved": interleaved, "num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(g, x, rows_of(cos), rows_of(sin), None, **form)
