"""Counting n-grams."""

from collections.abc import Sequence

import numpy as np

from clinfer.errors import ModelError, UnsupportedError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, check_size
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.operands import INTEGERS, require_choice, require_kind
from clinfer.ops.registry import operator


@operator("TfIdfVectorizer", 9, role="host")
def tf_idf_vectorizer(
    g: Builder,
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] | None = None,
    weights: Sequence[float] | None = None,
) -> Tensor:
    """It looks every run of tokens up in a dictionary, which is the host's kind of work."""
    require_kind(INTEGERS, x)
    require_choice("mode", mode, "TF", "IDF", "TFIDF")
    if pool_int64s is None:
        raise UnsupportedError("only a pool of integers is supported")
    grams = [
        tuple(pool_int64s[start : start + length])
        for length, (first, end) in enumerate(zip(ngram_counts, [*ngram_counts[1:], len(pool_int64s)]), 1)
        for start in range(max(first, 0), min(end, len(pool_int64s)), length)
    ]
    if x.rank not in (1, 2) or len(grams) != len(ngram_indexes) or min(ngram_indexes, default=-1) < 0:
        raise ModelError("it needs one or two axes, and an output index for each n-gram")
    columns, width = dict(zip(grams, ngram_indexes)), max(ngram_indexes) + 1
    check_size((*x.shape[:-1], width), ex.FLOAT32)
    counts = np.zeros((*x.shape[:-1], width), np.float32)
    for row, tokens in zip(np.atleast_2d(counts), np.atleast_2d(g.value(x)).tolist()):
        for length in range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1):
            for step in range(1, min(max_skip_count + 1, len(tokens)) + 1) if length > 1 else [1]:
                span = (length - 1) * step + 1
                for start in range(len(tokens) - span + 1):
                    if (column := columns.get(tuple(tokens[start : start + span : step]))) is not None:
                        row[column] += 1
    if mode == "TF":
        return constant(counts)
    factors = np.ones(width) if weights is None else np.array(weights)[:width]
    return constant((np.minimum(counts, 1) if mode == "IDF" else counts) * factors, np.float32)
