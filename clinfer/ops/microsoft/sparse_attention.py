"""The attention of Phi-3-small, whose heads each see some blocks of the keys."""

from math import inf

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Array, Tensor, constant
from clinfer.ops.microsoft.group_query_attention import group_query_attention
from clinfer.ops.onnx.quantize import MICROSOFT
from clinfer.ops.operands import INTEGERS, integer, require, require_kind, require_rank
from clinfer.ops.registry import operator


def _seen_blocks(starts: Array, columns: Array) -> Array:
    """[layouts, blocks of queries, blocks of keys], from compressed rows."""
    layouts, blocks = len(starts), starts.shape[1] - 1
    seen = np.zeros((layouts, blocks, blocks), bool)
    for layout, (ends, named) in enumerate(zip(starts, columns, strict=True)):
        counts, named = np.diff(ends), named[ends[0] : ends[-1]]
        is_valid = ends[0] == 0 and (counts >= 0).all() and len(named) == ends[-1]
        require(is_valid and ((named >= 0) & (named < blocks)).all(), "its block indices are out of range")
        seen[layout, np.arange(blocks).repeat(counts), named] = True
    return seen


@operator("SparseAttention", domain=MICROSOFT)
def sparse_attention(
    g: Builder,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor,
    past_value: Tensor,
    row_starts: Tensor,
    columns: Tensor,
    longest: Tensor,
    totals: Tensor,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    sparse_block_size: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
) -> list[Tensor]:
    """It reads every key, and masks those that a head does not see."""
    require_kind(INTEGERS, row_starts, columns, totals)
    require_rank(query, "the query", 3, 3)
    require_rank(row_starts, "block_row_indices", 2, 2)
    require_rank(columns, "block_col_indices", 2, 2)
    seen = constant(_seen_blocks(g.value(row_starts), g.value(columns)))
    (batch, tokens, _), keys, block = query.shape, integer(g, longest), sparse_block_size
    require(0 < keys <= seen.shape[1] * block, f"its blocks cover only {seen.shape[1] * block} tokens")
    totals = g.reshape(totals, (batch,))

    def mask(i: Indices) -> Expr:
        position = ex.maximum(ex.cast(ex.at(totals, i[0]), ex.INT32) - ex.argument(tokens), 0) + i[2]
        is_seen = ex.at(seen, i[1] % seen.shape[0], position / block, i[3] / block)
        return ex.where(is_seen, ex.literal(0, query.dtype), -inf)

    lengths = g.map(lambda total: total - 1, totals), longest
    return group_query_attention(
        g,
        *(query, key, value, past_key, past_value, *lengths, cos_cache, sin_cache),
        attention_bias=g.generate((batch, num_heads, tokens, keys), mask),
        num_heads=num_heads,
        kv_num_heads=kv_num_heads,
        do_rotary=do_rotary,
        rotary_interleaved=rotary_interleaved,
        scale=scale,
    )[:3]
