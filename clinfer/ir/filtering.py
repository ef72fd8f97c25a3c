"""The layer that changes a language model's logits by the text so far, and its NumPy meaning."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from clinfer.ir.expr import Expr
from clinfer.ir.layers import Layer
from clinfer.ir.reference import Memory, evaluate_expr, fetch, own_result
from clinfer.ir.tensor import Array, Tensor

HEAD = 3
MASK = -1  # in the place of a token
FIELDS = ("TOKEN", "BIAS", "SINCE", "UNTIL", "PREFIX_START", "PREFIX_SIZE")


@dataclass(frozen=True, eq=False, kw_only=True)
class FilterLogits(Layer):
    """Adds biases, then penalises the tokens that the text has, and forbids those that repeat an n-gram.

    `rules` starts with the penalty, the n-grams' size or 0, and the number of records. The records follow in
    the order of their tokens, and then their prefixes. A record adds its bias if the text ends with its
    prefix, and has from SINCE to below UNTIL tokens. The first record's token may be MASK: its prefix
    then has a bit for each token that is allowed at all.

    Floats in `rules` and in the output are int32 with their bits, which no precision rounds to halves.
    """

    logit: Expr
    texts: Tensor  # int32, with a row for each of the output's
    length: Expr  # of each text
    rules: Tensor  # int32, likewise
    takes_epilogue: ClassVar[bool] = False


@own_result.register
def _filter_logits(layer: FilterLogits, memory: Memory) -> Array:
    rows = layer.texts.shape[0]
    logits = evaluate_expr(layer.logit, layer.output.size, memory).reshape(rows, -1)
    lengths = evaluate_expr(layer.length, rows, memory)
    texts = (text[:length].tolist() for text, length in zip(fetch(layer.texts, memory), lengths))
    return np.array([*map(_filtered, logits, texts, fetch(layer.rules, memory))])


def _filtered(logits: Array, text: list[int], rules: Array) -> Array:
    penalty, ngram, count = rules.view(np.float32)[0], int(rules[1]), rules[2]
    biases, length = np.zeros(logits.size, np.float32), len(text)
    records, prefixes = np.split(rules[HEAD:], [count * len(FIELDS)])
    for token, bias, since, until, start, size in records.reshape(-1, len(FIELDS)):
        prefix = prefixes[start : start + size].tolist()
        if token == MASK:
            bits = np.unpackbits(np.array(prefix, "<i4").view(np.uint8), count=logits.size, bitorder="little")
            biases[bits == 0] = -np.inf
        elif token < logits.size and since <= length < until and text[length - size :] == prefix:
            biases[token] += bias.view(np.float32)
    scores, tokens = logits + biases, np.arange(logits.size)
    scores = np.where(np.isin(tokens, text), np.where(scores < 0, scores * penalty, scores / penalty), scores)
    grams = (text[at : at + ngram] for at in range(length - ngram + 1 if ngram else 0))
    scores[np.isin(tokens, [gram[-1] for gram in grams if gram[:-1] == text[length - ngram + 1 :]])] = -np.inf
    return scores.view(np.int32)
